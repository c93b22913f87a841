//! The quotas that the operator sets.

use std::collections::BTreeMap;

use crate::limits::MIN_MEMORY_QUOTA_BYTES;

/// What one user may hold. `None` stands for the next default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// Its connections to the daemon, and its closed sockets whose datagrams are still on their way.
    pub sockets: Option<u32>,
    /// The bytes that the daemon holds for it.
    pub memory: Option<u64>,
}

/// Every user's quota. What neither field gives is a share of what the daemon has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quotas {
    /// For each user but root and the daemon's own, who have no quota unless `users` gives one.
    pub each: Quota,
    /// By user id.
    pub users: BTreeMap<u32, Quota>,
}

impl Quotas {
    /// Says what is wrong with them, if anything is.
    pub(crate) fn check(&self) -> Result<(), String> {
        let named = (self.users.iter()).map(|(uid, quota)| (format!("user {uid}"), quota));
        for (whose, quota) in named.chain([("each user".into(), &self.each)]) {
            if let Some(bytes) = quota.memory.filter(|&bytes| bytes < MIN_MEMORY_QUOTA_BYTES) {
                return Err(format!(
                    "a memory quota of {bytes} bytes for {whose} is under the least, {} MiB",
                    MIN_MEMORY_QUOTA_BYTES >> 20
                ));
            }
        }
        Ok(())
    }
}
