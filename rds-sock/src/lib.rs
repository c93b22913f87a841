//! Reliable Datagram Sockets for applications.
//!
//! An [`RdsSocket`] attaches to its host's daemon, `rdsd`, and sends datagrams of up to 1 MiB to any
//! `host:port` in the cluster. Each is delivered once and in order, or reported to its sender.
//!
//! ```
//! # test_daemon::run(|| {
//! use rds_sock::RdsSocket;
//!
//! let socket = RdsSocket::bind(4000)?;
//! # socket.register_service("locks")?;
//! socket.send_to(b"lock page 17", "service/locks")?;
//! socket.flush()?; // All delivered, or the error says which was not, and why.
//!
//! let mut buf = [0; 1024];
//! let (len, from) = socket.recv_from(&mut buf)?;
//! println!("{len} bytes from {from}");
//! # Ok(()) });
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `tokio::RdsSocket`, the same socket for async tasks |
//! | `mio` | mio's `Source` for [`RdsSocket`] |
//! | `serde` | Typed messages on both sockets, and the module `message` |

#![warn(missing_docs)]

mod cluster;
mod daemon_client;
mod destination;
mod errno;
mod error;
mod event;
#[cfg(feature = "serde")]
pub mod message;
mod report;
mod socket;
#[cfg(feature = "tokio")]
pub mod tokio;
mod values;

// Public for the daemon and the test crates alone: no promise of stability covers these two.
#[doc(hidden)]
pub mod os;
#[doc(hidden)]
pub mod shared;

pub use cluster::Cluster;
#[doc(hidden)]
pub use daemon_client::DaemonClient;
pub use destination::ToDestination;
pub use error::{Error, Result};
pub use event::{Event, Received};
pub use report::{DatagramId, Report};
#[doc(hidden)]
pub use socket::{Awaited, Pending};
pub use socket::{RdsSocket, SendOptions};
pub use values::*;
