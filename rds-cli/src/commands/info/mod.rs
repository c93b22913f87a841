//! `rds-cli info`: the daemon's state, as tables or JSON.

mod view;

use std::time::Duration;

use rds_sock::DaemonClient;

use self::view::{Node, Session, User};
use super::Globals;
use crate::failure::Result;
use crate::output::{Format, notice, print_line};
use crate::table::{or_dash, table};
use crate::text::{json, printable};
use crate::units::{Micros, bytes, grouped};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only this [default: everything but the counters that are zero]
    topic: Option<Topic>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Topic {
    /// The bound ports, their owners and their queues
    Sockets,
    /// The other hosts that this one has talked to
    Sessions,
    /// What each user holds, against its quota
    Users,
    /// Every counter
    Counters,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let node = Node::from(DaemonClient::connect(globals.socket.as_deref())?.info()?);
    print_line(match (globals.format(), args.topic) {
        (Format::Json, None) => json(&node),
        (Format::Json, Some(Topic::Sockets)) => {
            hidden(&node).into_iter().for_each(notice);
            json(&node.sockets)
        }
        (Format::Json, Some(Topic::Sessions)) => json(&node.sessions),
        (Format::Json, Some(Topic::Users)) => json(&node.users),
        (Format::Json, Some(Topic::Counters)) => json(&node.counters),
        (Format::Text, None) => overview(&node),
        (Format::Text, Some(Topic::Sockets)) => sockets(&node),
        (Format::Text, Some(Topic::Sessions)) => sessions(&node.sessions),
        (Format::Text, Some(Topic::Users)) => users(&node.users),
        (Format::Text, Some(Topic::Counters)) => counters(node.counters.iter()),
    })
}

fn overview(node: &Node) -> String {
    let keys = match &node.keys[..] {
        [] => "no key".into(),
        [only] => format!("key {only}"),
        [preferred, others @ ..] => {
            format!("keys {preferred} (preferred) and {}", others.join(", "))
        }
    };
    let heading = format!(
        "rdsd {} on {}, UDP port {}; {keys}; store {} of {} used",
        printable(&node.version),
        node.addr,
        node.port,
        bytes(node.store_used_bytes),
        bytes(node.store_capacity_bytes)
    );
    let counted = node.counters.iter().filter(|&(_, &value)| value != 0);
    [
        heading,
        sockets(node),
        sessions(&node.sessions),
        users(&node.users),
        counters(counted),
    ]
    .join("\n\n")
}

fn hidden(node: &Node) -> Option<String> {
    let sockets = match node.hidden_sockets {
        0 => return None,
        1 => "1 socket of another user is".into(),
        count => format!("{} sockets of other users are", grouped(count)),
    };
    Some(format!("{sockets} hidden: only admins see them all."))
}

fn sockets(node: &Node) -> String {
    let header = [
        "PORT", "STATE", "SEND-Q", "RECV-Q", "SENT", "RECEIVED", "UID", "PID", "PROCESS",
    ];
    let rows = node.sockets.iter().map(|socket| {
        [
            socket.port.to_string(),
            socket.state.into(),
            bytes(socket.send_queue_bytes),
            bytes(socket.receive_queue_bytes),
            grouped(socket.datagrams_sent),
            grouped(socket.datagrams_received),
            socket.uid.to_string(),
            or_dash(socket.pid),
            or_dash(socket.process.as_ref()),
        ]
    });
    match (table(header, rows), hidden(node)) {
        (Some(table), Some(hidden)) => format!("{table}\n{hidden}"),
        (table, hidden) => table.or(hidden).unwrap_or("No port is bound.".into()),
    }
}

fn sessions(sessions: &[Session]) -> String {
    let header = [
        "PEER",
        "STATE",
        "TRANSPORT",
        "KEY",
        "MTU",
        "RTT",
        "QUEUED",
        "SENT",
        "RECEIVED",
        "RESENT",
        "LAST-ERROR",
    ];
    let rows = sessions.iter().map(|session| {
        let rtt = Micros::from(Duration::from_micros(session.rtt_us));
        [
            session.peer.to_string(),
            session.state.into(),
            session.transport.clone(),
            or_dash(session.key.as_ref()),
            or_dash((session.mtu != 0).then_some(session.mtu)),
            or_dash((session.rtt_us != 0).then_some(rtt)),
            bytes(session.queued_bytes),
            bytes(session.sent_bytes),
            bytes(session.received_bytes),
            grouped(session.retransmissions),
            or_dash(session.last_error.as_ref()),
        ]
    });
    table(header, rows)
        .unwrap_or("No session: one opens with the first datagram to or from another host.".into())
}

fn users(users: &[User]) -> String {
    let header = ["UID", "STATE", "SOCKETS", "MEMORY", "SENDING", "RECEIVING"];
    let against = |show: fn(u64) -> String, used, quota: Option<u64>| match quota {
        Some(quota) => format!("{} of {}", show(used), show(quota)),
        None => show(used),
    };
    let rows = users.iter().map(|user| {
        [
            user.uid.to_string(),
            if user.waiting { "waiting" } else { "ok" }.into(),
            against(grouped, user.sockets, user.socket_quota),
            against(bytes, user.memory_bytes, user.memory_quota_bytes),
            against(bytes, user.sending_bytes, user.queue_quota_bytes),
            against(bytes, user.receiving_bytes, user.queue_quota_bytes),
        ]
    });
    table(header, rows).unwrap_or("No user holds anything.".into())
}

fn counters<'a>(counters: impl Iterator<Item = (&'a String, &'a u64)>) -> String {
    let rows = counters.map(|(name, &value)| [name.clone(), grouped(value)]);
    table(["COUNTER", "VALUE"], rows).unwrap_or("Every counter is zero.".into())
}
