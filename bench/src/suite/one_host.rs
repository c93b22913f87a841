//! Two applications on one host, against ZeroMQ over a Unix socket.

use anyhow::Result;

use super::speed::{EFFORT, MIN_ROUND_TRIPS, in_usual_unit};
use super::{Run, SMALL, microseconds, size_label, turns};
use crate::contender::Contender::{Ipc, Rds};
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::Offloads;

pub fn compare(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let contenders = run.options.contenders_among(&[Rds, Ipc]);
    let heading = Heading {
        title: "One host",
        caption: format!("One-way streams, and round trips of {SMALL} B; {effort}."),
        baseline: Some(Ipc),
    };

    for round in 0..effort.rounds {
        for &size in run.options.sizes() {
            let label = size_label(size);
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.trial(turn, &format!("local stream of {label}"), |trial| {
                    let [host, _] = trial.bed.pair(Offloads::Default)?;
                    let flow = trial.stream(turn.who, size, &[host], host)?;
                    trial.measure(&[flow], effort)
                })?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let target = (size == SMALL).then_some(Target::AtLeast(4.0));
                let figure = Figure::new(&label, unit).with_target(target);
                run.report.record(&heading, figure, turn.who, rate);
            }
        }
        for turn in turns(&contenders, round, effort.rounds) {
            let (times, _) = run.trial(turn, "local round trips", |trial| {
                let [host, _] = trial.bed.pair(Offloads::Default)?;
                trial.round_trips(turn.who, SMALL, [host; 2], effort, MIN_ROUND_TRIPS)
            })?;
            for (label, target, ns) in [
                ("Round trip p50", Some(Target::AtMost(0.25)), times.p50_ns),
                ("Round trip p99", None, times.p99_ns),
            ] {
                let figure = Figure::new(label, Unit::Microseconds).with_target(target);
                (run.report).record(&heading, figure, turn.who, microseconds(ns));
            }
        }
    }
    Ok(())
}
