//! Opening and closing connections, and routing the adapter's events to them.
//!
//! A caller's request replaces no connection until the handshake is complete, so a stale or a stray one
//! does no harm. When both sides call at once, the call of the higher address goes on.

use std::net::IpAddr;

use rds_ib::{
    AllowList, ChannelId, CloseReason, Endpoint, Hca, KeyFault, OpenError, PrivateData, ServiceId,
    Time, rds_open_rc_channel,
};
use rds_proto::codec::Field;
use rds_proto::datagram::Refusal;
use rds_proto::session::{Rejection, Role, SERVICE_ID, SessionRequest, VERSION};
use rds_sock::shared::{SharedMemory, check_host};

use super::{Connection, Failure, SessionKey, Sessions};
use crate::host::Host;
use crate::limits::{
    FIRST_BACKOFF, MAX_BACKOFF, MAX_PEER_WATCHES, STALE_CALL_TIME, STEADY_CONNECTION_TIME,
    UNREACHED_TIME,
};
use crate::log_limits::Cause;
use crate::store::StoreMemory;

#[derive(Clone, Copy, Debug)]
pub(super) enum ChannelUse {
    /// Accepted, and waiting for the caller to complete the handshake.
    Offered {
        peer: IpAddr,
        role: Role,
        attempt: u64,
        at: Time,
    },
    /// Part of that session's connection.
    Joined { key: SessionKey, role: Role },
}

/// Whether a caller may be known by `peer`. To applications, loopback stands for this host.
pub fn is_another_host(peer: IpAddr, here: IpAddr) -> bool {
    peer != here && check_host(peer, here).ok() == Some(peer)
}

impl Sessions {
    pub(super) fn dial<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        key: SessionKey,
    ) -> Result<(), Failure> {
        let session = &mut self.table[key.0];
        let peer = session.stream.peer();
        if let Some(alternate) = session.stream.saved.alternate
            && hca.known_ports(peer).is_empty()
        {
            hca.learn_ports(&[peer, alternate]);
        }
        let path = (hca.resolve_path(host.now, peer)).inspect_err(|_| self.unreached.push(peer))?;
        let attempt = host.random.u64(..);
        let connection = session
            .connection
            .insert(Connection::new(key, host, attempt, true));
        connection.unreached_at = Some(host.now + UNREACHED_TIME + self.call_line.delay(host.now));
        for role in [Role::Control, Role::Data] {
            let request = SessionRequest {
                newest_version: VERSION,
                oldest_version: VERSION,
                role,
                attempt,
                cluster: self.cluster,
            };
            let endpoint = Endpoint {
                service: ServiceId(SERVICE_ID),
                private_data: request.to_bytes(),
            };
            let channel = rds_open_rc_channel(hca, host.now, &endpoint, &path)?;
            connection.channel(role).id = Some(channel);
            self.channels
                .insert(channel, ChannelUse::Joined { key, role });
        }
        Ok(())
    }

    pub fn on_request<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        channel: ChannelId,
        peer: IpAddr,
        private_data: &PrivateData,
    ) {
        match self.judge_request(host, peer, private_data) {
            Ok(SessionRequest { role, attempt, .. }) => {
                self.channels.insert(
                    channel,
                    ChannelUse::Offered {
                        peer,
                        role,
                        attempt,
                        at: host.now,
                    },
                );
                hca.accept(host.now, channel);
            }
            Err(rejection) => hca.reject(host.now, channel, &rejection.to_bytes()),
        }
    }

    fn judge_request<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        private_data: &PrivateData,
    ) -> Result<SessionRequest, Rejection> {
        // The two version bytes mean the same in every version; the rest may not.
        let [newest, oldest, ..] = *private_data;
        if !(oldest..=newest).contains(&VERSION) {
            if self.may_log_refusal(host.now) {
                tracing::warn!(%peer, "refused a peer of session versions {oldest} to {newest}: this daemon has version {VERSION}");
            }
            return Err(Rejection::Version {
                newest: VERSION,
                oldest: VERSION,
            });
        }
        let request = SessionRequest::from_bytes(private_data).map_err(|_| Rejection::Malformed)?;
        if !is_another_host(peer, host.addr) {
            return Err(Rejection::Malformed);
        }
        if request.cluster != self.cluster {
            host.counters.peers_of_other_clusters += 1;
            if self.may_log_refusal(host.now) {
                tracing::warn!(%peer, "refused a peer that belongs to a cluster of another name");
            }
            return Err(Rejection::OtherCluster);
        }
        let Some(&key) = self.by_peer.get(&peer) else {
            return Ok(request);
        };
        if self.table[key.0]
            .connection
            .as_ref()
            .is_some_and(Connection::is_ringing)
        {
            host.counters.connections_crossed += 1;
            if host.addr > peer {
                // The peer is there now, so our call need not wait for its next, slow, retry.
                let connection = self.table[key.0].connection.as_ref();
                if connection.is_some_and(|call| host.now - call.opened_at > STALE_CALL_TIME) {
                    self.fail(host, key, Failure::Rejected(Rejection::Crossed));
                    (self.table[key.0].redial_at, self.table[key.0].announcing) = (host.now, true);
                }
                return Err(Rejection::Crossed);
            }
            self.fail(host, key, Failure::Rejected(Rejection::Crossed));
        }
        // Calling back while this handshake is on its way would only cross it.
        let session = self.touch(key);
        if session.connection.is_none()
            && session.redial_at < host.now + MAX_BACKOFF / 2
            && !std::mem::replace(&mut session.deferred, true)
        {
            session.redial_at = host.now + MAX_BACKOFF / 2;
        }
        Ok(request)
    }

    /// A peer that is refused calls again several times a second.
    fn may_log_refusal(&mut self, now: Time) -> bool {
        self.refusal_log.admits(now, "refused peers")
    }

    pub fn on_established<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
    ) {
        let (key, role) = match self.channels.get(&channel) {
            None => return,
            Some(&ChannelUse::Joined { key, role }) => (key, role),
            Some(&ChannelUse::Offered {
                peer,
                role,
                attempt,
                at,
            }) => {
                let Ok(key) = self.open(host, peer) else {
                    self.channels.remove(&channel);
                    return self.doomed.push(channel);
                };
                let belongs = |connection: &mut Connection| {
                    connection.attempt == attempt && connection.channel(role).id.is_none()
                };
                if !self.table[key.0].connection.as_mut().is_some_and(belongs) {
                    // A call that another has overtaken may be from an earlier life of the peer.
                    if at < self.table[key.0].connected_at {
                        self.channels.remove(&channel);
                        return self.doomed.push(channel);
                    }
                    self.fail(host, key, Failure::Replaced);
                    self.table[key.0].connection = Some(Connection::new(key, host, attempt, false));
                }
                self.channels
                    .insert(channel, ChannelUse::Joined { key, role });
                (key, role)
            }
        };
        let session = self.touch(key);
        if let Some(connection) = &mut session.connection {
            if !connection.data.established && !connection.control.established {
                session.connected_at = host.now;
            }
            let joined = connection.channel(role);
            (joined.id, joined.established) = (Some(channel), true);
            if role == Role::Data {
                session.connections += 1;
                host.counters.connections_opened += 1;
                if session.connections == 1 {
                    let took = host.now - connection.opened_at;
                    (self.call_line).note_answer(host.now, took, &mut host.timers);
                }
            }
        }
    }

    /// Returns whether the channel is a session's.
    #[inline]
    pub fn on_message<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        message: &[u8],
    ) -> bool {
        let Some(&ChannelUse::Joined { key, role }) = self.channels.get(&channel) else {
            return false;
        };
        self.touch(key);
        let session = &mut self.table[key.0];
        let Some(connection) = &mut session.connection else {
            return true;
        };
        let stream = &mut session.stream;
        let mut outcome = match role {
            Role::Data => connection.receive_data(
                stream,
                &mut session.liveness,
                host,
                message,
                &mut self.watch_changes,
            ),
            Role::Control => connection.receive_control(stream, message),
        };
        // Before its greeting we do not know which life of the peer this is.
        if connection.duplex.is_some() {
            session.liveness.hear(host, stream.peer());
        }
        if !self.watch_changes.is_empty() {
            if connection.watch_count > MAX_PEER_WATCHES {
                outcome = Err(Failure::Protocol("it watches too many sockets"));
            }
            for (watch, wanted) in std::mem::take(&mut self.watch_changes) {
                self.review_watch(host, key, watch, wanted);
            }
        }
        if let Err(failure) = outcome {
            self.fail(host, key, failure);
        }
        true
    }

    pub fn on_writable(&mut self, channel: ChannelId) {
        if let Some(&ChannelUse::Joined { key, role }) = self.channels.get(&channel)
            && let Some(connection) = &mut self.touch(key).connection
        {
            connection.channel(role).blocked = false;
        }
    }

    pub fn on_closed<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        reason: CloseReason,
    ) {
        if let Some(ChannelUse::Joined { key, .. }) = self.channels.remove(&channel) {
            if let CloseReason::OtherAddress(_) = reason {
                host.refuse_all(self.table[key.0].stream.peer(), Refusal::AlternateAddress);
            }
            self.fail(host, key, reason.into());
        }
    }

    /// Ends the session's connection, both channels together, and sets the time to dial again.
    pub(super) fn fail<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        key: SessionKey,
        failure: Failure,
    ) {
        self.touch(key);
        let session = &mut self.table[key.0];
        match session.connection.take() {
            Some(mut connection) => {
                for channel in [connection.control.id, connection.data.id]
                    .into_iter()
                    .flatten()
                {
                    self.channels.remove(&channel);
                    self.doomed.push(channel);
                }
                if connection.productive
                    || (connection.is_up()
                        && host.now - connection.opened_at > STEADY_CONNECTION_TIME)
                {
                    session.backoff = FIRST_BACKOFF;
                }
                if connection.watch_count > 0 {
                    self.watched.retain(|&(_, watcher)| watcher != key);
                }
                connection.grants.close_all(host);
                (session.liveness).set_answers(host, session.stream.peer(), false);
                if let Some(duplex) = connection.duplex {
                    duplex.outbound.lanes.release(&mut session.stream.ready);
                }
                session
                    .stream
                    .partials
                    .values_mut()
                    .for_each(|partial| partial.credit = 0);
            }
            None if matches!(failure, Failure::Open(_)) => {}
            None => return,
        }
        if let Failure::Open(OpenError::NotAllowed { remote }) = failure {
            host.refuse_all(remote, Refusal::HostNotAllowed);
        }

        session.redial_at = host.now
            + session
                .backoff
                .mul_f32(1.0 - host.random.f32_inclusive() / 2.0);
        session.backoff = (session.backoff * 2).min(MAX_BACKOFF);
        if matches!(
            failure,
            Failure::Rejected(Rejection::Crossed) | Failure::Stopping | Failure::Evicted
        ) {
            return;
        }
        host.counters.connections_failed += 1;
        host.counters.peer_protocol_errors += u64::from(matches!(
            failure,
            Failure::Protocol(_) | Failure::Unreadable(_)
        ));
        host.counters.store_full += u64::from(matches!(failure, Failure::StoreFull));
        let repeated = session
            .last_failure
            .as_ref()
            .is_some_and(|last| last.to_string() == failure.to_string());
        let peer = session.stream.peer();
        if !repeated && host.may_log(Cause::Peer(peer)) {
            match failure {
                Failure::Channel(CloseReason::Key(fault)) if fault != KeyFault::Removed => {
                    tracing::warn!(%peer, "cannot connect: {fault}")
                }
                _ => tracing::info!(%peer, "connection ended: {failure}"),
            }
        }
        session.last_failure = Some(failure);
    }

    /// Ends the connection with `peer`, and calls again at once. Returns whether there is a session.
    pub fn reset<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) -> bool {
        let Some(&key) = self.by_peer.get(&peer) else {
            return false;
        };
        self.fail(host, key, Failure::Reset);
        let session = self.touch(key);
        (session.redial_at, session.backoff) = (host.now, FIRST_BACKOFF);
        session.announcing = true;
        true
    }

    /// Has every peer that is owed an acknowledgement sent it in the next turn.
    pub fn acknowledge_all(&mut self) {
        for key in self.keys() {
            if let Some(Connection {
                duplex: Some(duplex),
                ..
            }) = &mut self.touch(key).connection
            {
                duplex.inbound.owe_ack_now();
            }
        }
    }

    fn keys(&self) -> Vec<SessionKey> {
        self.table.iter().map(|(key, _)| SessionKey(key)).collect()
    }

    /// Ends the connections with hosts outside `allowed`, and refuses what waits for those.
    pub fn hang_up_outside<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        allowed: &AllowList,
    ) {
        for key in self.keys() {
            let session = &self.table[key.0];
            let remote = session.stream.peer();
            if session.connection.is_some() && !allowed.allows(remote) {
                self.fail(host, key, OpenError::NotAllowed { remote }.into());
            }
        }
        let is_outside = |_: &_, channel: &mut _| matches!(*channel, ChannelUse::Offered { peer, .. } if !allowed.allows(peer));
        let first = self.doomed.len();
        (self.doomed).extend(self.channels.extract_if(is_outside).map(|(id, _)| id));
        // The order of a hash map must not reach behaviour.
        self.doomed[first..].sort_unstable();
    }

    /// Ends every connection, so that peers need not find out by silence.
    pub fn hang_up_all<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) {
        for key in self.keys() {
            self.fail(host, key, Failure::Stopping);
        }
        self.disconnect_doomed(host, hca);
    }

    pub fn disconnect_doomed<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &Host<M, R>,
        hca: &mut impl Hca,
    ) {
        for channel in self.doomed.drain(..) {
            hca.disconnect(host.now, channel);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_caller_passes_for_this_host() {
        let is_heard =
            |peer: &str| super::is_another_host(peer.parse().unwrap(), [10, 0, 0, 1].into());
        let own = ["10.0.0.1", "127.0.0.1", "::ffff:10.0.0.1", "0.0.0.0"];
        assert!(is_heard("10.0.0.2") && !own.into_iter().any(is_heard));
    }
}
