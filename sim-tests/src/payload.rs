//! Payloads that say which datagram they are, and can be checked by one comparison.
//!
//! A payload is its number within its stream, then a slice of fixed noise that starts at a place
//! that the stream and the number decide.

use std::sync::LazyLock;

use rds_proto::datagram::MAX_DATAGRAM_BYTES;

/// A shorter payload has no number.
pub const NUMBER_BYTES: usize = 4;

const STARTS: usize = 4093;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; MAX_DATAGRAM_BYTES + STARTS];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// The two parts of a payload of `len` bytes.
pub fn parts(stream: usize, number: usize, len: usize) -> (Option<[u8; 4]>, &'static [u8]) {
    match len.checked_sub(NUMBER_BYTES) {
        Some(rest) => {
            let start = (stream * 1021 + number * 61) % STARTS;
            (Some((number as u32).to_le_bytes()), &NOISE[start..][..rest])
        }
        None => (None, &NOISE[..len]),
    }
}

pub fn number(payload: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*payload.first_chunk()?) as usize)
}

pub fn is_intact(stream: usize, payload: &[u8]) -> bool {
    let (_, noise) = parts(stream, number(payload).unwrap_or(0), payload.len());
    payload.ends_with(noise)
}
