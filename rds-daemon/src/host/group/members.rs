//! The groups that have members on this host. Each has a port, and what reaches it goes to them all.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rds_proto::cluster::Mgid;
use rds_proto::codec::{Field, Writer};
use rds_proto::datagram::{Refusal, SocketId};
use rds_proto::local::record::{GROUP_RUN_TAG, Origin};
use rds_proto::session::credit_cost;
use rds_sock::shared::SharedMemory;

use crate::host::{Body, Holder, Host};
use crate::limits::{MAX_LOCAL_MEMBERS, MAX_SESSIONS};
use crate::quota::Item;
use crate::store::{BLOCK_BYTES, StoreMemory};

#[derive(Debug)]
pub struct LocalGroup {
    pub port: u16,
    pub sockets: BTreeSet<SocketId>,
    /// The hosts that it has had datagrams from. If it was recovered, there may be any others.
    pub senders: BTreeSet<IpAddr>,
    pub is_recovered: bool,
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Adds a member, and returns the group's port. A new group gets `port`, or if that is 0 a free
    /// one. None means that there is none, or that the group has its limit of members here.
    pub fn add_member(&mut self, id: SocketId, group: Mgid, port: u16) -> Option<u16> {
        if !self.groups.contains_key(&group) {
            let is_recovered = port != 0;
            let port = match port {
                0 => self.ports.find_free(&self.access, &mut self.random)?,
                _ if self.ports.holder(port).is_some() => return None,
                _ => port,
            };
            self.ports.set_holder(port, Some(Holder::Group(group)));
            let (sockets, senders) = Default::default();
            self.groups.insert(
                group,
                LocalGroup {
                    port,
                    sockets,
                    senders,
                    is_recovered,
                },
            );
        }
        let local = (self.groups.get_mut(&group))
            .filter(|local| local.sockets.len() < MAX_LOCAL_MEMBERS)?;
        local.sockets.insert(id);
        if let Some(socket) = self.sockets.get_mut(&id)
            && socket.group_ports.insert(local.port)
        {
            (self.accounts).add(
                &mut socket.tab,
                Item::Credit,
                self.ports.credit_bytes(local.port),
            );
        }
        Some(local.port)
    }

    pub fn remove_member(&mut self, id: SocketId, group: Mgid) {
        let Some(local) = self.groups.get_mut(&group) else {
            return;
        };
        let port = local.port;
        local.sockets.remove(&id);
        if let Some(socket) = self.sockets.get_mut(&id)
            && socket.group_ports.remove(&port)
        {
            (self.accounts).subtract(&mut socket.tab, Item::Credit, self.ports.credit_bytes(port));
        }
        if local.sockets.is_empty() {
            self.groups.remove(&group);
            self.ports.set_holder(port, None);
        }
        // It may have been the one that held the others back.
        self.ports.mark_due(port);
    }

    /// How many of the group's members here are this user's.
    pub fn members_of(&self, group: Mgid, uid: u32) -> usize {
        let members = self.groups.get(&group).into_iter();
        (members.flat_map(|local| &local.sockets))
            .filter_map(|id| self.sockets.get(id))
            .filter(|socket| socket.saved.uid == uid)
            .count()
    }

    /// The open member that comes next after `last`. A cursor leaves the host free to be changed.
    pub(in crate::host) fn next_member(&self, group: Mgid, last: SocketId) -> Option<SocketId> {
        let later = self.groups.get(&group)?.sockets.range(last..).copied();
        later.filter(|&id| id != last).find(|id| {
            self.sockets
                .get(id)
                .is_some_and(|socket| !socket.saved.closed && !socket.is_deaf)
        })
    }

    /// The room that a copy of `bytes` for every member may take, unless that could never fit.
    pub(in crate::host) fn room_for_members(&self, group: Mgid, bytes: u64) -> Option<u64> {
        let others = self
            .groups
            .get(&group)
            .map_or(0, |local| local.sockets.len().saturating_sub(1));
        // Each copy after the first may begin a chunk in a queue of its own.
        let room = credit_cost(bytes) + others as u64 * (credit_cost(bytes) + BLOCK_BYTES as u64);
        (!self.is_too_large_to_copy(room)).then_some(room)
    }

    /// Queues whole datagrams for every member, or says why not. The caller has checked for room.
    pub(in crate::host) fn deliver_to_members(
        &mut self,
        group: Mgid,
        origin: Origin,
        body: Body<'_>,
    ) -> Option<Refusal> {
        if let Some(local) = self.groups.get(&group)
            && self.room_for_members(group, body.len() as u64).is_none()
        {
            self.announce_gap(local.port, origin.addr.ip());
            return Some(Refusal::GroupTooLarge);
        }
        let mut head = [0; Origin::BYTES + Mgid::BYTES];
        let mut writer = Writer::new(&mut head);
        writer.put(&origin);
        writer.put(&group);
        if let Some(local) = self.groups.get_mut(&group)
            && local.senders.len() < MAX_SESSIONS
        {
            local.senders.insert(origin.addr.ip());
        }
        let mut last = SocketId::NONE;
        while let Some(id) = self.next_member(group, last) {
            self.enqueue(id, GROUP_RUN_TAG, &head, body, origin.datagrams.into());
            last = id;
        }
        (last == SocketId::NONE).then_some(Refusal::NoSocket)
    }
}
