//! What the floors need that has no safe form: shared memory, and UDP's offloads.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;

/// A file that another process maps too. No reference to its plain bytes is ever made.
pub struct SharedMemory(MmapRaw);

impl SharedMemory {
    /// Nothing shortens the file: it is in a directory that only the harness can enter.
    pub fn map(file: &File) -> io::Result<Self> {
        MmapRaw::map_raw(file).map(Self)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(align_of::<AtomicU64>()));
        let word = self.at(offset, size_of::<AtomicU64>());
        // SAFETY: it is aligned, since the mapping starts on a page, and within a mapping that
        // lives as long as `self`. Any bits are a `u64`, and `write` cannot run during the borrow.
        unsafe { AtomicU64::from_ptr(word.cast()) }
    }

    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let place = self.at(offset, bytes.len());
        // SAFETY: `at` checked the range, and no slice can point into the mapping.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let place = self.at(offset, bytes.len());
        // SAFETY: as in `write`. Whatever the other process has stored there is valid as bytes.
        unsafe { place.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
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
