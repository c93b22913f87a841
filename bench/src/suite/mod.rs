//! What is measured, and the targets that rds is held to.

mod bindings;
mod cluster;
mod crowded;
mod faults;
mod instructions;
mod keyed;
mod links;
mod load;
mod peers;
mod scale;
mod speed;
mod targets;

use std::io::Write;

use anyhow::{Context, Result};

use crate::contender::Contender;
use crate::options::{Effort, Options};
use crate::report::Report;
use crate::testbed::topology::{Link, Offloads};
use crate::testbed::{Host, Tool};
use crate::trial::{Trial, Window};
use crate::worker::protocol::Percentiles;

/// The size of a round trip's datagrams, and of those whose instructions are counted.
const SMALL: usize = 64;
/// Enough for a 99th percentile to mean something.
const MIN_ROUND_TRIPS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Suite {
    /// The next eight
    Speed,
    /// Rate and CPU time of a one-way stream
    Stream,
    /// Time and CPU time of a round trip
    RoundTrip,
    /// Streams and round trips at MTU 9000, against Aeron; in `speed` only if it is named
    Aeron,
    /// Streams and round trips within one host, against ZeroMQ's ipc and Aeron's
    OneHost,
    /// MTU 1500 and 9000, offloads on and off, with and without a key
    Links,
    /// Latency under a fixed offered load
    Load,
    /// Streams and round trips with a cluster key, against none and against ZeroMQ with CURVE
    Keyed,
    /// Instructions that rds spends on a datagram
    Instructions,
    /// The next six
    Scale,
    /// Round trips beside two busy loops
    BusyHost,
    /// Round trips on a slow link that another socket fills
    FullLink,
    /// One socket sending to 16 hosts, and 64 sockets sending to one
    ManyFlows,
    /// What 10,000 idle sockets cost
    IdleSockets,
    /// What 100 and 1,000 peers cost one daemon
    Peers,
    /// 200 daemons that start at once, exchange datagrams, idle, and lose their master
    Cluster,
    /// The next six
    Faults,
    /// Throughput and round trips while packets are lost
    Loss,
    /// One rds stream and one TCP flow on a slow link
    SharedLink,
    /// The same, where the slow link is the sending host's own
    SharedInterface,
    /// Throughput over a long link
    Delay,
    /// Sixteen hosts sending to one
    FanIn,
    /// One socket sending to two hosts, of which one goes dark
    DarkHost,
    /// The 64 B stream through C, tokio, the preload library and Python
    Bindings,
}

impl Suite {
    pub fn members(self) -> Vec<Self> {
        use Suite::*;
        match self {
            Speed => vec![
                Stream,
                RoundTrip,
                Aeron,
                OneHost,
                Links,
                Load,
                Keyed,
                Instructions,
            ],
            Scale => vec![BusyHost, FullLink, ManyFlows, IdleSockets, Peers, Cluster],
            Faults => vec![Loss, SharedLink, SharedInterface, Delay, FanIn, DarkHost],
            single => vec![single],
        }
    }

    /// What it needs beyond iproute2 and util-linux.
    pub fn tools(self) -> Vec<Tool> {
        let tool = |program, package| Tool { program, package };
        let ethtool = tool("ethtool", "ethtool");
        match self {
            Self::Speed | Self::Scale | Self::Faults => {
                self.members().into_iter().flat_map(Self::tools).collect()
            }
            Self::Stream | Self::RoundTrip | Self::Keyed | Self::Bindings => vec![ethtool],
            Self::Links | Self::Load => vec![ethtool],
            Self::Aeron | Self::Peers => vec![],
            Self::OneHost | Self::BusyHost | Self::ManyFlows | Self::Cluster => vec![],
            Self::Instructions | Self::IdleSockets => vec![tool("valgrind", "valgrind")],
            Self::Loss | Self::DarkHost => vec![ethtool, tool("nft", "nftables")],
            Self::SharedLink | Self::SharedInterface | Self::FanIn | Self::FullLink => {
                vec![ethtool]
            }
            Self::Delay => vec![
                ethtool,
                tool("vde_switch", "vde-switch"),
                tool("wirefilter", "vde-wirefilter"),
            ],
        }
    }

    pub fn run(self, options: &Options, report: &mut Report) -> Result<()> {
        report.begin_suite();
        let run = &mut Run {
            suite: self,
            options,
            report,
        };
        match self {
            Self::Speed | Self::Scale | Self::Faults => {
                let mut members = self.members().into_iter();
                members.try_for_each(|member| member.run(options, report))
            }
            Self::Stream => speed::stream(run),
            Self::RoundTrip => speed::round_trip(run),
            Self::Aeron => speed::aeron(run),
            Self::OneHost => speed::one_host(run),
            Self::Links => links::compare(run),
            Self::Load => load::latency(run),
            Self::Peers => peers::grow(run),
            Self::BusyHost => crowded::busy_host(run),
            Self::FullLink => crowded::full_link(run),
            Self::ManyFlows => scale::many_flows(run),
            Self::IdleSockets => scale::idle_sockets(run),
            Self::Cluster => cluster::run(run),
            Self::Keyed => keyed::compare(run),
            Self::Instructions => instructions::count(run),
            Self::Loss => faults::loss(run),
            Self::SharedLink => faults::shared_link(run),
            Self::SharedInterface => faults::shared_interface(run),
            Self::Delay => faults::delay(run),
            Self::FanIn => faults::fan_in(run),
            Self::DarkHost => faults::dark_host(run),
            Self::Bindings => bindings::stream(run),
        }?;
        report.end_suite();
        Ok(())
    }
}

/// A suite under way.
struct Run<'a> {
    suite: Suite,
    options: &'a Options,
    report: &'a mut Report,
}

impl Run<'_> {
    /// Takes one sample on a testbed of its own, so that no sample inherits from another.
    fn trial<T>(
        &mut self,
        turn: Turn,
        what: &str,
        body: impl FnOnce(&mut Trial) -> Result<T>,
    ) -> Result<T> {
        let Turn { round, rounds, who } = turn;
        let label = format!("{what}, {}, round {} of {rounds}", who.name(), round + 1);
        // A terminal that has gone away must not stop the clean-up.
        let _ = writeln!(std::io::stderr(), "{label}");
        let mut trial = Trial::new(self.options, self.options.tcp_congestion(self.suite))?;
        let sample = body(&mut trial).with_context(|| format!("stopped in {label}"))?;
        self.report.notes.append(&mut trial.notes);
        Ok(sample)
    }

    fn stream(&mut self, turn: Turn, route: Route, size: usize, effort: Effort) -> Result<Window> {
        self.trial(turn, &format!("stream of {}", size_label(size)), |trial| {
            let [from, to] = route.hosts(trial)?;
            let flow = trial.stream(turn.who, size, &[from], to)?;
            trial.measure(&[flow], effort)
        })
    }

    fn round_trips(
        &mut self,
        turn: Turn,
        route: Route,
        effort: Effort,
    ) -> Result<(Percentiles, Window)> {
        self.trial(turn, "round trips", |trial| {
            let hosts = route.hosts(trial)?;
            trial.round_trips(turn.who, SMALL, hosts, effort, MIN_ROUND_TRIPS)
        })
    }
}

/// Where the two ends are, with nothing else going on.
#[derive(Clone, Copy)]
enum Route {
    OneHost,
    Over(Link),
}

impl Route {
    fn hosts(self, trial: &mut Trial) -> Result<[Host; 2]> {
        match self {
            Self::OneHost => Ok([trial.bed.pair(Offloads::Default)?[0]; 2]),
            Self::Over(link) => trial.bed.pair(link),
        }
    }
}

#[derive(Clone, Copy)]
struct Turn {
    round: u32,
    rounds: u32,
    who: Contender,
}

/// The turns of one round. Each round starts with another contender, so none always goes first.
fn turns(contenders: &[Contender], round: u32, rounds: u32) -> impl Iterator<Item = Turn> {
    let order = contenders.iter().cycle().skip(round as usize);
    let turn = move |&who| Turn { round, rounds, who };
    order.take(contenders.len()).map(turn)
}

/// The turns of all rounds. Interleaving spreads the machine's moods over all contenders.
fn interleaved(contenders: &[Contender], rounds: u32) -> impl Iterator<Item = Turn> {
    (0..rounds).flat_map(move |round| turns(contenders, round, rounds))
}

fn size_label(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

fn megabytes_per_s(datagrams_per_s: f64, size: usize) -> f64 {
    datagrams_per_s * size as f64 / 1e6
}

fn microseconds(ns: u64) -> f64 {
    ns as f64 / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contender::Contender::{Rds, Tcp, ZeroMq};

    #[test]
    fn contenders_take_turns_at_going_first() {
        let order: Vec<_> = interleaved(&[Rds, Tcp, ZeroMq], 2).map(|t| t.who).collect();
        assert_eq!(order, [Rds, Tcp, ZeroMq, Tcp, ZeroMq, Rds]);
        assert_eq!(interleaved(&[], 2).count(), 0);
    }

    #[test]
    fn a_size_is_never_rounded_in_its_label() {
        let labels = [64, 1500, 8 << 10, 1 << 20].map(size_label);
        assert_eq!(labels, ["64 B", "1500 B", "8 KiB", "1 MiB"]);
    }
}
