//! A client that a script drives. It writes its ring directly, so no budget holds it back.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::cluster::{Group, Name};
use rds_proto::codec::Field;
use rds_proto::datagram::SocketId;
use rds_proto::local::record::{SendTag, Terms};
use rds_sock::shared::layout::{self, Route};
use rds_sock::shared::{Consumer, Producer, Receiver, RingError, SharedMemory};

use super::witness::RECEIVER_PORT;
use super::{ADDRS, Mapping};

/// Each host has a client at each of these.
pub const PORTS: [u16; 2] = [10, 11];
pub const ROUTES: usize = 12;

/// A spoilt ring can seem to hold very many inputs.
const INPUTS_PER_READ: usize = 256;

pub fn name(index: u8) -> Name {
    let names = ["ledger", "audit"];
    (names[usize::from(index) % 2].parse()).expect("it is a name")
}

/// Where each client's routes lead.
pub fn destinations() -> [SocketAddr; ROUTES] {
    let [a, b] = ADDRS;
    let group = |index| Group::from(name(index)).mgid().addr();
    [
        (a, PORTS[0]).into(),
        (a, PORTS[1]).into(),
        (b, PORTS[0]).into(),
        (b, PORTS[1]).into(),
        group(0),
        group(1),
        (a, 0).into(),
        (b, 0).into(),
        (a, RECEIVER_PORT).into(),
        (b, RECEIVER_PORT).into(),
        (b, 99).into(),
        ([192, 0, 2, 99], PORTS[0]).into(),
    ]
}

pub fn route(index: u8) -> (u16, Route) {
    let index = u16::from(index) % ROUTES as u16;
    (index, Route::at(index).expect("it is in the table"))
}

#[derive(Debug)]
pub struct Client {
    pub id: SocketId,
    pub memory: Mapping,
    /// It has hung up, and its memory is the daemon's alone.
    pub is_gone: bool,
    pub ring: Producer,
    receiver: Receiver,
    reports: Consumer,
    sent_counts: [u64; ROUTES],
}

impl Client {
    pub fn new(id: SocketId, memory: Mapping) -> Self {
        for (index, to) in (0..).zip(destinations()) {
            let bytes = to.to_bytes::<{ SocketAddr::BYTES }>();
            memory.write(route(index).1.destination(), &bytes);
        }
        Self {
            id,
            memory,
            is_gone: false,
            ring: Producer::new(layout::SEND, 0),
            receiver: Receiver::default(),
            reports: Consumer::new(layout::REPORTS, 0),
            sent_counts: [0; ROUTES],
        }
    }

    /// Publishes a record of `head` and then `more_bytes` of whatever the ring held, if it fits.
    pub fn put(&mut self, tag: u32, head: &[u8], more_bytes: usize) {
        if let Ok(place) = self.ring.reserve(&self.memory, head.len() + more_bytes) {
            self.memory.write(place.offset, head);
            self.ring.commit(&self.memory, place, tag);
            let _ = self.ring.publish(&self.memory);
        }
    }

    pub fn send(&mut self, index: u8, len: usize, terms: Terms) {
        let (route, _) = route(index);
        self.sent_counts[usize::from(route)] += 1;
        if terms == Terms::NONE {
            self.put(SendTag::Datagram { route }.to_bits(), &[], len);
        } else {
            let terms = terms.to_bytes::<{ Terms::BYTES }>();
            self.put(SendTag::DatagramOnTerms { route }.to_bits(), &terms, len);
        }
    }

    /// Cancels all but the last `spared`. With enough spared, it is a flush.
    pub fn cancel(&mut self, index: u8, spared: u8) {
        let (index, route) = route(index);
        let below = self.sent_counts[usize::from(index)].saturating_sub(spared.into());
        self.memory.store(route.cancel_below(), below, Relaxed);
        let calls = self.memory.load(layout::ATTENTION, Relaxed);
        (self.memory).store(layout::ATTENTION, calls.wrapping_add(1), Relaxed);
    }

    pub fn read(&mut self) -> Result<(), RingError> {
        for _ in 0..INPUTS_PER_READ {
            if let Some(report) = self.reports.peek(&self.memory)? {
                self.reports.advance(report);
                let _ = self.reports.release(&self.memory);
            } else if self.receiver.peek(&self.memory)?.is_some() {
                self.receiver.consume(&self.memory);
            } else {
                break;
            }
        }
        Ok(())
    }
}
