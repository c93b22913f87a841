//! Rates and their history, from the differences between samples. It reads no clock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;

use crate::commands::info::view::{Node, Session, Socket, State};
use crate::counters::drops::is_drop;

/// The samples kept for the host and for each row: a graph's width on a terminal of 500 columns.
pub const HISTORY_SAMPLES: usize = 128;

/// The fates of datagrams from this host that were not delivered.
const FAILURES: [&str; 5] = [
    "datagrams_refused",
    "datagrams_cancelled",
    "datagrams_expired",
    "datagrams_unknown",
    "datagrams_skipped",
];

/// What each of four graphs shows of one sample. Bytes out and in come first.
pub type Point = [f32; 4];

/// One entry for each interval, the newest first. It is `None` where no rate is known.
#[derive(Debug, Default)]
pub struct History(VecDeque<Option<Point>>);

impl History {
    fn push(&mut self, missed: usize, point: Option<Point>) {
        for entry in std::iter::repeat_n(None, missed).chain([point]) {
            self.0.truncate(HISTORY_SAMPLES - 1);
            self.0.push_front(entry);
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = Option<Point>> {
        self.0.iter().copied()
    }
}

/// What lies between two samples.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    seconds: f64,
    /// Intervals that brought no sample.
    missed: usize,
    /// Whether one daemon gave both, so that their counts may be compared.
    is_unbroken: bool,
}

impl Span {
    fn new(before: &Node, now: &Node, elapsed: Duration, interval: Duration) -> Self {
        // The incarnation outlives a restart that keeps the state, but the uptime does not. It is in
        // whole seconds, and was read a moment before the sample came.
        let least_uptime = before.uptime_seconds + elapsed.as_secs().saturating_sub(1);
        let intervals = elapsed.div_duration_f64(interval).round() as usize;
        Self {
            seconds: elapsed.as_secs_f64(),
            missed: intervals.saturating_sub(1).min(HISTORY_SAMPLES),
            is_unbroken: now.incarnation == before.incarnation
                && now.uptime_seconds >= least_uptime
                && !elapsed.is_zero(),
        }
    }

    /// A count that has gone back tells nothing of how far it has come since.
    fn rate(self, before: u64, now: u64) -> f64 {
        now.saturating_sub(before) as f64 / self.seconds
    }
}

/// What a table has a row for.
pub trait Subject {
    type Rates: Copy + Serialize + std::fmt::Debug;

    /// The same from one sample to the next, and never another's.
    fn id(&self) -> String;
    fn rates(&self, before: &Self, span: Span) -> Self::Rates;
    fn point(&self, rates: Self::Rates) -> Point;
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PeerRates {
    pub sent_bytes_per_s: f64,
    pub received_bytes_per_s: f64,
    pub retransmissions_per_s: f64,
    /// A port of the peer's that has taken nothing all this time, though senders here wait for it.
    #[serde(skip)]
    pub stuck_port: Option<u16>,
}

impl Subject for Session {
    type Rates = PeerRates;

    fn id(&self) -> String {
        self.peer.to_string()
    }

    fn rates(&self, before: &Self, span: Span) -> PeerRates {
        // Each connection counts its own retransmissions.
        let is_same_connection = self.connections == before.connections;
        let resent_before = before.retransmissions * u64::from(is_same_connection);
        let stuck = (self.held_ports.iter()).find(|held| before.held_ports.contains(held));
        PeerRates {
            stuck_port: stuck.filter(|_| self.state == State::Up).map(|it| it.port),
            sent_bytes_per_s: span.rate(before.sent_bytes, self.sent_bytes),
            received_bytes_per_s: span.rate(before.received_bytes, self.received_bytes),
            retransmissions_per_s: span.rate(resent_before, self.retransmissions),
        }
    }

    fn point(&self, rates: PeerRates) -> Point {
        [
            rates.sent_bytes_per_s as f32,
            rates.received_bytes_per_s as f32,
            rates.retransmissions_per_s as f32,
            self.rtt_us as f32,
        ]
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SocketRates {
    pub sent_bytes_per_s: f64,
    pub received_bytes_per_s: f64,
    pub datagrams_sent_per_s: f64,
    pub datagrams_received_per_s: f64,
}

impl Subject for Socket {
    type Rates = SocketRates;

    fn id(&self) -> String {
        self.id.clone()
    }

    fn rates(&self, before: &Self, span: Span) -> SocketRates {
        SocketRates {
            sent_bytes_per_s: span.rate(before.sent_bytes, self.sent_bytes),
            received_bytes_per_s: span.rate(before.received_bytes, self.received_bytes),
            datagrams_sent_per_s: span.rate(before.datagrams_sent, self.datagrams_sent),
            datagrams_received_per_s: span.rate(before.datagrams_received, self.datagrams_received),
        }
    }

    fn point(&self, rates: SocketRates) -> Point {
        [
            rates.sent_bytes_per_s as f32,
            rates.received_bytes_per_s as f32,
            (rates.datagrams_sent_per_s + rates.datagrams_received_per_s) as f32,
            self.receive_queue_bytes as f32,
        ]
    }
}

#[derive(Debug, Serialize)]
pub struct Row<T: Subject> {
    #[serde(flatten)]
    pub item: T,
    /// `None` at its first sample, and at a new daemon's.
    pub rates: Option<T::Rates>,
    #[serde(skip)]
    pub history: History,
    #[serde(skip)]
    pub id: String,
}

impl Row<Session> {
    pub fn stuck_port(&self) -> Option<u16> {
        self.rates?.stuck_port
    }
}

/// A row for each of `items`, which carries on the one that it had `before`. The other rows end.
fn follow<T: Subject>(items: Vec<T>, before: Vec<Row<T>>, span: Option<Span>) -> Vec<Row<T>> {
    let mut before: HashMap<_, _> = (before
        .into_iter()
        .map(|row| (row.id, (row.item, row.history))))
    .collect();
    let row = |item: T| {
        let id = item.id();
        let (earlier, history) = before.remove(&id).unzip();
        let unbroken = span.filter(|span| span.is_unbroken);
        let rates = (earlier.zip(unbroken)).map(|(earlier, span)| item.rates(&earlier, span));
        let missed = span.filter(|_| history.is_some()).map(|span| span.missed);
        let mut history = history.unwrap_or_default();
        history.push(missed.unwrap_or(0), rates.map(|rates| item.point(rates)));
        Row {
            item,
            rates,
            history,
            id,
        }
    };
    items.into_iter().map(row).collect()
}

#[derive(Debug, Serialize)]
pub struct HostRates {
    /// Over all sessions.
    #[serde(flatten)]
    pub network: PeerRates,
    pub datagrams_sent_per_s: f64,
    pub datagrams_received_per_s: f64,
    pub datagrams_failed_per_s: f64,
    /// By counter, those that rose.
    pub drops_per_s: BTreeMap<String, f64>,
}

impl HostRates {
    fn new(before: &Node, now: &Node, peers: &[Row<Session>], span: Span) -> Self {
        let rate = |name: &str| {
            let count = |node: &Node| node.counters.get(name).copied().unwrap_or(0);
            span.rate(count(before), count(now))
        };
        let mut network = PeerRates::default();
        for peer in peers.iter().filter_map(|peer| peer.rates) {
            network.sent_bytes_per_s += peer.sent_bytes_per_s;
            network.received_bytes_per_s += peer.received_bytes_per_s;
            network.retransmissions_per_s += peer.retransmissions_per_s;
        }
        let drops = now.counters.keys().filter(|name| is_drop(name));
        Self {
            network,
            datagrams_sent_per_s: rate("datagrams_accepted"),
            datagrams_received_per_s: rate("datagrams_delivered"),
            datagrams_failed_per_s: FAILURES.map(rate).iter().sum(),
            drops_per_s: (drops.map(|name| (name.clone(), rate(name))))
                .filter(|&(_, rate)| rate > 0.0)
                .collect(),
        }
    }

    fn point(&self, peers: &[Row<Session>]) -> Point {
        let up = peers.iter().filter(|peer| peer.item.state == State::Up);
        [
            self.network.sent_bytes_per_s as f32,
            self.network.received_bytes_per_s as f32,
            (self.datagrams_sent_per_s + self.datagrams_received_per_s) as f32,
            up.map(|peer| peer.item.rtt_us).max().unwrap_or(0) as f32,
        ]
    }
}

#[derive(Debug)]
pub struct Model {
    /// Its sessions and sockets have moved to the rows.
    pub node: Node,
    pub peers: Vec<Row<Session>>,
    pub sockets: Vec<Row<Socket>>,
    pub rates: Option<HostRates>,
    pub history: History,
    seconds: f64,
}

/// One line of JSON. Its field names are a promise.
#[derive(Debug, Serialize)]
pub struct Report<'a> {
    addr: IpAddr,
    uptime_seconds: u64,
    seconds: f64,
    rates: Option<&'a HostRates>,
    sessions: Vec<&'a Row<Session>>,
    sockets: Vec<&'a Row<Socket>>,
    hidden_sockets: u64,
}

impl Model {
    /// The model that follows `before`, given a sample that is `elapsed` later.
    pub fn new(
        mut node: Node,
        before: Option<Self>,
        elapsed: Duration,
        interval: Duration,
    ) -> Self {
        let (earlier, peers, sockets, mut history) = match before {
            Some(it) if it.node.addr == node.addr => {
                (Some(it.node), it.peers, it.sockets, it.history)
            }
            _ => Default::default(),
        };
        let span = (earlier.as_ref()).map(|earlier| Span::new(earlier, &node, elapsed, interval));
        let peers = follow(mem::take(&mut node.sessions), peers, span);
        let sockets = follow(mem::take(&mut node.sockets), sockets, span);
        let rates = (earlier.zip(span.filter(|span| span.is_unbroken)))
            .map(|(earlier, span)| HostRates::new(&earlier, &node, &peers, span));
        let point = rates.as_ref().map(|rates| rates.point(&peers));
        history.push(span.map_or(0, |span| span.missed), point);
        Self {
            node,
            peers,
            sockets,
            rates,
            history,
            seconds: elapsed.as_secs_f64(),
        }
    }

    pub fn report<'a>(
        &'a self,
        sessions: Vec<&'a Row<Session>>,
        sockets: Vec<&'a Row<Socket>>,
    ) -> Report<'a> {
        Report {
            addr: self.node.addr,
            uptime_seconds: self.node.uptime_seconds,
            seconds: self.seconds,
            rates: self.rates.as_ref(),
            sessions,
            sockets,
            hidden_sockets: self.node.hidden_sockets,
        }
    }
}
