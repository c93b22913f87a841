//! What the two threads do, and the search over their interleavings.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use rds_sock::shared::RingLayout;

use crate::Fault;
use crate::ends::End;

/// Holds two records of the largest size, which is 8 bytes after an 8-byte header.
pub const RING: RingLayout = RingLayout {
    words: 0,
    data: RingLayout::WORD_BYTES,
    capacity: 32,
    stride: 16,
};

/// How a side uses its end of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Publishes or releases each record, and looks for room by trying again.
    Client,
    /// Publishes or releases only when it can go no further, and looks for room by its threshold.
    Daemon,
}

/// One producer sends records to one consumer, which checks that all arrive whole and in order.
/// Neither spins, so a lost wake-up is a deadlock.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub layout: RingLayout,
    /// The size of each record's body.
    pub bodies: &'static [usize],
    pub producer: Style,
    pub consumer: Style,
    /// Off by default, since a close would make up for a lost wake-up.
    pub closes: bool,
    /// After every record.
    pub producer_trims: bool,
    /// The index of a record.
    pub consumer_trims_before: Option<usize>,
    /// How many times loom may stop a thread that could go on. `None` tries every interleaving.
    pub preemptions: Option<usize>,
    pub fault: Option<Fault>,
}

impl Scenario {
    pub const ONE_RECORD: Self = Self {
        layout: RING,
        bodies: &[8],
        producer: Style::Client,
        consumer: Style::Client,
        closes: false,
        producer_trims: false,
        consumer_trims_before: None,
        preemptions: None,
        fault: None,
    };

    pub const CLOSE_WHEN_EMPTY: Self = Self {
        bodies: &[],
        closes: true,
        ..Self::ONE_RECORD
    };

    pub const CLOSE_AFTER_RECORD: Self = Self {
        closes: true,
        ..Self::SEVERAL_STEPS
    };

    /// The third record needs the room of the first.
    pub const FULL: Self = Self {
        bodies: &[8, 8, 8],
        ..Self::MANY_STEPS
    };

    /// The third record finds 8 bytes before the end, and needs the room of both before it.
    pub const SKIP: Self = Self {
        bodies: &[0, 8, 8],
        ..Self::MANY_STEPS
    };

    /// The second record starts the ring over if the first has been released.
    pub const EARLY_REWIND: Self = Self {
        layout: RingLayout {
            capacity: 128,
            ..RING
        },
        bodies: &[56, 0],
        ..Self::SEVERAL_STEPS
    };

    pub const PRODUCER_TRIM: Self = Self {
        bodies: &[8, 8],
        producer_trims: true,
        ..Self::SEVERAL_STEPS
    };

    pub const CONSUMER_TRIM: Self = Self {
        consumer_trims_before: Some(0),
        ..Self::SEVERAL_STEPS
    };

    // The bounds keep each search to a few seconds.
    const SEVERAL_STEPS: Self = Self {
        preemptions: Some(3),
        ..Self::ONE_RECORD
    };

    const MANY_STEPS: Self = Self {
        preemptions: Some(2),
        ..Self::ONE_RECORD
    };

    #[must_use]
    pub fn between(self, producer: Style, consumer: Style) -> Self {
        Self {
            producer,
            consumer,
            ..self
        }
    }

    /// Panics if any execution races, deadlocks or loses a record. Returns each list of body offsets
    /// that occurred, so that a test can tell that it reached the case that it is about.
    pub fn explore(self) -> Vec<Vec<usize>> {
        let seen = Arc::new(Mutex::new(BTreeSet::new()));
        let seen_by_model = seen.clone();
        let mut model = loom::model::Builder::new();
        // `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
        model.preemption_bound = model.preemption_bound.or(self.preemptions);
        model.check(move || {
            let [producer, consumer] = End::pair(self);
            let producer = loom::thread::spawn(move || producer.produce());
            let places = consumer.consume();
            producer.join().unwrap();
            seen_by_model.lock().unwrap().insert(places);
        });
        seen.lock().unwrap().iter().cloned().collect()
    }

    pub fn explore_with(self, fault: Fault) {
        Self {
            fault: Some(fault),
            ..self
        }
        .explore();
    }
}
