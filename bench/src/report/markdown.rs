//! The report for people: Markdown, padded so that it also reads well in a terminal.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;

use super::{Report, Row, Table, Target, Unit};
use crate::contender::Contender;
use crate::stats::Summary;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.", self.machine)?;
        writeln!(f, "Figures are medians, with the range of the samples.")?;
        if let Some(error) = &self.error {
            writeln!(f, "\n**Incomplete:** {error}.")?;
        }
        self.tables.iter().try_for_each(|table| table.fmt(f))
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n### {}\n", self.heading.title)?;
        writeln!(f, "{}", self.heading.caption)?;
        for note in &self.notes {
            writeln!(f, "{note}")?;
        }
        writeln!(f)?;
        let columns = self.columns();
        let mut lines = vec![String::new(); self.rows.len() + 2];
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
        writeln!(f, "{}", lines.join("\n"))
    }
}

impl Table {
    /// Each column that has anything to show, with its title first.
    fn columns(&self) -> Vec<Vec<String>> {
        let mut columns = Vec::new();
        let mut add = |title: &str, cell: &dyn Fn(&Row) -> Option<String>| {
            if self.rows.iter().any(|row| cell(row).is_some()) {
                let cells = self.rows.iter().map(|row| cell(row).unwrap_or_default());
                columns.push(std::iter::once(title.to_owned()).chain(cells).collect());
            }
        };
        add("", &|row| {
            Some(format!("{}, {}", row.figure.label, row.figure.unit))
        });
        for &who in Contender::value_variants() {
            add(who.name(), &|row| Some(row.summary(who)?.to_string()));
        }
        let baseline = self.heading.baseline;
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
fn three_digits(value: f64) -> String {
    let decimals = if value.is_normal() {
        (2.0 - value.abs().log10().floor()).max(0.0) as usize
    } else {
        0
    };
    format!("{value:.decimals$}")
}
