//! One ring's shared memory, made of loom's atomics and cells.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::Cell;
use loom::sync::atomic::{AtomicU64, fence};
use rds_sock::shared::{RingLayout, SharedMemory, Word};

/// Records are aligned to this, so no two share a cell.
const CELL_BYTES: usize = 8;

/// One ordering that the memory fails to honour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    RelaxedLoad(Word),
    RelaxedStore(Word),
    /// Drops the fence that follows any store to the word.
    NoFenceAfter(Word),
    /// Drops the fence that follows a store of this value to the word.
    NoFenceAfterValue(Word, u64),
}

/// One thread's view of the memory; a clone is another thread's.
///
/// Loom's threads are coroutines, so `Rc` will do. Loom's `Arc` would not: its destructor panics
/// while a failed execution unwinds, which aborts the process.
#[derive(Clone)]
pub(crate) struct LoomMemory {
    layout: RingLayout,
    words: Rc<[(Word, AtomicU64)]>,
    /// Each wraps a loom `UnsafeCell`, which objects to unordered accesses.
    data: Rc<[Cell<[u8; CELL_BYTES]>]>,
    fence_turn: Rc<AtomicU64>,
    fault: Option<Fault>,
    drops_next_fence: std::cell::Cell<bool>,
}

impl LoomMemory {
    pub(crate) fn new(layout: RingLayout, fault: Option<Fault>) -> Self {
        let words = [
            layout.tail(),
            layout.head(),
            layout.consumer_sleep().0,
            layout.producer_sleep().0,
            layout.closed(),
            layout.claim(),
            layout.trimming(),
        ];
        Self {
            layout,
            words: words.map(|word| (word, AtomicU64::new(0))).into(),
            data: (0..layout.capacity / CELL_BYTES)
                .map(|_| Cell::default())
                .collect(),
            fence_turn: Rc::default(),
            fault,
            drops_next_fence: false.into(),
        }
    }

    fn atomic(&self, word: Word) -> &AtomicU64 {
        let found = self.words.iter().find(|(known, _)| *known == word);
        &found.expect("every word of the ring is listed in `new`").1
    }

    fn cells_from(&self, offset: usize) -> &[Cell<[u8; CELL_BYTES]>] {
        assert!(offset.is_multiple_of(CELL_BYTES));
        &self.data[(offset - self.layout.data) / CELL_BYTES..]
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn weakened_by(&self, fault: Fault, order: Ordering) -> Ordering {
        if self.has(fault) { Relaxed } else { order }
    }
}

impl SharedMemory for LoomMemory {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.atomic(word)
            .load(self.weakened_by(Fault::RelaxedLoad(word), order))
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.drops_next_fence.set(
            self.has(Fault::NoFenceAfter(word)) || self.has(Fault::NoFenceAfterValue(word, value)),
        );
        self.atomic(word)
            .store(value, self.weakened_by(Fault::RelaxedStore(word), order));
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        self.atomic(word).swap(value, order)
    }

    fn fence(&self, order: Ordering) {
        if !self.drops_next_fence.take() {
            // Loom switches threads only at accesses that conflict. Without one here, it would
            // never try two fences in the other order.
            self.fence_turn.fetch_add(1, Relaxed);
            fence(order);
        }
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        let cells = self.cells_from(offset);
        for (index, part) in into.chunks_mut(CELL_BYTES).enumerate() {
            part.copy_from_slice(&cells[index].get()[..part.len()]);
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let cells = self.cells_from(offset);
        for (index, part) in bytes.chunks(CELL_BYTES).enumerate() {
            let mut padded = [0; CELL_BYTES];
            padded[..part.len()].copy_from_slice(part);
            cells[index].set(padded);
        }
    }

    /// A page is one cell here.
    fn discard(&self, range: Range<usize>) {
        self.write(range.start, &vec![0; range.len()]);
    }
}
