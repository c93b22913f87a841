//! The 64 B stream through each of rds's other interfaces, against what it is held to.

use std::time::Duration;

use anyhow::Result;

use super::{Route, Run, SMALL, interleaved, size_label};
use crate::contender::Contender::{self, C, Preload, Python, Pyzmq, Rds, Tokio};
use crate::options::Effort;
use crate::report::{Figure, Heading, Target, Unit};

const EFFORT: Effort = Effort {
    rounds: 7,
    duration: Duration::from_secs(1),
};

/// A title, who is judged, against whom, and the least ratio.
const COMPARISONS: [(&str, Contender, Contender, f64); 4] = [
    ("C", C, Rds, 0.9),
    ("tokio", Tokio, Rds, 0.9),
    ("Preload library", Preload, Rds, 0.5),
    ("Python", Python, Pyzmq, 1.0),
];

pub fn stream(run: &mut Run) -> Result<()> {
    let (effort, link) = (run.options.effort(EFFORT), run.options.link());
    let contenders = (run.options).contenders_among(&[Rds, C, Tokio, Preload, Python, Pyzmq]);
    for turn in interleaved(&contenders, effort.rounds) {
        let window = run.stream(turn, Route::Over(link), SMALL, effort)?;
        for (title, subject, baseline, least) in COMPARISONS {
            if contenders.contains(&subject) && [subject, baseline].contains(&turn.who) {
                let heading = Heading {
                    title,
                    caption: format!("One way over {link}, counted at the receiver; {effort}."),
                    baseline: Some(baseline),
                };
                let figure = Figure::new(size_label(SMALL), Unit::MillionPerS)
                    .with_target(Target::AtLeast(least))
                    .judging(subject);
                (run.report).record(&heading, figure, turn.who, window.rates[0] / 1e6);
            }
        }
        // Each is about one contender, and every later table would show it.
        run.report.notes.clear();
    }
    Ok(())
}
