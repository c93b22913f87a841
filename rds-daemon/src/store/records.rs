//! Records, each in two copies so that a commit can switch all of them at once.
//!
//! A copy is the number of the commit that it belongs to, a CRC, and the body. A record's value is
//! its newest copy whose commit has happened.

use rds_proto::codec::Field;

use super::saved::Saved;
use super::{BLOCK_BYTES, Claim, Damage, Store, StoreFull, StoreMemory, back, header};
use crate::limits::MAX_RECORDS;

const COPY_BYTES: usize = 256;
pub(super) const RECORD_BYTES: usize = 2 * COPY_BYTES;
const RECORDS_PER_BLOCK: u32 = (BLOCK_BYTES / RECORD_BYTES) as u32;
const CRC_OFFSET: usize = 8;
const BODY_OFFSET: usize = 16;

/// The CRC covers this much: enough for every kind of record, and a size that is quick to sum.
const BODY_BYTES: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordId(u32);

#[derive(Debug, Default)]
pub(super) struct Records {
    free: Vec<RecordId>,
    count: u32,
    /// Each record's CRC, or zero if it is vacant, and the sum of those.
    checksums: Vec<u32>,
    sum: u32,
}

/// At a million commits a second, these bits last for nine years of one boot.
pub(super) const EPOCH_MASK: u64 = (1 << 48) - 1;

impl Records {
    fn note(&mut self, id: RecordId, value: &Saved, checksum: [u8; 4]) {
        self.checksums.resize(self.count as usize, 0);
        let new = if matches!(value, Saved::Vacant) {
            0
        } else {
            u32::from_le_bytes(checksum)
        };
        let old = std::mem::replace(&mut self.checksums[id.0 as usize], new);
        self.sum = self.sum.wrapping_sub(old).wrapping_add(new);
    }

    /// Zero for a new store.
    pub(super) fn commit_word(&self, epoch: u64) -> u64 {
        let mixed = (epoch ^ u64::from(self.sum) << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed & !EPOCH_MASK | epoch
    }
}

/// Starting from the commit's number ties the body to it.
fn checksum(epoch: u64, body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial((epoch ^ epoch >> 32) as u32);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

impl<M: StoreMemory> Store<M> {
    /// The offsets of a record's copies.
    fn copies(&self, id: RecordId) -> [usize; 2] {
        let start = self.geometry.records + id.0 as usize * RECORD_BYTES;
        [start, start + COPY_BYTES]
    }

    /// A record that is vacant until it is [`put`](Self::put).
    pub fn new_record(&mut self, claim: Claim) -> Result<RecordId, StoreFull> {
        let count = self.records.count;
        let in_use = u64::from(count) - self.records.free.len() as u64;
        if in_use * 32 >= u64::from(MAX_RECORDS) * claim.share() {
            return Err(StoreFull);
        }
        if self.records.free.is_empty() {
            let [start, _] = self.copies(RecordId(count));
            if !self.memory.back(start..start + BLOCK_BYTES) {
                return Err(StoreFull);
            }
            self.records.count += RECORDS_PER_BLOCK;
            self.memory
                .store_word(header::RECORD_COUNT, self.records.count.into());
            self.records
                .free
                .extend((count..self.records.count).rev().map(RecordId));
        }
        self.records.free.pop().ok_or(StoreFull)
    }

    /// Sets a record's value from the next commit on.
    pub fn put(&mut self, id: RecordId, value: &Saved) {
        let age = |copy| match self.memory.load_word(copy) {
            epoch if epoch == self.epoch => None,
            epoch => Some(epoch),
        };
        let [first, second] = self.copies(id);
        let copy = if age(first) <= age(second) {
            first
        } else {
            second
        };
        // The number goes first, so that a copy torn by a crash is known to be uncommitted.
        self.memory.store_word(copy, self.epoch);
        let body = value.to_bytes::<BODY_BYTES>();
        let rest = self
            .memory
            .bytes_mut(copy + CRC_OFFSET..copy + BODY_OFFSET + BODY_BYTES);
        let checksum = checksum(self.epoch, &body);
        self.records.note(id, value, checksum);
        rest[..4].copy_from_slice(&checksum);
        rest[BODY_OFFSET - CRC_OFFSET..].copy_from_slice(&body);
        value.queues().iter().for_each(|queue| self.note_end(queue));
        self.changed = true;
    }

    pub fn erase(&mut self, id: RecordId) {
        self.put(id, &Saved::Vacant);
        self.records.free.push(id);
    }

    pub(super) fn recover_records(&mut self) -> Result<Vec<(RecordId, Saved)>, Damage> {
        let count = u32::try_from(self.memory.load_word(header::RECORD_COUNT))
            .ok()
            .filter(|&count| count <= MAX_RECORDS && count.is_multiple_of(RECORDS_PER_BLOCK))
            .ok_or(Damage::Broken("its count of records is out of range"))?;
        self.records.count = count;
        let start = self.geometry.records;
        back(
            &mut self.memory,
            start..start + count as usize * RECORD_BYTES,
        )?;
        // The first record has one copy set for good, so a header that was wiped does not pass for new.
        if count == 0 {
            back(&mut self.memory, start..start + BLOCK_BYTES)?;
            if self.memory.load_word(start) != 0 {
                return Err(Damage::Broken("it has records, but no header"));
            }
        }
        let mut found = Vec::new();
        for id in (0..count).rev().map(RecordId) {
            match self.recover_record(id)? {
                Saved::Vacant => self.records.free.push(id),
                value => found.push((id, value)),
            }
        }
        Ok(found)
    }

    fn recover_record(&mut self, id: RecordId) -> Result<Saved, Damage> {
        let mut newest = (0, Saved::Vacant);
        for copy in self.copies(id) {
            let epoch = self.memory.load_word(copy);
            if epoch > self.epoch {
                return Err(Damage::Broken("a record is from the future"));
            } else if epoch == self.epoch {
                // Its commit never came, and the next one will have the same number.
                self.memory.store_word(copy, 0);
            } else if epoch != 0 {
                let bytes = self.memory.bytes(copy..copy + BODY_OFFSET + BODY_BYTES);
                let body = &bytes[BODY_OFFSET..];
                let checksum = checksum(epoch, body);
                if bytes[CRC_OFFSET..][..4] != checksum {
                    return Err(Damage::Broken("a record fails its checksum"));
                }
                if epoch > newest.0 {
                    newest = (epoch, Saved::from_bytes(body)?);
                    self.records.note(id, &newest.1, checksum);
                }
            }
        }
        Ok(newest.1)
    }
}

impl From<rds_proto::codec::DecodeError> for Damage {
    fn from(_: rds_proto::codec::DecodeError) -> Self {
        Self::Broken("a record cannot be read")
    }
}
