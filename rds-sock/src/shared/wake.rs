//! Sleeping and waking without a lost wake-up, and without a system call while both sides run.
//!
//! The sleeper announces, fences, and looks again. The waker publishes, fences, and looks at the
//! announcement. Whichever fence comes second, its side sees what the other stored.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{SharedMemory, Word};

/// One side's word for "I may be asleep: ring the doorbell".
#[derive(Clone, Copy, Debug)]
pub struct SleepFlag(pub Word);

impl SleepFlag {
    /// Asks to be woken. The caller must look once more for what it awaits before it sleeps.
    #[inline]
    pub fn raise(self, memory: &impl SharedMemory) {
        memory.store(self.0, 1, Relaxed);
        memory.fence(SeqCst);
    }

    /// Called after publishing. If it returns true, the caller must ring the other side's doorbell.
    #[inline]
    #[must_use]
    pub fn take(self, memory: &impl SharedMemory) -> bool {
        memory.fence(SeqCst);
        // The load keeps the cache line shared while nobody sleeps.
        memory.load(self.0, Relaxed) != 0 && memory.swap(self.0, 0, Relaxed) != 0
    }
}
