//! Linux's dialect: sessions with a kernel's RDS, over TCP or InfiniBand. `docs/linux.md` describes it.
//!
//! It uses the same flows, ports and store as our own sessions do. In place of runs it has one
//! numbered message for each datagram, and in place of credit a map of congested ports.

mod agenda;
mod congestion;
mod dial;
mod examination;
mod hello;
mod inbound;
mod log;
mod numbering;
mod outbound;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use rds_ib::{Carrier, ChannelId, CloseReason, Hca, OpenError, PeerRules, Time};
use rds_proto::linux::Version;
use rds_proto::local::{SessionInfo, SessionState};
use rds_sock::shared::SharedMemory;

use self::congestion::{OwnMap, PeerMap};
use self::inbound::Inbound;
use self::log::Log;
use self::outbound::Outbound;
use crate::host::{FlowId, Host};
use crate::limits::{FIRST_BACKOFF, MAX_SESSIONS};
use crate::session::{Liveness, Verdict};
use crate::store::saved::SavedKernel;
use crate::store::{Claim, Damage, Queue, RecordId, StoreFull, StoreMemory};
use crate::timers::{Alarm, Timer};

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Channel(CloseReason),
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("the store is full, and datagrams that the peer's TCP took to be delivered are lost")]
    StoreFull,
    #[error("the peer sent nothing on the new connection")]
    SetupTimeout,
    #[error("the peer called again")]
    Replaced,
    #[error("the peer asked for type of service {0}, and only 0 is served")]
    TypeOfService(u8),
    #[error("datagrams had found no room here, and a new connection brings them again")]
    PutOff,
    #[error("it was reset by hand")]
    Reset,
}

impl From<StoreFull> for Failure {
    fn from(_: StoreFull) -> Self {
        Self::StoreFull
    }
}

/// How messages lie in a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Framing {
    /// End to end, over TCP, whose acknowledgement is the only one.
    Stream,
    /// Over InfiniBand: a header in each SEND, with a checksum and an acknowledgement.
    Fragments,
}

#[derive(Debug)]
struct Connection {
    channel: ChannelId,
    opened_at: Time,
    /// Ours, from the higher address. It only asks the peer to call.
    is_knock: bool,
    /// Over TCP, a kernel that has no path free resets a connection, though it may have acknowledged
    /// data by then. So there it is not up until the kernel has spoken, which it always does first.
    is_up: bool,
    /// The adapter will say when it can take more.
    blocked: bool,
    /// It is not being read, for want of room.
    held: bool,
    inbound: Inbound,
    outbound: Outbound,
}

#[derive(Debug)]
struct Kernel {
    log: Log,
    framing: Framing,
    /// The version that our next call over InfiniBand asks for.
    proposal: Version,
    connection: Option<Connection>,
    /// Flows that take turns to send a datagram.
    ready: VecDeque<FlowId>,
    /// It outlasts the connection, until the next brings its own.
    map: PeerMap,
    liveness: Liveness,
    redial_at: Time,
    backoff: Duration,
    /// The peer may have something for us: it has knocked, or has lost a connection.
    called_until: Time,
    connections: u64,
    last_failure: Option<Failure>,
    failed_at: Time,
    /// The last turn in which an examination waited on it.
    examined_at: Option<Time>,
    alarm: Alarm,
}

/// The table of sessions with kernels.
#[derive(Debug)]
pub struct Kernels {
    rules: PeerRules,
    /// Whether any rule names a kernel.
    is_in_use: bool,
    table: BTreeMap<IpAddr, Kernel>,
    channels: BTreeMap<ChannelId, IpAddr>,
    /// Sessions to serve this turn.
    due: BTreeSet<IpAddr>,
    /// Channels to disconnect, once the adapter is free to be called.
    doomed: Vec<ChannelId>,
    own_map: OwnMap,
    /// The version of it that every connection has been served since.
    served_map_version: u64,
    down_after: Duration,
    /// When this process last went on after a pause.
    pub awake_since: Time,
}

impl Kernels {
    pub fn new(rules: PeerRules, down_after: Duration) -> Self {
        Self {
            is_in_use: rules.has_kernels(),
            rules,
            table: BTreeMap::new(),
            channels: BTreeMap::new(),
            due: BTreeSet::new(),
            doomed: Vec::new(),
            own_map: OwnMap::default(),
            served_map_version: 0,
            down_after,
            awake_since: Time::ZERO,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty() || !self.doomed.is_empty()
    }

    #[inline]
    pub fn owns(&self, channel: ChannelId) -> bool {
        self.channels.contains_key(&channel)
    }

    pub fn is_connected(&self, peer: IpAddr) -> bool {
        let connection = self
            .table
            .get(&peer)
            .and_then(|kernel| kernel.connection.as_ref());
        connection.is_some_and(|connection| connection.is_up)
    }

    /// Has the session served, and saved, this turn.
    fn touch(&mut self, peer: IpAddr) -> Option<&mut Kernel> {
        let kernel = self.table.get_mut(&peer)?;
        self.due.insert(peer);
        Some(kernel)
    }

    pub fn on_timer(&mut self, peer: IpAddr) {
        if let Some(kernel) = self.touch(peer) {
            kernel.alarm = None;
        }
    }

    /// The session with `peer`, made if need be and if there is room.
    fn open<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) -> Option<&mut Kernel> {
        if !self.table.contains_key(&peer) {
            if self.table.len() >= MAX_SESSIONS {
                self.forget_one(host)?;
            }
            let record = host.store.new_record(Claim::Ledger).ok()?;
            let saved = SavedKernel {
                peer,
                next_sequence: log::OPENING,
                expected_sequence: 0,
                generation: 0,
                log: Queue::default(),
            };
            self.add(record, saved);
        }
        self.touch(peer)
    }

    /// Drops a session that nothing waits on, and that never carried a message.
    fn forget_one<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) -> Option<()> {
        let is_spare = |_: &IpAddr, kernel: &mut Kernel| {
            kernel.log.is_blank()
                && kernel.connection.is_none()
                && kernel.needed_since(host).is_none()
        };
        let (peer, mut kernel) = self.table.extract_if(.., is_spare).next()?;
        for id in kernel.ready.into_iter().chain(kernel.map.into_waiting()) {
            if let Some(flow) = host.flows.get_mut(id) {
                flow.in_line = false;
            }
        }
        host.store.erase(kernel.log.record);
        host.timers.cancel(Timer::Kernel(peer), &mut kernel.alarm);
        Some(())
    }

    fn add(&mut self, record: RecordId, saved: SavedKernel) -> &mut Kernel {
        self.due.insert(saved.peer);
        self.table.entry(saved.peer).or_insert(Kernel {
            log: Log::new(record, saved),
            framing: match self.rules.transport(saved.peer).carrier() {
                Carrier::Tcp => Framing::Stream,
                _ => Framing::Fragments,
            },
            proposal: Version::V4_1,
            connection: None,
            ready: VecDeque::new(),
            map: PeerMap::default(),
            liveness: Liveness::default(),
            redial_at: Time::ZERO,
            backoff: FIRST_BACKOFF,
            called_until: Time::ZERO,
            connections: 0,
            last_failure: None,
            failed_at: Time::ZERO,
            examined_at: None,
            alarm: None,
        })
    }

    /// Takes in a stored session, after the flows.
    pub fn recover<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        record: RecordId,
        saved: SavedKernel,
    ) -> Result<(), Damage> {
        host.store.adopt(&saved.log)?;
        let kernel = self.add(record, saved);
        if !kernel.log.is_blank() {
            kernel.expect_calls(host.now);
        }
        kernel.log.audit(host)
    }

    /// After recovery: ends what was transmitted in one dialect to a peer that now has the other.
    pub fn drop_converted<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
    ) -> Result<(), StoreFull> {
        let converted = self
            .table
            .extract_if(.., |&peer, _| !self.rules.transport(peer).is_linux());
        for (peer, mut kernel) in converted {
            kernel.log.forget(host)?;
            host.store.erase(kernel.log.record);
            host.timers.cancel(Timer::Kernel(peer), &mut kernel.alarm);
        }
        Ok(())
    }

    /// Each session from that with `first` on.
    pub fn info<M: StoreMemory, R: SharedMemory>(
        &self,
        first: IpAddr,
        host: &Host<M, R>,
        hca: &impl Hca,
    ) -> impl Iterator<Item = SessionInfo> {
        self.table.range(first..).map(move |(&peer, kernel)| {
            let connection = kernel.connection.as_ref();
            let stats = connection
                .and_then(|connection| hca.channel_stats(connection.channel))
                .unwrap_or_default();
            SessionInfo {
                peer,
                state: match connection {
                    _ if kernel.liveness.verdict == Verdict::Down => SessionState::Down,
                    Some(connection) if connection.is_up => SessionState::Up,
                    None if kernel.needed_since(host).is_none() => SessionState::Idle,
                    _ => SessionState::Connecting,
                },
                transport: self.rules.transport(peer).to_string(),
                key: None,
                connections: kernel.connections,
                path: stats.path,
                mtu: stats.mtu,
                round_trip_us: stats.round_trip.as_micros() as u64,
                window_bytes: stats.window_bytes,
                retransmissions: stats.retransmissions,
                queued_bytes: host.flows.queued_bytes(peer),
                sent_bytes: connection.map_or(0, |connection| connection.outbound.written_bytes()),
                received_bytes: connection
                    .map_or(0, |connection| connection.inbound.received_bytes()),
                last_error: kernel.last_failure.as_ref().map(Failure::to_string),
                is_mtu_reduced: false,
                held_ports: host.flows.held_ports(kernel.map.lines()),
            }
        })
    }
}
