//! The memory that a socket shares with its daemon, and the logic of the client's side of it.
//!
//! Nothing here does I/O or reads a clock. The same code runs on a real mapping, in the simulator
//! and under loom.

pub mod layout;
mod memory;
mod receiver;
mod ring;
mod sender;
mod wake;

pub use crate::destination::check_host;
pub use memory::{HeapMemory, SharedMemory, Word};
pub use receiver::{Datagram, Input, Receiver};
pub use ring::{Consumer, Producer, Record, Reservation, RingError, RingLayout, Threshold};
pub use sender::{FlushMark, Permit, RouteKey, SendBlock, Sender};
pub use wake::SleepFlag;
