//! Names, memberships and followers: who gets what they ask for.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::cluster::{Mgid, Name};
use rds_proto::mad::sa::MemberRecord;

use super::Directory;
use super::barriers::Barrier;
use super::clients::Owed;
use crate::Time;
use crate::subnet::ServiceAddr;
use crate::subnet::limits::{MAX_SERVICES, MEMBERSHIP_LIFE};
use crate::subnet::node::Node;
use crate::subnet::wire::{Reply, Subject, Title, Topic, Wish};

impl Directory {
    pub(super) fn on_wish(&mut self, now: Time, host: IpAddr, id: u64, wish: Wish) {
        let topic = wish.topic();
        if !self.holdings.has_room(host, topic) {
            // No daemon that keeps to its limits gets here.
            return self.clients.dismiss(host);
        }
        if self.grace.is_some() && wish.title().is_some() {
            return self.withhold(host, id, wish);
        }
        match wish {
            Wish::Name(name, at, title) => self.register(now, host, id, name, at, title),
            Wish::Membership(record, title) => {
                self.join(now, id, MemberRecord { host, ..record }, title)
            }
            Wish::FollowedGroup(own, known) => {
                self.follow(host, id, topic);
                for member in known {
                    let (group, mlid) = (own.group, own.mlid);
                    self.vouch(
                        now,
                        MemberRecord {
                            group,
                            mlid,
                            ..member
                        },
                    );
                }
            }
            Wish::FollowedName(_) | Wish::Notices => self.follow(host, id, topic),
        }
    }

    /// Leaves the verdict until the grace period ends. What the node had before is entered at once,
    /// so that it is not swept away as stale, and the first to come back keeps a name or an MLID.
    fn withhold(&mut self, host: IpAddr, id: u64, wish: Wish) {
        match wish {
            // A follower may have learned of it from the last master.
            Wish::Membership(record, Title::Fresh)
                if self.groups.port(record.group.mgid(), host).is_some() =>
            {
                self.holdings.insert(host, wish.topic(), Some(id));
            }
            _ if wish.title() == Some(Title::Fresh) => {}
            Wish::Name(name, at, _) if self.rival(name, host).is_none() => {
                self.enter_name(host, id, name, at);
            }
            Wish::Membership(record, _) => {
                self.enter_member(Some(id), &MemberRecord { host, ..record })
            }
            _ => {}
        }
        self.clients.withhold(host, id, wish);
    }

    fn register(
        &mut self,
        now: Time,
        host: IpAddr,
        id: u64,
        name: Name,
        at: ServiceAddr,
        title: Title,
    ) {
        let rival = self.rival(name, host);
        let is_full = self.services.len() >= MAX_SERVICES && !self.services.contains_key(&name);
        if rival.is_some() || (is_full && title == Title::Fresh) {
            return self.clients.tell(host, Reply::NameRefused(id, name, rival));
        }
        self.enter_name(host, id, name, at);
        self.grant(
            now,
            host,
            Subject::Service(name),
            title,
            Reply::Registered(id, name, at),
        );
    }

    fn rival(&self, name: Name, host: IpAddr) -> Option<ServiceAddr> {
        let &(holder, at) = self.services.get(&name)?;
        (holder != host).then_some(at)
    }

    fn enter_name(&mut self, host: IpAddr, id: u64, name: Name, at: ServiceAddr) {
        self.holdings.insert(host, Topic::Name(name), Some(id));
        if self.services.insert(name, (host, at)) != Some((host, at)) {
            self.changed(Subject::Service(name));
        }
    }

    fn join(&mut self, now: Time, id: u64, record: MemberRecord, title: Title) {
        let (mgid, host) = (record.group.mgid(), record.host);
        let is_full = self.groups.is_full() && self.groups.port(mgid, host).is_none();
        if title == Title::Fresh && (is_full || !self.groups.has_mlid_for(mgid)) {
            return self.clients.tell(host, Reply::JoinRefused(id, record));
        }
        self.enter_member(Some(id), &record);
        let grant = Reply::Joined(id, self.member_record(mgid, host));
        self.grant(now, host, Subject::Member(mgid, host), title, grant);
    }

    fn enter_member(&mut self, id: Option<u64>, record: &MemberRecord) {
        let (mgid, host) = (record.group.mgid(), record.host);
        self.holdings.insert(host, Topic::Membership(mgid), id);
        if self.groups.port(mgid, host) != Some(record.port) {
            self.changed(Subject::Member(mgid, host));
        }
        if self.groups.join(record) {
            self.changed(Subject::Group(mgid));
        }
    }

    fn grant(&mut self, now: Time, owner: IpAddr, subject: Subject, title: Title, grant: Reply) {
        let followers = self.holdings.hosts(subject.topic());
        let barrier = Barrier {
            owner,
            grant,
            fresh: title == Title::Fresh,
            awaited: followers.take_while(|_| title != Title::Renewal).collect(),
            deadline: now + self.timing.down_after(),
        };
        self.barriers.raise(subject, barrier, &mut self.clients);
    }

    fn follow(&mut self, host: IpAddr, id: u64, topic: Topic) {
        self.holdings.insert(host, topic, Some(id));
        self.clients.owe(host, Owed::Snapshot(topic));
    }

    /// A follower knows of a member. Unless the member's own node can say otherwise, that stands:
    /// this is how the memberships of a node that is down outlive a master.
    fn vouch(&mut self, now: Time, record: MemberRecord) {
        let (mgid, host) = (record.group.mgid(), record.host);
        let is_claimed = self.clients.is_withheld(host, Topic::Membership(mgid));
        let is_credible = self.nodes.get(host).is_none_or(|entry| {
            let is_denied = entry.registered && self.is_in_touch(now, host) && !is_claimed;
            !is_denied && entry.down_for(now).is_none_or(|age| age < MEMBERSHIP_LIFE)
        });
        let fits = !self.groups.is_full()
            && self.has_room_for(host)
            && self.holdings.has_room(host, Topic::Membership(mgid));
        if !is_credible || !fits || self.groups.port(mgid, host).is_some() {
            return;
        }
        if self.nodes.get(host).is_none() {
            let down_for = Some(Duration::ZERO);
            self.store(
                now,
                Node {
                    down_for,
                    ..Node::at(&[host])
                },
            );
        }
        if !is_claimed && self.nodes.get(host).is_some_and(|entry| entry.registered) {
            // If it is still here, its next registration settles the matter.
            self.clients.dismiss(host);
        }
        self.enter_member(None, &record);
    }

    pub(super) fn withdraw(&mut self, host: IpAddr, topic: Topic) {
        if !self.holdings.remove(host, topic) {
            return;
        }
        match topic {
            Topic::Name(name) => {
                self.services.remove(&name);
                self.ended(Subject::Service(name));
            }
            Topic::Membership(mgid) => self.leave(mgid, host),
            _ => self.barriers.excuse_from(topic, host, &mut self.clients),
        }
    }

    fn leave(&mut self, mgid: Mgid, host: IpAddr) {
        self.ended(Subject::Member(mgid, host));
        if self.groups.leave(mgid, host) {
            self.changed(Subject::Group(mgid));
        }
    }

    fn ended(&mut self, subject: Subject) {
        self.barriers.remove(subject);
        self.changed(subject);
    }
}
