//! How one daemon's time and memory grow with its peers, which are real daemons on loopback.

use std::time::Duration;

use anyhow::Result;

use super::{Run, interleaved};
use crate::contender::Contender::Rds;
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::Offloads;
use crate::trial::Trial;

/// The duration is that of the rest.
const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(5),
};
const FEW: u16 = 100;
const MANY: u16 = 1000;
const EXCHANGES: u32 = 20;

/// What [`measure`] returns.
const COSTS: [(&str, Unit); 4] = [
    ("CPU to connect", Unit::Microseconds),
    ("CPU for an exchange", Unit::Microseconds),
    ("CPU for a second at rest", Unit::Microseconds),
    ("Memory at rest", Unit::Kibibytes),
];

pub fn grow(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let heading = Heading {
        title: "Peers",
        caption: format!(
            "All that one daemon spends on {FEW} peers and on {MANY}, each a daemon on a loopback \
             address. In an exchange it pings them all; {effort}."
        ),
        baseline: None,
    };

    for turn in interleaved(&run.options.contenders_among(&[Rds]), effort.rounds) {
        let mut costs = |peers| {
            run.trial(turn, &format!("{peers} peers"), |trial| {
                measure(trial, peers, effort.duration)
            })
        };
        let (few, many) = (costs(FEW)?, costs(MANY)?);
        for (((label, unit), few), many) in COSTS.into_iter().zip(few).zip(many) {
            let mut record = |figure, sample| run.report.record(&heading, figure, Rds, sample);
            record(Figure::new(format!("{label}: {FEW} peers"), unit), few);
            record(Figure::new(format!("{label}: {MANY} peers"), unit), many);
            let growth = Figure::new(format!("{label}: growth"), Unit::Times);
            let linear = Target::AtMost((MANY / FEW).into());
            record(growth.with_target(linear), many / few);
        }
    }
    Ok(())
}

fn measure(trial: &mut Trial, peers: u16, rest: Duration) -> Result<[f64; 4]> {
    let [host, _] = trial.bed.pair(Offloads::Default)?;
    let hosts: Vec<_> = (0..=peers).map(|index| host.loopback(index)).collect();
    let daemon = trial.start_daemons(&hosts, &[])?[0];
    let mut cpu_us = |step: &dyn Fn(&mut Trial) -> Result<()>| {
        let before = trial.bed.process(daemon).cpu_time()?;
        step(trial)?;
        anyhow::Ok((trial.bed.process(daemon).cpu_time()? - before).as_secs_f64() * 1e6)
    };
    let (&hub, others) = (&hosts[0], &hosts[1..]);
    Ok([
        cpu_us(&|trial| trial.probe(hub, others, 1))?,
        cpu_us(&|trial| trial.probe(hub, others, EXCHANGES.into()))? / f64::from(EXCHANGES),
        cpu_us(&|trial| trial.bed.sleep(rest))? / rest.as_secs_f64(),
        trial.bed.process(daemon).whole_resident_kib()? as f64,
    ])
}
