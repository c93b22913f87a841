//! Opening and closing connections, and routing the adapter's events to them.
//!
//! Only a connection from the lower address carries data. The higher asks for one by a *knock*: it
//! connects, and closes at once.

use std::net::IpAddr;

use rds_ib::{ChannelId, CloseReason, Endpoint, Hca, ServiceId, Time, rds_open_rc_channel};
use rds_sock::shared::SharedMemory;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::{Connection, Failure, Kernel, Kernels};
use crate::host::Host;
use crate::limits::{FIRST_BACKOFF, KERNEL_CALL_BACK_TIME, MAX_BACKOFF, STEADY_CONNECTION_TIME};
use crate::store::StoreMemory;

impl Kernel {
    /// A kernel with the higher address knocks only once for each send, so its messages may be
    /// waiting for a call that it will not ask for again.
    pub(super) fn expect_calls(&mut self, now: Time) {
        self.called_until = now + KERNEL_CALL_BACK_TIME;
    }

    fn connect(&mut self, now: Time, channel: ChannelId, is_knock: bool) {
        self.connection = Some(Connection {
            channel,
            opened_at: now,
            is_knock,
            established: false,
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
        let endpoint = Endpoint {
            service: ServiceId::LINUX,
            private_data: [0; _],
        };
        let path = hca.resolve_path(host.now, peer)?;
        let channel = rds_open_rc_channel(hca, host.now, &endpoint, &path)?;
        self.channels.insert(channel, peer);
        if let Some(kernel) = self.table.get_mut(&peer) {
            kernel.connect(host.now, channel, host.addr > peer);
        }
        Ok(())
    }

    pub fn on_request<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        channel: ChannelId,
        peer: IpAddr,
    ) {
        let (now, is_knock) = (host.now, peer > host.addr);
        let is_welcome = peer != host.addr && self.rules.transport(peer).is_linux();
        let Some(kernel) = is_welcome.then(|| self.open(host, peer)).flatten() else {
            return hca.reject(now, channel, &[0; _]);
        };
        if is_knock {
            kernel.expect_calls(now);
            kernel.redial_at = kernel.redial_at.min(now + FIRST_BACKOFF);
            // It knocks only when it has no connection. If we have one, this finds out which is right.
            if let Some(connection) = &mut kernel.connection {
                connection.outbound.probe();
            }
            return hca.reject(now, channel, &[0; _]);
        }
        // The adapter has drained any earlier connection, so the newer one can win.
        self.end(host, peer, Some(Failure::Replaced));
        if let Some(kernel) = self.touch(peer) {
            kernel.connect(now, channel, false);
            self.channels.insert(channel, peer);
            hca.accept(now, channel);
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
                connection.established = true;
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
            if connection.is_up() {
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
        if let Some((peer, _)) = self.session_of(channel) {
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
        let mut was_knock = false;
        match kernel.connection.take() {
            Some(connection) => {
                self.channels.remove(&connection.channel);
                self.doomed.push(connection.channel);
                was_knock = connection.is_knock;
                if connection.is_up() {
                    kernel.expect_calls(host.now);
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

        // The peer's call is what a knock is for.
        let Some(failure) =
            failure.filter(|failure| !(was_knock && matches!(failure, Failure::Replaced)))
        else {
            return;
        };
        host.counters.connections_failed += 1;
        host.counters.peer_protocol_errors += u64::from(matches!(failure, Failure::Protocol(_)));
        host.counters.store_full += u64::from(matches!(failure, Failure::StoreFull));
        let repeated = (kernel.last_failure.as_ref())
            .is_some_and(|last| last.to_string() == failure.to_string());
        if !repeated && host.may_log() {
            tracing::info!(%peer, "connection ended: {failure}");
        }
        kernel.last_failure = Some(failure);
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
