//! Spacing out the first calls to peers.
//!
//! When many hosts call many others at once, handshakes wait for processors, are repeated, time out
//! and start again, until none ends. So past a small burst a daemon makes its first calls one by one.
//! It slows down only while two things hold: its last call was slow, and its own timer was late. Hosts
//! that are dead or far away thus hold up no others, and neither does a host that is merely busy.
//! Later calls have a back-off of their own.

use std::time::Duration;

use rds_ib::Time;
use rds_sock::shared::SharedMemory;

use super::{SessionKey, Sessions};
use crate::host::Host;
use crate::limits::{
    CALL_BURST, CALL_INTERVAL, CALL_LATENESS_FACTOR, CALL_TIME_FACTOR, MAX_CALL_INTERVAL,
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
    /// Since when the peer has had the chance to answer. A call of its own ends our wait in line.
    pub fn answerable_since(&mut self, now: Time, is_connected: bool) -> Time {
        match *self {
            Self::Unwanted => Time::ZERO,
            Self::Allowed(at) => at,
            Self::InLine => {
                if is_connected {
                    *self = Self::Allowed(now);
                }
                now
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct CallLine {
    waiting: Vec<SessionKey>,
    /// The calls that have been wanted since there was last none to wait for.
    burst: u32,
    latest: Option<(SessionKey, Time)>,
    /// The worst of late.
    lateness: Duration,
    next_at: Time,
    alarm: Alarm,
}

impl CallLine {
    /// Whether the call may be made at once. If not, it joins the line.
    fn admits(&mut self, now: Time, key: SessionKey) -> bool {
        if self.waiting.is_empty() && now >= self.next_at {
            (self.burst, self.next_at) = (0, now + CALL_INTERVAL * CALL_BURST);
            self.lateness = Duration::ZERO;
        }
        self.burst = self.burst.saturating_add(1);
        if self.burst > CALL_BURST {
            self.waiting.push(key);
        }
        self.burst <= CALL_BURST
    }

    /// Notes the call that was due at `next_at`.
    fn note_call(&mut self, now: Time, key: SessionKey) {
        self.lateness = (now - self.next_at).clamp(self.lateness / 2, MAX_CALL_INTERVAL);
        self.next_at = now + self.delay().max(CALL_INTERVAL);
        self.latest = Some((key, now));
    }

    /// How long a call may take because this host is short of processor time.
    pub fn delay(&self) -> Duration {
        (self.lateness.saturating_sub(PUNCTUAL_CALL_LATENESS) * CALL_LATENESS_FACTOR)
            .min(MAX_CALL_INTERVAL)
    }

    pub fn note_answer(&mut self, now: Time, key: SessionKey, timers: &mut Timers) {
        if let Some((_, called_at)) = self.latest.take_if(|(called, _)| *called == key) {
            let interval = ((now - called_at) * CALL_TIME_FACTOR).max(CALL_INTERVAL);
            self.next_at = self.next_at.min(called_at + interval);
            self.arm(timers);
        }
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
                self.call_line.note_call(host.now, key);
                break;
            }
        }
        self.call_line.arm(&mut host.timers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: SessionKey = SessionKey(0);

    /// Makes the next call `late`, has it answered after `answer`, and returns the wait for the next.
    fn interval(line: &mut CallLine, late: Duration, answer: Option<Duration>) -> Duration {
        let now = line.next_at + late;
        line.note_call(now, KEY);
        answer.inspect(|&took| line.note_answer(now + took, KEY, &mut Timers::default()));
        line.next_at - now
    }

    #[test]
    fn calls_slow_down_only_when_both_the_timer_and_the_answer_are_late() {
        let (line, ms) = (&mut CallLine::default(), Duration::from_millis(1));
        assert_eq!(interval(line, ms / 10, None), CALL_INTERVAL);
        assert_eq!(interval(line, ms / 10, Some(300 * ms)), CALL_INTERVAL);
        assert_eq!(interval(line, 4 * ms, Some(ms / 4)), 4 * ms);
        assert_eq!(interval(line, 4 * ms, Some(100 * ms)), 240 * ms);
        assert_eq!(interval(line, 9000 * ms, None), MAX_CALL_INTERVAL);
        let recovered = (0..12).map(|_| interval(line, Duration::ZERO, None));
        assert_eq!(recovered.last(), Some(CALL_INTERVAL));
    }
}
