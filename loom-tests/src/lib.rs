//! Runs the shipped ring and its sleep and wake protocol under loom.
//!
//! The ring is generic over its memory, so no `--cfg loom` is needed: a [`Scenario`] gives the real
//! `Producer` and `Consumer` a memory made of loom's types, and a [`Fault`] weakens that memory to
//! show that the scenario notices.

mod ends;
mod memory;
mod scenario;

pub use memory::Fault;
pub use scenario::{RING, Scenario, Style};
