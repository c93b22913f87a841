//! The stored part of a session with a kernel: its two sequence numbers, and the messages that have
//! a number and no acknowledgement.

use rds_proto::codec::Field;
use rds_proto::datagram::PREFIX_BYTES;
use rds_sock::shared::SharedMemory;

use crate::host::{Flow, FlowId, Host};
use crate::limits::MAX_UNACKED_RUNS;
use crate::store::saved::{LoggedMessage, Mark, Saved, SavedKernel};
use crate::store::{Damage, RecordId, Store, StoreFull, StoreMemory};

/// No flow has this id. A logged message that names it is the session's own, and has no payload.
pub(super) const NO_FLOW: u64 = 0;

/// The number of a session's first message. The peer may remember higher ones from an earlier life of
/// ours, and would drop what is marked as sent again. So this one is a probe that is never so marked,
/// which resets the peer's count, and nothing follows until it is acknowledged.
pub(super) const OPENING: u64 = 1;

impl LoggedMessage {
    /// Where its datagram ends in its flow.
    fn end(&self) -> Mark {
        Mark {
            position: (self.start.position)
                .saturating_add(PREFIX_BYTES as u64 + u64::from(self.payload_bytes)),
            count: self.start.count.saturating_add(1),
        }
    }

    /// The flow that still has its bytes. If none does, it was cancelled, or expired.
    pub(super) fn holder<'a, M, R>(&self, host: &'a Host<M, R>) -> Option<&'a Flow> {
        let flow = host.flows.get(FlowId(self.flow))?;
        (flow.saved.queue.start() <= self.start.position).then_some(flow)
    }
}

#[derive(Debug)]
pub(super) struct Log {
    pub record: RecordId,
    pub saved: SavedKernel,
    /// Flows whose next datagram is to be refused, once those before it are settled.
    pub blocked_flows: Vec<FlowId>,
    /// As of the last commit.
    committed: Option<SavedKernel>,
}

impl Log {
    pub fn new(record: RecordId, saved: SavedKernel) -> Self {
        Self {
            record,
            saved,
            blocked_flows: Vec::new(),
            committed: None,
        }
    }

    pub fn save(&mut self, store: &mut Store<impl StoreMemory>) {
        if self.committed.replace(self.saved) != Some(self.saved) {
            store.put(self.record, &Saved::Kernel { kernel: self.saved });
        }
    }

    /// Whether the two sides have no number of each other's to remember.
    pub fn is_blank(&self) -> bool {
        (self.saved.next_sequence, self.saved.expected_sequence) == (OPENING, 0)
    }

    pub fn has_window(&self) -> bool {
        let is_opening = self.saved.next_sequence == OPENING + 1 && !self.saved.log.is_empty();
        !is_opening && self.saved.log.len() < MAX_UNACKED_RUNS * LoggedMessage::BYTES as u64
    }

    /// Gives a message its number. The caller has checked the store's room.
    pub fn push(&mut self, store: &mut Store<impl StoreMemory>, message: LoggedMessage) {
        let sequence = self.saved.next_sequence;
        self.saved.next_sequence = sequence.saturating_add(1);
        store.push(
            &mut self.saved.log,
            &LoggedMessage {
                sequence,
                ..message
            },
        );
    }

    /// Settles the messages before `position` in the log, as delivered.
    pub fn acknowledge<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        position: u64,
    ) {
        let mut cursor = self.saved.log.front();
        while cursor.position() < position
            && let Ok(message) = host
                .store
                .read_entry::<LoggedMessage>(&self.saved.log, &mut cursor)
        {
            if message.holder(host).is_some() {
                // With no refusal to report, it needs no room.
                let _ = host.settle(
                    FlowId(message.flow),
                    message.start.count,
                    message.end(),
                    None,
                );
            }
        }
        host.store.pop_to(&mut self.saved.log, cursor.position());
    }

    /// With no connection: drops what only a connection would clear, and is not worth making one for.
    pub fn drop_idle<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        let (mut cursor, mut position) = (self.saved.log.front(), self.saved.log.start());
        while position < self.saved.log.end()
            && let Ok(message) = host
                .store
                .read_entry::<LoggedMessage>(&self.saved.log, &mut cursor)
        {
            if message.holder(host).is_some() {
                break;
            }
            if message.sequence == OPENING {
                self.saved.next_sequence = OPENING;
            }
            position = cursor.position();
        }
        host.store.pop_to(&mut self.saved.log, position);
    }

    /// Reports all that was transmitted as unknown, so that it is not sent again.
    pub fn forget<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
    ) -> Result<(), StoreFull> {
        host.fail_transmitted(self.saved.peer)?;
        host.store.clear(&mut self.saved.log);
        Ok(())
    }

    /// Checks that a recovered log leads nowhere outside its flows.
    pub fn audit<M: StoreMemory, R: SharedMemory>(
        &self,
        host: &mut Host<M, R>,
    ) -> Result<(), Damage> {
        let mut cursor = self.saved.log.front();
        while cursor.position() < self.saved.log.end() {
            let message: LoggedMessage = host.store.read_entry(&self.saved.log, &mut cursor)?;
            let misfits = |flow: &Flow| {
                let (end, next) = (message.end(), flow.saved.next);
                end.position > next.position
                    || end.count > next.count
                    || message.start.count < flow.saved.settled_count
            };
            let is_ownerless = message.flow == NO_FLOW && message.payload_bytes > 0;
            if message.flow >= 1 << 62 || is_ownerless || message.holder(host).is_some_and(misfits)
            {
                return Err(Damage::Broken("a logged message does not fit its flow"));
            }
            host.flows.reserve_id(message.flow);
        }
        Ok(())
    }
}
