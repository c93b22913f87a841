//! What the cluster key costs, and how that compares with ZeroMQ's encryption.

use anyhow::Result;

use super::speed::{EFFORT, in_usual_unit};
use super::{Route, Run, SMALL, microseconds, size_label, turns};
use crate::contender::Contender::{self, Curve, Keyed, Rds};
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};

/// A table's title, and whom the keyed daemons are divided by.
const TABLES: [(&str, Contender); 2] = [
    ("With a key, against none", Rds),
    ("With a key, against CURVE", Curve),
];
/// A size, and the least ratio in each table.
const STREAMS: [(usize, [f64; 2]); 2] = [(SMALL, [0.7, 2.0]), (64 << 10, [0.5, 2.0])];

pub fn compare(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let contenders = run.options.contenders_among(&[Rds, Keyed, Curve]);
    for round in 0..effort.rounds {
        for (size, least) in STREAMS {
            let label = size_label(size);
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.stream(turn, Route::Over(link), size, effort)?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let judged = |least| Figure::new(&label, unit).with_target(Target::AtLeast(least));
                record(run, effort, least.map(judged), turn.who, rate);
            }
        }
        for turn in turns(&contenders, round, effort.rounds) {
            let (times, _) = run.round_trips(turn, Route::Over(link), effort)?;
            for (label, ns) in [
                ("Round trip p50", times.p50_ns),
                ("Round trip p99", times.p99_ns),
            ] {
                let figures = TABLES.map(|_| Figure::new(label, Unit::Microseconds));
                record(run, effort, figures, turn.who, microseconds(ns));
            }
        }
    }
    Ok(())
}

/// Adds a sample to each table that `who` is in.
fn record(run: &mut Run, effort: Effort, figures: [Figure; 2], who: Contender, sample: f64) {
    let link = run.options.link();
    for ((title, baseline), figure) in TABLES.into_iter().zip(figures) {
        if [Keyed, baseline].contains(&who) {
            let heading = Heading {
                title,
                caption: format!(
                    "Over {link}: one-way streams, and round trips of {SMALL} B; {effort}."
                ),
                baseline: Some(baseline),
            };
            (run.report).record(&heading, figure.judging(Keyed), who, sample);
        }
    }
}
