//! The limits on the files that `rdsd` is given.

pub const MAX_CONFIG_FILE_BYTES: u64 = 1 << 20;
pub const MAX_KEY_FILE_BYTES: u64 = 16 << 10;
/// The one in use, and the one that replaces it.
pub const MAX_KEYS: usize = 2;
