//! What the store needs from the memory under it.

use std::ops::Range;

/// The size of a chunk. No access crosses a multiple of it.
pub const BLOCK_BYTES: usize = 16 * 1024;

/// Sparse memory that only this node writes, and that outlives its process.
pub trait StoreMemory {
    fn size(&self) -> usize;

    fn bytes(&self, range: Range<usize>) -> &[u8];

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8];

    /// Writes an aligned little-endian word, all or nothing, after every earlier write and before
    /// every later one.
    fn store_word(&mut self, offset: usize, value: u64);

    /// Puts memory behind `range`, so that using it cannot fail. False means that there is none.
    #[must_use]
    fn back(&mut self, range: Range<usize>) -> bool;

    /// Gives the memory behind `range` back.
    fn discard(&mut self, range: Range<usize>);

    /// Hints that `range` is about to be read.
    fn prefetch(&self, _range: Range<usize>) {}

    #[inline]
    fn load_word(&self, offset: usize) -> u64 {
        let mut word = [0; 8];
        word.copy_from_slice(self.bytes(offset..offset + 8));
        u64::from_le_bytes(word)
    }
}
