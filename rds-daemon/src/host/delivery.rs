//! Deciding the fate of datagrams that reach a port, from a peer or from this host.

use std::net::SocketAddr;

use rds_proto::codec::Field;
use rds_proto::datagram::{PING_PORT, PREFIX_BYTES, Refusal, SocketId};
use rds_proto::local::record::{Origin, RUN_TAG, Terms};
use rds_proto::session::{DELIVERY_OVERHEAD, MAX_RUN_BYTES, credit_cost};
use rds_sock::shared::SharedMemory;
use rds_sock::shared::layout::{DEFAULT_BUFFER_BYTES, DEFAULT_LINGER};

use super::flows::Source;
use super::{Body, FlowId, Holder, Host, Socket, group};
use crate::limits::{MAX_INBOX_BYTES, MAX_PONG_BYTES, MAX_PONG_FLOWS};
use crate::quota::{Item, Need};
use crate::store::saved::{BacklogHeader, Mark};
use crate::store::{Claim, StoreFull, StoreMemory};

const _: () = assert!((BacklogHeader::BYTES + Origin::BYTES) as u64 == DELIVERY_OVERHEAD);

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// How much more `port` can queue before it is congested, or at its user's quota: zero if it is.
    pub fn room_at(&mut self, port: u16) -> u64 {
        match self.ports.holder(port) {
            None => DEFAULT_BUFFER_BYTES as u64,
            Some(Holder::Socket(id)) => self.room_of(id, port, 1),
            // The slowest member holds the senders back.
            Some(Holder::Group(group)) => {
                let (mut room, mut last) = (None, SocketId::NONE);
                let copies = self
                    .groups
                    .get(&group)
                    .map_or(1, |local| local.sockets.len() as u64);
                while let Some(id) = self.next_member(group, last) {
                    room = Some(self.room_of(id, port, copies).min(room.unwrap_or(u64::MAX)));
                    last = id;
                }
                room.unwrap_or(DEFAULT_BUFFER_BYTES as u64)
            }
        }
    }

    fn room_of(&mut self, id: SocketId, port: u16, copies: u64) -> u64 {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return 0;
        };
        if socket.is_deaf {
            return DEFAULT_BUFFER_BYTES as u64;
        }
        let was_congested = socket.congested;
        let room = socket.update_congestion();
        if socket.congested && !was_congested {
            self.counters.ports_congested += 1;
            // Its reader must now wake us.
            socket.heat(&mut self.hot);
        }
        socket.recount_unread(&mut self.accounts, &mut self.ports);
        match room {
            0 => 0,
            _ => room.min(self.room_in_quota(id, port, copies)),
        }
    }

    /// How far the socket at `port` is past its receive buffer.
    pub fn overrun_at(&self, port: u16) -> u64 {
        let socket = self
            .ports
            .socket_at(port)
            .and_then(|id| self.sockets.get(&id));
        socket.map_or(0, |socket| {
            socket
                .unread_bytes()
                .saturating_sub(socket.receive_buffer_bytes())
        })
    }

    /// Whether any port is past its receive buffer, or any user near its quota for unread datagrams.
    pub fn has_full_port(&mut self) -> bool {
        (self.filled).retain(|id| self.sockets.get(id).is_some_and(Socket::is_full));
        !self.filled.is_empty()
            || (self.accounts.iter()).any(|account| !account.allows(Need::ReceiveMuch))
    }

    /// Makes sure that `bytes` can be delivered to `port`, or their refusal be recorded.
    pub fn check_delivery(&mut self, port: u16, bytes: u64) -> Result<(), StoreFull> {
        let is_flooded = |id: &SocketId| {
            (self.sockets.get(id))
                .is_some_and(|socket| socket.saved.inbox.backlog.len() > MAX_INBOX_BYTES)
        };
        let (flooded, room) = match self.ports.holder(port) {
            None => (false, None),
            Some(Holder::Socket(id)) => (is_flooded(&id), None),
            Some(Holder::Group(group)) => (
                (self.groups.get(&group)).is_some_and(|local| local.sockets.iter().any(is_flooded)),
                self.room_for_members(group, bytes),
            ),
        };
        if flooded {
            return Err(StoreFull);
        }
        self.store
            .check_room(room.unwrap_or(credit_cost(bytes)), Claim::Promised)
    }

    /// Queues whole datagrams for the socket or the group at `port`, or says why not. The caller has made the
    /// check above.
    pub fn deliver(
        &mut self,
        origin: Origin,
        port: u16,
        pin: SocketId,
        body: Body<'_>,
    ) -> Option<Refusal> {
        let refusal = match self.ports.holder(port) {
            None if port == PING_PORT && origin.addr.port() != PING_PORT => {
                self.answer_pings(origin).err()
            }
            None => Some(Refusal::NoSocket),
            Some(Holder::Group(group)) if pin == group::pin(group) => {
                self.deliver_to_members(group, origin, body)
            }
            Some(Holder::Group(_)) => Some(Refusal::NoSocket),
            Some(Holder::Socket(id)) if self.sockets.get(&id).is_some_and(|it| it.is_deaf) => {
                Some(Refusal::NoSocket)
            }
            Some(Holder::Socket(id)) if pin != SocketId::NONE && pin != id => {
                Some(Refusal::OtherSocket)
            }
            Some(Holder::Socket(id)) => {
                self.enqueue(
                    id,
                    RUN_TAG,
                    &origin.to_bytes::<{ Origin::BYTES }>(),
                    body,
                    origin.datagrams.into(),
                );
                None
            }
        };
        if refusal.is_some() {
            self.counters.datagrams_turned_away += u64::from(origin.datagrams);
        }
        refusal
    }

    /// Adds a record to a socket's inbox. The caller has checked the store's room.
    pub(super) fn enqueue(
        &mut self,
        id: SocketId,
        tag: u32,
        head: &[u8],
        body: Body<'_>,
        datagrams: u64,
    ) {
        self.admit_missed_events(id);
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        socket.inbox().push(&mut self.store, tag, head, body);
        let bytes = (BacklogHeader::BYTES + head.len() + body.len()) as u64;
        socket.saved.delivered_bytes += bytes;
        self.accounts.add(&mut socket.tab, Item::Unread, bytes);
        // The tab is never too low, and unlike the ring's head it is in this processor's cache.
        if socket.tab.amounts[Item::Unread] >= socket.receive_buffer_bytes() {
            self.filled.insert(id);
        }
        socket.saved.delivered_datagrams += datagrams;
        self.counters.datagrams_delivered += datagrams;
        socket.touch(&mut self.changed);
        // An answer is likely, and a backlog needs the reader to wake us.
        socket.last_active = self.now;
        socket.heat(&mut self.hot);
    }

    /// Answers each ping with an empty datagram from port 0, as Linux does.
    fn answer_pings(&mut self, origin: Origin) -> Result<(), Refusal> {
        let busy = |_| Refusal::TooManyPings;
        let bytes = origin.datagrams as usize * PREFIX_BYTES;
        self.store
            .check_room(bytes as u64, Claim::Modest)
            .map_err(busy)?;
        let id = match self.flows.newest(PING_PORT, origin.addr) {
            Some(flow) if flow.saved.queue.len() < MAX_PONG_BYTES => flow.id(),
            None if self.flows.pongs < MAX_PONG_FLOWS => {
                let source = Source {
                    owner: SocketId::NONE,
                    port: PING_PORT,
                    route: 0,
                    route_base: Mark::default(),
                    id_offset: 0,
                    group: None,
                };
                self.new_flow(source, origin.addr, Claim::Modest)
                    .map_err(busy)?
            }
            _ => return Err(Refusal::TooManyPings),
        };
        if let Some(flow) = self.flows.change(id) {
            flow.prepare(&mut self.store, bytes as u64, Terms::NONE, Claim::Modest)
                .map_err(busy)?;
            self.store
                .append_with(&mut flow.saved.queue, bytes, |_, piece| piece.fill(0));
            flow.saved.accepted_count += u64::from(origin.datagrams);
        }
        self.counters.pings_answered += u64::from(origin.datagrams);
        self.abandon_at(id, self.now + DEFAULT_LINGER);
        Ok(())
    }

    /// Delivers about `share` bytes of a flow whose destination is on this host. It needs no run,
    /// no credit and no acknowledgement: both ends change in the same commit.
    pub fn deliver_locally(&mut self, id: FlowId, share: u64) -> Result<(), StoreFull> {
        let mut moved = 0;
        while moved < share
            && let Some(flow) = self.flows.get(id).filter(|flow| flow.has_unsent())
        {
            let (bytes, datagrams) =
                flow.next_batch(&self.store, (share - moved).min(MAX_RUN_BYTES as u64));
            let (start, port, pin) = (
                flow.saved.next,
                flow.saved.destination.port(),
                flow.next_pin(),
            );
            let origin = Origin {
                addr: SocketAddr::new(self.addr, flow.saved.source_port),
                id: flow.saved.owner,
                reserved: 0,
                datagrams: datagrams as u32,
            };
            let body = Body::Stored {
                queue: flow.saved.queue,
                at: flow.cursor(),
                len: bytes as usize,
            };
            self.check_delivery(port, bytes)?;
            if self.take_gap_before(id) {
                self.announce_gap(port, self.addr);
            }
            let refusal = self.deliver(origin, port, pin, body);
            let end = Mark {
                position: start.position + bytes,
                count: start.count + datagrams,
            };
            self.settle(id, start.count, end, refusal)?;
            moved += credit_cost(bytes);
        }
        Ok(())
    }
}
