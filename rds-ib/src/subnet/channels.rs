//! What the adapter reports of the subnet's channels, and where each message goes.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::codec::Field;
use rds_proto::mad::sa::{SaMessage, Status};

use super::election::Role;
use super::greeting::Failure;
use super::limits::{MAX_ACCEPTED, MAX_ACCEPTED_FROM_HOST};
use super::links::Origin;
use super::replica::Replica;
use super::wire::{Message, Reply, Request};
use super::{SERVICE, Subnet};
use crate::{
    AllowList, ChannelId, CloseReason, Endpoint, Hca, KeyFault, OpenError, PrivateData, Time,
    rds_open_rc_channel,
};

impl Subnet {
    /// Whether the channel's events are for the subnet.
    pub fn owns(&self, channel: ChannelId) -> bool {
        self.links.get(channel).is_some()
    }

    /// A host asks for a channel to [`SERVICE`].
    pub fn on_request(
        &mut self,
        now: Time,
        hca: &mut impl Hca,
        channel: ChannelId,
        remote: IpAddr,
        private_data: &PrivateData,
    ) {
        self.wake_at(now);
        let objection = self.greeting.objection(private_data);
        if let Some(failure) = objection {
            self.note_stranger(now, remote, failure);
        }
        let from_host = self.links.with(remote, Origin::Accepted).to_vec();
        if from_host.len() >= MAX_ACCEPTED_FROM_HOST
            && let Some(&idle) = from_host
                .iter()
                .find(|&&old| self.role.serving(remote, old).is_none())
        {
            self.hang_up(now, idle);
        }
        let is_own = self.agent.node.has_port(remote);
        if objection.is_some() || is_own || self.is_stopped || self.links.len() >= MAX_ACCEPTED {
            return hca.reject(now, channel, &self.greeting.to_bytes());
        }
        hca.accept(now, channel);
        self.links.insert(now, channel, remote, Origin::Accepted);
    }

    pub fn on_established(&mut self, now: Time, channel: ChannelId) {
        self.wake_at(now);
        self.links.set_writable(channel);
        if let Some(link) = self.links.get_mut(channel) {
            link.heard_at = now;
        }
    }

    pub fn on_writable(&mut self, channel: ChannelId) {
        self.wake();
        self.links.set_writable(channel);
    }

    pub fn on_closed(&mut self, now: Time, channel: ChannelId, reason: CloseReason) {
        self.wake_at(now);
        let Some((remote, origin)) = self
            .links
            .get(channel)
            .map(|link| (link.remote, link.origin))
        else {
            return;
        };
        if reason == CloseReason::Disconnected {
            // A daemon that stops, or has restarted, is alive.
            self.note_alive(now, channel);
        }
        self.hang_up(now, channel);
        match (origin, reason) {
            (Origin::Accepted, _) | (_, CloseReason::Disconnected) => {}
            (_, CloseReason::OtherAddress(identity)) => {
                self.contacts.set_identity(remote, identity);
                self.contacts.rest(remote, now + self.timing.down_after());
            }
            _ => self.note_failure(now, remote, self.greeting.failure(reason)),
        }
    }

    /// Closes the channels with hosts outside `allowed`.
    pub fn hang_up_outside(&mut self, now: Time, allowed: &AllowList) {
        for channel in self.links.select(|link| !allowed.allows(link.remote)) {
            self.wake_at(now);
            self.hang_up(now, channel);
        }
    }

    pub fn on_message(&mut self, now: Time, channel: ChannelId, message: &[u8]) {
        self.wake_at(now);
        self.note_alive(now, channel);
        let (mads, rest) = message.as_chunks();
        let mut is_sound = rest.is_empty();
        for mad in mads {
            let Some(link) = self.links.get_mut(channel).filter(|_| is_sound) else {
                break;
            };
            let (remote, origin) = (link.remote, link.origin);
            self.counters.mads_received += 1;
            match link.assembler.push(mad) {
                Ok(None) => {}
                Ok(Some(sa)) => match Message::decode(&sa) {
                    Ok(Message::Request(_))
                        if origin == Origin::Accepted && !self.role.is_master() =>
                    {
                        self.redirect_request(channel, &sa)
                    }
                    Ok(message) => is_sound = self.dispatch(now, channel, remote, origin, message),
                    Err(status) => self.decline(channel, &sa, status),
                },
                Err(_) => is_sound = false,
            }
        }
        if !is_sound {
            self.counters.protocol_errors += 1;
            self.hang_up(now, channel);
        }
    }

    /// Returns false if the message has no place on this channel.
    fn dispatch(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        origin: Origin,
        message: Message,
    ) -> bool {
        match (origin, message) {
            (Origin::Accepted, Message::Poll(info)) => self.on_poll(now, channel, remote, &info),
            (Origin::Accepted, Message::Request(request)) => {
                return self.on_node_request(now, channel, remote, request);
            }
            (Origin::Dialled, Message::Mastery(info)) => {
                self.on_mastery(now, channel, remote, info)
            }
            (Origin::Dialled, Message::Redirect(info)) => {
                self.on_redirect(now, channel, remote, info)
            }
            (Origin::Dialled, Message::Reply(reply)) => {
                // A master that has handed over to this node may go on talking for a moment.
                if self.role.is_master_channel(channel) {
                    self.on_reply(now, reply);
                }
                return !self.agent.is_swamped();
            }
            (_, Message::Handover(table)) => self.on_handover(now, channel, origin, table),
            (_, Message::TookOver(_)) => self.on_took_over(now, channel, remote, origin),
            _ => return false,
        }
        true
    }

    fn on_node_request(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        request: Request,
    ) -> bool {
        let Role::Master(master) = &mut self.role else {
            return false;
        };
        if matches!(request, Request::Attach(_)) {
            if let Some(old) = master
                .channels
                .insert(remote, channel)
                .filter(|&old| old != channel)
            {
                self.links.close(old);
            }
        } else if master.channels.get(&remote) != Some(&channel) {
            return false;
        }
        master.directory.on_request(now, remote, request);
        true
    }

    pub(super) fn on_reply(&mut self, now: Time, reply: Reply) {
        match reply {
            Reply::Table(table) => self.replica = Replica::new(now, table),
            Reply::Node(node) => self.replica.update(now, node),
            Reply::Forgotten(host) => self.replica.forget(host),
            reply => {
                if matches!(reply, Reply::Served(_)) {
                    self.masterless_since = None;
                }
                self.agent.on_reply(reply);
            }
        }
    }

    fn redirect_request(&mut self, channel: ChannelId, request: &SaMessage) {
        if let Some(method) = request.method.response() {
            let answer = SaMessage::one(method, &self.redirection()).with_status(Status::REDIRECT);
            self.links
                .send_urgent(channel, &answer.with_transaction(request.transaction));
        }
    }

    /// Answers a request that is not understood with its status, as InfiniBand does.
    fn decline(&mut self, channel: ChannelId, sa: &SaMessage, status: Status) {
        self.counters.protocol_errors += 1;
        if let Some(method) = sa.method.response() {
            let answer = SaMessage::blank(method, sa.attribute).with_modifier(sa.modifier);
            self.links.send_urgent(
                channel,
                &answer.with_transaction(sa.transaction).with_status(status),
            );
        }
    }

    /// Sends a single MAD.
    pub(super) fn send(&mut self, channel: ChannelId, message: &Message) {
        self.links
            .send_urgent(channel, &message.encode(self.agent.node.ports[0]));
    }

    /// Opens a channel and polls, unless one is open already.
    pub(super) fn dial(&mut self, now: Time, hca: &mut impl Hca, host: IpAddr) {
        if !self.links.with(host, Origin::Dialled).is_empty() {
            return;
        }
        self.counters.dials += 1;
        self.contacts.rest(host, now + self.timing.beat);
        let endpoint = Endpoint {
            service: SERVICE,
            private_data: self.greeting.to_bytes(),
        };
        if let Role::Master(master) = &self.role
            && let Some(ports) = master.directory.ports(host)
        {
            // Its primary port may be what has failed.
            hca.learn_ports(&ports);
        }
        let path = hca.resolve_path(now, host);
        match path.and_then(|path| rds_open_rc_channel(hca, now, &endpoint, &path)) {
            Ok(channel) => {
                self.links.insert(now, channel, host, Origin::Dialled);
                self.send(channel, &Message::Poll(self.sm_info()));
            }
            Err(OpenError::NotAllowed { .. }) => self.note_failure(now, host, Failure::NotAllowed),
            Err(OpenError::Unauthenticated { .. }) => {
                self.note_failure(now, host, Failure::Unauthenticated)
            }
            Err(_) => self.note_failure(now, host, Failure::NoRoute),
        }
    }

    /// Closes a channel, and ends whatever depended on it.
    pub(super) fn hang_up(&mut self, now: Time, channel: ChannelId) {
        let Some(link) = self.links.close(channel) else {
            return;
        };
        if let Some(master) = self.role.serving(link.remote, channel) {
            master.channels.remove(&link.remote);
            master.directory.detach(link.remote);
        }
        if let Role::Master(master) = &mut self.role {
            master.handover.take_if(|(to, _)| *to == channel);
        }
        if self.role.is_master_channel(channel) {
            // A master that was heard lately may only have lost the channel.
            let is_silent = now - link.heard_at >= self.timing.down_after();
            let patience = if is_silent {
                Duration::ZERO
            } else {
                self.timing.beat
            };
            self.lose_master(now, link.heard_at, patience);
        }
    }

    fn note_alive(&mut self, now: Time, channel: ChannelId) {
        if let Some(link) = self.links.get_mut(channel) {
            link.heard_at = now;
            if let Some(master) = self.role.serving(link.remote, channel) {
                master.directory.set_heard(link.remote, now);
            }
        }
    }

    pub(super) fn note_failure(&mut self, now: Time, host: IpAddr, failure: Failure) {
        self.contacts.set_failure(host, Some(failure));
        match failure {
            Failure::Silent => return,
            Failure::OtherCluster | Failure::OtherVersion => self.note_stranger(now, host, failure),
            // That is how a rotation ends, and the next call uses the other key.
            Failure::Key(KeyFault::Removed) => return self.contacts.set_failure(host, None),
            Failure::Key(_) | Failure::Unauthenticated => self.warn_of(now, host, failure),
            _ => {}
        }
        self.contacts.rest(host, now + self.timing.beats(4));
    }

    fn note_stranger(&mut self, now: Time, host: IpAddr, failure: Failure) {
        match failure {
            Failure::OtherCluster => self.counters.other_cluster += 1,
            _ => self.counters.other_version += 1,
        }
        self.warn_of(now, host, failure);
    }

    fn warn_of(&mut self, now: Time, host: IpAddr, failure: Failure) {
        if self
            .stranger_log
            .admits(now, "hosts that cannot be in the cluster")
        {
            tracing::warn!("cannot be in one cluster with {host}, which {failure}");
        }
    }
}
