//! The memory that outlives a daemon: its store, and its clients' rings.
//!
//! Both are sparse, both fail a test that reads what they do not hold, and both count the daemon's
//! writes on a [`Fuse`], so that it can be killed between any two.

mod fuse;
mod rings;
mod store;

pub use fuse::{Crash, Fuse};
pub use rings::Rings;
pub use store::{Disk, StoreFile};

/// What memory holds where nothing may rely on its contents.
const POISON: u8 = 0xdb;
