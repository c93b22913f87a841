//! The same few figures on each kind of link, with and without a key.

use std::time::Duration;

use anyhow::Result;

use super::speed::in_usual_unit;
use super::{Route, Run, SMALL, microseconds, size_label, turns};
use crate::contender::Contender::{Keyed, Rds, ZeroMq};
use crate::options::Effort;
use crate::report::{Figure, Heading, Unit};
use crate::testbed::topology::{JUMBO_MTU, Link, MTU, Offloads};

const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::from_secs(1),
};
const SIZES: [usize; 2] = [SMALL, 64 << 10];
const LINKS: [(usize, Offloads, &str); 4] = [
    (MTU, Offloads::Default, "on"),
    (MTU, Offloads::Off, "off"),
    (JUMBO_MTU, Offloads::Default, "on"),
    (JUMBO_MTU, Offloads::Off, "off"),
];

pub fn compare(run: &mut Run) -> Result<()> {
    let effort = run.options.effort(EFFORT);
    let contenders = run.options.contenders_among(&[Rds, Keyed, ZeroMq]);
    let heading = Heading {
        title: "Links",
        caption: format!(
            "One-way streams, and round trips of {SMALL} B, over veth. With offloads off, every \
             packet crosses alone; {effort}."
        ),
        baseline: Some(ZeroMq),
    };

    for round in 0..effort.rounds {
        for (mtu, offloads, state) in LINKS {
            let route = Route::Over(Link { mtu, offloads });
            let figure = |what: &str, unit| {
                Figure::new(format!("MTU {mtu}, offloads {state}: {what}"), unit)
            };
            for size in SIZES {
                for turn in turns(&contenders, round, effort.rounds) {
                    let window = run.stream(turn, route, size, effort)?;
                    let (unit, rate) = in_usual_unit(window.rates[0], size);
                    let figure = figure(&size_label(size), unit);
                    run.report.record(&heading, figure, turn.who, rate);
                }
            }
            for turn in turns(&contenders, round, effort.rounds) {
                let (times, _) = run.round_trips(turn, route, effort)?;
                let figure = figure("round trip p50", Unit::Microseconds);
                (run.report).record(&heading, figure, turn.who, microseconds(times.p50_ns));
            }
        }
    }
    Ok(())
}
