//! Keeps sockets working on both sides of a `fork`.
//!
//! The child has none of the parent's other threads, which may have held locks and references. So
//! it builds each socket and epoll set anew, from parts that are read without a lock.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use crate::own::Inside;
use crate::socket::Socket;
use crate::table::{self, Entry};

static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Called before the first socket is made.
pub fn watch() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        PROCESS.store(std::process::id(), Relaxed);
        // SAFETY: the handlers never unwind, and the child's takes no lock but the allocator's,
        // which the C library has reset by then.
        unsafe { libc::pthread_atfork(Some(prepare), None, Some(in_child)) };
    });
}

/// The process that the table belongs to, without a system call.
pub fn process() -> u32 {
    PROCESS.load(Relaxed)
}

/// False in a child of `vfork`, which has descriptors of its own but its parent's table.
pub fn owns_memory() -> bool {
    process() == std::process::id()
}

extern "C" fn prepare() {
    let _inside = Inside::enter();
    let _ = std::panic::catch_unwind(|| table::sockets().for_each(|(_, socket)| socket.share()));
}

extern "C" fn in_child() {
    PROCESS.store(std::process::id(), Relaxed);
    let _inside = Inside::enter();
    let _ = std::panic::catch_unwind(rebuild);
}

fn rebuild() {
    let mut sockets = BTreeMap::new();
    for (fd, old) in table::sockets() {
        let new = sockets
            .entry(Arc::as_ptr(&old))
            .or_insert_with(|| succeed(old));
        // The number is in the table already.
        let _ = table::insert(fd, Entry::Socket(new.clone()));
    }
    for fd in table::numbers() {
        if let Some(Entry::Set(set)) = table::entry(fd) {
            set.renew(|old| sockets.get(&old).map(Arc::downgrade));
        }
    }
}

fn succeed(old: Arc<Socket>) -> Arc<Socket> {
    // SAFETY: this is a move. `old` is never dropped, no other thread exists, and every reference
    // to it that is left is replaced before the child runs on.
    let core = old
        .core_in_use()
        .map(|core| unsafe { std::ptr::read(core) });
    let new = Arc::new(old.successor(core));
    std::mem::forget(old);
    new
}
