//! The command line, and the defaults that depend on it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::contender::Contender;
use crate::payload;
use crate::suite::Suite;
use crate::testbed::topology::{Link, MTU, Offloads};

const DEFAULT_SIZES: [usize; 5] = [64, 1 << 10, 8 << 10, 64 << 10, 1 << 20];

/// Runs rds, plain TCP, ZeroMQ and NNG side by side between network namespaces, and prints Markdown.
#[derive(Debug, Parser)]
#[command(name = "bench/run", bin_name = "bench/run", args_override_self = true)]
pub struct Options {
    /// What to measure [default: speed, or stream if --sizes is given]
    #[arg(long, value_delimiter = ',', value_name = "SUITES")]
    suite: Vec<Suite>,

    /// Whom to measure [default: all]
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS")]
    only: Vec<Contender>,

    /// Datagram sizes of the stream and one-host suites [default: 64,1KiB,8KiB,64KiB,1MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,

    /// The link's MTU in the stream, round-trip, keyed and bindings suites
    #[arg(long, default_value_t = MTU, value_parser = RangedU64ValueParser::<usize>::new().range(1280..=9000))]
    mtu: usize,

    /// The link's offloads in the same suites
    #[arg(long, default_value = "default")]
    offloads: Offloads,

    /// Samples of each figure [default: 7; 3 for faults, instructions and most of scale]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,

    /// The measured time of a sample, such as 500ms [default: 1s; 4s for faults]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,

    /// One short round: shows that everything runs, and gives no figure worth quoting
    #[arg(long)]
    pub quick: bool,

    /// Print JSON, with every sample
    #[arg(long)]
    pub json: bool,

    /// The kernel's congestion control for TCP and ZeroMQ [default: the machine's own; cubic for
    /// loss, delay and the shared links]
    #[arg(long, value_name = "NAME")]
    tcp_congestion: Option<String>,

    /// Keep the callgrind profiles of the instructions suite in this directory
    #[arg(long, value_name = "DIR")]
    pub keep_profiles: Option<PathBuf>,

    /// The daemon to measure, with rds-cli beside it [default: the one just built]
    #[arg(
        long,
        value_name = "PATH",
        default_value = "rdsd",
        hide_default_value = true
    )]
    pub rdsd: PathBuf,

    /// An interpreter that has rds and pyzmq, for the bindings suite [default: the one just set up]
    #[arg(
        long,
        value_name = "PATH",
        default_value = "python3",
        hide_default_value = true
    )]
    pub python: String,

    /// Run as one end of a trial.
    #[arg(long, hide = true, value_name = "JOB")]
    pub worker: Option<String>,
}

/// How often and for how long a suite measures.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    pub rounds: u32,
    pub duration: Duration,
}

impl Effort {
    pub const QUICK: Self = Self {
        rounds: 1,
        duration: Duration::from_millis(250),
    };

    pub fn warm_up(self) -> Duration {
        self.duration / 4
    }
}

impl fmt::Display for Effort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {:?}", self.rounds, self.duration)
    }
}

impl Options {
    /// The chosen suites, with groups replaced by their members.
    pub fn suites(&self) -> Vec<Suite> {
        let mut suites: Vec<_> = match (&self.suite[..], &self.sizes[..]) {
            ([], []) => Suite::Speed.members(),
            ([], _) => vec![Suite::Stream],
            (chosen, _) => chosen.iter().flat_map(|suite| suite.members()).collect(),
        };
        suites.sort();
        suites.dedup();
        suites
    }

    /// Those of `eligible` that were chosen.
    pub fn contenders_among(&self, eligible: &[Contender]) -> Vec<Contender> {
        let mut chosen = eligible.to_vec();
        chosen.retain(|contender| self.only.is_empty() || self.only.contains(contender));
        chosen
    }

    pub fn link(&self) -> Link {
        let (mtu, offloads) = (self.mtu, self.offloads);
        Link { mtu, offloads }
    }

    pub fn sizes(&self) -> &[usize] {
        if self.sizes.is_empty() {
            &DEFAULT_SIZES
        } else {
            &self.sizes
        }
    }

    pub fn effort(&self, usual: Effort) -> Effort {
        let default = if self.quick { Effort::QUICK } else { usual };
        Effort {
            rounds: self.rounds.unwrap_or(default.rounds),
            duration: self.duration.unwrap_or(default.duration),
        }
    }

    /// `None` is the machine's own. Suites that measure congestion control itself take CUBIC, which
    /// is Linux's default, so that their figures are free of one host's settings.
    pub fn tcp_congestion(&self, suite: Suite) -> Option<String> {
        use Suite::{Delay, Loss, SharedInterface, SharedLink};
        if !matches!(suite, Loss | SharedLink | SharedInterface | Delay) {
            return self.tcp_congestion.clone();
        }
        self.tcp_congestion.clone().or_else(|| {
            std::fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control")
                .ok()?
                .split_whitespace()
                .find(|&name| name == "cubic")
                .map(str::to_owned)
        })
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>()?.as_u64();
    usize::try_from(bytes)
        .ok()
        .filter(|size| payload::SIZES.contains(size))
        .ok_or_else(|| format!("a size must be in {:?} bytes", payload::SIZES))
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("a sample needs some time".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options, clap::Error> {
        Options::try_parse_from(std::iter::once("run").chain(line.split_whitespace()))
    }

    #[test]
    fn sizes_alone_select_only_the_stream_suite() {
        let options = parse("--sizes 64,1MiB").unwrap();
        assert_eq!(options.suites(), [Suite::Stream]);
        assert_eq!(options.sizes(), [64, 1 << 20]);
    }

    #[test]
    fn a_suite_named_twice_runs_once() {
        let options = parse("--suite round-trip,speed").unwrap();
        assert_eq!(options.suites(), Suite::Speed.members());
    }

    #[test]
    fn streams_keep_the_machines_congestion_control_unless_one_is_named() {
        assert_eq!(parse("").unwrap().tcp_congestion(Suite::Stream), None);
        let named = parse("--tcp-congestion bbr").unwrap();
        for suite in [Suite::Stream, Suite::Loss] {
            assert_eq!(named.tcp_congestion(suite).as_deref(), Some("bbr"));
        }
    }

    #[test]
    fn what_cannot_be_measured_is_refused() {
        for line in [
            "--sizes 7",
            "--sizes 2MiB",
            "--rounds 0",
            "--duration 0s",
            "--mtu 68",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
