//! The settings that are both flags of `rdsd` and keys of its file.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use rds_daemon::{Config, PeerRule, PeerRuleError, Prefix};
use rds_proto::local::LogLevel;
use rds_sock::Name;

use super::log::{LogFormat, format_argument, level_argument};
use crate::endpoint::Host;
use crate::units::parse_duration;

/// What is not given is `None`, false or empty.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// This host's address in the cluster. Repeat it, up to 4 in all, with the host's addresses on
    /// other networks, which take over when a path fails [default: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    pub addr: Vec<IpAddr>,

    /// The port for udp and tcp, the same for every daemon of the cluster [default: 16385]
    #[arg(long, value_name = "N", value_parser = parse_port)]
    pub port: Option<u16>,

    /// The Unix socket for applications [default: $RDS_SOCKET, else /run/rds/rds.sock for root
    /// and a private path for other users]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Where queued datagrams are kept [default: a directory on tmpfs]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// The cluster key, as `rds-cli keygen` makes it. Only hosts that have it are talked to, and
    /// all traffic with them is encrypted
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    pub key_file: Option<PathBuf>,

    /// Serve an address other than loopback, with no authentication or encryption
    #[arg(long)]
    pub insecure: bool,

    /// Hear, and send to, only this address or CIDR block; may be repeated [default: all]
    #[arg(long, value_name = "PREFIX")]
    pub allow: Vec<Prefix>,

    /// A member of the cluster to join, by name or address; may be repeated. It may be this host,
    /// or not be up yet, and a name may stand for many [default: be a cluster that others may join]
    #[arg(long, value_name = "HOST")]
    pub join: Vec<Host>,

    /// How to reach an address or a CIDR block: udp, tcp, roce or verbs for another rdsd; linux-tcp,
    /// linux-roce or linux-verbs for a Linux kernel. May be repeated, and the longest prefix decides
    /// [default: udp]
    #[arg(long, value_name = "PREFIX=TRANSPORT", value_parser = parse_peer_rule)]
    pub peer: Vec<PeerRule>,

    /// The cluster's name. Hosts with different names keep apart [default: none]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<Name>,

    /// From 0 to 15: the node with the highest becomes the master [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_priority)]
    pub priority: Option<u8>,

    /// How long a peer that owes an answer may be silent before it is reported down, from 100ms
    /// to 1h [default: 1.5s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub down_after: Option<Duration>,

    /// Never sleep: take a whole processor, to answer sooner. For hosts with one to spare
    #[arg(long)]
    pub busy_poll: bool,

    /// Keep the daemon's loop on this processor, counted from 0 [default: any]
    #[arg(long, value_name = "N", value_parser = parse_cpu)]
    pub cpu: Option<usize>,

    /// Serve /metrics, /healthz and /readyz over HTTP, to anyone who can reach this address
    /// [default: do not]
    #[arg(long, value_name = "IP:PORT", value_parser = parse_metrics_addr)]
    pub metrics: Option<SocketAddr>,

    /// How much to log [default: $RDS_LOG, else info]
    #[arg(long, value_name = "LEVEL", value_parser = level_argument(), ignore_case = true)]
    pub log_level: Option<LogLevel>,

    /// How to log [default: journal under systemd, else text]
    #[arg(long, value_name = "FORMAT", value_parser = format_argument(), ignore_case = true)]
    pub log_format: Option<LogFormat>,
}

impl Settings {
    /// Puts those that are given in `config`, a list in place of the whole list. The key file, the
    /// metrics and the log are left to the caller.
    pub fn apply_to(&self, config: &mut Config) {
        fn set<T>(setting: &mut T, given: Option<T>) {
            if let Some(given) = given {
                *setting = given;
            }
        }
        fn given<T>(list: Vec<T>) -> Option<Vec<T>> {
            (!list.is_empty()).then_some(list)
        }
        if let [identity, alternates @ ..] = &self.addr[..] {
            config.addr = *identity;
            config.alternate_addrs = alternates.to_vec();
        }
        set(&mut config.port, self.port);
        set(&mut config.socket, self.socket.clone().map(Some));
        set(&mut config.state_dir, self.state_dir.clone().map(Some));
        config.insecure = self.insecure || (config.insecure && self.key_file.is_none());
        set(&mut config.allow, given(self.allow.clone()));
        let join = self.join.iter().map(|host| host.as_str().into());
        set(&mut config.join, given(join.collect()));
        set(&mut config.peers, given(self.peer.clone()));
        set(&mut config.cluster, self.cluster.map(Some));
        set(&mut config.priority, self.priority);
        set(&mut config.down_after, self.down_after);
        config.busy_poll |= self.busy_poll;
        set(&mut config.cpu, self.cpu.map(Some));
    }

    /// Whether the setting that a failed check has named is among these.
    pub fn has(&self, name: &str) -> bool {
        match name {
            "addr" => !self.addr.is_empty(),
            "allow" => !self.allow.is_empty(),
            "join" => !self.join.is_empty(),
            "peer" => !self.peer.is_empty(),
            "down-after" => self.down_after.is_some(),
            "cpu" => self.cpu.is_some(),
            _ => false,
        }
    }
}

pub fn parse_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or("expected a port, from 1 to 65535")
}

pub fn parse_metrics_addr(text: &str) -> Result<SocketAddr, &'static str> {
    (text.parse())
        .map_err(|_| "expected an IP address and a port, as in 127.0.0.1:9385 or [::]:9385")
}

pub fn parse_priority(text: &str) -> Result<u8, &'static str> {
    let priority = text.parse().ok().filter(|&priority| priority <= 15);
    priority.ok_or("expected a number from 0 to 15")
}

pub fn parse_cpu(text: &str) -> Result<usize, &'static str> {
    (text.parse()).map_err(|_| "expected the number of one processor, from 0")
}

/// In any letter case, and with spaces around its `=`.
pub fn parse_peer_rule(text: &str) -> Result<PeerRule, PeerRuleError> {
    let parts: Vec<_> = text.split('=').map(str::trim).collect();
    parts.join("=").to_ascii_lowercase().parse()
}
