//! Bad networks, against TCP. Offloads are off throughout, so that faults hit single packets.

use std::time::Duration;

use anyhow::Result;

use super::{Run, SMALL, Turn, interleaved, megabytes_per_s, microseconds, size_label};
use crate::contender::Contender::{self, Rds, Tcp};
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::Host;
use crate::testbed::topology::{MTU, Offloads, Star};
use crate::trial::Trial;
use crate::worker::protocol::Role;

const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(4),
};
/// Large, so that TCP's one write a message does not hold it back.
const BULK: usize = 64 << 10;

const LOSS_PERCENT: u32 = 1;
/// Enough that a 99.9th percentile is not simply the worst.
const MIN_ROUND_TRIPS: u64 = 2000;
const SHARED_MBIT_PER_S: u32 = 200;
const INTERFACE_MBIT_PER_S: [u32; 2] = [20, 200];
const SHARED_QUEUE: Duration = Duration::from_millis(10);
const DELAY: Duration = Duration::from_millis(20);
const FAN_IN_SENDERS: u8 = 16;

/// What the suites here have in common.
struct Plan {
    effort: Effort,
    contenders: Vec<Contender>,
    heading: Heading,
}

impl Plan {
    fn new(run: &Run, eligible: &[Contender], title: &'static str, conditions: &str) -> Self {
        let (effort, bulk) = (run.options.effort(EFFORT), size_label(BULK));
        let caption =
            format!("{conditions} Streams of {bulk} datagrams, MTU {MTU}, offloads off; {effort}.");
        Self {
            effort,
            contenders: run.options.contenders_among(eligible),
            heading: Heading {
                title,
                caption,
                baseline: Some(Tcp),
            },
        }
    }

    fn record(&self, run: &mut Run, who: Contender, figure: Figure, sample: f64) {
        run.report.record(&self.heading, figure, who, sample);
    }

    /// Records two rates, and what percentage of the first the second is.
    fn record_change(
        &self,
        run: &mut Run,
        who: Contender,
        rates: [(&str, f64); 2],
        least_percent: f64,
    ) {
        for (label, rate) in rates {
            self.record(run, who, Figure::new(label, Unit::MegabytesPerS), rate);
        }
        let kept = Figure::new("Kept", Unit::Percent).with_target(Target::AtLeast(least_percent));
        self.record(run, who, kept, 100.0 * rates[1].1 / rates[0].1);
    }
}

fn throughput() -> Figure {
    Figure::new("Throughput", Unit::MegabytesPerS)
}

/// Shows what the link really did, beside what it was told to.
fn packets_lost() -> Figure {
    Figure::new("Packets of the stream lost", Unit::Percent)
}

pub fn loss(run: &mut Run) -> Result<()> {
    let conditions = format!(
        "{LOSS_PERCENT}% of packets are dropped each way. At least {MIN_ROUND_TRIPS} round trips \
         of {SMALL} B a sample."
    );
    let plan = Plan::new(run, &[Rds, Tcp], "Loss", &conditions);
    let lossy_pair = |trial: &mut Trial| {
        let hosts = trial.bed.pair(Offloads::Off)?;
        let lose = |&host| trial.bed.lose(host, LOSS_PERCENT);
        hosts.iter().try_for_each(lose).map(|()| hosts)
    };

    for turn in interleaved(&plan.contenders, plan.effort.rounds) {
        let who = turn.who;
        let (rate, lost) = run.trial(turn, "stream with loss", |trial| {
            let [from, to] = lossy_pair(trial)?;
            let rate = bulk_rate(trial, who, &[from], to, plan.effort)?;
            Ok((rate, trial.bed.measured_loss(to)?))
        })?;
        let figure = throughput().with_target(Target::AtLeast(1.0));
        plan.record(run, who, figure, rate);
        plan.record(run, who, packets_lost(), 100.0 * lost);

        let (times, _) = run.trial(turn, "round trips with loss", |trial| {
            let hosts = lossy_pair(trial)?;
            trial.round_trips(who, SMALL, hosts, plan.effort, MIN_ROUND_TRIPS)
        })?;
        for (label, target, ns) in [
            ("Round trip p50", None, times.p50_ns),
            ("Round trip p99", None, times.p99_ns),
            ("Round trip p99.9", Some(Target::AtMost(0.1)), times.p999_ns),
        ] {
            let figure = Figure::new(label, Unit::Microseconds).with_target(target);
            plan.record(run, who, figure, microseconds(ns));
        }
    }
    Ok(())
}

pub fn shared_link(run: &mut Run) -> Result<()> {
    let conditions = format!(
        "One stream of each, from two hosts, shares a router's link of {SHARED_MBIT_PER_S} Mbit/s \
         behind a drop-tail queue of {SHARED_QUEUE:?}."
    );
    let plan = Plan::new(run, &[Rds, Tcp], "Shared link", &conditions);
    compete(run, &plan, "", |trial| {
        let Star { router, hosts } = trial.bed.star(3, Offloads::Off)?;
        trial
            .bed
            .limit_rate(router, "port2", SHARED_MBIT_PER_S, SHARED_QUEUE)?;
        Ok(([hosts[0], hosts[1]], hosts[2]))
    })
}

/// Here TCP limits what it queues, and may never meet a loss.
pub fn shared_interface(run: &mut Run) -> Result<()> {
    let conditions = format!(
        "One stream of each leaves one host, whose interface is limited behind a drop-tail queue \
         of {SHARED_QUEUE:?}."
    );
    let plan = Plan::new(run, &[Rds, Tcp], "Shared interface", &conditions);
    INTERFACE_MBIT_PER_S.into_iter().try_for_each(|rate| {
        compete(run, &plan, &format!(" at {rate} Mbit/s"), |trial| {
            let [from, to] = trial.bed.pair(Offloads::Off)?;
            trial.bed.limit_rate(from, "eth0", rate, SHARED_QUEUE)?;
            Ok(([from, from], to))
        })
    })
}

/// Streams from the two hosts that `network` gives to its third. Both contenders run at once, so
/// choosing either brings the other.
fn compete(
    run: &mut Run,
    plan: &Plan,
    label_suffix: &str,
    network: impl Fn(&mut Trial) -> Result<([Host; 2], Host)>,
) -> Result<()> {
    if plan.contenders.is_empty() {
        return Ok(());
    }
    let figure = |label, unit| Figure::new(format!("{label}{label_suffix}"), unit);

    // Whoever starts first finds the queue empty, so they take turns at it.
    let orders = [[Rds, Tcp], [Tcp, Rds]].into_iter().cycle();
    let rounds = plan.effort.rounds;
    for (round, order) in (0..rounds).zip(orders) {
        let who = order[0];
        let turn = Turn { round, rounds, who };
        let window = run.trial(turn, "first on a shared link", |trial| {
            let (from, to) = network(trial)?;
            let mut start = |i: usize| trial.stream(order[i], BULK, &[from[i]], to);
            let flows = [start(0)?, start(1)?];
            trial.measure(&flows, plan.effort)
        })?;
        let total: f64 = window.rates.iter().sum();
        for (who, rate) in order.into_iter().zip(window.rates) {
            let throughput = figure("Throughput", Unit::MegabytesPerS);
            plan.record(run, who, throughput, megabytes_per_s(rate, BULK));
            let share = figure("Share", Unit::Percent).with_target(Target::Between(30.0, 70.0));
            plan.record(run, who, share, 100.0 * rate / total);
        }
    }
    Ok(())
}

pub fn delay(run: &mut Run) -> Result<()> {
    let conditions = format!("wirefilter delays packets by {DELAY:?} each way.");
    let plan = Plan::new(run, &[Rds, Tcp], "Delay", &conditions);

    for turn in interleaved(&plan.contenders, plan.effort.rounds) {
        let who = turn.who;
        let (idle, rate, lost) = run.trial(turn, "stream with delay", |trial| {
            let [from, to] = trial.bed.delayed_pair(DELAY)?;
            // These show that the delay is in force.
            let (idle, _) = trial.round_trips(who, SMALL, [from, to], Effort::QUICK, 5)?;
            let rate = bulk_rate(trial, who, &[from], to, plan.effort)?;
            Ok((idle, rate, trial.bed.link_loss(from, to)?))
        })?;
        let figure = throughput().with_target(Target::AtLeast(0.8));
        plan.record(run, who, figure, rate);
        plan.record(run, who, packets_lost(), 100.0 * lost);
        let figure = Figure::new("Idle round trip p50", Unit::Microseconds);
        plan.record(run, who, figure, microseconds(idle.p50_ns));
    }
    Ok(())
}

pub fn fan_in(run: &mut Run) -> Result<()> {
    let conditions = "Hosts send through a router to one: to one rds socket, or to a TCP receiver \
                      for each connection.";
    let plan = Plan::new(run, &[Rds, Tcp], "Fan-in", conditions);
    let many = format!("{FAN_IN_SENDERS} senders");

    for turn in interleaved(&plan.contenders, plan.effort.rounds) {
        let mut measure = |label, senders| {
            let rate = run.trial(turn, label, |trial| {
                let hosts = trial.bed.star(senders + 1, Offloads::Off)?.hosts;
                bulk_rate(trial, turn.who, &hosts[1..], hosts[0], plan.effort)
            });
            rate.map(|rate| (label, rate))
        };
        let rates = [measure("1 sender", 1)?, measure(&many, FAN_IN_SENDERS)?];
        plan.record_change(run, turn.who, rates, 80.0);
    }
    Ok(())
}

pub fn dark_host(run: &mut Run) -> Result<()> {
    let conditions = "One non-blocking socket sends to two hosts in turn, and a router cuts one \
                      off. The rates are the other's.";
    let plan = Plan::new(run, &[Rds], "Dark host", conditions);

    for turn in interleaved(&plan.contenders, plan.effort.rounds) {
        let rates = run.trial(turn, "dark host", |trial| {
            let star = trial.bed.star(3, Offloads::Off)?;
            let receiver = Role::Receiver { flows: 1 };
            let mut live = trial.listen(Rds, BULK, star.hosts[1], receiver.clone())?;
            let doomed = trial.listen(Rds, BULK, star.hosts[2], receiver)?;
            let sender = Role::Alternator { other: doomed.addr };
            trial.connect(&mut live, star.hosts[0], sender)?;

            let flows = [live, doomed];
            trial.warm_up(&flows, plan.effort)?;
            let before = trial.window(&flows, plan.effort.duration)?.rates[0];
            trial.bed.cut_off(&star, star.hosts[2])?;
            // No warm-up: a stall at the moment of the cut is what this looks for.
            let after = trial.window(&flows, plan.effort.duration)?.rates[0];
            trial.drain(&flows[..1])?;
            let rates = [("Before", before), ("After", after)];
            Ok(rates.map(|(label, rate)| (label, megabytes_per_s(rate, BULK))))
        })?;
        plan.record_change(run, turn.who, rates, 90.0);
    }
    Ok(())
}

/// The megabytes a second that reach `to` from all of `from` together.
fn bulk_rate(
    trial: &mut Trial,
    who: Contender,
    from: &[Host],
    to: Host,
    effort: Effort,
) -> Result<f64> {
    let senders_per_socket = if who.fans_in() { from.len() } else { 1 };
    let groups = from.chunks(senders_per_socket);
    let flows = groups.map(|senders| trial.stream(who, BULK, senders, to));
    let flows = flows.collect::<Result<Vec<_>>>()?;
    let window = trial.measure(&flows, effort)?;
    Ok(megabytes_per_s(window.rates.iter().sum(), BULK))
}
