//! When to call a peer that no socket needs, for the sake of what its stream still keeps.
//!
//! A connection can end with runs unacknowledged, refusals unconfirmed or half a datagram stored, and
//! with neither side having anything more to send. The next connection frees them. The peer may be
//! gone for good, so the calls grow ever rarer.

use std::time::Duration;

use rds_ib::Time;

use crate::limits::{FIRST_LOOSE_END_WAIT, MAX_LOOSE_END_WAIT};

#[derive(Debug, Default)]
pub(super) struct LooseEnds {
    /// When the next call is due, and how long the wait for it is.
    next_call: Option<(Time, Duration)>,
}

impl LooseEnds {
    /// When to call next. A time that has come means now, and counts as a call.
    pub fn next_call(&mut self, now: Time) -> Time {
        let (at, wait) = *self
            .next_call
            .get_or_insert((now + FIRST_LOOSE_END_WAIT, FIRST_LOOSE_END_WAIT));
        if at <= now {
            let wait = (2 * wait).min(MAX_LOOSE_END_WAIT);
            self.next_call = Some((now + wait, wait));
        }
        at
    }

    /// The peer answers, so the next wait is the shortest again.
    pub fn reset(&mut self) {
        self.next_call = None;
    }
}
