//! What the master says, made from its state at the moment of sending.

use std::iter;
use std::net::IpAddr;

use rds_proto::cluster::{GroupInfo, Listing, Mgid, Name, PathEntry, Query, ServiceInfo};
use rds_proto::datagram::SocketId;
use rds_proto::mad::sa::{JoinState, MemberRecord, SmInfoRecord, SmState};

use super::Directory;
use super::clients::Owed;
use super::groups::Entry;
use crate::Time;
use crate::subnet::limits::MAX_STANDBYS;
use crate::subnet::node::Node;
use crate::subnet::wire::{Message, Reply, Subject, Topic, path_entry};
use crate::subnet::{Notice, ServiceAddr};

impl Directory {
    pub fn next_message(&mut self, now: Time, host: IpAddr) -> Option<Message> {
        while self.grace.is_none() {
            let client = self.clients.get_mut(host)?;
            if let Some(verdict) = client.verdicts.pop_front() {
                return Some(Message::Reply(verdict));
            }
            let reply = match client.owed.pop_first()? {
                Owed::Change(subject) => Some(self.report(now, host, subject)),
                Owed::Snapshot(topic) => self.snapshot(host, topic),
                Owed::Succession => return self.mastery(host),
                Owed::NodeTable => Some(Reply::Table(self.table(now))),
                Owed::NodeRecord(of) => {
                    Some(self.node(now, of).map_or(Reply::Forgotten(of), Reply::Node))
                }
                Owed::Served => self.node(now, host).map(Reply::Served),
                Owed::Answer => {
                    let query = client.query.take();
                    query.map(|(id, query)| Reply::Answer(id, self.answer(now, host, query)))
                }
            };
            if let Some(reply) = reply {
                return Some(Message::Reply(reply));
            }
        }
        None
    }

    /// The answer to a poll. It introduces a few nodes: the next by address, which is likely to be
    /// near, and others at random. So the nodes of any part that is cut off can find each other.
    pub fn mastery(&mut self, host: IpAddr) -> Option<Message> {
        let count = self.census.len();
        let next = self.census.partition_point(|&other| other <= host);
        let places = iter::once(next).chain(iter::repeat_with(|| self.random.usize(..count)));
        let others = places.take(count.min(SmInfoRecord::MAX_GIDS - MAX_STANDBYS));
        Some(Message::Mastery(SmInfoRecord {
            standbys: self.standbys.clone(),
            others: others.map(|place| self.census[place % count]).collect(),
            ..self.nodes.get(self.me)?.node.sm_info(SmState::Master)
        }))
    }

    /// Every node, by address.
    pub fn table(&self, now: Time) -> Vec<Node> {
        self.hosts()
            .filter_map(|host| self.node(now, host))
            .collect()
    }

    fn node(&self, now: Time, host: IpAddr) -> Option<Node> {
        let entry = self.nodes.get(host)?;
        let state = match host {
            _ if host == self.me => SmState::Master,
            _ if self.standbys.contains(&host) => SmState::Standby,
            _ => SmState::NotActive,
        };
        Some(Node {
            state,
            ..entry.node.aged(now - entry.as_of)
        })
    }

    fn service(&self, name: Name) -> Option<ServiceAddr> {
        self.services.get(&name).map(|&(_, at)| at)
    }

    pub(super) fn member_record(&self, mgid: Mgid, host: IpAddr) -> MemberRecord {
        let (entry, port) = (self.groups.get(mgid), self.groups.port(mgid, host));
        let group = entry.map_or(mgid.into(), |entry| entry.group);
        MemberRecord {
            mlid: entry.map_or(0, |entry| entry.mlid),
            port: port.unwrap_or(0),
            down: !self.nodes.is_up(host),
            ..MemberRecord::new(
                group,
                host,
                port.map_or(JoinState::None, |_| JoinState::FullMember),
            )
        }
    }

    fn report(&self, now: Time, to: IpAddr, subject: Subject) -> Reply {
        let (serial, fresh) = self.barriers.demand(subject, to);
        match subject {
            Subject::Service(name) => Reply::Service(serial, name, self.service(name)),
            Subject::Member(mgid, host) => Reply::Member(
                serial,
                MemberRecord {
                    fresh: fresh && self.is_in_touch(now, host),
                    ..self.member_record(mgid, host)
                },
            ),
            Subject::Node(host) if self.nodes.is_up(host) => Reply::Notice(Notice::NodeUp(host)),
            Subject::Node(host) => Reply::Notice(Notice::NodeDown(host)),
            Subject::Group(mgid) => Reply::Notice(match self.groups.get(mgid) {
                Some(entry) => Notice::GroupCreated(entry.group),
                None => Notice::GroupDeleted(mgid.into()),
            }),
        }
    }

    /// None if `host` has stopped following since.
    fn snapshot(&self, host: IpAddr, topic: Topic) -> Option<Reply> {
        let id = self.holdings.transaction(host, topic)?;
        match topic {
            Topic::FollowedName(name) => Some(Reply::Resolved(id, name, self.service(name))),
            Topic::FollowedGroup(mgid) => {
                let state = JoinState::SendOnlyNonMember;
                let own = MemberRecord {
                    state,
                    ..self.member_record(mgid, host)
                };
                let members = self
                    .groups
                    .get(mgid)
                    .into_iter()
                    .flat_map(|entry| entry.members.keys());
                let members = members.map(|&member| self.member_record(mgid, member));
                Some(Reply::Roster(id, own, members.collect()))
            }
            Topic::Notices => {
                let nodes = self
                    .hosts()
                    .filter(|&host| self.nodes.is_up(host))
                    .map(Notice::NodeUp);
                let groups = self
                    .groups
                    .iter()
                    .map(|entry| Notice::GroupCreated(entry.group));
                Some(Reply::View(id, nodes.chain(groups).collect()))
            }
            Topic::Name(_) | Topic::Membership(_) => None,
        }
    }

    fn answer(&self, now: Time, asker: IpAddr, query: Query) -> Listing {
        let one = |node: Option<&Node>| {
            let node = node.and_then(|node| self.node(now, node.addr()));
            Listing::Nodes(node.into_iter().map(Into::into).collect())
        };
        match query {
            Query::Nodes => Listing::Nodes(self.table(now).into_iter().map(Into::into).collect()),
            Query::NodeByLid(lid) => one(self.nodes.with_lid(lid)),
            Query::NodeByGid(addr) => one(self.nodes.with_port(addr)),
            Query::Paths(addr) => {
                let ends = self.nodes.with_port(asker).zip(self.nodes.with_port(addr));
                Listing::Paths(ends.map(|(from, to)| paths(from, to)).unwrap_or_default())
            }
            Query::Services => {
                let info = |(&name, &(_, ServiceAddr { addr, id }))| {
                    let id = SocketId::from_bits(id);
                    ServiceInfo { name, addr, id }
                };
                Listing::Services(self.services.iter().map(info).collect())
            }
            Query::Groups => {
                let info = |entry: &Entry| GroupInfo {
                    group: entry.group,
                    mlid: entry.mlid,
                    members: entry.members.keys().copied().collect(),
                    senders: self
                        .holdings
                        .hosts(Topic::FollowedGroup(entry.group.mgid()))
                        .collect(),
                };
                Listing::Groups(self.groups.iter().map(info).collect())
            }
        }
    }
}

/// Pairs the nodes' ports in order. The last port of the node with fewer serves for the rest.
fn paths(from: &Node, to: &Node) -> Vec<PathEntry> {
    let port = |node: &Node, index: usize| node.ports[index.min(node.ports.len() - 1)];
    let count = from.ports.len().max(to.ports.len());
    (0..count)
        .map(|index| path_entry(port(from, index), port(to, index)))
        .collect()
}
