//! Management datagrams (MADs): the common header, and the connection manager's messages.

mod alternate;
mod cm;
mod header;
mod ip_addressing;
mod lookup;
mod private_data;
mod request;
pub mod sa;

pub use alternate::{LoadPath, PathResponse, PathStatus};
pub use cm::{CmBody, CmMessage, RejectReason, Rejection, Subject};
pub use header::{MadHeader, TimeCode};
pub use ip_addressing::{IpHeader, PortSpace};
pub use lookup::{LookupReply, LookupRequest, LookupStatus};
pub use private_data::{Cookie, Greeting, NO_COOKIE, PortList};
pub use request::{CmPath, Reply, Request};
pub(crate) use request::{gid_at, put_gid};

/// Every MAD has this length.
pub const MAD_BYTES: usize = 256;

/// Why a MAD is not understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MadError {
    #[error("MAD base version {0} is not 1")]
    BaseVersion(u8),
    #[error("management class {0:#04x} is not the connection manager's")]
    Class(u8),
    #[error("method {0:#04x} is not Send")]
    Method(u8),
    #[error("attribute {0:#06x} is not a supported CM message")]
    Attribute(u16),
    #[error("transport service type {0} is not RC")]
    TransportService(u8),
    #[error("{0} bytes of reject information exceed the field's 72")]
    RejectInformation(u8),
    #[error("message kind 3 is reserved")]
    Subject,
}
