//! The private data of a session's connection requests and rejections, and of service lookups.

use crate::cluster::{ClusterId, Name};
use crate::datagram::SocketId;
use crate::{field_enum, field_struct};

/// The version of the session protocol.
pub const VERSION: u8 = 1;

/// The CM service of a daemon: a locally assigned id (top byte 2) that ends in "RDS".
pub const SERVICE_ID: u64 = 0x0200_0000_0052_4453;

field_enum! {
    /// Which of a session's two endpoints a channel is.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Role as "endpoint role" {
        Control = 1,
        Data = 2,
    }
}

field_struct! {
    /// Asks for one channel of a session.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SessionRequest {
        pub newest_version: u8,
        pub oldest_version: u8,
        pub role: Role,
        /// Random, and the same on the two channels that belong together.
        pub attempt: u64,
        pub cluster: ClusterId,
    }
}

field_enum! {
    /// Why a daemon turned a request down.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
    pub enum Rejection as "rejection" {
        #[error("the peer speaks session versions {oldest} to {newest}, and this host version {VERSION}")]
        Version { newest: u8, oldest: u8 } = 1,
        #[error("both hosts called at once, and the peer's call goes on")]
        Crossed = 2,
        #[error("the peer could not read the request")]
        Malformed = 3,
        #[error("the peer belongs to a cluster of another name")]
        OtherCluster = 4,
    }
}

field_struct! {
    /// The private data of a SIDR request: which socket there has the name?
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ServiceInquiry {
        /// The newest session version that the sender speaks. Later ones only add fields.
        pub version: u8,
        pub cluster: ClusterId,
        pub name: Name,
    }
}

field_enum! {
    /// The private data of its reply, whose queue pair number is the socket's port.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ServiceReply as "service reply" {
        Found { id: SocketId } = 1,
        Unknown = 2,
        /// The request is from another cluster, or cannot be read.
        Stranger = 3,
    }
}
