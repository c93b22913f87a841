//! A daemon's account of its state.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::datagram::SocketId;

/// The daemon sends it with no sockets, sessions or users. Those come in [`Page`]s.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Info {
    /// The node's address, with the daemon's UDP port.
    pub addr: SocketAddr,
    pub version: String,
    pub incarnation: u64,
    /// Of this process.
    pub uptime_seconds: u64,
    pub cluster: Option<String>,
    /// The master that serves it, or else why none does.
    pub master: Option<IpAddr>,
    pub why_masterless: Option<String>,
    /// The hosts to join that are not in its cluster. A node that has another for its master lists none.
    pub missing_seeds: Vec<IpAddr>,
    /// None if it uses no UDP.
    pub buffers: Option<SocketBuffers>,
    /// The fingerprints of its cluster keys, the preferred one first.
    pub keys: Vec<u32>,
    pub store_used_bytes: u64,
    pub store_capacity_bytes: u64,
    /// By port.
    pub sockets: Vec<SocketInfo>,
    /// How many more there are, of other users, which only an admin is shown.
    pub hidden_sockets: u64,
    /// By peer.
    pub sessions: Vec<SessionInfo>,
    pub counters: Vec<Counter>,
    /// By user id, those that have a connection or a socket.
    pub users: Vec<UserInfo>,
}

impl Info {
    /// Adds the pages that `fetch` gives, from the first to the last.
    pub fn with_pages<E>(
        mut self,
        mut fetch: impl FnMut(Bookmark) -> Result<Page, E>,
    ) -> Result<Self, E> {
        let mut next = Some(Bookmark::FIRST);
        while let Some(from) = next {
            let page = fetch(from)?;
            self.sockets.extend(page.sockets);
            self.sessions.extend(page.sessions);
            self.users.extend(page.users);
            next = page.next;
        }
        (self.sockets).sort_unstable_by_key(|socket| (socket.port, socket.id));
        self.sessions.sort_by_key(|session| session.peer);
        // One that made way for another between two pages may have come back in a later place.
        self.sessions.dedup_by_key(|session| session.peer);
        Ok(self)
    }
}

/// A few rows of a daemon's tables, so that no request takes it long. What lasts from the first page
/// to the last is in exactly one of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    pub sockets: Vec<SocketInfo>,
    pub sessions: Vec<SessionInfo>,
    pub users: Vec<UserInfo>,
    pub next: Option<Bookmark>,
}

/// Where a page begins. Only the daemon need understand it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bookmark {
    Sockets { uid: u32, id: SocketId },
    Sessions { place: u32 },
    Kernels { peer: IpAddr },
    Users { uid: u32 },
}

impl Bookmark {
    pub const FIRST: Self = Self::Sockets {
        uid: 0,
        id: SocketId::NONE,
    };
}

/// The buffers of the daemon's UDP socket, in the units of `net.core.rmem_max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketBuffers {
    pub receive_bytes: u64,
    pub send_bytes: u64,
    /// What it asked for, for each.
    pub wanted_bytes: u64,
}

/// What a user holds, and may hold. `None` means no quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserInfo {
    pub uid: u32,
    /// Its connections, and its sockets that have none.
    pub sockets: u64,
    pub socket_quota: Option<u64>,
    pub memory_bytes: u64,
    pub memory_quota_bytes: Option<u64>,
    /// The two largest parts of that memory, and the quota that each has.
    pub sending_bytes: u64,
    pub receiving_bytes: u64,
    pub queue_quota_bytes: Option<u64>,
    /// Some socket of its is held back by a quota.
    pub waiting: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketInfo {
    pub port: u16,
    pub id: SocketId,
    /// Zero if the owner is outside the daemon's PID namespace.
    pub pid: u32,
    pub uid: u32,
    /// Closed, with datagrams still on their way. It no longer holds the port.
    pub lingering: bool,
    /// Senders to the port are held back until it reads.
    pub congested: bool,
    pub send_queue_bytes: u64,
    pub receive_queue_bytes: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    /// As the buffers count them, with a few more for each datagram.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub receive_buffer_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionState {
    /// No channels, and no need of them.
    Idle,
    Connecting,
    Up,
    /// The peer has been silent for too long. Nothing is lost.
    Down,
}

/// One of this host's addresses, and one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathEnds {
    pub local: IpAddr,
    pub remote: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionInfo {
    pub peer: IpAddr,
    pub state: SessionState,
    /// As a peer rule names it.
    pub transport: String,
    /// The fingerprint of the cluster key that the peer proved on the present data channel.
    pub key: Option<u32>,
    /// How many times its channels have come up.
    pub connections: u64,
    /// The addresses that the present data channel uses.
    pub path: Option<PathEnds>,
    /// The next four are those of the present data channel, or zero.
    pub mtu: u32,
    pub round_trip_us: u64,
    pub window_bytes: u64,
    pub retransmissions: u64,
    /// Accepted from sockets and not yet acknowledged.
    pub queued_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub last_error: Option<String>,
    /// Packets as large as the routes allow were lost, so `mtu` is less.
    pub is_mtu_reduced: bool,
    /// The first few of the peer's ports for which senders here wait.
    pub held_ports: Vec<HeldPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldPort {
    pub port: u16,
    /// It changes whenever the port has taken more.
    pub mark: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub name: String,
    pub value: u64,
    /// It can fall, as well as rise.
    pub is_gauge: bool,
}
