//! Rows of text in aligned columns.

use std::io::Write;

use tabwriter::TabWriter;

use crate::text::printable;

/// Aligned columns, or nothing if there is no row. A cell may hold any text.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let rows: Vec<_> = rows
        .map(|row| row.map(|cell| printable(&cell)).join("\t"))
        .collect();
    if rows.is_empty() {
        return None;
    }
    let mut aligned = Vec::new();
    let mut writer = TabWriter::new(&mut aligned);
    write!(writer, "{}\n{}", header.join("\t"), rows.join("\n"))
        .and_then(|()| writer.flush())
        .expect("a Vec takes any write");
    Some(String::from_utf8_lossy(&aligned).into_owned())
}

/// The indices of the columns that fit in `room`, given each one's width with its gap, and its rank.
/// Those of the highest rank are left out first, together, and those of rank 0 never.
pub fn fitting(columns: &[(usize, u8)], room: usize) -> Vec<usize> {
    let mut kept = Vec::from_iter(0..columns.len());
    while kept.iter().map(|&index| columns[index].0).sum::<usize>() > room {
        match kept.iter().map(|&index| columns[index].1).max() {
            Some(highest @ 1..) => kept.retain(|&index| columns[index].1 != highest),
            _ => break,
        }
    }
    kept
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Several values in one cell.
pub fn listed(values: impl IntoIterator<Item = impl ToString>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    or_dash((!values.is_empty()).then(|| values.join(",")))
}
