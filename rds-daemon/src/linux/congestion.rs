//! Congestion maps: the peer's, which holds our flows back, and ours, which asks it to do the same.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rds_proto::linux::{MAP_BYTES, map_bit};
use rds_sock::shared::SharedMemory;

use crate::host::{FlowId, Flows, Host, Waiter, push_live};
use crate::store::StoreMemory;

#[derive(Debug, Default)]
pub(super) struct PeerMap {
    /// Empty until a map has come.
    bits: Vec<u8>,
    /// The flows that wait for each congested port.
    waiting: BTreeMap<u16, VecDeque<FlowId>>,
}

impl PeerMap {
    pub fn is_congested(&self, port: u16) -> bool {
        let (byte, mask) = map_bit(port);
        self.bits.get(byte).is_some_and(|bits| bits & mask != 0)
    }

    pub fn wait(&mut self, port: u16, flow: FlowId, flows: &Flows) {
        let line = self.waiting.entry(port).or_default();
        push_live(line, flow, |&flow| flows.get(flow).is_some());
    }

    pub fn lines(&self) -> impl Iterator<Item = (u16, &VecDeque<FlowId>)> {
        self.waiting.iter().map(|(&port, line)| (port, line))
    }

    pub fn into_waiting(self) -> impl Iterator<Item = FlowId> {
        self.waiting.into_values().flatten()
    }

    /// Takes in a new map, and puts the flows that it frees in `ready`.
    pub fn replace(&mut self, bits: &[u8], ready: &mut VecDeque<FlowId>) {
        bits.clone_into(&mut self.bits);
        let is_free = |&port: &u16, _: &mut _| {
            let (byte, mask) = map_bit(port);
            bits[byte] & mask == 0
        };
        ready.extend(
            self.waiting
                .extract_if(.., is_free)
                .flat_map(|(_, flows)| flows),
        );
    }
}

/// The ports here that a kernel's datagram has found congested, and that still are.
#[derive(Debug, Default)]
pub(super) struct OwnMap {
    ports: BTreeSet<u16>,
    /// Rises with each change.
    pub version: u64,
}

impl OwnMap {
    /// Marks `port` if it is congested, and joins its line, to hear when it has room again.
    pub fn review<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, port: u16) {
        if host.room_at(port) > 0 {
            // If that look ended its congestion, nobody else will move its line.
            host.ports.mark_due(port);
        } else if self.ports.insert(port) {
            host.ports.entry(port).waiting.push_back(Waiter::Kernels);
            self.version += 1;
        }
    }

    pub fn clear(&mut self, port: u16) {
        self.version += u64::from(self.ports.remove(&port));
    }

    /// Writes the part of the map that starts at byte `offset`.
    pub fn write(&self, offset: usize, part: &mut [u8]) {
        debug_assert!(offset + part.len() <= MAP_BYTES);
        part.fill(0);
        for (byte, mask) in self.ports.iter().copied().map(map_bit) {
            if let Some(bits) = byte.checked_sub(offset).and_then(|at| part.get_mut(at)) {
                *bits |= mask;
            }
        }
    }
}
