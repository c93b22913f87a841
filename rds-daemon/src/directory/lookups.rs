//! Finding where a name leads: by the master's records, or by asking a host itself (SIDR).

use std::net::{IpAddr, SocketAddr};

use rds_ib::subnet::ServiceAddr;
use rds_ib::subnet::limits::MAX_FOLLOWED_SERVICES;
use rds_ib::{Hca, Inquirer, LookupData, LookupId, ServiceId, Time};
use rds_proto::cluster::{Mgid, Name};
use rds_proto::codec::Field;
use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Answer, Question};
use rds_proto::session::{SERVICE_ID, ServiceInquiry, ServiceReply, VERSION};
use rds_sock::shared::{SharedMemory, check_host};

use super::Directory;
use crate::host::Host;
use crate::limits::MAX_HOST_LOOKUPS;
use crate::quota::Sharer;
use crate::store::StoreMemory;

/// A name whose changes the master tells us of. One that nobody has is not followed for long.
#[derive(Clone, Copy, Debug)]
pub(super) struct Followed {
    /// None until the master has answered.
    found: Option<Answer>,
    used_at: Time,
    /// The user whose share it counts in.
    uid: u32,
}

impl Directory {
    /// Has every socket look its names up again.
    pub(super) fn outdate_names<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        // The answers given so far must be among those that this outdates.
        self.waiting.deliver(host);
        for socket in std::mem::take(&mut self.resolvers) {
            if self.waiting.is_asking(socket) {
                self.resolvers.insert(socket);
            }
            host.outdate_names(socket);
        }
    }

    fn local_service(&self, here: IpAddr, name: Name) -> Option<Answer> {
        let (port, id) = self.holdings.service(name)?;
        let addr = SocketAddr::new(here, port);
        Some(Answer::Found { addr, id })
    }

    pub(super) fn find_service<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        user: Sharer,
        name: Name,
    ) -> Option<Answer> {
        if let Some(found) = self.local_service(host.addr, name) {
            return Some(found);
        }
        if let Some(followed) = self.followed.get_mut(&name) {
            followed.used_at = host.now;
            return followed.found;
        }
        let users = self.followed.values().map(|followed| followed.uid);
        let has_share = user.has_share(users, MAX_FOLLOWED_SERVICES);
        if has_share || self.followed.len() >= MAX_FOLLOWED_SERVICES {
            // A user that has its share makes way itself.
            let answered = (self.followed.iter())
                .filter(|(_, it)| it.found.is_some() && (!has_share || it.uid == user.uid));
            let Some((&oldest, _)) = answered.min_by_key(|(_, followed)| followed.used_at) else {
                host.counters.quota_refusals += u64::from(has_share);
                return Some(Answer::TooMany);
            };
            self.stop_following(oldest);
            self.outdate_names(host);
        }
        self.followed.insert(
            name,
            Followed {
                found: None,
                used_at: host.now,
                uid: user.uid,
            },
        );
        self.subnet.follow_service(name);
        None
    }

    pub(super) fn stop_following(&mut self, name: Name) {
        if self.followed.remove(&name).is_some() {
            self.subnet.unfollow_service(name);
        }
    }

    /// Drops what the master last said of a name, which is known to be out of date.
    pub(super) fn distrust(&mut self, name: Name) {
        if self
            .followed
            .get(&name)
            .is_some_and(|followed| followed.found.is_some())
        {
            self.stop_following(name);
        }
    }

    pub(super) fn note_service<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        name: Name,
        at: Option<ServiceAddr>,
    ) {
        let Some(followed) = self.followed.get_mut(&name) else {
            return;
        };
        // A client that sent to an impossible address would have its socket closed.
        let at = at.filter(|at| check_host(at.addr.ip(), host.addr).ok() == Some(at.addr.ip()));
        let found = at.map(|ServiceAddr { addr, id }| Answer::Found {
            addr,
            id: SocketId::from_bits(id),
        });
        if std::mem::replace(&mut followed.found, found).is_some_and(|before| Some(before) != found)
        {
            self.outdate_names(host);
        }
        if found.is_none() {
            self.stop_following(name);
        }
        (self.waiting).answer_all(
            Question::FindService { name },
            found.unwrap_or(Answer::NotFound),
        );
    }

    pub(super) fn find_group<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        user: Sharer,
        group: Mgid,
    ) -> Option<Answer> {
        match host.open_roster(group, user) {
            Err(_) => Some(Answer::TooMany),
            Ok(roster) if !roster.is_known => None,
            // With no master, it may have got members that we have not heard of.
            Ok(roster) if roster.is_empty() && self.subnet.masterless_since().is_some() => {
                self.doubts_groups = true;
                None
            }
            Ok(_) => Some(describe_group(host, group)),
        }
    }

    /// A master serves, and so has listed the members of every group that was known before.
    pub(super) fn confirm_groups<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
    ) {
        self.doubts_groups = false;
        for question in self.waiting.for_master() {
            if let Question::FindGroup { group } = question
                && host
                    .rosters
                    .get(group)
                    .is_some_and(|roster| roster.is_known)
            {
                self.note_group(host, group);
            }
        }
    }

    /// The master has listed the group's members.
    pub(super) fn note_group<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        group: Mgid,
    ) {
        host.complete_roster(group);
        for socket in self.waiting.askers(&Question::FindGroup { group }) {
            host.limit_group_budget(socket, group);
        }
        (self.waiting).answer_all(Question::FindGroup { group }, describe_group(host, group));
        host.close_roster_if_unused(group);
    }

    pub(super) fn remove_from_roster<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        group: Mgid,
        member: IpAddr,
    ) {
        host.remove_from_roster(group, member);
        if host
            .rosters
            .get(group)
            .is_some_and(|roster| roster.is_empty())
        {
            self.outdate_names(host);
        }
    }

    pub(super) fn find_service_at<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        user: Sharer,
        name: Name,
        at: IpAddr,
    ) -> Option<Answer> {
        if at == host.addr {
            return self.local_service(at, name).or(Some(Answer::NotFound));
        }
        let question = Question::FindServiceAt { name, host: at };
        if self.waiting.has(&question) {
            return None;
        }
        let users = self.host_lookups.values().map(|&(_, uid)| uid);
        let has_share = user.has_share(users, MAX_HOST_LOOKUPS);
        if has_share || self.host_lookups.len() >= MAX_HOST_LOOKUPS {
            host.counters.quota_refusals += u64::from(has_share);
            return Some(Answer::TooMany);
        }
        let inquiry = ServiceInquiry {
            version: VERSION,
            cluster: self.cluster,
            name,
        };
        let lookup = (check_host(at, host.addr).ok() == Some(at))
            .then(|| hca.look_up(host.now, at, ServiceId(SERVICE_ID), &inquiry.to_bytes()));
        let Some(Ok(lookup)) = lookup else {
            return Some(Answer::Silence);
        };
        self.host_lookups.insert(lookup, (question, user.uid));
        None
    }

    /// `reply` has the holder's port in place of a queue pair's number.
    pub fn on_looked_up(&mut self, lookup: LookupId, reply: Option<(Option<u32>, LookupData)>) {
        let Some((question @ Question::FindServiceAt { host, .. }, _)) =
            self.host_lookups.remove(&lookup)
        else {
            return;
        };
        let reply = reply.map(|(port, data)| {
            (
                port.and_then(|port| u16::try_from(port).ok()),
                ServiceReply::from_bytes(&data),
            )
        });
        let answer = match reply {
            Some((Some(port), Ok(ServiceReply::Found { id }))) => Answer::Found {
                addr: SocketAddr::new(host, port),
                id,
            },
            Some((_, Ok(ServiceReply::Unknown))) => Answer::NotFound,
            _ => Answer::Silence,
        };
        self.waiting.answer_all(question, answer);
    }

    /// Another host asks whether a socket here has a name.
    pub fn on_lookup(&self, now: Time, hca: &mut impl Hca, from: Inquirer, data: &LookupData) {
        let inquiry = ServiceInquiry::from_bytes(data).ok();
        let ours =
            inquiry.filter(|inquiry| inquiry.version >= VERSION && inquiry.cluster == self.cluster);
        let (port, reply) = match ours.map(|inquiry| self.holdings.service(inquiry.name)) {
            Some(Some((port, id))) => (Some(port.into()), ServiceReply::Found { id }),
            Some(None) => (None, ServiceReply::Unknown),
            None => (None, ServiceReply::Stranger),
        };
        hca.answer_lookup(now, from, port, &reply.to_bytes());
    }
}

fn describe_group<M: StoreMemory, R: SharedMemory>(host: &Host<M, R>, group: Mgid) -> Answer {
    match host.rosters.get(group) {
        Some(roster) if !roster.is_empty() => Answer::Found {
            addr: group.addr(),
            id: SocketId::NONE,
        },
        _ => Answer::NotFound,
    }
}
