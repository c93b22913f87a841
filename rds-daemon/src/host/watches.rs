//! Which sockets want which events, and putting those events in their inboxes.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rds_ib::Time;
use rds_proto::codec::Field;
use rds_proto::datagram::SocketId;
use rds_proto::local::record::{EVENT_TAG, EventRecord, Subject};
use rds_proto::session::SocketWatch;
use rds_sock::shared::layout::MAX_WATCHES;
use rds_sock::shared::{SharedMemory, check_host};

use super::intake::{Stop, corrupt};
use super::{Body, Host};
use crate::limits::MAX_PORT_CREDIT_BYTES;
use crate::quota::{Item, Need};
use crate::store::saved::Saved;
use crate::store::{Claim, RecordId, StoreFull, StoreMemory};

/// The watches of one host, or of all hosts.
#[derive(Debug, Default)]
struct HostWatches {
    /// By the socket watched (`SocketId::NONE` for the host itself), then the watcher.
    records: BTreeMap<(SocketId, SocketId, Subject), RecordId>,
    since: Time,
}

#[derive(Debug, Default)]
pub struct Watches(BTreeMap<Option<IpAddr>, HostWatches>);

/// The host and the socket that a subject names.
fn target(subject: Subject) -> (Option<IpAddr>, SocketId) {
    match subject {
        Subject::AllPeers => (None, SocketId::NONE),
        Subject::Peer { peer } => (Some(peer), SocketId::NONE),
        Subject::Socket { addr, id } => (Some(addr.ip()), id),
    }
}

impl Watches {
    /// Since when `peer` has been watched by name, if it is.
    pub fn watched_since(&self, peer: IpAddr) -> Option<Time> {
        self.0.get(&Some(peer)).map(|watches| watches.since)
    }

    /// Each watch's watcher, and the host that it names.
    pub fn iter(&self) -> impl Iterator<Item = (SocketId, Option<IpAddr>)> {
        self.0.iter().flat_map(|(&host, watches)| {
            (watches.records.keys()).map(move |&(_, watcher, _)| (watcher, host))
        })
    }

    /// The watcher and subject of each watch of `host`, from those of socket `first` on.
    fn on(
        &self,
        host: Option<IpAddr>,
        first: SocketId,
    ) -> impl Iterator<Item = (SocketId, Subject)> {
        let from = (first, SocketId::NONE, Subject::AllPeers);
        let records = self
            .0
            .get(&host)
            .into_iter()
            .flat_map(move |watches| watches.records.range(from..));
        records.map(|(&(_, watcher, subject), _)| (watcher, subject))
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub(super) fn watch(&mut self, watcher: SocketId, subject: Subject) -> Result<(), Stop> {
        let Some(socket) = self
            .sockets
            .get(&watcher)
            // A watch is of no use to a client that has gone, and might hold its ring up at a quota.
            .filter(|socket| !socket.watches.contains(&subject) && socket.linger_alarm.is_none())
        else {
            return Ok(());
        };
        if socket.watches.len() >= MAX_WATCHES {
            return Err(corrupt(
                "number of watches",
                socket.watches.len() as u64 + 1,
            ));
        }
        if target(subject)
            .0
            .is_some_and(|host| check_host(host, self.addr).ok() != Some(host))
        {
            return Err(corrupt("host to watch", 0));
        }
        if !self.accounts.grants(&socket.tab, Need::Record) {
            return Err(self.hold(watcher, Need::Record));
        }
        if let (Some(host), _) = target(subject) {
            self.claim_host(watcher, host)?;
        }
        let record = self.store.new_record(Claim::Bulk)?;
        self.store.put(record, &Saved::Watch { watcher, subject });
        self.add_watch(record, watcher, subject);
        let peer = self.addr;
        if subject == (Subject::Peer { peer }) {
            self.tell(watcher, EventRecord::PeerUp { peer });
        }
        Ok(())
    }

    /// Takes in a new or a recovered watch. It must queue nothing: until recovery ends, a chunk that
    /// seems free may belong to a queue that is yet to be found.
    pub fn add_watch(&mut self, record: RecordId, watcher: SocketId, subject: Subject) {
        let Some(socket) = self.sockets.get_mut(&watcher) else {
            return self.store.erase(record);
        };
        let port = socket.saved.port;
        let (host, watched) = target(subject);
        if socket.watches.insert(subject) {
            self.accounts.add(&mut socket.tab, Item::Watches, 1);
            if let Some(host) = host.filter(|&host| host != self.addr) {
                self.accounts.add_host(&socket.tab, host);
            }
        }
        let since = self.now;
        let watches = self.watches.0.entry(host).or_insert_with(|| HostWatches {
            since,
            ..HostWatches::default()
        });
        watches.records.insert((watched, watcher, subject), record);
        match subject {
            Subject::AllPeers => {}
            _ if host != Some(self.addr) => self
                .agenda
                .watches
                .push_back((watcher, port, subject, true)),
            Subject::Peer { .. } => {}
            Subject::Socket { id, .. } => self.agenda.departures.push_back(id),
        }
    }

    pub(super) fn unwatch(&mut self, watcher: SocketId, subject: Subject) {
        let (host, watched) = target(subject);
        let Some(watches) = self.watches.0.get_mut(&host) else {
            return;
        };
        let Some(record) = watches.records.remove(&(watched, watcher, subject)) else {
            return;
        };
        if watches.records.is_empty() {
            self.watches.0.remove(&host);
        }
        self.store.erase(record);
        let Some(socket) = self.sockets.get_mut(&watcher) else {
            return;
        };
        socket.watches.remove(&subject);
        self.accounts.subtract(&mut socket.tab, Item::Watches, 1);
        if let Some(host) = host.filter(|&host| host != self.addr) {
            self.accounts.subtract_host(&socket.tab, host);
            self.agenda
                .watches
                .push_back((watcher, socket.saved.port, subject, false));
        }
    }

    /// What a new connection must tell `peer`.
    pub fn socket_watches(&self, peer: IpAddr) -> impl Iterator<Item = SocketWatch> {
        self.watches
            .on(Some(peer), SocketId::NONE)
            .filter_map(|(watcher, subject)| match subject {
                Subject::Socket { id, .. } => Some(SocketWatch {
                    socket: id,
                    watcher_port: self.sockets.get(&watcher)?.saved.port,
                }),
                _ => None,
            })
    }

    /// Whether socket `id` is closed, and has nothing more on its way to `watcher`.
    pub fn has_departed(&self, id: SocketId, watcher: SocketAddr) -> bool {
        let Some(socket) = self.sockets.get(&id) else {
            return true;
        };
        let newest = self.flows.newest(socket.saved.port, watcher);
        let mut flows = std::iter::successors(newest, |flow| self.flows.get(flow.before?));
        // The watcher may be a member of a group that the socket sent to.
        let mut legs = socket.flows.ids().filter_map(|id| self.flows.get(id));
        socket.saved.closed
            && !flows.any(|flow| flow.saved.owner == id)
            && !legs
                .any(|leg| leg.saved.group.is_some() && leg.saved.destination.ip() == watcher.ip())
    }

    /// Tells the watchers of socket `id` on `host` that it is closed: those whose port `is_due`.
    /// Those that the store has no room to tell keep their watches.
    pub fn announce_closed(
        &mut self,
        host: IpAddr,
        id: SocketId,
        is_due: impl Fn(&Self, u16) -> bool,
    ) -> Result<(), StoreFull> {
        let due: Vec<_> = (self.watches.on(Some(host), id))
            .take_while(|&(_, subject)| target(subject).1 == id)
            .filter(|(watcher, _)| {
                self.sockets
                    .get(watcher)
                    .is_some_and(|socket| is_due(self, socket.saved.port))
            })
            .collect();
        for (watcher, subject) in due {
            if let Subject::Socket { addr, id } = subject {
                self.store.check_room(0, Claim::Ledger)?;
                self.unwatch(watcher, subject);
                self.enqueue_event(watcher, EventRecord::SocketClosed { addr, id });
            }
        }
        Ok(())
    }

    /// Tells every socket that watches `peer`, once.
    pub fn announce(&mut self, peer: IpAddr, event: EventRecord) {
        let hosts = [Some(peer), None].into_iter();
        let mut watchers: Vec<_> = hosts
            .flat_map(|host| self.watches.on(host, SocketId::NONE))
            .map(|(watcher, _)| watcher)
            .collect();
        watchers.sort_unstable();
        watchers.dedup();
        for watcher in watchers {
            self.tell(watcher, event);
        }
    }

    /// Events need no credit, so a peer that flaps could fill the store behind a reader that has
    /// stopped. Past a limit they are left out, and the gap is marked.
    pub fn tell(&mut self, watcher: SocketId, event: EventRecord) {
        let Some(socket) = self
            .sockets
            .get_mut(&watcher)
            .filter(|socket| !socket.saved.closed)
        else {
            return;
        };
        let flooded = socket.saved.inbox.backlog.len()
            > socket.receive_buffer_bytes() + MAX_PORT_CREDIT_BYTES;
        if flooded || self.store.check_room(0, Claim::Ledger).is_err() {
            socket.saved.events_missed = true;
            socket.touch(&mut self.changed);
            self.counters.events_missed += 1;
        } else {
            self.enqueue_event(watcher, event);
        }
    }

    fn enqueue_event(&mut self, watcher: SocketId, event: EventRecord) {
        self.enqueue(
            watcher,
            EVENT_TAG,
            &event.to_bytes::<{ EventRecord::BYTES }>(),
            Body::Bytes(&[]),
            0,
        );
    }

    /// Marks the place where events were left out. The caller has checked the store's room.
    pub(super) fn admit_missed_events(&mut self, id: SocketId) {
        if self
            .sockets
            .get_mut(&id)
            .is_some_and(|socket| std::mem::take(&mut socket.saved.events_missed))
        {
            self.enqueue_event(id, EventRecord::Missed);
        }
    }
}
