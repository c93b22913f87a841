//! The daemon's state as users see it. These field names are a promise, which is why they are
//! not simply those of the local protocol.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;

use rds_ib::{KeyId, Transport};
use rds_proto::local::{Info, SessionInfo, SessionState, SocketInfo, UserInfo};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Node {
    pub addr: IpAddr,
    pub port: u16,
    pub version: String,
    /// In hexadecimal: many JSON readers round a 64-bit number.
    pub incarnation: String,
    /// Fingerprints, the preferred one first.
    pub keys: Vec<String>,
    pub store_used_bytes: u64,
    pub store_capacity_bytes: u64,
    pub sockets: Vec<Socket>,
    pub hidden_sockets: u64,
    pub sessions: Vec<Session>,
    pub users: Vec<User>,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct User {
    pub uid: u32,
    pub waiting: bool,
    pub sockets: u64,
    pub socket_quota: Option<u64>,
    pub memory_bytes: u64,
    pub memory_quota_bytes: Option<u64>,
    pub sending_bytes: u64,
    pub receiving_bytes: u64,
    pub queue_quota_bytes: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Socket {
    pub port: u16,
    pub state: &'static str,
    pub pid: Option<u32>,
    pub process: Option<String>,
    pub uid: u32,
    pub send_queue_bytes: u64,
    pub receive_queue_bytes: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
}

#[derive(Debug, Serialize)]
pub struct Session {
    pub peer: IpAddr,
    pub state: &'static str,
    pub transport: String,
    /// A fingerprint or `unauthenticated`. Between connections, it may not be known.
    pub key: Option<String>,
    pub connections: u64,
    pub mtu: u32,
    pub rtt_us: u64,
    pub window_bytes: u64,
    pub retransmissions: u64,
    pub queued_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub last_error: Option<String>,
}

impl From<Info> for Node {
    fn from(info: Info) -> Self {
        Self {
            addr: info.addr.ip(),
            port: info.addr.port(),
            version: info.version,
            incarnation: format!("{:016x}", info.incarnation),
            keys: info
                .keys
                .iter()
                .map(|&key| KeyId(key).to_string())
                .collect(),
            store_used_bytes: info.store_used_bytes,
            store_capacity_bytes: info.store_capacity_bytes,
            sockets: info.sockets.into_iter().map(Socket::from).collect(),
            hidden_sockets: info.hidden_sockets,
            sessions: info
                .sessions
                .into_iter()
                .map(|session| Session::new(session, !info.keys.is_empty()))
                .collect(),
            users: info.users.into_iter().map(User::from).collect(),
            counters: info
                .counters
                .into_iter()
                .map(|counter| (counter.name, counter.value))
                .collect(),
        }
    }
}

impl From<UserInfo> for User {
    fn from(user: UserInfo) -> Self {
        Self {
            uid: user.uid,
            waiting: user.waiting,
            sockets: user.sockets,
            socket_quota: user.socket_quota,
            memory_bytes: user.memory_bytes,
            memory_quota_bytes: user.memory_quota_bytes,
            sending_bytes: user.sending_bytes,
            receiving_bytes: user.receiving_bytes,
            queue_quota_bytes: user.queue_quota_bytes,
        }
    }
}

impl From<SocketInfo> for Socket {
    fn from(socket: SocketInfo) -> Self {
        let pid = Some(socket.pid).filter(|&pid| pid != 0);
        Self {
            port: socket.port,
            state: match (socket.lingering, socket.congested) {
                (true, _) => "lingering",
                (false, true) => "congested",
                (false, false) => "open",
            },
            pid,
            // The pid of a closed socket may be another process's by now.
            process: pid.filter(|_| !socket.lingering).and_then(process_name),
            uid: socket.uid,
            send_queue_bytes: socket.send_queue_bytes,
            receive_queue_bytes: socket.receive_queue_bytes,
            datagrams_sent: socket.datagrams_sent,
            datagrams_received: socket.datagrams_received,
        }
    }
}

impl Session {
    fn new(session: SessionInfo, host_has_key: bool) -> Self {
        let may_get_key =
            host_has_key && session.transport.parse().is_ok_and(Transport::carries_key);
        Self {
            peer: session.peer,
            state: match session.state {
                SessionState::Idle => "idle",
                SessionState::Connecting => "connecting",
                SessionState::Up => "up",
                SessionState::Down => "down",
            },
            transport: session.transport,
            key: match session.key {
                Some(key) => Some(KeyId(key).to_string()),
                None => (!may_get_key).then(|| "unauthenticated".into()),
            },
            connections: session.connections,
            mtu: session.mtu,
            rtt_us: session.round_trip_us,
            window_bytes: session.window_bytes,
            retransmissions: session.retransmissions,
            queued_bytes: session.queued_bytes,
            sent_bytes: session.sent_bytes,
            received_bytes: session.received_bytes,
            last_error: session.last_error,
        }
    }
}

fn process_name(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
}
