//! When connection management may send: the repeats of a message, and answers to strays.

use std::time::Duration;

use crate::Time;
use crate::limits::{
    CM_PATIENCE, FIRST_CM_RETRY, MAX_DEFERRAL, MAX_RETRY_INTERVAL, STRAY_ANSWER_BURST,
    STRAY_ANSWER_INTERVAL,
};

/// The schedule of a message that is repeated until it is answered.
///
/// Patience is spent by the interval and not by the clock, so a paused process loses none.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub started_at: Time,
    pub due_at: Time,
    interval: Duration,
    waited: Duration,
    patience: Duration,
}

impl Retry {
    pub fn new(now: Time) -> Self {
        Self::with_patience(now, CM_PATIENCE)
    }

    pub fn with_patience(now: Time, patience: Duration) -> Self {
        Self {
            started_at: now,
            due_at: now + FIRST_CM_RETRY,
            interval: FIRST_CM_RETRY,
            waited: Duration::ZERO,
            patience,
        }
    }

    /// Puts the next try off, at no cost in patience.
    #[must_use]
    pub fn with_slack(mut self, slack: Duration) -> Self {
        self.due_at = self.due_at + slack;
        self
    }

    /// Moves on to the next try. Returns false if there is none.
    pub fn advance(&mut self, now: Time) -> bool {
        self.waited += self.interval;
        self.interval = (self.interval * 2).min(MAX_RETRY_INTERVAL);
        self.due_at = now + self.interval;
        self.waited < self.patience
    }

    /// Waits for `wait` from now, and then as long as usual.
    pub fn extend(&mut self, wait: Duration) {
        self.patience = self.waited.saturating_add(wait).min(MAX_DEFERRAL) + CM_PATIENCE;
    }
}

/// Limits the answers to packets that belong to no channel.
#[derive(Debug, Default)]
pub struct StrayAllowance {
    /// When it will be whole again.
    repaid_at: Time,
}

impl StrayAllowance {
    pub fn take(&mut self, now: Time) -> bool {
        let allowed = self.repaid_at - now < STRAY_ANSWER_INTERVAL * STRAY_ANSWER_BURST;
        if allowed {
            self.repaid_at = self.repaid_at.max(now) + STRAY_ANSWER_INTERVAL;
        }
        allowed
    }
}
