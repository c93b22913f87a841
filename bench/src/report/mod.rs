//! Samples, gathered into tables and judged against their targets.

mod chart;
mod json;
mod markdown;
mod publish;
mod scoreboard;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::publish::publish;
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
    title: String,
    caption: String,
    baseline: Option<Contender>,
    notes: BTreeSet<String>,
    rows: Vec<Row>,
    /// Whether its suite ran to the end.
    is_complete: bool,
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
    rivals: Vec<Rival>,
}

/// A peer that rds is divided by on the scoreboard, which gathers such ratios from all tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rival {
    pub peer: Contender,
    /// Names the scoreboard's row.
    pub label: String,
    pub target: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
    Times,
}

impl Unit {
    /// Whether a target bounds rds's own figure, and not its ratio to the baseline's.
    fn is_judged_as_is(self) -> bool {
        matches!(
            self,
            Self::Percent | Self::Kibibytes | Self::Seconds | Self::Count | Self::Times
        )
    }

    fn is_rate(self) -> bool {
        matches!(self, Self::MillionPerS | Self::MegabytesPerS)
    }
}

/// Bounds on the ratio of rds to the baseline, or on its own figure: the [`Unit`] decides.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
            rivals: Vec::new(),
        }
    }

    pub fn judging(self, subject: Contender) -> Self {
        Self { subject, ..self }
    }

    pub fn against(self, rivals: impl IntoIterator<Item = Rival>) -> Self {
        let rivals = rivals.into_iter().collect();
        Self { rivals, ..self }
    }

    pub fn with_target(self, target: impl Into<Option<Target>>) -> Self {
        let target = target.into();
        Self { target, ..self }
    }
}

impl Table {
    /// Those that have a sample, in the usual order.
    fn contenders(&self) -> Vec<Contender> {
        let mut all = <Contender as clap::ValueEnum>::value_variants().to_vec();
        all.retain(|&who| self.rows.iter().any(|row| row.summary(who).is_some()));
        all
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

    pub fn begin_suite(&mut self) {
        self.notes.clear();
    }

    pub fn end_suite(&mut self) {
        (self.tables.iter_mut()).for_each(|table| table.is_complete = true);
    }

    /// Whether all of a table's targets are met, if any could be judged.
    pub fn all_met(&self, heading: &Heading) -> Option<bool> {
        let table = self.tables.iter().find(|it| it.title == heading.title)?;
        let verdicts = (table.rows.iter()).filter_map(|row| row.target_met(table.baseline));
        verdicts.reduce(|all, met| all && met)
    }

    /// Adds a note to one table, if it has any samples.
    pub fn remark(&mut self, heading: &Heading, note: &str) {
        for table in self
            .tables
            .iter_mut()
            .filter(|it| it.title == heading.title)
        {
            table.notes.insert(note.to_owned());
        }
    }

    /// Adds a sample. Tables and rows stand in the order of their first samples.
    pub fn record(&mut self, heading: &Heading, figure: Figure, who: Contender, sample: f64) {
        let table = Table {
            title: heading.title.to_owned(),
            caption: heading.caption.clone(),
            baseline: heading.baseline,
            notes: BTreeSet::new(),
            rows: Vec::new(),
            is_complete: false,
        };
        let table = find_or_push(&mut self.tables, table, |table| &table.title);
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

    /// rds beats ZeroMQ but misses a target, and loses to TCP.
    pub fn race(rds_rate: f64) -> Report {
        use Contender::{Rds, Tcp, ZeroMq};
        let heading = Heading {
            title: "A race",
            caption: "A caption.".to_owned(),
            baseline: None,
        };
        let rivals = |target| {
            [(ZeroMq, Some(target)), (Tcp, None)].map(|(peer, target)| Rival {
                peer,
                label: peer.name().to_owned(),
                target,
            })
        };
        let rate = Figure::new("1 MiB", Unit::MegabytesPerS).against(rivals(Target::AtLeast(2.0)));
        let time = Figure::new("p50", Unit::Microseconds).against(rivals(Target::AtMost(0.5)));
        let mut report = Report::new("A machine".to_owned());
        for (who, samples) in [
            (Rds, [rds_rate, 60.0]),
            (ZeroMq, [1000.0, 100.0]),
            (Tcp, [4000.0, 30.0]),
        ] {
            report.record(&heading, rate.clone(), who, samples[0]);
            report.record(&heading, time.clone(), who, samples[1]);
        }
        report.end_suite();
        report
    }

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
    fn the_scoreboard_names_each_miss_and_each_loss() {
        let expected = "\
|        | 1 MiB, MB/s | p50, µs |
| :----- | ----------: | ------: |
| rds    |        3000 |    60.0 |
| ZeroMQ |        1000 |     100 |
| TCP    |        4000 |    30.0 |
| rds ÷  |             1 MiB |                        p50 |
| :----- | ----------------: | -------------------------: |
| ZeroMQ |   3.00 (≥ 2, met) | 0.600 (≤ 0.5, **not met**) |
| TCP    | 0.750, **slower** |           2.00, **slower** |";
        let text = race(3000.0).to_string();
        let table: Vec<_> = text.lines().filter(|line| line.starts_with('|')).collect();
        assert_eq!(table.join("\n"), expected);
    }

    #[test]
    fn one_miss_fails_a_table_and_no_verdict_is_no_pass() {
        let titled = |title| Heading {
            title,
            caption: String::new(),
            baseline: None,
        };
        assert_eq!(example().all_met(&titled("Example")), Some(false));
        assert_eq!(race(1.0).all_met(&titled("A race")), None);
    }

    #[test]
    fn a_saved_report_reads_back_the_same() {
        for report in [example(), race(3000.0)] {
            let read = Report::from_json(&report.to_json().unwrap()).unwrap();
            assert_eq!(read.to_string(), report.to_string());
        }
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
