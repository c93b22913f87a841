//! Looking at clients' rings: taking what they sent, and giving them what waits.
//!
//! The client can write anything at any time, so each value is read once, checked, and then used.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rds_proto::cluster::Mgid;
use rds_proto::codec::{DecodeError, Field};
use rds_proto::datagram::{Fate, MAX_DATAGRAM_BYTES, SocketId};
use rds_proto::local::record::{SendTag, Subject};
use rds_sock::shared::layout::{self, MAX_UNSETTLED_BYTES, Route};
use rds_sock::shared::{Record, RingError, SharedMemory, check_host};

use super::flows::Source;
use super::{FlowId, Host};
use crate::limits::{FLOW_TURN_BYTES, MAX_SEGMENTS, MAX_TURN_BYTES, TURN_BYTES};
use crate::log_limits::Cause;
use crate::quota::Item;
use crate::store::saved::{Mark, Segment};
use crate::store::{Claim, StoreFull, StoreMemory};

/// What a record of any size counts for against a turn's work.
pub(super) const RECORD_WORK_BYTES: u64 = 16;

/// A client that keeps to its own limit overshoots it by less than this.
const MAX_HELD_BYTES: u64 =
    MAX_UNSETTLED_BYTES + 2 * MAX_DATAGRAM_BYTES as u64 + MAX_SEGMENTS * Segment::BYTES as u64;

/// Why a send ring was not drained further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Empty,
    TurnOver,
    /// It must read its reports, or it or its user must have datagrams settled, first.
    OverLimit,
    StoreFull,
    /// The members of a group are not known yet.
    Unresolved,
    Ring(RingError),
}

impl From<StoreFull> for Stop {
    fn from(_: StoreFull) -> Self {
        Self::StoreFull
    }
}

impl From<RingError> for Stop {
    fn from(error: RingError) -> Self {
        Self::Ring(error)
    }
}

impl From<DecodeError> for Stop {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Invalid { what, value } => corrupt(what, value),
            DecodeError::Truncated { left, .. } => corrupt("record length", left as u64),
        }
    }
}

pub(super) fn corrupt(what: &'static str, value: u64) -> Stop {
    Stop::Ring(RingError::Corrupt { what, value })
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Serves every hot socket once, and returns whether any had work.
    pub fn serve_sockets(&mut self) -> bool {
        let mut worked = false;
        let mut index = 0;
        while let Some(&id) = self.hot.get(index) {
            let progress = self.serve_socket(id);
            worked |= progress;
            if self.stays_hot(id, progress) {
                index += 1;
            } else {
                self.hot.swap_remove(index);
            }
        }
        worked
    }

    /// Whether a client that is being watched has written something, or called for attention.
    #[inline]
    pub fn has_ring_input(&self) -> bool {
        let sockets = self.hot.iter().filter_map(|id| self.sockets.get(id));
        (sockets.filter_map(|socket| socket.rings.as_ref())).any(|rings| {
            rings.memory.load(layout::SEND.tail(), Relaxed) != rings.send.head()
                || Some(rings.memory.load(layout::ATTENTION, Relaxed)) != rings.attention
        })
    }

    /// A socket with nothing to do is watched for a moment, then asked to ring, then looked at once
    /// more, and only then left alone.
    fn stays_hot(&mut self, id: SocketId, progress: bool) -> bool {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return false;
        };
        match &socket.rings {
            Some(_) if progress => {
                socket.last_active = self.now;
                socket.armed = false;
            }
            Some(_) if !socket.armed && self.now - socket.last_active < self.patience => {}
            Some(rings) if !socket.armed => {
                layout::SEND.consumer_sleep().raise(&rings.memory);
                if socket.congested
                    || !socket.saved.inbox.backlog.is_empty()
                    || socket.is_followed(&self.accounts)
                {
                    layout::RECEIVE.producer_sleep().raise(&rings.memory);
                }
                if !socket.saved.reports.backlog.is_empty() {
                    layout::REPORTS.producer_sleep().raise(&rings.memory);
                }
                socket.armed = true;
            }
            _ => socket.hot = false,
        }
        socket.hot
    }

    fn serve_socket(&mut self, id: SocketId) -> bool {
        let Some(socket) = self
            .sockets
            .get_mut(&id)
            .filter(|socket| socket.rings.is_some())
        else {
            return false;
        };
        let (port, hung_up) = (socket.saved.port, socket.linger_alarm.is_some());

        let mut progress =
            socket.inbox().refill(&mut self.store) | socket.reports().refill(&mut self.store);
        if socket.congested && socket.update_congestion() > 0 {
            socket.mark_ports_due(&mut self.ports);
            progress = true;
        }
        if socket.is_followed(&self.accounts) {
            let before = socket.tab.amounts[Item::Unread];
            socket.recount_unread(&mut self.accounts, &mut self.ports);
            if socket.tab.amounts[Item::Unread] < before {
                // Saving it gives its pages back, if its user is short of them.
                socket.touch(&mut self.changed);
            }
        }
        let share =
            (socket.flows.0.len() as u64 * FLOW_TURN_BYTES).clamp(TURN_BYTES, MAX_TURN_BYTES);
        let head_before = socket.rings.as_ref().map_or(0, |rings| rings.send.head());
        let gap_is_next = socket.saved.events_missed && socket.saved.inbox.backlog.is_empty();
        if hung_up && !socket.saved.reports.backlog.is_empty() {
            // Nobody will read them, and they hold up the ring.
            self.store.clear(&mut socket.saved.reports.backlog);
            socket.reports_unread = true;
            progress = true;
        }
        if gap_is_next && self.store.check_room(0, Claim::Ledger).is_ok() {
            self.admit_missed_events(id);
        }

        let mut budget = share;
        let Err(stop) = self.drain_send_ring(id, &mut budget);
        self.open_routes.clear();
        progress |= budget != share;
        let attended = self.attend(id);
        progress |= attended == Ok(true);

        let Some(socket) = self.sockets.get_mut(&id) else {
            return progress;
        };
        if progress {
            if let Some(rings) = socket.rings.as_mut().filter(|_| budget != share) {
                // No record takes twice what it counts for, but the last may count for less.
                let most_bytes = if budget > 0 {
                    2 * (share - budget)
                } else {
                    u64::MAX
                };
                let head = rings.send.head();
                (rings.touched.send).cover_records(layout::SEND, head_before, head, most_bytes);
            }
            socket.touch(&mut self.changed);
        }
        match stop {
            Stop::Ring(RingError::Corrupt { what, value }) => {
                self.counters.client_protocol_errors += 1;
                let uid = socket.saved.uid;
                if self.may_log(Cause::User(uid)) {
                    tracing::warn!(
                        uid,
                        port,
                        "closing a socket: in its ring, {value} is not a valid {what}"
                    );
                }
                self.close(id);
            }
            // Not in the turn that took its last datagrams. A client that finds its socket unknown
            // after a crash then knows, by its released ring, that they were stored.
            Stop::Ring(RingError::Closed) if !progress => self.close(id),
            Stop::Empty if hung_up && !progress => self.close(id),
            _ if matches!(stop, Stop::StoreFull | Stop::Unresolved) || attended.is_err() => {
                if !std::mem::replace(&mut socket.starved, true) {
                    self.starved.push(id);
                }
                self.counters.store_full += u64::from(stop != Stop::Unresolved);
                self.retry_soon();
            }
            Stop::OverLimit if hung_up => self.stop_receiving(id),
            _ => {}
        }
        progress
    }

    fn drain_send_ring(
        &mut self,
        id: SocketId,
        budget: &mut u64,
    ) -> Result<std::convert::Infallible, Stop> {
        loop {
            let socket = self.sockets.get_mut(&id).ok_or(Stop::Empty)?;
            let queued_bytes = socket.queued_bytes();
            let held_bytes = queued_bytes + socket.segment_bytes;
            let sending_bytes = socket.sending_bytes(queued_bytes);
            (self.accounts).set(&mut socket.tab, Item::Sending, sending_bytes);
            let rings = socket.rings.as_mut().ok_or(Stop::Empty)?;
            let record = rings.send.peek(&rings.memory)?.ok_or(Stop::Empty)?;
            if *budget == 0 {
                return Err(Stop::TurnOver);
            }
            if held_bytes > MAX_HELD_BYTES
                || socket.segment_bytes > MAX_SEGMENTS * Segment::BYTES as u64
                || !socket.saved.reports.backlog.is_empty()
            {
                return Err(Stop::OverLimit);
            }
            let claim = Claim::for_holder(held_bytes);
            match SendTag::from_bits(record.tag)? {
                SendTag::Datagram { route } | SendTag::DatagramOnTerms { route } => {
                    let need = self.accounts[&socket.tab].need_to_send(sending_bytes);
                    if !self.accounts.grants(&socket.tab, need) {
                        return Err(self.hold(id, need));
                    }
                    if let Some(fanout) = socket.fanouts.get(&route).map(|fanout| fanout.saved) {
                        self.fan_out(fanout, record, claim, budget)?;
                        continue;
                    }
                    let open = socket.flows.on_route(route).next();
                    let flow = match open {
                        Some(flow) => flow,
                        None => match self.open_route(id, route, claim)? {
                            Some(flow) => flow,
                            None => continue,
                        },
                    };
                    self.open_routes.insert(route, flow);
                    let outcome = self.take_datagrams(id, flow, record, claim, budget);
                    self.stir(flow);
                    if self.flows.get(flow).is_some_and(super::Flow::is_empty) {
                        self.note_progress(flow, 0);
                    }
                    outcome?;
                }
                tag @ (SendTag::Watch | SendTag::Unwatch) => {
                    self.take_watch(id, record, tag == SendTag::Watch)?;
                    *budget = budget.saturating_sub(TURN_BYTES / 256);
                }
                SendTag::Question => {
                    self.take_question(id, record)?;
                    *budget = budget.saturating_sub(TURN_BYTES / 64);
                }
            }
        }
    }

    /// Gives the route a flow, or if it leads to a group a fan-out.
    fn open_route(
        &mut self,
        id: SocketId,
        index: u16,
        claim: Claim,
    ) -> Result<Option<FlowId>, Stop> {
        let route = Route::at(index).ok_or(corrupt("route", index.into()))?;
        let socket = self.sockets.get_mut(&id).ok_or(Stop::Empty)?;
        let rings = socket.rings.as_mut().ok_or(Stop::Empty)?;
        (rings.touched.routes).cover(route.destination(), SocketAddr::BYTES);
        let memory = &rings.memory;
        let destination = SocketAddr::from_bytes(
            &memory.read_array::<{ SocketAddr::BYTES }>(route.destination()),
        )?;
        let group = Mgid::at(destination);
        if group.is_none() && check_host(destination.ip(), self.addr).ok() != Some(destination.ip())
        {
            return Err(corrupt("route to a host", index.into()));
        }
        let source = Source {
            owner: id,
            port: socket.saved.port,
            route: index,
            route_base: Mark {
                position: memory.load(route.settled_bytes(), Relaxed),
                count: memory.load(route.settled_datagrams(), Relaxed),
            },
            id_offset: memory.load(route.id_offset(), Relaxed),
            group,
        };
        // A flow takes a whole chunk however little it holds.
        let claim = claim.min(Claim::for_holder(
            (socket.flows.0.len() * crate::store::BLOCK_BYTES) as u64,
        ));
        self.store.check_room(0, claim)?;
        match group {
            Some(group) => self.open_fanout(source, group, claim).map(|()| None),
            None => {
                self.claim_host(id, destination.ip())?;
                Ok(Some(self.new_flow(source, destination, claim)?))
            }
        }
    }

    fn take_watch(&mut self, id: SocketId, record: Record, wanted: bool) -> Result<(), Stop> {
        let subject = self.read_record::<Subject, { Subject::BYTES }>(id, record)?;
        if wanted {
            self.watch(id, subject)?;
        } else {
            self.unwatch(id, subject);
        }
        self.pass_record(id, record)
    }

    /// Reads a record whose body is one field of `BYTES`.
    pub(super) fn read_record<F: Field, const BYTES: usize>(
        &self,
        id: SocketId,
        record: Record,
    ) -> Result<F, Stop> {
        let socket = self.sockets.get(&id).ok_or(Stop::Empty)?;
        let memory = &socket.rings.as_ref().ok_or(Stop::Empty)?.memory;
        if record.body_bytes != BYTES {
            return Err(corrupt(
                "length of a watch or a question",
                record.body_bytes as u64,
            ));
        }
        Ok(F::from_bytes(&memory.read_array::<BYTES>(record.offset))?)
    }

    pub(super) fn pass_record(&mut self, id: SocketId, record: Record) -> Result<(), Stop> {
        let socket = self.sockets.get_mut(&id).ok_or(Stop::Empty)?;
        let rings = socket.rings.as_mut().ok_or(Stop::Empty)?;
        rings.send.advance(record);
        Ok(())
    }

    /// Answers a call for attention, and returns whether there was a new one.
    ///
    /// It follows the draining of the ring, and precedes any transmission. So a datagram sent after a
    /// cancel is never put in a run with one that the cancel covers.
    fn attend(&mut self, id: SocketId) -> Result<bool, StoreFull> {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return Ok(false);
        };
        let Some(rings) = &mut socket.rings else {
            return Ok(false);
        };
        let attention = Some(rings.memory.load(layout::ATTENTION, Acquire));
        let is_new = std::mem::replace(&mut rings.attention, attention) != attention;
        if is_new {
            // Releasing the ring again wakes senders, whose budget may have changed.
            rings.shown.send_head = None;
            rings.attend_until = Some(rings.memory.load(layout::SEND.tail(), Acquire));
        }
        let Some(until) = rings.attend_until else {
            return Ok(false);
        };
        let caught_up = rings.send.head() >= until;

        let mut next = (0, FlowId(0));
        while let Some((route, flow, cancel_below)) = self.flow_from(id, next) {
            next = (route, FlowId(flow.0 + 1));
            self.fail_to(flow, cancel_below, Fate::Cancelled)?;
            self.hurry(flow);
        }
        if caught_up
            && let Some(rings) = self
                .sockets
                .get_mut(&id)
                .and_then(|socket| socket.rings.as_mut())
        {
            rings.attend_until = None;
        }
        Ok(is_new)
    }

    /// The socket's first route and flow from `first` on, and the flow's count below which to cancel.
    fn flow_from(&self, id: SocketId, first: (u16, FlowId)) -> Option<(u16, FlowId, u64)> {
        let socket = self.sockets.get(&id)?;
        let &(route, flow) = socket.flows.0.range(first..).next()?;
        let below = socket
            .rings
            .as_ref()?
            .memory
            .load(Route::at(route)?.cancel_below(), Relaxed);
        let saved = &self.flows.get(flow)?.saved;
        let below = below.saturating_sub(saved.route_base.count);
        // A cancel that had to wait may end within a run, and a run has one fate.
        Some((
            route,
            flow,
            if below > saved.settled_count {
                below.max(saved.next.count)
            } else {
                below
            },
        ))
    }
}
