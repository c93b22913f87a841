//! The store's memory, as a shared mapping of a sparse file.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use memmap2::MmapMut;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};

use crate::store::{BLOCK_BYTES, StoreMemory};

#[derive(Debug)]
pub(super) struct MappedFile {
    file: File,
    map: MmapMut,
}

impl MappedFile {
    /// The caller holds the lock of the private directory that the file is in.
    pub fn new(file: File) -> io::Result<Self> {
        // SAFETY: only this user can open the file, and the lock keeps other daemons out, so nothing
        // else changes or truncates it while it is mapped.
        let map = unsafe { MmapMut::map_mut(&file)? };
        Ok(Self { file, map })
    }

    /// For a file system without `fallocate`: writing a block back gives it room too.
    fn rewrite(&self, range: Range<usize>) -> io::Result<()> {
        let mut block = vec![0; BLOCK_BYTES];
        range.step_by(BLOCK_BYTES).try_for_each(|start| {
            self.file.read_exact_at(&mut block, start as u64)?;
            self.file.write_all_at(&block, start as u64)
        })
    }
}

impl StoreMemory for MappedFile {
    fn size(&self) -> usize {
        self.map.len()
    }

    #[inline]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.map[range]
    }

    #[inline]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.map[range]
    }

    #[inline]
    fn store_word(&mut self, offset: usize, value: u64) {
        assert!(offset.is_multiple_of(8));
        let word = self.map[offset..offset + 8].as_mut_ptr();
        // Only our own death can observe the order, and that is as a signal handler would: so it is
        // enough that the compiler keeps it.
        compiler_fence(SeqCst);
        // SAFETY: the slice above is eight bytes that we have to ourselves, at an aligned offset in
        // a page-aligned mapping.
        unsafe { AtomicU64::from_ptr(word.cast()) }.store(value.to_le(), Release);
        compiler_fence(SeqCst);
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    fn prefetch(&self, range: Range<usize>) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        const CACHE_LINE_BYTES: usize = 64;
        for line in self.map[range].chunks(CACHE_LINE_BYTES) {
            // SAFETY: every x86-64 processor has SSE, and a prefetch accesses nothing.
            unsafe { _mm_prefetch(line.as_ptr().cast(), _MM_HINT_T0) };
        }
    }

    fn back(&mut self, range: Range<usize>) -> bool {
        let (start, len) = (range.start as u64, range.len() as u64);
        match retry_on_intr(|| fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, len)) {
            Err(Errno::OPNOTSUPP) => self.rewrite(range).is_ok(),
            outcome => range.is_empty() || outcome.is_ok(),
        }
    }

    fn discard(&mut self, range: Range<usize>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If it fails, the memory merely stays.
        let _ = fallocate(&self.file, flags, range.start as u64, range.len() as u64);
    }
}
