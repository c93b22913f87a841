//! Streams and round trips on a sound link, against ZeroMQ.

use std::time::Duration;

use anyhow::Result;

use super::{Run, SMALL, interleaved, megabytes_per_s, microseconds, size_label, turns};
use crate::contender::Contender;
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::{MTU, Offloads};

pub const EFFORT: Effort = Effort {
    rounds: 7,
    duration: Duration::from_secs(1),
};
/// Enough for a 99th percentile to mean something.
pub const MIN_ROUND_TRIPS: u64 = 1000;

fn rate_target(size: usize) -> Option<Target> {
    match size {
        64 | 1024 | 8192 => Some(Target::AtLeast(2.0)),
        65_536 | 1_048_576 => Some(Target::AtLeast(1.0)),
        _ => None,
    }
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
        baseline: Some(Contender::ZeroMq),
    }
}

pub fn stream(run: &mut Run) -> Result<()> {
    let (effort, contenders) = (run.options.effort(EFFORT), run.options.contenders());
    let rates = format!("One way over veth at MTU {MTU}, counted at the receiver; {effort}.");
    let rates = heading("Stream", rates);
    let costs = "User and kernel time of all of a contender's processes, in those streams.";
    let costs = heading("CPU per datagram", costs.to_owned());

    for round in 0..effort.rounds {
        for &size in run.options.sizes() {
            let label = size_label(size);
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.stream(turn, size, effort)?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let figure = Figure::new(&label, unit).with_target(rate_target(size));
                run.report.record(&rates, figure, turn.who, rate);
                let figure = Figure::new(&label, Unit::Microseconds);
                let cpu_us = window.cpu_ns_per_datagram / 1e3;
                run.report.record(&costs, figure, turn.who, cpu_us);
            }
        }
    }
    Ok(())
}

pub fn round_trip(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let caption = format!("{SMALL} B each way over veth, one at a time; {effort}.");
    let heading = heading("Round trip", caption);

    for turn in interleaved(&run.options.contenders(), effort.rounds) {
        let (times, window) = run.trial(turn, "round trips", |trial| {
            let hosts = trial.bed.pair(Offloads::Default)?;
            trial.round_trips(turn.who, SMALL, hosts, effort, MIN_ROUND_TRIPS)
        })?;
        for (label, target, sample) in [
            ("p50", Some(Target::AtMost(0.7)), microseconds(times.p50_ns)),
            ("p99", None, microseconds(times.p99_ns)),
            ("CPU", None, window.cpu_ns_per_datagram / 1e3),
        ] {
            let figure = Figure::new(label, Unit::Microseconds).with_target(target);
            run.report.record(&heading, figure, turn.who, sample);
        }
    }
    Ok(())
}
