//! The Unix socket after a bind: it carries wake-ups both ways, and its end says that a side is gone.
//!
//! Only one thread at a time reads it, and passes each wake-up on to the others.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rds_proto::local::WAKE_FRAME;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::kernel_like::Relocate;
use super::lock;
use crate::os::{fork, monotonic_nanos};
use crate::{Error, Result};

/// Taken before a last look at the rings. A wait with it ends at once if the bell has rung since.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket(u64);

#[derive(Debug)]
struct Line {
    /// A thread may still be reading the last daemon's when the next one's takes its place.
    stream: Arc<UnixStream>,
    rings: u64,
    someone_reads: bool,
    followers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heard {
    Nothing,
    Ring,
    HangUp,
}

#[derive(Debug)]
pub(super) struct Doorbell {
    line: Mutex<Line>,
    passed_on: Condvar,
    hung_up: AtomicBool,
}

impl Doorbell {
    pub(super) fn new(stream: Arc<UnixStream>) -> Self {
        let line = Line {
            stream,
            rings: 0,
            someone_reads: false,
            followers: 0,
        };
        Self {
            line: Mutex::new(line),
            passed_on: Condvar::new(),
            hung_up: AtomicBool::new(false),
        }
    }

    /// In a child: holds the parent's connection open, and never reads it, until `replace`.
    pub(super) fn inherit(&mut self) -> io::Result<()> {
        let stream = Arc::new(self.inherited_stream().try_clone()?);
        self.let_go();
        *self = Self::new(stream);
        *self.hung_up.get_mut() = true;
        Ok(())
    }

    /// In a child: sees to it that dropping this ends our hold on the parent's connection.
    pub(super) fn let_go(&mut self) {
        let stream = self.inherited_stream();
        if Arc::strong_count(stream) > 1 {
            fork::let_go(stream.as_fd());
        }
    }

    fn inherited_stream(&mut self) -> &Arc<UnixStream> {
        &(self.line.get_mut().unwrap_or_else(PoisonError::into_inner)).stream
    }

    /// True from the end of one daemon's connection until the next is in full use.
    #[inline]
    pub(super) fn is_hung_up(&self) -> bool {
        self.hung_up.load(Acquire)
    }

    /// Wakes the daemon. A full socket holds a wake-up already.
    pub(super) fn ring(&self) {
        let stream = lock(&self.line).stream.clone();
        if rustix::net::send(
            &stream,
            &WAKE_FRAME,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        ) == Err(Errno::PIPE)
        {
            self.note(&mut lock(&self.line), &stream, Heard::HangUp);
        }
    }

    /// Tells the daemon that we are leaving. It hangs up once it has stored what is in the ring.
    pub(super) fn say_goodbye(&self) {
        // It fails only if the daemon has gone, which the caller then finds.
        let _ = lock(&self.line).stream.shutdown(Shutdown::Write);
    }

    /// Ends the connection to a daemon that is gone, wakes whoever reads it, and returns it.
    pub(super) fn hang_up(&self) -> Arc<UnixStream> {
        let mut line = lock(&self.line);
        let stream = line.stream.clone();
        let _ = stream.shutdown(Shutdown::Both);
        self.note(&mut line, &stream, Heard::HangUp);
        stream
    }

    /// Rings another daemon from now on. Nobody waits on it before `resume`.
    pub(super) fn replace(&self, stream: Arc<UnixStream>) {
        lock(&self.line).stream = stream;
    }

    pub(super) fn resume(&self) {
        let mut line = lock(&self.line);
        line.rings += 1;
        self.hung_up.store(false, Release);
    }

    pub(super) fn stream(&self) -> Arc<UnixStream> {
        lock(&self.line).stream.clone()
    }

    pub(super) fn move_stream(&mut self, relocate: Relocate) {
        if let Some(moved) = relocate(self.stream().as_fd()) {
            self.replace(Arc::new(moved.into()));
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        Ticket(lock(&self.line).rings)
    }

    /// How many wake-ups have been read, after reading any that are waiting.
    pub(super) fn drain(&self) -> u64 {
        let mut line = lock(&self.line);
        // A thread that sleeps in a read must not be robbed of its wake-up.
        if !line.someone_reads && !self.is_hung_up() {
            let stream = line.stream.clone();
            self.note(
                &mut line,
                &stream,
                read(&stream, RecvFlags::DONTWAIT).unwrap_or(Heard::Nothing),
            );
        }
        line.rings
    }

    /// Sleeps until the bell rings, or until `deadline` on the monotonic clock. It may return sooner.
    pub(super) fn wait(&self, ticket: Ticket, deadline: Option<u64>) -> Result<()> {
        let left = deadline
            .map(|deadline| Duration::from_nanos(deadline.saturating_sub(monotonic_nanos())));
        let mut line = lock(&self.line);
        if line.rings != ticket.0 || self.is_hung_up() {
            return Ok(());
        }
        if line.someone_reads {
            line.followers += 1;
            let woken = self
                .passed_on
                .wait_timeout(line, left.unwrap_or(Duration::MAX));
            woken.unwrap_or_else(PoisonError::into_inner).0.followers -= 1;
            return Ok(());
        }

        line.someone_reads = true;
        let stream = line.stream.clone();
        drop(line);
        let heard = match left {
            // As on any socket, a signal handler with SA_RESTART does not end this read.
            None => read(&stream, RecvFlags::empty()),
            Some(left) => poll(&stream, left).and_then(|()| read(&stream, RecvFlags::DONTWAIT)),
        };
        let mut line = lock(&self.line);
        line.someone_reads = false;
        if line.followers > 0 {
            self.passed_on.notify_all();
        }
        self.note(&mut line, &stream, heard?);
        Ok(())
    }

    fn note(&self, line: &mut Line, stream: &Arc<UnixStream>, heard: Heard) {
        line.rings += u64::from(heard != Heard::Nothing);
        if heard == Heard::HangUp && Arc::ptr_eq(&line.stream, stream) {
            self.hung_up.store(true, Release);
        }
    }
}

/// Waits for `stream` to be readable, for at most `timeout`.
pub(super) fn poll(stream: &UnixStream, timeout: Duration) -> Result<()> {
    let timeout = Timespec::try_from(timeout).ok();
    let watched = &mut [PollFd::new(stream, PollFlags::IN)];
    rustix::event::poll(watched, timeout.as_ref())
        .map(drop)
        .map_err(Error::from_os)
}

/// After a bind the daemon sends only wake frames, so their bytes need no reading.
fn read(stream: &UnixStream, flags: RecvFlags) -> Result<Heard> {
    match rustix::net::recv(stream, &mut [0; 512], flags) {
        Ok((0, _)) | Err(Errno::CONNRESET) => Ok(Heard::HangUp),
        Ok(_) => Ok(Heard::Ring),
        Err(Errno::AGAIN) => Ok(Heard::Nothing),
        Err(errno) => Err(Error::from_os(errno)),
    }
}
