//! Streams and round trips with nothing in their way, against the peers and the floors.

use std::time::Duration;

use anyhow::Result;

use super::targets::{self, Targets};
use super::{Route, Run, SMALL, interleaved, megabytes_per_s, microseconds, size_label, turns};
use crate::contender::Contender::{self, *};
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};
use crate::testbed::topology::{JUMBO_MTU, Link, Offloads};
use crate::worker::protocol::Percentiles;

pub const EFFORT: Effort = Effort {
    rounds: 7,
    duration: Duration::from_secs(1),
};
/// Those that can answer a datagram between two hosts.
pub const ANSWERING: [Contender; 7] = [Rds, ZeroMq, Nng, Nats, Aeron, Tcp, Relay];

/// A relay that is slower than this share of batched TCP, in bulk, would flatter rds.
const FLOOR_SHARE: f64 = 0.9;
const BULK: usize = 64 << 10;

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
        baseline: None,
    }
}

fn rate_figure(size: usize, unit: Unit, targets: &[Targets]) -> Figure {
    Figure::new(size_label(size), unit).against(targets.iter().map(|it| it.of_rate(size)))
}

fn round_trip_figures(times: Percentiles, targets: &[Targets]) -> [(Figure, f64); 2] {
    let figure = |label| Figure::new(label, Unit::Microseconds);
    let median = figure("Round trip p50").against(targets.iter().map(Targets::of_round_trip));
    [
        (median, microseconds(times.p50_ns)),
        (figure("Round trip p99"), microseconds(times.p99_ns)),
    ]
}

pub fn stream(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let eligible = [&ANSWERING[..], &[BatchedTcp, Udp]].concat();
    let contenders = run.options.contenders_among(&eligible);
    let rates = format!("One way over {link}, counted at the receiver; {effort}.");
    let rates = heading("Stream", rates);
    let costs = "User and kernel time of all of a contender's processes, in those streams.";
    let costs = heading("CPU per datagram", costs.to_owned());
    let floor = Heading {
        title: "Relay as a floor",
        caption: "The same samples.".to_owned(),
        baseline: Some(BatchedTcp),
    };

    for round in 0..effort.rounds {
        for &size in run.options.sizes() {
            let label = size_label(size);
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.stream(turn, Route::Over(link), size, effort)?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let figure = rate_figure(size, unit, &targets::TWO_HOSTS);
                run.report.record(&rates, figure, turn.who, rate);
                let figure = Figure::new(&label, Unit::Microseconds);
                let cpu_us = window.cpu_ns_per_datagram / 1e3;
                run.report.record(&costs, figure, turn.who, cpu_us);
                if size >= BULK && [Relay, BatchedTcp].contains(&turn.who) {
                    let figure = Figure::new(&label, unit).judging(Relay);
                    let figure = figure.with_target(Target::AtLeast(FLOOR_SHARE));
                    run.report.record(&floor, figure, turn.who, rate);
                }
            }
        }
    }
    if contenders.contains(&Relay) {
        let verdict = floor_verdict(run.report.all_met(&floor));
        run.report.remark(&rates, &verdict);
        run.report.remark(&floor, &verdict);
    }
    Ok(())
}

fn floor_verdict(met: Option<bool>) -> String {
    let bar = format!("{FLOOR_SHARE} of batched TCP's rate in bulk");
    match met {
        Some(true) => format!("The bare relay reached {bar}, so it counts as a floor."),
        Some(false) => format!("**The bare relay fell short of {bar}, so it is no floor here.**"),
        None => format!("This run does not show whether the bare relay reaches {bar}."),
    }
}

pub fn round_trip(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let caption = format!("{SMALL} B each way over {link}, one at a time; {effort}.");
    let heading = heading("Round trip", caption);

    for turn in interleaved(&run.options.contenders_among(&ANSWERING), effort.rounds) {
        let (times, window) = run.round_trips(turn, Route::Over(link), effort)?;
        let cpu = Figure::new("CPU", Unit::Microseconds);
        let figures = round_trip_figures(times, &targets::TWO_HOSTS).into_iter();
        for (figure, sample) in figures.chain([(cpu, window.cpu_ns_per_datagram / 1e3)]) {
            run.report.record(&heading, figure, turn.who, sample);
        }
    }
    Ok(())
}

/// Aeron's driver uses no GSO, so it is judged on the link that suits it.
pub fn aeron(run: &mut Run) -> Result<()> {
    if run.options.contenders_among(&[Aeron]).is_empty() {
        return Ok(());
    }
    let (mtu, offloads) = (JUMBO_MTU, Offloads::Default);
    let route = Route::Over(Link { mtu, offloads });
    streams_and_round_trips(run, "Aeron", route, &[Rds, Aeron], &targets::JUMBO)
}

pub fn one_host(run: &mut Run) -> Result<()> {
    let (eligible, targets) = ([Rds, Ipc, AeronIpc], targets::ONE_HOST);
    streams_and_round_trips(run, "One host", Route::OneHost, &eligible, &targets)
}

fn streams_and_round_trips(
    run: &mut Run,
    title: &'static str,
    route: Route,
    eligible: &[Contender],
    targets: &[Targets],
) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let contenders = run.options.contenders_among(eligible);
    let place = match route {
        Route::OneHost => "within one host".to_owned(),
        Route::Over(link) => format!("over {link}"),
    };
    let caption = format!("One-way streams, and round trips of {SMALL} B, {place}; {effort}.");
    let heading = heading(title, caption);

    for round in 0..effort.rounds {
        for &size in run.options.sizes() {
            for turn in turns(&contenders, round, effort.rounds) {
                let window = run.stream(turn, route, size, effort)?;
                let (unit, rate) = in_usual_unit(window.rates[0], size);
                let figure = rate_figure(size, unit, targets);
                run.report.record(&heading, figure, turn.who, rate);
            }
        }
        for turn in turns(&contenders, round, effort.rounds) {
            let (times, _) = run.round_trips(turn, route, effort)?;
            for (figure, sample) in round_trip_figures(times, targets) {
                run.report.record(&heading, figure, turn.who, sample);
            }
        }
    }
    Ok(())
}
