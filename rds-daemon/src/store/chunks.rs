//! Which chunks are free, and who may have them when few are.

use super::{BLOCK_BYTES, Damage, Store, StoreMemory};

/// How many chunks get memory behind them at a time.
const GROWTH_CHUNKS: usize = 32;

/// How many free chunks keep their memory when idle, and how many lose it in one turn.
const SPARE_CHUNKS: usize = 192;
const TRIM_CHUNKS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreFull;

/// The reason for wanting room. Each leaves some for those after it, so that a full store stops
/// those who hold most first, and can always be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// New data for a socket or a peer that holds much already.
    Bulk,
    /// New data for one that holds little.
    Modest,
    /// The least credit that lets such a peer go on. Were it to rank with this host's own new data,
    /// two full stores could each wait for the other to drain.
    Credit,
    /// Data that was granted credit, or that only moves within the store.
    Promised,
    /// The log, refusals and reports, without which nothing is settled.
    Ledger,
}

impl Claim {
    /// New data for a holder of `held_bytes`.
    pub fn for_holder(held_bytes: u64) -> Self {
        if held_bytes > crate::limits::MODEST_HOLDING_BYTES {
            Self::Bulk
        } else {
            Self::Modest
        }
    }

    /// The share of the store, in 32nds, up to which it is served.
    pub(super) fn share(self) -> u64 {
        match self {
            Self::Bulk => 16,
            Self::Modest => 24,
            Self::Credit => 28,
            Self::Promised => 31,
            Self::Ledger => 32,
        }
    }

    /// The chunks that it leaves in hand, in case the file system fills before the store does. New
    /// data leaves enough to reassemble and queue the largest datagram.
    fn margin(self) -> usize {
        match self {
            Self::Bulk | Self::Modest => 150,
            Self::Credit => 138,
            Self::Promised => 12,
            Self::Ledger => 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Chunks {
    /// Free, with memory behind them. The last was freed last, and is the likeliest to be cached.
    warm: Vec<u32>,
    /// The fewest that were warm since the last trim: so many have lain unused.
    warm_low_water: usize,
    /// Free, perhaps without memory: these, and all from `untouched` on.
    cold: Vec<u32>,
    untouched: u32,
    /// Freed since the last commit, which still refers to them.
    retired: Vec<u32>,
    total: u32,
    /// Credit that is granted and not yet used.
    promised_bytes: u64,
    /// During recovery, which chunks a queue has.
    adopted: Vec<bool>,
}

impl Chunks {
    pub(super) fn new(total: u32) -> Self {
        Self {
            warm: Vec::new(),
            warm_low_water: 0,
            cold: Vec::new(),
            untouched: 0,
            retired: Vec::new(),
            total,
            promised_bytes: 0,
            adopted: Vec::new(),
        }
    }

    /// The caller has checked for room.
    pub(super) fn take(&mut self) -> u32 {
        let chunk = self
            .warm
            .pop()
            .expect("room is checked before every append");
        self.warm_low_water = self.warm_low_water.min(self.warm.len());
        chunk
    }

    pub(super) fn retire(&mut self, chunk: u32) {
        self.retired.push(chunk);
    }

    pub(super) fn reuse_retired(&mut self) {
        self.warm.append(&mut self.retired);
    }

    pub(super) fn adopt(&mut self, chunk: u32) -> Result<(), Damage> {
        if chunk >= self.total {
            return Err(Damage::Broken("a queue leaves the file"));
        }
        self.untouched = self.untouched.max(chunk + 1);
        self.adopted.resize(self.untouched as usize, false);
        if std::mem::replace(&mut self.adopted[chunk as usize], true) {
            return Err(Damage::Broken("two queues share a chunk"));
        }
        Ok(())
    }

    fn in_use(&self) -> u64 {
        u64::from(self.untouched) - (self.warm.len() + self.cold.len()) as u64
    }

    fn take_cold(&mut self) -> Option<u32> {
        self.cold.pop().or_else(|| {
            let chunk = (self.untouched < self.total).then_some(self.untouched)?;
            self.untouched += 1;
            Some(chunk)
        })
    }
}

/// Sorts `chunks` into stretches of neighbours, each of which takes one system call.
fn stretches(chunks: &mut [u32]) -> impl Iterator<Item = std::ops::Range<u32>> {
    chunks.sort_unstable();
    chunks
        .chunk_by(|a, b| a + 1 == *b)
        .map(|stretch| stretch[0]..stretch[0] + stretch.len() as u32)
}

impl<M: StoreMemory> Store<M> {
    /// Makes sure that `bytes` can be appended, to one queue or split between two.
    #[inline]
    pub fn check_room(&mut self, bytes: u64, claim: Claim) -> Result<(), StoreFull> {
        let needed = bytes / BLOCK_BYTES as u64 + 4;
        let promised = if claim < Claim::Promised {
            self.chunks.promised_bytes / BLOCK_BYTES as u64
        } else {
            0
        };
        if (self.chunks.in_use() + promised + needed) * 32
            > u64::from(self.chunks.total) * claim.share()
        {
            return Err(StoreFull);
        }
        while self.chunks.warm.len() < needed as usize + claim.margin() {
            self.grow()?;
        }
        Ok(())
    }

    /// Whether `bytes` more could be promised. They get no memory until they come.
    pub fn can_promise(&mut self, bytes: u64, claim: Claim) -> bool {
        self.chunks.promised_bytes += bytes;
        let fits = self.check_room(0, claim).is_ok();
        self.chunks.promised_bytes -= bytes;
        fits
    }

    pub fn promise(&mut self, bytes: u64) {
        self.chunks.promised_bytes += bytes;
    }

    pub fn end_promise(&mut self, bytes: u64) {
        self.chunks.promised_bytes -= bytes;
    }

    #[cold]
    fn grow(&mut self) -> Result<(), StoreFull> {
        let mut batch = [0; GROWTH_CHUNKS];
        let found = batch
            .iter_mut()
            .map_while(|place| self.chunks.take_cold().map(|chunk| *place = chunk))
            .count();
        let warm_before = self.chunks.warm.len();
        for stretch in stretches(&mut batch[..found]) {
            if self.memory.back(self.geometry.chunk_bytes(stretch.clone())) {
                self.chunks.warm.extend(stretch.rev());
            } else {
                self.chunks.cold.extend(stretch);
            }
        }
        if self.chunks.warm.len() > warm_before {
            Ok(())
        } else {
            Err(StoreFull)
        }
    }

    /// Gives back the memory of some chunks that have lain unused, and returns whether there are more.
    pub fn trim(&mut self) -> bool {
        let spare = self.chunks.warm_low_water.saturating_sub(SPARE_CHUNKS);
        let oldest = ..spare.min(TRIM_CHUNKS);
        for stretch in stretches(&mut self.chunks.warm[oldest]) {
            self.memory.discard(self.geometry.chunk_bytes(stretch));
        }
        self.chunks
            .cold
            .extend(self.chunks.warm.drain(oldest).rev());
        let more = spare > TRIM_CHUNKS;
        self.chunks.warm_low_water = if more {
            self.chunks.warm_low_water - TRIM_CHUNKS
        } else {
            self.chunks.warm.len()
        };
        more
    }

    /// Whether a later trim may find something to give back.
    pub fn has_spare_memory(&self) -> bool {
        self.chunks.warm.len() > SPARE_CHUNKS
    }

    /// Frees every chunk that no queue was adopted with.
    pub fn finish_recovery(&mut self) {
        let adopted = std::mem::take(&mut self.chunks.adopted);
        self.chunks.cold = (0..self.chunks.untouched)
            .filter(|&chunk| !adopted[chunk as usize])
            .collect();
        let beyond = self.chunks.untouched..self.chunks.total;
        for stretch in stretches(&mut self.chunks.cold).chain([beyond]) {
            self.memory.discard(self.geometry.chunk_bytes(stretch));
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.chunks.in_use() * BLOCK_BYTES as u64
    }

    pub fn capacity_bytes(&self) -> u64 {
        u64::from(self.chunks.total) * BLOCK_BYTES as u64
    }
}
