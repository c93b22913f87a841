//! A daemon's state file, and the file system under it.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use rds_daemon::internal::{BLOCK_BYTES, StoreMemory, store_file_bytes};

use super::{Fuse, POISON};

type Block = [u8; BLOCK_BYTES];

static ZEROS: Block = [0; BLOCK_BYTES];
static POISONED: Block = [POISON; BLOCK_BYTES];

#[derive(Clone, Debug, Default)]
struct Blocks {
    backed: Vec<bool>,
    /// A backed block takes real memory only once it is written.
    written: Vec<Option<Box<Block>>>,
    /// The blocks from here on hold queues, which never read what they have not written.
    first_chunk: usize,
}

impl Blocks {
    fn unwritten(&self, index: usize) -> &'static Block {
        assert!(
            self.backed[index],
            "block {index} of the store was used with no memory behind it"
        );
        if index < self.first_chunk {
            &ZEROS
        } else {
            &POISONED
        }
    }

    #[inline]
    fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let index = range.start / BLOCK_BYTES;
        let block = match self.written[index].take() {
            Some(block) => block,
            None => (self.unwritten(index).to_vec().try_into()).expect("it is a block long"),
        };
        &mut self.written[index].insert(block)[range.start % BLOCK_BYTES..][..range.len()]
    }
}

/// A file system with one state file.
#[derive(Clone, Debug)]
pub struct Disk {
    /// Empty while a daemon has the file.
    blocks: RefCell<Blocks>,
    /// The memory behind the chunks.
    used_bytes: Cell<usize>,
    /// Whether other programs have taken all the room that the file does not have.
    pub full: Cell<bool>,
}

impl Disk {
    pub fn new(store_bytes: u64) -> Self {
        let count = store_file_bytes(store_bytes) / BLOCK_BYTES;
        Self {
            blocks: RefCell::new(Blocks {
                backed: vec![false; count],
                written: vec![None; count],
                first_chunk: count - store_bytes as usize / BLOCK_BYTES,
            }),
            used_bytes: Cell::new(0),
            full: Cell::new(false),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.get()
    }

    pub fn open(self: &Rc<Self>, fuse: &Rc<Fuse>) -> StoreFile {
        StoreFile {
            blocks: self.blocks.take(),
            disk: self.clone(),
            fuse: fuse.clone(),
        }
    }
}

/// The state file as its daemon has it mapped. However the daemon ends, the bytes go back to the disk.
#[derive(Debug)]
pub struct StoreFile {
    blocks: Blocks,
    disk: Rc<Disk>,
    fuse: Rc<Fuse>,
}

impl Drop for StoreFile {
    fn drop(&mut self) {
        self.disk.blocks.replace(std::mem::take(&mut self.blocks));
    }
}

impl StoreMemory for StoreFile {
    fn size(&self) -> usize {
        self.blocks.backed.len() * BLOCK_BYTES
    }

    #[inline]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        let index = range.start / BLOCK_BYTES;
        let block = match &self.blocks.written[index] {
            Some(block) => block,
            None => self.blocks.unwritten(index),
        };
        &block[range.start % BLOCK_BYTES..][..range.len()]
    }

    #[inline]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let bytes = self.blocks.get_mut(range);
        // What the daemon meant to write is not known yet, so a torn write leaves poison.
        self.fuse.burn_or_tear(|| {
            let half = bytes.len().div_ceil(2);
            bytes[..half].fill(POISON);
            true
        });
        bytes
    }

    #[inline]
    fn store_word(&mut self, offset: usize, value: u64) {
        assert!(offset.is_multiple_of(8), "a word at {offset} is not atomic");
        self.fuse.burn();
        (self.blocks.get_mut(offset..offset + 8)).copy_from_slice(&value.to_le_bytes());
    }

    fn back(&mut self, range: Range<usize>) -> bool {
        let backed =
            &mut self.blocks.backed[range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES)];
        let missing = backed.iter().filter(|&&backed| !backed).count();
        if missing > 0 && self.disk.full.get() {
            return false;
        }
        backed.fill(true);
        if range.start / BLOCK_BYTES >= self.blocks.first_chunk {
            (self.disk.used_bytes).update(|used| used + missing * BLOCK_BYTES);
        }
        true
    }

    fn discard(&mut self, range: Range<usize>) {
        self.fuse.burn();
        for index in range.start / BLOCK_BYTES..range.end / BLOCK_BYTES {
            if std::mem::take(&mut self.blocks.backed[index]) {
                self.blocks.written[index] = None;
                self.disk.used_bytes.update(|used| used - BLOCK_BYTES);
            }
        }
    }
}
