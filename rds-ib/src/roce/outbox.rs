//! The packets of one turn, gathered into trains for the link.

use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use rds_proto::roce::{Bth, Flow, UDP_PORT, append_request};

use super::counters::Counters;
use crate::ChannelId;
use crate::limits::MAX_TRAIN_BYTES;
use crate::link::{Link, Train, TransmitError};
use crate::tap::{Content, Leg, Tap};

#[derive(Debug)]
struct QueuedTrain {
    to: SocketAddr,
    /// Only one channel's SENDs form a train.
    owner: Option<ChannelId>,
    packet_bytes: usize,
    packets: usize,
    bytes: Range<usize>,
}

#[derive(Debug)]
pub struct Outbox {
    local: SocketAddr,
    trains: Vec<QueuedTrain>,
    bytes: Vec<u8>,
    max_train_packets: usize,
    /// Channels whose packets the interface refused for their size.
    too_big: Vec<ChannelId>,
}

impl Outbox {
    pub fn new(local: IpAddr, max_train_packets: usize) -> Self {
        Self {
            local: SocketAddr::new(local, UDP_PORT),
            trains: Vec::new(),
            bytes: Vec::new(),
            max_train_packets,
            too_big: Vec::new(),
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn take_too_big(&mut self) -> Option<ChannelId> {
        self.too_big.pop()
    }

    /// Queues a whole packet, and overwrites its ICRC.
    pub fn push(&mut self, to: IpAddr, packet: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(packet);
        self.seal(to, None, start);
    }

    pub fn push_request(&mut self, to: IpAddr, owner: ChannelId, bth: Bth, payload: &[u8]) {
        let start = self.bytes.len();
        append_request(&mut self.bytes, bth, payload);
        self.seal(to, Some(owner), start);
    }

    /// Puts the last packet into a train, which settles its ICRC: for an unconnected socket that
    /// forbids fragments, Linux counts IPv4's identification from 0 in each train.
    fn seal(&mut self, to: IpAddr, owner: Option<ChannelId>, start: usize) {
        let (to, end) = (SocketAddr::new(to, UDP_PORT), self.bytes.len());
        let last = self.trains.last_mut().filter(|train| {
            (owner.is_some() && train.owner == owner)
                // A short packet ends a train.
                && train.bytes.len() == train.packets * train.packet_bytes
                && end - start <= train.packet_bytes
                && end - train.bytes.start <= MAX_TRAIN_BYTES
                && train.packets < self.max_train_packets
        });
        let place = if let Some(train) = last {
            train.bytes.end = end;
            train.packets += 1;
            train.packets - 1
        } else {
            self.trains.push(QueuedTrain {
                to,
                owner,
                packet_bytes: end - start,
                packets: 1,
                bytes: start..end,
            });
            0
        };
        let from = self.local;
        Flow { from, to }.seal(&mut self.bytes[start..], place as u16);
    }

    pub fn show(&self, tap: &Tap) {
        if tap.is_on() {
            for train in &self.trains {
                for packet in self.bytes[train.bytes.clone()].chunks(train.packet_bytes) {
                    tap.packet(Leg::to(0, train.to, false), Content::whole(packet));
                }
            }
        }
    }

    /// Empties the outbox. What the link will not take is lost, as it would be in any full queue.
    pub fn transmit(&mut self, link: &mut impl Link, counters: &mut Counters) {
        let mut waiting = &self.trains[..];
        while let Some(first) = waiting.first() {
            let result = link.transmit(waiting.iter().map(|train| Train {
                port: 0,
                to: train.to,
                packet_bytes: train.packet_bytes,
                packets: train.packets,
                // Nothing would slow down for a mark.
                ecn_capable: false,
                parts: iter::once(&self.bytes[train.bytes.clone()]),
            }));
            let (counter, trains) = match result {
                Ok(trains) => (&mut counters.packets_sent, trains),
                Err(TransmitError::Blocked) => (&mut counters.unsent_socket_full, waiting.len()),
                Err(TransmitError::TooBig) => {
                    self.too_big.extend(first.owner);
                    (&mut counters.unsent_too_big, 1)
                }
                Err(TransmitError::Failed | TransmitError::OffloadFailed) => {
                    (&mut counters.unsent_socket_error, 1)
                }
            };
            let done;
            (done, waiting) = waiting.split_at(trains);
            *counter += done.iter().map(|train| train.packets as u64).sum::<u64>();
        }
        self.max_train_packets = link.max_train_packets();
        self.trains.clear();
        self.bytes.clear();
    }
}
