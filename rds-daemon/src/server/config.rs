//! A daemon's settings, and the faults that they can have.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use rds_ib::subnet::SubnetConfig;
use rds_ib::{AllowList, Keyring, PeerRule, PeerRules, Prefix};
use rds_proto::cluster::{ClusterId, Name};

use super::{Error, network, processor, resolver};
use crate::limits::{DOWN_AFTER, MAX_ALLOWED_PREFIXES, MAX_JOINS};
use crate::policy::Policy;
use crate::quota::Quotas;

/// How to run a daemon. Start from the default, which serves 127.0.0.1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The node's address, which must be one of this host's.
    pub addr: IpAddr,
    /// The node's addresses on other networks, which carry its traffic when a path fails.
    pub alternate_addrs: Vec<IpAddr>,
    /// The port for UDP and for `tcp`, which must be the same on every host of the cluster.
    pub port: u16,
    /// The Unix socket for clients. By default it is `$RDS_SOCKET`, else `/run/rds/rds.sock` for
    /// root and a private path for other users.
    pub socket: Option<PathBuf>,
    /// Where the state that outlives the process is kept. By default it is on tmpfs: beside the
    /// socket if that is on tmpfs, else under `/dev/shm`.
    pub state_dir: Option<PathBuf>,
    /// What the users of this host may do.
    pub policy: Policy,
    /// The cluster's keys. With them, the node talks only to hosts that have one, and encrypts.
    pub keys: Option<Keyring>,
    /// Allows an address other than loopback with no key, though traffic is neither authenticated nor encrypted.
    pub insecure: bool,
    /// The only addresses that are heard, and that can be sent to. With none, all are.
    pub allow: Vec<Prefix>,
    /// How long a peer that owes an answer, or is watched, may be silent before it is reported down.
    pub down_after: Duration,
    /// Members of the cluster to join, by name or address. One may be this host, or not be up yet,
    /// and a name may stand for many. With none, the node is a cluster that others may join.
    pub join: Vec<String>,
    /// The cluster's name. Hosts whose names differ, or of which only one has a name, keep apart.
    pub cluster: Option<Name>,
    /// How many sockets and how much memory each user may have.
    pub quotas: Quotas,
    /// From 0 to 15. The node with the highest becomes the master.
    pub priority: u8,
    /// The transports of peers that are not reached over UDP. The longest prefix decides.
    pub peers: Vec<PeerRule>,
    /// Never sleeps or yields, which takes a whole processor and spares every wake-up.
    pub busy_poll: bool,
    /// The one processor for the thread that calls [`Daemon::run`](super::Daemon::run), from 0.
    pub cpu: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            addr: Ipv4Addr::LOCALHOST.into(),
            alternate_addrs: Vec::new(),
            port: 16385,
            socket: None,
            state_dir: None,
            policy: Policy::default(),
            keys: None,
            insecure: false,
            allow: Vec::new(),
            down_after: DOWN_AFTER,
            join: Vec::new(),
            cluster: None,
            quotas: Quotas::default(),
            priority: 0,
            peers: Vec::new(),
            busy_poll: false,
            cpu: None,
        }
    }
}

impl Config {
    /// Every address, the node's identity first.
    pub(super) fn addrs(&self) -> Vec<IpAddr> {
        let all = [&self.addr].into_iter().chain(&self.alternate_addrs);
        all.map(IpAddr::to_canonical).collect()
    }

    /// The hosts to join through that are given by address, and are not this one.
    fn other_seeds(&self) -> impl Iterator<Item = IpAddr> {
        let seeds = self.join.iter().filter_map(|host| resolver::literal(host));
        let own = self.addrs();
        seeds.filter(move |seed| !own.contains(seed))
    }

    /// Finds the faults that can be found without taking an address or touching a file.
    pub fn check(&self) -> Result<(), Error> {
        if self.insecure && self.keys.is_some() {
            return Err(Error::new("--insecure contradicts the cluster key".into())
                .hint_at("leave out --insecure: with a key, any address may be served"));
        }
        network::check_addrs(&self.addrs(), self.insecure || self.keys.is_some())
            .map_err(|fault| fault.about("addr"))?;
        if self.port == 0 {
            return Err(Error::new("the UDP port cannot be 0".into())
                .hint_at("give every daemon of the cluster the same port, 16385 by default"));
        }
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.down_after) {
            return Err(Error::new(format!(
                "a down time of {:?} is not between 100 ms and an hour",
                self.down_after
            ))
            .about("down-after"));
        }
        (self.cpu.map(processor::check).transpose()).map_err(|fault| fault.about("cpu"))?;
        self.quotas.check().map_err(|fault| {
            Error::new(fault)
                .hint_at("give the size with its unit, as in \"256 MiB\"")
                .about("quota")
        })?;
        self.policy.check().map_err(Error::new)?;
        let addr = self.addr.to_canonical();
        self.check_cluster(addr)
            .map_err(|fault| fault.about("join"))?;
        self.check_allow(addr)
            .map_err(|fault| fault.about("allow"))?;
        self.peer_rules()
            .map(drop)
            .map_err(|fault| fault.about("peer"))
    }

    /// The ways in which these settings, though allowed, leave the daemon open or alone. It logs them.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let has_policy = self.policy.attach.is_some() || !self.policy.reservations.is_empty();
        match (&self.keys, self.peer_rules()) {
            (Some(_), Ok(rules)) => warnings.extend(rules.unauthenticated().map(|rule| {
                format!("--peer {rule} cannot carry the cluster key: those peers are not authenticated, their traffic is not encrypted, and they cannot be in the cluster")
            })),
            (None, _) if has_policy => warnings.push(
                "with no cluster key, any local user can get round the policy by running a daemon of its own: add --key-file".into(),
            ),
            _ => {}
        }
        let mut out_of_reach = self.other_seeds().filter(|seed| !seed.is_loopback());
        if let Some(seed) = out_of_reach.next().filter(|_| self.addr.is_loopback()) {
            let addr = self.addr;
            warnings.push(format!(
                "{seed} cannot be joined from {addr}: give this host's --addr"
            ));
        }
        warnings
    }

    fn check_allow(&self, addr: IpAddr) -> Result<(), Error> {
        if self.allow.len() > MAX_ALLOWED_PREFIXES {
            return Err(Error::new(format!(
                "{} prefixes to allow are over the limit of {MAX_ALLOWED_PREFIXES}",
                self.allow.len()
            ))
            .hint_at("give blocks, such as 10.1.0.0/16, in place of single hosts"));
        }
        if let Some(prefix) = (self.allow.iter()).find(|it| it.is_ipv4() != addr.is_ipv4()) {
            return Err(Error::new(format!(
                "--allow {prefix} and this node's address {addr} are of different IP versions"
            ))
            .hint_at("give --allow in the IP version of --addr"));
        }
        let allowed = AllowList::new(&self.allow);
        match self.other_seeds().find(|&seed| !allowed.allows(seed)) {
            Some(seed) => Err(
                Error::new(format!("cannot join {seed}: it is outside --allow"))
                    .hint_at("allow every address of every member of the cluster"),
            ),
            None => Ok(()),
        }
    }

    fn check_cluster(&self, addr: IpAddr) -> Result<(), Error> {
        if self.priority > 15 {
            return Err(Error::new(format!(
                "a priority of {} is not between 0 and 15",
                self.priority
            )));
        }
        if self.join.len() > MAX_JOINS {
            return Err(Error::new(format!(
                "{} hosts to join through are over the limit of {MAX_JOINS}",
                self.join.len()
            ))
            .hint_at("a few members are enough, or one DNS name that stands for many"));
        }
        for host in &self.join {
            let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
            let fault = match resolver::literal(host) {
                Some(seed) => rds_sock::shared::check_host(seed, addr)
                    .err()
                    .map(|error| error.problem()),
                None if host.is_empty() => Some("it is empty".into()),
                // The last part of a name is never a number.
                None if host.chars().all(|c| c.is_ascii_digit() || c == '.') => {
                    Some("it is not a valid address".into())
                }
                None if host.chars().all(is_name) => None,
                None => Some("it is neither a host's name nor an address".into()),
            };
            if let Some(fault) = fault {
                return Err(Error::new(format!("cannot join {host:?}: {fault}"))
                    .hint_at("give --join one host, without a port, and repeat it for others"));
            }
        }
        Ok(())
    }

    pub(super) fn peer_rules(&self) -> Result<PeerRules, Error> {
        let rules = PeerRules::new(self.addr.to_canonical(), &self.peers).map_err(|fault| {
            Error::new(fault.to_string())
                .hint_at("give --peer once for each prefix, in the IP version of --addr")
        })?;
        for seed in self.other_seeds() {
            let transport = rules.transport(seed);
            if transport.is_linux() {
                return Err(Error::new(format!(
                    "cannot join {seed}: --peer says that it is a kernel, on {transport}"
                ))
                .hint_at("join through a host that runs rdsd; kernels need no --join"));
            }
            if self.keys.is_some() && !transport.carries_key() {
                return Err(Error::new(format!(
                    "cannot join {seed}: its transport, {transport}, cannot carry the cluster key"
                ))
                .hint_at("with a key, members reach each other over udp or tcp; sending to HOST:PORT needs no --join"));
            }
        }
        Ok(rules)
    }

    pub(super) fn subnet(&self, seed: u64) -> SubnetConfig {
        SubnetConfig {
            cluster: self.cluster.map(ClusterId::of).unwrap_or_default(),
            priority: self.priority,
            description: rustix::system::uname().nodename().to_string_lossy().into(),
            joins: !self.join.is_empty(),
            down_after: self.down_after,
            ..SubnetConfig::new(self.addrs(), seed)
        }
    }
}
