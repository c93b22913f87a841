//! The search for the largest packet that passes in one direction.
//!
//! Every round also tries the route's own size. So loss can at worst make the result a little low, and
//! a path is held to be cut only if that size was lost in every one of many rounds.

use rds_proto::limits::transport::MIN_MTU;

use crate::limits::BLACK_HOLE_ROUNDS;

const TRIES_PER_SIZE: u32 = 3;
/// Every packet's length is a multiple of this.
const STEP_BYTES: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct SizeSearch {
    route_mtu: u32,
    passed: u32,
    /// The smallest size above that which seems not to pass.
    too_big: Option<u32>,
    tries: u32,
    rounds: u32,
}

impl SizeSearch {
    /// The size to try in the next round, besides the route's.
    pub fn candidate(&self) -> Option<u32> {
        let low = self.passed.max(MIN_MTU as u32 - STEP_BYTES);
        let high = self.too_big.unwrap_or(u32::MAX).min(self.route_mtu);
        (high.saturating_sub(low) >= 2 * STEP_BYTES)
            .then(|| u32::midpoint(low, high) / STEP_BYTES * STEP_BYTES)
    }

    /// `largest_received` is over all rounds, so a probe that comes late still counts.
    pub fn note_round(&mut self, largest_received: u32, route_mtu: u32) {
        let tried = self.candidate();
        (self.route_mtu, self.rounds) = (route_mtu, self.rounds + 1);
        if largest_received > self.passed {
            (self.passed, self.tries) = (largest_received, 0);
            self.too_big = self.too_big.filter(|&size| size > largest_received);
        } else if tried.is_some() {
            self.tries += 1;
            if self.tries == TRIES_PER_SIZE {
                (self.too_big, self.tries) = (tried, 0);
            }
        }
    }

    pub fn largest_passed(&self) -> u32 {
        self.passed.min(self.route_mtu)
    }

    pub fn is_whole(&self) -> bool {
        self.passed >= self.route_mtu
    }

    pub fn is_cut(&self) -> bool {
        !self.is_whole() && self.rounds >= BLACK_HOLE_ROUNDS
    }

    pub fn is_over(&self) -> bool {
        self.is_whole() || (self.is_cut() && self.candidate().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::MAX_TRIAL_ROUNDS;

    fn search(route_mtu: u32, mut passes: impl FnMut(u32) -> bool) -> SizeSearch {
        let (mut search, mut largest) = (SizeSearch::default(), 0);
        while search.rounds == 0 || !search.is_over() {
            let probes = [route_mtu].into_iter().chain(search.candidate());
            largest = probes.filter(|&size| passes(size)).fold(largest, u32::max);
            search.note_round(largest, route_mtu);
            assert!(search.rounds <= MAX_TRIAL_ROUNDS);
        }
        search
    }

    #[test]
    fn every_limit_is_found_to_the_word() {
        for limit in (MIN_MTU as u32..9000).step_by(7) {
            let found = search(9000, |size| size <= limit);
            assert!(found.is_cut());
            assert_eq!(found.largest_passed(), limit & !3);
        }
        assert_eq!(search(1500, |_| true).rounds, 1);
    }

    #[test]
    fn loss_of_one_packet_in_four_is_not_taken_for_a_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        assert!((0..10_000).all(|_| search(1500, |_| random.u8(..4) != 0).is_whole()));
    }
}
