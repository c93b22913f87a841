//! A socket's life: bind, attach, close.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use rds_ib::Time;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_proto::local::record::{SendTag, Subject};
use rds_sock::shared::layout::{
    self, BUFFER_BYTES, DEFAULT_BUFFER_BYTES, DEFAULT_LINGER, MAX_LINGER, Route,
};
use rds_sock::shared::{Consumer, Producer, RingLayout, SharedMemory};
use tracing::Level;

use super::flows::RouteFlows;
use super::group::Fanout;
use super::touched::Touched;
use super::{Errand, FlowId, Holder, Host, Notice};
use crate::limits::MIN_DRAIN_TIME;
use crate::log_limits::Cause;
use crate::policy::Credentials;
use crate::quota::{Item, Tab};
use crate::store::saved::{SavedOutlet, SavedSocket};
use crate::store::{Claim, RecordId, StoreMemory};
use crate::timers::{Alarm, Timer};

/// Who bound a socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner {
    pub pid: u32,
    pub uid: u32,
    /// The secret by which it attaches again.
    pub token: u128,
}

/// The rings' positions as the client was last shown them.
#[derive(Debug, Default)]
pub(super) struct Shown {
    pub send_head: Option<u64>,
    pub inbox_tail: Option<u64>,
    pub reports_tail: Option<u64>,
}

/// The daemon's ends of a client's rings.
#[derive(Debug)]
pub(super) struct Rings<R> {
    pub memory: R,
    pub send: Consumer,
    pub inbox: Producer,
    pub reports: Producer,
    pub shown: Shown,
    /// The client's `ATTENTION` word as last read.
    pub attention: Option<u64>,
    /// The call for attention covers the send ring up to here.
    pub attend_until: Option<u64>,
    pub touched: Touched,
}

impl<R: SharedMemory> Rings<R> {
    /// Gives back the pages that hold nothing, and leaves the rest to the client. What was taken from
    /// the send ring must have been committed. True means that the client must be woken.
    pub fn trim(&mut self) -> bool {
        self.inbox.trim(&self.memory);
        self.reports.trim(&self.memory);
        let wake = self.send.trim(&self.memory);
        self.memory.let_go();
        self.touched = Touched::default();
        // The pages of unread records stay, and must be given back later.
        let (ring, tail) = (layout::RECEIVE, self.inbox.tail());
        let head = self.memory.load(ring.head(), Relaxed);
        if head < tail {
            (self.touched.inbox).cover_records(ring, head, tail, u64::MAX);
        }
        wake
    }

    /// Counts the datagrams within one lap of the send ring that have not been taken.
    fn undrained_datagrams(&self) -> u64 {
        let mut ring = Consumer::new(layout::SEND, self.send.head());
        let end = ring.head() + layout::SEND.capacity as u64;
        let mut count = 0;
        while ring.head() < end
            && let Ok(Some(record)) = ring.peek(&self.memory)
        {
            ring.advance(record);
            count += u64::from(matches!(
                SendTag::from_bits(record.tag),
                Ok(SendTag::Datagram { .. } | SendTag::DatagramOnTerms { .. })
            ));
        }
        count
    }
}

#[derive(Debug)]
pub struct Socket<R> {
    pub saved: SavedSocket,
    pub(super) record: RecordId,
    /// Its owner's. After a restart they have no groups until the owner is back.
    pub credentials: Credentials,
    pub tab: Tab,
    /// None once closed, and after a restart until the client is back.
    pub(super) rings: Option<Rings<R>>,
    /// The rings of a closed socket, until the commit lets the client know.
    pub(super) closing: Option<Rings<R>>,
    pub(super) flows: RouteFlows,
    /// Its routes to groups, the bytes in their legs, and whether the client is yet to see progress.
    pub(super) fanouts: BTreeMap<u16, Fanout>,
    pub(super) copied_bytes: u64,
    pub(super) fanouts_unpublished: bool,
    /// The ports of the groups that it is in.
    pub(super) group_ports: BTreeSet<u16>,
    /// The last gap that it was told of, and its delivered bytes after that.
    pub(super) last_gap: Option<(Mgid, IpAddr, u64)>,
    /// The bytes of segments that its flows have.
    pub(super) segment_bytes: u64,
    /// Flows whose progress the client has not been shown.
    pub(super) unpublished: Vec<FlowId>,
    pub(super) watches: BTreeSet<Subject>,
    pub congested: bool,
    /// Set once the client has hung up, while its ring is still being drained.
    pub(super) linger_alarm: Alarm,
    /// It is waiting so at a limit, and meanwhile refuses what comes for it.
    pub(super) is_deaf: bool,
    /// Datagrams that failed after the close.
    pub(super) unreported: u64,
    /// Reports were dropped because the client had gone.
    pub(super) reports_unread: bool,
    pub(super) last_active: Time,
    /// Its sleep flags are raised, so after one more empty look it needs none until it rings.
    pub(super) armed: bool,
    // Whether it is in each of the host's lists.
    pub(super) hot: bool,
    pub(super) changed: bool,
    pub(super) starved: bool,
    pub(super) untidy: bool,
}

impl<R: SharedMemory> Socket<R> {
    pub(super) fn new(record: RecordId, saved: SavedSocket, tab: Tab) -> Self {
        Self {
            tab,
            saved,
            record,
            credentials: Credentials::new(saved.uid, saved.pid, []),
            rings: None,
            closing: None,
            flows: RouteFlows::default(),
            fanouts: BTreeMap::new(),
            copied_bytes: 0,
            fanouts_unpublished: false,
            group_ports: BTreeSet::new(),
            last_gap: None,
            segment_bytes: 0,
            unpublished: Vec::new(),
            watches: BTreeSet::new(),
            congested: false,
            linger_alarm: None,
            is_deaf: false,
            unreported: 0,
            reports_unread: false,
            last_active: Time::ZERO,
            armed: false,
            hot: false,
            changed: false,
            starved: false,
            untidy: false,
        }
    }

    /// Has its rings looked at, and its sleep flags raised anew afterwards.
    #[inline]
    pub(super) fn heat(&mut self, hot: &mut Vec<SocketId>) {
        self.armed = false;
        if !std::mem::replace(&mut self.hot, true) {
            hot.push(self.saved.id);
        }
    }

    /// Has the next commit save it.
    #[inline]
    pub(super) fn touch(&mut self, changed: &mut Vec<SocketId>) {
        if !std::mem::replace(&mut self.changed, true) {
            changed.push(self.saved.id);
        }
    }

    fn setting(&self, word: rds_sock::shared::Word) -> Option<u64> {
        self.rings
            .as_ref()
            .map(|rings| rings.memory.load(word, Relaxed))
    }

    pub fn receive_buffer_bytes(&self) -> u64 {
        let (least, most) = (*BUFFER_BYTES.start() as u64, *BUFFER_BYTES.end() as u64);
        self.setting(layout::RECEIVE_BUFFER)
            .unwrap_or(self.saved.receive_buffer_bytes.into())
            .clamp(least, most)
    }

    fn linger(&self) -> Duration {
        Duration::from_millis(
            self.setting(layout::LINGER_MS)
                .unwrap_or(self.saved.linger_ms.into()),
        )
        .min(MAX_LINGER)
    }

    /// Copies what a successor will need from the client's memory to the record.
    pub(super) fn note_client_state(&mut self) {
        if let Some(rings) = &self.rings {
            self.saved.send_head = rings.send.head();
            self.saved.receive_buffer_bytes = self.receive_buffer_bytes() as u32;
            self.saved.linger_ms = self.linger().as_millis() as u32;
        }
    }

    /// Hands back what has been taken from the send ring. True means that the client must be woken.
    pub(super) fn release_send_ring(&mut self) -> bool {
        let Some(rings) = self.rings.as_mut().or(self.closing.as_mut()) else {
            return false;
        };
        let head = Some(rings.send.head());
        std::mem::replace(&mut rings.shown.send_head, head) != head
            && rings.send.release(&rings.memory)
    }

    /// What the client has yet to read. It may lie about its ring, but not about our backlog.
    pub fn unread_bytes(&self) -> u64 {
        let backlog = self.saved.inbox.backlog.len();
        let Some(rings) = self.rings.as_ref().filter(|_| !self.is_deaf) else {
            return backlog;
        };
        // Neither is exact: the ring has padding, and the count of an adopted socket starts too high.
        let ring_span = rings
            .inbox
            .tail()
            .saturating_sub(rings.memory.load(layout::RECEIVE.head(), Relaxed));
        let by_count = self
            .saved
            .delivered_bytes
            .saturating_sub(rings.memory.load(layout::READ_BYTES, Relaxed));
        by_count.clamp(backlog, backlog + ring_span)
    }

    pub(super) fn is_full(&self) -> bool {
        !self.saved.closed && self.unread_bytes() >= self.receive_buffer_bytes()
    }

    /// Whether it is a recovered socket whose client has not come back.
    pub fn is_detached(&self) -> bool {
        !self.saved.closed && self.rings.is_none()
    }

    /// What it has sent and the store still holds, with a group's datagrams once for each copy.
    pub fn queued_bytes(&self) -> u64 {
        let to_groups = self.fanouts.values().map(|fanout| {
            fanout
                .saved
                .accepted
                .position
                .wrapping_sub(fanout.saved.released)
        });
        let unreleased = (self.saved.accepted_bytes).saturating_sub(self.saved.settled_bytes);
        unreleased.saturating_sub(to_groups.sum()) + self.copied_bytes
    }

    /// Congestion starts at a full buffer and ends at a half-empty one, so that credit then goes out
    /// in large pieces. Returns the room left, or zero if congested.
    pub(super) fn update_congestion(&mut self) -> u64 {
        let (unread, buffer) = (self.unread_bytes(), self.receive_buffer_bytes());
        self.congested = unread >= buffer || (self.congested && unread > buffer / 2);
        if self.congested { 0 } else { buffer - unread }
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Makes a socket on zeroed shared memory.
    pub fn bind(
        &mut self,
        port: u16,
        owner: Owner,
        memory: R,
    ) -> Result<(SocketId, SocketAddr), Denial> {
        memory.store(layout::RECEIVE_BUFFER, DEFAULT_BUFFER_BYTES as u64, Relaxed);
        memory.store(
            layout::LINGER_MS,
            DEFAULT_LINGER.as_millis() as u64,
            Relaxed,
        );
        self.adopt(port, owner, memory)
    }

    /// Makes a socket that goes on from wherever its shared memory stands.
    pub fn adopt(
        &mut self,
        port: u16,
        owner: Owner,
        memory: R,
    ) -> Result<(SocketId, SocketAddr), Denial> {
        let count = |word| {
            let value = memory.load(word, Acquire);
            (value < 1 << 62)
                .then_some(value)
                .ok_or_else(|| Denial::Memory(format!("{value} is too large a count")))
        };
        let position = |word| match count(word)? {
            value if value.is_multiple_of(8) => Ok(value),
            value => Err(Denial::Memory(format!(
                "{value} is not a position in a ring"
            ))),
        };
        let outlet = |ring: RingLayout| {
            Ok(SavedOutlet {
                ring_tail: position(ring.tail())?,
                ..SavedOutlet::default()
            })
        };
        let (send_head, inbox, reports) = (
            position(layout::SEND.head())?,
            outlet(layout::RECEIVE)?,
            outlet(layout::REPORTS)?,
        );
        // In this order, a client that is reading meanwhile makes the sum too high, never too low.
        let unread_span = inbox
            .ring_tail
            .saturating_sub(position(layout::RECEIVE.head())?);
        let delivered_bytes = unread_span + count(layout::READ_BYTES)?;
        let (delivered_datagrams, settled_bytes) = (
            count(layout::READ_DATAGRAMS)?,
            count(layout::SETTLED_BYTES)?,
        );

        (self.accounts.check_socket(owner.uid)).map_err(|why| self.refuse(owner.uid, why))?;
        let port = self.choose_port(port)?;
        let record = self.store.new_record(Claim::Modest).map_err(|_| {
            Denial::Exhausted("its store has no record left for another socket".into())
        })?;
        let id = loop {
            let id = SocketId::from_bits(self.random.u64(1..));
            if !self.sockets.contains_key(&id) {
                break id;
            }
        };
        let saved = SavedSocket {
            id,
            port,
            uid: owner.uid,
            pid: owner.pid,
            token: owner.token,
            receive_buffer_bytes: 0,
            linger_ms: 0,
            closed: false,
            events_missed: false,
            send_head,
            inbox,
            reports,
            accepted_datagrams: 0,
            accepted_bytes: settled_bytes,
            settled_bytes,
            delivered_datagrams,
            delivered_bytes,
        };
        self.add_socket(record, saved);
        self.note_lost_fanouts(id, &memory);
        memory.let_go();
        self.attach(id, memory);
        if tracing::enabled!(Level::DEBUG) && self.may_log(Cause::User(owner.uid)) {
            tracing::debug!(port, uid = owner.uid, pid = owner.pid, "socket bound");
        }
        Ok((id, SocketAddr::new(self.addr, port)))
    }

    fn choose_port(&mut self, port: u16) -> Result<u16, Denial> {
        match (port, self.ports.holder(port)) {
            (0, _) => (self.ports.find_free(&self.access, &mut self.random))
                .ok_or_else(|| Denial::Exhausted("every port is bound or reserved".into())),
            (1, _) => Err(Denial::PortReserved),
            (_, None) => Ok(port),
            (_, Some(_)) => Err(Denial::PortInUse {
                addr: SocketAddr::new(self.addr, port),
                pid: self.holder_at(port).map_or(0, |holder| holder.saved.pid),
                program: String::new(),
            }),
        }
    }

    /// The socket that has `port`, or the first member of the group that has it.
    pub fn holder_at(&self, port: u16) -> Option<&Socket<R>> {
        self.sockets.get(&match self.ports.holder(port)? {
            Holder::Socket(id) => id,
            Holder::Group(group) => self.next_member(group, SocketId::NONE)?,
        })
    }

    /// Takes in a new or a recovered socket.
    pub fn add_socket(&mut self, record: RecordId, saved: SavedSocket) {
        if !saved.closed {
            self.ports
                .set_holder(saved.port, Some(Holder::Socket(saved.id)));
        }
        let mut socket = Socket::new(record, saved, self.accounts.open_tab(saved.uid));
        socket.recount_state(&mut self.accounts);
        if !saved.closed {
            let credit_bytes = self.ports.credit_bytes(saved.port);
            (self.accounts).add(&mut socket.tab, Item::Credit, credit_bytes);
        }
        self.filled.extend(socket.is_full().then_some(saved.id));
        self.sockets_by_user.insert((saved.uid, saved.id));
        let socket = self.sockets.entry(saved.id).insert(socket).into_mut();
        socket.touch(&mut self.changed);
    }

    /// The ids of the sockets that pass `test`, in a fixed order.
    pub fn sockets_where(&self, test: impl Fn(&Socket<R>) -> bool) -> Vec<SocketId> {
        let mut ids: Vec<_> = self
            .sockets
            .values()
            .filter(|socket| test(socket))
            .map(|socket| socket.saved.id)
            .collect();
        ids.sort_unstable();
        ids
    }

    /// Gives an open socket its rings, at the positions last committed. False means that there is no
    /// such socket, or that it has them.
    pub fn attach(&mut self, id: SocketId, memory: R) -> bool {
        let Some(socket) = self
            .sockets
            .get_mut(&id)
            .filter(|socket| !socket.saved.closed && socket.rings.is_none())
        else {
            return false;
        };
        // The client may have given a route to another destination as soon as it saw it settled.
        let spent: Vec<_> = (socket.flows.0.iter())
            .filter(|&&(route, flow)| {
                let shown =
                    Route::at(route).map(|route| memory.load(route.settled_bytes(), Acquire));
                self.flows.get(flow).is_some_and(|flow| {
                    flow.is_empty()
                        && (flow.saved.group.is_some()
                            || shown == Some(flow.route_progress().position))
                })
            })
            .map(|&(_, flow)| flow)
            .collect();
        let send = Consumer::new(layout::SEND, socket.saved.send_head);
        if send.end_trim(&memory) {
            self.notices.push_back(Notice::Wake(id));
        }
        socket.rings = Some(Rings {
            memory,
            send,
            inbox: Producer::new(layout::RECEIVE, socket.saved.inbox.ring_tail),
            reports: Producer::new(layout::REPORTS, socket.saved.reports.ring_tail),
            shown: Shown::default(),
            attention: None,
            attend_until: None,
            touched: Touched::default(),
        });
        socket.recount_state(&mut self.accounts);
        self.filled.extend(socket.is_full().then_some(id));
        socket.last_active = self.now;
        socket.heat(&mut self.hot);
        socket.touch(&mut self.changed);
        let flows: Vec<_> = socket.flows.ids().collect();
        socket.mark_ports_due(&mut self.ports);
        spent.into_iter().for_each(|flow| self.remove_flow(flow));
        self.remove_spent_fanouts(id);
        for flow in flows {
            self.show_answering(flow);
        }
        // We do not know which it has resolved, and so would not tell it of their changes.
        self.outdate_names(id);
        true
    }

    /// Undoes a bind or an adoption that the client has not heard of, leaving its memory untouched.
    pub fn discard(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.rings = None;
            self.close(id);
        }
    }

    /// The client rang its doorbell.
    pub fn wake(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            socket.heat(&mut self.hot);
            // Saving it has its rings tidied again, in case it has only been reading.
            if !socket.untidy {
                socket.touch(&mut self.changed);
            }
        }
    }

    /// The client is gone. Its socket closes once its ring is drained.
    pub fn hang_up(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        if socket.rings.is_none() {
            return self.close(id);
        }
        let deadline = self.now + socket.linger().max(MIN_DRAIN_TIME);
        self.timers
            .set_by(Timer::Linger(id), &mut socket.linger_alarm, deadline);
        socket.heat(&mut self.hot);
    }

    /// Frees the port and the rings, and leaves the flows to linger.
    pub fn close(&mut self, id: SocketId) {
        let Some(socket) = self
            .sockets
            .get_mut(&id)
            .filter(|socket| !socket.saved.closed)
        else {
            return;
        };
        let (port, uid) = (socket.saved.port, socket.saved.uid);
        let abandon_at = self.now + socket.linger();
        self.timers
            .cancel(Timer::Linger(id), &mut socket.linger_alarm);
        let read = socket
            .setting(layout::READ_DATAGRAMS)
            .unwrap_or(socket.saved.delivered_datagrams);
        self.counters.datagrams_discarded_unread +=
            socket.saved.delivered_datagrams.saturating_sub(read);

        let mut unread_reports = socket.reports_unread || !socket.saved.reports.backlog.is_empty();
        socket.closing = socket.rings.take();
        if let Some(rings) = &socket.closing {
            unread_reports |=
                rings.memory.load(layout::REPORTS.head(), Acquire) != rings.reports.tail();
            let undrained = rings.undrained_datagrams();
            socket.unreported += undrained;
            self.counters.datagrams_expired += undrained;
            self.counters.datagrams_failed_after_close += undrained;
        }
        self.store.clear(&mut socket.saved.inbox.backlog);
        self.store.clear(&mut socket.saved.reports.backlog);
        socket.saved.closed = true;
        socket.congested = false;
        socket.recount_state(&mut self.accounts);
        (self.accounts).subtract(&mut socket.tab, Item::Credit, self.ports.credit_bytes(port));
        socket.touch(&mut self.changed);
        self.ports.set_holder(port, None);
        self.agenda.errands.push_back(Errand::Closed(id));
        self.agenda.departures.push_back(id);

        let flows: Vec<_> = socket.flows.ids().collect();
        for subject in socket.watches.clone() {
            self.unwatch(id, subject);
        }
        for flow in flows {
            self.abandon_at(flow, abandon_at);
            self.hurry(flow);
        }
        if tracing::enabled!(Level::DEBUG) && self.may_log(Cause::User(uid)) {
            tracing::debug!(port, uid, "socket closed");
        }
        if unread_reports && self.may_log(Cause::User(uid)) {
            tracing::warn!(
                uid,
                port,
                "a socket closed without reading that some of its datagrams were not delivered"
            );
        }
    }

    /// Forgets a closed socket whose flows have all ended.
    pub(super) fn remove_socket(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.remove(&id) else {
            return;
        };
        self.store.erase(socket.record);
        self.accounts.close_tab(socket.tab);
        let uid = socket.saved.uid;
        self.sockets_by_user.remove(&(uid, id));
        self.filled.remove(&id);
        if socket.unreported > 0 && self.may_log(Cause::User(uid)) {
            let (port, datagrams) = (socket.saved.port, socket.unreported);
            tracing::warn!(
                uid,
                port,
                datagrams,
                "datagrams of a closed socket were not delivered"
            );
        }
    }
}
