//! Hosts on memory links, in virtual time, with a network between them that a test can spoil.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ib::{ChannelId, Ecn, Entropy, Hca, Keyring, MemoryLink, MemoryPacket, SoftHca, Time};
use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::{Opcode, Packet, Sealed, mad_packet};

use crate::host::{Host, SERVICE, Stream};

pub const A: usize = 0;
pub const B: usize = 1;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

const NETWORKS: [[u8; 3]; 3] = [[192, 0, 2], [198, 51, 100], [203, 0, 113]];

pub fn address(host: usize) -> SocketAddr {
    address_on(host, 0)
}

pub fn address_on(host: usize, network: usize) -> SocketAddr {
    let [a, b, c] = NETWORKS[network];
    ([a, b, c, host as u8 + 1], 16385).into()
}

fn octets(address: IpAddr) -> [u8; 4] {
    match address {
        IpAddr::V4(v4) => v4.octets(),
        IpAddr::V6(_) => panic!("the networks are IPv4"),
    }
}

fn host_at(address: SocketAddr) -> usize {
    usize::from(octets(address.ip())[3]) - 1
}

pub fn network_of(address: IpAddr) -> usize {
    NETWORKS
        .iter()
        .position(|prefix| octets(address).starts_with(prefix))
        .unwrap()
}

pub fn cm_message(packet: &MemoryPacket) -> Option<CmMessage> {
    match Packet::parse(&packet.bytes) {
        Ok(Packet::Mad(mad)) => CmMessage::parse(mad).ok(),
        _ => None,
    }
}

/// Changes a packet's CM message, if it has one.
pub fn rewrite(packet: &mut MemoryPacket, change: impl FnOnce(&mut CmMessage)) {
    if let Some(mut message) = cm_message(packet) {
        change(&mut message);
        packet.bytes = mad_packet(&message.to_bytes()).into();
    }
}

pub fn kind(packet: &MemoryPacket) -> &'static str {
    match Sealed::parse(&mut packet.bytes.clone()) {
        Ok(Sealed::Connected(sealed)) if sealed.bth.opcode == Opcode::RC_SEND_ONLY => return "SEND",
        Ok(Sealed::Connected(_)) => return "ACK",
        Ok(Sealed::Reset { .. }) => return "RESET",
        Ok(Sealed::Envelope(_)) => return "ENVELOPE",
        Err(_) => {}
    }
    match (
        Packet::parse(&packet.bytes).unwrap(),
        cm_message(packet).map(|message| message.body),
    ) {
        (
            Packet::Connected {
                message: Some(_), ..
            },
            _,
        ) => "SEND",
        (Packet::Connected { .. }, _) => "ACK",
        (Packet::Reset { .. }, _) => "RESET",
        (Packet::Mad(_), body) => match body.unwrap() {
            CmBody::Request(_) => "REQ",
            CmBody::Wait { .. } => "MRA",
            CmBody::Challenge { .. } => "COOKIE",
            CmBody::Reject(_) => "REJ",
            CmBody::Reply(_) => "REP",
            CmBody::ReadyToUse => "RTU",
            CmBody::DisconnectRequest { .. } => "DREQ",
            CmBody::DisconnectReply => "DREP",
            CmBody::Lookup(_) => "SIDR_REQ",
            CmBody::LookupReply(_) => "SIDR_REP",
            CmBody::LoadPath(_) => "LAP",
            CmBody::PathResponse(_) => "APR",
        },
    }
}

/// A slow hop in front of host B.
#[derive(Clone, Copy)]
pub struct Bottleneck {
    pub bytes_per_second: f64,
    pub queue: Duration,
    pub marks_above: Option<Duration>,
}

/// Chances are for each packet, in both directions.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub corruption: f64,
    pub jitter: Duration,
    pub bottleneck: Option<Bottleneck>,
}

type Filter = Box<dyn FnMut(&mut MemoryPacket) -> bool>;

pub struct Network {
    pub now: Time,
    pub hosts: Vec<Host<MemoryLink>>,
    pub delay: Duration,
    pub faults: Faults,
    /// A host whose process is stopped.
    pub paused: Option<usize>,
    /// The first packets sent since the last `trace`.
    pub log: Vec<MemoryPacket>,
    /// Whether the bottleneck is host A's own interface, whose queue A can see.
    pub bottleneck_is_in_a: bool,
    pub overflows: u64,
    pub turns: u64,
    /// Whether packets cross from one network to another.
    pub routed: bool,
    /// Each host's addresses.
    ports: Vec<Vec<SocketAddr>>,
    keys: Vec<Option<Keyring>>,
    filter: Filter,
    in_transit: BTreeMap<(Time, u64), MemoryPacket>,
    serial: u64,
    bottleneck_free_at: Time,
    crossing: VecDeque<(Time, usize)>,
    random: fastrand::Rng,
}

impl Network {
    pub fn new(hosts: usize, seed: u64) -> Self {
        Self::on_networks(&vec![&[0][..]; hosts], seed)
    }

    /// A host for each list, with a port on each of those networks.
    pub fn on_networks(hosts: &[&[usize]], seed: u64) -> Self {
        let ports = |host: usize| hosts[host].iter().map(|&on| address_on(host, on)).collect();
        let mut network = Self {
            now: Time::ZERO + ms(1_000),
            hosts: Vec::new(),
            delay: Duration::from_micros(50),
            faults: Faults::default(),
            paused: None,
            log: Vec::new(),
            bottleneck_is_in_a: false,
            overflows: 0,
            turns: 0,
            routed: false,
            ports: (0..hosts.len()).map(ports).collect(),
            keys: vec![None; hosts.len()],
            filter: Box::new(|_| true),
            in_transit: BTreeMap::new(),
            serial: 0,
            bottleneck_free_at: Time::ZERO,
            crossing: VecDeque::new(),
            random: fastrand::Rng::with_seed(seed),
        };
        network.hosts = (0..hosts.len()).map(|host| network.boot(host)).collect();
        network
    }

    /// Restarts each host with its keys.
    pub fn with_keys(mut self, keys: impl IntoIterator<Item = Option<Keyring>>) -> Self {
        self.keys = keys.into_iter().collect();
        (0..self.hosts.len()).for_each(|host| self.restart(host));
        self
    }

    pub fn pair() -> Self {
        Self::new(2, 1)
    }

    /// Two hosts, and the two ends of a channel from A to B.
    pub fn connected() -> (Self, ChannelId, ChannelId) {
        let mut network = Self::pair();
        let (a, b) = network.connect(A, B);
        (network, a, b)
    }

    fn boot(&mut self, host: usize) -> Host<MemoryLink> {
        let link = MemoryLink::with_ports(&self.ports[host], 1500);
        let seed = self.random.u64(..);
        let hca = SoftHca::with_ports(link, &self.ports[host], seed);
        Host::new(hca.with_secrets(self.keys[host].clone(), Entropy::predictable(!seed)))
    }

    pub fn identity(&self, host: usize) -> IpAddr {
        self.ports[host][0].ip()
    }

    /// Takes a port's link and routes down or up, and tells the adapter.
    pub fn set_link(&mut self, host: usize, port: usize, up: bool) {
        let hca = &mut self.hosts[host].hca;
        hca.link_mut().set_port_routes(port, up);
        hca.set_port_up(self.now, port, up);
    }

    pub fn restart(&mut self, host: usize) {
        self.hosts[host] = self.boot(host);
    }

    pub fn open(&mut self, from: usize, to: usize) -> ChannelId {
        let node = self.identity(to);
        self.hosts[from].open(self.now, node, SERVICE)
    }

    pub fn connect(&mut self, from: usize, to: usize) -> (ChannelId, ChannelId) {
        let near = self.open(from, to);
        self.run_until(|net| net.stream(from, near).established);
        let far = self.last_request(to);
        self.run_until(|net| net.stream(to, far).established);
        self.log.clear();
        (near, far)
    }

    pub fn last_request(&self, host: usize) -> ChannelId {
        self.hosts[host].requests.last().unwrap().0
    }

    pub fn stream(&self, host: usize, channel: ChannelId) -> &Stream {
        &self.hosts[host].streams[&channel]
    }

    /// From now on, only packets that `filter` returns true for travel.
    pub fn filter(&mut self, filter: impl FnMut(&mut MemoryPacket) -> bool + 'static) {
        self.filter = Box::new(filter);
    }

    pub fn drop_first(&mut self, wanted: &'static str) {
        let mut dropped = false;
        self.filter(move |packet| kind(packet) != wanted || std::mem::replace(&mut dropped, true));
    }

    /// Hands a packet to its destination, past all faults.
    pub fn inject(&mut self, packet: MemoryPacket) {
        self.hosts[host_at(packet.to)]
            .hca
            .link_mut()
            .deliver(packet);
    }

    /// What was sent since the last call, lost or not: `REQ>` from A, `<REP` to it.
    pub fn trace(&mut self) -> String {
        let words = self.log.drain(..).map(|packet| match host_at(packet.from) {
            A => format!("{}>", kind(&packet)),
            _ => format!("<{}", kind(&packet)),
        });
        words.collect::<Vec<_>>().join(" ")
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(&mut self, mut done: impl FnMut(&Self) -> bool) -> Duration {
        let start = self.now;
        self.turn(true);
        while !done(self) {
            assert!(
                self.step(start + ms(120_000)),
                "stuck after {:?}",
                self.now - start
            );
        }
        self.now - start
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        self.turn(true);
        while self.step(end) {}
        self.now = end;
    }

    /// Runs until no packet travels and no timer is set.
    #[track_caller]
    pub fn settle(&mut self) {
        self.run_until(|net| net.next_time().is_none());
    }

    fn next_time(&self) -> Option<Time> {
        let running = self
            .hosts
            .iter()
            .enumerate()
            .filter(|(host, _)| self.paused != Some(*host));
        let deadlines = running.filter_map(|(_, host)| host.hca.next_deadline());
        deadlines
            .chain(self.in_transit.keys().next().map(|key| key.0))
            .min()
    }

    fn step(&mut self, end: Time) -> bool {
        // A turn takes time, so that a host that spins runs out of it.
        let earliest = self.now + Duration::from_micros(1);
        let Some(next) = self
            .next_time()
            .map(|next| next.max(earliest))
            .filter(|&next| next <= end)
        else {
            return false;
        };
        self.now = next;
        while let Some(entry) = self
            .in_transit
            .first_entry()
            .filter(|entry| entry.key().0 <= next)
        {
            let packet = entry.remove();
            self.inject(packet);
        }
        self.turn(false);
        true
    }

    fn turn(&mut self, all: bool) {
        if let Some(hop) = self.faults.bottleneck.filter(|_| self.bottleneck_is_in_a) {
            let queued = (self.bottleneck_free_at - self.now).as_secs_f64() * hop.bytes_per_second;
            let own = (queued as usize).saturating_sub(self.cross_traffic_bytes());
            self.hosts[A].hca.link_mut().set_queued_bytes(own);
        }
        for host in 0..self.hosts.len() {
            let due = self.hosts[host]
                .hca
                .next_deadline()
                .is_some_and(|at| at <= self.now);
            if self.paused != Some(host) && (all || due) {
                self.turns += 1;
                self.hosts[host].turn(self.now);
                while let Some(packet) = self.hosts[host].hca.link_mut().take_sent() {
                    self.carry(packet);
                }
            }
        }
    }

    /// Puts another flow's bytes into the bottleneck's queue.
    pub fn cross_traffic(&mut self, bytes: usize) {
        let rate = self.faults.bottleneck.unwrap().bytes_per_second;
        let starts_at = self.bottleneck_free_at.max(self.now);
        self.bottleneck_free_at = starts_at + Duration::from_secs_f64(bytes as f64 / rate);
        self.crossing.push_back((self.bottleneck_free_at, bytes));
    }

    /// How much of that still waits.
    pub fn cross_traffic_bytes(&mut self) -> usize {
        self.crossing.retain(|&(leaves_at, _)| leaves_at > self.now);
        self.crossing.iter().map(|&(_, bytes)| bytes).sum()
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    fn carry(&mut self, mut packet: MemoryPacket) {
        if self.log.len() < 1_000 {
            self.log.push(packet.clone());
        }
        let reachable = self.routed || network_of(packet.from.ip()) == network_of(packet.to.ip());
        if !reachable || !(self.filter)(&mut packet) || self.chance(self.faults.loss) {
            return;
        }
        let mut leaves_at = self.now;
        if let Some(hop) = self.faults.bottleneck.filter(|_| packet.to == address(B)) {
            let wait = self.bottleneck_free_at - self.now;
            if wait > hop.queue {
                self.overflows += 1;
                return;
            }
            if packet.ecn == Ecn::Capable
                && hop.marks_above.is_some_and(|threshold| wait > threshold)
            {
                packet.ecn = Ecn::CongestionExperienced;
            }
            leaves_at = self.now
                + wait
                + Duration::from_secs_f64(packet.ip_bytes() as f64 / hop.bytes_per_second);
            self.bottleneck_free_at = leaves_at;
        }
        if self.chance(self.faults.corruption) {
            let byte = self.random.usize(..packet.bytes.len());
            packet.bytes[byte] ^= 1 << self.random.u8(..8);
        }
        let copy = self.chance(self.faults.duplication).then(|| packet.clone());
        for packet in copy.into_iter().chain([packet]) {
            let jitter = self.faults.jitter.mul_f64(self.random.f64());
            self.serial += 1;
            self.in_transit
                .insert((leaves_at + self.delay + jitter, self.serial), packet);
        }
    }
}
