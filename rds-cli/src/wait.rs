//! Sleeping until there is something to do, and noticing a request to stop.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rds_sock::{RdsSocket, Received};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Context, Failure, Result};

pub const STOP_SIGNALS: [c_int; 2] = [SIGINT, SIGTERM];

/// Turns signals into a flag, so that a command can finish what it has begun.
#[derive(Debug)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    /// Readable from the signal on, so a signal just before `poll` is not slept through.
    doorbell: UnixStream,
}

impl Interrupt {
    pub fn catch() -> Result<Self> {
        Self::catch_signals(&STOP_SIGNALS)
    }

    pub fn catch_signals(signals: &[c_int]) -> Result<Self> {
        let register = || -> io::Result<Self> {
            let raised = Arc::default();
            let (doorbell, button) = UnixStream::pair()?;
            for &signal in signals {
                signal_hook::flag::register(signal, Arc::clone(&raised))?;
                signal_hook::low_level::pipe::register(signal, button.try_clone()?)?;
            }
            Ok(Self { raised, doorbell })
        };
        register().context("cannot catch signals")
    }

    /// Lets a second SIGINT or SIGTERM end the process, for a command whose finishing can block.
    pub fn yield_to_a_second(&self) -> Result<()> {
        let has_had_one = Arc::default();
        let register = |signal| {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&has_had_one))?;
            signal_hook::flag::register(signal, Arc::clone(&has_had_one)).map(drop)
        };
        (STOP_SIGNALS.into_iter().try_for_each(register)).context("cannot catch signals")
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::SeqCst)
    }

    /// Makes `check` fail from now on, as a signal would.
    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
    }

    /// Fails once a signal has come.
    pub fn check(&self) -> Result<()> {
        if self.is_raised() {
            return Err(Failure::new("interrupted"));
        }
        Ok(())
    }

    /// Sleeps until `socket` has a datagram or a report, a signal comes, or `deadline` passes.
    /// Fails as a write would if the reader of standard output leaves, which spares the next
    /// datagram from being taken with nowhere to go.
    pub fn sleep_on(&self, socket: &RdsSocket, deadline: Option<Instant>) -> Result<()> {
        self.sleep_between(socket.as_fd(), io::stdout().as_fd(), deadline)
    }

    /// The same for any `input` and `output`.
    pub fn sleep_between(
        &self,
        input: BorrowedFd,
        output: BorrowedFd,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let mut fds = [
            PollFd::new(&output, PollFlags::empty()),
            PollFd::new(&input, PollFlags::IN),
            PollFd::new(&self.doorbell, PollFlags::IN),
        ];
        poll_until(&mut fds, deadline)?;
        if fds[0].revents().is_empty() {
            Ok(())
        } else {
            Err(Failure::output(io::ErrorKind::BrokenPipe.into()))
        }
    }
}

/// Sleeps until `input` or `socket` is readable or `deadline` passes, and says whether `input` is.
pub fn for_input(input: BorrowedFd, socket: &RdsSocket, deadline: Option<Instant>) -> Result<bool> {
    let mut fds = [input, socket.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    poll_until(&mut fds, deadline)?;
    Ok(!fds[0].revents().is_empty())
}

/// Sleeps until `socket` has a datagram or a report, or `deadline` passes.
pub fn for_socket(socket: &impl AsFd, deadline: Option<Instant>) -> Result<()> {
    poll_until(&mut [PollFd::new(socket, PollFlags::IN)], deadline)
}

/// May return early: callers look again at what they were waiting for.
fn poll_until(fds: &mut [PollFd], deadline: Option<Instant>) -> Result<()> {
    let timeout = deadline
        .map(|deadline| deadline.saturating_duration_since(Instant::now()))
        .and_then(|left| Timespec::try_from(left).ok());
    match poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Failure::new("cannot wait for input").caused_by(errno)),
    }
}

pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

/// Whether a call gave up waiting, and so changed nothing and may be made again.
pub fn is_transient(error: &rds_sock::Error) -> bool {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let is_verdict = matches!(error, rds_sock::Error::Undelivered(_));
    !is_verdict && matches!(error.kind(), Interrupted | TimedOut | WouldBlock)
}

/// Makes the calls that wait for the cluster give up at `deadline`.
pub fn limit_calls(socket: &RdsSocket, deadline: Option<Instant>) -> Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    Ok(socket.set_write_timeout(left.map(|left| left.max(Duration::from_millis(1))))?)
}

/// Takes the next datagram or event from a non-blocking socket, if one is queued.
pub fn try_receive(socket: &RdsSocket, buffer: &mut [u8]) -> Result<Option<Received>> {
    match socket.receive(buffer) {
        Ok(received) => Ok(Some(received)),
        Err(error) if is_transient(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Takes the next datagram, if one is queued.
pub fn try_recv<'b>(
    socket: &RdsSocket,
    buffer: &'b mut [u8],
) -> Result<Option<(&'b [u8], SocketAddr)>> {
    match socket.try_recv_from(buffer) {
        Ok((len, from)) => Ok(Some((&buffer[..len], from))),
        Err(error) if is_transient(&error) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
