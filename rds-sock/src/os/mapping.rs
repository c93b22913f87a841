//! A socket's shared memory, as a real mapping of a sealed memfd.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags};

use crate::shared::layout::TOTAL_BYTES;
use crate::shared::{SharedMemory, Word};

/// Refuses a file whose other holder could cause us a SIGBUS: by truncating it, or by having made it
/// of huge pages, which can run out. Nor may it be, or become, so large that freeing it takes long.
pub(super) fn check_sealed(file: &OwnedFd, bytes: usize) -> io::Result<()> {
    let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK | SealFlags::GROW);
    let plain = rustix::fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC;
    let found = rustix::fs::fstat(file)?;
    // Pages can lie past the end, and the last can be a transparent huge one.
    let is_small = found.st_blocks as u64 * 512 <= 2 * TOTAL_BYTES as u64;
    if !sealed || !plain || !is_small || found.st_size != bytes as i64 {
        return Err(io::Error::other(
            "it is not a sealed memfd of the right size",
        ));
    }
    Ok(())
}

#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Makes zeroed memory whose size nobody can change, and the descriptor to share it by.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file =
            rustix::fs::memfd_create("rds", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, TOTAL_BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file)?, file))
    }

    /// Never blocks, whatever the file: only a memfd gets past the question of its seals.
    pub fn check(file: &OwnedFd) -> io::Result<()> {
        check_sealed(file, TOTAL_BYTES)
    }

    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        Self::check(file)?;
        Ok(Self(MmapOptions::new().len(TOTAL_BYTES).map_raw(file)?))
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= TOTAL_BYTES && offset <= TOTAL_BYTES - len);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    fn atomic(&self, word: Word) -> &AtomicU64 {
        assert!(word.0.is_multiple_of(8));
        // SAFETY: `pointer` checked the bounds of a page-aligned mapping that lives as long as
        // `self` and cannot shrink, and the offset is aligned. We access words only atomically, and
        // whatever the other side stores there is a valid u64.
        unsafe { AtomicU64::from_ptr(self.pointer(word.0, 8).cast()) }
    }

    /// Lends a client the payload of a datagram that it has not yet consumed.
    ///
    /// The daemon, which a client trusts, leaves those bytes alone until they are released, and the
    /// caller holds the receiver's lock, so no thread releases them meanwhile.
    #[inline]
    pub(crate) fn lend_received<T>(
        &self,
        offset: usize,
        len: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> T {
        // SAFETY: `pointer` checked the bounds, and nothing writes the bytes while lent: see above.
        read(unsafe { std::slice::from_raw_parts(self.pointer(offset, len), len) })
    }

    /// Lends a client the room that it has reserved in the send ring.
    ///
    /// The daemon leaves those bytes alone until they are published, and the caller holds the
    /// sender's lock, so no other thread has them.
    #[inline]
    pub(crate) fn lend_reserved(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: `pointer` checked the bounds, and nothing else uses the bytes while lent: see above.
        fill(unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) });
    }
}

impl SharedMemory for Mapping {
    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.atomic(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.atomic(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.atomic(word).swap(value, order)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        fence(order);
    }

    #[inline]
    fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `pointer` checked the bounds, and `into` is private memory. A hostile writer can
        // only change which bytes we get: they are plain data, and no reference to them is formed.
        unsafe {
            self.pointer(offset, into.len())
                .copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        };
    }

    #[inline]
    fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `pointer` checked the bounds. `bytes` is private memory, or lent from the receive
        // ring, which a client never writes, so the two do not overlap.
        unsafe {
            self.pointer(offset, bytes.len())
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }

    #[inline]
    fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        // SAFETY: as for `read`; a byte array needs no alignment.
        let bytes = unsafe { self.pointer(offset, N).cast::<[u8; N]>().read() };
        // The compiler must now assume that the memory changed, so it cannot read it again in place
        // of the copy. A volatile read would do the same, but byte by byte.
        compiler_fence(Ordering::SeqCst);
        bytes
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn prepare_write(&self, offset: usize) {
        let line = self.0.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch accesses nothing, and the few processors without this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
    }

    fn let_go(&self) {
        // SAFETY: the mapping is shared, so the file keeps every byte, and the next access finds it
        // again. If it fails, the pages merely stay.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    fn discard(&self, range: Range<usize>) {
        let page = rustix::param::page_size();
        let (start, end) = (range.start.next_multiple_of(page), range.end / page * page);
        if start < end && end <= TOTAL_BYTES {
            // SAFETY: the range is within the mapping, and rings discard only bytes that neither
            // side has a use for, or a reference to. If it fails, the pages merely stay.
            let _ = unsafe {
                self.0
                    .unchecked_advise_range(UncheckedAdvice::Remove, start, end - start)
            };
        }
    }
}
