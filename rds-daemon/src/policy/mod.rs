//! Who may do what on this host. It does no I/O, and knows users and groups by number only.

mod access;
mod pattern;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

pub use self::access::{Access, Act, Credentials};
pub use self::pattern::NamePattern;
use crate::limits::MAX_POLICY_ENTRIES;

/// Whom a rule is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Principal {
    /// The user with this id.
    User(u32),
    /// Every process whose primary group, or one of whose supplementary groups, has this id.
    Group(u32),
}

/// What the host's users may do. It is checked when something is taken, so a stricter one leaves
/// open sockets as they are.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// Who may use the daemon, besides the admins. With `None`, root's daemon and one at
    /// `/run/rds/rds.sock` serve everyone, and any other serves only the admins.
    pub attach: Option<Vec<Principal>>,
    /// Who may see every user's sockets, capture their traffic in the clear, reset connections, set
    /// the log's level and bind ports below 1024, besides root and the daemon's own user.
    pub admins: Vec<Principal>,
    /// What is kept for certain users. What several name is open to the users of each.
    pub reservations: Vec<Reservation>,
}

/// Ports and names that only some may take. Admins are no exception.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reservation {
    /// Ports to bind. None of them is ever chosen for port 0.
    pub ports: Vec<RangeInclusive<u16>>,
    /// Names to register.
    pub services: Vec<NamePattern>,
    /// Groups to join.
    pub groups: Vec<NamePattern>,
    /// Those who may.
    pub users: Vec<Principal>,
}

impl Policy {
    /// Says what is wrong with it, if anything is.
    pub(crate) fn check(&self) -> Result<(), String> {
        let size = |it: &Reservation| {
            1 + it.ports.len() + it.services.len() + it.groups.len() + it.users.len()
        };
        let entries = self.attach.as_ref().map_or(0, Vec::len)
            + self.admins.len()
            + self.reservations.iter().map(size).sum::<usize>();
        if entries > MAX_POLICY_ENTRIES {
            return Err(format!(
                "a policy of {entries} entries is over the limit of {MAX_POLICY_ENTRIES}"
            ));
        }
        let mut ranges = self.reservations.iter().flat_map(|it| &it.ports);
        match ranges.find(|range| range.is_empty()) {
            Some(range) => Err(format!(
                "the reserved ports {}-{} are none: the lower must come first",
                range.start(),
                range.end()
            )),
            None => Ok(()),
        }
    }
}
