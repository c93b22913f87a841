//! The whole picture. On a small screen the graphs go first, then the details, then a table.

use std::time::Instant;

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Padding, Paragraph, Widget, Wrap};

use super::columns::Listed;
use super::controls::{Controls, Cursor, Focus};
use super::model::{Model, Row};
use super::monitor::{Absence, Monitor};
use super::trouble::{self, Severity};
use super::{graphs, listing};
use crate::commands::info::{self, view::State};
use crate::text::printable;
use crate::units::{age, counted, grouped};

const SEPARATOR: &str = " · ";

pub fn all(buffer: &mut Buffer, monitor: &Monitor, controls: &mut Controls, now: Instant) {
    let Rect { width, height, .. } = buffer.area;
    let absence = monitor.absence(now);
    let status = match (&absence, monitor.model()) {
        (Some(absence), _) => away(absence),
        (None, model) => model.map_or_else(Vec::new, |model| health(model, width)),
    };
    let Some(model) = monitor.model() else {
        return wrapped(status).render(buffer.area, buffer);
    };

    let from = |least_height: u16, rows: u16| Length(if height >= least_height { rows } else { 0 });
    let wraps = (status.iter()).map(|line| line.width().div_ceil(width.max(1).into()));
    let status_rows = wraps.sum::<usize>().min(height.div_ceil(8).into()) as u16;
    // The graphs make room for a longer status, so that the tables hold still.
    let graph_rows = match width {
        ..60 => 0,
        _ => (3 + (height / 8).min(10))
            .saturating_sub(status_rows)
            .max(3),
    };
    let [
        title_area,
        status_area,
        graph_area,
        table_area,
        detail_area,
        key_area,
    ] = Layout::vertical([
        from(5, 1),
        Length(status_rows),
        from(20, graph_rows),
        Fill(1),
        from(12, 3),
        from(8, 1),
    ])
    .areas(buffer.area);

    tables(buffer, table_area, model, controls);
    let areas = (
        detail_area,
        Some(graph_area).filter(|_| controls.graphs_follow),
    );
    let graphed = match controls.focus_in(model) {
        Focus::Peers => selection(buffer, areas, &model.peers, &mut controls.peers),
        Focus::Sockets => selection(buffer, areas, &model.sockets, &mut controls.sockets),
    };
    title(model, graphed.as_deref(), width).render(title_area, buffer);
    if graphed.is_none() {
        graphs::draw(buffer, graph_area, graphs::HOST, &model.history);
    }
    if absence.is_some() {
        buffer.set_style(buffer.area, Style::new().fg(Color::Reset).dim().not_bold());
        buffer.set_style(status_area, Style::reset());
        buffer.set_style(key_area, Style::reset());
    }
    wrapped(status).render(status_area, buffer);
    keys(graphed.is_some()).render(key_area, buffer);
}

fn wrapped(lines: Vec<Line<'static>>) -> Paragraph<'static> {
    Paragraph::new(lines).wrap(Wrap { trim: false })
}

fn title(model: &Model, graphed: Option<&str>, width: u16) -> Line<'static> {
    let node = &model.node;
    let facts = [
        graphed.map(|name| format!("graphs of {name}")),
        Some(format!("up {}", age(node.uptime_seconds))),
        Some(format!("store {}%", trouble::store_percent(model))),
        (node.cluster.as_ref()).map(|name| format!("cluster {}", printable(name))),
        node.master.map(|master| format!("master {master}")),
    ];
    let mut line = Line::from(format!("rdsd {}", node.addr).bold());
    for fact in facts.into_iter().flatten() {
        // Half an address would mislead, so what does not fit is left out.
        let _ = append(&mut line, fact.into(), width);
    }
    line
}

/// Gives `part` back if `line` has no room for all of it.
fn append<'a>(line: &mut Line<'a>, part: Span<'a>, width: u16) -> Result<(), Span<'a>> {
    let separator = SEPARATOR.dim();
    if line.width() + separator.width() + part.width() > width.into() {
        return Err(part);
    }
    line.extend([separator, part]);
    Ok(())
}

fn away(absence: &Absence) -> Vec<Line<'static>> {
    let alarm = format!(" NO DAEMON for {} ", age(absence.lasted.as_secs()));
    vec![
        Line::from_iter([
            alarm.red().bold().reversed(),
            " This view goes on when it is back.".into(),
        ]),
        Line::from(absence.why.clone()).red(),
    ]
}

/// Everything that is wrong, on as many lines as it takes.
fn health(model: &Model, width: u16) -> Vec<Line<'static>> {
    let mut lines: Vec<Line> = Vec::new();
    for (severity, text) in trouble::of(model) {
        let text = match severity {
            Severity::Fault => text.red().bold(),
            Severity::Warning => text.yellow(),
        };
        let left_over = match lines.last_mut() {
            Some(line) => append(line, text, width).err(),
            None => Some(text),
        };
        lines.extend(left_over.map(Line::from));
    }
    if lines.is_empty() {
        let up = (model.peers.iter()).filter(|row| row.item.state == State::Up);
        let peers = counted(up.count() as u64, "peer");
        let sockets = counted(
            model.sockets.len() as u64 + model.node.hidden_sockets,
            "socket",
        );
        let facts = format!("{SEPARATOR}{peers} up{SEPARATOR}{sockets}");
        lines.push(Line::from_iter(["All is well".green(), facts.into()]));
    }
    lines
}

fn tables(buffer: &mut Buffer, area: Rect, model: &Model, controls: &mut Controls) {
    let focus = controls.focus_in(model);
    let no_peer = "No session yet: one opens with the first datagram to or from another host.";
    let peer_note = model.peers.is_empty().then(|| no_peer.into());
    let socket_note = info::hidden(model.node.hidden_sockets)
        .or_else(|| model.sockets.is_empty().then(|| "No port is bound.".into()));

    // Each has half, and whatever the other has no use for.
    let room = usize::from(area.height);
    let socket_lines = 1 + model.sockets.len() + socket_note.iter().len();
    let peer_lines = match focus {
        Focus::Peers if room < 6 => room,
        Focus::Sockets if room < 6 => 0,
        _ => {
            // With room to spare, a blank line parts them.
            let wanted = 2 + model.peers.len().max(1);
            wanted.min(room.div_ceil(2).max(room.saturating_sub(socket_lines)))
        }
    };
    let [peers, sockets] = Layout::vertical([Length(peer_lines as u16), Fill(1)]).areas(area);

    let peers = above_note(buffer, peers, model.peers.len(), peer_note);
    listing::draw(
        buffer,
        peers,
        &model.peers,
        &mut controls.peers,
        focus == Focus::Peers,
    );
    let sockets = above_note(buffer, sockets, model.sockets.len(), socket_note);
    listing::draw(
        buffer,
        sockets,
        &model.sockets,
        &mut controls.sockets,
        focus == Focus::Sockets,
    );
}

/// Writes `note` where a table of `rows` will end, and returns the room that is left for the table.
fn above_note(buffer: &mut Buffer, area: Rect, rows: usize, note: Option<String>) -> Rect {
    let Some(note) = note.filter(|_| area.height > 1) else {
        return area;
    };
    let lines = (1 + rows).min(usize::from(area.height) - 1);
    let [table, rest] = Layout::vertical([Length(lines as u16), Fill(1)]).areas(area);
    format!(" {note}").dim().render(rest, buffer);
    table
}

/// Draws the selected row's details, and its graphs if they have an area. Returns whose those are.
fn selection<T: Listed>(
    buffer: &mut Buffer,
    (detail_area, graph_area): (Rect, Option<Rect>),
    rows: &[Row<T>],
    cursor: &mut Cursor,
) -> Option<String> {
    let (rows, index) = cursor.locate(rows);
    let row = rows.get(index)?;
    let (heading, lines) = row.item.details(row.rates);
    let [place, all] = [index + 1, rows.len()].map(|number| grouped(number as u64));
    let place = Line::from(format!(" {} {place} of {all}", T::NOUN));
    let heading = Line::from_iter([row.item.name().bold(), format!(" {heading} ").into()]);
    let mut block = Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim());
    if heading.width() + place.width() <= detail_area.width.into() {
        block = block.title(place.right_aligned());
    }
    let block = block.title(heading.not_dim()).padding(Padding::left(1));
    // A line alone may wrap. Two must each keep to their own.
    let text = match lines.len() {
        1 => wrapped(lines),
        _ => Paragraph::new(lines),
    };
    text.block(block).render(detail_area, buffer);
    graphs::draw(buffer, graph_area?, T::GRAPHS, &row.history);
    Some(row.item.name())
}

fn keys(graphs_follow: bool) -> Line<'static> {
    let graph = if graphs_follow {
        "graph host"
    } else {
        "graph row"
    };
    let keys = [
        ("q", "quit"),
        ("Tab", "table"),
        ("↑↓", "select"),
        ("←→", "sort"),
        ("r", "reverse"),
        ("Enter", graph),
    ];
    let hint = |(key, does): (&'static str, &str)| -> [Span; 2] {
        [key.cyan().bold(), format!(" {does}   ").into()]
    };
    keys.into_iter().flat_map(hint).collect()
}
