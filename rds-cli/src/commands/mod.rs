//! The arguments of `rds-cli`, and one module for each command.

mod bench;
mod capture;
mod cluster;
mod control;
mod demo;
mod doctor;
mod info;
mod keygen;
mod limits;
mod names;
mod ping;
mod recv;
mod reference;
mod send;
mod session_trouble;
mod top;
mod watch;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use rds_sock::{Cluster, DaemonClient, RdsSocket};

use crate::absence::once_started;
use crate::failure::Result;
use crate::output::{Format, notice};

/// Send, receive and measure reliable datagrams through this host's rdsd
#[derive(Debug, Parser)]
#[command(name = "rds-cli", version)]
#[command(after_help = "Exit status: 0 done, 1 failed, 2 wrong usage.")]
pub struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
struct Globals {
    /// The daemon's socket [default: $RDS_SOCKET, else this user's daemon, else the system's]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// Print results and errors as JSON, one value a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Send a text, a file or each line of standard input, and wait until all is delivered
    Send(send::Args),
    /// Print the datagrams that arrive at a port
    Recv(recv::Args),
    /// Time round trips to another host's daemon
    Ping(ping::Args),
    /// Show the daemon's sockets, sessions, users, counters and drops
    Info(info::Args),
    /// Say what is wrong with this host, or with the way to another, and how to cure it
    Doctor(doctor::Args),
    /// Watch peers and sockets live, with graphs of rates and round trips
    Top(top::Args),
    /// List the cluster's hosts
    Nodes(cluster::NodesArgs),
    /// List the ways from this host to another, and which is in use
    Paths(cluster::PathsArgs),
    /// List the registered names, and the sockets that have them
    Services,
    /// List the groups, and the hosts that are in them
    Groups,
    /// Print a line whenever a node comes or goes, or a group is created or deleted
    Watch(watch::Args),
    /// Record the daemon's traffic for Wireshark, in the clear even with a cluster key
    Capture(capture::Args),
    /// Measure throughput and latency
    #[command(subcommand)]
    Bench(bench::Command),
    /// End the connection with a peer and open another, which loses nothing
    Reset(control::ResetArgs),
    /// Show or change how much the daemon logs, until it is reloaded or restarted
    LogLevel(control::LogLevelArgs),
    /// Make a cluster key, or take a step in replacing one
    Keygen(keygen::Args),
    /// Start two daemons on loopback, measure them, put them through faults, and clean up
    Demo,
    #[command(name = demo::DAEMON_COMMAND, hide = true)]
    DemoDaemon(demo::DaemonArgs),
    /// Print a script that completes these commands in a shell
    Completions(reference::CompletionsArgs),
    #[command(hide = true)]
    ManPages(reference::ManPagesArgs),
}

impl Cli {
    pub fn format(&self) -> Format {
        self.globals.format()
    }

    pub fn run(self) -> Result<()> {
        let globals = &self.globals;
        match self.command {
            Command::Send(args) => send::run(args, globals),
            Command::Recv(args) => recv::run(args, globals),
            Command::Ping(args) => ping::run(args, globals),
            Command::Info(args) => info::run(args, globals),
            Command::Doctor(args) => doctor::run(args, globals),
            Command::Top(args) => top::run(args, globals),
            Command::Nodes(args) => cluster::nodes(args, globals),
            Command::Paths(args) => cluster::paths(args, globals),
            Command::Services => cluster::services(globals),
            Command::Groups => cluster::groups(globals),
            Command::Watch(args) => watch::run(args, globals),
            Command::Capture(args) => capture::run(args, globals),
            Command::Bench(command) => bench::run(command, globals),
            Command::Reset(args) => control::reset(args, globals),
            Command::LogLevel(args) => control::log_level(args, globals),
            Command::Keygen(args) => keygen::run(args, globals.format()),
            Command::Demo => demo::run(globals.format()),
            Command::DemoDaemon(args) => demo::run_daemon(args),
            Command::Completions(args) => reference::completions(args),
            Command::ManPages(args) => reference::man_pages(args),
        }
    }
}

impl Globals {
    fn format(&self) -> Format {
        if self.json {
            Format::Json
        } else {
            Format::Text
        }
    }

    /// Binds `port`, or any free one for 0.
    fn bind(&self, port: u16) -> Result<RdsSocket> {
        once_started(|| match &self.socket {
            Some(path) => RdsSocket::bind_at(path, port),
            None => RdsSocket::bind(port),
        })
    }

    fn daemon(&self) -> Result<DaemonClient> {
        once_started(|| DaemonClient::connect(self.socket.as_deref()))
    }

    fn cluster(&self) -> Result<Cluster> {
        let path = self.socket.as_ref();
        once_started(|| path.map_or_else(Cluster::connect, Cluster::connect_at))
    }
}

/// Prints the line that scripts wait for.
fn say_listening(socket: &RdsSocket) {
    notice(format_args!("listening on {}", socket.local_addr()));
}
