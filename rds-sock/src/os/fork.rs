//! Notices a `fork` without a system call.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

static FORKS: AtomicU64 = AtomicU64::new(0);

extern "C" fn count_in_child() {
    FORKS.fetch_add(1, Relaxed);
}

/// Remembers the process that made it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessMark(u64);

impl ProcessMark {
    pub(crate) fn new() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler only increments an atomic, which is safe in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(count_in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
