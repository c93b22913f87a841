//! How much each user may take of the daemon.

mod settings;

pub use self::settings::{Quota, Quotas};
