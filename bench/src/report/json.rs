//! The report for programs.

use serde_json::{Map, Value, json};

use super::{Report, Row, Table};
use crate::contender::Contender;
use crate::stats::Summary;

impl Report {
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&json!({
            "machine": self.machine,
            "error": self.error,
            "tables": self.tables.iter().map(table).collect::<Value>(),
        }))
    }
}

fn table(
    Table {
        heading,
        notes,
        rows,
    }: &Table,
) -> Value {
    json!({
        "title": heading.title,
        "caption": heading.caption,
        "notes": notes,
        "baseline": heading.baseline.map(Contender::name),
        "rows": rows.iter().map(|each| row(each, heading.baseline)).collect::<Value>(),
    })
}

fn row(row: &Row, baseline: Option<Contender>) -> Value {
    let cell = |(who, samples): &(Contender, Vec<f64>)| {
        let mut cell = json!(Summary::of(samples));
        cell["samples"] = json!(samples);
        (who.name().to_owned(), cell)
    };
    json!({
        "label": row.figure.label,
        "unit": row.figure.unit,
        "contenders": row.samples.iter().map(cell).collect::<Map<_, _>>(),
        "ratio": row.ratio(baseline),
        "target": row.figure.target,
        "met": row.target_met(baseline),
    })
}
