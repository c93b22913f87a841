//! What happens to packets between hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use rds_ib::{Ecn, MemoryPacket, Time};

use crate::Tally;

/// A slow link, with a queue, in front of each host.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    pub bytes_per_second: u64,
    /// A packet that would wait longer is dropped.
    pub queue: Duration,
    /// Whether one that waits a quarter of that is marked.
    pub ecn: bool,
}

/// The state of every path. Chances are for each packet, from 0 to 1. The default is a good network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub loss: f32,
    pub duplication: f32,
    pub corruption: f32,
    /// The chance that a packet is held back, for up to `straggle`, while others pass it.
    pub reordering: f32,
    pub straggle: Duration,
    /// Beyond the network's own latency.
    pub delay: Duration,
    pub bottleneck: Option<Bottleneck>,
    /// Larger IP packets vanish, and no ICMP says so.
    pub black_hole_above: Option<usize>,
}

/// Which of a link's packets a fault takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    In,
    Out,
    Both,
}

#[derive(Debug)]
pub struct Network {
    pub conditions: Conditions,
    /// How many packets hosts have sent.
    pub packets: u64,
    /// How many each host has sent or been sent.
    pub packets_at: Vec<u64>,
    pub(crate) tally: Tally,
    latency: Duration,
    /// From which host to which nothing passes.
    cuts: BTreeSet<(usize, usize)>,
    /// The hosts on one side of a partition.
    side: BTreeSet<usize>,
    /// The links that are silent, by host and network.
    dark: BTreeMap<(usize, usize), Way>,
    /// When each host's bottleneck will have sent what it holds.
    busy_until: Vec<Time>,
    /// The arrivals by time, then by order of sending.
    in_flight: BTreeMap<(Time, u64), MemoryPacket>,
    launched: u64,
    random: fastrand::Rng,
}

/// Network 0 has the addresses that hosts are known by. No router joins it to network 1.
pub(crate) fn address_of(host: usize, network: usize, ipv6: bool) -> IpAddr {
    let number = u16::try_from(host + 1).expect("a cluster fits in one subnet");
    let ([high, low], network) = (number.to_be_bytes(), network as u8);
    if ipv6 {
        Ipv6Addr::new(0x2001, 0xdb8, 0, network.into(), 0, 0, 0, number).into()
    } else {
        Ipv4Addr::new(198, 18 + network, high, low).into()
    }
}

pub(crate) fn host_at(addr: IpAddr) -> usize {
    let number = match addr {
        IpAddr::V4(addr) => addr.to_bits() as u16,
        IpAddr::V6(addr) => addr.segments()[7],
    };
    usize::from(number) - 1
}

pub(crate) fn network_at(addr: IpAddr) -> usize {
    match addr {
        IpAddr::V4(addr) => usize::from(addr.octets()[1] - 18),
        IpAddr::V6(addr) => addr.segments()[3].into(),
    }
}

impl Network {
    pub(crate) fn new(hosts: usize, latency: Duration, random: fastrand::Rng) -> Self {
        Self {
            conditions: Conditions::default(),
            packets: 0,
            packets_at: vec![0; hosts],
            tally: Tally::default(),
            latency,
            cuts: BTreeSet::new(),
            side: BTreeSet::new(),
            dark: BTreeMap::new(),
            busy_until: vec![Time::ZERO; hosts],
            in_flight: BTreeMap::new(),
            launched: 0,
            random,
        }
    }

    /// Drops what `from` sends to `to`, but not the other way.
    pub fn cut(&mut self, from: usize, to: usize) {
        self.cuts.insert((from, to));
    }

    pub fn mend(&mut self, from: usize, to: usize) {
        self.cuts.remove(&(from, to));
    }

    /// Drops everything to and from `host`.
    pub fn isolate(&mut self, host: usize) {
        let others = 0..self.busy_until.len();
        (self.cuts).extend(others.flat_map(|other| [(host, other), (other, host)]));
    }

    /// Drops everything between these hosts and the others, in place of any earlier split.
    pub fn split(&mut self, side: impl IntoIterator<Item = usize>) {
        self.side = side.into_iter().collect();
    }

    /// Silences the link between a host and one of its networks. Nothing tells the host.
    pub fn darken(&mut self, host: usize, network: usize, way: Way) {
        self.dark.insert((host, network), way);
    }

    pub fn light(&mut self, host: usize, network: usize) {
        self.dark.remove(&(host, network));
    }

    pub fn heal(&mut self) {
        self.side.clear();
        self.dark.clear();
        self.cuts.clear();
        self.conditions = Conditions::default();
    }

    pub(crate) fn send(&mut self, now: Time, mut packet: MemoryPacket) {
        self.packets += 1;
        if host_at(packet.to.ip()) >= self.packets_at.len() {
            // No host has the address.
            return;
        }
        for end in [packet.from, packet.to] {
            self.packets_at[host_at(end.ip())] += 1;
        }
        let left_at = match self.admit(now, &mut packet) {
            Ok(left_at) => left_at,
            Err(cause) => return self.tally.count(cause),
        };
        let conditions = self.conditions;
        let mut at = left_at + self.latency + conditions.delay;
        if !conditions.delay.is_zero() {
            self.tally.count("packet_delayed");
        }
        if self.strikes(conditions.duplication, "packet_duplicated") {
            let later = at + conditions.straggle.mul_f32(self.random.f32_inclusive());
            self.launch(later, packet.clone());
        }
        if self.strikes(conditions.corruption, "packet_corrupted") {
            let index = self.random.usize(..packet.bytes.len());
            if self.random.u8(..4) == 0 {
                packet.bytes.truncate(index);
            } else {
                packet.bytes[index] ^= self.random.u8(1..);
            }
        }
        if self.strikes(conditions.reordering, "packet_reordered") {
            at = at + conditions.straggle.mul_f32(self.random.f32_inclusive());
        }
        self.launch(at, packet);
    }

    /// When the packet leaves the bottleneck, or why it never does.
    fn admit(&mut self, now: Time, packet: &mut MemoryPacket) -> Result<Time, &'static str> {
        let (from, to) = (host_at(packet.from.ip()), host_at(packet.to.ip()));
        let conditions = self.conditions;
        if self.cuts.contains(&(from, to)) || self.side.contains(&from) != self.side.contains(&to) {
            return Err("packet_cut_off");
        }
        let network = network_at(packet.to.ip());
        if network != network_at(packet.from.ip()) {
            return Err("packet_between_networks");
        }
        let stops = |host, spared| {
            self.dark
                .get(&(host, network))
                .is_some_and(|&way| way != spared)
        };
        if stops(from, Way::In) || stops(to, Way::Out) {
            return Err("packet_on_dark_link");
        }
        if (conditions.black_hole_above).is_some_and(|limit| packet.ip_bytes() > limit) {
            return Err("packet_black_holed");
        }
        if conditions.loss > 0.0 && self.random.f32_inclusive() < conditions.loss {
            return Err("packet_lost");
        }
        let Some(bottleneck) = conditions.bottleneck else {
            return Ok(now);
        };
        let wait = self.busy_until[to] - now;
        if wait > bottleneck.queue {
            return Err("packet_overflowed");
        }
        if bottleneck.ecn && wait > bottleneck.queue / 4 {
            packet.ecn = Ecn::CongestionExperienced;
            self.tally.count("packet_marked");
        }
        let nanos = packet.ip_bytes() as u64 * 1_000_000_000 / bottleneck.bytes_per_second;
        self.busy_until[to] = now + wait + Duration::from_nanos(nanos);
        Ok(self.busy_until[to])
    }

    fn strikes(&mut self, chance: f32, fault: &str) -> bool {
        let struck = chance > 0.0 && self.random.f32_inclusive() < chance;
        if struck {
            self.tally.count(fault);
        }
        struck
    }

    fn launch(&mut self, at: Time, packet: MemoryPacket) {
        self.launched += 1;
        self.in_flight.insert((at, self.launched), packet);
    }

    pub(crate) fn next_arrival(&self) -> Option<Time> {
        self.in_flight.first_key_value().map(|(&(at, _), _)| at)
    }

    pub(crate) fn take_arrival(&mut self) -> Option<MemoryPacket> {
        self.in_flight.pop_first().map(|(_, packet)| packet)
    }
}
