//! The paths that carry less than their routes claim.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Way;
use crate::limits::{MAX_REDUCED_PATHS, MIN_MTU, SAFE_MTU};

#[derive(Debug, Default)]
pub struct ReducedPaths {
    mtus: BTreeMap<(IpAddr, u8), usize>,
}

fn key(way: Way) -> (IpAddr, u8) {
    (way.remote.ip(), way.port)
}

impl ReducedPaths {
    /// What a channel starts with on `way`, where the routes allow `max_mtu`.
    pub fn starting_mtu(&self, way: Way, max_mtu: usize) -> usize {
        self.mtus
            .get(&key(way))
            .map_or(max_mtu, |&mtu| mtu.min(max_mtu))
    }

    /// IP packets of this size do not get through.
    pub fn on_too_big(&mut self, way: Way, bytes: usize) {
        // A path that is forgotten only has to find its limit again.
        if self.mtus.len() >= MAX_REDUCED_PATHS {
            self.mtus.pop_first();
        }
        self.mtus
            .insert(key(way), if bytes > SAFE_MTU { SAFE_MTU } else { MIN_MTU });
    }

    /// A probe of this size got through.
    pub fn on_confirmed(&mut self, way: Way, bytes: usize) {
        if let Some(mtu) = self.mtus.get_mut(&key(way)) {
            *mtu = bytes.max(*mtu);
        }
    }
}
