//! The connections that have no socket, and something to be served.
//!
//! A bind or an `info` costs as much as thousands of datagrams. So users take turns at them, and all
//! together get half of the daemon's time at most.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use rds_ib::Time;

use crate::limits::{MAX_REQUEST_PAUSE, REQUEST_BURST_TIME};

#[derive(Debug, Default)]
pub(super) struct Callers {
    /// Clients' keys, by user. No line is empty.
    lines: BTreeMap<u32, VecDeque<usize>>,
    last_uid: u32,
    /// When the time spent on them so far will have been matched by time for all else.
    paid_at: Time,
    paused_until: Option<Time>,
}

impl Callers {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn push(&mut self, uid: u32, key: usize) {
        self.lines.entry(uid).or_default().push_back(key);
    }

    /// The first of the next user's.
    pub fn pop(&mut self) -> Option<usize> {
        let later = self.lines.range((Excluded(self.last_uid), Unbounded));
        self.last_uid = *later.chain(&self.lines).next()?.0;
        let line = self.lines.get_mut(&self.last_uid)?;
        let key = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&self.last_uid);
        }
        key
    }

    pub fn paused_until(&self) -> Option<Time> {
        self.paused_until
    }

    /// Whether they may be served at `now`.
    pub fn resume(&mut self, now: Time) -> bool {
        self.paused_until.take_if(|until| *until <= now);
        self.paused_until.is_none()
    }

    /// Notes that they were served from `start` to `end`.
    pub fn charge(&mut self, start: Time, end: Time) {
        let paid_at = self.paid_at.max(start) + 2 * (end - start);
        self.paid_at = paid_at.min(end + MAX_REQUEST_PAUSE);
        let pause = self.paid_at - (end + REQUEST_BURST_TIME);
        self.paused_until = (!pause.is_zero()).then_some(end + pause);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn users_take_turns_however_many_connections_each_has() {
        let mut callers = Callers::default();
        (0..4).for_each(|key| callers.push(1000, key));
        callers.push(0, 9);
        let order = Vec::from_iter(std::iter::from_fn(|| callers.pop()));
        assert_eq!(order, [0, 9, 1, 2, 3]);
    }

    #[test]
    fn a_flood_gets_half_of_the_time_and_a_lone_request_no_pause() {
        let (mut callers, step) = (Callers::default(), Duration::from_millis(1));
        callers.charge(Time::ZERO, Time::ZERO + step);
        assert_eq!(callers.paused_until(), None);
        let mut served = 0;
        for now in (1..1000).map(|count| Time::ZERO + step * count) {
            if callers.resume(now) {
                callers.charge(now, now + step);
                served += 1;
            }
        }
        assert!((495..510).contains(&served), "{served}");
    }
}
