//! The daemon's state as text.

use std::time::Duration;

use super::Topic;
use super::grid::{Column, Grid};
use super::view::{Node, Session, Socket, User};
use crate::counters::{drops, meaning};
use crate::table::{listed, or_dash};
use crate::text::printable;
use crate::units::{Micros, age, bytes, grouped};

const SOCKETS: &[Column<Socket>] = &[
    ("PORT", 0, |it| it.port.to_string()),
    ("STATE", 0, |it| it.state.to_string()),
    ("SEND-Q", 0, |it| bytes(it.send_queue_bytes)),
    ("RECV-Q", 0, |it| bytes(it.receive_queue_bytes)),
    ("BUFFER", 4, |it| bytes(it.receive_buffer_bytes)),
    ("SENT", 3, |it| bytes(it.sent_bytes)),
    ("RECEIVED", 3, |it| bytes(it.received_bytes)),
    ("DGRAMS-OUT", 5, |it| grouped(it.datagrams_sent)),
    ("DGRAMS-IN", 5, |it| grouped(it.datagrams_received)),
    ("ID", 6, |it| it.id.clone()),
    ("USER", 0, Socket::owner),
    ("PID", 1, |it| or_dash(it.pid)),
    ("PROCESS", 2, |it| or_dash(it.process.as_ref())),
];

const LAST_ERROR: &str = "LAST-ERROR";
const HELD_PORTS: &str = "HELD-PORTS";
const REMOTE: &str = "REMOTE";

const SESSIONS: &[Column<Session>] = &[
    ("PEER", 0, |it| it.peer.to_string()),
    ("STATE", 0, |it| it.state.to_string()),
    ("TRANSPORT", 7, |it| it.transport.clone()),
    ("KEY", 6, |it| or_dash(it.key.as_ref())),
    ("PATH", 5, |it| or_dash(it.path.map(|path| path.kind()))),
    ("LOCAL", 9, |it| or_dash(it.path.map(|path| path.local))),
    (REMOTE, 9, |it| or_dash(it.path.map(|path| path.remote))),
    ("MTU", 3, |it| or_dash((it.mtu != 0).then_some(it.mtu))),
    ("RTT", 0, |it| {
        or_dash((it.rtt_us != 0).then(|| Micros::from(Duration::from_micros(it.rtt_us))))
    }),
    ("WINDOW", 4, |it| {
        or_dash((it.window_bytes != 0).then(|| bytes(it.window_bytes)))
    }),
    ("RESENT", 1, |it| grouped(it.retransmissions)),
    ("QUEUED", 2, |it| bytes(it.queued_bytes)),
    ("SENT", 8, |it| bytes(it.sent_bytes)),
    ("RECEIVED", 8, |it| bytes(it.received_bytes)),
    (HELD_PORTS, 10, |it| {
        listed(it.held_ports.iter().map(|held| held.port))
    }),
    (LAST_ERROR, 10, |it| or_dash(it.last_error.as_ref())),
];

const USERS: &[Column<User>] = &[
    ("USER", 0, User::name),
    ("STATE", 0, |it| {
        if it.waiting { "waiting" } else { "ok" }.into()
    }),
    ("SOCKETS", 0, |it| {
        against(grouped, it.sockets, it.socket_quota)
    }),
    ("MEMORY", 0, |it| {
        against(bytes, it.memory_bytes, it.memory_quota_bytes)
    }),
    ("SENDING", 1, |it| {
        against(bytes, it.sending_bytes, it.queue_quota_bytes)
    }),
    ("RECEIVING", 1, |it| {
        against(bytes, it.receiving_bytes, it.queue_quota_bytes)
    }),
];

type Counter = (String, u64);

const COUNTERS: &[Column<Counter>] = &[
    ("COUNTER", 0, |(name, _)| name.clone()),
    ("VALUE", 0, |&(_, value)| grouped(value)),
    ("MEANING", 1, |(name, _)| or_dash(meaning(name))),
];

const DROPS: &[Column<Counter>] = &[
    COUNTERS[0],
    COUNTERS[1],
    ("REASON", 0, |(name, _)| or_dash(drops::reason(name))),
];

fn against(show: fn(u64) -> String, used: u64, quota: Option<u64>) -> String {
    match quota {
        Some(quota) => format!("{} of {}", show(used), show(quota)),
        None => show(used),
    }
}

pub fn heading(node: &Node) -> String {
    let keys = match &node.keys[..] {
        [] => "no key".into(),
        [only] => format!("key {only}"),
        [preferred, others @ ..] => {
            format!("keys {preferred} (preferred) and {}", others.join(", "))
        }
    };
    let cluster = match &node.cluster {
        Some(name) => format!("cluster {name}"),
        None => "unnamed cluster".into(),
    };
    let master = match (node.master, &node.why_masterless) {
        (Some(master), _) if master == node.addr => "this host is the master".into(),
        (Some(master), _) => format!("master {master}"),
        (None, Some(why)) => format!("no master: {why}"),
        (None, None) => "no master".into(),
    };
    let Node {
        version,
        addr,
        port,
        ..
    } = node;
    let [used, capacity] = [node.store_used_bytes, node.store_capacity_bytes].map(bytes);
    let uptime = age(node.uptime_seconds);
    let lines = [
        format!("rdsd {version} on {addr}, UDP port {port}, up {uptime}"),
        format!("{cluster}; {master}"),
        format!("{keys}; store {used} of {capacity} used"),
    ];
    lines.map(|line| printable(&line)).join("\n")
}

/// `room` is the terminal's width, if there is one to keep to.
pub fn table(node: &Node, topic: Topic, room: Option<usize>) -> String {
    let mut counters = Vec::from_iter(node.counters.clone());
    let Grid {
        mut lines,
        left_out,
    } = match topic {
        Topic::Sockets => Grid::new(SOCKETS, &node.sockets, room),
        Topic::Sessions => sessions(&node.sessions, room),
        Topic::Users => Grid::new(USERS, &node.users, room),
        Topic::Counters => Grid::new(COUNTERS, &counters, room),
        Topic::Drops => {
            counters.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            Grid::new(DROPS, &counters, room)
        }
    };
    if !left_out.is_empty() {
        let columns = left_out.join(", ").to_lowercase();
        lines.push(format!("(--wide adds {columns})"));
    }
    lines.join("\n")
}

/// What points to trouble is never left out: with no room for its column, it goes under its row.
fn sessions(sessions: &[Session], room: Option<usize>) -> Grid {
    let mut grid = Grid::new(SESSIONS, sessions, room);
    let lacks = |title| grid.left_out.contains(&title);
    for (line, session) in grid.lines[1..].iter_mut().zip(sessions) {
        if let Some(path) = session.alternate_path().filter(|_| lacks(REMOTE)) {
            *line += &format!("\n    {path}");
        }
        if !session.held_ports.is_empty() && lacks(HELD_PORTS) {
            let ports = listed(session.held_ports.iter().map(|held| held.port));
            *line += &format!("\n    senders here wait for room at its port {ports}");
        }
        if let Some(error) = session.last_error.as_ref().filter(|_| lacks(LAST_ERROR)) {
            *line += &format!("\n    last error: {}", printable(error));
        }
    }
    grid.left_out
        .retain(|title| ![HELD_PORTS, LAST_ERROR].contains(title));
    grid
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::info::samples;

    #[test]
    fn tables_fit_a_narrow_terminal_and_keep_what_points_to_trouble() {
        let node = samples::troubled(3);
        let tables = [Topic::Sockets, Topic::Sessions].map(|topic| table(&node, topic, Some(80)));
        let text = format!("{}\n\n{}", heading(&node), tables.join("\n\n"));
        assert!(
            text.lines().all(|line| line.chars().count() <= 80),
            "{text}"
        );
        insta::assert_snapshot!(text);
    }

    #[test]
    fn with_no_width_to_keep_to_each_row_is_one_line_with_every_column() {
        let node = samples::troubled(3);
        let tables = [Topic::Sockets, Topic::Sessions].map(|topic| table(&node, topic, None));
        insta::assert_snapshot!(tables.join("\n\n"));
    }
}
