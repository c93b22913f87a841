//! Telling a failed path from a lossy one or a paused peer: all paths are probed together, and the
//! current one has failed only if another keeps answering while it does not.

use std::time::Duration;

use crate::Time;
use crate::limits::{MAX_SEARCH_INTERVAL, MAX_SILENCE, SEARCH_ECHOES, SEARCH_INTERVAL};
use crate::soft::paths::Way;

/// After a start or an echo, this many rounds go out before they slow down.
const QUICK_ROUNDS: u32 = 2 * SEARCH_ECHOES;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub way: Way,
    pub round_trip: Duration,
    echoes: u32,
    echoed_at: Time,
}

#[derive(Debug)]
pub enum Step {
    Wait,
    Probe,
    Leave(Candidate),
    /// Nothing answers, so no path is to blame.
    GiveUp,
}

#[derive(Debug)]
pub struct Search {
    pub started_at: Time,
    /// The newest packet that the peer had acknowledged. A newer one clears the current path.
    pub acknowledged: u64,
    candidates: Vec<Candidate>,
    round_at: Time,
    rounds: u32,
    /// The sum of the intervals. Unlike the clock, it stands still while this process does.
    waited: Duration,
    verdict_at: Option<Time>,
}

impl Search {
    /// Of the `others` that work, the first is preferred.
    pub fn new(now: Time, acknowledged: u64, others: impl Iterator<Item = Way>) -> Self {
        let candidates = others.map(|way| Candidate {
            way,
            round_trip: Duration::ZERO,
            echoes: 0,
            echoed_at: Time::ZERO,
        });
        Self {
            started_at: now,
            acknowledged,
            candidates: candidates.collect(),
            round_at: now,
            rounds: 0,
            waited: Duration::ZERO,
            verdict_at: None,
        }
    }

    pub fn others(&self) -> impl Iterator<Item = Way> {
        self.candidates.iter().map(|candidate| candidate.way)
    }

    pub fn deadline(&self) -> Time {
        self.verdict_at
            .map_or(self.round_at, |at| at.min(self.round_at))
    }

    pub fn step(&mut self, now: Time) -> Step {
        let works = |candidate: &&Candidate| 2 * candidate.echoes >= SEARCH_ECHOES;
        if self.verdict_at.is_some_and(|at| at <= now)
            && let Some(&best) = self.candidates.iter().find(works)
        {
            return Step::Leave(best);
        }
        if now < self.round_at {
            return Step::Wait;
        }
        if self.waited >= MAX_SILENCE {
            return Step::GiveUp;
        }
        self.rounds += 1;
        let slowdown = self.rounds.saturating_sub(QUICK_ROUNDS).min(8);
        let interval = (SEARCH_INTERVAL * (1 << slowdown)).min(MAX_SEARCH_INTERVAL);
        self.waited += interval;
        self.round_at = now + interval;
        Step::Probe
    }

    /// Another path answered. The current one would take up to `timeout` to do the same.
    pub fn on_echo(&mut self, now: Time, way: Way, round_trip: Duration, timeout: Duration) {
        let mut candidates = self.candidates.iter_mut();
        let Some(candidate) = candidates.find(|candidate| candidate.way == way) else {
            return;
        };
        // A peer that wakes answers many probes at once, and may do so on this path first.
        if now - candidate.echoed_at < SEARCH_INTERVAL / 2 {
            return;
        }
        candidate.echoes += 1;
        (candidate.echoed_at, candidate.round_trip) = (now, round_trip);
        self.rounds = 0;
        self.round_at = self.round_at.min(now + SEARCH_INTERVAL);
        if candidate.echoes >= SEARCH_ECHOES {
            let grace = timeout.saturating_sub(round_trip).max(SEARCH_INTERVAL);
            self.verdict_at.get_or_insert(now + grace);
        }
    }
}
