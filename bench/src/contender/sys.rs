//! What the floors need that has no safe form: shared memory, and UDP's offloads.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::slice;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

/// The page of a file that two processes keep their atomic words in.
pub struct Words(MmapRaw);

impl Words {
    /// Nothing shortens the file: it is in a directory that only the harness can enter.
    pub fn map(file: &File) -> io::Result<Self> {
        MmapRaw::map_raw(file).map(Self)
    }

    #[inline]
    pub fn at(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len() / size_of::<AtomicU64>());
        // SAFETY: the word is aligned, since the mapping starts on a page, and within a mapping
        // that lives as long as `self`. Any bits are a `u64`, and all access to it is atomic.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(index)) }
    }
}

/// A file of `LEN` bytes, mapped twice in a row, so that a span that wraps is still one slice.
///
/// Another process maps it too. The ring's positions must keep each span to one of them at a time.
pub struct Mirror<const LEN: usize>(MmapRaw);

impl<const LEN: usize> Mirror<LEN> {
    pub fn map(file: &File) -> io::Result<Self> {
        assert_eq!(file.metadata()?.len(), LEN as u64);
        let both = MmapRaw::from(MmapOptions::new().len(2 * LEN).map_anon()?);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
        for offset in [0, LEN] {
            let half = both.as_mut_ptr().wrapping_add(offset).cast();
            // SAFETY: this replaces only pages of `both`, which nothing refers to yet.
            if unsafe { libc::mmap(half, LEN, access, flags, file.as_raw_fd(), 0) } != half {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self(both))
    }

    #[inline]
    pub fn span(&self, position: u64, len: usize) -> &[u8] {
        // SAFETY: `start` checked the range. The ring lends only what its writer has published,
        // and the writer leaves that alone until the borrow has ended and the reader says so.
        unsafe { slice::from_raw_parts(self.start(position, len), len) }
    }

    #[inline]
    pub fn span_mut(&mut self, position: u64, len: usize) -> &mut [u8] {
        // SAFETY: likewise, for what is not yet published. At most `LEN` long, it holds no byte twice.
        unsafe { slice::from_raw_parts_mut(self.start(position, len), len) }
    }

    #[inline]
    fn start(&self, position: u64, len: usize) -> *mut u8 {
        assert!(len <= LEN);
        self.0.as_mut_ptr().wrapping_add(position as usize % LEN)
    }
}

/// Has each send cut into packets of `packet_len` (GSO), and lets a receive return many (GRO).
pub fn enable_offloads(socket: &UdpSocket, packet_len: u16) -> io::Result<()> {
    for (option, value) in [(libc::UDP_SEGMENT, packet_len), (libc::UDP_GRO, 1)] {
        let value = libc::c_int::from(value);
        let (place, len) = ((&raw const value).cast(), size_of_val(&value) as _);
        // SAFETY: the descriptor is open, and the kernel reads only the `len` bytes of `value`.
        if unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, option, place, len) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
