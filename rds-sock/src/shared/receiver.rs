//! The client's receiving half: it walks the runs and events of the receive ring.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::{PREFIX_BYTES, SocketId};
use rds_proto::local::record::{EVENT_TAG, EventRecord, GROUP_RUN_TAG, Origin, RUN_TAG};
use rds_proto::session::DELIVERY_OVERHEAD;

use super::{Consumer, Record, RingError, SharedMemory, layout};
use crate::Event;

/// What a record counts for in the receive buffer, beyond its body.
const RECORD_OVERHEAD: u64 = DELIVERY_OVERHEAD - Origin::BYTES as u64;

/// A datagram whose payload lies in the ring.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub from: SocketAddr,
    pub sender: SocketId,
    pub group: Option<Mgid>,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Input {
    Datagram(Datagram),
    Event(Event),
}

#[derive(Debug)]
pub struct Receiver {
    ring: Consumer,
    /// The next input, and the record that holds it.
    next: Option<(Input, Record)>,
    read_bytes: u64,
    read_datagrams: u64,
    must_ring: bool,
}

impl Default for Receiver {
    fn default() -> Self {
        Self {
            ring: Consumer::new(layout::RECEIVE, 0),
            next: None,
            read_bytes: 0,
            read_datagrams: 0,
            must_ring: false,
        }
    }
}

impl Receiver {
    /// Whether the calls since the last look require the daemon's doorbell to be rung.
    #[inline]
    pub fn take_doorbell(&mut self) -> bool {
        std::mem::take(&mut self.must_ring)
    }

    /// The next input, which stays the next until `consume`.
    #[inline]
    pub fn peek(&mut self, memory: &impl SharedMemory) -> Result<Option<&Input>, RingError> {
        if self.next.is_none() {
            self.open_record(memory)?;
        }
        Ok(self.next.as_ref().map(|(input, _)| input))
    }

    /// Whether the last look at the ring's tail left nothing to take.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.next.is_none() && self.ring.is_caught_up()
    }

    /// Moves past the input that `peek` gave.
    #[inline]
    pub fn consume(&mut self, memory: &impl SharedMemory) {
        let Some((input, record)) = &mut self.next else {
            return;
        };
        if let Input::Datagram(datagram) = input {
            self.read_datagrams += 1;
            memory.store(layout::READ_DATAGRAMS, self.read_datagrams, Relaxed);
            if let Some(found) = payload_at(memory, *record, datagram.offset + datagram.len) {
                (datagram.offset, datagram.len) = found;
                return;
            }
        }
        let record = *record;
        self.release(memory, record);
    }

    #[inline(never)]
    fn release(&mut self, memory: &impl SharedMemory, record: Record) {
        self.next = None;
        self.read_bytes += RECORD_OVERHEAD + record.body_bytes as u64;
        memory.store(layout::READ_BYTES, self.read_bytes, Relaxed);
        self.ring.advance(record);
        self.must_ring |= self.ring.release(memory);
    }

    #[inline(never)]
    fn open_record(&mut self, memory: &impl SharedMemory) -> Result<(), RingError> {
        while let Some(record) = self.ring.peek(memory)? {
            let input = match record.tag {
                RUN_TAG | GROUP_RUN_TAG => Some(Input::Datagram(
                    first_datagram(memory, record).ok_or(RingError::Corrupt {
                        what: "run length",
                        value: record.body_bytes as u64,
                    })?,
                )),
                EVENT_TAG => event(memory, record).map(Input::Event),
                _ => None,
            };
            match input {
                Some(input) => {
                    self.next = Some((input, record));
                    break;
                }
                // Only a later daemon knows what it is.
                None => self.release(memory, record),
            }
        }
        Ok(())
    }
}

/// Passing it between the processes that share a socket. The shared memory has all of it but the
/// place within a run.
impl Receiver {
    /// The released position, and the offset of the next payload in the record there, or 0.
    pub(crate) const IMAGE_WORDS: usize = 2;

    pub(crate) fn save(&self, memory: &impl SharedMemory, image: &[AtomicU64]) {
        let offset = match self.next {
            Some((Input::Datagram(datagram), _)) => datagram.offset as u64,
            _ => 0,
        };
        // In this order, so that a process that dies between them leaves nothing false.
        image[1].store(offset, Relaxed);
        image[0].store(memory.load(layout::RECEIVE.head(), Relaxed), Release);
    }

    pub(crate) fn restore(&mut self, memory: &impl SharedMemory, image: &[AtomicU64]) {
        let head = memory.load(layout::RECEIVE.head(), Relaxed);
        *self = Self {
            ring: Consumer::new(layout::RECEIVE, head),
            read_bytes: memory.load(layout::READ_BYTES, Relaxed),
            read_datagrams: memory.load(layout::READ_DATAGRAMS, Relaxed),
            ..Self::default()
        };
        let offset = image[1].load(Relaxed) as usize;
        // An error stays, for `peek` to find.
        if image[0].load(Relaxed) == head
            && offset != 0
            && self.open_record(memory).is_ok()
            && let Some((Input::Datagram(datagram), record)) = &mut self.next
            && let Some(found) = payload_at(memory, *record, offset - PREFIX_BYTES)
        {
            (datagram.offset, datagram.len) = found;
        }
    }
}

/// The offset and length of the payload whose prefix is at `offset`, if `record` holds it whole.
#[inline]
fn payload_at(memory: &impl SharedMemory, record: Record, offset: usize) -> Option<(usize, usize)> {
    let left = (record.offset + record.body_bytes).checked_sub(offset + PREFIX_BYTES)?;
    let len = u32::from_be_bytes(memory.read_array(offset)) as usize;
    (len <= left).then_some((offset + PREFIX_BYTES, len))
}

fn first_datagram(memory: &impl SharedMemory, record: Record) -> Option<Datagram> {
    let after_origin = record.offset + Origin::BYTES;
    let group_bytes = if record.tag == GROUP_RUN_TAG {
        Mgid::BYTES
    } else {
        0
    };
    let (offset, len) = payload_at(memory, record, after_origin + group_bytes)?;
    let group = match group_bytes {
        0 => None,
        _ => Mgid::from_bytes(&memory.read_array::<{ Mgid::BYTES }>(after_origin)).ok(),
    };
    let origin = Origin::from_bytes(&memory.read_array::<{ Origin::BYTES }>(record.offset)).ok()?;
    Some(Datagram {
        from: origin.addr,
        sender: origin.id,
        group,
        offset,
        len,
    })
}

fn event(memory: &impl SharedMemory, record: Record) -> Option<Event> {
    let mut bytes = [0; EventRecord::BYTES];
    let bytes = bytes.get_mut(..record.body_bytes)?;
    memory.read(record.offset, bytes);
    EventRecord::from_bytes(bytes).ok().map(Event::from_record)
}
