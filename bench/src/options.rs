//! The command line, and the defaults that depend on it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::contender::{Contender, Extra};
use crate::payload;
use crate::suite::Suite;
use crate::testbed::topology::{Link, MTU, Offloads};

const DEFAULT_SIZES: [usize; 5] = [64, 1 << 10, 8 << 10, 64 << 10, 1 << 20];
const QUICK_SIZES: [usize; 2] = [64, 1 << 20];

/// Runs rds, its peers and some floors side by side between network namespaces, and prints Markdown.
#[derive(Debug, Parser)]
#[command(name = "bench/run", bin_name = "bench/run", args_override_self = true)]
pub struct Options {
    /// What to measure [default: speed, or stream if --sizes is given]
    #[arg(long, value_delimiter = ',', value_name = "SUITES")]
    suite: Vec<Suite>,

    /// Whom to measure [default: all but NATS and Aeron]
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS")]
    only: Vec<Contender>,

    /// Also build and measure these, as naming them in --only or --suite does
    #[arg(long, value_delimiter = ',', value_name = "PEERS")]
    with: Vec<Extra>,

    /// Datagram sizes of the stream, aeron and one-host suites [default: 64,1KiB,8KiB,64KiB,1MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,

    /// The link's MTU in the stream, round-trip, load, keyed and bindings suites
    #[arg(long, default_value_t = MTU, value_parser = RangedU64ValueParser::<usize>::new().range(1280..=9000))]
    mtu: usize,

    /// The link's offloads in the same suites
    #[arg(long, default_value = "default")]
    offloads: Offloads,

    /// Samples of each figure [default: 7; 3 for links, load, faults, instructions and most of scale]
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

    /// Also write that JSON to this file, for --publish
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// Measure nothing: write the tables and charts of these saved runs into the page
    #[arg(long, num_args = 1.., value_name = "FILE", conflicts_with_all = ["suite", "save", "json", "quick"])]
    pub publish: Vec<PathBuf>,

    /// The page that --publish rewrites [default: docs/performance.md]
    #[arg(
        long,
        value_name = "FILE",
        default_value = "docs/performance.md",
        hide_default_value = true
    )]
    pub page: PathBuf,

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

    /// One more argument for every rdsd; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub rdsd_arg: Vec<String>,

    /// NATS's server [default: the installed one, or else Debian's, unpacked]
    #[arg(
        long,
        value_name = "PATH",
        default_value = "nats-server",
        hide_default_value = true
    )]
    pub nats_server: String,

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
        duration: Duration::from_millis(100),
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
        let extras = self.extras();
        chosen.retain(|contender| contender.extra().is_none_or(|it| extras.contains(&it)));
        chosen
    }

    /// Those that were named in any way. `run` looks for the same words, to build them.
    pub fn extras(&self) -> Vec<Extra> {
        let mut extras = self.with.clone();
        extras.extend(self.only.iter().filter_map(|contender| contender.extra()));
        extras.extend(self.suite.contains(&Suite::Aeron).then_some(Extra::Aeron));
        extras
    }

    pub fn link(&self) -> Link {
        let (mtu, offloads) = (self.mtu, self.offloads);
        Link { mtu, offloads }
    }

    pub fn sizes(&self) -> &[usize] {
        match &self.sizes[..] {
            [] if self.quick => &QUICK_SIZES,
            [] => &DEFAULT_SIZES,
            chosen => chosen,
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
    fn nats_and_aeron_run_only_when_named() {
        use Contender::{AeronIpc, Nats, Rds};
        let chosen = |line| {
            parse(line)
                .unwrap()
                .contenders_among(&[Rds, Nats, AeronIpc])
        };
        assert_eq!(chosen("--suite speed"), [Rds]);
        assert_eq!(chosen("--with nats"), [Rds, Nats]);
        assert_eq!(chosen("--only nats"), [Nats]);
        assert_eq!(chosen("--suite aeron,one-host"), [Rds, AeronIpc]);
    }

    #[test]
    fn flags_for_the_daemon_add_up() {
        let options = parse("--rdsd-arg --log-level --rdsd-arg=debug --quick").unwrap();
        assert_eq!(options.rdsd_arg, ["--log-level", "debug"]);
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
