//! Copying datagrams from a send ring to their flows: the only work that goes datagram by datagram.

use rds_proto::codec::Field;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, PREFIX_BYTES, SocketId};
use rds_proto::local::record::{SendTag, Terms};
use rds_sock::shared::{Consumer, Record, SharedMemory};

use super::intake::{RECORD_WORK_BYTES, Stop, corrupt};
use super::{Flow, FlowId, Host};
use crate::limits::TURN_BYTES;
use crate::store::{Claim, Store, StoreMemory};

/// The routes of the ring being drained that have passed every check, and whose flows are in line.
/// A socket that sends to many hosts in turn then pays for those once a turn, not once a datagram.
#[derive(Debug, Default)]
pub(super) struct OpenRoutes {
    flows: Vec<Option<FlowId>>,
    used: Vec<u16>,
}

impl OpenRoutes {
    pub fn insert(&mut self, route: u16, flow: FlowId) {
        let index = usize::from(route);
        if self.flows.len() <= index {
            self.flows.resize(index + 1, None);
        }
        if self.flows[index].replace(flow).is_none() {
            self.used.push(route);
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        for route in self.used.drain(..) {
            self.flows[usize::from(route)] = None;
        }
    }

    /// A datagram on terms may need its flow's timer set, so it has none.
    #[inline]
    fn flow_of(&self, record: Record) -> Option<FlowId> {
        match SendTag::from_bits(record.tag) {
            Ok(SendTag::Datagram { route }) => *self.flows.get(usize::from(route))?,
            _ => None,
        }
    }
}

/// A datagram's terms, and its payload's offset and length.
#[inline]
pub(super) fn open_datagram(
    memory: &impl SharedMemory,
    record: Record,
) -> Result<(Terms, usize, usize), Stop> {
    let on_terms = matches!(
        SendTag::from_bits(record.tag),
        Ok(SendTag::DatagramOnTerms { .. })
    );
    let terms_bytes = if on_terms { Terms::BYTES } else { 0 };
    let len = record.body_bytes.wrapping_sub(terms_bytes);
    if len > MAX_DATAGRAM_BYTES {
        return Err(corrupt("datagram length", record.body_bytes as u64));
    }
    let terms = if on_terms {
        Terms::from_bytes(&memory.read_array::<{ Terms::BYTES }>(record.offset))?
    } else {
        Terms::NONE
    };
    Ok((terms, record.offset + terms_bytes, len))
}

#[inline]
fn copy_datagram(memory: &impl SharedMemory, payload: usize, into: &mut [u8]) {
    let (prefix, room) = into.split_at_mut(PREFIX_BYTES);
    prefix.copy_from_slice(&(room.len() as u32).to_be_bytes());
    memory.read(payload, room);
}

/// A send ring, and how much more of it this turn may take.
struct Drain<'a, R> {
    ring: &'a mut Consumer,
    memory: &'a R,
    budget: u64,
}

impl<R: SharedMemory> Drain<'_, R> {
    /// Moves past `record`, and returns the next if there is budget for it. An error stays in the ring.
    #[inline]
    fn pass(&mut self, record: Record) -> Option<Record> {
        self.ring.advance(record);
        self.budget = (self.budget).saturating_sub(record.body_bytes as u64 + RECORD_WORK_BYTES);
        (self.ring.peek(self.memory).ok()?).filter(|_| self.budget > 0)
    }

    /// Takes `record`, and returns the next.
    #[inline(never)]
    fn take_one(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        flow: &mut Flow,
        record: Record,
        claim: Claim,
    ) -> Result<Option<Record>, Stop> {
        let (terms, payload, len) = open_datagram(self.memory, record)?;
        flow.prepare(store, (PREFIX_BYTES + len) as u64, terms, claim)?;
        let queue = &mut flow.saved.queue;
        if let Some(piece) = store.append_piece(queue, PREFIX_BYTES + len) {
            copy_datagram(self.memory, payload, piece);
        } else {
            store.append(queue, &(len as u32).to_be_bytes());
            store.append_with(queue, len, |done, piece| {
                self.memory.read(payload + done, piece)
            });
        }
        flow.saved.accepted_count += 1;
        Ok(self.pass(record))
    }

    /// Takes `first`, which has no terms, and those after it with its tag, while they fit in the
    /// flow's last chunk. Returns the next.
    #[inline(always)]
    fn fill_chunk(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        flow: &mut Flow,
        first: Record,
    ) -> Option<Record> {
        let (mut next, mut count) = (Some(first), 0);
        store.append_to_slack(&mut flow.saved.queue, |slack| {
            let mut filled = 0;
            while let Some(record) = next.filter(|record| record.tag == first.tag)
                && let Some(into) = slack[filled..].get_mut(..PREFIX_BYTES + record.body_bytes)
            {
                copy_datagram(self.memory, record.offset, into);
                filled += into.len();
                count += 1;
                next = self.pass(record);
            }
            filled
        });
        flow.saved.accepted_count += count;
        next
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Copies `first` to `flow`, and goes on while the records have its tag or are on open routes.
    pub(super) fn take_datagrams(
        &mut self,
        id: SocketId,
        flow: FlowId,
        first: Record,
        claim: Claim,
        budget: &mut u64,
    ) -> Result<(), Stop> {
        let socket = self.sockets.get_mut(&id).ok_or(Stop::Empty)?;
        let rings = socket.rings.as_mut().ok_or(Stop::Empty)?;
        // The caller checks the quotas between calls, so this bounds how far they can be passed.
        let allowed = TURN_BYTES.min(*budget);
        let mut drain = Drain {
            ring: &mut rings.send,
            memory: &rings.memory,
            budget: allowed,
        };
        let flow_of = |record: Record| {
            (self.open_routes.flow_of(record)).or((record.tag == first.tag).then_some(flow))
        };
        let (mut next, mut outcome) = (Some(first), Ok(()));
        while let Some(record) = next
            && let Some(flow) = flow_of(record).and_then(|flow| self.flows.change(flow))
        {
            let (end, count) = (flow.saved.queue.end(), flow.saved.accepted_count);
            if matches!(SendTag::from_bits(record.tag), Ok(SendTag::Datagram { .. }))
                && flow.has_no_segments()
                && (PREFIX_BYTES + record.body_bytes) as u64 <= flow.saved.queue.slack()
            {
                next = drain.fill_chunk(&mut self.store, flow, record);
            } else {
                let segments_end = flow.saved.segments.end();
                match drain.take_one(&mut self.store, flow, record, claim) {
                    Ok(after) => next = after,
                    Err(stop) => (next, outcome) = (None, Err(stop)),
                }
                socket.segment_bytes += flow.saved.segments.end() - segments_end;
            }
            let datagrams = flow.saved.accepted_count - count;
            socket.saved.accepted_bytes += flow.saved.queue.end() - end;
            socket.saved.accepted_datagrams += datagrams;
            self.counters.datagrams_accepted += datagrams;
        }
        *budget -= allowed - drain.budget;
        outcome
    }
}
