//! Which of a socket's datagrams for a group have reached some member.
//!
//! A member that joined late may get its datagrams before a slower one gets those ahead of them,
//! which leaves a hole. Several holes are kept as one, so that a doubt ends in a report, never in
//! silence.

use std::ops::Range;

use crate::store::saved::Reached;

impl Reached {
    pub(super) fn below(count: u64) -> Self {
        Self {
            hole_start: count,
            hole_end: count,
            end: count,
        }
    }

    pub(super) fn add(&mut self, counts: Range<u64>) {
        if counts.contains(&self.hole_start) {
            self.hole_start = counts.end.min(self.hole_end);
        } else if counts.start < self.hole_end && self.hole_end <= counts.end {
            self.hole_end = counts.start.max(self.hole_start);
        }
        if counts.start > self.end {
            if self.hole_start == self.hole_end {
                self.hole_start = self.end;
            }
            self.hole_end = counts.start;
        }
        self.end = self.end.max(counts.end);
    }

    /// The start and the end of each stretch that has been reached.
    pub(super) fn stretches(self) -> [(u64, u64); 2] {
        [(0, self.hole_start), (self.hole_end, self.end)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unreached(deliveries: &[Range<u64>]) -> Vec<u64> {
        let mut reached = Reached::below(10);
        deliveries
            .iter()
            .for_each(|counts| reached.add(counts.clone()));
        let is_reached = |count: &u64| {
            reached
                .stretches()
                .iter()
                .any(|&(start, end)| (start..end).contains(count))
        };
        (10..20).filter(|count| !is_reached(count)).collect()
    }

    #[test]
    fn what_a_late_member_gets_does_not_cover_what_came_before_it() {
        assert_eq!(unreached(&[10..12, 15..20]), [12, 13, 14]);
        assert_eq!(unreached(&[10..12, 15..20, 12..14]), [14]);
        assert_eq!(unreached(&[15..20, 13..16]), [10, 11, 12]);
        assert_eq!(unreached(&[15..20, 10..17]), []);
    }

    #[test]
    fn nothing_counts_as_reached_that_was_not_delivered() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let deliveries: Vec<_> = (0..random.usize(..6))
                .map(|_| (random.u64(10..20), random.u64(1..4)))
                .map(|(start, len)| start..start + len)
                .collect();
            let unreached = unreached(&deliveries);
            let is_delivered = |count| deliveries.iter().any(|counts| counts.contains(&count));
            assert!(
                (10..20).all(|count| is_delivered(count) || unreached.contains(&count)),
                "{deliveries:?}"
            );
        }
    }
}
