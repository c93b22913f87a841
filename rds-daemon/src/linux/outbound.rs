//! Sending: numbering the flows' datagrams in turn, and writing them into the stream.

use std::collections::VecDeque;

use rds_proto::codec::{Field, Writer};
use rds_proto::datagram::{Fate, PING_PORT, PREFIX_BYTES, Refusal, SocketId};
use rds_proto::linux::{Header, MAP_BYTES, PROBE_PORT};
use rds_sock::shared::SharedMemory;

use super::congestion::{OwnMap, PeerMap};
use super::log::{Log, NO_FLOW, OPENING};
use crate::host::{FlowId, Host};
use crate::limits::{MAX_OWED_PROBE_ANSWERS, MAX_UNACKED_KERNEL_BYTES};
use crate::store::saved::{LoggedMessage, Mark};
use crate::store::{Claim, Cursor, StoreFull, StoreMemory};

/// What follows the header that was last written.
#[derive(Clone, Copy, Debug)]
enum Rest {
    Map {
        offset: usize,
    },
    /// In its flow, which cannot change within one send.
    Payload {
        flow: FlowId,
        cursor: Cursor,
        left: usize,
    },
    /// The last `left` bytes of `Outbound::kept`.
    Kept {
        left: usize,
    },
}

/// What a connection's sending side works on.
pub(super) struct Sources<'a> {
    pub log: &'a mut Log,
    pub ready: &'a mut VecDeque<FlowId>,
    pub peer_map: &'a mut PeerMap,
    pub own_map: &'a OwnMap,
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// At the first logged message that this connection has not begun.
    log_cursor: Cursor,
    /// The messages up to here in the log may have gone out on an earlier connection.
    resend_until: u64,
    rest: Option<Rest>,
    kept: Vec<u8>,
    map_version: Option<u64>,
    written_bytes: u64,
    acknowledged_bytes: u64,
    /// The end of each message in the stream, with the end of its entry in the log.
    unacknowledged: VecDeque<(u64, u64)>,
    has_settled_any: bool,
    owed_answers: u32,
    wants_probe: bool,
}

impl Outbound {
    pub fn new(log: &Log) -> Self {
        Self {
            log_cursor: log.saved.log.front(),
            resend_until: log.saved.log.end(),
            rest: None,
            kept: Vec::new(),
            map_version: None,
            written_bytes: 0,
            acknowledged_bytes: 0,
            unacknowledged: VecDeque::new(),
            has_settled_any: false,
            owed_answers: 0,
            wants_probe: false,
        }
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub fn has_settled_any(&self) -> bool {
        self.has_settled_any
    }

    pub fn answer_probe(&mut self) {
        self.owed_answers = (self.owed_answers + 1).min(MAX_OWED_PROBE_ANSWERS);
    }

    /// The answer shows that the peer lives, and brings TCP's acknowledgement without its delay.
    pub fn probe(&mut self) {
        self.wants_probe = true;
    }

    /// The peer's TCP has this much of the stream.
    pub fn acknowledge<M: StoreMemory, R: SharedMemory>(
        &mut self,
        log: &mut Log,
        host: &mut Host<M, R>,
        bytes: u64,
    ) {
        self.acknowledged_bytes = bytes.clamp(self.acknowledged_bytes, self.written_bytes);
        let whole = self
            .unacknowledged
            .partition_point(|&(end, _)| end <= self.acknowledged_bytes);
        if let Some((_, position)) = self.unacknowledged.drain(..whole).next_back() {
            log.acknowledge(host, position);
            self.has_settled_any = true;
        }
    }

    /// The kernel obeys a map only when its own sockets send, and what we have written cannot be
    /// taken back. So little is written ahead, and a map or another flow never waits long.
    fn has_window(&self, log: &Log) -> bool {
        log.has_window() && self.written_bytes - self.acknowledged_bytes < MAX_UNACKED_KERNEL_BYTES
    }

    /// Whether `write` is likely to find something.
    pub fn has_work(&self, sources: &Sources<'_>) -> bool {
        let has_new = self.wants_probe || self.owed_answers > 0 || !sources.ready.is_empty();
        self.rest.is_some()
            || self.map_version != Some(sources.own_map.version)
            || self.log_cursor.position() < sources.log.saved.log.end()
            || (has_new && self.has_window(sources.log))
    }

    /// Fills `out` with as much of the stream as there is.
    pub fn write<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
        out: &mut Writer<'_>,
    ) {
        loop {
            let before = out.written();
            match self.rest {
                Some(rest) if out.room() > 0 => self.write_rest(rest, sources.own_map, host, out),
                None if out.room() >= Header::BYTES => {
                    if !self.write_header(sources, host, out) {
                        return;
                    }
                }
                _ => return,
            }
            self.written_bytes += (out.written() - before) as u64;
            if let Some(Rest::Payload { left: 0, .. } | Rest::Kept { left: 0 }) = self.rest {
                self.rest = None;
                self.unacknowledged
                    .push_back((self.written_bytes, self.log_cursor.position()));
            }
        }
    }

    fn write_rest<M: StoreMemory, R: SharedMemory>(
        &mut self,
        rest: Rest,
        own_map: &OwnMap,
        host: &Host<M, R>,
        out: &mut Writer<'_>,
    ) {
        self.rest = match rest {
            // If the map changes meanwhile, another follows this one.
            Rest::Map { offset } => {
                let len = (MAP_BYTES - offset).min(out.room());
                own_map.write(offset, out.claim(len));
                Some(Rest::Map {
                    offset: offset + len,
                })
                .filter(|_| offset + len < MAP_BYTES)
            }
            Rest::Payload {
                flow,
                mut cursor,
                left,
            } => {
                let len = left.min(out.room());
                read_payload(host, flow, &mut cursor, out.claim(len));
                Some(Rest::Payload {
                    flow,
                    cursor,
                    left: left - len,
                })
            }
            Rest::Kept { left } => {
                let len = left.min(out.room());
                out.claim(len)
                    .copy_from_slice(&self.kept[self.kept.len() - left..][..len]);
                Some(Rest::Kept { left: left - len })
            }
        };
    }

    /// After a send: copies the rest of a datagram that is half written, since it may be cancelled
    /// before the next. A stream cannot drop half a message, and closing it would lose what is unread.
    pub fn keep_rest<M: StoreMemory, R: SharedMemory>(&mut self, host: &Host<M, R>) {
        if let Some(Rest::Payload {
            flow,
            mut cursor,
            left,
        }) = self.rest
        {
            self.kept.resize(left, 0);
            read_payload(host, flow, &mut cursor, &mut self.kept);
            self.rest = Some(Rest::Kept { left });
        }
    }

    /// Gives back the memory of a large message, unless one is being written.
    pub fn shrink(&mut self) {
        if self.rest.is_none() {
            self.kept = Vec::new();
        }
    }

    /// Begins whatever is next, and returns whether there was anything.
    fn write_header<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
        out: &mut Writer<'_>,
    ) -> bool {
        if self.map_version.replace(sources.own_map.version) != Some(sources.own_map.version) {
            out.put(&Header::of_map());
            self.rest = Some(Rest::Map { offset: 0 });
            host.counters.linux_maps_sent += 1;
            return true;
        }
        if self.log_cursor.position() == sources.log.saved.log.end() {
            match self.log_next(sources, host) {
                Ok(true) => {}
                Ok(false) => return false,
                Err(StoreFull) => {
                    host.note_store_full();
                    return false;
                }
            }
        }
        let queue = sources.log.saved.log;
        let may_be_resent = self.log_cursor.position() < self.resend_until;
        let Ok(message) = host
            .store
            .read_entry::<LoggedMessage>(&queue, &mut self.log_cursor)
        else {
            return false;
        };
        let mut cursor = Cursor::default();
        if let Some(flow) = message.holder(host) {
            cursor = flow.saved.queue.front();
            host.store.seek(
                &flow.saved.queue,
                &mut cursor,
                message.start.position + PREFIX_BYTES as u64,
            );
        } else if message.flow != NO_FLOW {
            // It was withdrawn, and its number stays unused. The next acknowledgement frees its entry.
            self.unacknowledged
                .push_back((self.written_bytes, self.log_cursor.position()));
            return true;
        }
        let header = Header::of_message(
            message.sequence,
            message.source_port,
            message.destination_port,
            message.payload_bytes,
        );
        let is_resent = may_be_resent && message.sequence != OPENING;
        let flags = if is_resent { Header::RETRANSMITTED } else { 0 };
        out.put(&Header { flags, ..header });
        host.counters.linux_messages_sent += 1;
        host.counters.linux_messages_resent += u64::from(is_resent);
        let left = message.payload_bytes as usize;
        self.rest = Some(Rest::Payload {
            flow: FlowId(message.flow),
            cursor,
            left,
        });
        true
    }

    /// Gives the next message its number, and returns whether there was one.
    fn log_next<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
    ) -> Result<bool, StoreFull> {
        if !self.has_window(sources.log) {
            return Ok(false);
        }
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

fn read_payload<M: StoreMemory, R: SharedMemory>(
    host: &Host<M, R>,
    flow: FlowId,
    cursor: &mut Cursor,
    into: &mut [u8],
) {
    if let Some(flow) = host.flows.get(flow) {
        host.store.read(&flow.saved.queue, cursor, into);
    }
}
