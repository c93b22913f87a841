//! What sockets hold, and whether the directory's answers and notices are true.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rds_ib::Time;
use rds_proto::cluster::{Group, GroupInfo, Name, ServiceInfo};
use rds_proto::local::question::{Answer, Holding, Question};
use rds_sock::Event;

use super::Ledger;
use crate::ClientId;
use crate::network::host_at;

/// One socket's claim to one holding, from the first time that it asked.
#[derive(Debug, Default)]
pub(super) struct Tenure {
    /// When its call returned, unless it has since let go, closed, or been told of a loss.
    pub since: Option<Time>,
    calls: u32,
    /// It cannot know whether it has it: it read of a loss that may be of an earlier tenure.
    in_doubt: bool,
}

/// The last notices that a socket has read, since any were left out.
#[derive(Debug, Default)]
pub(super) struct Notices {
    nodes: BTreeMap<IpAddr, bool>,
    groups: BTreeMap<Group, bool>,
}

impl Ledger {
    pub(super) fn tenures(&self, holding: Holding) -> impl Iterator<Item = (ClientId, &Tenure)> {
        let tenures = self.tenures.get(&holding).into_iter().flatten();
        tenures.map(|(&client, tenure)| (client, tenure))
    }

    /// A socket that has held it ever since before `time`.
    pub(super) fn steady_holder(&self, holding: Holding, time: Time) -> Option<ClientId> {
        let mut tenures = self.tenures(holding);
        let (holder, _) = tenures.find(|(_, t)| t.since.is_some_and(|since| since < time))?;
        Some(holder)
    }

    fn tenure(&mut self, client: ClientId, holding: Holding) -> &mut Tenure {
        let tenures = self.tenures.entry(holding).or_default();
        tenures.entry(client).or_default()
    }

    pub fn begin_call(&mut self, client: ClientId, holding: Holding, wanted: bool) {
        let tenure = self.tenure(client, holding);
        let was_held = tenure.since.is_some();
        if wanted {
            tenure.calls += 1;
        } else {
            (tenure.since, tenure.in_doubt) = (None, false);
        }
        match holding {
            Holding::Membership { group } if !was_held && wanted => self.rejoin(client, group),
            Holding::Membership { group } if !wanted => self.leave(client, group),
            // What it has yet to read may be of either subscription.
            Holding::Notices if !wanted => self.sockets[client.0].notices = None,
            _ => {}
        }
    }

    pub fn end_call(
        &mut self,
        now: Time,
        client: ClientId,
        holding: Holding,
        wanted: bool,
        answer: Answer,
    ) {
        let mut rivals = self.tenures(holding).filter(|&(other, _)| other != client);
        let is_true = match (holding, answer) {
            _ if !wanted => answer == Answer::Done,
            (Holding::Service { .. }, Answer::Done) => {
                !self.is_calm || rivals.all(|(_, tenure)| tenure.since.is_none())
            }
            (Holding::Service { .. }, Answer::Taken { holder }) => {
                rivals.any(|(other, _)| self.sockets[other.0].addr == holder)
            }
            (_, Answer::Done) | (Holding::Membership { .. }, Answer::NoFreeMlid) => true,
            (_, answer) => answer == Answer::NoMaster && self.may_lack_master(),
        };
        drop(rivals);
        assert!(is_true, "{client:?} got {answer:?} for {holding:?}");
        self.count_answer(answer);
        if wanted {
            let since = &mut self.tenure(client, holding).since;
            *since = (answer == Answer::Done).then_some(since.unwrap_or(now));
        }
    }

    /// A name that `client` began to look up at `asked_at` led to `answer`.
    pub fn resolve(
        &mut self,
        client: ClientId,
        asked_at: Time,
        question: Question,
        answer: Answer,
    ) {
        let (holding, only_at) = match question {
            Question::FindService { name } => (Holding::Service { name }, None),
            Question::FindServiceAt { name, host } => (Holding::Service { name }, Some(host)),
            Question::FindGroup { group } => {
                let group = group.into();
                (Holding::Membership { group }, None)
            }
            _ => unreachable!("{question:?} looks nothing up"),
        };
        let is_there =
            |holder: &ClientId| only_at.is_none_or(|host| host == self.sockets[holder.0].addr.ip());
        let holder = (self.steady_holder(holding, asked_at)).filter(is_there);
        let is_true = match (holding, answer) {
            (Holding::Service { .. }, Answer::Found { addr, id }) => {
                let found = self.ids.get(&id).map(|&(found, _)| found);
                let has_asked = self.tenures(holding).any(|(asker, _)| Some(asker) == found);
                // A host's own answer is used for a while.
                let may_be_stale = !self.is_calm || only_at.is_some() || holder.is_none();
                has_asked
                    && found.is_some_and(|found| self.sockets[found.0].addr == addr)
                    && (may_be_stale || found == holder)
            }
            (_, Answer::Found { .. }) => self.tenures(holding).next().is_some(),
            (_, Answer::NotFound) => !self.is_calm || holder.is_none(),
            (_, Answer::NoMaster) => self.may_lack_master(),
            (_, answer) => answer == Answer::Silence && !self.is_calm,
        };
        assert!(
            is_true,
            "{client:?} got {answer:?} for {question:?}, held by {holder:?}"
        );
        match (answer, holding, only_at) {
            (Answer::Found { .. }, _, Some(_)) => self.tally.count("service_found_at_host"),
            (Answer::Found { .. }, Holding::Service { .. }, _) => self.tally.count("service_found"),
            _ => self.count_answer(answer),
        }
    }

    /// One change of master takes less time than a call waits. Two in a row may not.
    fn may_lack_master(&self) -> bool {
        !self.is_calm || self.killed.len() > 1
    }

    fn count_answer(&mut self, answer: Answer) {
        self.tally.count(match answer {
            Answer::NotFound => "answer_not_found",
            Answer::Taken { .. } => "answer_taken",
            Answer::NoMaster => "answer_no_master",
            Answer::Silence => "answer_silence",
            _ => return,
        });
    }

    pub(super) fn end_tenures(&mut self, client: ClientId) {
        for holding in Vec::from_iter(self.tenures.keys().copied()) {
            if self.tenures[&holding].contains_key(&client) {
                self.begin_call(client, holding, false);
            }
        }
    }

    pub(super) fn lose_service(&mut self, client: ClientId, name: Name) {
        let holding = Holding::Service { name };
        let askers = Vec::from_iter(self.tenures(holding).map(|(asker, _)| asker));
        assert!(
            !self.is_calm && askers.contains(&client) && askers.len() > 1,
            "{client:?} lost {name}, which {askers:?} have asked for"
        );
        let tenure = self.tenure(client, holding);
        tenure.in_doubt = tenure.calls > 1 || tenure.since.is_none();
        tenure.since = None;
    }

    pub(super) fn miss_notices(&mut self, client: ClientId) {
        if let Some(notices) = &mut self.sockets[client.0].notices {
            *notices = Notices::default();
        }
    }

    pub(super) fn notice(&mut self, client: ClientId, event: Event) {
        assert!(
            (self.tenures(Holding::Notices)).any(|(asker, _)| asker == client),
            "{client:?} did not ask for {event:?}"
        );
        let is_true = match event {
            Event::NodeDown(node) => !self.is_calm || self.killed.contains(&host_at(node)),
            Event::GroupCreated(group) | Event::GroupDeleted(group) => {
                let was_left = self.groups.ever_left.contains(&group);
                self.tenures(Holding::Membership { group }).next().is_some()
                    && (event == Event::GroupCreated(group) || was_left || !self.is_calm)
            }
            _ => true,
        };
        assert!(is_true, "{client:?} got the false notice {event:?}");
        let Some(notices) = &mut self.sockets[client.0].notices else {
            return;
        };
        let is_doubled = match event {
            Event::NodeUp(node) => notices.nodes.insert(node, true) == Some(true),
            Event::NodeDown(node) => notices.nodes.insert(node, false) == Some(false),
            Event::GroupCreated(group) => notices.groups.insert(group, true) == Some(true),
            Event::GroupDeleted(group) => notices.groups.insert(group, false) == Some(false),
            _ => false,
        };
        assert!(!is_doubled, "{client:?} got {event:?} twice in a row");
    }

    /// A notice that a subscriber is owed now that every host is up, if there is one.
    pub fn owed_notice(&self) -> Option<String> {
        let exists = |group| {
            let mut members = self.tenures(Holding::Membership { group });
            members.any(|(_, tenure)| tenure.since.is_some())
        };
        let mut subscribers = (self.tenures(Holding::Notices)).filter(|(_, t)| t.since.is_some());
        subscribers.find_map(|(client, _)| {
            let notices = self.sockets[client.0].notices.as_ref()?;
            let is_current = notices.nodes.values().all(|&up| up)
                && (notices.groups.iter()).all(|(&group, &told)| told == exists(group));
            (!is_current).then(|| format!("{client:?} is left with {notices:?}"))
        })
    }

    /// Where the master's listings differ from what the sockets have been told, if they do.
    pub fn find_misfit(&self, services: &[ServiceInfo], groups: &[GroupInfo]) -> Option<String> {
        let mlids = BTreeSet::from_iter(groups.iter().map(|info| info.mlid));
        if mlids.len() != groups.len() {
            return Some(format!("two groups have one MLID: {groups:?}"));
        }
        self.tenures.keys().find_map(|&holding| {
            let holders = self.tenures(holding).filter(|(_, t)| t.since.is_some());
            let holders = Vec::from_iter(holders.map(|(holder, _)| &self.sockets[holder.0]));
            let addrs = Vec::from_iter(holders.iter().map(|holder| holder.addr));
            let fits = match holding {
                Holding::Notices => true,
                Holding::Service { name } => {
                    let listed = services.iter().filter(|info| info.name == name);
                    let held = holders.iter().map(|holder| (holder.addr, holder.id));
                    let may_not_know = |(client, tenure): (ClientId, &Tenure)| {
                        tenure.in_doubt
                            || tenure.since.is_some() && self.sockets[client.0].watcher.was_flooded
                    };
                    listed.map(|info| (info.addr, info.id)).eq(held)
                        || self.tenures(holding).any(may_not_know)
                }
                Holding::Membership { group } => {
                    let listed = groups.iter().find(|info| info.group == group);
                    let listed = listed.map(|info| BTreeSet::from_iter(info.members.clone()));
                    let hosts = BTreeSet::from_iter(addrs.iter().map(|addr| addr.ip()));
                    listed == Some(hosts).filter(|hosts| !hosts.is_empty())
                }
            };
            (!fits).then(|| format!("{addrs:?} have {holding:?}, against {services:?} {groups:?}"))
        })
    }
}
