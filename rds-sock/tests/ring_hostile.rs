//! Whatever the other side writes, and whenever: no panic, no endless loop, no stray access.

mod ring_support;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use rds_sock::shared::{
    Consumer, HeapMemory, Producer, RingError, RingLayout, SharedMemory, Word, layout,
};
use ring_support::{assert_within, body_bytes, layouts, seeded};

const SKIP_MARK: u64 = (u32::MAX as u64) << 32;

/// No call of the ring's needs more reads than this.
const MAX_READS: usize = 8;

/// What one read finds.
#[derive(Clone, Copy, Debug)]
enum Lie {
    Exactly(u64),
    /// As a position, this far from the victim's own. As a header, this length.
    Near(i64),
    /// Like `Near`, in 32nds of the ring.
    Share(u64),
}

/// The lies for each of a victim's calls. Most are plausible, or the first check would stop them all.
fn lies() -> impl Strategy<Value = [Lie; MAX_READS]> {
    proptest::array::uniform(prop_oneof![
        1 => any::<u64>().prop_map(Lie::Exactly),
        1 => (0..3u64).prop_map(|below| Lie::Exactly(u64::MAX - below)),
        2 => Just(Lie::Exactly(0)),
        2 => Just(Lie::Exactly(SKIP_MARK)),
        12 => (0..=33u64).prop_map(Lie::Share),
        4 => (-8..40i64).prop_map(Lie::Near),
        4 => (3..=16u32, -9..=1i64).prop_map(|(bits, off)| Lie::Near((1i64 << bits) + off)),
    ])
}

/// Memory that changes before every read, and checks that every access is within the ring.
struct Liar {
    layout: RingLayout,
    position: u64,
    lies: RefCell<std::array::IntoIter<Lie, MAX_READS>>,
    /// The words as last read.
    told: HeapMemory,
}

impl Liar {
    fn new(layout: RingLayout, position: u64, lies: [Lie; MAX_READS]) -> Self {
        Self {
            layout,
            position,
            lies: RefCell::new(lies.into_iter()),
            told: HeapMemory::default(),
        }
    }

    fn next_lie(&self, near: u64) -> u64 {
        match self
            .lies
            .borrow_mut()
            .next()
            .expect("a call reads a bounded number of times")
        {
            Lie::Exactly(value) => value,
            Lie::Near(distance) => near.wrapping_add_signed(distance),
            Lie::Share(parts) => near + parts * self.layout.capacity as u64 / 32,
        }
    }
}

impl SharedMemory for Liar {
    fn load(&self, word: Word, order: Ordering) -> u64 {
        let value = self.next_lie(self.position);
        self.told.store(word, value, order);
        value
    }

    fn store(&self, word: Word, _: u64, _: Ordering) {
        assert!(word.0 - self.layout.words < RingLayout::WORD_BYTES);
    }

    fn swap(&self, word: Word, _: u64, order: Ordering) -> u64 {
        self.load(word, order)
    }

    fn fence(&self, _: Ordering) {}

    fn read(&self, offset: usize, into: &mut [u8]) {
        assert_within(self.layout, offset, into.len());
        into.copy_from_slice(&self.next_lie(0).to_le_bytes());
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        assert_within(self.layout, offset, bytes.len());
    }

    fn discard(&self, range: Range<usize>) {
        assert!(range.start <= range.end);
        assert_within(self.layout, range.start, range.len());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn hostile_producer_gets_no_record_outside_the_ring(
        layout in layouts(), turns in vec((lies(), lies()), 0..40),
    ) {
        let mut consumer = Consumer::new(layout, 0);
        for (for_peek, for_rest) in turns {
            let before = consumer.head();
            match consumer.peek(&Liar::new(layout, before, for_peek)) {
                Ok(Some(record)) => {
                    assert_within(layout, record.offset, record.body_bytes);
                    consumer.advance(record);
                    prop_assert!((8..=layout.capacity as u64).contains(&(consumer.head() - before)));
                }
                Ok(None) => {}
                Err(_) => consumer = Consumer::new(layout, consumer.head()),
            }
            let memory = Liar::new(layout, consumer.head(), for_rest);
            _ = (consumer.release(&memory), consumer.trim(&memory));
        }
    }

    #[test]
    fn hostile_consumer_causes_no_write_outside_the_ring_and_no_spin(
        layout in layouts(), turns in vec((lies(), any::<u16>()), 0..40),
    ) {
        let mut producer = Producer::new(layout, 0);
        for (lies, size) in turns {
            let memory = Liar::new(layout, producer.tail(), lies);
            let len = body_bytes(layout, size);
            match producer.reserve(&memory, len) {
                Ok(reservation) => {
                    assert_within(layout, reservation.offset, len);
                    producer.commit(&memory, reservation, 1);
                }
                Err(room) => prop_assert!(!room.is_reached(&memory.told)),
            }
            _ = producer.publish(&memory);
            producer.trim(&memory);
        }
    }
}

/// What a consumer at `head` says is wrong, when every header is `header`.
fn complaint(head: u64, tail: u64, header: u64) -> (&'static str, u64) {
    let (ring, memory) = (layout::REPORTS, HeapMemory::default());
    memory.write(ring.data, &header.to_le_bytes().repeat(ring.capacity / 8));
    memory.store(ring.tail(), tail, Relaxed);
    match Consumer::new(ring, head).peek(&memory) {
        Err(RingError::Corrupt { what, value }) => (what, value),
        other => panic!("not refused: {other:?}"),
    }
}

const LAP: u64 = layout::REPORTS.capacity as u64;

#[test]
fn tail_behind_the_head_or_over_a_lap_ahead_is_refused() {
    assert_eq!(complaint(16, 8, 0), ("ring tail", 8));
    assert_eq!(complaint(0, LAP + 8, 0), ("ring tail", LAP + 8));
}

#[test]
fn record_that_passes_the_tail_or_the_rings_end_is_refused() {
    assert_eq!(complaint(0, 16, 9), ("record length", 24));
    assert_eq!(complaint(LAP - 8, LAP + 64, 1), ("record length", 16));
}

#[test]
fn skip_mark_at_the_rings_start_is_refused() {
    assert_eq!(complaint(LAP, 2 * LAP, SKIP_MARK), ("skip mark", LAP));
}
