//! Words that a process has in common with its forks, under a lock that outlasts its holder's death.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use libc::pthread_mutex_t;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::MemfdFlags;

const LOCK_BYTES: usize = 64;
const _: () = assert!(size_of::<pthread_mutex_t>() <= LOCK_BYTES);

/// The lock, then the words.
#[derive(Debug)]
pub(crate) struct CommonWords(MmapRaw);

fn check(code: libc::c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

impl CommonWords {
    /// They start as zeros, and take memory only once used.
    pub(crate) fn new(words: usize) -> io::Result<Self> {
        let bytes = LOCK_BYTES + words * size_of::<AtomicU64>();
        let file = rustix::fs::memfd_create("rds-forks", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, bytes as u64)?;
        let common = Self(MmapOptions::new().len(bytes).map_raw(&file)?);
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initialises the attributes, which hold no resource. The mutex's place
        // is aligned, large enough, and not yet known to any other thread.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            check(libc::pthread_mutexattr_setpshared(
                attributes,
                libc::PTHREAD_PROCESS_SHARED,
            ))?;
            check(libc::pthread_mutexattr_setrobust(
                attributes,
                libc::PTHREAD_MUTEX_ROBUST,
            ))?;
            check(libc::pthread_mutex_init(common.mutex(), attributes))?;
        }
        Ok(common)
    }

    fn mutex(&self) -> *mut pthread_mutex_t {
        self.0.as_mut_ptr().cast()
    }

    /// If the last holder died, the words are as it left them.
    pub(crate) fn lock(&self) -> LockedWords<'_> {
        // SAFETY: `new` initialised the mutex, and the mapping lives as long as `self`. Every holder
        // makes it consistent, so locking has no other way to fail.
        unsafe {
            if libc::pthread_mutex_lock(self.mutex()) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(self.mutex());
            }
        }
        LockedWords(self, PhantomData)
    }
}

/// It stays on the thread that holds the lock.
#[derive(Debug)]
pub(crate) struct LockedWords<'a>(&'a CommonWords, PhantomData<*const ()>);

impl Deref for LockedWords<'_> {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        let map = &self.0.0;
        let words = (map.len() - LOCK_BYTES) / size_of::<AtomicU64>();
        // SAFETY: they are aligned, within a mapping whose file nobody has a descriptor to shrink it
        // by, and only ever accessed atomically.
        unsafe { std::slice::from_raw_parts(map.as_ptr().add(LOCK_BYTES).cast(), words) }
    }
}

impl Drop for LockedWords<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex()) };
    }
}
