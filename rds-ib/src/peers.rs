//! Which transport reaches which peer.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use crate::limits::MAX_PEER_RULES;
use crate::{Carrier, OpenError, Prefix, PrefixError, ServiceId};

/// A dialect of RDS, and what carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// To another daemon, through the soft HCA.
    Udp,
    /// To another daemon, where UDP is blocked.
    Tcp,
    /// To another daemon, in standard RoCEv2 from a UDP socket.
    Roce,
    /// To another daemon, through an RDMA device.
    Verbs,
    /// To a Linux kernel's `rds_tcp`.
    LinuxTcp,
    /// To a Linux kernel's `rds_rdma`, from a UDP socket.
    LinuxRoce,
    /// To a Linux kernel's `rds_rdma`, through an RDMA device.
    LinuxVerbs,
}

impl Transport {
    const ALL: [Self; 7] = [
        Self::Udp,
        Self::Tcp,
        Self::Roce,
        Self::Verbs,
        Self::LinuxTcp,
        Self::LinuxRoce,
        Self::LinuxVerbs,
    ];

    /// Whether the peer is a kernel, and not a daemon.
    pub fn is_linux(self) -> bool {
        matches!(self, Self::LinuxTcp | Self::LinuxRoce | Self::LinuxVerbs)
    }

    /// Whether its peers must prove the cluster key, where there is one.
    pub fn carries_key(self) -> bool {
        matches!(self, Self::Udp | Self::Tcp)
    }

    pub fn carrier(self) -> Carrier {
        match self {
            Self::Udp => Carrier::Udp,
            Self::Tcp | Self::LinuxTcp => Carrier::Tcp,
            Self::Roce | Self::LinuxRoce => Carrier::Roce,
            Self::Verbs | Self::LinuxVerbs => Carrier::Verbs,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Roce => "roce",
            Self::Verbs => "verbs",
            Self::LinuxTcp => "linux-tcp",
            Self::LinuxRoce => "linux-roce",
            Self::LinuxVerbs => "linux-verbs",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = PeerRuleError;

    fn from_str(name: &str) -> Result<Self, PeerRuleError> {
        let found = Self::ALL.into_iter().find(|known| known.name() == name);
        found.ok_or_else(|| PeerRuleError::UnknownTransport(name.into()))
    }
}

/// What is wrong with a rule, or with a set of them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PeerRuleError {
    #[error("a rule is PREFIX=TRANSPORT, such as 10.1.0.0/16=tcp")]
    NoTransport,
    #[error(transparent)]
    Prefix(#[from] PrefixError),
    #[error(
        "{0:?} is not a transport: use udp, tcp, roce or verbs for another rdsd, and linux-tcp, linux-roce or linux-verbs for a kernel"
    )]
    UnknownTransport(String),
    #[error("the rule {rule} and this node's address {node} are of different IP versions")]
    OtherFamily { rule: PeerRule, node: IpAddr },
    #[error("the rules {0} and {1} are for the same prefix")]
    Duplicate(PeerRule, PeerRule),
    #[error("{0} peer rules are over the limit of {MAX_PEER_RULES}")]
    TooMany(usize),
}

/// The transport for an address or a block of them, written `PREFIX=TRANSPORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerRule {
    prefix: Prefix,
    transport: Transport,
}

impl FromStr for PeerRule {
    type Err = PeerRuleError;

    fn from_str(rule: &str) -> Result<Self, PeerRuleError> {
        let (prefix, transport) = rule.split_once('=').ok_or(PeerRuleError::NoTransport)?;
        Ok(Self {
            prefix: prefix.parse()?,
            transport: transport.parse()?,
        })
    }
}

impl fmt::Display for PeerRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.prefix, self.transport)
    }
}

/// A node's rules, cheap to clone. With none, every peer is reached over UDP.
#[derive(Clone, Debug, Default)]
pub struct PeerRules(Arc<[PeerRule]>);

impl PeerRules {
    /// Checks the rules of the node at `node`. Their order does not matter.
    pub fn new(node: IpAddr, rules: &[PeerRule]) -> Result<Self, PeerRuleError> {
        if rules.len() > MAX_PEER_RULES {
            return Err(PeerRuleError::TooMany(rules.len()));
        }
        let is_foreign = |rule: &&PeerRule| rule.prefix.is_ipv4() != node.is_ipv4();
        if let Some(&rule) = rules.iter().find(is_foreign) {
            return Err(PeerRuleError::OtherFamily { rule, node });
        }
        let order = |rule: &PeerRule| (Reverse(rule.prefix.length), rule.prefix.network);
        let mut rules = rules.to_vec();
        rules.sort_by_key(order);
        match (rules.windows(2)).find(|pair| order(&pair[0]) == order(&pair[1])) {
            Some(pair) => Err(PeerRuleError::Duplicate(pair[0], pair[1])),
            None => Ok(Self(rules.into())),
        }
    }

    /// The transport of the longest prefix that holds `peer`, or UDP if none does.
    #[inline]
    pub fn transport(&self, peer: IpAddr) -> Transport {
        let holds = |rule: &&PeerRule| rule.prefix.contains(peer);
        (self.0.iter().find(holds)).map_or(Transport::Udp, |rule| rule.transport)
    }

    /// Whether a rule names `transport`. UDP needs none, unless a rule for all addresses displaces it.
    pub fn uses(&self, transport: Transport) -> bool {
        let has_default = self.0.last().is_some_and(|rule| rule.prefix.length == 0);
        self.0.iter().any(|rule| rule.transport == transport)
            || (transport == Transport::Udp && !has_default)
    }

    /// Whether any peer is a kernel.
    pub fn has_kernels(&self) -> bool {
        self.0.iter().any(|rule| rule.transport.is_linux())
    }

    /// The rules whose transports cannot carry the cluster key.
    pub fn unauthenticated(&self) -> impl Iterator<Item = &PeerRule> {
        self.0.iter().filter(|rule| !rule.transport.carries_key())
    }

    pub(crate) fn needs(&self, carrier: Carrier) -> bool {
        let is_on_it = |transport: &Transport| transport.carrier() == carrier;
        Transport::ALL
            .into_iter()
            .filter(is_on_it)
            .any(|transport| self.uses(transport))
    }

    /// Whether `carrier` is the peer's, and `service` is of its dialect.
    pub(crate) fn admits(&self, peer: IpAddr, carrier: Carrier, service: ServiceId) -> bool {
        let transport = self.transport(peer);
        transport.carrier() == carrier && transport.is_linux() == (service == ServiceId::LINUX)
    }

    /// [`admits`](Self::admits), for a call of our own.
    pub(crate) fn check(
        &self,
        remote: IpAddr,
        carrier: Carrier,
        service: ServiceId,
    ) -> Result<(), OpenError> {
        if self.admits(remote, carrier, service) {
            return Ok(());
        }
        let transport = self.transport(remote);
        let flaw = format!("its transport is {transport}, which does not have that service");
        let cause = io::Error::new(io::ErrorKind::Unsupported, flaw);
        Err(OpenError::NoRoute { remote, cause })
    }
}
