//! The hosts through which a node can find a master, and how each has answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use super::greeting::Failure;
use super::limits::{MAX_ACQUAINTANCES, MAX_LEADS, MAX_NODES, MAX_REMEMBERED, MAX_SEEDS};
use crate::Time;

#[derive(Clone, Copy, Debug, Default)]
struct Attempt {
    not_before: Time,
    failure: Option<Failure>,
}

#[derive(Debug)]
pub struct Contacts {
    own: Vec<IpAddr>,
    /// By address, so that all nodes try the same ones first. None is this node's.
    seeds: BTreeSet<IpAddr>,
    /// The identities of the contacts that turned out to be alternate addresses.
    identities: BTreeMap<IpAddr, IpAddr>,
    is_seed: bool,
    /// Masters and standbys, the latest first.
    remembered: Vec<IpAddr>,
    acquaintances: VecDeque<IpAddr>,
    /// Hosts that are likely to be master, and so are dialled at once.
    leads: BTreeSet<IpAddr>,
    attempts: BTreeMap<IpAddr, Attempt>,
}

impl Contacts {
    pub fn new(own: Vec<IpAddr>, remembered: Vec<IpAddr>) -> Self {
        Self {
            own,
            seeds: BTreeSet::new(),
            identities: BTreeMap::new(),
            is_seed: false,
            remembered,
            acquaintances: VecDeque::new(),
            leads: BTreeSet::new(),
            attempts: BTreeMap::new(),
        }
    }

    pub fn set_seeds(&mut self, seeds: &[IpAddr]) {
        let (own, others): (BTreeSet<IpAddr>, _) =
            seeds.iter().partition(|seed| self.own.contains(seed));
        self.is_seed = !own.is_empty();
        self.seeds = others.into_iter().take(MAX_SEEDS).collect();
    }

    /// Whether this node is among its own seeds.
    pub fn is_seed(&self) -> bool {
        self.is_seed
    }

    pub fn set_identity(&mut self, alternate: IpAddr, identity: IpAddr) {
        if !self.own.contains(&identity) {
            self.identities.insert(alternate, identity);
        }
        self.identities
            .retain(|host, _| self.seeds.contains(host) || self.acquaintances.contains(host));
        self.add_lead(identity);
    }

    pub fn remembered(&self) -> &[IpAddr] {
        &self.remembered
    }

    /// Takes note of a master and its standbys. Earlier ones stay while there is room.
    pub fn remember(&mut self, line: &[IpAddr]) {
        for host in line.iter().rev() {
            if !self.own.contains(host) && !self.remembered.contains(host) {
                self.remembered.insert(0, *host);
            }
        }
        if self.remembered.len() > MAX_REMEMBERED {
            self.remembered.sort_by_key(|host| !line.contains(host));
            self.remembered.truncate(MAX_REMEMBERED);
        }
    }

    pub fn meet(&mut self, hosts: &[IpAddr]) {
        for host in hosts.iter().filter(|host| !self.own.contains(host)) {
            self.acquaintances.retain(|known| known != host);
            self.acquaintances.push_front(*host);
        }
        self.acquaintances.truncate(MAX_ACQUAINTANCES);
    }

    /// The remembered hosts and the seeds.
    pub fn main(&self) -> impl Iterator<Item = IpAddr> {
        self.remembered.iter().copied().chain(self.seeds())
    }

    /// Up to `count` seeds, from a random place.
    pub fn some_seeds(&self, count: usize, random: &mut fastrand::Rng) -> Vec<IpAddr> {
        let start = random.usize(..=self.seeds.len());
        self.seeds()
            .skip(start)
            .chain(self.seeds().take(start))
            .take(count)
            .collect()
    }

    pub fn seeds(&self) -> impl Iterator<Item = IpAddr> {
        self.seeds.iter().map(|&seed| self.identity(seed))
    }

    fn identity(&self, host: IpAddr) -> IpAddr {
        self.identities.get(&host).copied().unwrap_or(host)
    }

    pub fn acquaintances(&self) -> impl Iterator<Item = IpAddr> {
        self.acquaintances.iter().map(|&host| self.identity(host))
    }

    pub fn add_lead(&mut self, host: IpAddr) {
        if self.leads.len() < MAX_LEADS && !self.own.contains(&host) {
            self.leads.insert(host);
        }
    }

    pub fn has_leads(&self) -> bool {
        !self.leads.is_empty()
    }

    pub fn clear_leads(&mut self) {
        self.leads.clear();
    }

    /// The leads that may be dialled now.
    pub fn take_leads(&mut self, now: Time) -> Vec<IpAddr> {
        let due = self.choose(now, self.leads.iter().copied(), MAX_LEADS);
        self.leads.retain(|host| !due.contains(host));
        due
    }

    /// Up to `count` of `hosts` that may be dialled now, those that have waited longest first.
    pub fn choose(
        &self,
        now: Time,
        hosts: impl Iterator<Item = IpAddr>,
        count: usize,
    ) -> Vec<IpAddr> {
        let mut seen = BTreeSet::new();
        let hosts = hosts.filter(|&host| seen.insert(host));
        let waits = hosts.map(|host| (self.attempt(host).not_before, host));
        let mut due: Vec<_> = waits.filter(|&(not_before, _)| not_before <= now).collect();
        due.sort_by_key(|&(not_before, _)| not_before);
        due.into_iter().take(count).map(|(_, host)| host).collect()
    }

    fn attempt(&self, host: IpAddr) -> Attempt {
        self.attempts.get(&host).copied().unwrap_or_default()
    }

    fn attempt_mut(&mut self, host: IpAddr) -> &mut Attempt {
        // Losing these costs no more than an early dial.
        if self.attempts.len() > 2 * MAX_NODES {
            self.attempts.clear();
        }
        self.attempts.entry(host).or_default()
    }

    pub fn rest(&mut self, host: IpAddr, until: Time) {
        self.attempt_mut(host).not_before = until;
    }

    pub fn set_failure(&mut self, host: IpAddr, failure: Option<Failure>) {
        self.attempt_mut(host).failure = failure;
    }

    /// What is wrong with the first few hosts, in words.
    pub fn explain(&self) -> String {
        const SHOWN: usize = 4;
        let dialled = self
            .attempts
            .iter()
            .filter(|(_, attempt)| attempt.failure.is_some());
        let mut seen = BTreeSet::new();
        let hosts = self.main().chain(dialled.map(|(&host, _)| host));
        let hosts = hosts.filter(|&host| !self.identities.contains_key(&host) && seen.insert(host));
        let failure = |host| self.attempt(host).failure.unwrap_or(Failure::Silent);
        let mut parts: Vec<_> = hosts
            .map(|host| format!("{host} {}", failure(host)))
            .collect();
        match parts.len() {
            0 => return "no host to join has a known address".into(),
            1..=SHOWN => {}
            all => _ = parts.splice(SHOWN.., [format!("{} more hosts are no help", all - SHOWN)]),
        }
        parts.join("; ")
    }
}
