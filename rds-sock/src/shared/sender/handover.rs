//! Passing the sending half between the processes that share a socket.
//!
//! The shared memory has all of it but each route's counts, which go in an *image*.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rds_proto::codec::Field;

use super::{RouteState, Sender};
use crate::shared::layout::{self, MAX_ROUTES, Route};
use crate::shared::{Consumer, Producer, SharedMemory};

impl Sender {
    /// The budget, then each route's bytes and datagrams.
    pub(crate) const IMAGE_WORDS: usize = 1 + 2 * MAX_ROUTES;

    pub(crate) fn sent_datagrams(&self) -> u64 {
        self.sent_datagrams
    }

    /// Brings up to date an image that was saved when `sent_datagrams` was `since`.
    pub(crate) fn save(&self, image: &[AtomicU64], since: u64) {
        image[0].store(self.budget_bytes, Relaxed);
        let last = usize::from(self.last_route);
        let changed = match self.sent_datagrams - since {
            0 => 0..0,
            1 if since > 0 => last..last + 1,
            _ => 0..self.routes.len(),
        };
        for index in changed {
            image[1 + 2 * index].store(self.routes[index].sent_bytes, Relaxed);
            image[2 + 2 * index].store(self.routes[index].sent_datagrams, Relaxed);
        }
    }

    /// Goes on from where another process stopped.
    pub(crate) fn restore(&mut self, memory: &impl SharedMemory, image: &[AtomicU64]) {
        self.ring = Producer::new(layout::SEND, memory.load(layout::SEND.tail(), Relaxed));
        let reports_read = memory.load(layout::REPORTS.head(), Relaxed);
        self.report_ring = Consumer::new(layout::REPORTS, reports_read);
        self.budget_bytes = image[0].load(Relaxed);
        self.routes.clear();
        self.route_of.clear();
        self.route_hints.fill([0; 2]);
        (self.sent_bytes, self.sent_datagrams, self.last_route) = (0, 0, 0);

        for (index, counts) in (0..).zip(image[1..].chunks_exact(2)) {
            let Some((shared, destination)) = assigned_route(memory, index) else {
                break;
            };
            // A process that died in a send may not have saved its last datagram.
            let count =
                |saved: &AtomicU64, settled| saved.load(Relaxed).max(memory.load(settled, Acquire));
            let mut route = RouteState::new(shared, destination);
            route.sent_bytes = count(&counts[0], shared.settled_bytes());
            route.sent_datagrams = count(&counts[1], shared.settled_datagrams());
            route.id_offset = memory.load(shared.id_offset(), Relaxed);
            self.sent_bytes += route.sent_bytes;
            self.sent_datagrams += route.sent_datagrams;
            self.route_of.insert(destination, index);
            self.routes.push(route);
        }
    }
}

/// Routes are given out in order, and one that never was holds zeros.
fn assigned_route(memory: &impl SharedMemory, index: u16) -> Option<(Route, SocketAddr)> {
    let shared = Route::at(index)?;
    let address = memory.read_array::<{ SocketAddr::BYTES }>(shared.destination());
    let destination = SocketAddr::from_bytes(&address).ok()?;
    (address != [0; _]).then_some((shared, destination))
}
