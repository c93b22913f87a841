//! How much each user may take of the daemon.
//!
//! Each socket and each connection keeps a [`Tab`] of what it holds, and its user's [`Account`] is the
//! sum of those. Nothing of it is stored: recovery runs the tabs up again.

mod account;
mod accounts;
mod allotment;
mod settings;

pub use self::account::{Account, Amounts, Item, Need, Ration};
pub use self::accounts::{Accounts, Shortage, Tab};
pub use self::allotment::{Premises, Sharer};
pub use self::settings::{Quota, Quotas};
