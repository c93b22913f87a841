//! Latency under a fixed offered load, from the time at which each datagram was due to be sent.

use std::time::Duration;

use anyhow::Result;

use super::speed::ANSWERING;
use super::{Run, SMALL, microseconds, turns};
use crate::contender::Contender::{self, Nng, Tcp};
use crate::options::Effort;
use crate::report::{Figure, Heading, Unit};

const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(1),
};
/// Datagrams a second, and who sits that load out: with a system call for each datagram, they would
/// take many times the sample's duration.
const LOADS: [(u64, &str, &[Contender]); 3] = [
    (10_000, "10 k/s", &[]),
    (100_000, "100 k/s", &[]),
    (1_000_000, "1 M/s", &[Tcp, Nng]),
];

pub fn latency(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let heading = Heading {
        title: "Offered load",
        caption: format!(
            "{SMALL} B one way over {link}, from when each datagram was due to be sent, so with \
             the sender's own wake-up. A median of many milliseconds means that the contender \
             cannot keep up; {effort}."
        ),
        baseline: None,
    };

    for round in 0..effort.rounds {
        for (per_s, load, excused) in LOADS {
            let mut contenders = run.options.contenders_among(&ANSWERING);
            contenders.retain(|who| !excused.contains(who));
            for turn in turns(&contenders, round, effort.rounds) {
                let times = run.trial(turn, &format!("load of {load}"), |trial| {
                    let hosts = trial.bed.pair(link)?;
                    trial.offer_load(turn.who, SMALL, hosts, effort, per_s)
                })?;
                for (rank, ns) in [
                    ("p50", times.p50_ns),
                    ("p99", times.p99_ns),
                    ("p99.9", times.p999_ns),
                ] {
                    let figure = Figure::new(format!("{load}: {rank}"), Unit::Microseconds);
                    (run.report).record(&heading, figure, turn.who, microseconds(ns));
                }
            }
        }
    }
    Ok(())
}
