//! For async runtimes: a form of every call that never waits, and a bell to wait on instead.
//!
//! The descriptor of [`AsFd`](std::os::fd::AsFd) stays readable while anything is unread, so it
//! cannot tell one task of room while another leaves datagrams queued. The bell says only that
//! something has changed. A task that gets `WouldBlock` or `Congested` does this:
//!
//! 1. joins the socket's waiters, calls [`arm_bell`](RdsSocket::arm_bell), and tries again;
//! 2. sleeps, if that failed too.
//!
//! When the bell is readable, someone calls [`answer_bell`](RdsSocket::answer_bell) and then wakes
//! every waiter. A socket whose bell is used must be non-blocking, and never be asked for its
//! descriptor: keeping that one up to date reads the wake-ups that the bell stands for.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rds_proto::cluster::Group;
use rds_proto::local::question::{Holding, Question};

use super::wait::{Attempt, FOR_INPUT, FOR_ROOM, Patience};
use super::{RdsSocket, lock};
use crate::destination::{Named, Target, parse_name};
use crate::shared::{FlushMark, SleepFlag};
use crate::{Error, Result, ToDestination};

/// What a task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// A datagram or an event.
    Input,
    /// Anything else: room, a fate, a report, or an answer about a name.
    Progress,
}

impl Awaited {
    fn flags(self) -> &'static [SleepFlag] {
        match self {
            Self::Input => FOR_INPUT,
            Self::Progress => FOR_ROOM,
        }
    }
}

/// A call that has begun, for [`RdsSocket::try_finish`]. It may be dropped at any time.
#[derive(Debug)]
pub struct Pending(Call);

#[derive(Debug)]
enum Call {
    Flush(FlushMark, Option<SocketAddr>),
    Cancel(FlushMark),
    Hold { holding: Holding, is_new: bool },
    Release(Holding),
}

#[doc(hidden)]
impl RdsSocket {
    /// The descriptor to poll for reading, level- or edge-triggered.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.readiness.bell()
    }

    /// Has the daemon ring at the next change. The caller must try once more before it sleeps.
    pub fn arm_bell(&self, awaited: Awaited) {
        (awaited.flags().iter()).for_each(|flag| flag.raise(&self.memory));
    }

    /// For a thread, in place of the bell: repeats a call that never waits until it would not block.
    pub fn retry_for<T>(
        &self,
        awaited: Awaited,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.check_process()?;
        self.wait(awaited.flags(), Patience::For(timeout), || {
            match attempt() {
                Err(Error::WouldBlock) => Ok(Attempt::Blocked(None)),
                Err(Error::Congested(to)) => Ok(Attempt::Blocked(Some(to))),
                done => done.map(Attempt::Done),
            }
        })
    }

    /// Silences the bell. Every waiter must be woken afterwards.
    pub fn answer_bell(&self) {
        if self.check_process().is_err() {
            return;
        }
        // A hang-up may lie behind the wake-ups, and would bring no edge of its own.
        let mut rings = self.doorbell.drain();
        while std::mem::replace(&mut rings, self.doorbell.drain()) != rings {}
        // Each waiter finds a failure for itself.
        let _ = self.reattach();
        self.readiness.silence_bell();
    }

    /// Like `resolve`, but `WouldBlock` while a service is looked up. A host's name still blocks.
    pub fn try_resolve(&self, destination: impl ToDestination) -> Result<SocketAddr> {
        match destination.resolve(self.addr.ip())? {
            Target::Named(service @ (Named::Service(_) | Named::ServiceAt(..))) => {
                Ok(self.locate(&service, Patience::None)?.addr)
            }
            known => self.address_of(known),
        }
    }

    /// Like `peer_addr`, but `WouldBlock` while a service is looked up.
    pub fn try_peer_addr(&self) -> Result<SocketAddr> {
        self.try_resolve(self.connected_target()?)
    }

    /// Succeeds if `wait_for_room` would return at once. The address is one from `try_resolve`.
    pub fn try_room(&self, destination: SocketAddr) -> Result<()> {
        self.check_process()?;
        self.wait_to_send(destination, Patience::None, |sender| {
            sender.admit(&self.memory, destination).map(drop)
        })
    }

    /// Begins `flush`, or `flush_to` an address from `try_resolve`.
    pub fn begin_flush(&self, only: Option<SocketAddr>) -> Result<Pending> {
        self.check_process()?;
        let mark = self.with_sender(|sender| sender.begin_flush(&self.memory, only));
        Ok(Pending(Call::Flush(mark, only)))
    }

    /// Begins `cancel_sent_to` an address from `try_resolve`.
    pub fn begin_cancel(&self, destination: SocketAddr) -> Result<Pending> {
        self.check_process()?;
        let mark = self.with_sender(|sender| sender.begin_cancel(&self.memory, destination));
        Ok(Pending(Call::Cancel(mark)))
    }

    /// Begins `register_service`, or `unregister_service`.
    pub fn begin_service(&self, name: &str, wanted: bool) -> Result<Pending> {
        let name = parse_name(name)?;
        self.begin_holding(Holding::Service { name }, wanted)
    }

    /// Begins `join_group`, or `leave_group`.
    pub fn begin_membership(&self, group: &str, wanted: bool) -> Result<(Group, Pending)> {
        let group = parse_name(group)?;
        let pending = self.begin_holding(Holding::Membership { group }, wanted)?;
        Ok((group, pending))
    }

    /// Begins `watch_cluster`.
    pub fn begin_watch_cluster(&self, wanted: bool) -> Result<Pending> {
        self.begin_holding(Holding::Notices, wanted)
    }

    fn begin_holding(&self, holding: Holding, wanted: bool) -> Result<Pending> {
        self.check_process()?;
        let (call, question) = if wanted {
            let is_new = lock(&self.holdings).insert(holding);
            (Call::Hold { holding, is_new }, Question::Hold { holding })
        } else {
            lock(&self.holdings).remove(&holding);
            (Call::Release(holding), Question::Release { holding })
        };
        // A call that was dropped may have left its answer.
        self.with_sender(|sender| sender.forget(&question));
        Ok(Pending(call))
    }

    /// Moves a call on, and gives its result; or `WouldBlock`, and then it must be called again.
    pub fn try_finish(&self, pending: &mut Pending) -> Result<()> {
        self.check_process()?;
        let answer_to = |question| {
            let answer = self.await_answer(&question, Patience::None)?;
            self.used_room(self.addr);
            Ok(answer)
        };
        match pending.0 {
            Call::Flush(ref mut mark, only) => {
                self.try_mark(mark)?;
                let reports: Vec<_> = self.with_sender(|sender| {
                    std::iter::from_fn(|| sender.take_report(&self.memory, only)).collect()
                });
                if reports.is_empty() {
                    Ok(())
                } else {
                    Err(Error::Undelivered(reports))
                }
            }
            Call::Cancel(ref mut mark) => self.try_mark(mark),
            Call::Hold { holding, is_new } => {
                self.conclude_hold(holding, is_new, answer_to(Question::Hold { holding })?)
            }
            Call::Release(holding) => answer_to(Question::Release { holding }).map(drop),
        }
    }

    fn try_mark(&self, mark: &mut FlushMark) -> Result<()> {
        self.wait(FOR_ROOM, Patience::None, || {
            self.with_sender(|sender| sender.collect_reports(&self.memory));
            Ok(match mark.awaited(&self.memory) {
                Some(_) => Attempt::Blocked(None),
                None => Attempt::Done(()),
            })
        })
    }
}
