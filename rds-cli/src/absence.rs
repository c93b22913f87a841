//! Waiting for a daemon: a moment for one that is starting, and with a word for one that has gone.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::time::{Duration, Instant};

use rds_sock::{Error, RdsSocket};

use crate::failure::{Failure, Result};
use crate::output::notice;

/// How long a daemon that was started on the line before is waited for, and how often it is tried.
const START_TIME: Duration = Duration::from_secs(2);
const START_POLL_TIME: Duration = Duration::from_millis(10);

/// Tries `connect` until a daemon listens, but not for long.
pub fn once_started<T>(connect: impl Fn() -> rds_sock::Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match connect() {
            Err(Error::NoDaemon { cause, .. })
                if matches!(cause.kind(), NotFound | ConnectionRefused)
                    && start.elapsed() < START_TIME =>
            {
                std::thread::sleep(START_POLL_TIME)
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// The socket re-attaches by itself; this only keeps the user informed, once for each absence.
#[derive(Debug, Default)]
pub struct Absence {
    since: Option<Instant>,
}

impl Absence {
    /// Looks whether `socket` is without a daemon, and says so if that is news.
    pub fn observe(&mut self, socket: &RdsSocket) -> bool {
        if socket.is_attached() {
            self.since = None;
        } else if self.since.is_none() {
            self.since = Some(Instant::now());
            notice("waiting for the daemon: it has stopped, and this goes on when it is back");
        }
        self.is_on()
    }

    /// Whether the daemon was away at the last look.
    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    pub fn has_lasted(&self, limit: Option<Duration>) -> bool {
        self.since
            .zip(limit)
            .is_some_and(|(since, limit)| since.elapsed() >= limit)
    }

    /// Names the daemon as the reason for `failure`, if it is away.
    pub fn explain(&self, failure: Failure) -> Failure {
        if !self.is_on() {
            return failure;
        }
        failure
            .caused_by("the daemon has stopped, and has not come back")
            .hint("start `rdsd` again; its log may say why it stopped")
    }
}
