//! A client's dealings with the directory, made as `RdsSocket` makes them.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use rds_ib::Time;
use rds_proto::cluster::{Group, Name};
use rds_proto::local::question::{Answer, Holding, Question};
use rds_sock::shared::{SharedMemory, layout};

use super::Client;
use crate::ledger::Ledger;

/// How long `RdsSocket` goes by a host's own answer about a service.
const HOST_ANSWER_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Addr(SocketAddr),
    Service(Name),
    ServiceAt(Name, IpAddr),
    Group(Group),
}

impl From<SocketAddr> for Destination {
    fn from(addr: SocketAddr) -> Self {
        Self::Addr(addr)
    }
}

impl From<Name> for Destination {
    fn from(name: Name) -> Self {
        Self::Service(name)
    }
}

impl From<Group> for Destination {
    fn from(group: Group) -> Self {
        Self::Group(group)
    }
}

impl Destination {
    /// Its address, or else what must be asked to find that.
    pub(super) fn addr(self) -> Result<SocketAddr, Question> {
        match self {
            Self::Addr(addr) => Ok(addr),
            Self::Service(name) => Err(Question::FindService { name }),
            Self::ServiceAt(name, host) => Err(Question::FindServiceAt { name, host }),
            Self::Group(group) => Err(Question::FindGroup {
                group: group.mgid(),
            }),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Dealings {
    /// What it would take back from a daemon that had lost its state.
    pub holdings: BTreeSet<Holding>,
    /// Calls to hold or to release, made one after another, and whether the first has begun.
    pub calls: VecDeque<(Holding, bool)>,
    is_calling: bool,
    /// What is to go into the ring before the attachment is complete.
    pub lost_holdings: Vec<Holding>,
    pub is_resuming: bool,
    host_answers: Vec<(Question, Time)>,
}

impl Client {
    /// What it holds or is asking for.
    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.dealings.holdings.iter().copied()
    }

    /// Whether a call to hold or release something has yet to return.
    pub fn is_asking(&self) -> bool {
        !self.dealings.calls.is_empty()
    }

    /// Why its daemon last said that it has no master.
    pub fn why_masterless(&self) -> &str {
        self.sender.why_masterless()
    }

    pub(crate) fn queue_call(&mut self, holding: Holding, wanted: bool) {
        self.dealings.calls.push_back((holding, wanted));
    }

    /// A daemon has given it its socket back, or adopted it.
    pub(crate) fn note_attached(&mut self) {
        (self.attached, self.dealings.is_resuming) = (true, true);
    }

    /// Returns whether the daemon can be asked anything.
    pub(super) fn resume(&mut self) -> bool {
        let dealings = &mut self.dealings;
        if self.attached && dealings.is_resuming {
            let mut resume =
                |holding: &mut Holding| self.sender.resume(&self.memory, *holding).is_ok();
            while dealings.lost_holdings.pop_if(&mut resume).is_some() {}
            if dealings.lost_holdings.is_empty() {
                dealings.is_resuming = false;
                let attachments = self.memory.load(layout::ATTACHMENTS, Relaxed);
                (self.memory).store(layout::ATTACHMENTS, attachments + 1, Release);
            }
        }
        self.attached && !dealings.is_resuming
    }

    pub(super) fn make_calls(&mut self, now: Time, ledger: &mut Ledger) {
        let dealings = &mut self.dealings;
        while let Some(&(holding, wanted)) = dealings.calls.front() {
            if !std::mem::replace(&mut dealings.is_calling, true) {
                ledger.begin_call(self.me, holding, wanted);
                match wanted {
                    true => dealings.holdings.insert(holding),
                    false => dealings.holdings.remove(&holding),
                };
            }
            let question = match wanted {
                true => Question::Hold { holding },
                false => Question::Release { holding },
            };
            let Ok(answer) = self.sender.ask(&self.memory, &question) else {
                return;
            };
            tracing::debug!("{:?} asked {question:?}: {answer:?}", self.me);
            ledger.end_call(now, self.me, holding, wanted, answer);
            if answer != Answer::Done {
                dealings.holdings.remove(&holding);
                self.refusals.push(answer);
            }
            dealings.calls.pop_front();
            dealings.is_calling = false;
        }
    }

    /// None means that the answer has yet to come.
    pub(super) fn locate(&mut self, now: Time, question: &Question) -> Option<Answer> {
        let answers = &mut self.dealings.host_answers;
        for (old, _) in answers.extract_if(.., |&mut (_, until)| until <= now) {
            self.sender.forget(&old);
        }
        let answer = self.sender.ask(&self.memory, question).ok()?;
        if matches!(
            (question, answer),
            (Question::FindServiceAt { .. }, Answer::Found { .. })
        ) && answers.iter().all(|(known, _)| known != question)
        {
            answers.push((*question, now + HOST_ANSWER_TIME));
        }
        Some(answer)
    }
}
