//! What is stored: the bodies of records, and the entries of queues. With the modules beside it,
//! this is the state format, and any change to it needs a new format version.

use std::net::{IpAddr, SocketAddr};

use rds_ib::subnet::Memory;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::{Refusal, SocketId};
use rds_proto::local::question::Holding;
use rds_proto::local::record::{Subject, Terms};
use rds_proto::session::RunHeader;
use rds_proto::{field_enum, field_struct};

use super::Queue;

field_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Saved as "record kind" {
        Vacant = 0,
        Node { addr: IpAddr, incarnation: u64 } = 1,
        Socket { socket: SavedSocket } = 2,
        Flow { flow: SavedFlow } = 3,
        Session { session: SavedSession } = 4,
        Partial { partial: SavedPartial } = 5,
        Watch { watcher: SocketId, subject: Subject } = 6,
        Subnet { memory: Memory } = 7,
        Holding { holding: SavedHolding } = 8,
        Roster { group: Mgid, has_sent: bool } = 9,
        Member { member: SavedMember } = 10,
        Fanout { fanout: SavedFanout } = 11,
        Kernel { kernel: SavedKernel } = 12,
    }
}

impl Saved {
    /// The queues that the record owns. The rest of the two are empty.
    pub fn queues(&self) -> [Queue; 2] {
        match self {
            Self::Socket { socket } => [socket.inbox.backlog, socket.reports.backlog],
            Self::Flow { flow } => [flow.queue, flow.segments],
            Self::Session { session } => [session.log, session.refusals],
            Self::Kernel { kernel } => [kernel.log, Queue::default()],
            Self::Partial { partial } => [partial.bytes, Queue::default()],
            _ => [Queue::default(); 2],
        }
    }
}

field_struct! {
    /// The way to one of a client's rings.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SavedOutlet {
        /// The ring's tail. The records before it are in the ring, whether published yet or not.
        pub ring_tail: u64,
        /// The records that come after those, each behind a `BacklogHeader`.
        pub backlog: Queue,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct BacklogHeader {
        pub tag: u32,
        pub body_bytes: u32,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedSocket {
        pub id: SocketId,
        pub port: u16,
        pub uid: u32,
        pub pid: u32,
        /// The secret by which its owner attaches again.
        pub token: u128,
        /// The client's settings as last seen.
        pub receive_buffer_bytes: u32,
        pub linger_ms: u32,
        /// It has given up its port, and stays only for its flows.
        pub closed: bool,
        pub events_missed: bool,
        /// The send ring's head. The records before it are in flows, whether released yet or not.
        pub send_head: u64,
        pub inbox: SavedOutlet,
        pub reports: SavedOutlet,
        pub accepted_datagrams: u64,
        pub accepted_bytes: u64,
        pub settled_bytes: u64,
        pub delivered_datagrams: u64,
        pub delivered_bytes: u64,
    }
}

field_struct! {
    /// A place in a flow: its position in the queue, and how many whole datagrams come before it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mark {
        pub position: u64,
        pub count: u64,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedFlow {
        /// Rises with each new flow.
        pub id: u64,
        /// `SocketId::NONE` for answers to pings.
        pub owner: SocketId,
        pub route: u16,
        pub source_port: u16,
        pub destination: SocketAddr,
        /// The datagrams that have no fate yet, each behind its length.
        pub queue: Queue,
        pub settled_count: u64,
        pub accepted_count: u64,
        /// Where the next run starts.
        pub next: Mark,
        /// What is left of the datagram that `next` lies within, or zero between datagrams.
        pub fragment_left: u32,
        /// The route's counts when the flow began.
        pub route_base: Mark,
        pub id_offset: u64,
        /// A `Segment` for each change of terms.
        pub segments: Queue,
        /// The deadline and first count of the last segment to expire. Segments expire in that
        /// order, so all up to it have been reported.
        pub expired_deadline: u64,
        pub expired_count: u64,
        /// When all that is left expires, or `u64::MAX`.
        pub abandon_at: u64,
        /// If it is a leg, the group whose datagrams it carries to one host.
        pub group: Option<Mgid>,
        /// Datagrams just before `next` have failed, and the next run must tell a group so.
        pub passed_over: bool,
        /// The leg's member was skipped after its last datagram.
        pub ends_in_gap: bool,
        /// The leg's host has lost its state, so a refusal does not mean that the member left.
        pub outlived_member: bool,
    }
}

field_struct! {
    /// A socket's route to a group. Its counts are the route's own.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedFanout {
        pub owner: SocketId,
        pub route: u16,
        pub group: Mgid,
        pub id_offset: u64,
        /// The end of what has been taken from the ring.
        pub accepted: Mark,
        /// The end of the bytes that no longer hold the sender back.
        pub released: u64,
        pub reached: Reached,
    }
}

field_struct! {
    /// The counts of the datagrams that some member has got: those below `end`, but for a hole.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Reached {
        pub hole_start: u64,
        pub hole_end: u64,
        pub end: u64,
    }
}

field_struct! {
    /// A host that has members of a group that this one sends to.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedMember {
        pub group: Mgid,
        pub host: IpAddr,
        /// The group's port there.
        pub port: u16,
        /// It may have missed datagrams, and has not been told.
        pub gap: bool,
    }
}

field_struct! {
    /// A name, a membership or a subscription.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedHolding {
        pub socket: SocketId,
        pub holding: Holding,
        /// For a name, the socket's port. For a membership, the group's.
        pub port: u16,
        /// Its socket may have been told that it has it.
        pub granted: bool,
    }
}

field_struct! {
    /// The terms of a flow's datagrams from `start` to the next segment.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Segment {
        pub start: Mark,
        pub terms: Terms,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedSession {
        pub peer: IpAddr,
        pub id: u64,
        /// The next two are zero until the peer has said hello.
        pub peer_id: u64,
        pub peer_incarnation: u64,
        /// A `LoggedRun` for each run from offset `settled` to offset `sent`.
        pub log: Queue,
        pub settled: u64,
        pub sent: u64,
        pub received: u64,
        /// A `LoggedRefusal` for each that the peer has not confirmed.
        pub refusals: Queue,
        /// Another address of the peer, in case its first is out of reach when we next call.
        pub alternate: Option<IpAddr>,
    }
}

field_struct! {
    /// A run that has its offset. Its bytes stay in its flow.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct LoggedRun {
        pub header: RunHeader,
        pub flow: u64,
        pub start: Mark,
        /// How many datagrams end in it.
        pub datagrams: u32,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct LoggedRefusal {
        pub offset: u64,
        pub why: Refusal,
    }
}

field_struct! {
    /// A large datagram of which only the first fragments have come.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedPartial {
        pub peer: IpAddr,
        pub first: RunHeader,
        pub bytes: Queue,
    }
}

field_struct! {
    /// A session with a Linux kernel.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SavedKernel {
        pub peer: IpAddr,
        pub next_sequence: u64,
        /// A message with a lower number that is marked as sent again has been delivered.
        pub expected_sequence: u64,
        /// The peer's, or zero if it has not said.
        pub generation: u32,
        /// A `LoggedMessage` for each that is not acknowledged.
        pub log: Queue,
    }
}

field_struct! {
    /// A datagram for a kernel that has its sequence number. Its bytes stay in its flow.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct LoggedMessage {
        pub sequence: u64,
        pub flow: u64,
        pub start: Mark,
        pub payload_bytes: u32,
        pub source_port: u16,
        pub destination_port: u16,
    }
}
