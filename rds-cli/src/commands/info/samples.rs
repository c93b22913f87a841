//! States of a daemon, for the tests of what shows them.

use std::net::IpAddr;

use rds_proto::local::HeldPort;

use super::view::{Node, Path, Session, Socket, State};

const HOST: [u8; 4] = [10, 0, 0, 1];

/// A host with nothing on it, `second`s into the test.
pub fn bare(second: u64) -> Node {
    Node {
        addr: HOST.into(),
        port: 16385,
        version: "0.1.0".into(),
        incarnation: "0123456789abcdef".into(),
        uptime_seconds: 11_520 + second,
        cluster: Some("prod".into()),
        master: Some([10, 0, 0, 2].into()),
        why_masterless: None,
        missing_seeds: Vec::new(),
        keys: vec!["3fa85f64".into()],
        store_used_bytes: 20 << 20,
        store_capacity_bytes: 1 << 30,
        sockets: Vec::new(),
        hidden_sockets: 0,
        sessions: Vec::new(),
        users: Vec::new(),
        counters: [("datagrams_accepted".into(), 0)].into(),
    }
}

pub fn session(peer: impl Into<IpAddr>, sent_bytes: u64) -> Session {
    let peer = peer.into();
    Session {
        peer,
        state: State::Up,
        transport: "udp".into(),
        key: Some("3fa85f64".into()),
        connections: 1,
        path: Some(Path {
            local: HOST.into(),
            remote: peer,
            alternate: false,
        }),
        mtu: 1500,
        rtt_us: 84,
        window_bytes: 300 << 10,
        retransmissions: 0,
        queued_bytes: 0,
        sent_bytes,
        received_bytes: sent_bytes / 50,
        held_ports: Vec::new(),
        last_error: None,
    }
}

pub fn socket(port: u16, process: &str, sent_bytes: u64) -> Socket {
    Socket {
        port,
        id: format!("{port:016x}"),
        state: State::Open,
        pid: Some(u32::from(port) + 100),
        process: Some(process.into()),
        uid: 1001,
        user: Some("alice".into()),
        send_queue_bytes: 0,
        receive_queue_bytes: 0,
        receive_buffer_bytes: 4 << 20,
        datagrams_sent: sent_bytes >> 10,
        datagrams_received: 0,
        sent_bytes,
        received_bytes: 0,
    }
}

/// A busy host with one fault of each kind, `second`s into the test.
pub fn troubled(second: u64) -> Node {
    let sent: u64 = (0..second).map(|past| (60 + past * 13 % 50) << 20).sum();
    let lossy = Session {
        path: Some(Path {
            local: [10, 1, 0, 1].into(),
            remote: [10, 1, 0, 3].into(),
            alternate: true,
        }),
        rtt_us: 900 + second * 170 % 700,
        retransmissions: 40 * second,
        // It is slow, but takes more each second.
        held_ports: vec![HeldPort {
            port: 4000,
            mark: second,
        }],
        ..session([10, 0, 0, 3], sent / 10)
    };
    let down = Session {
        state: State::Down,
        key: None,
        path: None,
        mtu: 0,
        rtt_us: 0,
        window_bytes: 0,
        queued_bytes: 3 << 20,
        last_error: Some("the peer did not answer\x1b[2J".into()),
        ..session([10, 0, 0, 4], 0)
    };
    let congested = Socket {
        state: State::Congested,
        receive_queue_bytes: 4 << 20,
        user: None,
        ..socket(5000, "odd\x1b[2J\t名", 0)
    };
    let counters = [
        ("datagrams_accepted", sent >> 10),
        ("dropped_bad_tag", 3 * second),
        ("dropped_duplicate", second),
    ];
    Node {
        sessions: vec![session([10, 0, 0, 2], sent), lossy, down],
        sockets: vec![socket(4000, "ledger", sent), congested],
        counters: counters.map(|(name, value)| (name.into(), value)).into(),
        ..bare(second)
    }
}
