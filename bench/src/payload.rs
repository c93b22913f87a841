//! What every contender carries, and the check that its receiver makes.
//!
//! A datagram is fixed noise with a stamp, its flow and sequence number, at the start of each KiB.
//! So a packet's worth of bytes from another datagram or another offset cannot pass, yet making a
//! datagram takes one store a KiB and checking it one `memcmp`.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};

/// From one stamp to the largest datagram of rds.
pub const SIZES: RangeInclusive<usize> = STAMP_LEN..=1 << 20;

const STAMP_LEN: usize = size_of::<u64>();
const BLOCK_LEN: usize = 1024;
const SEQUENCE_BITS: u32 = 48;

/// Makes the datagrams of one flow.
pub struct Generator {
    datagram: Vec<u8>,
    stamp: u64,
}

impl Generator {
    pub fn new(size: usize, flow: u16) -> Self {
        Self {
            datagram: noise(size),
            stamp: u64::from(flow) << SEQUENCE_BITS,
        }
    }

    /// The datagram that is due.
    #[inline]
    pub fn current(&mut self) -> &[u8] {
        for block in self.datagram.chunks_mut(BLOCK_LEN) {
            if let Some(stamp) = block.first_chunk_mut() {
                *stamp = self.stamp.to_le_bytes();
            }
        }
        &self.datagram
    }

    /// Moves on, once the current datagram is sent.
    #[inline]
    pub fn advance(&mut self) {
        self.stamp += 1;
    }
}

/// Checks that the datagrams of each flow arrive whole, once and in order.
pub struct Checker {
    noise: Vec<u8>,
    due_by_flow: Vec<u64>,
}

impl Checker {
    pub fn new(size: usize, flows: u16) -> Self {
        Self {
            noise: noise(size),
            due_by_flow: vec![0; flows.into()],
        }
    }

    #[inline]
    pub fn check(&mut self, datagram: &[u8]) -> Result<()> {
        let (len, size) = (datagram.len(), self.noise.len());
        let stamp = match datagram.first_chunk::<STAMP_LEN>() {
            Some(stamp) if len == size => stamp,
            _ => bail!("a datagram has {len} bytes, not {size}"),
        };
        let word = u64::from_le_bytes(*stamp);
        let (flow, sequence) = (word >> SEQUENCE_BITS, word & ((1 << SEQUENCE_BITS) - 1));
        let due = self
            .due_by_flow
            .get_mut(flow as usize)
            .with_context(move || format!("a datagram is of the unknown flow {flow}"))?;
        ensure!(
            sequence >= *due,
            "datagram {sequence} of flow {flow} is repeated: {due} is due"
        );
        ensure!(
            sequence == *due,
            "datagram {due} of flow {flow} is missing: {sequence} came"
        );

        let blocks = datagram.chunks(BLOCK_LEN).zip(self.noise.chunks(BLOCK_LEN));
        for (index, (block, noise)) in blocks.enumerate() {
            let intact = match block.split_first_chunk() {
                Some((head, rest)) => head == stamp && rest == &noise[STAMP_LEN..],
                None => block == noise,
            };
            ensure!(
                intact,
                "datagram {sequence} of flow {flow} is corrupted in KiB {index}"
            );
        }
        *due += 1;
        Ok(())
    }
}

/// The same bytes in every process, with no period that a misplaced packet could hide in.
fn noise(size: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(size as u64);
    let mut bytes = vec![0; size];
    random.fill(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(size: usize, flow: u16, count: usize) -> Vec<Vec<u8>> {
        let mut generator = Generator::new(size, flow);
        let next = || {
            let datagram = generator.current().to_vec();
            generator.advance();
            datagram
        };
        std::iter::repeat_with(next).take(count).collect()
    }

    fn complaint(size: usize, datagrams: &[&[u8]]) -> String {
        let mut checker = Checker::new(size, 1);
        let outcome = datagrams.iter().try_for_each(|each| checker.check(each));
        outcome.unwrap_err().to_string()
    }

    #[test]
    fn interleaved_flows_pass_at_every_awkward_size() {
        for size in [8, 64, 1023, 1024, 1025, 1032, 1 << 20] {
            let mut checker = Checker::new(size, 2);
            for (first, second) in flow(size, 0, 3).iter().zip(&flow(size, 1, 3)) {
                checker.check(second).unwrap();
                checker.check(first).unwrap();
            }
            assert_eq!(checker.due_by_flow, [3, 3]);
        }
    }

    #[test]
    fn a_flipped_bit_fails_in_any_byte() {
        let size = 2 * BLOCK_LEN + 3;
        for offset in 0..size {
            let mut datagram = flow(size, 0, 1).remove(0);
            datagram[offset] ^= 1;
            assert!(Checker::new(size, 1).check(&datagram).is_err(), "{offset}");
        }
    }

    #[test]
    fn a_missing_datagram_fails() {
        let sent = flow(64, 0, 3);
        assert_eq!(
            complaint(64, &[&sent[0], &sent[2]]),
            "datagram 1 of flow 0 is missing: 2 came"
        );
    }

    #[test]
    fn a_repeated_datagram_fails() {
        let sent = flow(64, 0, 1);
        assert_eq!(
            complaint(64, &[&sent[0], &sent[0]]),
            "datagram 0 of flow 0 is repeated: 1 is due"
        );
    }

    #[test]
    fn a_truncated_datagram_fails() {
        let sent = flow(64, 0, 1);
        assert_eq!(
            complaint(64, &[&sent[0][..63]]),
            "a datagram has 63 bytes, not 64"
        );
    }

    #[test]
    fn a_packet_left_over_from_the_datagram_before_fails() {
        let sent = flow(8192, 0, 2);
        let mut spliced = sent[1].clone();
        spliced[2900..4300].copy_from_slice(&sent[0][2900..4300]);
        assert_eq!(
            complaint(8192, &[&sent[0], &spliced]),
            "datagram 1 of flow 0 is corrupted in KiB 3"
        );
    }
}
