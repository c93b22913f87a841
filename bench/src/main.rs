//! Measures rds beside its peers. `README.md` describes the method.
//!
//! A [`suite`] lays out hosts on a [`testbed`] and runs a [`trial`] there. Each end of a trial is
//! this same program, started again as a [`worker`] that drives one [`contender`]'s socket.

mod contender;
mod options;
mod payload;
mod report;
mod stats;
mod suite;
mod testbed;
mod trial;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::options::Options;
use crate::report::Report;

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.worker {
        Some(job) => worker::run(job),
        None => benchmark(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            for cause in error.chain().skip(1) {
                eprintln!("  caused by: {cause}");
            }
            ExitCode::FAILURE
        }
    }
}

fn benchmark(options: &Options) -> Result<()> {
    let suites = options.suites();
    testbed::prepare(suites.iter().flat_map(|suite| suite.tools()))?;

    // What was measured before a failure or Ctrl-C is still printed.
    let mut report = Report::for_this_machine();
    let outcome = suites
        .iter()
        .try_for_each(|suite| suite.run(options, &mut report));
    report.error = outcome.as_ref().err().map(ToString::to_string);

    let text = if options.json {
        report.to_json()?
    } else {
        report.to_string()
    };
    writeln!(std::io::stdout(), "{}", text.trim_end())?;
    outcome
}
