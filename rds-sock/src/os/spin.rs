//! A brief wait by yielding, before a real sleep.
//!
//! On a quiet host it halves the round trip. On a busy one a yield costs a whole time slice, so a
//! slow yield turns spinning off: briefly at first, and for up to a second if it happens again.
//!
//! A spin that ends just before the work comes costs both the spin and the wake-up, which makes the
//! other side's spin too short in turn. So its length follows the waits that are really seen.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::time::{ClockId, clock_gettime};

const SHORTEST_SPIN_NANOS: u64 = 25_000;
const LONGEST_SPIN_NANOS: u64 = 200_000;

const SLOW_YIELD_NANOS: u64 = 1_000_000;
const SHORTEST_PAUSE_NANOS: u64 = 4_000_000;
const LONGEST_PAUSE_NANOS: u64 = 1_000_000_000;

/// A slow yield within this time of the end of a pause shows that the host is still busy.
const RELAPSE_NANOS: u64 = 50_000_000;

/// The clock that deadlines are given in, the same for every process of the host.
#[inline]
pub fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[derive(Debug, Default)]
pub struct Spinner {
    paused_until: AtomicU64,
    last_pause: AtomicU64,
    spin_nanos: AtomicU64,
}

impl Spinner {
    /// How long to go on yielding after the last work.
    #[inline]
    pub fn spin_nanos(&self) -> u64 {
        self.spin_nanos.load(Relaxed).max(SHORTEST_SPIN_NANOS)
    }

    /// Learns from a wait that ended in work.
    #[inline]
    pub fn note_wait(&self, nanos: u64) {
        let spin = self.spin_nanos();
        if nanos > spin {
            let would_have_paid = nanos <= LONGEST_SPIN_NANOS;
            self.spin_nanos.store(
                if would_have_paid {
                    LONGEST_SPIN_NANOS
                } else {
                    spin / 2
                },
                Relaxed,
            );
        }
    }

    pub fn may_spin(&self, now: u64) -> bool {
        now >= self.paused_until.load(Relaxed)
    }

    /// Yields the processor at time `before`, and returns the time after.
    pub fn yield_at(&self, before: u64) -> u64 {
        std::thread::yield_now();
        let after = monotonic_nanos();
        self.judge_yield(before, after);
        after
    }

    fn judge_yield(&self, before: u64, after: u64) {
        if after - before <= SLOW_YIELD_NANOS {
            return;
        }
        let relapsed = before < self.paused_until.load(Relaxed) + RELAPSE_NANOS;
        let longer = if relapsed {
            self.last_pause.load(Relaxed) * 4
        } else {
            0
        };
        let pause = longer.clamp(SHORTEST_PAUSE_NANOS, LONGEST_PAUSE_NANOS);
        self.last_pause.store(pause, Relaxed);
        self.paused_until.store(after + pause, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn the_spin_grows_to_cover_short_waits_and_shrinks_with_long_ones() {
        let spinner = Spinner::default();
        let spins = [10_000, 60_000, 10_000, MS, MS, MS, MS].map(|wait| {
            spinner.note_wait(wait);
            spinner.spin_nanos() / 1000
        });
        assert_eq!(spins, [25, 200, 200, 100, 50, 25, 25]);
    }

    #[test]
    fn one_slow_yield_pauses_spinning_briefly_and_many_for_a_second() {
        let spinner = Spinner::default();
        let mut now = 10_000 * MS;
        spinner.judge_yield(now, now + MS / 2);
        assert!(spinner.may_spin(now + MS));

        for pause in [4, 16, 64, 256, 1000, 1000] {
            spinner.judge_yield(now, now + 3 * MS);
            now += (3 + pause) * MS;
            assert!(
                !spinner.may_spin(now - 1) && spinner.may_spin(now),
                "{pause} ms"
            );
        }

        now += 1000 * MS;
        spinner.judge_yield(now, now + 3 * MS);
        assert!(spinner.may_spin(now + 7 * MS));
    }
}
