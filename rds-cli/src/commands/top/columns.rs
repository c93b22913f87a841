//! What is shown of a peer and of a socket: columns, their orders, graphs and details.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::graphs::{self, Graph};
use super::model::{PeerRates, Row, SocketRates, Subject};
use crate::commands::info::view::{Session, Socket, State};
use crate::table::or_dash;
use crate::text::printable;
use crate::units::{bytes, counted, grouped, rough_bytes, rough_count, rough_micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SortKey {
    /// Those in trouble first, then the busiest
    State,
    /// By address, and by port
    #[value(aliases = ["peer", "port"])]
    Name,
    /// Bytes sent each second
    Out,
    /// Bytes received each second
    In,
    /// Bytes waiting to be delivered
    #[value(alias = "send-q")]
    Queued,
    /// Peers, by round trip
    Rtt,
    /// Peers, by retransmissions each second
    Resent,
    /// Sockets, by bytes waiting to be read
    #[value(alias = "recv-q")]
    Unread,
    /// Sockets, by owner
    User,
    /// Sockets, by program
    Process,
}

type Compare<T> = fn(&Row<T>, &Row<T>) -> Ordering;

#[derive(Debug)]
pub struct Column<T: Subject> {
    pub title: &'static str,
    /// As `table::fitting` takes it.
    pub rank: u8,
    /// Within these it is as wide as its cells.
    pub width: RangeInclusive<usize>,
    /// Figures stand to the right, and the largest sorts first.
    pub is_figure: bool,
    pub cell: fn(&Row<T>) -> Span<'static>,
    pub sort: Option<(SortKey, Compare<T>)>,
}

impl<T: Subject> Column<T> {
    const fn text(
        title: &'static str,
        rank: u8,
        width: RangeInclusive<usize>,
        cell: fn(&Row<T>) -> Span<'static>,
    ) -> Self {
        Self {
            title,
            rank,
            width,
            is_figure: false,
            cell,
            sort: None,
        }
    }

    /// Its width is fixed, so that nothing shifts as it changes.
    const fn figure(
        title: &'static str,
        rank: u8,
        width: usize,
        cell: fn(&Row<T>) -> Span<'static>,
    ) -> Self {
        Self {
            is_figure: true,
            ..Self::text(title, rank, width..=width, cell)
        }
    }

    const fn sorted(mut self, key: SortKey, compare: Compare<T>) -> Self {
        self.sort = Some((key, compare));
        self
    }
}

pub trait Listed: Subject + Sized + 'static {
    const NOUN: &str;
    const COLUMNS: &[Column<Self>];
    /// In the order of its points.
    const GRAPHS: [Graph; 4];

    fn name(&self) -> String;
    /// The rest of a heading that begins with its name, and up to two lines.
    fn details(&self, rates: Option<Self::Rates>) -> (String, Vec<Line<'static>>);
}

impl Listed for Session {
    const NOUN: &str = "peer";
    const COLUMNS: &[Column<Self>] = &[
        Column::<Self>::text("PEER", 0, 5..=39, |row| row.id.clone().into())
            .sorted(SortKey::Name, |a, b| a.item.peer.cmp(&b.item.peer)),
        Column::<Self>::text("STATE", 0, 10..=10, |row| match row.item.state {
            State::Up if row.stuck_port().is_some() => "BLOCKED".red().bold(),
            State::Up if row.item.alternate_path().is_some() => "rerouted".yellow(),
            other => state(other),
        })
        .sorted(SortKey::State, |a, b| {
            let rank = |row: &Row<Self>| {
                let is_on_primary = row.item.alternate_path().is_none();
                (row.item.state, row.stuck_port().is_none(), is_on_primary)
            };
            rank(a).cmp(&rank(b)).then_with(|| busier(a, b))
        }),
        bytes_out(1),
        bytes_in(4),
        Column::<Self>::figure("RTT", 2, 7, |row| match row.item.rtt_us {
            0 => "-".dim(),
            micros => rough_micros(micros as f64).into(),
        })
        .sorted(SortKey::Rtt, |a, b| b.item.rtt_us.cmp(&a.item.rtt_us)),
        Column::<Self>::figure("RESENT/s", 3, 9, |row| {
            figure(latest(row, 2), |rate| rough_count(rate).yellow())
        })
        .sorted(SortKey::Resent, larger::<_, 2>),
        Column::<Self>::figure("QUEUED", 5, 8, |row| size(row.item.queued_bytes))
            .sorted(SortKey::Queued, |a, b| {
                b.item.queued_bytes.cmp(&a.item.queued_bytes)
            }),
        Column::<Self>::figure("WINDOW", 7, 8, |row| size(row.item.window_bytes)),
        Column::<Self>::figure("MTU", 8, 6, |row| {
            or_dash((row.item.mtu != 0).then_some(row.item.mtu)).into()
        }),
        trend(6),
        Column::<Self>::text("LAST ERROR", 9, 10..=60, |row| text(&row.item.last_error)),
    ];
    const GRAPHS: [Graph; 4] = [graphs::OUT, graphs::IN, graphs::RESENT, graphs::RTT];

    fn name(&self) -> String {
        self.peer.to_string()
    }

    fn details(&self, rates: Option<PeerRates>) -> (String, Vec<Line<'static>>) {
        let key = self.key.as_ref().map(|key| match key.as_str() {
            "unauthenticated" => format!(", {key}"),
            _ => format!(", key {key}"),
        });
        let key = key.unwrap_or_default();
        let connections = match self.connections {
            0 => "never connected".into(),
            1 => "connected once".into(),
            times => format!("connected {}", counted(times, "time")),
        };
        let connection = self.path.map(|path| {
            let (window, resent) = (bytes(self.window_bytes), grouped(self.retransmissions));
            format!("MTU {}, window {window}, {resent} resent, {path}", self.mtu).into()
        });
        let error = self.last_error.as_ref().map(|error| {
            let line = Line::from(format!("last error: {}", printable(error)));
            // An error that it has got over is only history.
            match self.state {
                State::Down | State::Connecting => line.red(),
                _ => line.dim(),
            }
        });
        let stuck = rates.and_then(|rates| rates.stuck_port).map(|port| {
            let line =
                format!("its port {port} takes nothing, so senders here wait: run `top` there");
            Line::from(line).red()
        });
        (
            format!("{}{key}, {connections}", printable(&self.transport)),
            connection.into_iter().chain(stuck.or(error)).collect(),
        )
    }
}

impl Listed for Socket {
    const NOUN: &str = "socket";
    const COLUMNS: &[Column<Self>] = &[
        Column::<Self>::text("PORT", 0, 5..=5, |row| row.item.port.to_string().into())
            .sorted(SortKey::Name, |a, b| a.item.port.cmp(&b.item.port)),
        Column::<Self>::text("STATE", 0, 10..=10, |row| state(row.item.state))
            .sorted(SortKey::State, |a, b| {
                a.item.state.cmp(&b.item.state).then_with(|| busier(a, b))
            }),
        bytes_out(2),
        bytes_in(2),
        Column::<Self>::figure("SEND-Q", 4, 8, |row| size(row.item.send_queue_bytes))
            .sorted(SortKey::Queued, |a, b| {
                b.item.send_queue_bytes.cmp(&a.item.send_queue_bytes)
            }),
        Column::<Self>::figure("RECV-Q", 3, 8, |row| match row.item.state {
            State::Congested => size(row.item.receive_queue_bytes).red(),
            _ => size(row.item.receive_queue_bytes),
        })
        .sorted(SortKey::Unread, |a, b| {
            b.item.receive_queue_bytes.cmp(&a.item.receive_queue_bytes)
        }),
        Column::<Self>::figure("DGRAMS/s", 7, 9, |row| {
            figure(latest(row, 2), |rate| rough_count(rate).into())
        }),
        trend(8),
        Column::<Self>::figure("PID", 6, 7, |row| or_dash(row.item.pid).into()),
        Column::<Self>::text("USER", 5, 5..=16, |row| printable(&row.item.owner()).into())
            .sorted(SortKey::User, |a, b| {
                (&a.item.user, a.item.uid).cmp(&(&b.item.user, b.item.uid))
            }),
        Column::<Self>::text("PROCESS", 1, 8..=15, |row| text(&row.item.process))
            .sorted(SortKey::Process, |a, b| a.item.process.cmp(&b.item.process)),
    ];
    const GRAPHS: [Graph; 4] = [graphs::OUT, graphs::IN, graphs::DATAGRAMS, graphs::UNREAD];

    fn name(&self) -> String {
        format!("port {}", self.port)
    }

    fn details(&self, _: Option<SocketRates>) -> (String, Vec<Line<'static>>) {
        let [sent, received, unread, buffer] = [
            self.sent_bytes,
            self.received_bytes,
            self.receive_queue_bytes,
            self.receive_buffer_bytes,
        ]
        .map(bytes);
        let totals = format!(
            "sent {} ({sent}), received {} ({received})",
            counted(self.datagrams_sent, "datagram"),
            grouped(self.datagrams_received)
        );
        let queue = format!("{unread} unread, in a buffer of {buffer}");
        let queue = match self.state {
            State::Congested => Line::from(format!("{queue}: senders wait until it reads")).red(),
            State::Lingering => "closed, with datagrams still on their way".into(),
            _ => queue.into(),
        };
        let (process, pid) = (or_dash(self.process.as_ref()), or_dash(self.pid));
        let heading = format!("{process}, pid {pid}, user {}", self.owner());
        (printable(&heading), vec![totals.into(), queue])
    }
}

const fn bytes_out<T: Subject>(rank: u8) -> Column<T> {
    Column::figure("OUT/s", rank, 8, byte_rate::<T, 0>).sorted(SortKey::Out, larger::<T, 0>)
}

const fn bytes_in<T: Subject>(rank: u8) -> Column<T> {
    Column::figure("IN/s", rank, 8, byte_rate::<T, 1>).sorted(SortKey::In, larger::<T, 1>)
}

const fn trend<T: Subject>(rank: u8) -> Column<T> {
    const SAMPLES: usize = 8;
    Column::figure("TRAFFIC", rank, SAMPLES + 1, |row| {
        graphs::trend(&row.history, SAMPLES).cyan()
    })
}

/// What the graph with this index shows of the last sample.
fn latest<T: Subject>(row: &Row<T>, graph: usize) -> Option<f64> {
    row.rates.map(|rates| row.item.point(rates)[graph].into())
}

fn byte_rate<T: Subject, const GRAPH: usize>(row: &Row<T>) -> Span<'static> {
    figure(latest(row, GRAPH), |rate| rough_bytes(rate).into())
}

fn larger<T: Subject, const GRAPH: usize>(a: &Row<T>, b: &Row<T>) -> Ordering {
    let [a, b] = [a, b].map(|row| latest(row, GRAPH).unwrap_or(0.0));
    b.total_cmp(&a)
}

fn busier<T: Subject>(a: &Row<T>, b: &Row<T>) -> Ordering {
    let [a, b] = [a, b].map(|row| latest(row, 0).unwrap_or(0.0) + latest(row, 1).unwrap_or(0.0));
    b.total_cmp(&a)
}

/// Nothing and zero are dim, so that the eye goes to the rest.
fn figure(value: Option<f64>, show: fn(f64) -> Span<'static>) -> Span<'static> {
    match value {
        None => "-".dim(),
        Some(0.0) => "0".dim(),
        Some(value) => show(value),
    }
}

fn size(count: u64) -> Span<'static> {
    figure(Some(count as f64), |count| rough_bytes(count).into())
}

fn text(value: &Option<String>) -> Span<'static> {
    value.as_ref().map_or("-".dim(), |it| printable(it).into())
}

/// Trouble is in capitals, which needs no colour.
fn state(state: State) -> Span<'static> {
    let name = state.to_string();
    match state {
        State::Down | State::Congested => name.to_uppercase().red().bold(),
        State::Connecting | State::Lingering => name.yellow(),
        State::Up | State::Open => name.fg(Color::Green),
        State::Idle => name.dim(),
    }
}
