//! The ring's arithmetic, against a plain queue.

mod ring_support;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::collection::vec;
use proptest::prelude::*;
use rds_sock::shared::{
    Consumer, HeapMemory, Producer, RingError, RingLayout, SharedMemory, Threshold, layout,
};
use ring_support::{PAGE_BYTES, assert_within, body_bytes, layouts, seeded};

#[derive(Clone, Copy, Debug)]
enum Step {
    Commit(u16),
    /// Reserves and fills, but never commits.
    Abandon(u16),
    Publish,
    Take,
    Release,
    ProducerTrim,
    ConsumerTrim,
    /// Each side is rebuilt from its position, as after a restart.
    Resume,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => any::<u16>().prop_map(Step::Commit),
        1 => any::<u16>().prop_map(Step::Abandon),
        4 => Just(Step::Publish),
        8 => Just(Step::Take),
        4 => Just(Step::Release),
        1 => Just(Step::ProducerTrim),
        1 => Just(Step::ConsumerTrim),
        1 => Just(Step::Resume),
    ];
    vec(step, 0..200)
}

/// Both ends of a ring, and the queue that they must agree with.
struct Ring {
    layout: RingLayout,
    memory: HeapMemory,
    producer: Producer,
    consumer: Consumer,
    unpublished: Vec<(u32, Vec<u8>)>,
    published: VecDeque<(u32, Vec<u8>)>,
    next_tag: u32,
}

impl Ring {
    fn new(layout: RingLayout) -> Self {
        Self {
            layout,
            memory: HeapMemory::default(),
            producer: Producer::new(layout, 0),
            consumer: Consumer::new(layout, 0),
            unpublished: Vec::new(),
            published: VecDeque::new(),
            next_tag: 0,
        }
    }

    fn after(layout: RingLayout, steps: &[Step]) -> Self {
        let mut ring = Self::new(layout);
        steps.iter().for_each(|&step| ring.apply(step));
        ring
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Commit(size) => _ = self.commit(body_bytes(self.layout, size)),
            Step::Abandon(size) => {
                let len = body_bytes(self.layout, size);
                if let Ok(reservation) = self.producer.reserve(&self.memory, len) {
                    self.memory.write(reservation.offset, &vec![0xff; len]);
                }
            }
            Step::Publish => {
                _ = self.producer.publish(&self.memory);
                self.published.extend(self.unpublished.drain(..));
            }
            Step::Take => self.take(),
            Step::Release => _ = self.consumer.release(&self.memory),
            Step::ProducerTrim => self.producer.trim(&self.memory),
            Step::ConsumerTrim => _ = self.consumer.trim(&self.memory),
            Step::Resume => {
                self.producer = Producer::new(self.layout, self.producer.tail());
                self.consumer = Consumer::new(self.layout, self.consumer.head());
                _ = self.consumer.end_trim(&self.memory);
            }
        }
    }

    fn commit(&mut self, len: usize) -> Result<(), Threshold> {
        let reservation = self.producer.reserve(&self.memory, len)?;
        assert_within(self.layout, reservation.offset, len);
        // Never zero, which is what discarded memory reads as.
        let body = vec![(self.next_tag % 254) as u8 + 1; len];
        self.memory.write(reservation.offset, &body);
        self.producer
            .commit(&self.memory, reservation, self.next_tag);
        self.unpublished.push((self.next_tag, body));
        self.next_tag += 1;
        Ok(())
    }

    fn take(&mut self) {
        let taken = self.consumer.peek(&self.memory).unwrap().map(|record| {
            let mut body = vec![0; record.body_bytes];
            self.memory.read(record.offset, &mut body);
            self.consumer.advance(record);
            (record.tag, body)
        });
        assert_eq!(taken, self.published.pop_front());
    }

    fn drain(&mut self) {
        self.apply(Step::Publish);
        while !self.published.is_empty() {
            self.take();
        }
        self.apply(Step::Release);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn published_records_arrive_whole_and_in_order_through_trims_and_restarts(
        layout in layouts(), steps in steps(),
    ) {
        let mut ring = Ring::after(layout, &steps);
        ring.drain();
        prop_assert!(!layout.is_unread(&ring.memory));
        prop_assert!(ring.consumer.peek(&ring.memory).unwrap().is_none());
    }

    #[test]
    fn close_is_seen_only_after_every_published_record(layout in layouts(), steps in steps()) {
        let mut ring = Ring::after(layout, &steps);
        ring.apply(Step::Publish);
        _ = ring.producer.close(&ring.memory);
        ring.drain();
        prop_assert_eq!(ring.consumer.peek(&ring.memory).err(), Some(RingError::Closed));
    }

    #[test]
    fn empty_ring_admits_any_legal_size(layout in layouts(), steps in steps(), size: u16) {
        let mut ring = Ring::after(layout, &steps);
        for len in [layout.max_body_bytes(), body_bytes(layout, size)] {
            ring.drain();
            prop_assert!(ring.commit(len).is_ok());
        }
    }

    #[test]
    fn there_is_room_exactly_when_the_threshold_is_reached(
        layout in layouts(), steps in steps(), size: u16,
    ) {
        let mut ring = Ring::after(layout, &steps);
        let len = body_bytes(layout, size);
        let room = (0..layout.capacity).find_map(|_| ring.commit(len).err()).expect("it fills");
        ring.apply(Step::Publish);
        while !room.is_reached(&ring.memory) {
            prop_assert!(ring.commit(len).is_err());
            prop_assert!(layout.is_unread(&ring.memory), "the threshold is out of reach");
            ring.take();
            ring.apply(Step::Release);
        }
        prop_assert!(ring.commit(len).is_ok());
    }

    #[test]
    fn light_traffic_stays_within_a_stride(sizes in vec(0..=1024usize, 200..400)) {
        let mut ring = Ring::new(layout::SEND);
        for len in sizes {
            prop_assert!(ring.commit(len).is_ok());
            ring.drain();
        }
        // One page holds the words, and one the record that crosses the stride's end.
        prop_assert!(ring.memory.resident_bytes() <= layout::SEND.stride + 2 * PAGE_BYTES);
    }

    #[test]
    fn producers_trim_of_an_empty_ring_keeps_only_the_words(layout in layouts(), steps in steps()) {
        let mut ring = Ring::after(layout, &steps);
        ring.drain();
        ring.apply(Step::ProducerTrim);
        let below_a_page = layout.capacity < PAGE_BYTES;
        prop_assert!(ring.memory.resident_bytes() <= PAGE_BYTES * (1 + usize::from(below_a_page)));
    }
}

#[test]
fn consumers_trim_of_an_empty_ring_keeps_only_the_words_and_the_claim() {
    let mut ring = Ring::new(layout::SEND);
    while ring.commit(100_000).is_ok() {}
    ring.drain();
    assert!(ring.memory.resident_bytes() > layout::SEND.capacity / 2);
    ring.apply(Step::ConsumerTrim);
    assert!(ring.memory.resident_bytes() <= layout::SEND.stride + PAGE_BYTES);
}

#[test]
fn producer_held_up_by_a_dead_consumers_trim_is_woken_by_its_successor() {
    let mut ring = Ring::new(layout::SEND);
    ring.memory.store(ring.layout.trimming(), 1, Relaxed);
    let room = ring.commit(1).unwrap_err();
    assert!(!room.is_reached(&ring.memory));

    ring.layout.producer_sleep().raise(&ring.memory);
    assert!(ring.consumer.end_trim(&ring.memory));
    assert!(room.is_reached(&ring.memory));
    assert!(ring.commit(1).is_ok());
}

#[test]
fn doorbell_is_rung_once_for_each_sleep_and_never_otherwise() {
    let Ring {
        layout,
        memory,
        producer,
        consumer,
        ..
    } = Ring::new(layout::SEND);
    let rings = || (producer.publish(&memory), consumer.release(&memory));
    assert_eq!(rings(), (false, false));
    layout.consumer_sleep().raise(&memory);
    assert_eq!(rings(), (true, false));
    layout.producer_sleep().raise(&memory);
    assert_eq!(rings(), (false, true));
    assert_eq!(rings(), (false, false));
}
