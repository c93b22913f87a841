//! The stored part of a session: the log of runs sent, refusals, and half-received datagrams.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use rds_proto::codec::Field;
use rds_proto::datagram::{Refusal, SocketId};
use rds_proto::session::{RunHeader, RunKind, run_span};
use rds_sock::shared::SharedMemory;

use super::Failure;
use crate::host::{FlowId, Flows, Host, push_live};
use crate::limits::{MAX_UNACKED_BYTES, MAX_UNACKED_RUNS};
use crate::store::saved::{LoggedRefusal, LoggedRun, Mark, Saved, SavedPartial, SavedSession};
use crate::store::{Claim, Cursor, RecordId, Store, StoreFull, StoreMemory};

/// No flow has this id, so a logged run that names it is void.
const NO_FLOW: u64 = 0;

#[derive(Debug)]
pub(super) struct Partial {
    pub record: RecordId,
    pub saved: SavedPartial,
    /// The credit that it holds on the present connection.
    pub credit: u64,
}

#[derive(Debug)]
pub(super) struct Stream {
    pub record: RecordId,
    pub saved: SavedSession,
    /// As of the last commit.
    committed: Option<SavedSession>,
    /// Flows that take turns to send a run.
    pub ready: VecDeque<FlowId>,
    /// The flow of the latest run.
    pub last_served: Option<FlowId>,
    /// By source port and destination port.
    pub partials: BTreeMap<(u16, u16), Partial>,
}

impl Stream {
    pub fn new(record: RecordId, saved: SavedSession) -> Self {
        Self {
            record,
            saved,
            committed: None,
            ready: VecDeque::new(),
            last_served: None,
            partials: BTreeMap::new(),
        }
    }

    pub fn peer(&self) -> IpAddr {
        self.saved.peer
    }

    /// Puts a flow at the end of the line, but ahead of one whose run has only just been cut.
    pub fn enlist(&mut self, id: FlowId, flows: &Flows) {
        let served = (self.ready).pop_back_if(|last| Some(*last) == self.last_served);
        push_live(&mut self.ready, id, |&flow| flows.get(flow).is_some());
        self.ready.extend(served);
    }

    pub fn save(&mut self, store: &mut Store<impl StoreMemory>) {
        if self.committed.replace(self.saved) != Some(self.saved) {
            store.put(
                self.record,
                &Saved::Session {
                    session: self.saved,
                },
            );
        }
    }

    /// Whether it keeps anything that only the peer can release: runs that are not acknowledged,
    /// refusals that are not confirmed, or half a datagram.
    pub fn has_loose_ends(&self) -> bool {
        !self.saved.log.is_empty() || !self.saved.refusals.is_empty() || !self.partials.is_empty()
    }

    /// Whether another run may be given an offset.
    pub fn has_window(&self) -> bool {
        self.saved.sent - self.saved.settled < MAX_UNACKED_BYTES
            && self.saved.log.len() < MAX_UNACKED_RUNS * LoggedRun::BYTES as u64
    }

    /// Gives a run its offset. The caller has checked the store's room.
    pub fn log(&mut self, store: &mut Store<impl StoreMemory>, run: &LoggedRun) {
        store.push(&mut self.saved.log, run);
        self.saved.sent += run_span(run.header.body_bytes);
    }

    /// Has the peer drop the fragments that it has of a withdrawn datagram. If the destination port
    /// is a group's, its members are told of a gap.
    pub fn log_withdrawal(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        source_port: u16,
        destination_port: u16,
    ) -> Result<(), StoreFull> {
        store.check_room(0, Claim::Ledger)?;
        let header = RunHeader {
            kind: RunKind::Next,
            source_port,
            destination_port,
            body_bytes: 0,
            datagram_bytes: 0,
            source: SocketId::NONE,
            pin: SocketId::NONE,
        };
        self.log(
            store,
            &LoggedRun {
                header,
                flow: NO_FLOW,
                start: Mark::default(),
                datagrams: 0,
            },
        );
        Ok(())
    }

    /// The place in the log of the run that starts at `offset`, if one does, or the log ends there.
    pub fn find(&self, store: &Store<impl StoreMemory>, offset: u64) -> Option<Cursor> {
        let (mut cursor, mut at) = (self.saved.log.front(), self.saved.settled);
        while at < offset {
            at += run_span(
                store
                    .read_entry::<LoggedRun>(&self.saved.log, &mut cursor)
                    .ok()?
                    .header
                    .body_bytes,
            );
        }
        (at == offset).then_some(cursor)
    }

    /// Settles the runs up to `offset`: the last as `refusal` says, and the others as delivered.
    pub fn acknowledge<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        offset: u64,
        refusal: Option<Refusal>,
    ) -> Result<(), Failure> {
        while self.saved.settled < offset {
            let mut cursor = self.saved.log.front();
            let run: LoggedRun = host.store.read_entry(&self.saved.log, &mut cursor)?;
            let end = self.saved.settled + run_span(run.header.body_bytes);
            if end > offset {
                return Err(Failure::Protocol("it acknowledged part of a run"));
            }
            let id = FlowId(run.flow);
            if run.datagrams > 0 && host.flows.get(id).is_some_and(|flow| flow.holds(&run)) {
                let after = Mark {
                    position: run.start.position + u64::from(run.header.body_bytes),
                    count: run.start.count + u64::from(run.datagrams),
                };
                host.settle(
                    id,
                    run.start.count,
                    after,
                    refusal.filter(|_| end == offset),
                )?;
            }
            host.store.pop_to(&mut self.saved.log, cursor.position());
            self.saved.settled = end;
        }
        Ok(())
    }

    /// Forgets the refusals up to `offset`, which the peer has stored, but none from `unsent` on.
    pub fn confirm_refusals(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        offset: u64,
        unsent: Cursor,
    ) {
        while self.saved.refusals.start() < unsent.position() {
            let mut cursor = self.saved.refusals.front();
            match store.read_entry::<LoggedRefusal>(&self.saved.refusals, &mut cursor) {
                Ok(refusal) if refusal.offset <= offset => {
                    store.pop_to(&mut self.saved.refusals, cursor.position())
                }
                _ => break,
            }
        }
    }

    /// Drops a half-received datagram, if there is one, and returns the credit that it held.
    pub fn drop_partial(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        ports: (u16, u16),
    ) -> Option<u64> {
        let mut partial = self.partials.remove(&ports)?;
        store.clear(&mut partial.saved.bytes);
        store.erase(partial.record);
        Some(partial.credit)
    }

    /// Starts both directions again from offset zero, with a peer that knows nothing of them.
    pub fn reset<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
    ) -> Result<(), StoreFull> {
        if self.saved.sent > 0 {
            host.fail_transmitted(self.peer())?;
        }
        host.store.clear(&mut self.saved.log);
        host.store.clear(&mut self.saved.refusals);
        while let Some(&ports) = self.partials.keys().next() {
            self.drop_partial(&mut host.store, ports);
        }
        (self.saved.settled, self.saved.sent, self.saved.received) = (0, 0, 0);
        Ok(())
    }
}
