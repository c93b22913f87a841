//! The arguments and the start-up of `rdsd`.

use std::env;
use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use rds_daemon::{Config, Daemon, PeerRule};
use rds_sock::Name;
use rustix::process::{Resource, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;

use crate::endpoint::Host;
use crate::failure::{Failure, Result};
use crate::units::parse_duration;
use crate::wait::Interrupt;

/// The Reliable Datagram Sockets daemon: one for each host
///
/// Runs in the foreground until SIGTERM or SIGINT, and logs to standard error at the level in
/// $RDS_LOG (off, error, warn, info, debug or trace). Its socket appears once it is ready.
#[derive(Debug, Parser)]
#[command(name = "rdsd", version)]
pub struct Args {
    /// This host's address in the cluster. Repeat it, up to 4 in all, with the host's addresses on
    /// other networks, which take over when a path fails [default: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    addr: Vec<IpAddr>,

    /// The port for udp and tcp, the same for every daemon of the cluster
    #[arg(long, value_name = "N", default_value_t = Config::default().port,
          value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,

    /// The Unix socket for applications [default: $RDS_SOCKET, else /run/rds/rds.sock for root
    /// and a private path for other users]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// Where queued datagrams are kept [default: a directory on tmpfs]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// Serve an address other than loopback, with no authentication or encryption
    #[arg(long)]
    insecure: bool,

    /// A member of the cluster to join, by name or address; may be repeated. It may be this host,
    /// or not be up yet, and a name may stand for many [default: be a cluster that others may join]
    #[arg(long, value_name = "HOST")]
    join: Vec<Host>,

    /// How to reach an address or a CIDR block: udp, tcp, roce or verbs for another rdsd; linux-tcp,
    /// linux-roce or linux-verbs for a Linux kernel. May be repeated, and the longest prefix decides
    /// [default: udp]
    #[arg(long, value_name = "PREFIX=TRANSPORT")]
    peer: Vec<PeerRule>,

    /// The cluster's name. Hosts with different names keep apart [default: none]
    #[arg(long, value_name = "NAME")]
    cluster: Option<Name>,

    /// From 0 to 15: the node with the highest becomes the master
    #[arg(long, value_name = "N", default_value_t = Config::default().priority,
          value_parser = clap::value_parser!(u8).range(..=15))]
    priority: u8,

    /// How long a peer that owes an answer may be silent before it is reported down, from 100ms
    /// to 1h [default: 1.5s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    down_after: Option<Duration>,
}

impl Args {
    /// Returns a daemon that is ready, and that SIGTERM and SIGINT will stop.
    pub fn start(self) -> Result<Daemon> {
        let config = self.into_config()?;
        start_logging()?;
        raise_descriptor_limit();
        // Whoever sees the socket appear may signal at once, before the daemon listens for it.
        let early_signal = Interrupt::catch()?;
        let mut daemon = Daemon::start(&config)?;
        daemon.stop_on_signals()?;
        if early_signal.is_raised() {
            daemon.stopper().stop();
        }
        Ok(daemon)
    }

    fn into_config(self) -> Result<Config> {
        let mut config = Config::default();
        if let [identity, alternates @ ..] = &self.addr[..] {
            config.addr = *identity;
            config.alternate_addrs = alternates.to_vec();
        }
        config.port = self.port;
        config.socket = self.socket;
        config.state_dir = self.state_dir;
        config.insecure = self.insecure;
        config.down_after = self.down_after.unwrap_or(config.down_after);
        config.join = self.join.iter().map(|host| host.as_str().into()).collect();
        config.peers = self.peer;
        config.cluster = self.cluster;
        config.priority = self.priority;
        Ok(config)
    }
}

/// Each client costs a descriptor, and the usual soft limit of 1,024 only protects `select`.
fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%error, "cannot raise the limit on open files, so fewer sockets will fit");
    }
}

fn start_logging() -> Result<()> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
    let level = match setting("RDS_LOG") {
        None => LevelFilter::INFO,
        Some(level) => level.to_string_lossy().trim().parse().map_err(|_| {
            Failure::usage(format!("RDS_LOG is {level:?}, which is not a log level"))
                .hint("use off, error, warn, info, debug or trace")
        })?,
    };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && setting("NO_COLOR").is_none())
        // Complaining of a closed standard error, on standard error, would panic.
        .log_internal_errors(false)
        .init();
    Ok(())
}
