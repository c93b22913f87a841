//! Round trips that must share the processors, or the link, with something greedy.

use std::time::Duration;

use anyhow::Result;

use super::speed::EFFORT;
use super::{MIN_ROUND_TRIPS, Run, SMALL, interleaved, megabytes_per_s, microseconds, size_label};
use crate::contender::Contender::{Rds, ZeroMq};
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::{Offloads, Star};

const BUSY_LOOPS: usize = 2;
const LINK_MBIT_PER_S: u32 = 100;
const LINK_QUEUE: Duration = Duration::from_millis(10);
const BULK: usize = 1 << 20;
/// Each may wait out the link's queue, so a thousand would take ten seconds.
const MIN_QUEUED_ROUND_TRIPS: u64 = 300;

pub fn busy_host(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let heading = Heading {
        title: "Busy host",
        caption: format!("Round trips of {SMALL} B beside {BUSY_LOOPS} busy loops; {effort}."),
        baseline: Some(ZeroMq),
    };

    for turn in interleaved(&run.options.contenders_among(&[Rds, ZeroMq]), effort.rounds) {
        let (times, _) = run.trial(turn, "round trips beside busy loops", |trial| {
            let hosts = trial.bed.pair(Offloads::Default)?;
            let command = ["sh", "-c", "while :; do :; done"].map(String::from);
            for _ in 0..BUSY_LOOPS {
                trial.bed.spawn(hosts[0], "a busy loop", &command)?;
            }
            trial.round_trips(turn.who, SMALL, hosts, effort, MIN_ROUND_TRIPS)
        })?;
        for (label, target, ns) in [
            ("p50", Some(Target::AtMost(1.0)), times.p50_ns),
            ("p99", None, times.p99_ns),
        ] {
            let figure = Figure::new(label, Unit::Microseconds).with_target(target);
            (run.report).record(&heading, figure, turn.who, microseconds(ns));
        }
    }
    Ok(())
}

pub fn full_link(run: &mut Run) -> Result<()> {
    let (effort, bulk) = (run.options.effort(EFFORT), size_label(BULK));
    let heading = Heading {
        title: "Full link",
        caption: format!(
            "Round trips of {SMALL} B while another socket of the same hosts fills a router's link \
             of {LINK_MBIT_PER_S} Mbit/s, behind a queue of {LINK_QUEUE:?}, with datagrams of \
             {bulk}; {effort}."
        ),
        baseline: None,
    };
    let bulk_us = (8 * BULK) as f64 / f64::from(LINK_MBIT_PER_S);

    for turn in interleaved(&run.options.contenders_among(&[Rds]), effort.rounds) {
        let (times, window) = run.trial(turn, "round trips on a full link", |trial| {
            let Star { router, hosts } = trial.bed.star(2, Offloads::Off)?;
            (trial.bed).limit_rate(router, "port1", LINK_MBIT_PER_S, LINK_QUEUE)?;
            let [from, to] = [hosts[0], hosts[1]];
            let stream = [trial.stream(Rds, BULK, &[from], to)?];
            trial.warm_up(&stream, effort)?;
            let (times, _) =
                trial.round_trips(Rds, SMALL, [from, to], effort, MIN_QUEUED_ROUND_TRIPS)?;
            Ok((times, trial.measure(&stream, effort)?))
        })?;
        let p99 = microseconds(times.p99_ns);
        let share = Figure::new(format!("p99, of the time of {bulk}"), Unit::Percent);
        for (figure, sample) in [
            (
                Figure::new("The stream", Unit::MegabytesPerS),
                megabytes_per_s(window.rates[0], BULK),
            ),
            (
                Figure::new("p50", Unit::Microseconds),
                microseconds(times.p50_ns),
            ),
            (Figure::new("p99", Unit::Microseconds), p99),
            (
                share.with_target(Target::AtMost(20.0)),
                100.0 * p99 / bulk_us,
            ),
        ] {
            run.report.record(&heading, figure, Rds, sample);
        }
    }
    Ok(())
}
