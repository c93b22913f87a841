//! One socket's datagrams to one destination, from their acceptance to their fate.
//!
//! The queue runs from the oldest datagram without a fate, past `next`, the first byte never
//! transmitted, to the newest. A flow exists only while it has bytes.

use rds_ib::Time;
use rds_proto::codec::Field;
use rds_proto::datagram::{PREFIX_BYTES, SocketId, count_alike};
use rds_proto::local::record::Terms;

use super::schedule::{Schedule, Span};
use crate::store::saved::{LoggedRun, Mark, SavedFlow, Segment};
use crate::store::{Claim, Cursor, RecordId, Store, StoreFull, StoreMemory};
use crate::timers::Alarm;

/// Never given out twice, so a stale one finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u64);

#[derive(Debug)]
pub struct Flow {
    pub saved: SavedFlow,
    pub(super) record: RecordId,
    /// At `saved.next`.
    pub(super) cursor: Cursor,
    pub(super) schedule: Schedule,
    /// Flows between the same two ports send one after another, oldest first.
    pub(super) before: Option<FlowId>,
    pub(super) after: Option<FlowId>,
    /// Its part of what is counted as queued for its host.
    pub(super) counted_bytes: u64,
    /// Somebody is waiting for the acknowledgement of the bytes up to here.
    pub hurry_until: u64,
    /// It is on the agenda, or in a session's or a port's line.
    pub in_line: bool,
    pub(super) alarm: Alarm,
    pub(super) changed: bool,
    pub(super) unpublished: bool,
}

impl Flow {
    pub fn id(&self) -> FlowId {
        FlowId(self.saved.id)
    }

    pub fn is_empty(&self) -> bool {
        self.saved.queue.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        self.saved.next.position < self.saved.queue.end()
    }

    /// Whether the run's bytes are still here. If not, it was cancelled, or expired.
    pub fn holds(&self, run: &LoggedRun) -> bool {
        self.saved.queue.start() <= run.start.position
    }

    /// Whether a recovered run that it holds lies outside what it has transmitted.
    pub fn contradicts(&self, run: &LoggedRun) -> bool {
        let (start, next) = (run.start, self.saved.next);
        self.holds(run)
            && (start.position.saturating_add(run.header.body_bytes.into()) > next.position
                || start.count.saturating_add(run.datagrams.into()) > next.count
                || start.count < self.saved.settled_count
                || run.header.destination_port != self.saved.destination.port())
    }

    pub(super) fn head(&self) -> Mark {
        Mark {
            position: self.saved.queue.start(),
            count: self.saved.settled_count,
        }
    }

    fn end(&self) -> Mark {
        Mark {
            position: self.saved.queue.end(),
            count: self.saved.accepted_count,
        }
    }

    /// The head in the route's own counts. The client chose their base, so they may wrap.
    pub(super) fn route_progress(&self) -> Mark {
        self.on_route(self.head())
    }

    /// The end, likewise.
    pub(super) fn route_end(&self) -> Mark {
        self.on_route(self.end())
    }

    fn on_route(&self, mark: Mark) -> Mark {
        let base = self.saved.route_base;
        Mark {
            position: base.position.wrapping_add(mark.position),
            count: base.count.wrapping_add(mark.count),
        }
    }

    pub(super) fn span_at(&self, count: u64) -> Span {
        self.schedule.span_at(count, self.end())
    }

    /// Whether the segment with this deadline and first count has been reported.
    #[inline]
    pub(super) fn has_expired(&self, deadline: u64, first_count: u64) -> bool {
        (deadline, first_count) <= (self.saved.expired_deadline, self.saved.expired_count)
    }

    pub(super) fn is_expired(&self, span: Span) -> bool {
        self.has_expired(span.terms.deadline, span.first_count)
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        let expiry = self
            .schedule
            .next_expiry()
            .map_or(u64::MAX, |(deadline, _)| deadline);
        Some(expiry.min(self.saved.abandon_at))
            .filter(|&at| at != u64::MAX)
            .map(Time::from_nanos)
    }

    /// Whether a datagram with no deadline and no pin needs no more than room.
    #[inline]
    pub(super) fn has_no_segments(&self) -> bool {
        self.schedule.last().is_none()
    }

    /// Makes room for a datagram on `terms`. The caller must then append it.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        bytes: u64,
        terms: Terms,
        claim: Claim,
    ) -> Result<(), StoreFull> {
        let same_terms = match self.schedule.last() {
            None => terms == Terms::NONE,
            Some(last) => {
                last.terms == terms && !self.has_expired(terms.deadline, last.start.count)
            }
        };
        if !same_terms || bytes > self.saved.queue.slack() {
            store.check_room(bytes + Segment::BYTES as u64, claim)?;
        }
        if !same_terms {
            // A deadline already passed must still sort after the segments already reported.
            let deadline = terms.deadline.max(self.saved.expired_deadline).max(1);
            let segment = Segment {
                start: self.end(),
                terms: Terms { deadline, ..terms },
            };
            store.push(&mut self.saved.segments, &segment);
            self.schedule.push(segment, false);
        }
        Ok(())
    }

    /// Walks whole datagrams from `cursor`: at least one, and no more than fit in `max_bytes` and
    /// `max_count`. Returns their bytes and their count.
    pub(super) fn measure(
        &self,
        store: &Store<impl StoreMemory>,
        mut cursor: Cursor,
        max_bytes: u64,
        max_count: u64,
    ) -> (u64, u64) {
        let queue = &self.saved.queue;
        let start = cursor.position();
        let (mut bytes, mut count) = (0, 0);
        // The rest of the chunk that the walk is in.
        let mut piece: &[u8] = &[];
        while count < max_count {
            let prefix = match piece.first_chunk() {
                Some(&prefix) => prefix,
                None => {
                    store.seek(queue, &mut cursor, start + bytes);
                    let mut prefix = [0; PREFIX_BYTES];
                    store.read(queue, &mut { cursor }, &mut prefix);
                    piece = store.next_piece(
                        queue,
                        &mut { cursor },
                        (queue.end() - start - bytes) as usize,
                    );
                    prefix
                }
            };
            let size = PREFIX_BYTES + u32::from_be_bytes(prefix) as usize;
            if count > 0 && bytes + size as u64 > max_bytes {
                break;
            }
            let allowed = (max_bytes - bytes).min(piece.len() as u64) as usize;
            let alike = (count_alike(&piece[..allowed], size) as u64).clamp(1, max_count - count);
            bytes += alike * size as u64;
            count += alike;
            piece = piece.get(alike as usize * size..).unwrap_or_default();
        }
        (bytes, count)
    }

    /// The bytes and count of the unsent datagrams on one set of terms that fit in `max_bytes`, but at least one. `next`
    /// must lie between datagrams.
    pub fn next_batch(&self, store: &Store<impl StoreMemory>, max_bytes: u64) -> (u64, u64) {
        let next = self.saved.next;
        let span = self.span_at(next.count);
        let (bytes, datagrams) = (
            span.end.position - next.position,
            span.end.count - next.count,
        );
        if bytes > max_bytes {
            self.measure(store, self.cursor, max_bytes, datagrams)
        } else {
            (bytes, datagrams)
        }
    }

    /// The socket that the next run is pinned to.
    pub fn next_pin(&self) -> SocketId {
        match self.saved.group {
            Some(group) => super::group::pin(group),
            None => self.span_at(self.saved.next.count).terms.pin,
        }
    }

    /// Where the next run starts.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Moves `next` past a run in which `datagrams` end, and which leaves `fragment_left` of another.
    pub fn pass(
        &mut self,
        store: &Store<impl StoreMemory>,
        bytes: u64,
        datagrams: u64,
        fragment_left: u32,
    ) {
        let next = self.saved.next;
        self.move_next(
            store,
            Mark {
                position: next.position + bytes,
                count: next.count + datagrams,
            },
        );
        self.saved.fragment_left = fragment_left;
        self.skip_expired(store);
    }

    fn move_next(&mut self, store: &Store<impl StoreMemory>, to: Mark) {
        store.seek(&self.saved.queue, &mut self.cursor, to.position);
        self.saved.next = to;
        self.saved.fragment_left = 0;
    }

    /// Moves `next` past datagrams that expired unsent.
    pub(super) fn skip_expired(&mut self, store: &Store<impl StoreMemory>) {
        while self.has_unsent() {
            let span = self.span_at(self.saved.next.count);
            if !self.is_expired(span) {
                break;
            }
            self.move_next(store, span.end);
            self.saved.passed_over = true;
        }
    }

    /// Drops the datagrams before `to`, which have their fates, and any expired ones that follow.
    pub(super) fn drop_to(&mut self, store: &mut Store<impl StoreMemory>, mut to: Mark) {
        while to.count < self.saved.accepted_count {
            let span = self.span_at(to.count);
            if !self.is_expired(span) {
                break;
            }
            to = span.end;
            self.saved.passed_over |= self.saved.next.position < to.position;
        }
        if self.saved.next.position < to.position {
            self.move_next(store, to);
        }
        store.pop_to(&mut self.saved.queue, to.position);
        self.saved.settled_count = to.count;
        let segments_start = self.saved.segments.start()
            + self.schedule.drop_before(to.count) * Segment::BYTES as u64;
        store.pop_to(&mut self.saved.segments, segments_start);
    }
}
