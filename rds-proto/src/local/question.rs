//! What a socket asks of the cluster's directory, through its send ring, and the answers that come
//! back in its report ring.

use std::net::{IpAddr, SocketAddr};

use crate::cluster::{Group, Mgid, Name};
use crate::datagram::SocketId;
use crate::{field_enum, field_struct};

/// In the report ring: the body is an [`AnswerRecord`]. After `NoMaster`, text says why.
pub const ANSWER_TAG: u32 = 4;

/// The most text that follows an answer.
pub const MAX_EXPLANATION_BYTES: usize = 512;

field_enum! {
    /// What a socket can hold in the directory, until it lets go or closes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum Holding as "holding" {
        /// A subscription to the cluster's notices.
        Notices = 1,
        Service { name: Name } = 2,
        Membership { group: Group } = 3,
    }
}

field_enum! {
    /// Asking twice does no harm, so a client asks again when its daemon has restarted.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum Question as "question" {
        Hold { holding: Holding } = 1,
        Release { holding: Holding } = 2,
        /// Takes back what the socket held before its daemon lost its state. It gets no answer.
        Resume { holding: Holding } = 3,
        FindService { name: Name } = 4,
        FindServiceAt { name: Name, host: IpAddr } = 5,
        /// Whether the group has members.
        FindGroup { group: Mgid } = 6,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QuestionRecord {
        /// The client's choice, which the answer repeats.
        pub ticket: u64,
        pub question: Question,
    }
}

field_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Answer as "answer" {
        Done = 1,
        /// Where to send. A group's id is `SocketId::NONE`.
        Found { addr: SocketAddr, id: SocketId } = 2,
        /// Nobody has the name, or the group has no member.
        NotFound = 3,
        Taken { holder: SocketAddr } = 4,
        NoFreeMlid = 5,
        NoMaster = 6,
        /// The host that was asked did not answer.
        Silence = 7,
        /// The socket, its host or the master has its limit of names.
        TooMany = 8,
        /// The daemon's policy keeps it from the socket's owner.
        Forbidden = 9,
    }
}

field_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AnswerRecord {
        pub ticket: u64,
        /// `Found` holds for as long as the socket's count of name changes has this value.
        pub name_changes: u64,
        pub answer: Answer,
    }
}
