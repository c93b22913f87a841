//! Why a connection ended. None of these loses a datagram: the next connection resumes the stream.

use rds_ib::{CloseReason, OpenError};
use rds_proto::codec::{DecodeError, Field};
use rds_proto::session::Rejection;

use crate::store::StoreFull;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Channel(CloseReason),
    #[error(transparent)]
    Rejected(Rejection),
    #[error("the peer sent a frame that cannot be read: {0}")]
    Unreadable(#[from] DecodeError),
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("the store is full")]
    StoreFull,
    #[error("too many frames were waiting to be sent")]
    Backlog,
    #[error("the peer called again")]
    Replaced,
    #[error("the peer opened its other channel to an earlier daemon")]
    Straddled,
    #[error("the stream's offsets went backwards, so one side has lost state")]
    LostState,
    #[error("the connection took too long to come up")]
    SetupTimeout,
    #[error("the session made way for another")]
    Evicted,
    #[error("it was reset by hand")]
    Reset,
    #[error("this daemon is stopping")]
    Stopping,
}

impl From<StoreFull> for Failure {
    fn from(_: StoreFull) -> Self {
        Self::StoreFull
    }
}

impl From<CloseReason> for Failure {
    fn from(reason: CloseReason) -> Self {
        match reason {
            CloseReason::Rejected(data) => {
                Rejection::from_bytes(&data).map_or(Self::Channel(reason), Self::Rejected)
            }
            _ => Self::Channel(reason),
        }
    }
}
