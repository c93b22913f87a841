//! The limits of `rdsd` itself: on the files that it is given, its log, and its HTTP port.

use std::time::Duration;

pub const MAX_CONFIG_FILE_BYTES: u64 = 1 << 20;
pub const MAX_KEY_FILE_BYTES: u64 = 16 << 10;
/// The one in use, and the one that replaces it.
pub const MAX_KEYS: usize = 2;

/// What may wait to be written to the log. Lines past it are dropped, and counted.
pub const MAX_WAITING_LOG_BYTES: usize = 1 << 20;

/// Connections to the metrics port: how many, how long each may last, and the size of its request.
pub const MAX_HTTP_CONNECTIONS: usize = 32;
pub const HTTP_CONNECTION_TIME: Duration = Duration::from_secs(30);
pub const MAX_HTTP_REQUEST_BYTES: usize = 16 << 10;

/// How long one answer serves all who ask: for the metrics, and for health or readiness.
pub const METRICS_REUSE_TIME: Duration = Duration::from_millis(500);
pub const HEALTH_REUSE_TIME: Duration = Duration::from_millis(100);
