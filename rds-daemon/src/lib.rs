//! The Reliable Datagram Sockets daemon, as a library: `rdsd` is a thin program around it, and any
//! other program can embed one.
//!
//! ```no_run
//! use rds_daemon::{Config, Daemon};
//!
//! let daemon = Daemon::start(&Config::default())?;
//! let stopper = daemon.stopper();
//! let running = std::thread::spawn(move || daemon.run());
//! // Bind sockets and use them here.
//! stopper.stop();
//! running.join().expect("the daemon does not panic")?;
//! # Ok::<(), rds_daemon::Error>(())
//! ```

mod counters;
mod directory;
mod examination;
mod host;
mod linux;
mod log_limits;
mod node;
mod policy;
mod quota;
mod server;
mod session;
mod store;
mod timers;

use rds_proto::limits::daemon as limits;

pub use policy::{NamePattern, Policy, Principal, Reservation};
pub use quota::{Quota, Quotas};
pub use rds_ib::{Key, KeyId, Keyring, PeerRule, PeerRuleError, Prefix, PrefixError};
pub use server::{Config, Daemon, Error, Reloader, Stopper};

/// The node without its event loop, for the simulator. No promise of stability covers it.
#[doc(hidden)]
pub mod internal {
    pub use crate::directory::QueryTicket;
    pub use crate::host::{Notice, Owner};
    pub use crate::node::{Node, NodeConfig};
    pub use crate::store::{BLOCK_BYTES, Damage, StoreMemory, store_file_bytes};
}
