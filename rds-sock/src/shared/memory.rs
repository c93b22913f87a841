//! Access to memory that another process can write at any time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;

/// The offset of a 64-bit word that is only ever accessed atomically.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word(pub usize);

/// Lends no references: bytes are copied out, then checked, then used. Offsets are the caller's own
/// arithmetic, and one out of range may panic.
pub trait SharedMemory {
    fn load(&self, word: Word, order: Ordering) -> u64;

    fn store(&self, word: Word, value: u64, order: Ordering);

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64;

    fn fence(&self, order: Ordering);

    fn read(&self, offset: usize, into: &mut [u8]);

    fn write(&self, offset: usize, bytes: &[u8]);

    /// Reads a header or a length exactly once, so that what is checked is what is used.
    #[inline]
    fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    /// Hints that the bytes at `offset` will soon be written. Any offset will do.
    #[inline]
    fn prepare_write(&self, _offset: usize) {}

    /// Gives the whole pages within `range` back to the system. They read as zeros afterwards.
    fn discard(&self, range: Range<usize>);

    /// Takes the pages out of this process's resident memory until it next uses them. No byte changes.
    fn let_go(&self) {}
}

const PAGE_BYTES: usize = 4096;

/// Sparse memory for one thread, in tests and simulations. Clones share their bytes.
#[derive(Clone, Debug, Default)]
pub struct HeapMemory(Rc<RefCell<BTreeMap<usize, Box<[u8]>>>>);

impl HeapMemory {
    /// What a real mapping would have resident.
    pub fn resident_bytes(&self) -> usize {
        self.0.borrow().len() * PAGE_BYTES
    }

    /// Splits `len` bytes at `offset` into (page, offset in it, range of the caller's buffer).
    fn pieces(offset: usize, len: usize) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (start, at) = (done, offset + done);
            done = len.min(done + PAGE_BYTES - at % PAGE_BYTES);
            (start < len).then_some((at / PAGE_BYTES, at % PAGE_BYTES, start..done))
        })
    }
}

impl SharedMemory for HeapMemory {
    fn load(&self, word: Word, _: Ordering) -> u64 {
        u64::from_ne_bytes(self.read_array(word.0))
    }

    fn store(&self, word: Word, value: u64, _: Ordering) {
        self.write(word.0, &value.to_ne_bytes());
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        let old = self.load(word, order);
        self.store(word, value, order);
        old
    }

    fn fence(&self, _: Ordering) {}

    fn read(&self, offset: usize, into: &mut [u8]) {
        let pages = self.0.borrow();
        for (page, within, part) in Self::pieces(offset, into.len()) {
            let part = &mut into[part];
            match pages.get(&page) {
                Some(page) => part.copy_from_slice(&page[within..][..part.len()]),
                None => part.fill(0),
            }
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let mut pages = self.0.borrow_mut();
        for (page, within, part) in Self::pieces(offset, bytes.len()) {
            let page = pages
                .entry(page)
                .or_insert_with(|| vec![0; PAGE_BYTES].into());
            page[within..][..part.len()].copy_from_slice(&bytes[part]);
        }
    }

    fn discard(&self, range: Range<usize>) {
        let whole = range.start.div_ceil(PAGE_BYTES)..range.end / PAGE_BYTES;
        self.0.borrow_mut().retain(|page, _| !whole.contains(page));
    }
}
