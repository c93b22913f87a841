//! How many clients this process has room for.

use rustix::process::{Resource, geteuid, getrlimit};

use crate::limits::{MAPPINGS_KEPT_BACK, MAX_CLIENTS};
use crate::quota::Premises;

/// Linux's default, for when `/proc` does not say.
const USUAL_MAP_COUNT: u64 = 65_530;

#[derive(Debug)]
pub(super) struct Survey {
    own_uid: u32,
    map_count: u64,
}

impl Survey {
    pub fn new() -> Self {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        Self {
            own_uid: geteuid().as_raw(),
            map_count: text.trim().parse().unwrap_or(USUAL_MAP_COUNT),
        }
    }

    /// The limit on open files is read each time, since an operator may raise it under a daemon.
    pub fn premises(&self) -> Premises {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // A sixteenth is for connections to peers and for files. A plain client takes two mappings.
        let by_files = files - files / 16;
        let by_mappings = self.map_count.saturating_sub(MAPPINGS_KEPT_BACK) / 2;
        Premises {
            own_uid: self.own_uid,
            clients: MAX_CLIENTS.min(by_files).min(by_mappings),
        }
    }
}
