//! Telling a member that it may have missed datagrams.
//!
//! The sender knows when: it skipped the member's host, a datagram expired or was cancelled, or it
//! learnt of the member late. It then owes the member a *gap*, which is stored, and is paid before
//! the next run: by a void run in the session's stream, which the receiver turns into an event.

use std::net::IpAddr;

use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;
use rds_proto::local::record::EventRecord;
use rds_sock::shared::SharedMemory;

use crate::host::{FlowId, Holder, Host, Socket};
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub(in crate::host) fn owe_gap(&mut self, group: Mgid, host: IpAddr) {
        if let Some(member) = self.rosters.member(group, host)
            && !std::mem::replace(&mut member.saved.gap, true)
        {
            member.save(&mut self.store);
            self.agenda.gaps.push_back((group, host));
        }
    }

    /// The group's port on `host`, if a gap is owed there that should be paid now.
    pub fn gap_due(&mut self, group: Mgid, host: IpAddr) -> Option<u16> {
        let present = !self.rosters.absent.contains_key(&host);
        let member = self.rosters.member(group, host)?;
        (present && member.saved.gap).then_some(member.saved.port)
    }

    /// Clears the debt, and returns whether there was one. The caller pays it in this turn.
    pub fn take_gap(&mut self, group: Mgid, host: IpAddr) -> bool {
        let Some(member) = (self.rosters.member(group, host)).filter(|member| member.saved.gap)
        else {
            return false;
        };
        member.saved.gap = false;
        member.save(&mut self.store);
        true
    }

    /// Likewise, for what must come before the next run of a flow.
    #[inline]
    pub fn take_gap_before(&mut self, id: FlowId) -> bool {
        let Some(flow) = self.flows.get(id) else {
            return false;
        };
        let (Some(group), to) = (flow.saved.group, flow.saved.destination) else {
            return false;
        };
        let passed_over = flow.saved.passed_over;
        if passed_over && let Some(flow) = self.flows.change(id) {
            flow.saved.passed_over = false;
        }
        // A leg to the port of an earlier membership pays nothing to the present one.
        let is_current =
            (self.rosters.member(group, to.ip())).is_some_and(|member| member.addr() == to);
        (is_current && self.take_gap(group, to.ip())) | passed_over
    }

    /// Tells the members of the group at `port`, if there is one, that `from` left something out.
    pub fn announce_gap(&mut self, port: u16, from: IpAddr) {
        let Some(Holder::Group(group)) = self.ports.holder(port) else {
            return;
        };
        self.counters.gaps_announced += 1;
        let mut last = SocketId::NONE;
        while let Some(id) = self.next_member(group, last) {
            self.tell_gap(id, group, from);
            last = id;
        }
    }

    /// One that is the last thing in the member's queue, and still unread, covers this one too.
    fn tell_gap(&mut self, id: SocketId, group: Mgid, from: IpAddr) {
        let place = |socket: &Socket<R>| Some((group, from, socket.saved.delivered_bytes));
        let socket = self.sockets.get(&id);
        if socket
            .is_some_and(|socket| socket.last_gap == place(socket) && socket.unread_bytes() > 0)
        {
            return;
        }
        self.tell(id, EventRecord::Gap { group, from });
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.last_gap = place(socket);
        }
    }

    /// `peer` has forgotten its session with us, and perhaps datagrams that it had for us.
    pub fn note_session_reset(&mut self, peer: IpAddr) {
        let ports: Vec<_> = (self.groups.values_mut())
            .filter_map(|local| {
                (local.senders.remove(&peer) || local.is_recovered).then_some(local.port)
            })
            .collect();
        for port in ports {
            self.announce_gap(port, peer);
        }
        for id in self.legs_to(peer) {
            if let Some(leg) = self.flows.change(id) {
                leg.saved.outlived_member = true;
            }
        }
    }

    pub fn owe_gaps_to(&mut self, peer: IpAddr) {
        for group in self.rosters.groups_at(peer).collect::<Vec<_>>() {
            self.owe_gap(group, peer);
        }
    }

    /// Sets whether `peer` is taken to be down. If so its members are skipped, and what is queued
    /// for them holds no sender back.
    pub fn set_absent(&mut self, peer: IpAddr, absent: bool) {
        if absent {
            self.rosters.absent.entry(peer).or_insert(self.now);
            for id in self.legs_to(peer) {
                self.note_progress(id, 0);
            }
        } else if self.rosters.absent.remove(&peer).is_some() {
            self.offer_gaps(peer);
        }
    }

    /// Has whatever gaps are owed to `peer` paid now.
    pub fn offer_gaps(&mut self, peer: IpAddr) {
        let owed = self.rosters.groups_at(peer).map(|group| (group, peer));
        self.agenda.gaps.extend(owed);
    }

    fn legs_to(&self, peer: IpAddr) -> Vec<FlowId> {
        let mut legs = self.flows.to_host(peer);
        legs.retain(|&id| {
            self.flows
                .get(id)
                .is_some_and(|flow| flow.saved.group.is_some())
        });
        legs
    }
}
