//! The report for people: Markdown, padded so that it also reads well in a terminal.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::iter::once;

use super::scoreboard::{Score, Scoreboard};
use super::{Figure, Report, Row, Table, Target, Unit};
use crate::stats::Summary;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.", self.machine)?;
        writeln!(f, "Figures are medians, with the range of the samples.")?;
        if let Some(error) = &self.error {
            writeln!(f, "\n**Incomplete:** {error}.")?;
        }
        for table in &self.tables {
            write!(f, "\n### {}\n\n{table}", table.title)?;
        }
        match Scoreboard::of(&self.tables) {
            Some(scoreboard) => write!(f, "\n### {}\n\n{scoreboard}", Scoreboard::TITLE),
            None => Ok(()),
        }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for line in once(&self.caption).chain(&self.notes) {
            writeln!(f, "{line}")?;
        }
        let columns = self.columns();
        // With nothing but many contenders, it is narrower on its side.
        let contenders = self.contenders().len();
        if columns.len() == 1 + contenders && contenders > self.rows.len().max(2) {
            let turned = |row: usize| columns.iter().map(|it| it[row].clone()).collect();
            return grid(f, &(0..=self.rows.len()).map(turned).collect::<Vec<_>>());
        }
        grid(f, &columns)
    }
}

impl Display for Scoreboard<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "rds's median over the other's, with its target. More is better for a rate, and less \
             for a round trip."
        )?;
        let notes: BTreeSet<_> = self.sources.iter().flat_map(|it| &it.notes).collect();
        notes.iter().try_for_each(|note| writeln!(f, "{note}"))?;
        let names = once(&"rds ÷").chain(&self.rivals).map(ToString::to_string);
        let column = |figure: &&str| {
            let cell = |rival: &&str| self.score(rival, figure).map(|it| it.to_string());
            let cells = self.rivals.iter().map(cell).map(Option::unwrap_or_default);
            once(figure.to_string()).chain(cells).collect()
        };
        let columns = once(names.collect()).chain(self.figures.iter().map(column));
        grid(f, &columns.collect::<Vec<_>>())
    }
}

impl Display for Score {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&three_digits(self.ratio))?;
        if self.is_loss() {
            f.write_str(", **slower**")?;
        }
        match self.target {
            Some(target) if target.admits(self.ratio) => write!(f, " ({target}, met)"),
            Some(target) => write!(f, " ({target}, **not met**)"),
            None => Ok(()),
        }
    }
}

/// Writes an empty line and a table. Each column has its title first.
fn grid(f: &mut Formatter<'_>, columns: &[Vec<String>]) -> fmt::Result {
    let mut lines = vec![String::new(); columns.first().map_or(0, Vec::len) + 1];
    for (index, column) in columns.iter().enumerate() {
        let widest = column.iter().map(|cell| cell.chars().count()).max();
        let width = widest.unwrap_or_default().max(3);
        let dashes = "-".repeat(width - 1);
        let rule = match index {
            0 => format!(":{dashes}"),
            _ => format!("{dashes}:"),
        };
        let cells = [&column[0], &rule].into_iter().chain(&column[1..]);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &match index {
                0 => format!("| {cell:<width$} |"),
                _ => format!(" {cell:>width$} |"),
            };
        }
    }
    writeln!(f, "\n{}", lines.join("\n"))
}

impl Table {
    /// Each column that has anything to show, with its title first.
    fn columns(&self) -> Vec<Vec<String>> {
        let mut columns = Vec::new();
        let mut add = |title: &str, cell: &dyn Fn(&Row) -> Option<String>| {
            if self.rows.iter().any(|row| cell(row).is_some()) {
                let cells = self.rows.iter().map(|row| cell(row).unwrap_or_default());
                columns.push(once(title.to_owned()).chain(cells).collect());
            }
        };
        add("", &|row| Some(row.figure.to_string()));
        for who in self.contenders() {
            add(who.name(), &|row| Some(row.summary(who)?.to_string()));
        }
        let baseline = self.baseline;
        if let (Some(peer), Some(row)) = (baseline, self.rows.first()) {
            let title = format!("{} ÷ {}", row.figure.subject.name(), peer.name());
            add(&title, &|row| row.ratio(baseline).map(three_digits));
        }
        add("Target", &|row| {
            row.target_met(baseline)?;
            Some(row.figure.target?.to_string())
        });
        add("Met", &|row| {
            let met = row.target_met(baseline)?;
            Some(if met { "yes" } else { "**no**" }.to_owned())
        });
        columns
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.label, self.unit)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [median, min, max] = [self.median, self.min, self.max].map(three_digits);
        if self.min == self.max {
            write!(f, "{median}")
        } else {
            write!(f, "{median} ({min}–{max})")
        }
    }
}

impl Display for Unit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MillionPerS => "M/s",
            Self::MegabytesPerS => "MB/s",
            Self::Microseconds => "µs",
            Self::Instructions => "instructions",
            Self::Percent => "%",
            Self::Kibibytes => "KiB",
            Self::Seconds => "s",
            Self::Count => "count",
            Self::Times => "times",
        })
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(low) => write!(f, "≥ {low}"),
            Self::AtMost(high) => write!(f, "≤ {high}"),
            Self::Between(low, high) => write!(f, "{low}–{high}"),
        }
    }
}

/// At least three significant digits, and no exponent.
pub fn three_digits(value: f64) -> String {
    let decimals = if value.is_normal() {
        (2.0 - value.abs().log10().floor()).max(0.0) as usize
    } else {
        0
    };
    format!("{value:.decimals$}")
}
