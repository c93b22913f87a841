//! The table of sessions, and the work that the host's side hands it.

use std::collections::hash_map::RandomState;
use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hashbrown::HashMap;
use rds_ib::{ChannelId, Hca, Time};
use rds_proto::datagram::{Fate, Refusal, SocketId};
use rds_proto::local::record::Subject;
use rds_proto::local::{SessionInfo, SessionState};
use rds_proto::session::{DataFrame, SocketWatch};
use rds_sock::shared::SharedMemory;
use slab::Slab;

use super::connection::WatchChange;
use super::dial::ChannelUse;
use super::grants::Turn;
use super::liveness::{Liveness, Verdict};
use super::stream::Partial;
use super::{Failure, Session, SessionKey, Stream};
use crate::host::{FlowId, Host, Waiter, push_live};
use crate::limits::{ALLOWANCE_BYTES, FIRST_BACKOFF, MAX_SESSIONS, TURN_BYTES};
use crate::store::saved::{LoggedRun, SavedPartial, SavedSession};
use crate::store::{Claim, Damage, Queue, RecordId, StoreMemory};
use crate::timers::Timer;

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
    pub(super) down_after: Duration,
    /// When this process last went on after a pause. Silence before then is not the peers' fault.
    pub awake_since: Time,
}

impl Sessions {
    pub fn new(down_after: Duration) -> Self {
        Self {
            table: Slab::new(),
            by_peer: HashMap::default(),
            channels: HashMap::new(),
            due: VecDeque::new(),
            doomed: Vec::new(),
            watched: BTreeSet::new(),
            watch_changes: Vec::new(),
            down_after,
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
        !self.due.is_empty() || !self.doomed.is_empty()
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

    fn touch_peer(&mut self, peer: IpAddr) -> Option<&mut Session> {
        let key = *self.by_peer.get(&peer)?;
        Some(self.touch(key))
    }

    pub fn on_timer(&mut self, key: SessionKey) {
        self.touch(key).alarm = None;
    }

    /// The session with `peer`, made if need be. None means that there is no room for it.
    pub(super) fn open<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) -> Option<SessionKey> {
        if let Some(&key) = self.by_peer.get(&peer) {
            return Some(key);
        }
        if self.table.len() >= MAX_SESSIONS {
            self.evict(host, self.find_idle(host)?)?;
        }
        let record = host.store.new_record(Claim::Ledger).ok()?;
        let (log, refusals) = (Queue::default(), Queue::default());
        let id = host.random.u64(1..);
        Some(self.add(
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
            },
        ))
    }

    fn add(&mut self, record: RecordId, saved: SavedSession) -> SessionKey {
        let key = SessionKey(self.table.insert(Session {
            stream: Stream::new(record, saved),
            connection: None,
            liveness: Liveness::default(),
            redial_at: Time::ZERO,
            backoff: FIRST_BACKOFF,
            deferred: false,
            announcing: false,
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
        host.store.erase(session.stream.record);
        host.timers.cancel(Timer::Session(key), &mut session.alarm);
        host.counters.sessions_evicted += 1;
        self.by_peer.remove(&session.stream.peer());
        self.due.retain(|&due| due != key);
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
            host.flows.reserve_id(
                host.store
                    .read_entry::<LoggedRun>(&saved.log, &mut cursor)?
                    .flow,
            );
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

    /// Does all that is on the host's agenda.
    pub fn take_agenda<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        while let Some(flow) = host.agenda.runnable.pop_front() {
            self.enlist(host, flow);
        }
        while let Some((source_port, destination)) = host.agenda.withdrawn.pop_front() {
            if let Some(session) = self.touch_peer(destination.ip())
                && session
                    .stream
                    .log_withdrawal(&mut host.store, source_port, destination.port())
                    .is_err()
            {
                // The peer keeps the fragments until the same two ports next send a large datagram.
                host.note_store_full();
            }
        }
        while let Some(peer) = host.agenda.hurried.pop_front() {
            if let Some(Session {
                stream,
                connection: Some(connection),
                ..
            }) = self.touch_peer(peer)
                && let Some(duplex) = &mut connection.duplex
            {
                duplex.outbound.hurry(stream);
            }
        }
        while let Some((watcher, watcher_port, subject, wanted)) = host.agenda.watches.pop_front() {
            self.pass_on_watch(host, watcher, watcher_port, subject, wanted);
        }
        while let Some(socket) = host.agenda.departures.pop_front() {
            self.announce_departure(host, socket);
        }
    }

    /// Puts a flow in the line that it takes its turns from.
    fn enlist<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, id: FlowId) {
        let Some(destination) = host.flows.get(id).map(|flow| flow.saved.destination) else {
            return;
        };
        if destination.ip() == host.addr {
            let is_live = |waiter: &Waiter| !matches!(*waiter, Waiter::Local(flow) if host.flows.get(flow).is_none());
            push_live(
                &mut host.ports.entry(destination.port()).waiting,
                Waiter::Local(id),
                is_live,
            );
            host.ports.mark_due(destination.port());
        } else if let Some(key) = self.open(host, destination.ip()) {
            push_live(&mut self.touch(key).stream.ready, id, |&flow| {
                host.flows.get(flow).is_some()
            });
        } else {
            host.turn_away(id, Fate::Refused(Refusal::TooManyPeers));
        }
    }

    fn pass_on_watch<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        watcher: SocketId,
        watcher_port: u16,
        subject: Subject,
        wanted: bool,
    ) {
        let peer = match subject {
            Subject::AllPeers => return,
            Subject::Peer { peer } => peer,
            Subject::Socket { addr, .. } => addr.ip(),
        };
        let Some(key) = self.open(host, peer) else {
            // It cannot be reached, which is all that "down" claims.
            return host.tell(
                watcher,
                rds_proto::local::record::EventRecord::PeerDown { peer },
            );
        };
        let session = self.touch(key);
        match (subject, &mut session.connection) {
            (Subject::Socket { id, .. }, Some(connection)) => {
                let watch = SocketWatch {
                    socket: id,
                    watcher_port,
                };
                connection.queue(if wanted {
                    DataFrame::Watch { watch }
                } else {
                    DataFrame::Unwatch { watch }
                });
            }
            (Subject::Peer { .. }, _) if wanted => session.liveness.welcome(host, peer, watcher),
            _ => {}
        }
    }

    /// Tells the watchers of a closed socket, each once the socket has nothing more on its way to it.
    fn announce_departure<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
    ) {
        let here = host.addr;
        host.announce_closed(here, socket, |host, port| {
            host.has_departed(socket, SocketAddr::new(here, port))
        });
        let first = (
            SocketWatch {
                socket,
                watcher_port: 0,
            },
            SessionKey(0),
        );
        let watches: Vec<_> = self
            .watched
            .range(first..)
            .take_while(|(watch, _)| watch.socket == socket)
            .copied()
            .collect();
        for (watch, key) in watches {
            self.review_watch(host, key, watch, true);
        }
    }

    /// Begins, ends or answers a peer's watch of one of our sockets.
    pub(super) fn review_watch<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &Host<M, R>,
        key: SessionKey,
        watch: SocketWatch,
        wanted: bool,
    ) {
        let watcher = SocketAddr::new(self.table[key.0].stream.peer(), watch.watcher_port);
        let departed = wanted && host.has_departed(watch.socket, watcher);
        let keep = wanted && !departed;
        let changed = if keep {
            self.watched.insert((watch, key))
        } else {
            self.watched.remove(&(watch, key))
        };
        if let Some(connection) = &mut self.touch(key).connection {
            if changed {
                connection.watch_count = if keep {
                    connection.watch_count + 1
                } else {
                    connection.watch_count - 1
                };
            }
            if departed {
                connection.queue(DataFrame::SocketClosed { watch });
            }
        }
    }

    /// Gives everyone in a due port's line a turn, while the port has room. Returns whether any
    /// datagram moved.
    pub fn serve_ports<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) -> bool {
        let delivered = host.counters.datagrams_delivered;
        for _ in 0..host.ports.due_count() {
            let Some(port) = host.ports.pop_due() else {
                break;
            };
            let entry = host.ports.entry(port);
            let (waiting, senders) = (
                entry.waiting.len(),
                entry.lanes.max(entry.waiting.len() as u64),
            );
            // Fixed for the round, so that the last in line gets as much as the first.
            let room = host.room_at(port);
            let share = (room / senders.max(1)).max(room.min(ALLOWANCE_BYTES));
            for _ in 0..waiting {
                if host.room_at(port) == 0 {
                    break;
                }
                let Some(waiter) = host.ports.entry(port).waiting.pop_front() else {
                    break;
                };
                let turn = self.serve_waiter(host, port, waiter, share);
                if turn != Turn::Served {
                    host.ports.entry(port).waiting.push_back(waiter);
                }
                if turn == Turn::StoreFull {
                    host.ports.mark_starved(port);
                    host.note_store_full();
                }
            }
            host.ports.forget_if_unused(port);
        }
        host.counters.datagrams_delivered != delivered
    }

    fn serve_waiter<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        waiter: Waiter,
        share: u64,
    ) -> Turn {
        match waiter {
            Waiter::Lane(key) => match &mut self.touch(key).connection {
                Some(connection) => {
                    connection
                        .grants
                        .serve(host, port, share, &mut connection.control_frames)
                }
                None => Turn::Served,
            },
            Waiter::Local(id) => {
                if host.deliver_locally(id, share.min(2 * TURN_BYTES)).is_err() {
                    return Turn::StoreFull;
                }
                if let Some(flow) = host.flows.get_mut(id) {
                    flow.in_line = false;
                }
                host.stir(id);
                Turn::Served
            }
        }
    }

    pub fn info<M: StoreMemory, R: SharedMemory>(
        &self,
        host: &Host<M, R>,
        hca: &impl Hca,
    ) -> Vec<SessionInfo> {
        let mut queued = std::collections::BTreeMap::<IpAddr, u64>::new();
        for flow in host.flows.iter() {
            *queued.entry(flow.saved.destination.ip()).or_default() += flow.saved.queue.len();
        }
        let describe = |session: &Session| {
            let connection = session.connection.as_ref();
            let stats = connection
                .and_then(|connection| hca.channel_stats(connection.data.id?))
                .unwrap_or_default();
            let saved = &session.stream.saved;
            SessionInfo {
                peer: saved.peer,
                state: match connection {
                    _ if session.liveness.verdict == Verdict::Down => SessionState::Down,
                    Some(connection) if connection.is_up() => SessionState::Up,
                    None if session.needed_since(host).is_none() => SessionState::Idle,
                    _ => SessionState::Connecting,
                },
                connections: session.connections,
                mtu: stats.mtu,
                round_trip_us: stats.round_trip.as_micros() as u64,
                window_bytes: stats.window_bytes,
                retransmissions: stats.retransmissions,
                queued_bytes: queued.get(&saved.peer).copied().unwrap_or(0),
                sent_bytes: saved.sent,
                received_bytes: saved.received,
                last_error: session.last_failure.as_ref().map(Failure::to_string),
            }
        };
        let mut sessions: Vec<_> = self
            .table
            .iter()
            .map(|(_, session)| describe(session))
            .collect();
        sessions.sort_unstable_by_key(|session| session.peer);
        sessions
    }
}
