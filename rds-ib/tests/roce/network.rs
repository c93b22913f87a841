//! Two hosts, and a seeded network between them that mistreats packets.

use std::collections::BTreeMap;
use std::time::Duration;

use rds_ib::{ChannelId, Hca, MemoryPacket, Time};
use rds_proto::roce::Flow;

use crate::host::*;

pub const IPV4: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.0/24=roce"];
pub const IPV6: [&str; 3] = ["2001:db8::1", "2001:db8::2", "2001:db8::/64=roce"];
const DELAY: Duration = Duration::from_micros(100);
/// A gigabit a second.
const NANOS_PER_BYTE: u64 = 8;

/// The share of packets that meets each fate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub corruption: f64,
    /// Packets that would wait longer than this for the wire are dropped.
    pub queue: Option<Duration>,
}

pub struct Network {
    pub hosts: [Host; 2],
    pub now: Time,
    pub faults: Faults,
    random: fastrand::Rng,
    busy_until: [Time; 2],
    /// By arrival, and then by a serial number; each with its receiver.
    flying: BTreeMap<(Time, u64), (usize, MemoryPacket)>,
    serial: u64,
}

impl Network {
    pub fn new(plan: [&str; 3], mtus: [u32; 2], seed: u64) -> Self {
        Self {
            hosts: [0, 1].map(|at| Host::new(plan[at], mtus[at], &plan[2..], 2 * seed + at as u64)),
            now: Time::ZERO,
            faults: Faults::default(),
            random: fastrand::Rng::with_seed(seed),
            busy_until: [Time::ZERO; 2],
            flying: BTreeMap::new(),
            serial: 0,
        }
    }

    /// Opens a channel from the first host, and returns each host's id for it.
    pub fn open(&mut self) -> [ChannelId; 2] {
        let callee = self.hosts[1].ip;
        self.hosts[0].connect(self.now, callee, SERVICE).unwrap();
        let withheld = self.hosts[1].counter("answers_withheld");
        self.run_until(|[caller, callee]| {
            !caller.seen.is_empty()
                && (!callee.seen.is_empty() || callee.counter("answers_withheld") > withheld)
        });
        let near = self.hosts[0].established();
        if !self.hosts[1].seen.is_empty() {
            return [near, self.hosts[1].established()];
        }
        // A stranger's REP is not repeated. A lost RTU is made good by the first message, as in a session.
        self.hosts[0].stream(near).unsent.push_back(vec![0]);
        self.run_until(|hosts| !hosts[1].seen.is_empty());
        let far = self.hosts[1].established();
        self.run_until(|hosts| hosts[1].stream(far).received.pop().is_some());
        [near, far]
    }

    /// A host gets a turn only for a packet or its deadline, so that a lost wake-up shows.
    #[track_caller]
    pub fn run_until(&mut self, mut done: impl FnMut(&mut [Host; 2]) -> bool) {
        let limit = self.now + Duration::from_secs(60);
        (0..2).for_each(|host| self.work(host));
        while !done(&mut self.hosts) {
            let deadlines = self
                .hosts
                .iter()
                .filter_map(|host| host.hca.next_deadline());
            let arrival = self.flying.first_key_value().map(|(&(at, _), _)| at);
            let next = deadlines.chain(arrival).min().filter(|&at| at < limit);
            self.now = next.expect("it never happened");
            while let Some(entry) = self
                .flying
                .first_entry()
                .filter(|it| it.key().0 <= self.now)
            {
                let (host, packet) = entry.remove();
                self.hosts[host].hca.link_mut().deliver(packet);
            }
            for host in 0..2 {
                if self.hosts[host]
                    .hca
                    .next_deadline()
                    .is_some_and(|at| at <= self.now)
                {
                    self.work(host);
                }
            }
        }
    }

    fn work(&mut self, host: usize) {
        for mut packet in self.hosts[host].work(self.now) {
            let start = self.busy_until[host].max(self.now);
            if self
                .faults
                .queue
                .is_some_and(|most| start - self.now > most)
            {
                continue;
            }
            self.busy_until[host] =
                start + Duration::from_nanos(packet.ip_bytes() as u64 * NANOS_PER_BYTE);
            if self.random.f64() < self.faults.corruption {
                let place = self.random.usize(..packet.bytes.len());
                packet.bytes[place] ^= self.random.u8(1..);
                // IPv4 leaves 16 bits of the ICRC. Between daemons, UDP's checksum is for the rest.
                let (from, to) = (packet.from, packet.to);
                if (Flow { from, to }.verify(&packet.bytes)).is_some_and(|id| usize::from(id) > 64)
                {
                    continue;
                }
            }
            for _ in 0..1 + usize::from(self.random.f64() < self.faults.duplication) {
                let mut at = self.busy_until[host] + DELAY;
                if self.random.f64() < self.faults.reordering {
                    at = at + Duration::from_micros(self.random.u64(..5_000));
                }
                if self.random.f64() >= self.faults.loss {
                    self.serial += 1;
                    self.flying
                        .insert((at, self.serial), (1 - host, packet.clone()));
                }
            }
        }
    }
}
