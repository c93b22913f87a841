//! Closing what a client has passed, away from the event loop.
//!
//! A client can make that take for ever: the last close of a socket with `SO_LINGER` waits for its
//! data, and any close of a FUSE file waits for its server. Descriptors that lie unread in a
//! connection are closed with it.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{io, mem};

use rds_sock::os::Mapping;

use super::processor;
use crate::limits::{DISPOSAL_INTERRUPT_TIME, MAX_DISPOSALS_OF_USER, MAX_UNDISPOSED_CONNECTIONS};

/// It is ignored by default, so a program that embeds the daemon is unlikely to have a use for it.
const INTERRUPT: libc::c_int = libc::SIGURG;

struct Pending {
    /// By user, the descriptors that may be slow to close, and are not yet closed.
    descriptors: BTreeMap<u32, usize>,
    connections: Vec<OwnedFd>,
    has_sweeper: bool,
    has_handler: bool,
}

fn pending() -> MutexGuard<'static, Pending> {
    static PENDING: Mutex<Pending> = Mutex::new(Pending {
        descriptors: BTreeMap::new(),
        connections: Vec::new(),
        has_sweeper: false,
        has_handler: false,
    });
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("rds-disposal".into());
    (builder.stack_size(64 << 10)).spawn(processor::unpinned(work))
}

/// A descriptor that the user `uid` has passed.
#[derive(Debug)]
pub(super) struct Passed {
    file: Option<OwnedFd>,
    /// Whom it counts against until it is closed. A socket's memory closes at once, and does not count.
    charged_to: Option<u32>,
}

impl Passed {
    pub fn is_welcome_from(uid: u32) -> bool {
        (pending().descriptors.get(&uid)).is_none_or(|&count| count < MAX_DISPOSALS_OF_USER)
    }

    pub fn new(file: OwnedFd, uid: u32) -> Self {
        let charged_to = Mapping::check(&file).is_err().then_some(uid);
        if charged_to.is_some() {
            *pending().descriptors.entry(uid).or_default() += 1;
        }
        let file = Some(file);
        Self { file, charged_to }
    }

    pub fn map(&self) -> io::Result<Mapping> {
        Mapping::open(self.file.as_ref().expect("only `drop` takes it"))
    }
}

impl Drop for Passed {
    fn drop(&mut self) {
        let Some(uid) = self.charged_to else {
            return;
        };
        let file = ManuallyDrop::new(self.file.take());
        // Without a thread it stays open, and counted.
        let _ = spawn(move || {
            drop(ManuallyDrop::into_inner(file));
            let descriptors = &mut pending().descriptors;
            descriptors.entry(uid).and_modify(|count| *count -= 1);
            descriptors.retain(|_, count| *count > 0);
        });
    }
}

/// Closes a connection in which descriptors may lie.
pub(super) fn dispose_of(connection: OwnedFd) {
    let mut pending = pending();
    pending.connections.push(connection);
    if !mem::replace(&mut pending.has_handler, true) {
        // Only a signal that is handled ends a wait. This fails only for one that cannot be.
        let _ = signal_hook::flag::register(INTERRUPT, Arc::default());
    }
    // If it cannot start, the next connection tries again.
    pending.has_sweeper = pending.has_sweeper || spawn(sweep).is_ok();
}

/// Whether to accept no more connections for now.
pub(super) fn is_backed_up() -> bool {
    let pending = pending();
    pending.has_sweeper && pending.connections.len() >= MAX_UNDISPOSED_CONNECTIONS
}

fn sweep() {
    loop {
        let batch = {
            let mut pending = pending();
            pending.has_sweeper = !pending.connections.is_empty();
            mem::take(&mut pending.connections)
        };
        if batch.is_empty() {
            return;
        }
        let Ok(closer) = spawn(move || drop(batch)) else {
            continue;
        };
        // Only lingering can hold it up, since FUSE is not told of a file that was never received.
        while !closer.is_finished() {
            // SAFETY: the thread is neither joined nor detached while `closer` lives, so its id is valid.
            unsafe { libc::pthread_kill(closer.as_pthread_t(), INTERRUPT) };
            thread::sleep(DISPOSAL_INTERRUPT_TIME);
        }
    }
}
