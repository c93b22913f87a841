//! The terms (deadline and pin) of a flow's datagrams.
//!
//! They are kept apart from the datagrams, one segment for each change, so that a flow without any
//! pays nothing, and a stretch in the middle of a flow can expire before those ahead of it.

use std::collections::{BTreeSet, VecDeque};

use rds_proto::local::record::Terms;

use crate::store::saved::{Mark, Segment};

/// Datagrams in a row on the same terms.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub terms: Terms,
    pub first_count: u64,
    pub end: Mark,
}

/// The index of a flow's stored segments.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    segments: VecDeque<Segment>,
    /// The deadline and first count of each segment that has yet to expire.
    deadlines: BTreeSet<(u64, u64)>,
}

impl Schedule {
    pub fn push(&mut self, segment: Segment, expired: bool) {
        if !expired && segment.terms.deadline != Terms::NONE.deadline {
            self.deadlines
                .insert((segment.terms.deadline, segment.start.count));
        }
        self.segments.push_back(segment);
    }

    #[inline]
    pub fn last(&self) -> Option<&Segment> {
        self.segments.back()
    }

    /// The span of the datagram that `count` others come before, in a flow that ends at `end`.
    pub fn span_at(&self, count: u64, end: Mark) -> Span {
        let after = self
            .segments
            .partition_point(|segment| segment.start.count <= count);
        let end = self
            .segments
            .get(after)
            .map_or(end, |segment| segment.start);
        match after.checked_sub(1).map(|index| self.segments[index]) {
            Some(segment) => Span {
                terms: segment.terms,
                first_count: segment.start.count,
                end,
            },
            None => Span {
                terms: Terms::NONE,
                first_count: 0,
                end,
            },
        }
    }

    /// Drops the segments that lie wholly before `count`, and returns how many they were.
    pub fn drop_before(&mut self, count: u64) -> u64 {
        let mut dropped = 0;
        while self
            .segments
            .get(1)
            .is_some_and(|next| next.start.count <= count)
        {
            self.drop_first();
            dropped += 1;
        }
        dropped
    }

    fn drop_first(&mut self) -> Option<()> {
        let segment = self.segments.pop_front()?;
        self.deadlines
            .remove(&(segment.terms.deadline, segment.start.count));
        Some(())
    }

    /// The deadline and first count of the next segment to expire.
    pub fn next_expiry(&self) -> Option<(u64, u64)> {
        self.deadlines.first().copied()
    }

    pub fn pop_expiry(&mut self) {
        self.deadlines.pop_first();
    }

    /// Empties it, and returns whether it has a little memory that another flow could use.
    pub fn recycle(&mut self) -> bool {
        while self.drop_first().is_some() {}
        (1..=64).contains(&self.segments.capacity())
    }
}
