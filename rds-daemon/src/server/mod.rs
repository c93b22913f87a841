//! The daemon: the node, driven by one mio loop over real sockets, files and time.

mod alarm_clock;
mod binding;
mod callers;
mod captures;
mod claims;
mod client;
mod clients;
mod config;
mod disposal;
mod error;
mod event_loop;
mod examiner;
mod listener;
mod mapped_file;
mod network;
mod operator;
mod peer_credentials;
mod plain;
mod premises;
mod processor;
mod reload;
mod resolver;
mod state_dir;
mod stream;

pub use self::config::Config;
pub use self::error::Error;
pub use self::event_loop::{Daemon, Stopper};
pub use self::reload::Reloader;

type RealNode = crate::node::Node<mapped_file::MappedFile, rds_sock::os::Mapping>;

fn random_bytes<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
