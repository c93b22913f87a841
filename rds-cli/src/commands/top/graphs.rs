//! Histories as bars, with the newest at the right.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Widget};

use super::model::History;
use crate::units::{rough_bytes, rough_count, rough_micros};

const BARS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

#[derive(Clone, Copy, Debug)]
pub struct Graph {
    title: &'static str,
    colour: Color,
    unit: fn(f64) -> String,
}

const fn graph(title: &'static str, colour: Color, unit: fn(f64) -> String) -> Graph {
    Graph {
        title,
        colour,
        unit,
    }
}

pub const OUT: Graph = graph("Out", Color::Green, |it| rough_bytes(it) + "/s");
pub const IN: Graph = graph("In", Color::Blue, OUT.unit);
pub const DATAGRAMS: Graph = graph("Datagrams", Color::Cyan, |it| rough_count(it) + "/s");
pub const RESENT: Graph = graph("Resent", Color::Yellow, DATAGRAMS.unit);
pub const UNREAD: Graph = graph("Unread", Color::Magenta, rough_bytes);
pub const RTT: Graph = graph("RTT", Color::Magenta, |it| match it {
    0.0 => "-".into(),
    micros => rough_micros(micros),
});

/// In the order of the host's points.
pub const HOST: [Graph; 4] = [OUT, IN, DATAGRAMS, graph("Worst RTT", RTT.colour, RTT.unit)];

/// Side by side, each with its latest value above it and its scale below.
pub fn draw(buffer: &mut Buffer, area: Rect, graphs: [Graph; 4], history: &History) {
    let areas = Layout::horizontal([Constraint::Fill(1); 4]).spacing(2);
    for (index, (graph, area)) in graphs.iter().zip(areas.areas::<4>(area)).enumerate() {
        let points = history.newest_first().take(area.width.into());
        let values = Vec::from_iter(points.map(|point| Some(point?[index])));
        let top = values.iter().flatten().copied().fold(0.0, f32::max);
        let show = |value: f32| (graph.unit)(value.into());
        let latest = values.first().copied().flatten().map_or("-".into(), show);
        let scale = (top > 0.0).then(|| format!(" max {}", show(top)));
        let block = Block::new()
            .title(Line::from_iter([
                graph.title.fg(graph.colour),
                " ".into(),
                latest.bold(),
            ]))
            .borders(Borders::BOTTOM)
            .border_style(Style::new().dim())
            .title_bottom(Line::from(scale.unwrap_or_default()).right_aligned());
        let plot = block.inner(area);
        block.render(area, buffer);
        for (x, value) in (plot.left()..plot.right()).rev().zip(values) {
            let mut left = eighths(value, top, plot.height);
            for y in (plot.top()..plot.bottom()).rev() {
                buffer[(x, y)]
                    .set_symbol(BARS[left.min(8)])
                    .set_fg(graph.colour);
                left = left.saturating_sub(8);
            }
        }
    }
}

/// The last few samples of bytes out and in together, on one line and to a scale of their own.
pub fn trend(history: &History, samples: usize) -> String {
    let points = history.newest_first().take(samples);
    let values = Vec::from_iter(points.map(|point| point.map(|[out, into, ..]| out + into)));
    let top = values.iter().flatten().copied().fold(0.0, f32::max);
    // Short of a full cell, so that the rows do not run together.
    let bar = |&value| BARS[(eighths(value, top, 1) * 3).div_ceil(4)];
    values.iter().rev().map(bar).collect()
}

/// A bar's height. It is rounded up, so that only nothing looks like nothing.
fn eighths(value: Option<f32>, top: f32, rows: u16) -> usize {
    let share = value.filter(|&it| it > 0.0).map_or(0.0, |it| it / top);
    (share * 8.0 * f32::from(rows)).ceil() as usize
}
