//! What many destinations and many sockets cost, against one.

use std::time::Duration;

use anyhow::Result;

use super::instructions::per_datagram;
use super::{Run, SMALL, interleaved};
use crate::contender::Contender::Rds;
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::Offloads;

const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(1),
};
const HOSTS: u8 = 16;
const SENDERS: usize = 64;
const FEW_IDLE: usize = 1000;
const MANY_IDLE: usize = 10_000;

pub fn many_flows(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let heading = Heading {
        title: "Many flows",
        caption: format!(
            "{SMALL} B datagrams through a router. The CPU time is all processes', for one \
             datagram; {effort}."
        ),
        baseline: None,
    };

    for turn in interleaved(&run.options.contenders_among(&[Rds]), effort.rounds) {
        let mut streams = |senders| {
            run.trial(turn, &format!("{senders} to one host"), |trial| {
                let hosts = trial.bed.star(2, Offloads::Default)?.hosts;
                let flow = trial.stream(Rds, SMALL, &vec![hosts[0]; senders], hosts[1])?;
                trial.measure(&[flow], effort)
            })
        };
        let (single, gathered) = (streams(1)?, streams(SENDERS)?);
        let scattered = run.trial(turn, &format!("one to {HOSTS} hosts"), |trial| {
            let hosts = trial.bed.star(HOSTS + 1, Offloads::Default)?.hosts;
            trial.scatter(SMALL, hosts[0], &hosts[1..], effort)
        })?;

        let mut record = |figure, sample| run.report.record(&heading, figure, Rds, sample);
        let (single_ns, half) = (single.cpu_ns_per_datagram, Target::AtLeast(50.0));
        for (label, window, target) in [
            ("One stream".to_owned(), single, None),
            (
                format!("One socket to {HOSTS} hosts"),
                scattered,
                Some(half),
            ),
            (
                format!("{SENDERS} sockets to one host"),
                gathered,
                Some(half),
            ),
        ] {
            let (rate, cpu_ns) = (window.rates.iter().sum::<f64>(), window.cpu_ns_per_datagram);
            record(Figure::new(&label, Unit::MillionPerS), rate / 1e6);
            record(
                Figure::new(format!("{label}: CPU"), Unit::Microseconds),
                cpu_ns / 1e3,
            );
            if target.is_some() {
                let kept = Figure::new(format!("{label}: rate kept for its CPU"), Unit::Percent);
                record(kept.with_target(target), 100.0 * single_ns / cpu_ns);
            }
        }
    }
    Ok(())
}

pub fn idle_sockets(run: &mut Run) -> Result<()> {
    let rounds = run.options.effort(EFFORT).rounds;
    let heading = Heading {
        title: "Idle sockets",
        caption: format!(
            "What one costs its application and its daemon together, {rounds} × each count; and, \
             once, the instructions of a {SMALL} B stream whose two hosts each have {MANY_IDLE}."
        ),
        baseline: None,
    };

    for turn in interleaved(&run.options.contenders_among(&[Rds]), rounds) {
        for count in [FEW_IDLE, MANY_IDLE] {
            let (kib, cpu) = run.trial(turn, &format!("{count} idle sockets"), |trial| {
                let [host, _] = trial.bed.pair(Offloads::Default)?;
                trial.start_daemon(host, "rdsd")?;
                let (kib, cpu) = (trial.resident_kib()?, trial.cpu_time()?);
                trial.hold_sockets(host, count)?;
                Ok((trial.resident_kib()? - kib, trial.cpu_time()? - cpu))
            })?;
            let memory = Figure::new(format!("Memory, among {count}"), Unit::Kibibytes);
            let binding = Figure::new(format!("CPU to bind, among {count}"), Unit::Microseconds);
            for (figure, total) in [
                (memory.with_target(Target::AtMost(64.0)), kib as f64),
                (binding, cpu.as_secs_f64() * 1e6),
            ] {
                (run.report).record(&heading, figure, Rds, total / count as f64);
            }
        }
        // It is slow, and the counts hardly vary.
        if turn.round > 0 {
            continue;
        }
        let mut instructions =
            |idle| per_datagram(run, turn, idle).map(|it| it.iter().sum::<f64>());
        let (alone, among) = (instructions(0)?, instructions(MANY_IDLE)?);
        let ratio = Figure::new("Among them, of alone", Unit::Percent);
        for (figure, sample) in [
            (Figure::new("A datagram, alone", Unit::Instructions), alone),
            (
                Figure::new("A datagram, among them", Unit::Instructions),
                among,
            ),
            (
                ratio.with_target(Target::AtMost(105.0)),
                100.0 * among / alone,
            ),
        ] {
            run.report.record(&heading, figure, Rds, sample);
        }
    }
    Ok(())
}
