//! The bytes of a benchmark datagram, every one of which its receiver checks.
//!
//! A payload is made of blocks. Each begins with a stamp of the sequence number and the block's
//! position, so a fragment in the wrong place or the wrong datagram shows, and goes on with a
//! fixed pattern, so checking it is one comparison against memory that stays in the cache.

/// Smaller than any packet, so that every packet holds a stamp.
const BLOCK_BYTES: usize = 1024;
const STAMP_BYTES: usize = 8;

static PATTERN: [u8; BLOCK_BYTES] = {
    let mut pattern = [0; BLOCK_BYTES];
    let mut at = 0;
    while at < BLOCK_BYTES {
        pattern[at] = (at % 251) as u8;
        at += 1;
    }
    pattern
};

fn stamp(sequence: u64, block: usize) -> [u8; STAMP_BYTES] {
    (sequence ^ ((block as u64) << 48)).to_le_bytes()
}

#[derive(Debug)]
pub struct Payload(Vec<u8>);

impl Payload {
    pub fn new(size: usize) -> Self {
        Self(PATTERN.iter().copied().cycle().take(size).collect())
    }

    /// The datagram with this sequence number. A short one has as much of the stamp as fits.
    pub fn numbered(&mut self, sequence: u64) -> &[u8] {
        for (index, block) in self.0.chunks_mut(BLOCK_BYTES).enumerate() {
            let stamp = stamp(sequence, index);
            match block.first_chunk_mut() {
                Some(head) => *head = stamp,
                None => block.copy_from_slice(&stamp[..block.len()]),
            }
        }
        &self.0
    }
}

/// Whether `datagram` is exactly what a `Payload` of `size` gives for `sequence`.
pub fn is_intact(datagram: &[u8], size: usize, sequence: u64) -> bool {
    let block_is_intact = |(index, block): (usize, &[u8])| {
        let stamp = stamp(sequence, index);
        match block.split_first_chunk() {
            Some((head, rest)) => *head == stamp && *rest == PATTERN[STAMP_BYTES..block.len()],
            None => stamp.starts_with(block),
        }
    };
    datagram.len() == size
        && datagram
            .chunks(BLOCK_BYTES)
            .enumerate()
            .all(block_is_intact)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_or_length_or_sequence_number_is_noticed() {
        for size in [1, 7, 8, 9, 64, BLOCK_BYTES, 2 * BLOCK_BYTES + 3] {
            let mut datagram = Payload::new(size).numbered(41).to_vec();
            assert!(is_intact(&datagram, size, 41));
            assert!(!is_intact(&datagram, size, 42));
            assert!(!is_intact(&datagram[..size - 1], size, 41));
            for at in 0..size {
                datagram[at] ^= 1;
                assert!(!is_intact(&datagram, size, 41), "byte {at} of {size}");
                datagram[at] ^= 1;
            }
        }
    }

    #[test]
    fn blocks_in_the_wrong_order_are_noticed() {
        let mut datagram = Payload::new(2 * BLOCK_BYTES).numbered(0).to_vec();
        datagram.rotate_left(BLOCK_BYTES);
        assert!(!is_intact(&datagram, 2 * BLOCK_BYTES, 0));
    }
}
