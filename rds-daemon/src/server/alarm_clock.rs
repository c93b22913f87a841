//! Deadlines too near for epoll, whose timeouts round up to a millisecond.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rds_ib::Time;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// Beyond this, a millisecond late is of no account.
const PRECISE_WAIT: Duration = Duration::from_millis(8);

/// A timerfd that is never read: each expiry is a new edge, and setting it clears its count.
#[derive(Debug)]
pub(super) struct AlarmClock {
    timer: OwnedFd,
    set_for: Time,
}

impl AlarmClock {
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self {
            timer,
            set_for: Time::ZERO,
        })
    }

    /// Makes sure that the poll ends by `deadline`, and returns the timeout to give it.
    pub fn timeout(&mut self, now: Time, deadline: Time) -> Option<Duration> {
        let wait = deadline - now;
        if wait.is_zero() || wait > PRECISE_WAIT {
            return Some(wait);
        }
        // An alarm that comes too soon costs less than setting it at every sleep.
        if self.set_for <= now || deadline < self.set_for {
            let nanos = deadline.as_nanos();
            let it_value = Timespec {
                tv_sec: (nanos / 1_000_000_000) as _,
                tv_nsec: (nanos % 1_000_000_000) as _,
            };
            let setting = Itimerspec {
                it_value,
                it_interval: Timespec::default(),
            };
            if timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting).is_err() {
                return Some(wait);
            }
            self.set_for = deadline;
        }
        None
    }
}
