//! Runs a range of seeds, or replays one.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use sim_tests::{never_fired, run_seeds};

/// Runs whole nodes through seeded faults, and checks every promise.
#[derive(Debug, Parser)]
struct Options {
    /// The first seed
    first: u64,
    /// How many seeds to run. With more than one, every kind of fault and recovery must fire
    #[arg(default_value_t = 1)]
    count: u64,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 10)]
    max_failures: usize,
    /// Print what happens, with the daemons' logs
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.trace {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        log.without_time().with_target(false).init();
    }
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = options.threads.map_or_else(cores, usize::from);
    let seeds = options.first..options.first.saturating_add(options.count);

    let start = Instant::now();
    let (tally, failures) = run_seeds(seeds, threads, options.max_failures);
    for (name, total) in tally.iter() {
        println!("{total:>14}  {name}");
    }
    let (passed, failed, took) = (tally.get("seeds"), failures.len(), start.elapsed());
    println!("{passed} seeds passed and {failed} failed, in {took:.1?} on {threads} threads");

    failures.iter().for_each(|failure| println!("{failure}"));
    let mut missing = never_fired(&tally);
    missing.retain(|_| options.count > 1 && failures.is_empty());
    if !missing.is_empty() {
        println!("never fired: {}", missing.join(", "));
    }
    ExitCode::from(u8::from(!failures.is_empty() || !missing.is_empty()))
}
