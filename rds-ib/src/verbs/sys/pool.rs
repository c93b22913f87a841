//! Registered memory, in buffers of one message each.

use std::ffi::c_int;
use std::io;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::Owned;
use super::abi::{MemoryRegion, Segment};
use super::device::Device;
use crate::RDMA_MESSAGE_BYTES;

/// The memory is a mapping of its own: a device that writes late then reaches only the pages that
/// it has pinned, and never something else of ours.
pub(super) struct Pool {
    region: Owned<MemoryRegion>,
    memory: MmapRaw,
    _device: Arc<Device>,
}

impl Pool {
    pub fn register(device: &Arc<Device>, buffers: usize, access: c_int) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapMut::map_anon(buffers * RDMA_MESSAGE_BYTES)?);
        // Copy-on-write after a fork would part us from the pinned pages.
        memory.advise(Advice::DontFork)?;
        let (verbs, domain) = (&device.library.verbs, device.domain.get());
        // SAFETY: the range is mapped, and it and the domain are dropped after the region.
        let region = unsafe {
            let region = (verbs.ibv_reg_mr)(domain, memory.as_mut_ptr(), memory.len(), access);
            Owned::new(region, verbs.ibv_dereg_mr)?
        };
        Ok(Self {
            region,
            memory,
            _device: device.clone(),
        })
    }

    /// The start of a buffer. It may be touched only while the buffer is not posted.
    pub fn bytes(&self, buffer: usize, len: usize) -> *mut [u8] {
        let offset = buffer * RDMA_MESSAGE_BYTES;
        assert!(offset < self.memory.len() && len <= RDMA_MESSAGE_BYTES);
        slice_from_raw_parts_mut(self.memory.as_mut_ptr().wrapping_add(offset), len)
    }

    /// The same, as the device knows it.
    pub fn segment(&self, buffer: usize, len: usize) -> Segment {
        Segment {
            addr: self.bytes(buffer, len).addr() as u64,
            length: len as u32,
            // SAFETY: the region is alive.
            lkey: unsafe { (*self.region.get()).lkey },
        }
    }
}
