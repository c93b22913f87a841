//! How every blocking call waits: yield for a moment, then announce, look again, and sleep.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::RdsSocket;
use super::readiness::Ready;
use crate::os::monotonic_nanos;
use crate::shared::{SleepFlag, layout};
use crate::{Error, Result};

/// What a receive waits on.
pub(super) const FOR_INPUT: &[SleepFlag] = &[layout::RECEIVE.consumer_sleep()];

/// What a send or a flush waits on. The daemon settles nothing while the report ring is full.
pub(super) const FOR_ROOM: &[SleepFlag] = &[
    layout::SEND.producer_sleep(),
    layout::REPORTS.consumer_sleep(),
];

pub(super) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Patience {
    None,
    For(Duration),
    Endless,
}

impl Patience {
    pub(super) fn within(timeout: Option<Duration>) -> Self {
        timeout.map_or(Self::Endless, Self::For)
    }

    /// When a wait that starts now ends.
    pub(super) fn deadline(self) -> Option<u64> {
        match self {
            Self::None => Some(0),
            Self::For(timeout) => Some(monotonic_nanos().saturating_add(nanos(timeout))),
            Self::Endless => None,
        }
    }
}

/// The outcome of one try at a call.
pub(super) enum Attempt<T> {
    Done(T),
    /// Not yet, because of this destination if there is one.
    Blocked(Option<SocketAddr>),
}

impl RdsSocket {
    pub(super) fn read_patience(&self) -> Patience {
        self.patience(self.read_timeout())
    }

    pub(super) fn write_patience(&self) -> Patience {
        self.patience(self.write_timeout())
    }

    fn patience(&self, timeout: Option<Duration>) -> Patience {
        if self.nonblocking.load(Relaxed) {
            Patience::None
        } else {
            Patience::within(timeout)
        }
    }

    /// Repeats `attempt` until it is done. The daemon rings when something behind `flags` changes.
    pub(super) fn wait<T>(
        &self,
        flags: &[SleepFlag],
        patience: Patience,
        mut attempt: impl FnMut() -> Result<Attempt<T>>,
    ) -> Result<T> {
        let deadline = patience.deadline();
        let mut now = monotonic_nanos();
        let (started, spin_until) = (now, now + self.spinner.spin_nanos());
        let mut ticket = None;
        loop {
            // First, so that the attempt sees all that the daemon did before it left.
            let attached = self.reattach();
            let blocked_by = match attempt()? {
                Attempt::Done(value) => {
                    self.spinner.note_wait(now - started);
                    return Ok(value);
                }
                Attempt::Blocked(destination) => destination,
            };
            let attached = attached?;
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Err(match patience {
                    Patience::None => blocked_by.map_or(Error::WouldBlock, Error::Congested),
                    _ => Error::TimedOut(blocked_by),
                });
            }
            if !attached {
                ticket = None;
                self.await_daemon(deadline)?;
                now = monotonic_nanos();
            } else if now < spin_until && self.spinner.may_spin(now) {
                now = self.spinner.yield_at(now);
            } else if let Some(ticket) = ticket.take() {
                let woken = self.doorbell.wait(ticket, deadline);
                // The wake-up may have been meant for a thread that polls the descriptor.
                self.show_readiness(Ready::NOTHING);
                woken?;
                now = monotonic_nanos();
            } else {
                ticket = Some(self.doorbell.ticket());
                flags.iter().for_each(|flag| flag.raise(&self.memory));
            }
        }
    }
}
