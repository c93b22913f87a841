//! Settling a socket's accounts itself, when its daemon's state has been lost.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rds_proto::codec::Field;
use rds_proto::datagram::{Fate, PREFIX_BYTES};
use rds_proto::local::record::{ReportRecord, SendTag, Terms};

use super::{RouteState, Sender};
use crate::shared::{Consumer, SharedMemory, layout};

impl RouteState {
    /// The id of the oldest datagram that is not settled.
    fn first_unsettled(&self, memory: &impl SharedMemory) -> u64 {
        memory.load(self.shared.settled_datagrams(), Relaxed) + self.id_offset
    }
}

impl Sender {
    /// Remembers a report until its datagrams are settled, so that none is ever given two fates.
    pub(super) fn note_reported(&mut self, memory: &impl SharedMemory, report: ReportRecord) {
        // One member's fate says nothing of the others'.
        let (Some(&index), None) = (self.route_of.get(&report.destination), report.member) else {
            return;
        };
        let route = &mut self.routes[usize::from(index)];
        let ids = report.first..report.first.saturating_add(report.count);
        match route.reported.last_mut() {
            Some(last) if last.end == ids.start => last.end = ids.end,
            _ => {
                if route.reported.len() == route.reported.capacity() {
                    let unsettled = route.first_unsettled(memory);
                    route.reported.retain(|earlier| earlier.end > unsettled);
                    route.reported.reserve(route.reported.len());
                }
                route.reported.push(ids);
            }
        }
    }

    /// Reports as unknown all that the lost daemon had taken and not settled, and leaves the memory
    /// ready for a daemon to adopt. What it had not taken stays in the ring, and will be sent.
    ///
    /// A daemon releases the ring before it lets anything from it be seen. `taken_to` is how far it
    /// had been taken according to a daemon that recovered the state before it was lost.
    pub fn take_over(&mut self, memory: &impl SharedMemory, taken_to: u64) {
        self.settle_all_before(memory, taken_to, Fate::Unknown);
        self.questions.drop_unread_refusals();
    }

    /// After a take-over that no daemon will follow: reports what is left in the ring as cancelled.
    pub fn abandon(&mut self, memory: &impl SharedMemory) {
        self.settle_all_before(memory, u64::MAX, Fate::Cancelled);
    }

    fn settle_all_before(&mut self, memory: &impl SharedMemory, position: u64, fate: Fate) {
        self.collect_reports(memory);
        let mut ring = Consumer::new(layout::SEND, memory.load(layout::SEND.head(), Acquire));
        while ring.head() < position
            && let Ok(Some(record)) = ring.peek(memory)
        {
            ring.advance(record);
        }
        // Those who wait for room are woken by the attachment, or by its failure.
        let _ = ring.release(memory);

        // The bytes and datagrams that each route still has in the ring.
        let mut untaken = vec![(0, 0); self.routes.len()];
        while let Ok(Some(record)) = ring.peek(memory) {
            ring.advance(record);
            let (route, terms_bytes) = match SendTag::from_bits(record.tag) {
                Ok(SendTag::Datagram { route }) => (route, 0),
                Ok(SendTag::DatagramOnTerms { route }) => (route, Terms::BYTES),
                _ => continue,
            };
            let (bytes, datagrams) = &mut untaken[usize::from(route)];
            *bytes += (PREFIX_BYTES + record.body_bytes - terms_bytes) as u64;
            *datagrams += 1;
        }

        let mut settled_bytes = 0;
        for (route, (bytes, datagrams)) in self.routes.iter_mut().zip(untaken) {
            let taken = route.sent_datagrams - datagrams;
            let end = taken + route.id_offset;
            let mut first = route.first_unsettled(memory);
            route.reported.sort_unstable_by_key(|ids| ids.start);
            for reported in route.reported.drain(..).chain(std::iter::once(end..end)) {
                if first < reported.start {
                    let count = reported.start - first;
                    self.reports.add(ReportRecord {
                        destination: route.destination,
                        fate,
                        first,
                        count,
                        member: None,
                    });
                }
                first = first.max(reported.end);
            }
            memory.store(route.shared.settled_datagrams(), taken, Relaxed);
            memory.store(
                route.shared.settled_bytes(),
                route.sent_bytes - bytes,
                Release,
            );
            settled_bytes += route.sent_bytes - bytes;
        }
        memory.store(layout::SETTLED_BYTES, settled_bytes, Release);
    }
}
