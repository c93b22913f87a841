//! The InfiniBand layer of Reliable Datagram Sockets. It knows nothing of sockets and ports.

mod hca;
mod time;

pub use hca::*;
pub use time::Time;
