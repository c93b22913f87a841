//! Drawing one table, with the columns that there is room for.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, HighlightSpacing, StatefulWidget, Table, TableState};

use super::columns::{Column, Listed};
use super::controls::{Cursor, Order};
use super::model::Row;
use crate::table::fitting;

/// No address or name takes more of the width than this, unless it is as short as any IPv4 address.
const WIDEST_NAME_PERCENT: usize = 28;
const IPV4_CHARS: usize = 15;

pub fn draw<T: Listed>(
    buffer: &mut Buffer,
    area: Rect,
    rows: &[Row<T>],
    cursor: &mut Cursor,
    has_focus: bool,
) {
    if area.is_empty() {
        return;
    }
    let (rows, selected) = cursor.locate(rows);
    let room = usize::from(area.height - 1);
    let (first, order) = (cursor.scroll(rows.len(), room), cursor.order);
    let columns = lay_out(&rows, order, area.width.into());

    let body = rows.iter().enumerate().skip(first).take(room);
    let body = body.map(|(index, row)| {
        widgets::Row::new(columns.iter().map(|&(column, width)| {
            let mut cell = elided((column.cell)(row), width);
            // In reverse video, a cell's colour would be a patch on the bar.
            if has_focus && index == selected {
                cell.style = Style::new();
            }
            aligned(column, cell)
        }))
    });
    let titles = (columns.iter()).map(|&(column, _)| aligned(column, title(column, order)));
    let header = Style::new().bold().underlined();
    let header = header.fg(if has_focus { Color::Cyan } else { Color::Reset });
    let widths = (columns.iter()).map(|&(_, width)| Constraint::Length(width as u16));
    let is_red = |row| (columns.iter()).any(|(it, _)| (it.cell)(row).style.fg == Some(Color::Red));
    let bar = match rows.get(selected) {
        Some(row) if is_red(row) => Style::new().reversed().red(),
        _ => Style::new().reversed(),
    };
    let table = Table::new(body, widths)
        .header(widgets::Row::new(titles).style(header))
        .highlight_symbol(" ")
        .highlight_spacing(HighlightSpacing::Always)
        .row_highlight_style(bar);
    let mut state = TableState::new().with_selected(has_focus.then_some(selected - first));
    table.render(area, buffer, &mut state);
    draw_scrollbar(buffer, area, first, rows.len());
}

/// The columns that fit, and their widths. The one that gives the order is always among them.
fn lay_out<T: Listed>(
    rows: &[&Row<T>],
    order: Order,
    room: usize,
) -> Vec<(&'static Column<T>, usize)> {
    let widest = (room * WIDEST_NAME_PERCENT / 100).max(IPV4_CHARS);
    let width = |column: &Column<T>| match column.width.clone().into_inner() {
        (least, most) if least == most => least,
        (least, most) => {
            let cells = rows.iter().map(|row| (column.cell)(row).width());
            cells.max().unwrap_or(0).clamp(least, most.min(widest))
        }
    };
    let sizes = Vec::from_iter(T::COLUMNS.iter().map(|column| {
        let rank = if order.is_by(column) { 0 } else { column.rank };
        (width(column) + 1, rank)
    }));
    // Each has a space before it, and the scrollbar has the last cell.
    let kept = fitting(&sizes, room.saturating_sub(1)).into_iter();
    kept.map(|index| (&T::COLUMNS[index], sizes[index].0 - 1))
        .collect()
}

fn title<T: Listed>(column: &Column<T>, order: Order) -> Span<'static> {
    let descends = column.is_figure != order.is_reversed;
    let (title, arrow) = (column.title, if descends { '▼' } else { '▲' });
    match (order.is_by(column), column.is_figure) {
        (false, _) => title.into(),
        (true, false) => format!("{title}{arrow}").into(),
        (true, true) => format!("{arrow}{title}").into(),
    }
}

fn aligned<T: Listed>(column: &Column<T>, cell: Span<'static>) -> Line<'static> {
    if column.is_figure {
        cell.into_right_aligned_line()
    } else {
        cell.into()
    }
}

/// Cuts the middle out of what is too wide. Hosts differ at the end of their addresses.
fn elided(mut cell: Span<'static>, width: usize) -> Span<'static> {
    let characters = Vec::from_iter(cell.content.chars());
    let mut kept = width.min(characters.len());
    while cell.width() > width && kept > 0 {
        kept -= 1;
        let (head, tail) = (kept / 2, characters.len() - kept.div_ceil(2));
        let parts = [&characters[..head], &['…'], &characters[tail..]];
        cell.content = String::from_iter(parts.concat()).into();
    }
    cell
}

/// Beside the rows of a table that has more than `area` shows.
fn draw_scrollbar(buffer: &mut Buffer, area: Rect, first: usize, rows: usize) {
    let room = usize::from(area.height - 1);
    if rows <= room {
        return;
    }
    let length = (room * room / rows).max(1);
    let start = first * room.saturating_sub(length) / (rows - room);
    for (line, y) in (area.top() + 1..area.bottom()).enumerate() {
        let is_thumb = (start..start + length).contains(&line);
        let mark = if is_thumb { "┃".into() } else { "│".dim() };
        buffer.set_span(area.right() - 1, y, &mark, 1);
    }
}
