//! The connection manager: what it does with a peer's REQ or REP.

use std::array;
use std::net::IpAddr;

use rds_proto::mad::{
    CmBody, Greeting, PortList, RejectReason, Rejection, Reply, Request, Subject,
};
use rds_proto::roce::TRANSPORT_VERSION;

use super::incoming::Received;
use super::usable_mtu;
use crate::common::retry::Retry;
use crate::limits::MAX_CHANNELS;
use crate::soft::channel::{End, State};
use crate::soft::counters::DropReason;
use crate::soft::engine::{Completion, Engine};
use crate::soft::paths::usable_ports;
use crate::soft::secrets::Secrets;
use crate::{ChannelId, CloseReason, ServiceId, Transport};

impl Engine {
    pub(super) fn on_request(
        &mut self,
        received: &Received<'_>,
        request: &Request,
    ) -> Result<(), DropReason> {
        let &Received {
            now,
            way,
            message,
            routes,
            sealed,
        } = received;
        let greeting = Greeting::parse(&request.private_data);
        // With a key the packet's addresses say nothing: anyone could have changed them.
        let (node, wanted) = match sealed {
            Some((addressing, ..)) => (addressing.from, addressing.to),
            None if greeting.may_detour => (request.path.local, request.path.remote),
            None => (way.remote.ip(), request.path.remote),
        };
        // Both must be able to be ports of one node, so a remote host cannot pass for a local one.
        let ports = usable_ports(way.remote.ip(), &[node]);
        if message.local_id == 0 || !ports.contains(&node) {
            return Err(DropReason::Malformed);
        }
        if !self.allowed.allows(node) {
            return Err(DropReason::NotAllowed);
        }
        if self.rules.transport(node) != Transport::Udp {
            return Err(DropReason::OtherTransport);
        }
        if greeting.version != TRANSPORT_VERSION {
            self.refuse(received, RejectReason::UNSUPPORTED, &[TRANSPORT_VERSION]);
            return Err(DropReason::WrongVersion);
        }
        if !self.is_proved(received, &greeting.cookie)? {
            return Ok(());
        }
        let mtu = usable_mtu(greeting.mtu.into());
        if let Some(id) = self
            .channels
            .by_request(node, request.guid, message.local_id)
        {
            // Our MRA, REP or REJ may have been lost, or its path may have failed.
            self.note_offer(id, way, mtu, routes);
            self.resources.counters.cm_retries +=
                u64::from(self.channels[id].last_message.is_some());
            self.send_kept(id, way);
            return Err(DropReason::UnexpectedMad);
        }
        if wanted != self.paths.identity()
            && (greeting.may_detour || self.paths.local_ports().contains(&wanted))
        {
            self.redirect(received);
            return Err(DropReason::WrongNode);
        }
        let remote = End {
            communication_id: message.local_id,
            guid: request.guid,
            qpn: request.qpn,
            starting_psn: request.starting_psn,
            mtu,
        };
        let service = ServiceId(request.service);
        if self.end_stale(received, node, &remote) {
            self.refuse(received, RejectReason::STALE_CONNECTION, &[]);
        } else if !self.services.contains(&service) {
            self.refuse(received, RejectReason::INVALID_SERVICE_ID, &[]);
        } else if self.channels.open_count() >= MAX_CHANNELS {
            self.refuse(received, RejectReason::NO_RESOURCES, &[]);
        } else {
            if let Some(oldest) = self.channels.half_open_to_displace() {
                self.resources.counters.half_open_displaced += 1;
                self.on_peer_closed(now, oldest, CloseReason::NoAnswer);
            }
            let state = State::Requested(Retry::new(now));
            let id = self.channels.insert(
                PortList::from_iter([node]),
                way,
                self.guid,
                state,
                &mut self.random,
            );
            self.channels[id].transaction = message.transaction;
            self.channels[id].secrets = sealed.map(|(addressing, letter, _)| {
                Secrets::new(Some(addressing.key), None, letter.handshake)
            });
            self.channels.set_remote(id, remote);
            self.note_offer(id, way, mtu, routes);
            self.channels.arm(now, id);
            let private_data = array::from_fn(|i| request.private_data[Greeting::BYTES + i]);
            self.complete(id, Completion::Request(service, private_data));
        }
        Ok(())
    }

    /// A peer that offers a queue pair which we think is in use has lost that channel. Ends it.
    fn end_stale(&mut self, received: &Received<'_>, node: IpAddr, remote: &End) -> bool {
        let old = self.channels.by_peer_qpn(node, remote.qpn);
        let stale = old.filter(|&old| self.channels[old].remote.guid == remote.guid);
        if let Some(stale) = stale {
            self.fail(received.now, stale, CloseReason::Disconnected);
        }
        stale.is_some()
    }

    pub(super) fn on_reply(
        &mut self,
        received: &Received<'_>,
        reply: &Reply,
    ) -> Result<(), DropReason> {
        let &Received {
            now,
            way,
            message,
            routes,
            sealed,
        } = received;
        let id = self.addressee(received).inspect_err(|reason| {
            if reason.finds_no_channel() {
                self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
            }
        })?;
        let channel = &self.channels[id];
        match channel.state {
            State::Requesting(_) if message.local_id == 0 => return Err(DropReason::Malformed),
            State::Requesting(_) if channel.offer(way).is_none() => {
                return Err(DropReason::WrongSource);
            }
            State::Requesting(_) => {}
            State::Established(_) if !channel.passive => {
                // The RTU's way tells the peer which one the channel opened on.
                let way = channel.way;
                self.answer(&Received { way, ..*received }, CmBody::ReadyToUse);
                return Err(DropReason::UnexpectedMad);
            }
            State::TimeWait => {
                self.refuse(received, RejectReason::INVALID_COMMUNICATION_ID, &[]);
                return Err(DropReason::UnexpectedMad);
            }
            _ => return Err(DropReason::UnexpectedMad),
        }
        let Greeting { version, mtu, .. } = Greeting::parse(&reply.private_data);
        if version != TRANSPORT_VERSION {
            self.refuse(received, RejectReason::UNSUPPORTED, &[TRANSPORT_VERSION]);
            let (ours, theirs) = (TRANSPORT_VERSION, version);
            self.on_peer_closed(now, id, CloseReason::VersionMismatch { ours, theirs });
            return Err(DropReason::WrongVersion);
        }
        if sealed.is_some() {
            self.finish_handshake(received, id)
                .ok_or(DropReason::Unconfirmed)?;
        }
        let remote = End {
            communication_id: message.local_id,
            guid: reply.guid,
            qpn: reply.qpn,
            starting_psn: reply.starting_psn,
            mtu: usable_mtu(mtu.into()),
        };
        if self.end_stale(received, self.channels[id].node, &remote) {
            self.refuse(received, RejectReason::STALE_CONNECTION, &[]);
            self.on_peer_closed(
                now,
                id,
                CloseReason::Refused(RejectReason::STALE_CONNECTION.0),
            );
        } else {
            self.channels[id].take_offer(way);
            self.channels.set_remote(id, remote);
            self.learn_from_peer(id, &PortList::parse(&reply.private_data[Greeting::BYTES..]));
            self.answer(received, CmBody::ReadyToUse);
            self.establish(now, id);
            self.start_migration(now, id, routes);
        }
        Ok(())
    }

    fn finish_handshake(&mut self, received: &Received<'_>, id: ChannelId) -> Option<()> {
        let (addressing, letter, _) = received.sealed?;
        let key = self.keys.as_ref()?.get(addressing.key)?;
        let secrets = self.channels[id].secrets.as_mut()?;
        let keys = (secrets.caller.as_mut()?).finish(received.now, key, &letter.handshake)?;
        secrets.install(key.id(), keys);
        // Only so that a copy of this REP counts as a replay.
        let _ = secrets.check(letter, false);
        Some(())
    }

    /// Rejects a REQ that is for another identity, and says which is ours.
    fn redirect(&mut self, received: &Received<'_>) {
        let gid = rds_proto::codec::gid(self.paths.identity());
        let mut rejection = Rejection::new(Subject::Request, RejectReason::INVALID_GID, &gid);
        self.paths.local_ports().emit(&mut rejection.private_data);
        self.answer_stray(received, CmBody::Reject(rejection));
    }
}
