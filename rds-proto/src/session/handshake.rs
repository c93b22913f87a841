//! The private data of a session's connection requests and rejections.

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
    }
}
