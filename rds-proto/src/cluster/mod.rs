//! What a cluster's hosts, services and groups are called, and how they are listed.

mod group;
mod listing;
mod name;

pub use group::{Group, Mgid};
pub use listing::{
    GroupInfo, Listing, NodeInfo, NodeRole, PathEntry, PortInfo, Query, ServiceInfo,
};
pub use name::{ClusterId, Name, NameError};

/// How many addresses one node may have.
pub const MAX_PORTS: usize = 4;
