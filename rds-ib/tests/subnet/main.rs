//! The subnet manager and administrator over the soft HCA, in virtual time.

mod cluster;
mod election;
mod groups;
mod host;
mod services;
