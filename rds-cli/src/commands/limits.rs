//! When a command that listens has heard enough.

use std::time::{Duration, Instant};

use humantime::format_duration;

use crate::failure::Failure;
use crate::units::{counted, grouped};
use crate::wait::{self, Interrupt};

/// Progress towards `--count`, `--timeout` or a signal, whichever comes first.
pub struct Limits {
    count: Option<u64>,
    timeout: Option<Duration>,
    pub deadline: Option<Instant>,
    pub received: u64,
}

impl Limits {
    pub fn start(count: Option<u64>, timeout: Option<Duration>) -> Self {
        Self {
            count,
            timeout,
            deadline: timeout.map(|timeout| Instant::now() + timeout),
            received: 0,
        }
    }

    pub fn wants_more(&self) -> bool {
        Some(self.received) != self.count
    }

    pub fn may_wait(&self, interrupt: &Interrupt) -> bool {
        self.wants_more() && !interrupt.is_raised() && !wait::has_passed(self.deadline)
    }

    /// The failure, if fewer came than were wanted. `hint` is for a timeout.
    pub fn shortfall(&self, noun: &str, hint: &str) -> Option<Failure> {
        let wanted = counted(self.count.filter(|_| self.wants_more())?, noun);
        let failure = Failure::new(format!("received {} of {wanted}", grouped(self.received)));
        Some(match self.timeout {
            Some(timeout) if wait::has_passed(self.deadline) => failure
                .caused_by(format!("the timeout of {} ended", format_duration(timeout)))
                .hint(hint),
            _ => failure.caused_by("interrupted"),
        })
    }
}
