//! What a client and its daemon say to each other: messages on the Unix socket, records in the rings.

pub mod capture;
mod examination;
mod frame;
mod info;
mod message;
pub mod plain;
pub mod question;
pub mod record;

pub use examination::{Contact, Examination, Obstacle, PacketSizes};
pub use frame::{
    FrameError, FrameHeader, FrameKind, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, VERSION, WAKE_FRAME,
    decode_body, encode_frame,
};
pub use info::{
    Bookmark, Counter, HeldPort, Info, Page, PathEnds, SessionInfo, SessionState, SocketBuffers,
    SocketInfo, UserInfo,
};
pub use message::{Denial, LogLevel, Reply, Request};
