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

use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;

use crate::options::Options;
use crate::report::Report;

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.worker {
        Some(job) => worker::run(job),
        None if options.publish.is_empty() => benchmark(&options),
        None => report::publish(&options.publish, &options.page),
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
    if let Some(feature) = (options.extras().iter()).find_map(|extra| extra.missing_feature()) {
        bail!("this build lacks the feature `{feature}`\n  hint: `bench/run` turns it on");
    }
    let suites = options.suites();
    testbed::prepare(suites.iter().flat_map(|suite| suite.tools()))?;
    // Made now, so that a wrong path does not cost a run.
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let saved = options.save.as_ref().map(create).transpose()?;

    // What was measured before a failure or Ctrl-C is still printed.
    let mut report = Report::for_this_machine();
    let outcome = suites
        .iter()
        .try_for_each(|suite| suite.run(options, &mut report));
    report.error = outcome.as_ref().err().map(ToString::to_string);

    if let Some(mut file) = saved {
        writeln!(file, "{}", report.to_json()?)?;
    }
    let text = if options.json {
        report.to_json()?
    } else {
        report.to_string()
    };
    writeln!(std::io::stdout(), "{}", text.trim_end())?;
    outcome
}
