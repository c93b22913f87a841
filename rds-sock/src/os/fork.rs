//! Notices a `fork` without a system call, and lets go of what the parent's other threads held.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once, PoisonError};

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

/// In a child: frees a lock that a thread which the child does not have may hold.
pub(crate) fn unlock<T>(mutex: &mut Mutex<T>) {
    // SAFETY: the value is moved out and written back with nothing between that can panic.
    unsafe {
        let value = std::ptr::read(mutex).into_inner();
        std::ptr::write(
            mutex,
            Mutex::new(value.unwrap_or_else(PoisonError::into_inner)),
        );
    }
}

/// In a child: closes the file behind a descriptor that will never be dropped, since a thread that
/// the child does not have shares in it.
pub(crate) fn let_go(descriptor: BorrowedFd<'_>) {
    if let Ok(nothing) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) {
        // SAFETY: the number stays open, for its owners to close, and the caller makes no more use of it.
        unsafe { libc::dup3(nothing.as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC) };
    }
}
