//! Grants that wait until every follower has acknowledged the new name or member.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::clients::{Clients, Owed};
use crate::Time;
use crate::subnet::wire::{Reply, Subject, Topic};

#[derive(Debug)]
pub struct Barrier {
    pub owner: IpAddr,
    /// What the owner is told in the end.
    pub grant: Reply,
    pub fresh: bool,
    pub awaited: BTreeSet<IpAddr>,
    /// A follower that is still awaited then is down.
    pub deadline: Time,
}

#[derive(Debug, Default)]
pub struct Barriers {
    /// Each with a serial number, so that the acknowledgement of an earlier report does not count.
    by_subject: BTreeMap<Subject, (u64, Barrier)>,
    last_serial: u64,
}

impl Barriers {
    pub fn raise(&mut self, subject: Subject, barrier: Barrier, clients: &mut Clients) {
        self.remove(subject);
        if barrier.awaited.is_empty() {
            return clients.tell(barrier.owner, barrier.grant);
        }
        for &host in &barrier.awaited {
            clients.owe(host, Owed::Change(subject));
        }
        self.last_serial += 1;
        self.by_subject.insert(subject, (self.last_serial, barrier));
    }

    pub fn remove(&mut self, subject: Subject) {
        self.by_subject.remove(&subject);
    }

    pub fn drop_owned_by(&mut self, host: IpAddr) {
        self.by_subject
            .retain(|_, (_, barrier)| barrier.owner != host);
    }

    /// The serial number that `host` must acknowledge, or 0, and whether the subject is fresh to it.
    pub fn demand(&self, subject: Subject, host: IpAddr) -> (u64, bool) {
        match self.by_subject.get(&subject) {
            Some((serial, barrier)) if barrier.awaited.contains(&host) => (*serial, barrier.fresh),
            _ => (0, false),
        }
    }

    pub fn awaiting(&self, host: IpAddr) -> Vec<Subject> {
        let barriers = self.by_subject.iter();
        let awaiting = barriers.filter(|(_, (_, barrier))| barrier.awaited.contains(&host));
        awaiting.map(|(&subject, _)| subject).collect()
    }

    pub fn acknowledge(
        &mut self,
        subject: Subject,
        serial: u64,
        host: IpAddr,
        clients: &mut Clients,
    ) {
        if self.demand(subject, host).0 == serial {
            self.excuse(subject, host, clients);
        }
    }

    /// `host` no longer follows `topic`.
    pub fn excuse_from(&mut self, topic: Topic, host: IpAddr, clients: &mut Clients) {
        let first = match topic {
            Topic::FollowedName(name) => Subject::Service(name),
            Topic::FollowedGroup(mgid) => Subject::Member(mgid, IpAddr::from([0; 4])),
            _ => return,
        };
        let subjects = self.by_subject.range(first..).map(|(&subject, _)| subject);
        let subjects: Vec<_> = subjects
            .take_while(|subject| subject.topic() == topic)
            .collect();
        for subject in subjects {
            self.excuse(subject, host, clients);
        }
    }

    fn excuse(&mut self, subject: Subject, host: IpAddr, clients: &mut Clients) {
        let Some((_, barrier)) = self.by_subject.get_mut(&subject) else {
            return;
        };
        barrier.awaited.remove(&host);
        if barrier.awaited.is_empty() {
            clients.tell(barrier.owner, barrier.grant.clone());
            self.remove(subject);
        }
    }

    pub fn overdue(&self, now: Time) -> BTreeSet<IpAddr> {
        let overdue = self
            .by_subject
            .values()
            .filter(|(_, barrier)| barrier.deadline <= now);
        overdue
            .flat_map(|(_, barrier)| &barrier.awaited)
            .copied()
            .collect()
    }

    pub fn postpone(&mut self, deadline: Time) {
        for (_, barrier) in self.by_subject.values_mut() {
            barrier.deadline = deadline;
        }
    }
}
