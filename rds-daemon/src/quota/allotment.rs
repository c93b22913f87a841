//! What the quotas, and the defaults behind them, come to for one user.

use super::{Quota, Quotas};
use crate::limits::{
    DEFAULT_MEMORY_QUOTA_BYTES, MAX_CLIENTS, MAX_DEFAULT_SOCKET_QUOTA, MIN_CLIENTS_KEPT_BACK,
    WHOLE_TABLES_QUOTA_BYTES,
};

/// What only the driver knows of the daemon's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Premises {
    pub own_uid: u32,
    /// How many clients its descriptors and mappings are enough for.
    pub clients: u64,
}

impl Default for Premises {
    fn default() -> Self {
        Self {
            own_uid: 0,
            clients: MAX_CLIENTS,
        }
    }
}

impl Premises {
    /// Past this many clients, only root and the daemon's own user are let in.
    pub(super) fn ordinary_clients(self) -> u64 {
        let kept_back = (self.clients / 16).max(MIN_CLIENTS_KEPT_BACK);
        self.clients.saturating_sub(kept_back)
    }
}

/// A user, as the tables that all users share see it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharer {
    pub uid: u32,
    may_take_all: bool,
}

impl Sharer {
    /// How many places it may have in a table of `places`.
    pub fn share_of(self, places: usize) -> usize {
        if self.may_take_all {
            places
        } else {
            places / 2
        }
    }

    /// Whether it has all that it may of a table whose entries belong to `users`, and others could
    /// have more. It counts them only once the table is half full.
    pub fn has_share(self, users: impl ExactSizeIterator<Item = u32>, places: usize) -> bool {
        let share = self.share_of(places);
        share < places
            && users.len() >= share
            && users.filter(|&uid| uid == self.uid).count() >= share
    }
}

/// The memory quota is split into parts that fill and empty apart, so that none waits for another:
/// a user that can send no more can still receive. What they leave is for the pages of rings.
#[derive(Clone, Copy, Debug)]
pub struct Allotment {
    pub sharer: Sharer,
    /// Root, or the daemon's own user.
    pub is_privileged: bool,
    /// None means no quota.
    pub sockets: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// For what it sends, and as much again for what it receives.
    pub queue_bytes: u64,
    pub record_bytes: u64,
    pub request_bytes: u64,
    pub reply_bytes: u64,
}

impl Allotment {
    pub(super) fn new(uid: u32, quotas: &Quotas, premises: Premises, store_bytes: u64) -> Self {
        let is_privileged = uid == 0 || uid == premises.own_uid;
        let own = quotas.users.get(&uid).copied().unwrap_or_default();
        let each = match is_privileged {
            true => Quota::default(),
            false => quotas.each,
        };
        let default = |value| (!is_privileged).then_some(value);
        let sockets = (own.sockets.or(each.sockets).map(u64::from)).or(default(
            (premises.ordinary_clients() / 4 * 3).min(MAX_DEFAULT_SOCKET_QUOTA),
        ));
        let given = own.memory.or(each.memory);
        let memory_bytes = given.or(default(DEFAULT_MEMORY_QUOTA_BYTES));
        let whole = memory_bytes.unwrap_or(u64::MAX);
        // By default its two queues together stay short of the store's first stage, at one half.
        let store_share = default(store_bytes / 16 * 3).filter(|_| given.is_none());
        Self {
            sharer: Sharer {
                uid,
                may_take_all: whole >= WHOLE_TABLES_QUOTA_BYTES,
            },
            is_privileged,
            sockets,
            memory_bytes,
            queue_bytes: (whole / 8 * 3).min(store_share.unwrap_or(u64::MAX)),
            record_bytes: whole / 16,
            request_bytes: whole / 16,
            reply_bytes: whole / 32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const PREMISES: Premises = Premises {
        own_uid: 7,
        clients: 15_000,
    };

    fn quota(sockets: Option<u32>, memory: Option<u64>) -> Quota {
        Quota { sockets, memory }
    }

    #[test]
    fn each_field_falls_back_by_itself_and_the_privileged_have_only_what_names_them() {
        let quotas = Quotas {
            each: quota(Some(10), None),
            users: [(1, quota(None, Some(MIB))), (7, quota(Some(3), None))].into(),
        };
        let of = |uid| {
            let allotment = Allotment::new(uid, &quotas, PREMISES, 1024 * MIB);
            (allotment.sockets, allotment.memory_bytes)
        };
        assert_eq!(of(0), (None, None));
        assert_eq!(of(1), (Some(10), Some(MIB)));
        assert_eq!(of(2), (Some(10), Some(512 * MIB)));
        assert_eq!(of(7), (Some(3), None));
    }

    #[test]
    fn the_defaults_fit_ten_thousand_sockets_and_leave_room_in_a_store_of_any_size() {
        for store_bytes in [32 * MIB, 1024 * MIB] {
            let allotment = Allotment::new(1, &Quotas::default(), PREMISES, store_bytes);
            assert!((10_000..PREMISES.ordinary_clients()).contains(&allotment.sockets.unwrap()));
            assert!(2 * allotment.queue_bytes < store_bytes / 2);
            assert_eq!(allotment.sharer.share_of(1024), 512);
        }
    }
}
