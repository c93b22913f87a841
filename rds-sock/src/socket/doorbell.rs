//! The Unix socket after a bind: it carries wake-ups both ways, and its end says that a side is gone.
//!
//! Only one thread at a time reads it, and passes each wake-up on to the others.

use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rds_proto::local::WAKE_FRAME;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::lock;
use crate::os::monotonic_nanos;
use crate::{Error, Result};

/// Taken before a last look at the rings. A wait with it ends at once if the bell has rung since.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket(u64);

#[derive(Debug, Default)]
struct Listeners {
    rings: u64,
    someone_reads: bool,
    followers: usize,
}

#[derive(Debug)]
pub(super) struct Doorbell {
    stream: UnixStream,
    listeners: Mutex<Listeners>,
    passed_on: Condvar,
    hung_up: AtomicBool,
}

impl Doorbell {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            listeners: Mutex::default(),
            passed_on: Condvar::new(),
            hung_up: AtomicBool::new(false),
        }
    }

    /// Whether the daemon is known to have closed its end.
    #[inline]
    pub(super) fn is_hung_up(&self) -> bool {
        self.hung_up.load(Relaxed)
    }

    /// Wakes the daemon. A full socket holds a wake-up already.
    pub(super) fn ring(&self) {
        let sent = rustix::net::send(
            &self.stream,
            &WAKE_FRAME,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        );
        if sent == Err(Errno::PIPE) {
            self.hung_up.store(true, Relaxed);
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        Ticket(lock(&self.listeners).rings)
    }

    /// How many wake-ups have been read, after reading any that are waiting.
    pub(super) fn drain(&self) -> u64 {
        let mut listeners = lock(&self.listeners);
        // A thread that sleeps in a read must not be robbed of its wake-up.
        if !listeners.someone_reads && self.read(RecvFlags::DONTWAIT).unwrap_or(false) {
            listeners.rings += 1;
        }
        listeners.rings
    }

    /// Sleeps until the bell rings, or until `deadline` on the monotonic clock. It may return sooner.
    pub(super) fn wait(&self, ticket: Ticket, deadline: Option<u64>) -> Result<()> {
        let left = deadline
            .map(|deadline| Duration::from_nanos(deadline.saturating_sub(monotonic_nanos())));
        let mut listeners = lock(&self.listeners);
        if listeners.rings != ticket.0 {
            return Ok(());
        }
        if listeners.someone_reads {
            listeners.followers += 1;
            let woken = self
                .passed_on
                .wait_timeout(listeners, left.unwrap_or(Duration::MAX));
            woken.unwrap_or_else(PoisonError::into_inner).0.followers -= 1;
            return Ok(());
        }

        listeners.someone_reads = true;
        drop(listeners);
        let rung = match left {
            // As on any socket, a signal handler with SA_RESTART does not end this read.
            None => self.read(RecvFlags::empty()),
            Some(left) => self
                .poll(left)
                .and_then(|()| self.read(RecvFlags::DONTWAIT)),
        };
        let mut listeners = lock(&self.listeners);
        listeners.someone_reads = false;
        listeners.rings += u64::from(matches!(rung, Ok(true)));
        if listeners.followers > 0 {
            self.passed_on.notify_all();
        }
        rung.map(drop)
    }

    pub(super) fn wait_for_hang_up(&self, deadline: Option<u64>) -> Result<()> {
        while !self.is_hung_up() {
            if deadline.is_some_and(|deadline| monotonic_nanos() >= deadline) {
                return Err(Error::TimedOut(None));
            }
            match self.wait(self.ticket(), deadline) {
                Ok(()) | Err(Error::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn poll(&self, timeout: Duration) -> Result<()> {
        let timeout = Timespec::try_from(timeout).ok();
        let watched = &mut [PollFd::new(&self.stream, PollFlags::IN)];
        rustix::event::poll(watched, timeout.as_ref())
            .map(drop)
            .map_err(Error::from_os)
    }

    /// Returns whether there was a wake-up or a hang-up. After a bind the daemon sends only wake
    /// frames, so their bytes need no reading.
    fn read(&self, flags: RecvFlags) -> Result<bool> {
        match rustix::net::recv(&self.stream, &mut [0; 512], flags) {
            Ok((0, _)) | Err(Errno::CONNRESET) => {
                self.hung_up.store(true, Relaxed);
                Ok(true)
            }
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(Error::from_os(errno)),
        }
    }
}
