//! Choosing the next message, and giving it its number.

use std::collections::VecDeque;

use rds_proto::datagram::{Fate, PING_PORT, PREFIX_BYTES, Refusal, SocketId};
use rds_proto::linux::PROBE_PORT;
use rds_sock::shared::SharedMemory;

use super::congestion::{OwnMap, PeerMap};
use super::log::{Log, NO_FLOW, OPENING};
use crate::host::{FlowId, Host};
use crate::limits::MAX_OWED_PROBE_ANSWERS;
use crate::store::saved::{LoggedMessage, Mark};
use crate::store::{Claim, StoreFull, StoreMemory};

/// What a connection's sending side works on.
pub(super) struct Sources<'a> {
    pub log: &'a mut Log,
    pub ready: &'a mut VecDeque<FlowId>,
    pub peer_map: &'a mut PeerMap,
    pub own_map: &'a OwnMap,
}

/// The messages that a connection owes of its own, which take turns with the flows' datagrams.
#[derive(Debug, Default)]
pub(super) struct Numbering {
    owed_answers: u32,
    wants_probe: bool,
}

impl Numbering {
    pub fn answer_probe(&mut self) {
        self.owed_answers = (self.owed_answers + 1).min(MAX_OWED_PROBE_ANSWERS);
    }

    /// The answer shows that the peer lives, and brings TCP's acknowledgement without its delay.
    pub fn probe(&mut self) {
        self.wants_probe = true;
    }

    pub fn has_work(&self, sources: &Sources<'_>) -> bool {
        self.wants_probe || self.owed_answers > 0 || !sources.ready.is_empty()
    }

    /// Gives the next message its number, and returns whether there was one.
    pub fn log_next<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
    ) -> Result<bool, StoreFull> {
        host.store.check_room(0, Claim::Ledger)?;
        let own = |source_port, destination_port| LoggedMessage {
            sequence: 0,
            flow: NO_FLOW,
            start: Mark::default(),
            payload_bytes: 0,
            source_port,
            destination_port,
        };
        let message = if sources.log.saved.next_sequence == OPENING {
            Some(own(PROBE_PORT, PING_PORT))
        } else if let Some(left) = self.owed_answers.checked_sub(1) {
            self.owed_answers = left;
            Some(own(PING_PORT, PROBE_PORT))
        } else {
            // A probe goes last, so that it hurries all that is before it.
            (self.take_datagram(sources, host)?).or_else(|| {
                std::mem::take(&mut self.wants_probe).then(|| own(PROBE_PORT, PING_PORT))
            })
        };
        message.inspect(|&message| sources.log.push(&mut host.store, message));
        Ok(message.is_some())
    }

    /// Takes a datagram from the next flow whose port is not congested.
    fn take_datagram<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
    ) -> Result<Option<LoggedMessage>, StoreFull> {
        while let Some(id) = sources.ready.pop_front() {
            let Some(flow) = host.flows.get_mut(id) else {
                continue;
            };
            let (start, port) = (flow.saved.next, flow.saved.destination.port());
            flow.in_line = flow.has_unsent();
            if !flow.in_line {
                continue;
            }
            if sources.peer_map.is_congested(port) {
                sources.peer_map.wait(port, id, &host.flows);
                host.counters.credit_waits += 1;
                continue;
            }
            if flow.next_pin() != SocketId::NONE {
                // A kernel's sockets have no ids. Its fate comes in order, after those of the others.
                if flow.saved.settled_count == start.count {
                    flow.in_line = false;
                    let fate = Fate::Refused(Refusal::NoSocketIds);
                    host.fail_to(id, start.count + 1, fate)
                        .inspect_err(|_| host.stir(id))?;
                    host.stir(id);
                } else {
                    sources.log.blocked_flows.push(id);
                }
                continue;
            }

            let Some(flow) = host.flows.change(id) else {
                continue;
            };
            let (bytes, _) = flow.next_batch(&host.store, 0);
            flow.pass(&host.store, bytes, 1, 0);
            self.wants_probe |=
                (start.position + 1..=flow.saved.next.position).contains(&flow.hurry_until);
            flow.in_line = flow.has_unsent();
            if flow.in_line {
                sources.ready.push_back(id);
            }
            return Ok(Some(LoggedMessage {
                sequence: 0,
                flow: id.0,
                start,
                payload_bytes: (bytes - PREFIX_BYTES as u64) as u32,
                source_port: flow.saved.source_port,
                destination_port: port,
            }));
        }
        Ok(None)
    }
}
