//! The peers whose paths carry less than their routes claim.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::limits::{MAX_REDUCED_PATHS, MIN_MTU, SAFE_MTU};

#[derive(Debug, Default)]
pub struct ReducedPaths {
    mtus: BTreeMap<IpAddr, usize>,
}

impl ReducedPaths {
    /// What a new channel starts with, where the routes allow `max_mtu`.
    pub fn starting_mtu(&self, peer: IpAddr, max_mtu: usize) -> usize {
        self.mtus
            .get(&peer)
            .map_or(max_mtu, |&mtu| mtu.min(max_mtu))
    }

    /// IP packets of this size do not reach `peer`.
    pub fn on_too_big(&mut self, peer: IpAddr, bytes: usize) {
        // A peer that is forgotten only has to find its limit again.
        if self.mtus.len() >= MAX_REDUCED_PATHS {
            self.mtus.pop_first();
        }
        self.mtus
            .insert(peer, if bytes > SAFE_MTU { SAFE_MTU } else { MIN_MTU });
    }

    /// A probe of this size reached `peer`.
    pub fn on_confirmed(&mut self, peer: IpAddr, bytes: usize) {
        if let Some(mtu) = self.mtus.get_mut(&peer) {
            *mtu = bytes.max(*mtu);
        }
    }
}
