//! The Linux kernel's RDS: its message header, its congestion map and its InfiniBand handshake.

mod header;
mod hello;

pub use header::Header;
pub use hello::{Hello, Version};

/// The port that its TCP transport listens on, and over IPv6 its InfiniBand one.
pub const TCP_PORT: u16 = 16385;

/// The source port of a probe, which is a ping whose answer says how many paths the peer has.
pub const PROBE_PORT: u16 = 1;

/// A congestion map has a bit for each port.
pub const MAP_BYTES: usize = 8192;

/// Over InfiniBand, each SEND is the message's header and this much of its payload, or the rest.
pub const FRAGMENT_BYTES: usize = 4096;

/// Where a port's bit is in a congestion map: the byte, and the mask.
pub fn map_bit(port: u16) -> (usize, u8) {
    (usize::from(port / 8), 1 << (port % 8))
}
