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

#[derive(Debug)]
pub struct Network {
    pub conditions: Conditions,
    /// How many packets hosts have sent.
    pub packets: u64,
    pub(crate) tally: Tally,
    latency: Duration,
    /// From which host to which nothing passes.
    cuts: BTreeSet<(usize, usize)>,
    /// When each host's bottleneck will have sent what it holds.
    busy_until: Vec<Time>,
    /// The arrivals by time, then by order of sending.
    in_flight: BTreeMap<(Time, u64), MemoryPacket>,
    launched: u64,
    random: fastrand::Rng,
}

pub(crate) fn address_of(host: usize, ipv6: bool) -> IpAddr {
    let last = u8::try_from(host + 1).expect("a cluster fits in one subnet");
    if ipv6 {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last.into()).into()
    } else {
        Ipv4Addr::new(192, 0, 2, last).into()
    }
}

pub(crate) fn host_at(addr: IpAddr) -> usize {
    let last = match addr {
        IpAddr::V4(addr) => addr.octets()[3],
        IpAddr::V6(addr) => addr.octets()[15],
    };
    usize::from(last) - 1
}

impl Network {
    pub(crate) fn new(hosts: usize, latency: Duration, random: fastrand::Rng) -> Self {
        Self {
            conditions: Conditions::default(),
            packets: 0,
            tally: Tally::default(),
            latency,
            cuts: BTreeSet::new(),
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

    pub fn heal(&mut self) {
        self.cuts.clear();
        self.conditions = Conditions::default();
    }

    pub(crate) fn send(&mut self, now: Time, mut packet: MemoryPacket) {
        self.packets += 1;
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
        if self.cuts.contains(&(from, to)) {
            return Err("packet_cut_off");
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
