//! What a node makes of its master's words.

use std::net::IpAddr;

use rds_proto::cluster::{Listing, Mgid};
use rds_proto::mad::sa::MemberRecord;

use super::{Agent, Claim};
use crate::subnet::limits::MAX_NODES;
use crate::subnet::wire::{Reply, Request, Subject, Title};
use crate::subnet::{QueryId, SubnetEvent};

impl<T> Claim<T> {
    /// Returns whether this is its first confirmation.
    fn confirm(&mut self) -> bool {
        std::mem::replace(&mut self.title, Title::Renewal) != Title::Renewal
    }
}

impl Agent {
    /// A reply with another transaction than its topic's is about a wish since withdrawn.
    pub fn on_reply(&mut self, reply: Reply) {
        let events = &mut self.events;
        match reply {
            Reply::Served(node) => {
                for (port, given) in self.node.ports.iter_mut().zip(node.ports) {
                    port.lid = given.lid;
                }
            }
            Reply::Registered(id, name, _) => {
                if self
                    .names
                    .get_mut(&name)
                    .is_some_and(|claim| claim.id == id && claim.confirm())
                {
                    events.push_back(SubnetEvent::ServiceRegistered(name));
                }
            }
            Reply::NameRefused(id, name, holder) => {
                if self.names.get(&name).is_some_and(|claim| claim.id == id) {
                    self.names.remove(&name);
                    events.push_back(match holder {
                        Some(holder) => SubnetEvent::ServiceLost { name, holder },
                        None => SubnetEvent::ServiceRefused(name),
                    });
                }
            }
            Reply::Joined(id, record) => {
                let mgid = record.group.mgid();
                if let Some(claim) = self
                    .memberships
                    .get_mut(&mgid)
                    .filter(|claim| claim.id == id)
                {
                    claim.what.mlid = record.mlid;
                    events.extend(claim.confirm().then_some(SubnetEvent::Joined(mgid)));
                }
            }
            Reply::JoinRefused(id, record) => {
                let mgid = record.group.mgid();
                if self
                    .memberships
                    .get(&mgid)
                    .is_some_and(|claim| claim.id == id)
                {
                    self.memberships.remove(&mgid);
                    events.push_back(SubnetEvent::JoinRefused(mgid));
                }
            }
            Reply::Resolved(id, name, at) => {
                if let Some(followed) = self.followed_names.get_mut(&name).filter(|it| it.id == id)
                {
                    followed.update(name, at, events);
                }
            }
            Reply::Service(serial, name, at) => {
                if let Some(followed) = self
                    .followed_names
                    .get_mut(&name)
                    .filter(|it| it.at.is_some())
                {
                    followed.update(name, at, events);
                }
                self.acknowledge(serial, Subject::Service(name));
            }
            Reply::Roster(id, own, members) => self.on_roster(id, own.group.mgid(), &members),
            Reply::Member(serial, record) => {
                self.on_member(record.group.mgid(), &record);
                self.acknowledge(serial, Subject::Member(record.group.mgid(), record.host));
            }
            Reply::View(id, notices) => {
                if let Some(subscription) = self.subscription.as_mut().filter(|it| it.id == id) {
                    subscription.replace(notices, events);
                }
            }
            Reply::Notice(notice) => {
                if let Some(subscription) = &mut self.subscription {
                    subscription.update(notice, events);
                }
            }
            Reply::Answer(id, listing) => self.on_answer(id, listing),
            // These are for the standby in this node.
            Reply::Table(_) | Reply::Node(_) | Reply::Forgotten(_) => {}
        }
    }

    fn acknowledge(&mut self, serial: u64, subject: Subject) {
        if let Some(registration) = self.registration.as_mut().filter(|_| serial != 0) {
            registration
                .first
                .push_back(Request::Acknowledge(serial, subject));
        }
    }

    fn on_roster(&mut self, id: u64, mgid: Mgid, members: &[MemberRecord]) {
        let Some(roster) = self.rosters.get_mut(&mgid).filter(|roster| roster.id == id) else {
            return;
        };
        roster.keep_only(members, &mut self.events);
        for record in members {
            self.on_member(mgid, record);
        }
        self.events.push_back(SubnetEvent::GroupResolved(mgid));
    }

    fn on_member(&mut self, mgid: Mgid, record: &MemberRecord) {
        let roster = self.rosters.get_mut(&mgid);
        if !roster.is_some_and(|roster| roster.update(record, &mut self.events)) {
            return;
        }
        let host = record.host;
        if record.down {
            if self.suspects.len() >= 2 * MAX_NODES {
                self.suspects.pop_first();
            }
            self.suspects.insert(host);
            self.events.push_back(SubnetEvent::MemberDown { host });
        } else if self.suspects.remove(&host) {
            self.events.push_back(SubnetEvent::MemberUp { host });
        }
    }

    fn on_answer(&mut self, id: u64, listing: Listing) {
        let asking = self
            .registration
            .as_mut()
            .map(|registration| &mut registration.asking);
        if asking
            .and_then(|asking| asking.take_if(|asked| *asked == id))
            .is_none()
        {
            return;
        }
        if let Listing::Paths(paths) = &listing {
            let mut ports: Vec<IpAddr> = paths.iter().map(|path| path.remote).collect();
            ports.dedup();
            self.learned_ports
                .extend((!ports.is_empty()).then_some(ports));
        }
        if self.queries.remove(&QueryId(id)).is_some() {
            self.events
                .push_back(SubnetEvent::Answer(QueryId(id), listing));
        }
    }
}
