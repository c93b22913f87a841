//! Hosts, their clients and the network between them, on one virtual clock.

mod applications;
mod checks;
mod daemons;
mod directory;
mod faults;
mod owners;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_daemon::internal::NodeConfig;
use rds_ib::Time;
use rds_proto::local::Info;

pub use self::faults::Backup;
use crate::ledger::Ledger;
use crate::machine::Machine;
use crate::network::{address_of, host_at};
use crate::{Client, ClientId, HostConfig, Network, Tally};

/// How many of the first hosts are named in every `--join`.
pub(crate) const SEEDS: usize = 3;

/// The longest that [`Cluster::run_until`] waits.
const PATIENCE: Duration = Duration::from_secs(120);

/// What stays the same for a whole run.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub hosts: usize,
    /// Whether the hosts make one cluster. Otherwise each is a cluster by itself.
    pub joined: bool,
    /// How many networks each host is on: one or two.
    pub networks: usize,
    /// Promises that no fault will put hosts out of touch: there is only some loss and reordering,
    /// and daemons restart quickly. Then no member may miss anything that was not given up.
    pub calm: bool,
    /// Whether the hosts take each other for kernels over InfiniBand. That needs IPv4, and an MTU
    /// that holds a fragment.
    pub linux: bool,
    /// Whether the hosts have a cluster key.
    pub keyed: bool,
    pub ipv6: bool,
    pub mtu: u32,
    pub store_bytes: u64,
    /// The memory quota of each user but root, in place of the default.
    pub memory_quota: Option<u64>,
    /// One way, between any two hosts.
    pub latency: Duration,
    /// The longest that a process takes to run once woken. More means larger batches.
    pub wake_time: Duration,
    /// How long a daemon watches a ring before it asks for the doorbell.
    pub patience: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            seed: 0,
            hosts: 2,
            joined: false,
            networks: 1,
            calm: false,
            linux: false,
            keyed: false,
            ipv6: false,
            mtu: 1500,
            store_bytes: 256 << 20,
            memory_quota: None,
            latency: Duration::from_micros(100),
            wake_time: Duration::from_micros(20),
            patience: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Start(usize),
    Turn(usize),
    Run(ClientId),
    Reattach(ClientId),
}

/// When each task is next due.
#[derive(Debug, Default)]
struct Agenda {
    by_time: BTreeSet<(Time, Task)>,
    by_task: BTreeMap<Task, Time>,
}

impl Agenda {
    /// Makes `task` due at `at`, unless it is due sooner.
    fn set_by(&mut self, task: Task, at: Time) {
        let due = self.by_task.entry(task).or_insert(at);
        if at <= *due {
            self.by_time.remove(&(std::mem::replace(due, at), task));
            self.by_time.insert((at, task));
        }
    }

    fn cancel(&mut self, task: Task) {
        if let Some(at) = self.by_task.remove(&task) {
            self.by_time.remove(&(at, task));
        }
    }
}

/// Hosts are numbered from zero.
#[derive(Debug)]
pub struct Cluster {
    pub network: Network,
    /// The user of the clients that bind from now on.
    pub user: u32,
    setup: Setup,
    now: Time,
    agenda: Agenda,
    machines: Vec<Machine>,
    clients: Vec<Client>,
    ledger: Ledger,
    /// The largest datagram that any client has tried to send.
    largest_len: usize,
    pub(crate) tally: Tally,
    random: fastrand::Rng,
}

impl Cluster {
    pub fn new(hosts: usize) -> Self {
        Self::with(Setup {
            hosts,
            ..Setup::default()
        })
    }

    pub fn with(setup: Setup) -> Self {
        Self::configured(setup, |_, _| {})
    }

    /// Lets `adjust` change each host's command line before it starts.
    pub fn configured(setup: Setup, adjust: impl Fn(usize, &mut HostConfig)) -> Self {
        let mut random = fastrand::Rng::with_seed(setup.seed);
        let addr = |host, network| address_of(host, network, setup.ipv6);
        let seeds = 0..SEEDS.min(setup.hosts) * usize::from(setup.joined);
        let machine = |host| {
            let mut config = HostConfig {
                subnet: NodeConfig::new(addr(host, 0), 0).subnet,
                seeds: seeds.clone().map(|seed| addr(seed, 0)).collect(),
            };
            (config.subnet.ports).extend((1..setup.networks).map(|network| addr(host, network)));
            adjust(host, &mut config);
            Machine::new(config, &setup)
        };
        let mut cluster = Self {
            network: Network::new(setup.hosts, setup.latency, random.fork()),
            setup,
            user: 0,
            // A monotonic clock has run since boot.
            now: Time::ZERO + Duration::from_secs(1000),
            agenda: Agenda::default(),
            machines: (0..setup.hosts).map(machine).collect(),
            clients: Vec::new(),
            ledger: Ledger::new(&setup),
            largest_len: 0,
            tally: Tally::default(),
            random,
        };
        (0..setup.hosts).for_each(|host| cluster.start(host));
        cluster
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn ip(&self, host: usize) -> IpAddr {
        self.machines[host].addr.ip()
    }

    /// The host's address on its second network.
    pub fn alternate_ip(&self, host: usize) -> IpAddr {
        self.machines[host].config.subnet.ports[1]
    }

    pub fn addr(&self, host: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(host), port)
    }

    pub fn is_running(&self, host: usize) -> bool {
        self.machines[host].daemon.is_some()
    }

    pub fn info(&self, host: usize) -> Info {
        self.machines[host].info().expect("the daemon is running")
    }

    /// One of the daemon's counters, summed over its restarts.
    pub fn counter(&self, host: usize, name: &str) -> u64 {
        self.machines[host].counters().get(name)
    }

    /// How many writes the host's daemons have made to their store and to rings.
    pub fn writes(&self, host: usize) -> u64 {
        self.machines[host].fuse.writes()
    }

    /// The faults injected so far, and every daemon's counters.
    pub fn tally(&self) -> Tally {
        let mut tally = self.tally.clone();
        tally.merge(&self.network.tally);
        tally.merge(&self.ledger.tally);
        for machine in &self.machines {
            tally.merge(&machine.counters());
        }
        tally
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.step(end) {}
        self.now = end;
    }

    /// Runs until `is_done`, and returns how long that took.
    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Duration {
        let start = self.now;
        while !is_done(self) {
            assert!(self.step(start + PATIENCE), "it never happened");
        }
        self.now - start
    }

    /// Does the next thing, if it is due by `end`.
    fn step(&mut self, end: Time) -> bool {
        let task = self.agenda.by_time.first().copied();
        let task = task.filter(|&(at, _)| at <= end);
        let limit = task.map_or(end, |(at, _)| at);
        if let Some(at) = self.network.next_arrival().filter(|&at| at <= limit) {
            self.now = at;
            self.receive_packet();
            return true;
        }
        let Some((at, task)) = task else {
            return false;
        };
        self.now = at;
        self.agenda.cancel(task);
        let _span = tracing::info_span!("at", us = at.as_nanos() / 1000, ?task).entered();
        match task {
            Task::Start(host) => self.start(host),
            Task::Turn(host) => self.turn(host),
            Task::Run(client) => self.run_client(client),
            Task::Reattach(client) => self.reattach(client),
        }
        true
    }

    fn receive_packet(&mut self) {
        if let Some(packet) = self.network.take_arrival()
            && let host = host_at(packet.to.ip())
            && let Some(daemon) = &mut self.machines[host].daemon
        {
            daemon.hca.link().deliver(packet);
            self.wake(Task::Turn(host));
        }
    }

    /// Has a process run as soon as the scheduler gets to it.
    fn wake(&mut self, task: Task) {
        self.wake_at(task, self.now);
    }

    fn wake_at(&mut self, task: Task, at: Time) {
        let longest = self.setup.wake_time.as_nanos() as u64;
        let lag = Duration::from_nanos(self.random.u64(longest / 2..=longest));
        self.agenda.set_by(task, at.max(self.now) + lag);
    }
}

impl std::ops::Index<ClientId> for Cluster {
    type Output = Client;

    fn index(&self, client: ClientId) -> &Client {
        &self.clients[client.0]
    }
}
