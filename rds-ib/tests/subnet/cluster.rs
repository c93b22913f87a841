//! Hosts on memory links, in virtual time. Only a host with a packet or a deadline gets a turn.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use rds_ib::subnet::SubnetEvent;
use rds_ib::{Hca, MemoryPacket, Time};
use rds_proto::cluster::{Group, GroupInfo, Listing, Name, NodeInfo, Query};

use crate::host::Host;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(10, 0, 0, 1).to_bits();
const DELAY: Duration = Duration::from_micros(200);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn addr(host: usize) -> IpAddr {
    Ipv4Addr::from_bits(FIRST_ADDRESS + host as u32).into()
}

/// The host's address on a second network.
pub fn alternate(host: usize) -> IpAddr {
    addr(host + (1 << 16))
}

pub fn index(addr: IpAddr) -> usize {
    match addr {
        IpAddr::V4(addr) => addr.to_bits().wrapping_sub(FIRST_ADDRESS) as usize % (1 << 16),
        IpAddr::V6(_) => usize::MAX,
    }
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn group(text: &str) -> Group {
    text.parse().unwrap()
}

type Observer = Box<dyn FnMut(&Cluster, usize, &SubnetEvent)>;
type Filter = Box<dyn FnMut(usize, usize, &MemoryPacket) -> bool>;

pub struct Cluster {
    pub now: Time,
    pub hosts: Vec<Host>,
    pub loss: f64,
    pub random: fastrand::Rng,
    /// Sees each host's events at the end of the turn that gave them.
    pub observer: Option<Observer>,
    /// Packets for addresses that no host has.
    pub strays: VecDeque<MemoryPacket>,
    filter: Filter,
    in_transit: VecDeque<(Time, MemoryPacket)>,
    agenda: BTreeSet<(Time, usize)>,
    due_at: Vec<Option<Time>>,
}

impl Index<usize> for Cluster {
    type Output = Host;

    fn index(&self, host: usize) -> &Host {
        &self.hosts[host]
    }
}

impl IndexMut<usize> for Cluster {
    /// The host gets a turn, to act on whatever is done to it.
    fn index_mut(&mut self, host: usize) -> &mut Host {
        self.schedule(host, Some(self.now));
        &mut self.hosts[host]
    }
}

impl Cluster {
    /// Hosts that are not yet started, all with the same seeds.
    pub fn new(count: usize, seeds: &[usize]) -> Self {
        let seeds: Vec<_> = seeds.iter().copied().map(addr).collect();
        Self {
            now: Time::ZERO + ms(1_000),
            hosts: (0..count)
                .map(|host| Host::new(addr(host), seeds.clone()))
                .collect(),
            loss: 0.0,
            random: fastrand::Rng::with_seed(1),
            observer: None,
            strays: VecDeque::new(),
            filter: Box::new(|_, _, _| true),
            in_transit: VecDeque::new(),
            agenda: BTreeSet::new(),
            due_at: vec![None; count],
        }
    }

    /// A settled cluster. Host 0 is its seed and its master, and hosts 1 to 3 are the standbys.
    pub fn formed(count: usize) -> Self {
        let mut cluster = Self::new(count, &[0]);
        cluster.start_all();
        cluster.run_until_master(0);
        cluster.run_for(ms(2_000));
        cluster
    }

    pub fn start(&mut self, host: usize) {
        let (now, seed) = (self.now, self.random.u64(..));
        self[host].start(now, seed);
    }

    pub fn start_all(&mut self) {
        (0..self.hosts.len()).for_each(|host| self.start(host));
    }

    /// In silence: nothing answers in its place.
    pub fn kill(&mut self, host: usize) {
        self[host].process = None;
    }

    pub fn stop(&mut self, host: usize) {
        let mut process = self[host].process.take().unwrap();
        process.subnet.stop(self.now, &mut process.hca);
        process.hca.flush(self.now);
        while let Some(packet) = process.hca.link_mut().take_sent() {
            self.carry(packet);
        }
    }

    pub fn pause(&mut self, host: usize) {
        self[host].is_paused = true;
    }

    pub fn resume(&mut self, host: usize) {
        let now = self.now;
        self[host].is_paused = false;
        self[host].subnet_mut().resume(now);
    }

    /// From now on, only packets that `filter` returns true for travel.
    pub fn filter(&mut self, filter: impl FnMut(usize, usize, &MemoryPacket) -> bool + 'static) {
        self.filter = Box::new(filter);
    }

    pub fn split(&mut self, side: impl Fn(usize) -> bool + 'static) {
        self.filter(move |from, to, _| side(from) == side(to));
    }

    pub fn heal(&mut self) {
        self.filter(|_, _, _| true);
    }

    pub fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|&host| self[host].is_running())
    }

    pub fn total(&self, counter: &str) -> u64 {
        self.running().map(|host| self[host].counter(counter)).sum()
    }

    pub fn serves(&self, master: usize, hosts: impl IntoIterator<Item = usize>) -> bool {
        hosts
            .into_iter()
            .all(|host| self[host].master() == Some(addr(master)))
    }

    /// Until `master` serves every running host. Returns how long it took.
    #[track_caller]
    pub fn run_until_master(&mut self, master: usize) -> Duration {
        self.run_until(|cluster| cluster.serves(master, cluster.running()))
    }

    #[track_caller]
    pub fn run_until(&mut self, mut done: impl FnMut(&Self) -> bool) -> Duration {
        let start = self.now;
        // Looking at many hosts after every step would cost more than the steps.
        let interval = ms(self.hosts.len() as u64 / 100);
        while !done(self) {
            let masters = || {
                self.hosts
                    .iter()
                    .take(20)
                    .map(Host::master)
                    .collect::<Vec<_>>()
            };
            assert!(
                self.now - start < ms(30_000),
                "stuck, with masters {:?}",
                masters()
            );
            if !self.step(start + ms(30_000)) {
                self.now = start + ms(30_000);
            }
            if !interval.is_zero() {
                self.run_for(interval);
            }
        }
        self.now - start
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
        self.now = end;
    }

    /// Lets what is under way finish, and forgets the events so far.
    pub fn quiesce(&mut self) {
        self.run_for(ms(50));
        self.hosts.iter_mut().for_each(|host| host.events.clear());
    }

    #[track_caller]
    pub fn ask(&mut self, host: usize, query: Query) -> Listing {
        let id = self[host].subnet_mut().query(query);
        let is_answer =
            |event: &SubnetEvent| matches!(event, SubnetEvent::Answer(to, _) if *to == id);
        let seen = self[host].events.len();
        self.run_until(|cluster| cluster[host].events[seen..].iter().any(is_answer));
        let place = self[host].events.iter().rposition(is_answer).unwrap();
        match self[host].events.remove(place) {
            SubnetEvent::Answer(_, listing) => listing,
            _ => unreachable!(),
        }
    }

    #[track_caller]
    pub fn nodes(&mut self, host: usize) -> Vec<NodeInfo> {
        match self.ask(host, Query::Nodes) {
            Listing::Nodes(nodes) => nodes,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn lids(&mut self, host: usize) -> Vec<u16> {
        self.nodes(host)
            .iter()
            .flat_map(|node| &node.ports)
            .map(|port| port.lid)
            .collect()
    }

    #[track_caller]
    pub fn groups(&mut self, host: usize) -> Vec<GroupInfo> {
        match self.ask(host, Query::Groups) {
            Listing::Groups(groups) => groups,
            other => panic!("{other:?}"),
        }
    }

    fn schedule(&mut self, host: usize, at: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.due_at[host], at) {
            self.agenda.remove(&(old, host));
        }
        self.agenda.extend(at.map(|at| (at, host)));
    }

    fn step(&mut self, end: Time) -> bool {
        let arrival = self.in_transit.front().map(|&(at, _)| at);
        let next = arrival
            .into_iter()
            .chain(self.agenda.first().map(|&(at, _)| at))
            .min();
        let Some(next) = next.filter(|&next| next <= end) else {
            return false;
        };
        self.now = next.max(self.now);
        while let Some((_, packet)) = self.in_transit.pop_front_if(|(at, _)| *at <= self.now) {
            let to = index(packet.to.ip());
            if to >= self.hosts.len() {
                self.strays.truncate(1_000);
                self.strays.push_back(packet);
            } else if let Some(process) = &mut self[to].process {
                process.hca.link_mut().deliver(packet);
                self.hosts[to].packets_received += 1;
            }
        }
        while let Some(&(_, host)) = self.agenda.first().filter(|(at, _)| *at <= self.now) {
            if self[host].is_running() {
                self.turn(host);
            }
            // A turn takes time, so that a host that spins runs out of it.
            let earliest = self.now + Duration::from_micros(10);
            self.schedule(host, self[host].next_deadline().map(|at| at.max(earliest)));
        }
        true
    }

    fn turn(&mut self, host: usize) {
        let seen = self[host].events.len();
        self.hosts[host].turn(self.now);
        if let Some(mut observer) = self.observer.take() {
            self[host].events[seen..]
                .iter()
                .for_each(|event| observer(self, host, event));
            self.observer = Some(observer);
        }
        while let Some(packet) = self.hosts[host]
            .process
            .as_mut()
            .and_then(|it| it.hca.link_mut().take_sent())
        {
            self.carry(packet);
        }
    }

    pub fn carry(&mut self, packet: MemoryPacket) {
        let (from, to) = (index(packet.from.ip()), index(packet.to.ip()));
        if (self.filter)(from, to, &packet) && self.random.f64() >= self.loss {
            self.in_transit.push_back((self.now + DELAY, packet));
        }
    }
}
