//! Staying attached: finding the next daemon when one stops or dies.
//!
//! There is no thread for this. Each call that finds the daemon gone moves it on by a step that does
//! not wait, and a timer in the polled descriptor brings such calls from an application that sleeps.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use rds_proto::local::question::Holding;
use rds_proto::local::record::Subject;
use rds_proto::local::{Denial, Reply, Request};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::kernel_like::{Relocate, move_each};
use super::readiness::Ready;
use super::wait::nanos;
use super::{RdsSocket, lock};
use crate::daemon_client::DaemonPath;
use crate::os::monotonic_nanos;
use crate::shared::{SharedMemory, Threshold, layout};
use crate::{DaemonClient, Error, Result};

/// How often a missing daemon is looked for.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Why a socket will never be attached again.
#[derive(Clone, Debug)]
enum Ending {
    Closed,
    PortTaken {
        addr: SocketAddr,
        pid: u32,
        program: String,
    },
    Incompatible(String),
    Forbidden(String),
}

impl Ending {
    fn error(&self) -> Error {
        match self.clone() {
            Self::Closed => Error::Closed,
            Self::PortTaken { addr, pid, program } => Error::PortLost { addr, pid, program },
            Self::Incompatible(why) => Error::Protocol(why),
            Self::Forbidden(what) => Error::Forbidden(format!("the socket cannot go on: {what}")),
        }
    }
}

#[derive(Debug)]
enum Stage {
    Attached,
    Searching {
        next_try: u64,
    },
    Asking {
        daemon: DaemonClient,
        /// Keeps numbers free for the descriptors in the answer, which the kernel would otherwise drop.
        spares: [OwnedFd; 2],
    },
    Rewatching,
    Ended(Ending),
}

#[derive(Debug)]
pub(super) struct Attachment {
    stage: Stage,
    daemon_path: DaemonPath,
    /// Proves to the next daemon that the socket is ours. None once its state is known to be lost.
    token: Option<u128>,
    memory_file: OwnedFd,
    /// A locked file. While we hold it, a daemon knows that we are alive, and keeps our port.
    claim: OwnedFd,
    /// What was lost with a daemon's state, and is not yet in the ring again.
    lost_watches: Vec<Subject>,
    lost_holdings: Vec<Holding>,
    retry_timer: Option<OwnedFd>,
    /// For the descriptors that come with each new daemon.
    relocate: Option<Relocate>,
}

impl Attachment {
    pub(super) fn new(
        daemon_path: DaemonPath,
        token: u128,
        memory_file: OwnedFd,
        claim: OwnedFd,
    ) -> Self {
        Self {
            stage: Stage::Attached,
            daemon_path,
            token: Some(token),
            memory_file,
            claim,
            lost_watches: Vec::new(),
            lost_holdings: Vec::new(),
            retry_timer: None,
            relocate: None,
        }
    }

    pub(super) fn move_descriptors(&mut self, relocate: Relocate) {
        move_each([&mut self.memory_file, &mut self.claim], relocate);
        self.relocate = Some(relocate);
    }
}

impl RdsSocket {
    /// Whether the socket has a daemon now.
    ///
    /// While it has none, because `rdsd` is being restarted, calls wait or would block. The socket
    /// attaches to the next daemon during any call that waits or finds nothing.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// assert!(RdsSocket::bind(0)?.is_attached());
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn is_attached(&self) -> bool {
        !self.doorbell.is_hung_up() && self.lifeline.is_held()
    }

    /// In a child: starts on a connection of its own, with a lock that nobody holds.
    pub(super) fn search_afresh(&mut self) {
        let inherited = self
            .attachment
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        if !matches!(inherited.stage, Stage::Ended(_)) {
            inherited.stage = Stage::Searching { next_try: 0 };
        }
        inherited.retry_timer = None;
        crate::os::fork::unlock(&mut self.attachment);
    }

    /// None if the socket is attached. Otherwise a threshold that is reached when it next is.
    pub(super) fn awaited_attachment(&self) -> Option<Threshold> {
        let at_least = self.memory.load(layout::ATTACHMENTS, Acquire) + 1;
        (!self.is_attached()).then_some(Threshold {
            word: layout::ATTACHMENTS,
            at_least,
        })
    }

    /// Returns whether the socket is attached, after doing what can be done about it without waiting.
    #[inline]
    pub(super) fn reattach(&self) -> Result<bool> {
        if self.is_attached() {
            Ok(true)
        } else {
            self.step_towards_daemon()
        }
    }

    #[cold]
    fn step_towards_daemon(&self) -> Result<bool> {
        let mut attachment = lock(&self.attachment);
        if let Some(timer) = &attachment.retry_timer {
            self.readiness.clear_timer(timer);
        }
        while self.advance(&mut attachment) {}
        match &attachment.stage {
            Stage::Attached => Ok(true),
            Stage::Ended(ending) => Err(ending.error()),
            _ => {
                if attachment.retry_timer.is_none() {
                    attachment.retry_timer = self.readiness.add_timer(RETRY_INTERVAL);
                }
                Ok(false)
            }
        }
    }

    /// Sleeps until the next step may succeed, but not past `deadline`.
    pub(super) fn await_daemon(&self, deadline: Option<u64>) -> Result<()> {
        let left = deadline.map_or(Duration::MAX, |deadline| {
            Duration::from_nanos(deadline.saturating_sub(monotonic_nanos()))
        });
        let answerer = match &lock(&self.attachment).stage {
            Stage::Attached | Stage::Ended(_) => return Ok(()),
            Stage::Asking { daemon, .. } => Some(daemon.stream()),
            Stage::Searching { .. } | Stage::Rewatching => None,
        };
        let pause = left.min(RETRY_INTERVAL);
        match answerer {
            // This wait is brief, and cannot heed `SA_RESTART`.
            Some(stream) => super::doorbell::poll(&stream, pause).or_else(ignore_interruption),
            None => sleep(pause, deadline.is_none()),
        }
    }

    /// Moves to the next stage, if it can, and returns whether to try the one after.
    fn advance(&self, attachment: &mut Attachment) -> bool {
        let now = monotonic_nanos();
        let search = Stage::Searching {
            next_try: now + nanos(RETRY_INTERVAL) / 2,
        };
        attachment.stage = match std::mem::replace(&mut attachment.stage, search) {
            Stage::Attached if !self.is_attached() => self.leave_daemon(),
            Stage::Searching { next_try } if next_try <= now => match self.ask(attachment) {
                Ok(asking) => asking,
                Err(_) => return false,
            },
            Stage::Asking { daemon, spares } if daemon.has_answered() => {
                drop(spares);
                match self.take_answer(attachment, daemon) {
                    Some(stage) => stage,
                    None => return false,
                }
            }
            Stage::Rewatching if !self.lifeline.is_held() => self.leave_daemon(),
            Stage::Rewatching => {
                let subjects = &mut attachment.lost_watches;
                let rewatch = |subject: &mut Subject| {
                    self.with_sender(|sender| sender.watch(&self.memory, *subject, true))
                        .is_ok()
                };
                while subjects.pop_if(rewatch).is_some() {}
                let holdings = &mut attachment.lost_holdings;
                let resume = |holding: &mut Holding| {
                    self.with_sender(|sender| sender.resume(&self.memory, *holding))
                        .is_ok()
                };
                while holdings.pop_if(resume).is_some() {}
                if subjects.is_empty() && holdings.is_empty() {
                    self.resume(attachment);
                } else {
                    attachment.stage = Stage::Rewatching;
                }
                return false;
            }
            unchanged => {
                attachment.stage = unchanged;
                return false;
            }
        };
        if matches!(attachment.stage, Stage::Ended(_)) {
            attachment.retry_timer = None;
            self.readiness.ended.store(true, Relaxed);
            self.readiness.ring_bell();
            self.show_readiness(Ready::NOTHING);
        }
        true
    }

    fn is_closed_by_daemon(&self) -> bool {
        self.memory.load(layout::RECEIVE.closed(), Acquire) != 0
    }

    fn leave_daemon(&self) -> Stage {
        self.readiness.remove(self.doorbell.hang_up().as_fd());
        if self.is_closed_by_daemon() {
            Stage::Ended(Ending::Closed)
        } else {
            Stage::Searching { next_try: 0 }
        }
    }

    fn ask(&self, attachment: &mut Attachment) -> Result<Stage> {
        if let Some((id, token)) = self.sharing.get().and_then(|it| it.newer_name(self.id())) {
            self.id.store(id.to_bits(), Relaxed);
            attachment.token = Some(token);
        }
        let spare = || attachment.memory_file.try_clone().map_err(Error::Io);
        let spares = [spare()?, spare()?];
        let daemon = attachment.daemon_path.try_connect()?;
        let (addr, layout) = (self.addr, layout::VERSION);
        let request = match attachment.token {
            Some(token) => Request::Reattach {
                id: self.id(),
                token,
                layout,
            },
            None => Request::Adopt { addr, layout },
        };
        self.readiness
            .add(daemon.stream().as_fd())
            .map_err(Error::Io)?;
        // If this fails the daemon has hung up, which reading its answer finds.
        let _ = daemon.send(&request, Some(attachment.memory_file.as_fd()));
        Ok(Stage::Asking { daemon, spares })
    }

    /// None means to ask again later.
    fn take_answer(&self, attachment: &mut Attachment, mut daemon: DaemonClient) -> Option<Stage> {
        let reply = daemon.read_reply();
        if !matches!(reply, Ok(Reply::Bound { .. })) {
            self.readiness.remove(daemon.stream().as_fd());
        }
        let ending = match reply {
            Ok(Reply::Bound { id, token, .. }) => {
                let (mut stream, mut descriptors) = daemon.into_parts();
                // Without the new lifeline we would take this daemon for dead too.
                if descriptors
                    .next()
                    .is_none_or(|lifeline| self.lifeline.switch_to(&lifeline).is_err())
                {
                    self.readiness.remove(stream.as_fd());
                    return Some(Stage::Ended(Ending::Incompatible(
                        "its descriptors could not be received".into(),
                    )));
                }
                if attachment.token.replace(token).is_none() {
                    if let Some(sharing) = self.sharing.get() {
                        sharing.publish_name(id, token);
                    }
                    attachment.lost_watches = lock(&self.watched).iter().copied().collect();
                    attachment.lost_holdings = lock(&self.holdings).iter().copied().collect();
                }
                if let Some(claim) = descriptors.next() {
                    attachment.claim = claim;
                }
                self.id.store(id.to_bits(), Relaxed);
                if let Some(relocate) = attachment.relocate {
                    move_each([&mut attachment.claim], relocate);
                    if let Some(moved) = relocate(stream.as_fd()) {
                        self.readiness.remove(stream.as_fd());
                        stream = Arc::new(moved.into());
                    }
                }
                self.doorbell.replace(stream);
                // It has had our rings since it answered, and we may have rung the last daemon in its stead.
                self.doorbell.ring();
                return Some(Stage::Rewatching);
            }
            Ok(Reply::Denied(Denial::UnknownSocket)) if self.is_closed_by_daemon() => {
                Ending::Closed
            }
            Ok(Reply::Denied(Denial::UnknownSocket)) if attachment.token.is_some() => {
                attachment.token = None;
                let head = self.memory.load(layout::SEND.head(), Acquire);
                let note =
                    rustix::fs::fstat(&attachment.claim).map_or(0, |claim| claim.st_size as u64);
                let take_over = || {
                    self.with_sender(|sender| {
                        sender.take_over(&self.memory, layout::noted_head(note, head))
                    })
                };
                match self.sharing.get() {
                    None => take_over(),
                    Some(sharing) => sharing.take_over_once(self.id(), take_over),
                }
                return Some(Stage::Searching { next_try: 0 });
            }
            // Another of its processes may have been first, and will then publish the new name.
            Ok(Reply::Denied(Denial::PortInUse { .. })) if self.sharing.get().is_some() => {
                return None;
            }
            Ok(Reply::Denied(Denial::PortInUse { addr, pid, program })) => {
                Ending::PortTaken { addr, pid, program }
            }
            Ok(Reply::Denied(Denial::Forbidden(what))) => match self.sharing.get() {
                None => Ending::Forbidden(what),
                Some(sharing) if sharing.newer_name(self.id()).is_some() => return None,
                // Another of its processes may be allowed, so the ring is left for that one.
                Some(_) => return Some(Stage::Ended(Ending::Forbidden(what))),
            },
            Ok(Reply::Denied(Denial::Exhausted(_))) => return None,
            Ok(Reply::Denied(denial)) => Ending::Incompatible(denial.to_string()),
            Ok(_) => Ending::Incompatible(crate::daemon_client::WRONG_ANSWER.into()),
            Err(Error::Protocol(why)) => Ending::Incompatible(why),
            Err(_) => return None,
        };
        if attachment.token.is_none() {
            self.with_sender(|sender| sender.abandon(&self.memory));
        }
        Some(Stage::Ended(ending))
    }

    fn resume(&self, attachment: &mut Attachment) {
        attachment.stage = Stage::Attached;
        if let Some(timer) = attachment.retry_timer.take() {
            self.readiness.remove(timer.as_fd());
        }
        self.doorbell.resume();
        let attachments = self.memory.load(layout::ATTACHMENTS, Relaxed);
        self.memory
            .store(layout::ATTACHMENTS, attachments + 1, Release);
        self.readiness.ring_bell();
        self.show_readiness(Ready::NOTHING);
    }
}

/// Signals end it as they end a wait for a daemon that is there: one with no deadline is `restartable`,
/// as a blocking read is.
fn sleep(pause: Duration, restartable: bool) -> Result<()> {
    // A timer of zero would never fire.
    let pause = Timespec::try_from(pause.max(Duration::from_nanos(1))).unwrap_or_default();
    let timer =
        restartable.then(|| timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC));
    let once = Itimerspec {
        it_interval: Timespec::default(),
        it_value: pause,
    };
    match timer {
        Some(Ok(timer)) if timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).is_ok() => {
            rustix::io::read(&timer, &mut [0; 8])
                .map(drop)
                .map_err(Error::from_os)
        }
        _ => match rustix::event::poll(&mut [], Some(&pause)) {
            Err(errno) if !restartable => Err(Error::from_os(errno)),
            _ => Ok(()),
        },
    }
}

pub(super) fn ignore_interruption(error: Error) -> Result<()> {
    if matches!(error, Error::Interrupted) {
        Ok(())
    } else {
        Err(error)
    }
}
