//! Spacing out the first calls to peers.
//!
//! When many hosts call many others at once, handshakes wait for processors, are repeated, time out
//! and start again, until none ends. So past a small burst a daemon makes its first calls one by one.
//! It slows down only while two things hold: peers answer slowly, and its own timer is late. So
//! distance alone slows nothing, nor does load alone, and a dead host, which never answers, costs the
//! shortest interval. Later calls have a back-off of their own.

use std::time::Duration;

use rds_ib::Time;
use rds_sock::shared::SharedMemory;

use super::{SessionKey, Sessions};
use crate::host::Host;
use crate::limits::{
    CALL_BURST, CALL_INTERVAL, CALL_LATENESS_FACTOR, CALL_TIME_FACTOR, MAX_CALL_PAUSE,
    PUNCTUAL_CALL_LATENESS,
};
use crate::store::StoreMemory;
use crate::timers::{Alarm, Timer, Timers};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum FirstCall {
    #[default]
    Unwanted,
    InLine,
    Allowed(Time),
}

impl FirstCall {
    /// Since when the peer has had the chance to answer.
    pub fn answerable_since(self, now: Time) -> Time {
        match self {
            Self::Unwanted => Time::ZERO,
            Self::InLine => now,
            Self::Allowed(at) => at,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct CallLine {
    waiting: Vec<SessionKey>,
    /// The calls that have been wanted since there was last none to wait for.
    burst: u32,
    /// How late the timer was, and how long a handshake took. Each call halves what is remembered.
    lateness: Duration,
    answer_time: Duration,
    /// When the next call would be due without a pause, and when it is.
    soonest_at: Time,
    next_at: Time,
    alarm: Alarm,
}

impl CallLine {
    /// Whether the call may be made at once. If not, it joins the line.
    fn admits(&mut self, now: Time, key: SessionKey) -> bool {
        if self.waiting.is_empty() && now >= self.next_at {
            self.burst = 0;
            (self.lateness, self.answer_time) = Default::default();
            self.soonest_at = now + CALL_INTERVAL * CALL_BURST;
            self.next_at = self.soonest_at;
        }
        self.burst = self.burst.saturating_add(1);
        if self.burst > CALL_BURST {
            self.waiting.push(key);
        }
        self.burst <= CALL_BURST
    }

    /// Notes the call that was due at `next_at`.
    fn note_call(&mut self, now: Time) {
        self.lateness = (now - self.next_at).clamp(self.lateness / 2, MAX_CALL_PAUSE);
        self.answer_time /= 2;
        self.soonest_at = now + CALL_INTERVAL;
        self.next_at = self.soonest_at + self.pause();
    }

    /// Notes how long a session's first handshake took.
    pub fn note_answer(&mut self, now: Time, took: Duration, timers: &mut Timers) {
        if !self.waiting.is_empty() {
            self.answer_time = took.min(MAX_CALL_PAUSE / CALL_TIME_FACTOR);
            self.next_at = (self.soonest_at + self.pause()).max(self.next_at.min(now));
            timers.cancel(Timer::FirstCall, &mut self.alarm);
            self.arm(timers);
        }
    }

    fn pause(&self) -> Duration {
        (self.lateness.saturating_sub(PUNCTUAL_CALL_LATENESS) * CALL_LATENESS_FACTOR)
            .min(self.answer_time * CALL_TIME_FACTOR)
    }

    /// How much longer than usual a call may take now, because processor time is short.
    pub fn delay(&self, now: Time) -> Duration {
        self.next_at - now
    }

    pub fn forget(&mut self, key: SessionKey) {
        self.waiting.retain(|&waiting| waiting != key);
    }

    fn arm(&mut self, timers: &mut Timers) {
        if !self.waiting.is_empty() {
            timers.set_by(Timer::FirstCall, &mut self.alarm, self.next_at);
        }
    }
}

impl Sessions {
    /// Whether the session may call now. If not, it is served again when its turn comes.
    pub(super) fn may_call<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        key: SessionKey,
    ) -> bool {
        let (line, session) = (&mut self.call_line, &mut self.table[key.0]);
        if session.first_call == FirstCall::Unwanted {
            session.first_call = if session.connections > 0 || line.admits(host.now, key) {
                FirstCall::Allowed(Time::ZERO)
            } else {
                FirstCall::InLine
            };
            line.arm(&mut host.timers);
        }
        session.first_call != FirstCall::InLine
    }

    pub fn allow_next_call<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        self.call_line.alarm = None;
        while !self.call_line.waiting.is_empty() {
            // At random, or hosts that go through one list would all call the same peer.
            let waiting = &mut self.call_line.waiting;
            let key = waiting.swap_remove(host.random.usize(..waiting.len()));
            if self.table[key.0].first_call != FirstCall::InLine {
                continue;
            }
            let session = self.touch(key);
            session.first_call = FirstCall::Allowed(host.now);
            // A peer whose own call is on its way uses up no turn.
            if session.connection.is_none() && session.redial_at <= host.now {
                self.call_line.note_call(host.now);
                break;
            }
        }
        self.call_line.arm(&mut host.timers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Makes the next call `late`, has it answered after `answer`, and returns the pause that follows.
    fn pause(line: &mut CallLine, late: Duration, answer: Option<Duration>) -> Duration {
        line.waiting = vec![SessionKey(0)];
        let now = line.next_at + late;
        line.note_call(now);
        answer.inspect(|&took| line.note_answer(now, took, &mut Timers::default()));
        line.delay(now) - CALL_INTERVAL
    }

    #[test]
    fn calls_slow_down_only_when_both_the_timer_and_the_answer_are_late() {
        let line = &mut CallLine::default();
        assert_eq!(pause(line, MS, Some(300 * MS)), Duration::ZERO);
        assert_eq!(pause(line, 5 * MS, Some(MS / 4)), 4 * MS);
        assert_eq!(pause(line, 5 * MS, Some(100 * MS)), 240 * MS);
        assert_eq!(pause(line, 9000 * MS, Some(9000 * MS)), MAX_CALL_PAUSE);
        let recovered = (0..12).map(|_| pause(line, Duration::ZERO, Some(100 * MS)));
        assert_eq!(recovered.last(), Some(Duration::ZERO));
    }

    #[test]
    fn dead_hosts_cost_a_busy_daemon_no_more_than_one_slow_answer() {
        let line = &mut CallLine::default();
        let call_dead = |line: &mut _| (0..1000).map(|_| pause(line, 50 * MS, None)).sum();
        assert_eq!(Duration::ZERO, call_dead(line));
        pause(line, 50 * MS, Some(9000 * MS));
        assert!(MAX_CALL_PAUSE >= call_dead(line));
    }
}
