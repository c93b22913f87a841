//! Samples, gathered into tables and judged against their targets.

mod json;
mod markdown;

use std::collections::BTreeSet;

use serde::Serialize;

use crate::contender::Contender;
use crate::stats::Summary;

pub struct Report {
    machine: String,
    tables: Vec<Table>,
    /// What the running suite says of its contenders. Each of its tables shows them.
    pub notes: BTreeSet<String>,
    /// Why the run ended early.
    pub error: Option<String>,
}

struct Table {
    heading: Heading,
    notes: BTreeSet<String>,
    rows: Vec<Row>,
}

struct Row {
    figure: Figure,
    samples: Vec<(Contender, Vec<f64>)>,
}

/// Names a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Heading {
    pub title: &'static str,
    pub caption: String,
    /// The peer that rds is divided by.
    pub baseline: Option<Contender>,
}

/// Names a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    label: String,
    unit: Unit,
    target: Option<Target>,
    /// Who is divided by the baseline.
    subject: Contender,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    MillionPerS,
    MegabytesPerS,
    Microseconds,
    Instructions,
    Percent,
    Kibibytes,
    Seconds,
    Count,
}

impl Unit {
    /// Whether a target bounds rds's own figure, and not its ratio to the baseline's.
    fn is_judged_as_is(self) -> bool {
        matches!(
            self,
            Self::Percent | Self::Kibibytes | Self::Seconds | Self::Count
        )
    }
}

/// Bounds on the ratio of rds to the baseline, or on its own figure: the [`Unit`] decides.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Between(f64, f64),
}

impl Target {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(low) => value >= low,
            Self::AtMost(high) => value <= high,
            Self::Between(low, high) => (low..=high).contains(&value),
        }
    }
}

impl Figure {
    pub fn new(label: impl Into<String>, unit: Unit) -> Self {
        Self {
            label: label.into(),
            unit,
            target: None,
            subject: Contender::Rds,
        }
    }

    pub fn judging(self, subject: Contender) -> Self {
        Self { subject, ..self }
    }

    pub fn with_target(self, target: impl Into<Option<Target>>) -> Self {
        let target = target.into();
        Self { target, ..self }
    }
}

impl Row {
    fn summary(&self, contender: Contender) -> Option<Summary> {
        let (_, samples) = self.samples.iter().find(|(who, _)| *who == contender)?;
        Summary::of(samples)
    }

    /// The median of the subject over that of the baseline.
    fn ratio(&self, baseline: Option<Contender>) -> Option<f64> {
        let baseline = baseline.filter(|_| !self.figure.unit.is_judged_as_is())?;
        Some(self.summary(self.figure.subject)?.median / self.summary(baseline)?.median)
    }

    /// `None` if there is no target, or if a contender that it needs did not run.
    fn target_met(&self, baseline: Option<Contender>) -> Option<bool> {
        let judged = if self.figure.unit.is_judged_as_is() {
            self.summary(Contender::Rds)?.median
        } else {
            self.ratio(baseline)?
        };
        Some(self.figure.target?.admits(judged))
    }
}

impl Report {
    pub fn for_this_machine() -> Self {
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpuinfo
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .map_or(std::env::consts::ARCH, |(_, model)| model);
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let kernel = rustix::system::uname();
        let release = kernel.release().to_string_lossy();
        Self::new(format!("{model}, {cpus} CPUs, Linux {release}"))
    }

    fn new(machine: String) -> Self {
        Self {
            machine,
            tables: Vec::new(),
            notes: BTreeSet::new(),
            error: None,
        }
    }

    /// Adds a sample. Tables and rows stand in the order of their first samples.
    pub fn record(&mut self, heading: &Heading, figure: Figure, who: Contender, sample: f64) {
        let table = Table {
            heading: heading.clone(),
            notes: BTreeSet::new(),
            rows: Vec::new(),
        };
        let table = find_or_push(&mut self.tables, table, |table| &table.heading);
        table.notes.extend(self.notes.iter().cloned());
        let samples = Vec::new();
        let row = find_or_push(&mut table.rows, Row { figure, samples }, |row| &row.figure);
        let (_, samples) = find_or_push(&mut row.samples, (who, Vec::new()), |(who, _)| who);
        samples.push(sample);
    }
}

fn find_or_push<T, K: PartialEq>(items: &mut Vec<T>, new: T, key: fn(&T) -> &K) -> &mut T {
    match items.iter().position(|item| key(item) == key(&new)) {
        Some(index) => &mut items[index],
        None => items.push_mut(new),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Report {
        let heading = Heading {
            title: "Example",
            caption: "A caption.".to_owned(),
            baseline: Some(Contender::Tcp),
        };
        let rate = Figure::new("Rate", Unit::MegabytesPerS).with_target(Target::AtLeast(2.0));
        let time = Figure::new("Time", Unit::Microseconds).with_target(Target::AtMost(0.7));
        let share = Figure::new("Share", Unit::Percent).with_target(Target::Between(30.0, 70.0));
        let alone = Figure::new("Alone", Unit::MillionPerS).with_target(Target::AtLeast(1.0));
        let mut report = Report::new("A machine".to_owned());
        for (figure, who, sample) in [
            (&rate, Contender::Tcp, 1000.0),
            (&rate, Contender::Rds, 9000.0),
            (&rate, Contender::Rds, 1500.0),
            (&rate, Contender::Rds, 2000.0),
            (&time, Contender::Rds, 35.5),
            (&time, Contender::Tcp, 50.0),
            (&share, Contender::Rds, 71.0),
            (&share, Contender::Tcp, 29.0),
            (&alone, Contender::Rds, 0.1234),
        ] {
            report.record(&heading, figure.clone(), who, sample);
        }
        report
    }

    #[test]
    fn markdown_shows_medians_ranges_ratios_and_verdicts() {
        let expected = "\
|            |              rds |  TCP | rds ÷ TCP | Target |    Met |
| :--------- | ---------------: | ---: | --------: | -----: | -----: |
| Rate, MB/s | 2000 (1500–9000) | 1000 |      2.00 |    ≥ 2 |    yes |
| Time, µs   |             35.5 | 50.0 |     0.710 |  ≤ 0.7 | **no** |
| Share, %   |             71.0 | 29.0 |           |  30–70 | **no** |
| Alone, M/s |            0.123 |      |           |        |        |";
        let text = example().to_string();
        let table: Vec<_> = text.lines().filter(|line| line.starts_with('|')).collect();
        assert_eq!(table.join("\n"), expected);
    }

    #[test]
    fn json_keeps_every_sample_and_judges_only_what_was_measured() {
        let json: serde_json::Value = serde_json::from_str(&example().to_json().unwrap()).unwrap();
        let rows = &json["tables"][0]["rows"];
        let samples = &rows[0]["contenders"]["rds"]["samples"];
        assert_eq!(*samples, serde_json::json!([9000.0, 1500.0, 2000.0]));
        assert_eq!(rows[0]["ratio"], 2.0);
        let verdicts = [0, 1, 2, 3].map(|row| rows[row]["met"].as_bool());
        assert_eq!(verdicts, [Some(true), Some(false), Some(false), None]);
    }
}
