//! Opening and closing connections, and routing the adapter's events to them.
//!
//! Over TCP, only a connection from the lower address carries data. The higher asks for one by a
//! *knock*: it connects, and closes at once.

use std::net::IpAddr;

use rds_ib::{
    AllowList, ChannelId, CloseReason, Endpoint, Hca, OpenError, PrivateData, ServiceId, Time,
    rds_open_rc_channel,
};
use rds_proto::datagram::Refusal;
use rds_sock::shared::SharedMemory;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::{Connection, Failure, Framing, Kernel, Kernels};
use crate::host::Host;
use crate::limits::{FIRST_BACKOFF, KERNEL_CALL_BACK_TIME, MAX_BACKOFF, STEADY_CONNECTION_TIME};
use crate::log_limits::Cause;
use crate::session::is_another_host;
use crate::store::StoreMemory;

impl Kernel {
    /// The kernel may be waiting for a call that it will not ask for. Over TCP it knocks only once for
    /// each send. Over InfiniBand it does not notice a lost connection while our last map holds its
    /// senders back, and on Soft-RoCE it retries for ever on one that we had opened.
    pub(super) fn expect_calls(&mut self, now: Time) {
        self.called_until = now + KERNEL_CALL_BACK_TIME;
    }

    pub(super) fn note_failure<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        failure: Failure,
    ) {
        host.counters.connections_failed += 1;
        host.counters.peer_protocol_errors += u64::from(matches!(failure, Failure::Protocol(_)));
        host.counters.store_full += u64::from(matches!(failure, Failure::StoreFull));
        let repeated = (self.last_failure.as_ref())
            .is_some_and(|last| last.to_string() == failure.to_string());
        if !repeated && host.may_log(Cause::Peer(self.log.saved.peer)) {
            tracing::info!(peer = %self.log.saved.peer, "connection ended: {failure}");
        }
        (self.last_failure, self.failed_at) = (Some(failure), host.now);
    }

    fn connect(&mut self, now: Time, channel: ChannelId, is_knock: bool) {
        self.connection = Some(Connection {
            channel,
            opened_at: now,
            is_knock,
            is_up: false,
            blocked: false,
            held: false,
            inbound: Inbound::default(),
            outbound: Outbound::new(&self.log),
        });
    }
}

impl Kernels {
    pub(super) fn dial<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &Host<M, R>,
        hca: &mut impl Hca,
        peer: IpAddr,
    ) -> Result<(), Failure> {
        let Some(kernel) = self.table.get_mut(&peer) else {
            return Ok(());
        };
        let endpoint = Endpoint {
            service: ServiceId::LINUX,
            private_data: kernel.hello(host.addr),
        };
        let path = hca.resolve_path(host.now, peer)?;
        let channel = rds_open_rc_channel(hca, host.now, &endpoint, &path)?;
        self.channels.insert(channel, peer);
        let is_knock = kernel.framing == Framing::Stream && host.addr > peer;
        kernel.connect(host.now, channel, is_knock);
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
        let (now, is_knock) = (host.now, peer > host.addr);
        let is_welcome = is_another_host(peer, host.addr) && self.rules.transport(peer).is_linux();
        let Some(kernel) = is_welcome.then(|| self.open(host, peer)).flatten() else {
            return hca.reject(now, channel, &[0; _]);
        };
        if kernel.framing == Framing::Fragments {
            return self.on_hello(host, hca, (channel, peer), private_data);
        }
        if is_knock {
            kernel.expect_calls(now);
            kernel.redial_at = kernel.redial_at.min(now + FIRST_BACKOFF);
            // It knocks only when it has no connection. If we have one, this finds out which is right.
            if let Some(connection) = &mut kernel.connection {
                connection.outbound.numbering.probe();
            }
            return hca.reject(now, channel, &[0; _]);
        }
        self.take_call(host, channel, peer);
        hca.accept(now, channel);
    }

    /// The newer connection wins. Over TCP, the adapter has drained any earlier one.
    pub(super) fn take_call<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        peer: IpAddr,
    ) {
        self.end(
            host,
            peer,
            self.is_connected(peer).then_some(Failure::Replaced),
        );
        if let Some(kernel) = self.touch(peer) {
            kernel.connect(host.now, channel, false);
            self.channels.insert(channel, peer);
        }
    }

    /// The session that `channel` belongs to, which is then served.
    fn session_of(&mut self, channel: ChannelId) -> Option<(IpAddr, &mut Kernel)> {
        let peer = *self.channels.get(&channel)?;
        Some((peer, self.touch(peer)?))
    }

    pub fn on_established<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
    ) {
        let Some((peer, kernel)) = self.session_of(channel) else {
            return;
        };
        match &mut kernel.connection {
            Some(connection) if !connection.is_knock => {
                match kernel.framing {
                    // Its senders wait for the answer to a probe that it sends only once, and the last
                    // connection, or an earlier life of ours, may have taken that.
                    Framing::Stream => connection.outbound.numbering.answer_probe(),
                    Framing::Fragments => connection.is_up = true,
                }
                kernel.connections += 1;
                host.counters.connections_opened += 1;
            }
            _ => {
                // The peer calls at once. If it has not by the time of our next knock, it missed this one.
                kernel.backoff = MAX_BACKOFF;
                self.end(host, peer, None);
            }
        }
    }

    pub fn on_message<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        piece: &[u8],
    ) {
        let Some((peer, _)) = self.session_of(channel) else {
            return;
        };
        if let Some(kernel) = self.table.get_mut(&peer)
            && let Err(failure) = kernel.receive(host, &mut self.own_map, piece)
        {
            self.end(host, peer, Some(failure));
        }
    }

    pub fn on_acknowledged<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        bytes: u64,
    ) {
        if let Some((peer, kernel)) = self.session_of(channel)
            && let Some(connection) = &mut kernel.connection
        {
            connection
                .outbound
                .acknowledge(&mut kernel.log, host, bytes);
            kernel.ready.extend(kernel.log.blocked_flows.drain(..));
            if connection.is_up {
                kernel.liveness.hear(host, peer);
            }
        }
    }

    pub fn on_writable(&mut self, channel: ChannelId) {
        if let Some((
            _,
            Kernel {
                connection: Some(connection),
                ..
            },
        )) = self.session_of(channel)
        {
            connection.blocked = false;
        }
    }

    pub fn on_closed<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        reason: CloseReason,
    ) {
        if let Some((peer, kernel)) = self.session_of(channel) {
            if matches!(reason, CloseReason::Rejected(_)) {
                kernel.propose_other_version();
            }
            self.end(host, peer, Some(Failure::Channel(reason)));
        }
    }

    /// Ends the session's connection, and sets the time to dial again.
    pub(super) fn end<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        failure: Option<Failure>,
    ) {
        let Some(kernel) = self.table.get_mut(&peer) else {
            return;
        };
        self.due.insert(peer);
        match kernel.connection.take() {
            Some(connection) => {
                self.channels.remove(&connection.channel);
                self.doomed.push(connection.channel);
                kernel.liveness.set_answers(host, peer, false);
                if connection.is_up {
                    // Over InfiniBand, a kernel that has said goodbye calls again by itself.
                    let has_left =
                        matches!(failure, Some(Failure::Channel(CloseReason::Disconnected)));
                    if kernel.framing == Framing::Stream || !has_left {
                        kernel.expect_calls(host.now);
                    }
                    let was_worth_it = connection.outbound.has_settled_any()
                        || host.now - connection.opened_at > STEADY_CONNECTION_TIME;
                    if was_worth_it {
                        kernel.backoff = FIRST_BACKOFF;
                    }
                }
            }
            None if matches!(failure, Some(Failure::Open(_))) => {}
            None => return,
        }
        kernel.redial_at = host.now
            + kernel
                .backoff
                .mul_f32(1.0 - host.random.f32_inclusive() / 2.0);
        kernel.backoff = (kernel.backoff * 2).min(MAX_BACKOFF);

        if let Some(Failure::Open(OpenError::NotAllowed { .. })) = failure {
            host.refuse_all(peer, Refusal::HostNotAllowed);
        }
        if let Some(failure) = failure {
            kernel.note_failure(host, failure);
        }
    }

    /// Ends the connections with hosts outside `allowed`, and refuses what waits for those.
    pub fn hang_up_outside<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        allowed: &AllowList,
    ) {
        let connected = self.table.iter().filter(|(_, it)| it.connection.is_some());
        for remote in Vec::from_iter(connected.map(|(&peer, _)| peer)) {
            if !allowed.allows(remote) {
                self.end(host, remote, Some(OpenError::NotAllowed { remote }.into()));
            }
        }
    }

    /// Returns whether there is a session with `peer`.
    pub fn reset<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) -> bool {
        self.end(host, peer, Some(Failure::Reset));
        let kernel = self.table.get_mut(&peer);
        kernel.map(|kernel| kernel.redial_at = host.now).is_some()
    }

    pub fn hang_up_all<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) {
        for channel in std::mem::take(&mut self.channels).into_keys() {
            hca.disconnect(host.now, channel);
        }
    }
}
