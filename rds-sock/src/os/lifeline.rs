//! A shared word that says whether the daemon is alive, so that a client can tell with one load.
//!
//! A client rings only a daemon that has said it will sleep. One that is killed while awake never
//! says so, and without this its clients would fill their rings and not notice. The word is a robust
//! futex: it holds the daemon's thread id, which the kernel clears when that thread dies.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};

use super::mapping::check_sealed;

const BYTES: usize = size_of::<u32>();

/// The part of a robust futex that holds the thread id.
const THREAD_ID_MASK: u32 = 0x3fff_ffff;

fn word(map: &MmapRaw) -> &AtomicU32 {
    // SAFETY: the mapping is page-aligned, holds the word, and cannot shrink. A client maps it
    // read-only, and makes only relaxed loads, which read-only memory allows.
    unsafe { AtomicU32::from_ptr(map.as_mut_ptr().cast()) }
}

/// A client's view of the word.
#[derive(Debug)]
pub(crate) struct Lifeline(MmapRaw);

impl Lifeline {
    pub(crate) fn open(file: &OwnedFd) -> io::Result<Self> {
        check_sealed(file, BYTES)?;
        Ok(Self(MmapOptions::new().len(BYTES).map_raw_read_only(file)?))
    }

    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        word(&self.0).load(Relaxed) & THREAD_ID_MASK != 0
    }

    /// Looks at another daemon's word from now on, while other threads go on reading.
    pub(crate) fn switch_to(&self, file: &OwnedFd) -> io::Result<()> {
        check_sealed(file, BYTES)?;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: this replaces our own mapping, in one step, by one that is as large and as valid.
        let mapped = unsafe {
            libc::mmap(
                self.0.as_mut_ptr().cast(),
                BYTES,
                libc::PROT_READ,
                flags,
                file.as_raw_fd(),
                0,
            )
        };
        if mapped == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(())
        }
    }
}

/// The kernel's `struct robust_list_head`, followed by the list's one entry.
#[derive(Debug)]
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: isize,
    pending: usize,
    entry_next: usize,
}

const LIST_HEAD_BYTES: usize = std::mem::offset_of!(RobustList, entry_next);

/// The daemon's hold on the word, for as long as this value and its thread live.
///
/// A thread has one robust list, so meanwhile the C library's robust mutexes are not robust on it.
#[derive(Debug)]
pub struct HeldLifeline {
    file: OwnedFd,
    map: MmapRaw,
    _list: Box<RobustList>,
    former_list: usize,
    _same_thread: PhantomData<*const ()>,
}

impl HeldLifeline {
    pub fn hold() -> io::Result<Self> {
        let file = rustix::fs::memfd_create(
            "rds-lifeline",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&file, BYTES as u64)?;
        let map = MmapOptions::new().len(BYTES).map_raw(&file)?;
        // Every client gets this file, and none may write to it.
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        word(&map).store(rustix::thread::gettid().as_raw_pid() as u32, Relaxed);

        let mut list = Box::new(RobustList {
            first: 0,
            futex_offset: 0,
            pending: 0,
            entry_next: 0,
        });
        let head = ptr::from_mut(&mut *list).expose_provenance();
        let entry = head + LIST_HEAD_BYTES;
        let futex_offset = map.as_ptr().expose_provenance().wrapping_sub(entry) as isize;
        *list = RobustList {
            first: entry,
            futex_offset,
            pending: 0,
            entry_next: head,
        };
        let (mut former_list, mut former_bytes) = (0usize, 0usize);
        // SAFETY: the first call writes the two words that it is given. The list stays at its address
        // until `drop` has put the former one back. Where a sandbox refuses the calls, clients still
        // notice our death when they next ring or wait.
        unsafe {
            if libc::syscall(
                libc::SYS_get_robust_list,
                0,
                &raw mut former_list,
                &raw mut former_bytes,
            ) == 0
            {
                libc::syscall(libc::SYS_set_robust_list, head, LIST_HEAD_BYTES);
            }
        }
        Ok(Self {
            file,
            map,
            _list: list,
            former_list,
            _same_thread: PhantomData,
        })
    }

    /// Tells clients that this daemon is gone.
    pub fn let_go(&self) {
        word(&self.map).store(0, Relaxed);
    }
}

impl AsFd for HeldLifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for HeldLifeline {
    fn drop(&mut self) {
        self.let_go();
        // SAFETY: this is the thread whose list it was, and the C library keeps it for that thread's life.
        unsafe { libc::syscall(libc::SYS_set_robust_list, self.former_list, LIST_HEAD_BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(held: &HeldLifeline) -> Lifeline {
        Lifeline::open(&held.file).unwrap()
    }

    #[test]
    fn the_kernel_lets_go_when_the_holder_dies_without_a_word() {
        let holder = std::thread::spawn(|| {
            let held = HeldLifeline::hold().unwrap();
            let lifeline = view(&held);
            assert!(lifeline.is_held());
            std::mem::forget(held);
            lifeline
        });
        let lifeline = holder.join().unwrap();
        assert!(!lifeline.is_held());

        let successor = HeldLifeline::hold().unwrap();
        lifeline.switch_to(&successor.file).unwrap();
        assert!(lifeline.is_held());
        drop(successor);
        assert!(!lifeline.is_held());
    }

    #[test]
    fn a_client_cannot_write_the_word() {
        let held = HeldLifeline::hold().unwrap();
        assert!(MmapOptions::new().len(BYTES).map_raw(&held.file).is_err());
        assert!(rustix::io::pwrite(&held.file, &[0; BYTES], 0).is_err());
    }
}
