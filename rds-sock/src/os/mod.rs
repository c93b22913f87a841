//! What a client and the daemon both need from the operating system.

pub(crate) mod common;
pub(crate) mod fork;
pub(crate) mod lifeline;
mod mapping;
pub mod paths;
pub mod peer;
mod spin;

pub use lifeline::HeldLifeline;
pub use mapping::Mapping;
pub use spin::{Spinner, monotonic_nanos};
