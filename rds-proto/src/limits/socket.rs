//! One socket's limits, which its client and the daemon both know. Its memory is laid out for them.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// How many destinations of one socket may have unsettled datagrams at once.
pub const MAX_ROUTES: usize = 4096;

/// How many unsettled bytes one socket may have, over all destinations.
pub const MAX_UNSETTLED_BYTES: u64 = 256 << 20;

/// How many peers and sockets one socket may watch.
pub const MAX_WATCHES: usize = 4096;

/// How many resolved names one socket remembers.
pub const MAX_NAMES: usize = 4096;

/// How many ranges of unread reports make `send` fail.
pub const MAX_UNREAD_REPORTS: usize = 4096;

/// How many events, passed over by calls that want datagrams, make those calls fail.
pub const MAX_UNREAD_EVENTS: usize = 4096;

/// The sizes that a send or receive buffer may have, and the one that it starts with.
pub const BUFFER_BYTES: RangeInclusive<usize> = 4 * KIB..=64 * MIB;
pub const DEFAULT_BUFFER_BYTES: usize = 4 * MIB;

pub const DEFAULT_LINGER: Duration = Duration::from_secs(60);
pub const MAX_LINGER: Duration = Duration::from_secs(24 * 60 * 60);
