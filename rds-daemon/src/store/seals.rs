//! Checksums on chunks, so that a damaged file is noticed rather than delivered.
//!
//! Most chunks are freed within a millisecond, and summing those would slow the fast path for nothing.
//! So a chunk is sealed once it has stayed for a whole round, and at a clean stop. A seal is one word:
//! the CRC, and the range of the chunk that it covers.

use std::collections::VecDeque;
use std::ops::Range;

use super::{BLOCK_BYTES, Damage, Queue, Store, StoreMemory};

#[derive(Clone, Copy, Debug, Default)]
struct Extent {
    /// The part of the chunk that holds a queue's bytes. It is empty for a free chunk.
    from: u16,
    to: u16,
    /// It has been as it is for a whole round.
    aged: bool,
    listed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Seals {
    extents: Vec<Extent>,
    /// Chunks whose seals may not cover their extents.
    unsealed: VecDeque<u32>,
}

impl Seals {
    /// Notes that the chunk's bytes are `range`, as far as is known.
    fn set(&mut self, chunk: u32, range: Range<usize>) {
        if self.extents.len() <= chunk as usize {
            self.extents.resize(chunk as usize + 1, Extent::default());
        }
        let extent = &mut self.extents[chunk as usize];
        (extent.from, extent.to) = (range.start as u16, range.end as u16);
        if !std::mem::replace(&mut extent.listed, true) {
            self.unsealed.push_back(chunk);
        }
    }

    /// Notes that a chunk in use is filled up to `to`.
    pub(super) fn extend(&mut self, chunk: u32, to: usize) {
        let extent = self.extents[chunk as usize];
        if usize::from(extent.to) != to {
            self.set(chunk, extent.from.into()..to);
        }
    }

    pub(super) fn free(&mut self, chunk: u32) {
        let extent = &mut self.extents[chunk as usize];
        *extent = Extent {
            listed: extent.listed,
            ..Extent::default()
        };
    }
}

impl<M: StoreMemory> Store<M> {
    /// A chunk joins a queue at offset `from`. Any seal that it has is from its last use.
    pub(super) fn unseal(&mut self, chunk: u32, from: usize) {
        self.memory.store_word(self.geometry.seal(chunk), 0);
        self.seals.set(chunk, from..from);
    }

    /// Notes how far the last chunk of a queue that is being saved is filled.
    pub(super) fn note_end(&mut self, queue: &Queue) {
        if let Some((chunk, filled)) = queue.last_chunk() {
            self.seals.extend(chunk, filled);
        }
    }

    fn sum(&self, chunk: u32, range: Range<usize>) -> u64 {
        let start = self.geometry.chunk_bytes(chunk..chunk).start;
        let crc = crc32fast::hash(self.memory.bytes(start + range.start..start + range.end));
        u64::from(crc) << 32 | (range.start as u64) << 16 | range.end as u64
    }

    pub fn has_unsealed(&self) -> bool {
        !self.seals.unsealed.is_empty()
    }

    /// Seals up to `limit` of the chunks that the last round saw too. It must follow a commit
    /// directly, since a crash would let bytes that are not committed be written over.
    pub fn seal_round(&mut self, mut limit: usize) {
        for _ in 0..self.seals.unsealed.len() {
            let Some(chunk) = self.seals.unsealed.pop_front() else {
                break;
            };
            let extent = &mut self.seals.extents[chunk as usize];
            let range = usize::from(extent.from)..usize::from(extent.to);
            if !range.is_empty() && (!std::mem::replace(&mut extent.aged, true) || limit == 0) {
                self.seals.unsealed.push_back(chunk);
                continue;
            }
            (extent.listed, extent.aged) = (false, false);
            if !range.is_empty() {
                self.memory
                    .store_word(self.geometry.seal(chunk), self.sum(chunk, range));
                limit -= 1;
            }
        }
    }

    /// Checks the seal of a recovered chunk, whose queue has `used` of it.
    pub(super) fn check_seal(&mut self, chunk: u32, used: Range<usize>) -> Result<(), Damage> {
        let seal = self.memory.load_word(self.geometry.seal(chunk));
        let sealed = usize::from((seal >> 16) as u16)..usize::from(seal as u16);
        if seal != 0
            && (sealed.start >= sealed.end
                || sealed.end > BLOCK_BYTES
                || self.sum(chunk, sealed.clone()) != seal)
        {
            return Err(Damage::Broken("queued bytes fail their checksum"));
        }
        self.seals.set(chunk, used.clone());
        if sealed.end == used.end {
            self.seals.unsealed.pop_back();
            self.seals.extents[chunk as usize].listed = false;
        }
        Ok(())
    }
}
