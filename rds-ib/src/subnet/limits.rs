//! Every size and count of the subnet manager and administrator.

// What one node may ask for

/// Names that it holds.
pub const MAX_NODE_SERVICES: usize = 1_024;
/// Groups that it is a member of.
pub const MAX_NODE_GROUPS: usize = 1_024;
/// Names that it follows.
pub const MAX_FOLLOWED_SERVICES: usize = 4_096;
/// Groups that it sends to.
pub const MAX_FOLLOWED_GROUPS: usize = 1_024;
/// Queries that await their answer.
pub const MAX_QUERIES: usize = 256;
