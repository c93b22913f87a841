//! A node's copies of what it follows. A master sends states; events are the differences from these,
//! so it does not matter which master says a thing, or how often.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use rds_proto::cluster::{Group, Mgid, Name};
use rds_proto::mad::sa::{JoinState, MemberRecord};

use crate::subnet::limits::{MAX_MEMBERSHIPS, MAX_NODES};
use crate::subnet::wire::Wish;
use crate::subnet::{Member, Notice, ServiceAddr, SubnetEvent};

type Events = VecDeque<SubnetEvent>;

#[derive(Debug)]
pub struct FollowedName {
    pub id: u64,
    /// None until the first answer.
    pub at: Option<Option<ServiceAddr>>,
}

impl FollowedName {
    pub fn new(id: u64) -> Self {
        Self { id, at: None }
    }

    pub fn update(&mut self, name: Name, at: Option<ServiceAddr>, events: &mut Events) {
        if self.at.replace(at) != Some(at) {
            events.push_back(SubnetEvent::ServiceResolved { name, at });
        }
    }
}

#[derive(Debug)]
pub struct Roster {
    pub id: u64,
    /// Its name and its MLID are kept for the next master.
    group: Group,
    mlid: u16,
    ports: BTreeMap<IpAddr, u16>,
}

impl Roster {
    pub fn new(id: u64, mgid: Mgid, known: &[Member]) -> Self {
        Self {
            id,
            group: mgid.into(),
            mlid: 0,
            ports: known
                .iter()
                .map(|member| (member.host, member.port))
                .collect(),
        }
    }

    pub fn wish(&self, me: IpAddr) -> Wish {
        let record = |host, state| MemberRecord {
            mlid: self.mlid,
            ..MemberRecord::new(self.group, host, state)
        };
        let member = |(&host, &port)| MemberRecord {
            proxy: true,
            port,
            ..record(host, JoinState::FullMember)
        };
        let own = record(me, JoinState::SendOnlyNonMember);
        Wish::FollowedGroup(own, self.ports.iter().map(member).collect())
    }

    /// Returns whether the record's host is a member.
    pub fn update(&mut self, record: &MemberRecord, events: &mut Events) -> bool {
        let &MemberRecord {
            host, port, fresh, ..
        } = record;
        let mgid = self.group.mgid();
        if record.state != JoinState::FullMember {
            if self.ports.remove(&host).is_some() {
                events.push_back(SubnetEvent::MemberRemoved { mgid, host });
            }
            return false;
        }
        let fits = self.ports.len() < MAX_NODES || self.ports.contains_key(&host);
        if !fits || record.group.mgid() != mgid {
            return false;
        }
        (self.group, self.mlid) = (record.group, record.mlid);
        if self.ports.insert(host, port) != Some(port) {
            let member = Member { host, port };
            events.push_back(SubnetEvent::MemberAdded {
                mgid,
                member,
                fresh,
            });
        }
        true
    }

    /// Removes whoever is not among `members`.
    pub fn keep_only(&mut self, members: &[MemberRecord], events: &mut Events) {
        let mgid = self.group.mgid();
        let hosts: BTreeSet<_> = members.iter().map(|record| record.host).collect();
        let gone = self.ports.extract_if(.., |host, _| !hosts.contains(host));
        events.extend(gone.map(|(host, _)| SubnetEvent::MemberRemoved { mgid, host }));
    }
}

#[derive(Debug)]
pub struct Subscription {
    pub id: u64,
    /// None until the first has come.
    view: Option<View>,
}

/// The nodes that are up, and the groups that exist.
#[derive(Debug, Default)]
struct View {
    nodes: BTreeSet<IpAddr>,
    groups: BTreeMap<Mgid, Group>,
}

impl View {
    /// Returns the notice if it is news, with the name that a deleted group had.
    fn apply(&mut self, notice: Notice) -> Option<Notice> {
        match notice {
            Notice::NodeUp(host) => {
                (self.nodes.len() < MAX_NODES && self.nodes.insert(host)).then_some(notice)
            }
            Notice::NodeDown(host) => self.nodes.remove(&host).then_some(notice),
            Notice::GroupCreated(_) if self.groups.len() >= MAX_MEMBERSHIPS => None,
            Notice::GroupCreated(group) => self
                .groups
                .insert(group.mgid(), group)
                .is_none()
                .then_some(notice),
            Notice::GroupDeleted(group) => {
                self.groups.remove(&group.mgid()).map(Notice::GroupDeleted)
            }
        }
    }

    /// What has gone since `old`.
    fn losses(&self, old: &Self) -> Vec<Notice> {
        let nodes = old
            .nodes
            .difference(&self.nodes)
            .copied()
            .map(Notice::NodeDown);
        let groups = old
            .groups
            .iter()
            .filter(|(mgid, _)| !self.groups.contains_key(mgid));
        nodes
            .chain(groups.map(|(_, &group)| Notice::GroupDeleted(group)))
            .collect()
    }
}

impl Subscription {
    pub fn new(id: u64) -> Self {
        Self { id, view: None }
    }

    pub fn update(&mut self, notice: Notice, events: &mut Events) {
        let news = self.view.as_mut().and_then(|view| view.apply(notice));
        events.extend(news.map(SubnetEvent::Notice));
    }

    pub fn replace(&mut self, notices: Vec<Notice>, events: &mut Events) {
        let mut view = View::default();
        for &notice in &notices {
            view.apply(notice);
        }
        match &self.view {
            Some(old) => {
                for notice in view.losses(old).into_iter().chain(notices) {
                    self.update(notice, events);
                }
            }
            None => {
                self.view = Some(view);
                events.push_back(SubnetEvent::Subscribed);
            }
        }
    }
}
