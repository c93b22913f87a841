//! The daemon's state as users see it. These field names are a promise, which is why they are
//! not simply those of the local protocol.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use rds_ib::{KeyId, Transport};
use rds_proto::local::{HeldPort, Info, SessionInfo, SessionState, SocketInfo, UserInfo};
use serde::{Serialize, Serializer};

use crate::owners::Owners;

#[derive(Debug, Serialize)]
pub struct Node {
    pub addr: IpAddr,
    pub port: u16,
    pub version: String,
    /// In hexadecimal: many JSON readers round a 64-bit number.
    pub incarnation: String,
    pub uptime_seconds: u64,
    pub cluster: Option<String>,
    pub master: Option<IpAddr>,
    pub why_masterless: Option<String>,
    pub missing_seeds: Vec<IpAddr>,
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
    pub user: Option<String>,
    pub waiting: bool,
    pub sockets: u64,
    pub socket_quota: Option<u64>,
    pub memory_bytes: u64,
    pub memory_quota_bytes: Option<u64>,
    pub sending_bytes: u64,
    pub receiving_bytes: u64,
    pub queue_quota_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Socket {
    pub port: u16,
    /// In hexadecimal.
    pub id: String,
    pub state: State,
    pub pid: Option<u32>,
    pub process: Option<String>,
    pub uid: u32,
    pub user: Option<String>,
    pub send_queue_bytes: u64,
    pub receive_queue_bytes: u64,
    pub receive_buffer_bytes: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// The states of sessions and of sockets, each with the most troubling first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Down,
    Connecting,
    Up,
    Idle,
    Congested,
    Lingering,
    Open,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Path {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// One end, or both, is not its host's first address.
    pub alternate: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Session {
    pub peer: IpAddr,
    pub state: State,
    pub transport: String,
    /// A fingerprint or `unauthenticated`. Between connections, it may not be known.
    pub key: Option<String>,
    pub connections: u64,
    pub path: Option<Path>,
    pub mtu: u32,
    pub rtt_us: u64,
    pub window_bytes: u64,
    pub retransmissions: u64,
    pub queued_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    #[serde(serialize_with = "port_numbers")]
    pub held_ports: Vec<HeldPort>,
    pub last_error: Option<String>,
}

fn port_numbers<S: Serializer>(held: &[HeldPort], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(held.iter().map(|it| it.port))
}

impl Node {
    pub fn new(info: Info, owners: &mut Owners) -> Self {
        let addr = info.addr.ip();
        Self {
            addr,
            port: info.addr.port(),
            version: info.version,
            incarnation: format!("{:016x}", info.incarnation),
            uptime_seconds: info.uptime_seconds,
            cluster: info.cluster,
            master: info.master,
            why_masterless: info.why_masterless,
            missing_seeds: info.missing_seeds,
            keys: (info.keys.iter())
                .map(|&key| KeyId(key).to_string())
                .collect(),
            store_used_bytes: info.store_used_bytes,
            store_capacity_bytes: info.store_capacity_bytes,
            sockets: (info.sockets.into_iter())
                .map(|socket| Socket::new(socket, owners))
                .collect(),
            hidden_sockets: info.hidden_sockets,
            sessions: (info.sessions.into_iter())
                .map(|session| Session::new(session, addr, !info.keys.is_empty()))
                .collect(),
            users: (info.users.into_iter())
                .map(|user| User::new(user, owners))
                .collect(),
            counters: (info.counters.into_iter())
                .map(|counter| (counter.name, counter.value))
                .collect(),
        }
    }
}

impl User {
    fn new(user: UserInfo, owners: &mut Owners) -> Self {
        Self {
            uid: user.uid,
            user: owners.user(user.uid),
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

    pub fn name(&self) -> String {
        name_or_uid(&self.user, self.uid)
    }
}

impl Socket {
    fn new(socket: SocketInfo, owners: &mut Owners) -> Self {
        let pid = Some(socket.pid).filter(|&pid| pid != 0);
        Self {
            port: socket.port,
            id: socket.id.to_string(),
            state: match (socket.lingering, socket.congested) {
                (true, _) => State::Lingering,
                (false, true) => State::Congested,
                (false, false) => State::Open,
            },
            pid,
            // The pid of a closed socket may be another process's by now.
            process: (pid.filter(|_| !socket.lingering)).and_then(|pid| owners.process(pid)),
            uid: socket.uid,
            user: owners.user(socket.uid),
            send_queue_bytes: socket.send_queue_bytes,
            receive_queue_bytes: socket.receive_queue_bytes,
            receive_buffer_bytes: socket.receive_buffer_bytes,
            datagrams_sent: socket.datagrams_sent,
            datagrams_received: socket.datagrams_received,
            sent_bytes: socket.bytes_sent,
            received_bytes: socket.bytes_received,
        }
    }

    pub fn owner(&self) -> String {
        name_or_uid(&self.user, self.uid)
    }
}

fn name_or_uid(name: &Option<String>, uid: u32) -> String {
    name.clone().unwrap_or_else(|| uid.to_string())
}

impl Session {
    fn new(session: SessionInfo, host: IpAddr, host_has_key: bool) -> Self {
        let may_get_key =
            host_has_key && session.transport.parse().is_ok_and(Transport::carries_key);
        Self {
            peer: session.peer,
            state: match session.state {
                SessionState::Idle => State::Idle,
                SessionState::Connecting => State::Connecting,
                SessionState::Up => State::Up,
                SessionState::Down => State::Down,
            },
            transport: session.transport,
            key: match session.key {
                Some(key) => Some(KeyId(key).to_string()),
                None => (!may_get_key).then(|| "unauthenticated".into()),
            },
            connections: session.connections,
            path: session.path.map(|ends| Path {
                local: ends.local,
                remote: ends.remote,
                alternate: (ends.local, ends.remote) != (host, session.peer),
            }),
            mtu: session.mtu,
            rtt_us: session.round_trip_us,
            window_bytes: session.window_bytes,
            retransmissions: session.retransmissions,
            queued_bytes: session.queued_bytes,
            sent_bytes: session.sent_bytes,
            received_bytes: session.received_bytes,
            held_ports: session.held_ports,
            last_error: session.last_error,
        }
    }

    pub fn alternate_path(&self) -> Option<Path> {
        self.path.filter(|path| path.alternate)
    }
}

impl Path {
    pub fn kind(self) -> &'static str {
        if self.alternate {
            "alternate"
        } else {
            "primary"
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} path {} -> {}", self.kind(), self.local, self.remote)
    }
}

impl State {
    pub fn is_of_sockets(self) -> bool {
        matches!(self, Self::Congested | Self::Lingering | Self::Open)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // This writes the variant's name as JSON has it.
        self.serialize(f)
    }
}
