//! The two threads of a scenario: callers of the ring, as a client and a daemon are.

use std::rc::Rc;

use loom::sync::Notify;
use rds_sock::shared::{
    Consumer, Producer, Record, Reservation, RingError, SharedMemory, SleepFlag,
};

use crate::memory::LoomMemory;
use crate::{Scenario, Style};

/// What one thread holds.
pub(crate) struct End {
    scenario: Scenario,
    memory: LoomMemory,
    own_bell: Rc<Notify>,
    other_bell: Rc<Notify>,
}

/// Differs from record to record, and from discarded memory.
fn body(index: usize, len: usize) -> Vec<u8> {
    vec![index as u8 + 1; len]
}

impl End {
    pub(crate) fn pair(scenario: Scenario) -> [Self; 2] {
        let memory = LoomMemory::new(scenario.layout, scenario.fault);
        let bells = [(); 2].map(|()| Rc::new(Notify::new()));
        [0, 1].map(|side| Self {
            scenario,
            memory: memory.clone(),
            own_bell: bells[side].clone(),
            other_bell: bells[1 - side].clone(),
        })
    }

    fn ring_if(&self, must_ring: bool) {
        if must_ring {
            self.other_bell.notify();
        }
    }

    /// Raise, look again, sleep.
    fn sleep_until<T>(&self, flag: SleepFlag, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            flag.raise(&self.memory);
            if let Some(found) = look() {
                return found;
            }
            self.own_bell.wait();
        }
    }

    pub(crate) fn produce(&self) {
        let Self {
            scenario, memory, ..
        } = self;
        let mut producer = Producer::new(scenario.layout, 0);
        for (index, &len) in scenario.bodies.iter().enumerate() {
            let reservation = self.reserve(&mut producer, len);
            memory.write(reservation.offset, &body(index, len));
            producer.commit(memory, reservation, index as u32);
            if scenario.producer == Style::Client || index + 1 == scenario.bodies.len() {
                self.ring_if(producer.publish(memory));
            }
            if scenario.producer_trims {
                producer.trim(memory);
            }
        }
        if scenario.closes {
            self.ring_if(producer.close(memory));
        }
    }

    fn reserve(&self, producer: &mut Producer, len: usize) -> Reservation {
        let Self {
            scenario, memory, ..
        } = self;
        let flag = scenario.layout.producer_sleep();
        loop {
            match (producer.reserve(memory, len), scenario.producer) {
                (Ok(reservation), _) => return reservation,
                (Err(_), Style::Client) => {
                    return self.sleep_until(flag, || producer.reserve(memory, len).ok());
                }
                (Err(room), Style::Daemon) => {
                    self.ring_if(producer.publish(memory));
                    self.sleep_until(flag, || room.is_reached(memory).then_some(()));
                }
            }
        }
    }

    /// Checks every record, and returns where in the ring each body lay.
    pub(crate) fn consume(&self) -> Vec<usize> {
        let Self {
            scenario, memory, ..
        } = self;
        let mut consumer = Consumer::new(scenario.layout, 0);
        let mut places = Vec::new();
        for (index, &len) in scenario.bodies.iter().enumerate() {
            if scenario.consumer_trims_before == Some(index) {
                self.ring_if(consumer.trim(memory));
            }
            let record = self.next(&mut consumer).expect("a record was lost");
            let mut bytes = vec![0; record.body_bytes];
            memory.read(record.offset, &mut bytes);
            assert_eq!((record.tag, bytes), (index as u32, body(index, len)));
            places.push(record.offset - scenario.layout.data);
            consumer.advance(record);
            if scenario.consumer == Style::Client {
                self.ring_if(consumer.release(memory));
            }
        }
        if scenario.closes {
            assert_eq!(self.next(&mut consumer).err(), Some(RingError::Closed));
        }
        places
    }

    fn next(&self, consumer: &mut Consumer) -> Result<Record, RingError> {
        let Self {
            scenario, memory, ..
        } = self;
        if let Some(record) = consumer.peek(memory)? {
            return Ok(record);
        }
        if scenario.consumer == Style::Daemon {
            self.ring_if(consumer.release(memory));
        }
        self.sleep_until(scenario.layout.consumer_sleep(), || {
            consumer.peek(memory).transpose()
        })
    }
}
