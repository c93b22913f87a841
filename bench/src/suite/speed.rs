//! Streams and round trips on a sound link, against ZeroMQ and NNG.

use std::time::Duration;

use anyhow::Result;

use super::{Run, SMALL, interleaved, megabytes_per_s, microseconds, size_label, turns};
use crate::contender::Contender::{self, BatchedTcp, Nng, Rds, Tcp, ZeroMq};
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};

pub const EFFORT: Effort = Effort {
    rounds: 7,
    duration: Duration::from_secs(1),
};
/// Enough for a 99th percentile to mean something.
pub const MIN_ROUND_TRIPS: u64 = 1000;

const ROUND_TRIP_TARGET: Target = Target::AtMost(0.5);

/// Against ZeroMQ, and against NNG.
fn rate_targets(size: usize) -> [Option<Target>; 2] {
    let least = match size {
        64 => [4.0, 6.0],
        1024 | 8192 => [3.0, 3.0],
        65_536 => [1.5, 2.5],
        1_048_576 => [1.2, 1.3],
        _ => return [None; 2],
    };
    least.map(|least| Some(Target::AtLeast(least)))
}

pub fn in_usual_unit(datagrams_per_s: f64, size: usize) -> (Unit, f64) {
    match size {
        ..1024 => (Unit::MillionPerS, datagrams_per_s / 1e6),
        _ => (Unit::MegabytesPerS, megabytes_per_s(datagrams_per_s, size)),
    }
}

fn heading(title: &'static str, caption: String) -> Heading {
    Heading {
        title,
        caption,
        baseline: Some(ZeroMq),
    }
}

/// A table has one baseline, so the samples that are judged against NNG stand in a second.
fn record_against_nng(run: &mut Run, figure: Figure, who: Contender, sample: f64) {
    if [Rds, Nng].contains(&who) && !run.options.contenders_among(&[Nng]).is_empty() {
        let heading = Heading {
            title: "Against NNG",
            caption: "The same samples.".to_owned(),
            baseline: Some(Nng),
        };
        run.report.record(&heading, figure, who, sample);
    }
}

pub fn stream(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let contenders = (run.options).contenders_among(&[Rds, Tcp, BatchedTcp, ZeroMq, Nng]);
    let rates = format!("One way over {link}, counted at the receiver; {effort}.");
    let rates = heading("Stream", rates);
    let costs = "User and kernel time of all of a contender's processes, in those streams.";
    let costs = heading("CPU per datagram", costs.to_owned());

    for round in 0..effort.rounds {
        for &size in run.options.sizes() {
            let label = size_label(size);
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.stream(turn, size, effort)?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let [figure, against_nng] =
                    rate_targets(size).map(|target| Figure::new(&label, unit).with_target(target));
                run.report.record(&rates, figure, turn.who, rate);
                let figure = Figure::new(&label, Unit::Microseconds);
                let cpu_us = window.cpu_ns_per_datagram / 1e3;
                run.report.record(&costs, figure, turn.who, cpu_us);
                record_against_nng(run, against_nng, turn.who, rate);
            }
        }
    }
    Ok(())
}

pub fn round_trip(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let caption = format!("{SMALL} B each way over {link}, one at a time; {effort}.");
    let heading = heading("Round trip", caption);

    let contenders = run.options.contenders_among(&[Rds, Tcp, ZeroMq, Nng]);
    for turn in interleaved(&contenders, effort.rounds) {
        let (times, window) = run.trial(turn, "round trips", |trial| {
            let hosts = trial.bed.pair(link)?;
            trial.round_trips(turn.who, SMALL, hosts, effort, MIN_ROUND_TRIPS)
        })?;
        for (label, target, sample) in [
            ("p50", Some(ROUND_TRIP_TARGET), microseconds(times.p50_ns)),
            ("p99", None, microseconds(times.p99_ns)),
            ("CPU", None, window.cpu_ns_per_datagram / 1e3),
        ] {
            let figure = Figure::new(label, Unit::Microseconds).with_target(target);
            run.report.record(&heading, figure, turn.who, sample);
        }
        let figure =
            Figure::new("Round trip p50", Unit::Microseconds).with_target(ROUND_TRIP_TARGET);
        record_against_nng(run, figure, turn.who, microseconds(times.p50_ns));
    }
    Ok(())
}
