//! One host: its state file, and the daemon that may be running on it.

use std::net::IpAddr;
use std::rc::Rc;

use rds_daemon::internal::{Damage, Node, NodeConfig, StoreMemory, store_file_bytes};
use rds_ib::{MIN_MESSAGE_BYTES, PeerRules, RDMA_MESSAGE_BYTES, Time};
use rds_proto::local::Info;

use super::{ADDRS, Dialect, Mapping, Wire};
use crate::memory::{Disk, StoreFile};

/// The smallest that a daemon makes.
const STORE_BYTES: u64 = 32 << 20;

/// More turns than this in a row, with nothing to do and no sleep, are a busy loop.
const MAX_IDLE_TURNS: u32 = 200;

#[derive(Debug)]
pub struct Daemon {
    pub node: Node<StoreFile, Mapping>,
    pub wire: Wire,
    idle_turns: u32,
}

impl Daemon {
    /// Takes a turn if one is due, and returns when the next is.
    pub fn turn_if_due(&mut self, now: Time) -> Option<Time> {
        let Self { node, wire, .. } = self;
        let due = node.next_deadline(wire)?;
        if due > now {
            return Some(due);
        }
        let worked = node.turn(now, wire) || !wire.sent.is_empty();
        while node.next_notice().is_some() || node.next_listing().is_some() {}
        let due = node.next_deadline(wire);
        // A mistake in an account stays, so it is enough to look when the node comes to rest.
        if due.is_none_or(|at| at > now) {
            node.audit_accounts()
                .expect("users are charged for what they hold");
        }
        let is_idle = !worked && due.is_some_and(|at| at <= now);
        self.idle_turns = if is_idle { self.idle_turns + 1 } else { 0 };
        assert!(self.idle_turns < MAX_IDLE_TURNS, "the daemon spins");
        due
    }

    pub fn info(&self) -> Info {
        self.node.info(&self.wire, 16385)
    }
}

#[derive(Debug)]
pub struct Host {
    pub daemon: Option<Daemon>,
    pub disk: Rc<Disk>,
    /// Whether the next daemon lets the owners of recovered sockets stay away.
    pub owners_are_away: bool,
}

impl Host {
    pub fn new() -> Self {
        Self {
            daemon: None,
            disk: Rc::new(Disk::new(STORE_BYTES)),
            owners_are_away: false,
        }
    }

    /// The state file of a stopped daemon, in which any byte can be read.
    pub fn whole_file(&self) -> StoreFile {
        self.disk.full.set(false);
        let mut file = self.disk.open(&Rc::default());
        let end = store_file_bytes(STORE_BYTES);
        let chunks = end - STORE_BYTES as usize;
        assert!(file.back(0..chunks) && file.back(chunks..end));
        file
    }

    pub fn start(
        &mut self,
        (local, peer): (IpAddr, IpAddr),
        dialect: Dialect,
        now: Time,
        life: u64,
    ) -> Result<(), Damage> {
        let (rule, message_bytes) = match dialect {
            Dialect::Alone => (None, MIN_MESSAGE_BYTES),
            Dialect::Joined => (None, 1400),
            Dialect::LinuxTcp => (Some("0.0.0.0/0=linux-tcp"), 5000),
            Dialect::LinuxIb => (Some("0.0.0.0/0=linux-roce"), RDMA_MESSAGE_BYTES),
        };
        let rule = rule.map(|rule| rule.parse().expect("it is a rule"));
        let mut config = NodeConfig::new(local, life);
        config.store_bytes = STORE_BYTES;
        config.peers = PeerRules::new(local, rule.as_slice()).expect("the rule is for IPv4");
        let joins = dialect == Dialect::Joined && local != ADDRS[0];
        config.subnet.joins = joins;
        let is_raw = dialect == Dialect::LinuxTcp;
        let mut wire = Wire::new(local, peer, message_bytes, is_raw, life);
        self.disk.full.set(false);
        let mut node = Node::open(config, self.disk.open(&Rc::default()), now, &mut wire)?;
        if joins {
            node.set_seeds(now, &[peer]);
        }
        self.daemon = Some(Daemon {
            node,
            wire,
            idle_turns: 0,
        });
        Ok(())
    }
}
