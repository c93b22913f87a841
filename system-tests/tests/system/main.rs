//! The release binaries between network namespaces. The crate's documentation says how to run these.

mod bad_network;
mod checker;
mod cluster;
mod crash;
mod delivery;
mod dissector;
mod doctor;
mod failover;
mod full_state;
mod idle;
mod isolation;
mod keys;
mod monitoring;
mod preload;
mod quotas;
mod records;
mod send_errors;
mod strays;
mod tcp;
mod unprivileged;
mod users;
mod wire;
