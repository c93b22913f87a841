//! The report for programs, and for publishing later.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Figure, Report, Rival, Row, Table, Target, Unit};
use crate::contender::Contender;
use crate::stats::Summary;

#[derive(Serialize, Deserialize)]
struct SavedReport {
    machine: String,
    error: Option<String>,
    tables: Vec<SavedTable>,
}

#[derive(Serialize, Deserialize)]
struct SavedTable {
    title: String,
    caption: String,
    notes: BTreeSet<String>,
    baseline: Option<String>,
    complete: bool,
    rows: Vec<SavedRow>,
}

#[derive(Serialize, Deserialize)]
struct SavedRow {
    label: String,
    unit: Unit,
    subject: String,
    contenders: BTreeMap<String, SavedCell>,
    ratio: Option<f64>,
    target: Option<Target>,
    met: Option<bool>,
    rivals: Vec<Rival>,
}

#[derive(Serialize, Deserialize)]
struct SavedCell {
    #[serde(flatten, skip_deserializing)]
    summary: Option<Summary>,
    /// JSON has only `null` for what is not finite.
    samples: Vec<Option<f64>>,
}

impl Report {
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&SavedReport {
            machine: self.machine.clone(),
            error: self.error.clone(),
            tables: self.tables.iter().map(save_table).collect(),
        })
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let saved: SavedReport = serde_json::from_str(text)?;
        let tables = saved.tables.into_iter().map(load_table);
        Ok(Self {
            tables: tables.collect::<Result<_>>()?,
            error: saved.error,
            ..Self::new(saved.machine)
        })
    }
}

fn save_table(table: &Table) -> SavedTable {
    let row = |row| save_row(row, table.baseline);
    SavedTable {
        title: table.title.clone(),
        caption: table.caption.clone(),
        notes: table.notes.clone(),
        baseline: table.baseline.map(|who| who.name().to_owned()),
        complete: table.is_complete,
        rows: table.rows.iter().map(row).collect(),
    }
}

fn save_row(row: &Row, baseline: Option<Contender>) -> SavedRow {
    let cell = |(who, samples): &(Contender, Vec<f64>)| {
        let summary = Summary::of(samples);
        let samples = samples.iter().copied().map(Some).collect();
        (who.name().to_owned(), SavedCell { summary, samples })
    };
    SavedRow {
        label: row.figure.label.clone(),
        unit: row.figure.unit,
        subject: row.figure.subject.name().to_owned(),
        contenders: row.samples.iter().map(cell).collect(),
        ratio: row.ratio(baseline),
        target: row.figure.target,
        met: row.target_met(baseline),
        rivals: row.figure.rivals.clone(),
    }
}

fn load_table(saved: SavedTable) -> Result<Table> {
    Ok(Table {
        title: saved.title,
        caption: saved.caption,
        baseline: saved.baseline.as_deref().map(named).transpose()?,
        notes: saved.notes,
        rows: (saved.rows.into_iter().map(load_row)).collect::<Result<_>>()?,
        is_complete: saved.complete,
    })
}

fn load_row(saved: SavedRow) -> Result<Row> {
    let cell = |(name, cell): (String, SavedCell)| {
        let samples = cell.samples.into_iter().map(|it| it.unwrap_or(f64::NAN));
        Ok((named(&name)?, samples.collect()))
    };
    Ok(Row {
        figure: Figure::new(saved.label, saved.unit)
            .judging(named(&saved.subject)?)
            .with_target(saved.target)
            .against(saved.rivals),
        samples: (saved.contenders.into_iter().map(cell)).collect::<Result<_>>()?,
    })
}

fn named(name: &str) -> Result<Contender> {
    let mut all = Contender::value_variants().iter().copied();
    all.find(|who| who.name() == name)
        .with_context(|| format!("no contender is called {name:?}"))
}
