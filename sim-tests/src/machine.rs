//! One host: its file system, and the daemon process that may be running on it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use rds_daemon::Quotas;
use rds_daemon::internal::{Damage, Node, NodeConfig};
use rds_ib::subnet::SubnetConfig;
use rds_ib::{Key, Keyring, PeerRules, Time};
use rds_proto::datagram::SocketId;
use rds_proto::local::Info;

use crate::adapter::Adapter;
use crate::memory::{Disk, Fuse, Rings, StoreFile};
use crate::{ClientId, Setup, Tally};

const DAEMON_PORT: u16 = 16385;

/// A daemon's command line.
#[derive(Clone, Debug)]
pub struct HostConfig {
    /// Its `seed` and its `joins` are filled in at each start.
    pub subnet: SubnetConfig,
    /// What `--join` stands for.
    pub seeds: Vec<IpAddr>,
}

/// What comes to a daemon over its Unix socket.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Doorbell(SocketId),
    HangUp(ClientId),
    Attach(ClientId),
}

/// All that dies with the process.
#[derive(Debug)]
pub struct Daemon {
    pub node: Node<StoreFile, Rings>,
    pub hca: Adapter,
    pub calls: Vec<Call>,
    /// Turns in a row that were asked for at once, and found nothing to do.
    pub idle_turns: u32,
    pub turns: u64,
    /// Its count of datagrams discarded unread, as of the last close.
    pub discarded: u64,
}

#[derive(Debug)]
pub struct Machine {
    pub addr: SocketAddr,
    pub config: HostConfig,
    pub disk: Rc<Disk>,
    pub fuse: Rc<Fuse>,
    pub daemon: Option<Daemon>,
    /// The clients whose sockets are not known to be closed.
    pub clients: BTreeMap<SocketId, ClientId>,
    /// The networks whose links the host knows to be down.
    pub unplugged: BTreeSet<usize>,
    pub paused_until: Time,
    /// How many steps of rotation its key file has been through.
    pub key_steps: u64,
    /// How long after a crash the next daemon starts.
    pub downtime: Duration,
    /// The counters of the daemons that have ended.
    past: Tally,
}

impl Machine {
    pub fn new(config: HostConfig, setup: &Setup) -> Self {
        Self {
            addr: SocketAddr::new(config.subnet.ports[0], DAEMON_PORT),
            config,
            disk: Rc::new(Disk::new(setup.store_bytes)),
            fuse: Rc::default(),
            daemon: None,
            clients: BTreeMap::new(),
            unplugged: BTreeSet::new(),
            paused_until: Time::ZERO,
            key_steps: 0,
            downtime: Duration::ZERO,
            past: Tally::default(),
        }
    }

    pub fn start(&mut self, now: Time, setup: &Setup, seeds: [u64; 2]) -> Result<(), Damage> {
        let ports = self.config.subnet.ports.iter();
        let addrs = Vec::from_iter(ports.map(|&ip| SocketAddr::new(ip, DAEMON_PORT)));
        let mut hca = Adapter::new(
            &addrs,
            setup.mtu,
            setup.keyed.then(|| self.keys()),
            seeds[0],
        );
        (self.unplugged.iter()).for_each(|&network| hca.set_port_up(now, network, false));
        // It chooses only the dialect: the adapter is always the soft one.
        let rule = setup
            .linux
            .then(|| "0.0.0.0/0=linux-roce".parse().expect("it is a rule"));
        let config = NodeConfig {
            peers: PeerRules::new(self.addr.ip(), rule.as_slice()).expect("the rule is for IPv4"),
            store_bytes: setup.store_bytes,
            subnet: SubnetConfig {
                seed: seeds[1],
                joins: !self.config.seeds.is_empty(),
                ..self.config.subnet.clone()
            },
        };
        let mut node = Node::open(config, self.disk.open(&self.fuse), now, &mut hca)?;
        node.set_patience(setup.patience);
        if setup.memory_quota.is_some() {
            let mut quotas = Quotas::default();
            quotas.each.memory = setup.memory_quota;
            node.set_quotas(&quotas);
        }
        if !self.config.seeds.is_empty() {
            node.set_seeds(now, &self.config.seeds);
        }
        self.daemon = Some(Daemon {
            node,
            hca,
            calls: Vec::new(),
            idle_turns: 0,
            turns: 0,
            discarded: 0,
        });
        Ok(())
    }

    /// A rotation has three steps: add the next key, prefer it, and drop the old one.
    pub fn keys(&self) -> Keyring {
        let [old, new] = [0, 1].map(|later| Key::new([(self.key_steps / 3 + later) as u8; _]));
        match self.key_steps % 3 {
            0 => Keyring::new(old, None),
            1 => Keyring::new(old, Some(new)),
            _ => Keyring::new(new, Some(old)),
        }
    }

    pub fn kill(&mut self) {
        self.past = self.counters();
        self.daemon = None;
        self.paused_until = Time::ZERO;
    }

    pub fn info(&self) -> Option<Info> {
        let daemon = self.daemon.as_ref()?;
        Some(daemon.node.info(&daemon.hca, self.addr.port()))
    }

    /// Summed over every daemon that the host has had.
    pub fn counters(&self) -> Tally {
        let mut tally = self.past.clone();
        for counter in self.info().into_iter().flat_map(|info| info.counters) {
            tally.add(&counter.name, counter.value);
        }
        tally
    }
}
