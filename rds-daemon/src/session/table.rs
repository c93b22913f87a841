//! The table of sessions.

use std::collections::hash_map::RandomState;
use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use hashbrown::HashMap;
use rds_ib::{ChannelId, Hca, LogLimit, PeerRules, Time};
use rds_proto::cluster::ClusterId;
use rds_proto::limits::transport::REFUSAL_LOG_INTERVAL;
use rds_proto::local::{SessionInfo, SessionState};
use rds_proto::session::SocketWatch;
use rds_sock::shared::SharedMemory;
use slab::Slab;

use super::connection::WatchChange;
use super::dial::ChannelUse;
use super::first_calls::CallLine;
use super::liveness::{Liveness, Verdict};
use super::stream::Partial;
use super::{Failure, Session, SessionKey, Stream};
use crate::host::FlowId;
use crate::host::{Agenda, Host};
use crate::limits::{FIRST_BACKOFF, MAX_SESSIONS};
use crate::store::saved::{LoggedRun, SavedPartial, SavedSession};
use crate::store::{Claim, Damage, Queue, RecordId, StoreFull, StoreMemory};
use crate::timers::Timer;

/// Why a session could not be made.
#[derive(Clone, Copy, Debug)]
pub(super) enum NoSession {
    TooMany,
    /// This passes, so whatever needs the session waits.
    StoreFull,
}

#[derive(Debug)]
pub struct Sessions {
    pub(super) table: Slab<Session>,
    /// Peers choose their addresses, so these are hashed with a secret key.
    pub(super) by_peer: HashMap<IpAddr, SessionKey, RandomState>,
    pub(super) channels: HashMap<ChannelId, ChannelUse>,
    /// Sessions to serve this turn.
    pub(super) due: VecDeque<SessionKey>,
    /// Channels to disconnect, once the adapter is free to be called.
    pub(super) doomed: Vec<ChannelId>,
    /// This host's sockets that peers watch.
    pub(super) watched: BTreeSet<(SocketWatch, SessionKey)>,
    pub(super) watch_changes: Vec<WatchChange>,
    /// Work that found no room in the store, and the turn that found so.
    pub(super) postponed: Agenda,
    pub(super) postponed_at: Option<Time>,
    pub(super) down_after: Duration,
    pub(super) cluster: ClusterId,
    pub(super) refusal_log: LogLimit,
    pub(super) call_line: CallLine,
    /// The peers that this turn found hard to reach.
    pub(super) unreached: Vec<IpAddr>,
    /// When this process last went on after a pause. Silence before then is not the peers' fault.
    pub awake_since: Time,
}

impl Sessions {
    pub fn new(down_after: Duration, cluster: ClusterId) -> Self {
        Self {
            table: Slab::new(),
            by_peer: HashMap::default(),
            channels: HashMap::new(),
            due: VecDeque::new(),
            doomed: Vec::new(),
            watched: BTreeSet::new(),
            watch_changes: Vec::new(),
            postponed: Agenda::default(),
            postponed_at: None,
            down_after,
            cluster,
            refusal_log: LogLimit::new(1, REFUSAL_LOG_INTERVAL),
            call_line: CallLine::default(),
            unreached: Vec::new(),
            awake_since: Time::ZERO,
        }
    }

    /// Whether no peer has ever been met.
    pub fn is_empty(&self) -> bool {
        self.table
            .iter()
            .all(|(_, session)| session.stream.saved.peer_id == 0)
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty() || !self.doomed.is_empty() || !self.unreached.is_empty()
    }

    /// A peer that has been called, and has yet to answer.
    #[inline]
    pub fn next_unreached(&mut self) -> Option<IpAddr> {
        self.unreached.pop()
    }

    pub fn data_channel(&self, peer: IpAddr) -> Option<ChannelId> {
        let session = &self.table[self.by_peer.get(&peer)?.0];
        session.connection.as_ref()?.data.id
    }

    /// Has the session served, and saved, this turn.
    #[inline]
    pub(super) fn touch(&mut self, key: SessionKey) -> &mut Session {
        let session = &mut self.table[key.0];
        if !std::mem::replace(&mut session.due, true) {
            self.due.push_back(key);
        }
        session
    }

    pub(super) fn touch_peer(&mut self, peer: IpAddr) -> Option<&mut Session> {
        let key = *self.by_peer.get(&peer)?;
        Some(self.touch(key))
    }

    pub fn on_timer(&mut self, key: SessionKey) {
        self.touch(key).alarm = None;
    }

    /// The session with `peer`, made if need be.
    pub(super) fn open<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) -> Result<SessionKey, NoSession> {
        if let Some(&key) = self.by_peer.get(&peer) {
            return Ok(key);
        }
        if self.table.len() >= MAX_SESSIONS {
            let idle = self.find_idle(host).ok_or(NoSession::TooMany)?;
            self.evict(host, idle).ok_or(NoSession::StoreFull)?;
        }
        let record = host
            .store
            .new_record(Claim::Ledger)
            .map_err(|_| NoSession::StoreFull)?;
        let (log, refusals) = (Queue::default(), Queue::default());
        let id = host.random.u64(1..);
        Ok(self.add(
            record,
            SavedSession {
                peer,
                id,
                peer_id: 0,
                peer_incarnation: 0,
                log,
                settled: 0,
                sent: 0,
                received: 0,
                refusals,
                alternate: None,
            },
        ))
    }

    fn add(&mut self, record: RecordId, saved: SavedSession) -> SessionKey {
        let key = SessionKey(self.table.insert(Session {
            stream: Stream::new(record, saved),
            connection: None,
            liveness: Liveness::default(),
            connected_at: Time::ZERO,
            first_call: Default::default(),
            redial_at: Time::ZERO,
            backoff: FIRST_BACKOFF,
            deferred: false,
            announcing: false,
            owes_gaps_since: None,
            loose_ends: Default::default(),
            connections: 0,
            last_failure: None,
            alarm: None,
            due: false,
        }));
        self.by_peer.insert(saved.peer, key);
        self.touch(key);
        key
    }

    /// Of the sessions that no socket here needs, the one silent longest.
    fn find_idle<M: StoreMemory, R: SharedMemory>(&self, host: &Host<M, R>) -> Option<SessionKey> {
        let idle = self
            .table
            .iter()
            .filter(|(_, session)| session.needed_since(host).is_none());
        idle.min_by_key(|(_, session)| session.liveness.heard_at)
            .map(|(key, _)| SessionKey(key))
    }

    /// If the peer still needed the session, it will report what it had transmitted as unknown.
    fn evict<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        key: SessionKey,
    ) -> Option<()> {
        self.fail(host, key, Failure::Evicted);
        self.table[key.0].stream.reset(host).ok()?;
        let mut session = self.table.remove(key.0);
        (session.liveness).set_skipped(host, session.stream.peer(), false);
        host.store.erase(session.stream.record);
        host.timers.cancel(Timer::Session(key), &mut session.alarm);
        host.counters.sessions_evicted += 1;
        self.by_peer.remove(&session.stream.peer());
        self.due.retain(|&due| due != key);
        self.call_line.forget(key);
        Some(())
    }

    pub fn recover<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        record: RecordId,
        saved: SavedSession,
    ) -> Result<(), Damage> {
        host.store.adopt(&saved.log)?;
        host.store.adopt(&saved.refusals)?;
        let mut cursor = saved.log.front();
        while cursor.position() < saved.log.end() {
            let run: LoggedRun = host.store.read_entry(&saved.log, &mut cursor)?;
            if run.flow >= 1 << 62
                || host
                    .flows
                    .get(FlowId(run.flow))
                    .is_some_and(|flow| flow.contradicts(&run))
            {
                return Err(Damage::Broken("a logged run does not fit its flow"));
            }
            host.flows.reserve_id(run.flow);
        }
        let key = self.add(record, saved);
        self.table[key.0].announcing = saved.peer_id != 0;
        match self.table[key.0].stream.find(&host.store, saved.sent) {
            Some(end) if end.position() == saved.log.end() => Ok(()),
            _ => Err(Damage::Broken("a session's log does not match its offsets")),
        }
    }

    /// It must come after its session.
    pub fn recover_partial<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        record: RecordId,
        saved: SavedPartial,
    ) -> Result<(), Damage> {
        host.store.adopt(&saved.bytes)?;
        let session = self
            .touch_peer(saved.peer)
            .ok_or(Damage::Broken("a fragment has no session"))?;
        let ports = (saved.first.source_port, saved.first.destination_port);
        session.stream.partials.insert(
            ports,
            Partial {
                record,
                saved,
                credit: 0,
            },
        );
        Ok(())
    }

    /// After recovery: forgets the sessions with peers that now speak Linux's dialect.
    pub fn drop_converted<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        rules: &PeerRules,
    ) -> Result<(), StoreFull> {
        let sessions = self
            .table
            .iter()
            .filter(|(_, session)| rules.transport(session.stream.peer()).is_linux());
        let converted: Vec<_> = sessions.map(|(key, _)| SessionKey(key)).collect();
        converted
            .into_iter()
            .try_for_each(|key| self.evict(host, key).ok_or(StoreFull))
    }

    /// Each session from the place `first` on, with its place.
    pub fn info<M: StoreMemory, R: SharedMemory>(
        &self,
        first: u32,
        host: &Host<M, R>,
        hca: &impl Hca,
        rules: &PeerRules,
    ) -> impl Iterator<Item = (u32, SessionInfo)> {
        let describe = move |session: &Session| {
            let connection = session.connection.as_ref();
            let stats = connection
                .and_then(|connection| hca.channel_stats(connection.data.id?))
                .unwrap_or_default();
            let hint = connection.and_then(|connection| hca.key_hint(connection.data.id?));
            let saved = &session.stream.saved;
            SessionInfo {
                peer: saved.peer,
                state: match connection {
                    _ if session.liveness.verdict == Verdict::Down => SessionState::Down,
                    Some(connection) if connection.is_up() => SessionState::Up,
                    None if session.needed_since(host).is_none() => SessionState::Idle,
                    _ => SessionState::Connecting,
                },
                transport: rules.transport(saved.peer).to_string(),
                key: stats.key.map(|key| key.0),
                connections: session.connections,
                path: stats.path,
                mtu: stats.mtu,
                round_trip_us: stats.round_trip.as_micros() as u64,
                window_bytes: stats.window_bytes,
                retransmissions: stats.retransmissions,
                queued_bytes: host.flows.queued_bytes(saved.peer),
                sent_bytes: saved.sent,
                received_bytes: saved.received,
                last_error: (hint.map(|fault| fault.to_string()))
                    .or_else(|| session.last_failure.as_ref().map(Failure::to_string)),
                is_mtu_reduced: stats.is_mtu_reduced,
                held_ports: (connection.and_then(|connection| connection.duplex.as_ref()))
                    .map(|duplex| host.flows.held_ports(duplex.outbound.lanes.lines()))
                    .unwrap_or_default(),
            }
        };
        (first..self.table.capacity() as u32)
            .filter_map(move |place| Some((place, describe(self.table.get(place as usize)?))))
    }
}
