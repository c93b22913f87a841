//! A table that gives up its lesser columns, rather than wrap on a narrow terminal.

use ratatui::text::Span;

use crate::table::fitting;
use crate::text::printable;

const GAP: usize = 2;

/// A title, a rank as `fitting` takes it, and the cell for a row.
pub type Column<T> = (&'static str, u8, fn(&T) -> String);

#[derive(Debug)]
pub struct Grid {
    /// The header, then a line for each row.
    pub lines: Vec<String>,
    pub left_out: Vec<&'static str>,
}

impl Grid {
    pub fn new<T>(columns: &[Column<T>], rows: &[T], room: Option<usize>) -> Self {
        let width = |cell: &String| Span::raw(cell).width();
        let cells = Vec::from_iter(columns.iter().map(|&(title, _, cell)| {
            let cells = rows.iter().map(|row| printable(&cell(row)));
            Vec::from_iter([title.to_owned()].into_iter().chain(cells))
        }));
        let sizes = Vec::from_iter(cells.iter().zip(columns).map(|(cells, &(_, rank, _))| {
            (cells.iter().map(width).max().unwrap_or(0) + GAP, rank)
        }));
        let kept = fitting(&sizes, room.map_or(usize::MAX, |room| room + GAP));
        let line = |row: usize| {
            let padded = kept.iter().map(|&column| {
                let cell = &cells[column][row];
                format!("{cell}{}", " ".repeat(sizes[column].0 - width(cell)))
            });
            String::from_iter(padded).trim_end().to_owned()
        };
        let left_out = (0..columns.len()).filter(|column| !kept.contains(column));
        Self {
            lines: (0..=rows.len()).map(line).collect(),
            left_out: left_out.map(|column| columns[column].0).collect(),
        }
    }
}
