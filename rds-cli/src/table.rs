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

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Several values in one cell.
pub fn listed(values: impl IntoIterator<Item = impl ToString>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    or_dash((!values.is_empty()).then(|| values.join(",")))
}
