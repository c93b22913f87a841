//! How datagrams leave a flow: delivered, or reported to their sender.

use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::{Fate, Refusal, SocketId};
use rds_proto::local::record::{REPORT_TAG, ReportRecord};
use rds_sock::shared::SharedMemory;

use super::{Body, Flow, FlowId, Host};
use crate::limits::EXPIRIES_PER_TURN;
use crate::store::saved::Mark;
use crate::store::{Claim, StoreFull, StoreMemory};
use crate::timers::Timer;

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Ends the datagrams from the head to `end`, as the receiver decided. Those that it refused
    /// start at `first_count`.
    pub fn settle(
        &mut self,
        id: FlowId,
        first_count: u64,
        end: Mark,
        refusal: Option<Refusal>,
    ) -> Result<(), StoreFull> {
        let Some(flow) = self.flows.get(id) else {
            return Ok(());
        };
        let is_leg = flow.saved.group.is_some();
        match refusal {
            None if is_leg => {
                self.drop_to(id, end);
                self.note_reached(id, first_count);
                return Ok(());
            }
            Some(why) if !flow.is_expired(flow.span_at(first_count)) => {
                self.store.check_room(0, Claim::Ledger)?;
                let has_left = is_leg
                    && !flow.saved.outlived_member
                    && matches!(why, Refusal::NoSocket | Refusal::OtherSocket);
                // A member may leave. That is a failure only for datagrams that then reach nobody.
                if has_left {
                    for counts in self.unreached(id, first_count..end.count) {
                        self.report(id, counts, Fate::Refused(Refusal::EmptyGroup));
                    }
                } else {
                    self.report(id, first_count..end.count, Fate::Refused(why));
                }
            }
            _ => {}
        }
        self.drop_to(id, end);
        Ok(())
    }

    /// Reports and drops the datagrams that fewer than `count` come before: as `fate`, or as unknown
    /// if they were transmitted. If the store fills half way, what was done stands.
    pub fn fail_to(&mut self, id: FlowId, count: u64, fate: Fate) -> Result<(), StoreFull> {
        while let Some(flow) = self.flows.get(id)
            && flow.saved.settled_count < count.min(flow.saved.accepted_count)
        {
            // The head is never left in an expired span, so none of these has been reported.
            let head = flow.head();
            let mut end = flow.span_at(head.count).end;
            if count < end.count {
                let (bytes, _) = flow.measure(
                    &self.store,
                    flow.saved.queue.front(),
                    u64::MAX,
                    count - head.count,
                );
                end = Mark {
                    position: head.position + bytes,
                    count,
                };
            }
            self.store.check_room(0, Claim::Ledger)?;
            self.report_unfinished(id, head.count..end.count, fate);
            self.edit_flow(id, |flow, store| {
                flow.saved.passed_over = true;
                flow.drop_to(store, end);
            });
        }
        Ok(())
    }

    /// Fails what was transmitted to a peer that no longer knows of it. It must not be sent again.
    pub fn fail_transmitted(&mut self, peer: IpAddr) -> Result<(), StoreFull> {
        let begun = |flow: &Flow| flow.saved.next.count + u64::from(flow.saved.fragment_left > 0);
        self.flows.to_host(peer).into_iter().try_for_each(|id| {
            let count = self.flows.get(id).map_or(0, begun);
            self.fail_to(id, count, Fate::Unknown)
        })
    }

    /// Refuses all that waits for `peer`. What the store has no room to report goes on waiting.
    pub fn refuse_all(&mut self, peer: IpAddr, why: Refusal) {
        for id in self.flows.to_host(peer) {
            if self.fail_to(id, u64::MAX, Fate::Refused(why)).is_err() {
                self.note_store_full();
            }
        }
    }

    /// Fails a flow that was on the agenda, and can get no place in a line.
    pub fn turn_away(&mut self, id: FlowId, fate: Fate) {
        let retry_at = self
            .fail_to(id, u64::MAX, fate)
            .err()
            .map(|StoreFull| self.note_store_full());
        if let Some(flow) = self.flows.get_mut(id) {
            flow.in_line = false;
            retry_at.inspect(|&at| self.timers.set_by(Timer::Flow(id), &mut flow.alarm, at));
        }
    }

    /// The flow's timer fired.
    pub fn expire(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        flow.alarm = None;
        let retry_at = match self.expire_due(id) {
            Ok(true) => return self.stir(id),
            Ok(false) => self.now + Duration::from_nanos(1),
            Err(StoreFull) => self.note_store_full(),
        };
        if let Some(flow) = self.flows.get_mut(id) {
            self.timers
                .set_by(Timer::Flow(id), &mut flow.alarm, retry_at);
        }
    }

    /// False means that there is more for the next turn.
    fn expire_due(&mut self, id: FlowId) -> Result<bool, StoreFull> {
        let now = self.now.as_nanos();
        let mut budget = 0..EXPIRIES_PER_TURN;
        while let Some(flow) = self.flows.get(id)
            && let Some((deadline, first_count)) = flow
                .schedule
                .next_expiry()
                .filter(|&(deadline, _)| deadline <= now)
        {
            if budget.next().is_none() {
                return Ok(false);
            }
            let head_count = flow.saved.settled_count;
            let counts = first_count.max(head_count)..flow.span_at(first_count).end.count;
            self.store.check_room(0, Claim::Ledger)?;
            self.report_unfinished(id, counts, Fate::Expired);
            self.edit_flow(id, |flow, store| {
                flow.schedule.pop_expiry();
                (flow.saved.expired_deadline, flow.saved.expired_count) = (deadline, first_count);
                flow.skip_expired(store);
                flow.drop_to(store, flow.head());
            });
            self.note_reached(id, head_count);
        }
        if self
            .flows
            .get(id)
            .is_some_and(|flow| flow.saved.abandon_at <= now)
        {
            self.fail_to(id, u64::MAX, Fate::Expired)?;
            if let Some(flow) = self.flows.change(id) {
                flow.saved.abandon_at = u64::MAX;
            }
        }
        Ok(true)
    }

    fn drop_to(&mut self, id: FlowId, to: Mark) {
        self.edit_flow(id, |flow, store| flow.drop_to(store, to));
    }

    /// Runs an edit that may move a flow's head or its `next`, and does what follows from that.
    fn edit_flow(&mut self, id: FlowId, edit: impl FnOnce(&mut Flow, &mut crate::store::Store<M>)) {
        let Some(flow) = self.flows.change(id) else {
            return;
        };
        let (start, was_mid_datagram) = (flow.saved.queue.start(), flow.saved.fragment_left > 0);
        let segments_start = flow.saved.segments.start();
        edit(flow, &mut self.store);
        if let Some(socket) = self.sockets.get_mut(&flow.saved.owner) {
            socket.segment_bytes -= flow.saved.segments.start() - segments_start;
        }
        if was_mid_datagram && flow.saved.fragment_left == 0 {
            self.agenda
                .withdrawn
                .push_back((flow.saved.source_port, flow.saved.destination));
        }
        let settled_bytes = flow.saved.queue.start() - start;
        self.note_progress(id, settled_bytes);
    }

    /// Has the flow's head shown to its owner after the commit, and the flow removed if it is empty.
    pub(super) fn note_progress(&mut self, id: FlowId, settled_bytes: u64) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        let Some(socket) = self.sockets.get_mut(&flow.saved.owner) else {
            if flow.is_empty() {
                self.remove_flow(id);
            }
            return;
        };
        if flow.saved.group.is_none() {
            socket.saved.settled_bytes += settled_bytes;
        } else if let Some(fanout) = socket.fanouts.get_mut(&flow.saved.route) {
            socket.copied_bytes -= settled_bytes;
            fanout.changed = true;
        }
        socket.touch(&mut self.changed);
        if !std::mem::replace(&mut flow.unpublished, true) {
            socket.unpublished.push(id);
        }
    }

    /// Reports datagrams that their receiver never answered for.
    fn report_unfinished(&mut self, id: FlowId, counts: Range<u64>, fate: Fate) {
        let Some(flow) = self.flows.get(id) else {
            return;
        };
        let unsent = flow.saved.next.count.min(counts.end).max(counts.start);
        self.report(id, counts.start..unsent, Fate::Unknown);
        self.report(id, unsent..counts.end, fate);
    }

    /// The caller has checked the store's room.
    fn report(&mut self, id: FlowId, counts: Range<u64>, fate: Fate) {
        let Some(flow) = self.flows.get(id).filter(|_| !counts.is_empty()) else {
            return;
        };
        let saved = &flow.saved;
        let report = ReportRecord {
            destination: saved.group.map_or(saved.destination, Mgid::addr),
            fate,
            first: (saved.route_base.count.wrapping_add(saved.id_offset))
                .wrapping_add(counts.start),
            count: counts.end - counts.start,
            member: saved.group.map(|_| saved.destination.ip()),
        };
        self.report_to(saved.owner, report);
    }

    /// The caller has checked the store's room.
    pub(super) fn report_to(&mut self, owner: SocketId, report: ReportRecord) {
        let Some(socket) = self.sockets.get_mut(&owner) else {
            return;
        };
        let ReportRecord { fate, count, .. } = report;
        *match fate {
            Fate::Refused(_) => &mut self.counters.datagrams_refused,
            Fate::Cancelled => &mut self.counters.datagrams_cancelled,
            Fate::Expired => &mut self.counters.datagrams_expired,
            Fate::Skipped => &mut self.counters.datagrams_skipped,
            _ => &mut self.counters.datagrams_unknown,
        } += count;
        if socket.saved.closed {
            socket.unreported += count;
            self.counters.datagrams_failed_after_close += count;
            return;
        }
        let bytes = report.to_bytes::<{ ReportRecord::BYTES }>();
        socket
            .reports()
            .push(&mut self.store, REPORT_TAG, &bytes, Body::Bytes(&[]));
        socket.touch(&mut self.changed);
        socket.heat(&mut self.hot);
    }
}
