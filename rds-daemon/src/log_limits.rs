//! A limit on log lines for each user and each peer, so that the flood of one hides no other.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use rds_ib::{LogLimit, Time};

use crate::limits::{LOG_BURST, LOG_INTERVAL, MAX_LOG_CAUSES};

/// Who made the daemon log a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    User(u32),
    Peer(IpAddr),
    /// Those that found the table full.
    OtherUsers,
    OtherPeers,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(uid) => write!(f, "user {uid}"),
            Self::Peer(peer) => write!(f, "the peer {peer}"),
            Self::OtherUsers => f.write_str("other users"),
            Self::OtherPeers => f.write_str("other peers"),
        }
    }
}

/// Users have one table and peers another, so that neither can crowd the other out.
#[derive(Debug, Default)]
pub struct LogLimits([BTreeMap<Cause, LogLimit>; 2]);

impl LogLimits {
    pub fn admits(&mut self, now: Time, mut cause: Cause) -> bool {
        let (table, others) = match cause {
            Cause::User(_) | Cause::OtherUsers => (&mut self.0[0], Cause::OtherUsers),
            Cause::Peer(_) | Cause::OtherPeers => (&mut self.0[1], Cause::OtherPeers),
        };
        if !table.contains_key(&cause) {
            table.retain(|_, limit| !limit.is_at_rest(now));
            if table.len() >= MAX_LOG_CAUSES {
                cause = others;
            }
        }
        let fresh = LogLimit::new(LOG_BURST, LOG_INTERVAL);
        table.entry(cause).or_insert(fresh).admits(now, cause)
    }

    /// For floods that have ended, and so have no later line to go with.
    pub fn tell_left_out(&mut self) {
        for (cause, limit) in self.0.iter_mut().flatten() {
            limit.tell_left_out(cause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(limits: &mut LogLimits, causes: impl Iterator<Item = Cause>) -> usize {
        causes
            .filter(|&cause| limits.admits(Time::ZERO, cause))
            .count()
    }

    #[test]
    fn one_users_flood_hides_no_other_user() {
        let mut limits = LogLimits::default();
        let flood = std::iter::repeat_n(Cause::User(1), 1000);
        assert_eq!(admitted(&mut limits, flood), LOG_BURST as usize);
        assert!(limits.admits(Time::ZERO, Cause::User(2)));
    }

    #[test]
    fn a_flood_from_many_peers_is_limited_as_a_whole_and_hides_no_user() {
        let mut limits = LogLimits::default();
        let flood = (0..10_000u32).map(|bits| Cause::Peer(bits.to_be_bytes().into()));
        let most = MAX_LOG_CAUSES + LOG_BURST as usize;
        assert_eq!(admitted(&mut limits, flood), most);
        assert!(limits.admits(Time::ZERO, Cause::User(2)));
    }
}
