//! A second reading of format version 1, for tests and fuzzers that damage a store: where its parts
//! lie, and how to make its checksums agree with whatever it holds.

use std::ops::Range;

use rds_daemon::internal::{BLOCK_BYTES, StoreMemory};

const RECORD_COUNT: usize = 24;
const COMMITTED: usize = 32;
const HEADER_BYTES: usize = 40;
const EPOCH_MASK: u64 = (1 << 48) - 1;

const RECORD_TABLE_BYTES: usize = 128 << 20;
const COPY_BYTES: usize = 256;
const CRC: Range<usize> = 8..12;
const BODY: Range<usize> = 16..208;

/// The stores that are forged are small, and use no record or chunk beyond these.
const MAX_RECORDS: u64 = 256;
const MAX_CHUNKS: usize = 256;

/// Where each kind of record has its queues: for a socket, a flow, a session, half a datagram, a kernel.
const QUEUES: [(u8, &[usize]); 5] = [
    (2, &[61, 93]),
    (3, &[39, 123]),
    (4, &[41, 89]),
    (5, &[44]),
    (12, &[37]),
];

struct Geometry {
    seals: usize,
    records: usize,
    chunks: usize,
}

/// It goes by the file's size, since the header may be damaged.
fn geometry(file: &impl StoreMemory) -> Geometry {
    // A chunk takes a link and a seal besides.
    let count = (file.size() - RECORD_TABLE_BYTES - BLOCK_BYTES) / (BLOCK_BYTES + 12);
    let seals = BLOCK_BYTES + (count * 4).next_multiple_of(BLOCK_BYTES);
    let records = seals + (count * 8).next_multiple_of(BLOCK_BYTES);
    Geometry {
        seals,
        records,
        chunks: records + RECORD_TABLE_BYTES,
    }
}

/// The start and the length of the header, and of the first links, seals and records.
pub fn tables(file: &impl StoreMemory) -> [(usize, usize); 4] {
    let Geometry { seals, records, .. } = geometry(file);
    [
        (0, HEADER_BYTES),
        (BLOCK_BYTES, 4 * MAX_CHUNKS),
        (seals, 8 * MAX_CHUNKS),
        (records, BLOCK_BYTES),
    ]
}

/// The start of the committed copy of each record that has one.
fn copies(file: &impl StoreMemory) -> Vec<usize> {
    let (table, committed) = (geometry(file).records, file.load_word(COMMITTED));
    let newest = |record: u64| {
        let start = table + record as usize * 2 * COPY_BYTES;
        ([start, start + COPY_BYTES].into_iter())
            .filter(|&copy| (1..=committed & EPOCH_MASK).contains(&file.load_word(copy)))
            .max_by_key(|&copy| file.load_word(copy))
    };
    let count = file.load_word(RECORD_COUNT).min(MAX_RECORDS);
    (0..count).filter_map(newest).collect()
}

/// The bodies of the committed records.
pub fn records(file: &impl StoreMemory) -> Vec<Range<usize>> {
    let copies = copies(file).into_iter();
    copies.map(|at| at + BODY.start..at + BODY.end).collect()
}

/// What each queue has in its first chunk.
pub fn queued_bytes(file: &impl StoreMemory) -> Vec<Range<usize>> {
    let chunks = geometry(file).chunks;
    let mut found = Vec::new();
    for body in records(file).into_iter().map(|body| file.bytes(body)) {
        let number = |at: usize, len: usize| {
            (body[at..][..len].iter()).fold(0, |sum, &byte| sum << 8 | usize::from(byte))
        };
        let kinds = QUEUES.iter().filter(|(kind, _)| *kind == body[0]);
        for &at in kinds.flat_map(|(_, places)| *places) {
            let (start, end, chunk) = (number(at, 8), number(at + 8, 8), number(at + 16, 4));
            if start < end && chunk < MAX_CHUNKS {
                let within = start % BLOCK_BYTES;
                let first = chunks + chunk * BLOCK_BYTES + within;
                found.push(first..first + (end - start).min(BLOCK_BYTES - within));
            }
        }
    }
    found
}

/// Gives the records and the commit their checksums, and takes the seals off the chunks.
pub fn mend(file: &mut impl StoreMemory) {
    let mut sum = 0u32;
    for copy in copies(file) {
        let epoch = file.load_word(copy);
        let bytes = file.bytes_mut(copy..copy + COPY_BYTES);
        let mut hasher = crc32fast::Hasher::new_with_initial((epoch ^ epoch >> 32) as u32);
        hasher.update(&bytes[BODY]);
        let crc = hasher.finalize();
        bytes[CRC].copy_from_slice(&crc.to_le_bytes());
        let is_vacant = bytes[BODY.start] == 0;
        sum = sum.wrapping_add(if is_vacant { 0 } else { crc });
    }
    let epoch = file.load_word(COMMITTED) & EPOCH_MASK;
    let digest = (epoch ^ u64::from(sum) << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    file.store_word(COMMITTED, digest & !EPOCH_MASK | epoch);
    let seals = geometry(file).seals;
    file.bytes_mut(seals..seals + 8 * MAX_CHUNKS).fill(0);
}
