//! The state that outlives the process: small records, and queues of bytes in chained chunks.
//!
//! All that a turn changes takes effect at once, by the one aligned write in [`Store::commit`]. Until
//! then a crash leaves the state of the commit before, because nothing that it needs is overwritten:
//! a record is written to the older of its two copies, a queue grows only past its committed end, and
//! a freed chunk is not reused before the next commit.

mod chunks;
mod memory;
mod queue;
mod records;
pub mod saved;
mod seals;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::chunks::Chunks;
pub use self::chunks::{Claim, StoreFull};
pub use self::memory::{BLOCK_BYTES, StoreMemory};
pub use self::queue::{Cursor, Queue};
pub use self::records::RecordId;
use self::records::{EPOCH_MASK, RECORD_BYTES, Records};
use self::saved::Saved;
use crate::limits::MAX_RECORDS;

const MAGIC: u64 = u64::from_le_bytes(*b"rdsstate");
const FORMAT_VERSION: u64 = 1;

/// The words of the first block.
mod header {
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 8;
    pub const CHUNK_COUNT: usize = 16;
    /// How many records have ever had memory behind them.
    pub const RECORD_COUNT: usize = 24;
    /// The number of the last commit, in the low 48 bits. The rest are a digest of that number and
    /// of every record then in use, so that none can go missing or back in time unnoticed.
    pub const COMMITTED: usize = 32;
}

/// Why a store cannot be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it has format version {0}, and this daemon knows version {FORMAT_VERSION}")]
    Version(u64),
    #[error("it is damaged: {0}")]
    Broken(&'static str),
    #[error("it belongs to the node at {0}")]
    OtherNode(std::net::IpAddr),
    #[error("its file system is full")]
    NoRoom,
}

/// Where the parts of a store lie: the header, each chunk's link to the next, its seal, records, chunks.
#[derive(Clone, Copy, Debug)]
struct Geometry {
    chunk_count: u32,
    seals: usize,
    records: usize,
    chunks: usize,
}

impl Geometry {
    const LINKS: usize = BLOCK_BYTES;

    fn new(chunk_count: u32) -> Self {
        let seals = Self::LINKS + (chunk_count as usize * 4).next_multiple_of(BLOCK_BYTES);
        let records = seals + (chunk_count as usize * 8).next_multiple_of(BLOCK_BYTES);
        Self {
            chunk_count,
            seals,
            records,
            chunks: records + MAX_RECORDS as usize * RECORD_BYTES,
        }
    }

    fn with_capacity(bytes: u64) -> Self {
        Self::new(u32::try_from(bytes / BLOCK_BYTES as u64).unwrap_or(u32::MAX))
    }

    fn seal(self, chunk: u32) -> usize {
        self.seals + chunk as usize * 8
    }

    fn file_bytes(self) -> usize {
        self.chunk_bytes(0..self.chunk_count).end
    }

    #[inline]
    fn chunk_bytes(self, chunks: Range<u32>) -> Range<usize> {
        self.chunks + chunks.start as usize * BLOCK_BYTES
            ..self.chunks + chunks.end as usize * BLOCK_BYTES
    }
}

/// The size of the sparse file of a store that can queue `capacity_bytes`.
pub fn store_file_bytes(capacity_bytes: u64) -> usize {
    Geometry::with_capacity(capacity_bytes).file_bytes()
}

#[derive(Debug)]
pub struct Store<M> {
    memory: M,
    geometry: Geometry,
    chunks: Chunks,
    records: Records,
    seals: seals::Seals,
    /// The number that the next commit will have.
    epoch: u64,
    changed: bool,
}

impl<M: StoreMemory> Store<M> {
    /// Opens a store, or makes one in zeroed memory, and returns it with its committed records. The
    /// caller must [`adopt`](Self::adopt) every queue in them, then call
    /// [`finish_recovery`](Self::finish_recovery).
    pub fn open(
        mut memory: M,
        capacity_bytes: u64,
    ) -> Result<(Self, Vec<(RecordId, Saved)>), Damage> {
        if memory.size() < BLOCK_BYTES {
            return Err(Damage::Broken("the file is cut short"));
        }
        back(&mut memory, 0..BLOCK_BYTES)?;
        if [header::MAGIC, header::COMMITTED]
            .iter()
            .all(|&word| memory.load_word(word) == 0)
        {
            memory.store_word(header::VERSION, FORMAT_VERSION);
            memory.store_word(
                header::CHUNK_COUNT,
                Geometry::with_capacity(capacity_bytes).chunk_count.into(),
            );
            memory.store_word(header::MAGIC, MAGIC);
        }
        if memory.load_word(header::MAGIC) != MAGIC {
            return Err(Damage::Broken("it is not a state file"));
        }
        let version = memory.load_word(header::VERSION);
        if version != FORMAT_VERSION {
            return Err(Damage::Version(version));
        }
        let geometry = u32::try_from(memory.load_word(header::CHUNK_COUNT))
            .map(Geometry::new)
            .ok()
            .filter(|geometry| geometry.file_bytes() == memory.size())
            .ok_or(Damage::Broken(
                "the file's size is not the one in its header",
            ))?;
        back(&mut memory, 0..geometry.records)?;
        let committed = memory.load_word(header::COMMITTED);
        let epoch = (committed & EPOCH_MASK) + 1;

        let chunks = Chunks::new(geometry.chunk_count);
        let mut store = Self {
            memory,
            geometry,
            chunks,
            records: Records::default(),
            seals: seals::Seals::default(),
            epoch,
            changed: false,
        };
        let records = store.recover_records()?;
        if committed != store.records.commit_word(epoch - 1) {
            return Err(Damage::Broken(
                "its records are not those of its last commit",
            ));
        }
        Ok((store, records))
    }

    /// Makes every change since the last commit survive a crash, and returns whether there was any.
    pub fn commit(&mut self) -> bool {
        let changed = std::mem::take(&mut self.changed);
        if changed {
            self.memory
                .store_word(header::COMMITTED, self.records.commit_word(self.epoch));
            self.epoch += 1;
            self.chunks.reuse_retired();
        }
        changed
    }
}

fn back(memory: &mut impl StoreMemory, range: Range<usize>) -> Result<(), Damage> {
    memory.back(range).then_some(()).ok_or(Damage::NoRoom)
}
