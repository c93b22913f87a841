//! The client's sending half: the send ring, the table of destinations, and reports.
//!
//! The daemon must always be able to drain the ring, or one dead host would hold up every other. So
//! the sender counts what each destination has unsettled, and decides before it writes.

mod handover;
mod questions;
mod route_key;
mod take_over;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::PREFIX_BYTES;
use rds_proto::local::question::ANSWER_TAG;
use rds_proto::local::record::{REPORT_TAG, ReportRecord, SendTag, Subject, Terms};

use self::questions::Questions;
pub use self::route_key::RouteKey;
use super::layout::{self, MAX_ROUTES, MAX_UNREAD_REPORTS, MAX_UNSETTLED_BYTES, Route};
use super::{Consumer, Producer, Reservation, SharedMemory, Threshold};
use crate::report::{DatagramId, Report, UnreadReports};

/// With this many routes, an idle one is reused before another page of the table is touched.
const ROUTES_BEFORE_REUSE: usize = 64;

/// How many routes are tried for reuse while the table can still grow.
const REUSE_TRIES: usize = 4;

/// A budget below this can run out before the receiver acknowledges unasked.
const SMALL_BUDGET_BYTES: u64 = 1 << 20;

/// The fence after each send waits until the ring's cache lines have come from the daemon's
/// processor. So for payloads up to this size, the lines this far ahead are sent for early.
const PREPARED_PAYLOAD_BYTES: usize = 2048;
const PREPARE_AHEAD_BYTES: usize = 1024;
const CACHE_LINE_BYTES: usize = 64;

/// Why a datagram cannot be written now.
#[derive(Clone, Copy, Debug)]
pub enum SendBlock {
    /// Its destination has a send buffer's worth unsettled.
    Destination(Threshold),
    /// The ring is full, or the socket is at its limit of bytes or of destinations.
    Socket(Threshold),
    /// Only reading them helps.
    UnreadReports,
}

/// Leave to write one payload at `offset`, and then to commit it.
#[derive(Clone, Copy, Debug)]
pub struct Permit {
    pub offset: usize,
    payload_bytes: usize,
    route: u16,
    tag: SendTag,
    reservation: Reservation,
}

/// What must be settled for a flush to end.
#[derive(Debug)]
pub struct FlushMark(Vec<(SocketAddr, Threshold)>);

impl FlushMark {
    /// A destination that is still awaited, if any.
    pub fn awaited(&mut self, memory: &impl SharedMemory) -> Option<SocketAddr> {
        while self
            .0
            .pop_if(|(_, settled)| settled.is_reached(memory))
            .is_some()
        {}
        self.0.last().map(|&(destination, _)| destination)
    }
}

#[derive(Debug)]
struct RouteState {
    shared: Route,
    destination: SocketAddr,
    key: RouteKey,
    is_group: bool,
    sent_bytes: u64,
    sent_datagrams: u64,
    /// As last read: the shared word is read only when this would stop a send.
    settled_bytes: u64,
    id_offset: u64,
    /// The ids of datagrams that are reported, and may not be settled yet.
    reported: Vec<Range<u64>>,
}

impl RouteState {
    fn new(shared: Route, destination: SocketAddr) -> Self {
        Self {
            shared,
            destination,
            key: RouteKey::of(&destination),
            is_group: Mgid::at(destination).is_some(),
            sent_bytes: 0,
            sent_datagrams: 0,
            settled_bytes: 0,
            id_offset: 0,
            reported: Vec::new(),
        }
    }

    fn all_settled(&self) -> Threshold {
        Threshold {
            word: self.shared.settled_bytes(),
            at_least: self.sent_bytes,
        }
    }
}

#[derive(Debug)]
pub struct Sender {
    ring: Producer,
    report_ring: Consumer,
    routes: Vec<RouteState>,
    route_of: HashMap<SocketAddr, u16>,
    /// By [`RouteKey::hint_place`]: the last two routes that were looked up. They spare most sends the map.
    route_hints: [[u16; 2]; RouteKey::HINT_PLACES],
    /// That of the latest datagram.
    last_route: u16,
    reuse_hand: usize,
    budget_bytes: u64,
    sent_bytes: u64,
    sent_datagrams: u64,
    settled_bytes: u64,
    /// `sent_bytes` when the daemon was last asked to hurry for a small budget.
    hurried_at: u64,
    reports: UnreadReports,
    questions: Questions,
    must_ring: bool,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            ring: Producer::new(layout::SEND, 0),
            report_ring: Consumer::new(layout::REPORTS, 0),
            routes: Vec::new(),
            route_of: HashMap::new(),
            route_hints: [[0; 2]; _],
            last_route: 0,
            reuse_hand: 0,
            budget_bytes: layout::DEFAULT_BUFFER_BYTES as u64,
            sent_bytes: 0,
            sent_datagrams: 0,
            settled_bytes: 0,
            hurried_at: 0,
            reports: UnreadReports::default(),
            questions: Questions::default(),
            must_ring: false,
        }
    }
}

impl Sender {
    pub fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// The bytes of the unsettled payloads for hosts, other than `local`, that do not answer.
    pub(crate) fn unanswered_bytes(&self, memory: &impl SharedMemory, local: IpAddr) -> u64 {
        let unanswered = self.routes.iter().filter(|route| {
            let (word, bit) = route.shared.answering();
            route.destination.ip() != local && memory.load(word, Acquire) & bit == 0
        });
        let payloads = unanswered.map(|route| {
            let left = |sent: u64, settled| sent.saturating_sub(memory.load(settled, Acquire));
            let bytes = left(route.sent_bytes, route.shared.settled_bytes());
            let datagrams = left(route.sent_datagrams, route.shared.settled_datagrams());
            bytes.saturating_sub(datagrams * PREFIX_BYTES as u64)
        });
        payloads.sum()
    }

    pub(crate) fn has_unsettled(&self, memory: &impl SharedMemory, to: SocketAddr) -> bool {
        (self.routes.iter().filter(|route| route.destination == to))
            .any(|route| route.sent_bytes > memory.load(route.shared.settled_bytes(), Acquire))
    }

    /// Sets how much each destination may have unsettled. The last datagram may overshoot it.
    pub fn set_budget_bytes(&mut self, bytes: u64) {
        self.budget_bytes = bytes;
    }

    /// Whether the calls since the last look require the daemon's doorbell to be rung.
    #[inline]
    pub fn take_doorbell(&mut self) -> bool {
        std::mem::take(&mut self.must_ring)
    }

    /// Finds room for a payload of legal size.
    #[inline]
    pub fn reserve(
        &mut self,
        memory: &impl SharedMemory,
        destination: SocketAddr,
        payload_bytes: usize,
        terms: Terms,
    ) -> Result<Permit, SendBlock> {
        let route = self.admit(memory, destination)?;
        self.reserve_on(memory, route, payload_bytes, terms)
    }

    /// The common case of `reserve`: a host that was sent to lately, and no limit in sight.
    #[inline(always)]
    pub(crate) fn reserve_at_once(
        &mut self,
        memory: &impl SharedMemory,
        key: RouteKey,
        payload_bytes: usize,
        terms: Terms,
    ) -> Option<Permit> {
        self.collect_reports(memory);
        let route = self.hinted_route(key)?;
        if self.reports.len() >= MAX_UNREAD_REPORTS || self.may_be_over_budget(route) {
            return None;
        }
        self.reserve_on(memory, route, payload_bytes, terms).ok()
    }

    #[inline(always)]
    fn reserve_on(
        &mut self,
        memory: &impl SharedMemory,
        route: u16,
        payload_bytes: usize,
        terms: Terms,
    ) -> Result<Permit, SendBlock> {
        let (tag, terms_bytes) = if terms == Terms::NONE {
            (SendTag::Datagram { route }, 0)
        } else {
            (SendTag::DatagramOnTerms { route }, Terms::BYTES)
        };
        let reservation = self
            .ring
            .reserve(memory, terms_bytes + payload_bytes)
            .map_err(SendBlock::Socket)?;
        if terms_bytes != 0 {
            memory.write(reservation.offset, &terms.to_bytes::<{ Terms::BYTES }>());
        }
        let offset = reservation.offset + terms_bytes;
        if payload_bytes <= PREPARED_PAYLOAD_BYTES {
            let ahead = offset + payload_bytes.max(PREPARE_AHEAD_BYTES);
            for line in 0..=payload_bytes / CACHE_LINE_BYTES {
                memory.prepare_write(ahead + line * CACHE_LINE_BYTES);
            }
        }
        Ok(Permit {
            offset,
            payload_bytes,
            route,
            tag,
            reservation,
        })
    }

    /// Accepts the datagram of the latest permit. The daemon sees it after `publish`.
    #[inline(always)]
    pub fn commit(&mut self, memory: &impl SharedMemory, permit: Permit) -> DatagramId {
        self.ring
            .commit(memory, permit.reservation, permit.tag.to_bits());
        let bytes = (PREFIX_BYTES + permit.payload_bytes) as u64;
        let route = &mut self.routes[usize::from(permit.route)];
        let id = DatagramId::new(route.destination, route.sent_datagrams + route.id_offset);
        route.sent_bytes += bytes;
        route.sent_datagrams += 1;
        self.sent_bytes += bytes;
        self.sent_datagrams += 1;
        self.last_route = permit.route;
        id
    }

    #[inline(always)]
    pub fn publish(&mut self, memory: &impl SharedMemory) {
        self.must_ring |= self.ring.publish(memory);
    }

    /// Checks every limit but the ring's, and returns the destination's route.
    #[inline]
    pub fn admit(
        &mut self,
        memory: &impl SharedMemory,
        destination: SocketAddr,
    ) -> Result<u16, SendBlock> {
        self.collect_reports(memory);
        if self.reports.len() >= MAX_UNREAD_REPORTS {
            return Err(SendBlock::UnreadReports);
        }
        let index = match self.hinted_route(RouteKey::of(&destination)) {
            Some(index) => index,
            None => self.find_route(memory, destination)?,
        };
        if self.may_be_over_budget(index) {
            self.recheck_budgets(memory, index)?;
        }
        Ok(index)
    }

    #[inline(always)]
    fn hinted_route(&self, key: RouteKey) -> Option<u16> {
        let mut hints = self.route_hints[key.hint_place()].into_iter();
        hints.find(|&hint| {
            (self.routes.get(usize::from(hint))).is_some_and(|route| route.key == key)
        })
    }

    /// By what was last read. A group's budget can change at any time.
    #[inline(always)]
    fn may_be_over_budget(&self, index: u16) -> bool {
        let route = &self.routes[usize::from(index)];
        route.is_group
            || route.sent_bytes >= route.settled_bytes + self.budget_bytes
            || self.sent_bytes >= self.settled_bytes + MAX_UNSETTLED_BYTES
    }

    fn recheck_budgets(&mut self, memory: &impl SharedMemory, index: u16) -> Result<(), SendBlock> {
        let route = &mut self.routes[usize::from(index)];
        let (mut word, mut budget_bytes) = (route.shared.settled_bytes(), self.budget_bytes);
        route.settled_bytes = memory.load(word, Acquire);
        if route.is_group {
            word = route.shared.released_bytes();
            route.settled_bytes = route.settled_bytes.max(memory.load(word, Acquire));
            if let limit @ 1.. = memory.load(layout::GROUP_BUDGET, Relaxed) {
                budget_bytes = budget_bytes.min(limit);
            }
        }
        if route.sent_bytes >= route.settled_bytes + budget_bytes {
            let at_least = route.sent_bytes - budget_bytes + 1;
            if budget_bytes < SMALL_BUDGET_BYTES && self.hurried_at != self.sent_bytes {
                self.hurried_at = self.sent_bytes;
                self.call_attention(memory);
            }
            return Err(SendBlock::Destination(Threshold { word, at_least }));
        }
        self.settled_bytes = memory.load(layout::SETTLED_BYTES, Acquire);
        if self.sent_bytes >= self.settled_bytes + MAX_UNSETTLED_BYTES {
            return Err(Self::await_settling(self.settled_bytes));
        }
        Ok(())
    }

    fn await_settling(settled_bytes: u64) -> SendBlock {
        SendBlock::Socket(Threshold {
            word: layout::SETTLED_BYTES,
            at_least: settled_bytes + 1,
        })
    }

    #[cold]
    fn find_route(
        &mut self,
        memory: &impl SharedMemory,
        destination: SocketAddr,
    ) -> Result<u16, SendBlock> {
        let index = match self.route_of.get(&destination) {
            Some(&index) => index,
            None => self.assign_route(memory, destination)?,
        };
        let hints = &mut self.route_hints[RouteKey::of(&destination).hint_place()];
        *hints = [index, hints[0]];
        Ok(index)
    }

    fn assign_route(
        &mut self,
        memory: &impl SharedMemory,
        destination: SocketAddr,
    ) -> Result<u16, SendBlock> {
        // Read first: a route that settles during the search must end the wait.
        let settled_bytes = memory.load(layout::SETTLED_BYTES, Acquire);
        let index = match self.find_idle_route(memory) {
            Some(index) => {
                self.route_of.remove(&self.routes[index].destination);
                index
            }
            None => {
                let shared = Route::at(self.routes.len() as u16)
                    .ok_or(Self::await_settling(settled_bytes))?;
                self.routes.push(RouteState::new(shared, destination));
                self.routes.len() - 1
            }
        };
        let route = &mut self.routes[index];
        (route.destination, route.key) = (destination, RouteKey::of(&destination));
        route.is_group = Mgid::at(destination).is_some();
        route.reported.clear();
        // No id has passed the socket's count, so starting there keeps a destination's ids rising.
        route.id_offset = self.sent_datagrams - route.sent_datagrams;
        let address = destination.to_bytes::<{ SocketAddr::BYTES }>();
        memory.write(route.shared.destination(), &address);
        memory.store(route.shared.id_offset(), route.id_offset, Relaxed);
        self.route_of.insert(destination, index as u16);
        Ok(index as u16)
    }

    fn find_idle_route(&mut self, memory: &impl SharedMemory) -> Option<usize> {
        let tries = match self.routes.len() {
            ..ROUTES_BEFORE_REUSE => 0,
            MAX_ROUTES => MAX_ROUTES,
            _ => REUSE_TRIES,
        };
        (0..tries).find_map(|_| {
            self.reuse_hand = (self.reuse_hand + 1) % self.routes.len();
            let idle = self.routes[self.reuse_hand]
                .all_settled()
                .is_reached(memory);
            idle.then_some(self.reuse_hand)
        })
    }

    /// Starts or ends a watch.
    pub fn watch(
        &mut self,
        memory: &impl SharedMemory,
        subject: Subject,
        wanted: bool,
    ) -> Result<(), Threshold> {
        let tag = if wanted {
            SendTag::Watch
        } else {
            SendTag::Unwatch
        };
        self.write_record(memory, tag, &subject.to_bytes::<{ Subject::BYTES }>())
    }

    fn write_record(
        &mut self,
        memory: &impl SharedMemory,
        tag: SendTag,
        body: &[u8],
    ) -> Result<(), Threshold> {
        let reservation = self.ring.reserve(memory, body.len())?;
        memory.write(reservation.offset, body);
        self.ring.commit(memory, reservation, tag.to_bits());
        self.publish(memory);
        Ok(())
    }

    /// Marks what has been sent so far, to one destination or to all, and has the daemon hurry.
    pub fn begin_flush(
        &mut self,
        memory: &impl SharedMemory,
        only: Option<SocketAddr>,
    ) -> FlushMark {
        let awaited: Vec<_> = (self.routes.iter())
            .filter(|route| only.is_none_or(|only| only == route.destination))
            .map(|route| (route.destination, route.all_settled()))
            .filter(|(_, settled)| !settled.is_reached(memory))
            .collect();
        if !awaited.is_empty() {
            self.call_attention(memory);
        }
        FlushMark(awaited)
    }

    /// Cancels what has been sent to `destination`. The mark is reached once the daemon has done so.
    pub fn begin_cancel(
        &mut self,
        memory: &impl SharedMemory,
        destination: SocketAddr,
    ) -> FlushMark {
        if let Some(&index) = self.route_of.get(&destination) {
            let route = &self.routes[usize::from(index)];
            memory.store(route.shared.cancel_below(), route.sent_datagrams, Relaxed);
        }
        self.begin_flush(memory, Some(destination))
    }

    /// Bypasses the ring, which may be full at the very time that a cancel is wanted.
    pub fn call_attention(&mut self, memory: &impl SharedMemory) {
        // The call covers only what is published.
        self.publish(memory);
        let calls = memory.load(layout::ATTENTION, Relaxed);
        memory.store(layout::ATTENTION, calls.wrapping_add(1), Release);
        self.must_ring |= layout::SEND.consumer_sleep().take(memory);
    }

    /// Tells the daemon that nothing more will be sent.
    pub fn close(&mut self, memory: &impl SharedMemory) {
        self.publish(memory);
        self.must_ring |= self.ring.close(memory);
    }

    /// The daemon settles a datagram only once its report is in the ring, so after a reached mark
    /// this finds every report that the mark covers.
    #[inline]
    pub fn collect_reports(&mut self, memory: &impl SharedMemory) {
        if memory.load(layout::REPORTS.tail(), Relaxed) != self.report_ring.head() {
            self.drain_report_ring(memory);
        }
    }

    #[cold]
    fn drain_report_ring(&mut self, memory: &impl SharedMemory) {
        while let Ok(Some(record)) = self.report_ring.peek(memory) {
            match record.tag {
                REPORT_TAG => {
                    let bytes = memory.read_array::<{ ReportRecord::BYTES }>(record.offset);
                    if let Ok(report) = ReportRecord::from_bytes(&bytes) {
                        self.note_reported(memory, report);
                        self.reports.add(report);
                    }
                }
                ANSWER_TAG => self.questions.take_in(memory, record),
                _ => {}
            }
            self.report_ring.advance(record);
        }
        self.must_ring |= self.report_ring.release(memory);
    }

    /// Whether collected reports are waiting to be taken.
    #[inline]
    pub fn has_reports(&self) -> bool {
        self.reports.len() != 0
    }

    /// Takes an unread report, about one destination or about any.
    pub fn take_report(
        &mut self,
        memory: &impl SharedMemory,
        only: Option<SocketAddr>,
    ) -> Option<Report> {
        self.collect_reports(memory);
        self.reports.take(only)
    }
}
