//! The referee. It hears what every application does and sees, and knows nothing of the daemons.
//!
//! It panics as soon as what they see breaks a promise. What can be judged only once all has drained
//! is in [`audit`].

mod audit;
mod directory;
mod events;
mod groups;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rds_ib::Time;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::{Fate, PING_PORT, Refusal, SocketId};
use rds_proto::local::question::Holding;
use rds_proto::local::record::Terms;
use rds_sock::{DatagramId, Report};

use self::directory::{Notices, Tenure};
use self::events::Watcher;
use self::groups::{Copies, Groups};
use crate::network::{host_at, network_at};
use crate::{ClientId, Setup, Tally, payload};

#[derive(Debug)]
struct Datagram {
    /// How many the whole cluster had accepted before it: the ledger's clock.
    serial: u64,
    sequence: u64,
    len: usize,
    terms: Terms,
    cancelled: bool,
    /// A flush has covered it, so no report may follow.
    flushed: bool,
    arrived: bool,
    /// It may have been in a queue that was discarded where the ledger could not look.
    maybe_discarded: bool,
    report: Option<Fate>,
    /// For a group's datagram, this takes the place of the last three.
    copies: Copies,
}

/// What one socket sent to one destination.
#[derive(Debug)]
struct Stream {
    from: ClientId,
    to: SocketAddr,
    datagrams: Vec<Datagram>,
    /// One past the last numbered datagram to arrive.
    next: usize,
    /// How many too short for a number arrived, by the value that `next` had.
    unnumbered: BTreeMap<usize, usize>,
}

/// What can have become of the failures that a socket was not told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Its daemon closed it with its ring drained, and counts them.
    Orderly,
    /// It was not attached at the end, its ring was never drained, or its host then lost its state.
    Abrupt,
}

#[derive(Debug)]
struct Socket {
    addr: SocketAddr,
    id: SocketId,
    /// The ledger's clock when it got its id.
    bound_at: u64,
    open: bool,
    parting: Option<Parting>,
    has_short_linger: bool,
    watcher: Watcher,
    /// None once it has ended a subscription.
    notices: Option<Notices>,
}

#[derive(Debug, Default)]
pub struct Ledger {
    sockets: Vec<Socket>,
    /// Each id's socket, and the life of its host in which it was given out.
    ids: BTreeMap<SocketId, (ClientId, u32)>,
    streams: Vec<Stream>,
    stream_of: BTreeMap<(ClientId, SocketAddr), usize>,
    /// The owner of the source port whose datagram was the last to arrive, by source and destination.
    last_owner: BTreeMap<(SocketAddr, SocketAddr), ClientId>,
    /// Pings that have had no answer, by source and destination.
    pings: BTreeMap<(SocketAddr, SocketAddr), u64>,
    /// How many times each host has lost its state.
    lives: Vec<u32>,
    /// The host of each daemon that has been killed.
    killed: Vec<usize>,
    tenures: BTreeMap<Holding, BTreeMap<ClientId, Tenure>>,
    groups: Groups,
    /// See [`Setup::calm`].
    is_calm: bool,
    is_linux: bool,
    store_bytes: u64,
    accepted: u64,
    /// The kinds of news that clients have had.
    pub tally: Tally,
}

impl Ledger {
    pub fn new(setup: &Setup) -> Self {
        Self {
            lives: vec![0; setup.hosts],
            is_calm: setup.calm,
            is_linux: setup.linux,
            // Under a small quota, a datagram's copies get only as much as in a store of this size.
            store_bytes: (setup.memory_quota)
                .map_or(u64::MAX, |_| 16 << 20)
                .min(setup.store_bytes),
            ..Self::default()
        }
    }

    pub fn accepted(&self) -> u64 {
        self.accepted
    }

    pub fn bind(&mut self, client: ClientId, id: SocketId, addr: SocketAddr) {
        self.sockets.push(Socket {
            addr,
            id,
            bound_at: self.accepted,
            open: true,
            parting: None,
            has_short_linger: false,
            watcher: Watcher::default(),
            notices: Some(Notices::default()),
        });
        self.name(client, id);
    }

    /// The socket has a new id, and its port from now on.
    pub fn name(&mut self, client: ClientId, id: SocketId) {
        let socket = &mut self.sockets[client.0];
        (socket.id, socket.bound_at) = (id, self.accepted);
        let life = self.lives[host_at(socket.addr.ip())];
        let earlier = self.ids.insert(id, (client, life));
        assert_eq!(earlier, None, "socket id {id} was given out twice");
    }

    /// The socket's application lives on, but its id, its port and its watches are lost.
    pub fn strand(&mut self, client: ClientId) {
        self.discard_unseen(self.sockets[client.0].addr);
        let socket = &mut self.sockets[client.0];
        (socket.id, socket.bound_at) = (SocketId::NONE, u64::MAX);
        socket.watcher.has_gaps = true;
    }

    /// The application began to close its socket, or died.
    pub fn close(&mut self, client: ClientId) {
        self.sockets[client.0].open = false;
        self.end_tenures(client);
    }

    pub fn shorten_linger(&mut self, client: ClientId) {
        self.sockets[client.0].has_short_linger = true;
    }

    pub fn kill(&mut self, host: usize) {
        self.killed.push(host);
    }

    fn host_of(&self, client: ClientId) -> usize {
        host_at(self.sockets[client.0].addr.ip())
    }

    /// The socket will be told nothing more.
    pub fn part(&mut self, client: ClientId, parting: Parting) {
        self.close(client);
        self.sockets[client.0].parting = Some(parting);
    }

    /// Some of the queue at `addr` was discarded without passing through a ring.
    pub fn discard_unseen(&mut self, addr: SocketAddr) {
        for stream in self.streams.iter_mut().filter(|stream| stream.to == addr) {
            for datagram in &mut stream.datagrams[stream.next..] {
                datagram.maybe_discarded = true;
            }
        }
    }

    pub fn lose_state(&mut self, host: usize) {
        self.lives[host] += 1;
        for socket in &mut self.sockets {
            if host_at(socket.addr.ip()) == host && socket.parting.is_some() {
                socket.parting = Some(Parting::Abrupt);
            }
        }
    }

    /// Returns the numbers of the datagram's stream, and of the datagram within it.
    pub fn accept(
        &mut self,
        now: Time,
        from: ClientId,
        id: DatagramId,
        len: usize,
        terms: Terms,
    ) -> (usize, usize) {
        let to = id.destination();
        let index = *self.stream_of.entry((from, to)).or_insert_with(|| {
            self.streams.push(Stream {
                from,
                to,
                datagrams: Vec::new(),
                next: 0,
                unnumbered: BTreeMap::new(),
            });
            self.streams.len() - 1
        });
        let datagrams = &mut self.streams[index].datagrams;
        assert!(
            (datagrams.last()).is_none_or(|last| last.sequence < id.sequence()),
            "{from:?} was given {id:?}, which does not rise"
        );
        datagrams.push(Datagram {
            serial: self.accepted,
            sequence: id.sequence(),
            len,
            terms,
            cancelled: false,
            flushed: false,
            arrived: false,
            maybe_discarded: false,
            report: None,
            copies: Copies::default(),
        });
        self.accepted += 1;
        let number = datagrams.len() - 1;
        if let Some(group) = Mgid::at(to) {
            self.fan_out(now, index, group.into());
        } else if to.port() == PING_PORT {
            let source = self.sockets[from.0].addr;
            *self.pings.entry((source, to)).or_default() += 1;
        }
        (index, number)
    }

    /// What `from` has sent, to one destination or to all.
    fn sent_by(
        &mut self,
        from: ClientId,
        only: Option<SocketAddr>,
    ) -> impl Iterator<Item = &mut Datagram> {
        (self.streams.iter_mut())
            .filter(move |stream| stream.from == from && only.is_none_or(|to| to == stream.to))
            .flat_map(|stream| &mut stream.datagrams)
    }

    pub fn cancel(&mut self, from: ClientId, only: Option<SocketAddr>) {
        for datagram in self.sent_by(from, only) {
            datagram.cancelled = true;
        }
    }

    /// A flush returned that began when the cluster had accepted `covers` datagrams.
    pub fn flushed(&mut self, from: ClientId, only: Option<SocketAddr>, covers: u64) {
        for datagram in self.sent_by(from, only) {
            datagram.flushed |= datagram.serial < covers;
        }
    }

    /// Finds the stream that an arrival belongs to, and checks its bytes and its place among events.
    fn identify(
        &mut self,
        receiver: ClientId,
        (from, id): (SocketAddr, SocketId),
        to: SocketAddr,
        bytes: &[u8],
    ) -> usize {
        // Linux's dialect carries no ids, so there no port is bound twice.
        let by_addr = || {
            self.ids
                .values()
                .find(|(sender, _)| self.sockets[sender.0].addr == from)
        };
        let sender = if self.is_linux {
            by_addr()
        } else {
            self.ids.get(&id)
        };
        let known = sender.and_then(|&(sender, life)| {
            let index = *self.stream_of.get(&(sender, to))?;
            (self.sockets[sender.0].addr == from).then_some((life, index))
        });
        let Some((life, index)) = known else {
            panic!("P1: {to} got a datagram from {from} ({id}), which sent it none");
        };
        assert!(
            payload::is_intact(index, bytes),
            "P1: a datagram from {from} to {to} arrived damaged"
        );
        (self.sockets[receiver.0].watcher).check_datagram(from, id, life);
        index
    }

    /// A datagram was found in the queue of `receiver`.
    pub fn arrive(&mut self, receiver: ClientId, (from, id): (SocketAddr, SocketId), bytes: &[u8]) {
        let to = self.sockets[receiver.0].addr;
        if from.port() == PING_PORT {
            let unanswered = self.pings.entry((to, from)).or_default();
            assert!(
                *unanswered > 0 && bytes.is_empty() && id == SocketId::NONE,
                "P1: {to} got an answer from {from} that no ping asked for"
            );
            return *unanswered -= 1;
        }
        let index = self.identify(receiver, (from, id), to, bytes);
        let sender = self.streams[index].from;
        assert!(
            self.last_owner.insert((from, to), sender) <= Some(sender),
            "P2: {to} got a datagram of an earlier owner of {from} after a later owner's"
        );

        let stream = &mut self.streams[index];
        let Some(number) = payload::number(bytes) else {
            return *stream.unnumbered.entry(stream.next).or_default() += 1;
        };
        let datagram = &mut stream.datagrams[number];
        let pinned_to = self.ids.get(&datagram.terms.pin).map(|&(owner, _)| owner);
        let wrong = match datagram.report {
            _ if datagram.arrived => "P1: delivered twice",
            _ if datagram.len != bytes.len() => "P1: delivered with the wrong length",
            _ if number < stream.next => "P2: delivered after a successor",
            _ if pinned_to.is_some_and(|owner| owner != receiver) => "delivered against its pin",
            Some(fate) if fate != Fate::Unknown => "P1: delivered after a report that it never is",
            _ => {
                datagram.arrived = true;
                return stream.next = number + 1;
            }
        };
        stream.condemn(number, wrong);
    }

    pub fn report(&mut self, now: Time, from: ClientId, report: &Report) {
        let (to, fate) = (report.destination(), report.fate());
        let by_pin = fate == Fate::Refused(Refusal::OtherSocket);
        self.tally.add("refused_by_pin", by_pin.into());
        for id in report.ids() {
            let found = self.stream_of.get(&(from, to)).and_then(|&index| {
                let datagrams = &self.streams[index].datagrams;
                let number = datagrams.binary_search_by_key(&id.sequence(), |sent| sent.sequence);
                Some((index, number.ok()?))
            });
            let Some((index, number)) = found else {
                panic!("P1: {from:?} was told of what it never sent: {report}");
            };
            if Mgid::at(to).is_some() {
                self.report_copy(now, index, number, report);
                continue;
            }
            let stream = &self.streams[index];
            let datagram = &stream.datagrams[number];
            let wrong = if datagram.report.is_some() {
                "P1: reported twice"
            } else if datagram.flushed {
                "reported after a flush that covered it"
            } else if datagram.arrived && fate != Fate::Unknown {
                "P1: delivered, and reported as never delivered"
            } else if !self.has_cause(now, stream, datagram, fate) {
                "P1: reported without cause"
            } else {
                self.streams[index].datagrams[number].report = Some(fate);
                continue;
            };
            stream.condemn(number, &format!("{wrong} ({fate})"));
        }
    }

    fn has_cause(&self, now: Time, stream: &Stream, datagram: &Datagram, fate: Fate) -> bool {
        let expired = datagram.terms.deadline <= now.as_nanos();
        // The socket that has had the port ever since the datagram was sent.
        let steady_owner = || {
            (self.sockets.iter()).find(|socket| {
                socket.addr == stream.to && socket.open && socket.bound_at <= datagram.serial
            })
        };
        let ends = [self.sockets[stream.from.0].addr, stream.to];
        match fate {
            Fate::Cancelled => datagram.cancelled,
            Fate::Expired => expired,
            Fate::Unknown => {
                let state_lost = ends.iter().any(|end| self.lives[host_at(end.ip())] > 0);
                datagram.cancelled || expired || state_lost
            }
            Fate::Refused(Refusal::TooManyPings) => stream.to.port() == PING_PORT,
            Fate::Refused(Refusal::AlternateAddress) => network_at(stream.to.ip()) > 0,
            Fate::Refused(Refusal::NoSocket) => {
                stream.to.port() != PING_PORT && steady_owner().is_none()
            }
            Fate::Refused(Refusal::OtherSocket) => {
                let pin = datagram.terms.pin;
                pin != SocketId::NONE && steady_owner().is_none_or(|owner| owner.id != pin)
            }
            _ => false,
        }
    }
}

impl Stream {
    fn condemn(&self, number: usize, wrong: &str) -> ! {
        let (from, to, datagram) = (self.from, self.to, &self.datagrams[number]);
        panic!("{wrong}: number {number} from {from:?} to {to}, {datagram:?}");
    }
}
