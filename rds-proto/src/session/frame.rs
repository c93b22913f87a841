//! Session frames. A channel's message is any number of whole frames.

use crate::datagram::{PREFIX_BYTES, Refusal, SocketId};
use crate::{field_enum, field_struct};

/// The most body bytes in one run. A datagram that does not fit travels in fragments.
pub const MAX_RUN_BYTES: usize = 32 * 1024;

/// What a run takes up in the receiver's queue, beyond its datagrams.
pub const DELIVERY_OVERHEAD: u64 = 40;

/// How far a run with `body_bytes` moves the stream's offset. Never zero, so offsets name runs.
pub const fn run_span(body_bytes: u16) -> u64 {
    body_bytes as u64 + 1
}

/// The credit that `bytes` of prefixed datagrams take when they are delivered together.
pub const fn credit_cost(bytes: u64) -> u64 {
    bytes + DELIVERY_OVERHEAD
}

field_enum! {
    /// What a run's body holds.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum RunKind as "run kind" {
        /// One or more whole datagrams.
        Whole = 1,
        /// The start of a large datagram, from its length prefix on.
        First = 2,
        /// More of the datagram that the same two ports last began.
        Next = 3,
    }
}

field_struct! {
    /// Describes a run: several whole datagrams of one flow, or one fragment of a large one.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RunHeader {
        pub kind: RunKind,
        pub source_port: u16,
        pub destination_port: u16,
        pub body_bytes: u16,
        /// For `First`, the whole datagram's length. Otherwise zero.
        pub datagram_bytes: u32,
        pub source: SocketId,
        /// The only socket that may take the run, or `SocketId::NONE` for any.
        pub pin: SocketId,
    }
}

impl RunHeader {
    /// The credit that the run takes. A first fragment pays for its whole datagram.
    pub const fn cost(&self) -> u64 {
        match self.kind {
            RunKind::Whole => credit_cost(self.body_bytes as u64),
            RunKind::First => credit_cost(self.datagram_bytes as u64 + PREFIX_BYTES as u64),
            RunKind::Next => 0,
        }
    }
}

field_struct! {
    /// Each side's first frame on a data channel.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Hello {
        /// The newest version that the sender speaks. Both sides use the lower of the two.
        pub version: u8,
        /// Random for each life of the sender's stored state, and compared only for equality.
        pub incarnation: u64,
        /// Random for each life of the sender's record of this session.
        pub session: u64,
        /// The receiver's `session` as the sender last knew it, or zero. The offsets count only if
        /// it is still right.
        pub peer_session: u64,
        /// Where the receiver should resume. This acknowledges nothing.
        pub received: u64,
        /// The offsets between which the sender can resume its own stream.
        pub settled: u64,
        pub sent: u64,
        /// The credit that each newly opened lane starts with.
        pub allowance: u32,
    }
}

field_struct! {
    /// A socket that is watched, and the port of its watcher on the other host.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub struct SocketWatch {
        pub socket: SocketId,
        pub watcher_port: u16,
    }
}

field_enum! {
    /// A frame on the data channel, where order against the stream matters.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum DataFrame as "data frame type" {
        /// Fills a message, so that packets of a batch are all one size.
        Pad = 0,
        Hello { hello: Hello } = 1,
        /// Begins the next run. As much of its body follows as the message holds.
        Run { header: RunHeader } = 2,
        /// As much of the unfinished run's body follows as the message holds.
        More = 3,
        /// Stands for a run that was withdrawn, even one already begun, and ends any datagram that
        /// the two ports left unfinished.
        Void { source_port: u16, destination_port: u16, body_bytes: u16 } = 4,
        /// All runs up to `received` are stored. The sender needs no refusal up to `settled` again.
        Ack { received: u64, settled: u64 } = 5,
        /// The datagrams that end in the run that ends at `offset` were refused. It acknowledges the
        /// runs before that one.
        Refused { offset: u64, why: Refusal } = 6,
        /// Asks for an `Ack`, without the usual delay, once `offset` is reached.
        AckRequest { offset: u64 } = 7,
        /// Starts counting credit for `port`, from zero.
        OpenLane { port: u16, lane: u32 } = 8,
        /// Asks for the lane's credit to reach `limit`.
        Want { port: u16, limit: u64 } = 9,
        /// Hands back the lane's unused credit.
        CloseLane { port: u16 } = 10,
        Watch { watch: SocketWatch } = 11,
        Unwatch { watch: SocketWatch } = 12,
        /// The watched socket is gone, and nothing more of it will reach the watcher.
        SocketClosed { watch: SocketWatch } = 13,
    }
}

field_enum! {
    /// A frame on the control channel, which never queues behind data.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ControlFrame as "control frame type" {
        /// The runs of the lane may cost `limit` in all.
        Grant { port: u16, lane: u32, limit: u64 } = 1,
        /// Asks for a sign of life.
        Probe = 2,
        Alive = 3,
    }
}
