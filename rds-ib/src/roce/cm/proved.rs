//! The addresses that have completed a handshake.
//!
//! RoCE has no cookie, so a REQ's source may be forged. Any other address gets one answer for each
//! REQ, or it could be flooded by way of our repeats.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use crate::limits::ROCE_MAX_PROVED;

#[derive(Debug, Default)]
pub struct Proved {
    all: BTreeSet<IpAddr>,
    oldest_first: VecDeque<IpAddr>,
}

impl Proved {
    pub fn contains(&self, peer: IpAddr) -> bool {
        self.all.contains(&peer)
    }

    pub fn note(&mut self, peer: IpAddr) {
        if self.all.insert(peer) {
            self.oldest_first.push_back(peer);
        }
        if self.all.len() > ROCE_MAX_PROVED
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.all.remove(&oldest);
        }
    }
}
