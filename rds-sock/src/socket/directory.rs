//! Services, groups and the cluster's notices: holding them, and resolving their names.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use rds_proto::cluster::Group;
use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Answer, Holding, Question};

use super::wait::{Patience, nanos};
use super::{RdsSocket, lock};
use crate::destination::{Named, parse_name};
use crate::os::monotonic_nanos;
use crate::shared::{SendBlock, SharedMemory, Threshold, layout};
use crate::{Error, Result};

/// How long a host's own answer about a service is used. Nobody tells us when it changes.
const HOST_ANSWER_TIME: Duration = Duration::from_millis(100);

/// Where a name led.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub addr: SocketAddr,
    pub id: SocketId,
    /// It is reached when the name may lead elsewhere.
    pub outdated: Threshold,
}

impl RdsSocket {
    /// Gives this socket a name, which others send to as `service/NAME`, or as `service/NAME@HOST`.
    /// The name goes when the socket does.
    ///
    /// It fails with [`NameTaken`](Error::NameTaken) if another holder is visible. **A name is not
    /// a lock:** during a partition, or with no master, two sockets can hold it. When they meet one
    /// keeps it, and the other gets [`ServiceLost`](crate::Event::ServiceLost).
    ///
    /// Like [`join_group`](Self::join_group), it waits even on a non-blocking socket, for at most
    /// the write timeout. After a timeout it may still take effect.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.register_service("ledger")?;
    /// RdsSocket::bind(0)?.send_to(b"hello", "service/ledger")?;
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    pub fn register_service(&self, name: &str) -> Result<()> {
        let name = parse_name(name)?;
        self.hold(Holding::Service { name })
    }

    /// Gives up a name, if this socket has it.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.register_service("ledger")?;
    /// socket.unregister_service("ledger")?;
    /// RdsSocket::bind(0)?.register_service("ledger")?;
    /// # Ok(()) });
    /// ```
    pub fn unregister_service(&self, name: &str) -> Result<()> {
        let name = parse_name(name)?;
        self.release(Holding::Service { name })
    }

    /// Makes this socket a member of a group, given by its name or its MGID.
    ///
    /// It returns once every live host that sends to the group knows. From then on the socket gets
    /// each datagram for `group/NAME` once and in its sender's order, its own included. If it may
    /// have missed any, a [`Gap`](crate::Event::Gap) comes before that sender's next.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// let news = socket.join_group("news")?;
    /// socket.send_to(b"hello", news)?; // Or to "group/news".
    /// assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    pub fn join_group(&self, group: &str) -> Result<Group> {
        let group = parse_name(group)?;
        self.hold(Holding::Membership { group })?;
        Ok(group)
    }

    /// Leaves a group, if this socket is in it. What is queued already can still be read.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.join_group("news")?;
    /// socket.leave_group("news")?;
    /// let outcome = socket.send_to(b"hello", "group/news");
    /// assert!(matches!(outcome, Err(Error::EmptyGroup(_))));
    /// # Ok(()) });
    /// ```
    pub fn leave_group(&self, group: &str) -> Result<()> {
        let group = parse_name(group)?;
        self.release(Holding::Membership { group })
    }

    /// Asks for an [`Event`](crate::Event) when a node comes up or goes down, and when a group is
    /// created or deleted; or ends that. Only changes are told, so ask a
    /// [`Cluster`](crate::Cluster) afterwards how things stand. With no master it succeeds too, and
    /// [`Missed`](crate::Event::Missed) says when there is one to ask.
    ///
    /// ```
    /// # use rds_sock::{Event, RdsSocket, Received};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # socket.register_service("once-there-is-a-master")?;
    /// socket.watch_cluster(true)?;
    /// let news = socket.join_group("news")?;
    /// while socket.receive(&mut [])? != Received::Event(Event::GroupCreated(news)) {}
    /// # Ok(()) });
    /// ```
    pub fn watch_cluster(&self, wanted: bool) -> Result<()> {
        if wanted {
            self.hold(Holding::Notices)
        } else {
            self.release(Holding::Notices)
        }
    }

    fn hold(&self, holding: Holding) -> Result<()> {
        self.check_process()?;
        // First, so that it is taken back if the daemon loses its state just after granting it.
        let is_new = lock(&self.holdings).insert(holding);
        let answer = self.ask_once(&Question::Hold { holding })?;
        self.conclude_hold(holding, is_new, answer)
    }

    pub(super) fn conclude_hold(
        &self,
        holding: Holding,
        is_new: bool,
        answer: Answer,
    ) -> Result<()> {
        match answer {
            Answer::Done => Ok(()),
            refusal => {
                if is_new || refusal != Answer::TooMany {
                    lock(&self.holdings).remove(&holding);
                }
                Err(self.explain(refusal, &Question::Hold { holding }))
            }
        }
    }

    fn release(&self, holding: Holding) -> Result<()> {
        self.check_process()?;
        lock(&self.holdings).remove(&holding);
        self.ask_once(&Question::Release { holding }).map(drop)
    }

    fn ask_once(&self, question: &Question) -> Result<Answer> {
        self.await_answer(question, Patience::within(self.write_timeout()))
    }

    pub(super) fn await_answer(&self, question: &Question, patience: Patience) -> Result<Answer> {
        let ask = |sender: &mut crate::shared::Sender| {
            sender
                .ask(&self.memory, question)
                .map_err(SendBlock::Socket)
        };
        if self.is_attached()
            && let Ok(answer) = self.with_sender(ask)
        {
            return Ok(answer);
        }
        let answer = self.wait_to_send(self.addr, patience, ask);
        if answer.is_err() && patience != Patience::None {
            // By the next call its answer would be old.
            self.with_sender(|sender| sender.forget(question));
        }
        answer
    }

    /// Where a name leads now. It asks the daemon only if that may have changed.
    pub(super) fn locate(&self, named: &Named, patience: Patience) -> Result<Location> {
        self.check_process()?;
        let question = match *named {
            Named::Service(name) => Question::FindService { name },
            Named::ServiceAt(name, host) => Question::FindServiceAt { name, host },
            Named::Group(group) => Question::FindGroup {
                group: group.mgid(),
            },
        };
        let asks_host = matches!(named, Named::ServiceAt(..));
        if asks_host {
            self.expire_host_answer(&question);
        }
        let outdated = Threshold {
            word: layout::NAME_CHANGES,
            at_least: self.memory.load(layout::NAME_CHANGES, Acquire) + 1,
        };
        let answer = self.await_answer(&question, patience)?;
        self.used_room(self.addr);
        match (answer, *named) {
            (Answer::Found { addr, id }, _) => {
                if asks_host {
                    self.date_host_answer(&question);
                }
                Ok(Location { addr, id, outdated })
            }
            (Answer::NotFound, Named::Group(group)) => Err(Error::EmptyGroup(group)),
            (refusal, _) => Err(self.explain(refusal, &question)),
        }
    }

    fn expire_host_answer(&self, question: &Question) {
        let mut answers = lock(&self.host_answers);
        if answers
            .get(question)
            .is_some_and(|&until| until <= monotonic_nanos())
        {
            answers.remove(question);
            drop(answers);
            self.with_sender(|sender| sender.forget(question));
        }
    }

    fn date_host_answer(&self, question: &Question) {
        let mut answers = lock(&self.host_answers);
        if answers.contains_key(question) {
            return;
        }
        answers.insert(*question, monotonic_nanos() + nanos(HOST_ANSWER_TIME));
        if answers.len() > layout::MAX_NAMES
            && let Some((oldest, _)) = answers.pop_first()
        {
            drop(answers);
            self.with_sender(|sender| sender.forget(&oldest));
        }
    }

    fn explain(&self, refusal: Answer, question: &Question) -> Error {
        let unknown = |name, host: Option<IpAddr>| Error::UnknownService { name, host };
        match (refusal, *question) {
            (Answer::NoMaster, _) => Error::NoMaster(lock(&self.sender).why_masterless().into()),
            (Answer::TooMany, _) => Error::TooManyNames,
            (Answer::Forbidden, Question::Hold { holding }) => Error::Forbidden(match holding {
                Holding::Service { name } => format!("this user may not have service/{name}"),
                Holding::Membership { group } if group.name().is_none() => {
                    format!("this user may not join group/{group}, or not without its name")
                }
                Holding::Membership { group } => format!("this user may not join group/{group}"),
                Holding::Notices => "this user may no longer use this daemon".into(),
            }),
            (Answer::NotFound, Question::FindService { name }) => unknown(name, None),
            (Answer::NotFound, Question::FindServiceAt { name, host }) => unknown(name, Some(host)),
            (Answer::Silence, Question::FindServiceAt { host, .. }) => Error::HostSilent(host),
            (
                Answer::Taken { holder },
                Question::Hold {
                    holding: Holding::Service { name },
                },
            ) => Error::NameTaken { name, holder },
            (
                Answer::NoFreeMlid,
                Question::Hold {
                    holding: Holding::Membership { group },
                },
            ) => Error::NoFreeMlid(group),
            _ => crate::daemon_client::wrong_answer(),
        }
    }
}
