//! A socket's memory, which like the real mapping refuses an access that leaves it.

use std::ops::Range;
use std::sync::atomic::Ordering;

use rds_sock::shared::{HeapMemory, SharedMemory, Word, layout};

#[derive(Clone, Debug, Default)]
pub struct Mapping(HeapMemory);

impl Mapping {
    fn within(&self, range: Range<usize>) -> &HeapMemory {
        let is_inside = range.start <= range.end && range.end <= layout::TOTAL_BYTES;
        assert!(is_inside, "{range:?} is outside the mapping");
        &self.0
    }

    fn aligned(&self, Word(offset): Word) -> &HeapMemory {
        assert!(offset.is_multiple_of(8), "a word at {offset} is not atomic");
        self.within(offset..offset + 8)
    }
}

impl SharedMemory for Mapping {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.aligned(word).load(word, order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.aligned(word).store(word, value, order);
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.aligned(word).swap(word, value, order)
    }

    fn fence(&self, _: Ordering) {}

    fn read(&self, offset: usize, into: &mut [u8]) {
        self.within(offset..offset + into.len()).read(offset, into);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        (self.within(offset..offset + bytes.len())).write(offset, bytes);
    }

    fn discard(&self, range: Range<usize>) {
        self.within(range.clone()).discard(range);
    }
}
