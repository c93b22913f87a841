//! What the two adapters that make their own packets, `soft` and `roce`, have in common.

pub mod counters;
pub mod pool;
pub mod retry;
pub mod rtt;
