//! Every limit on what a client, a peer or a file can make the daemon do. `docs/limits.md` is their
//! table, and says what happens at each.

pub mod daemon;
pub mod programs;
pub mod socket;
pub mod subnet;
pub mod transport;

// These are part of a format, and cannot change without its version.
pub use crate::cluster::MAX_PORTS;
pub use crate::datagram::MAX_DATAGRAM_BYTES;
pub use crate::local::plain::MAX_BODY_BYTES;
pub use crate::local::{MAX_REPLY_BYTES, MAX_REQUEST_BYTES};
pub use crate::session::MAX_RUN_BYTES;
