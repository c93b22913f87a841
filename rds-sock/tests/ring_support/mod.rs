//! What the ring's property tests share.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_sock::shared::RingLayout;

pub const PAGE_BYTES: usize = 4096;

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x0052_4453),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// From rings that wrap at every other record to rings with pages to trim.
pub fn layouts() -> impl Strategy<Value = RingLayout> {
    (5..=16u32, 0..=5u32).prop_map(|(capacity_bits, strides_bits)| RingLayout {
        words: 0,
        data: PAGE_BYTES,
        capacity: 1usize << capacity_bits,
        stride: (1usize << (capacity_bits - strides_bits)).max(8),
    })
}

/// Turns any number into a legal body size: often tiny, and often at or near the limit.
pub fn body_bytes(layout: RingLayout, size: u16) -> usize {
    let (limit, amount) = (layout.max_body_bytes(), usize::from(size / 4));
    match size % 4 {
        0 => limit - amount % 9,
        1 => amount * 2 % (limit + 1),
        _ => (amount % 24).min(limit),
    }
}

#[track_caller]
pub fn assert_within(layout: RingLayout, offset: usize, len: usize) {
    assert!(
        layout.data <= offset && offset + len <= layout.data + layout.capacity,
        "{len} bytes at {offset} are outside {layout:?}"
    );
}
