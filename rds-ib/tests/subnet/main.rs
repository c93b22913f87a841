//! The subnet manager and administrator over the soft HCA, in virtual time.

mod cluster;
mod election;
mod groups;
mod host;
mod nodes;
mod peers;
mod scale;
mod services;
mod swarm;
