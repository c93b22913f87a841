//! A socket's shared memory.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use rds_sock::shared::{SharedMemory, Word, layout};

use super::{Fuse, POISON};

const PAGE_BYTES: usize = 4096;

/// The pages before this hold words, which start as zeros. The rest hold records.
const FIRST_RECORD_PAGE: usize = layout::REPORTS.data / PAGE_BYTES;

type Page = Box<[u8; PAGE_BYTES]>;

/// One side's view. The default is the client's, of new memory.
#[derive(Debug)]
pub struct Rings {
    pages: Rc<RefCell<Vec<Option<Page>>>>,
    fuse: Option<Rc<Fuse>>,
}

impl Default for Rings {
    fn default() -> Self {
        Self {
            pages: Rc::new(RefCell::new(vec![None; layout::TOTAL_BYTES / PAGE_BYTES])),
            fuse: None,
        }
    }
}

impl Rings {
    /// The daemon's view of the same memory.
    pub fn for_daemon(&self, fuse: &Rc<Fuse>) -> Self {
        Self {
            pages: self.pages.clone(),
            fuse: Some(fuse.clone()),
        }
    }

    /// The memory behind the three rings.
    pub fn resident_bytes(&self) -> usize {
        let pages = self.pages.borrow();
        pages[FIRST_RECORD_PAGE..].iter().flatten().count() * PAGE_BYTES
    }

    fn burn_fuse(&self) {
        if let Some(fuse) = &self.fuse {
            fuse.burn();
        }
    }

    #[inline]
    fn put(&self, mut offset: usize, mut bytes: &[u8]) {
        let mut pages = self.pages.borrow_mut();
        while !bytes.is_empty() {
            let (index, within) = (offset / PAGE_BYTES, offset % PAGE_BYTES);
            let (part, rest) = bytes.split_at(bytes.len().min(PAGE_BYTES - within));
            let page = pages[index].get_or_insert_with(|| new_page(index));
            page[within..][..part.len()].copy_from_slice(part);
            (offset, bytes) = (offset + part.len(), rest);
        }
    }
}

#[cold]
fn new_page(index: usize) -> Page {
    Box::new([if index < FIRST_RECORD_PAGE { 0 } else { POISON }; PAGE_BYTES])
}

impl SharedMemory for Rings {
    #[inline]
    fn load(&self, Word(offset): Word, _: Ordering) -> u64 {
        let pages = self.pages.borrow();
        let page = pages[offset / PAGE_BYTES].as_ref();
        page.and_then(|page| page[offset % PAGE_BYTES..].first_chunk())
            .map_or(0, |&word| u64::from_ne_bytes(word))
    }

    #[inline]
    fn store(&self, Word(offset): Word, value: u64, _: Ordering) {
        self.burn_fuse();
        self.put(offset, &value.to_ne_bytes());
    }

    fn swap(&self, word: Word, value: u64, order: Ordering) -> u64 {
        let old = self.load(word, order);
        self.store(word, value, order);
        old
    }

    fn fence(&self, _: Ordering) {}

    #[inline]
    fn read(&self, mut offset: usize, mut into: &mut [u8]) {
        let pages = self.pages.borrow();
        while !into.is_empty() {
            let (index, within) = (offset / PAGE_BYTES, offset % PAGE_BYTES);
            let (part, rest) = into.split_at_mut(into.len().min(PAGE_BYTES - within));
            match &pages[index] {
                Some(page) => part.copy_from_slice(&page[within..][..part.len()]),
                None if index < FIRST_RECORD_PAGE => part.fill(0),
                None => panic!("ring memory at {offset} was read, but is discarded or unwritten"),
            }
            (offset, into) = (offset + part.len(), rest);
        }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        if let Some(fuse) = &self.fuse {
            fuse.burn_or_tear(|| {
                self.put(offset, &bytes[..bytes.len() / 2]);
                bytes.len() > 1
            });
        }
        self.put(offset, bytes);
    }

    fn discard(&self, range: Range<usize>) {
        self.burn_fuse();
        let (first, end) = (range.start.div_ceil(PAGE_BYTES), range.end / PAGE_BYTES);
        self.pages.borrow_mut()[first..end.max(first)].fill_with(|| None);
    }
}
