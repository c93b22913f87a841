//! Sending: writing the numbered messages out, as a stream or as fragments, until they are acknowledged.

use std::collections::VecDeque;

use rds_proto::codec::{Field, Writer};
use rds_proto::datagram::PREFIX_BYTES;
use rds_proto::linux::{FRAGMENT_BYTES, Header, MAP_BYTES};
use rds_sock::shared::SharedMemory;

use super::congestion::OwnMap;
use super::log::{Log, NO_FLOW, OPENING};
use super::numbering::{Numbering, Sources};
use crate::host::{FlowId, Host};
use crate::limits::MAX_UNACKED_KERNEL_BYTES;
use crate::store::saved::LoggedMessage;
use crate::store::{Cursor, StoreFull, StoreMemory};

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

/// A message that has been written whole.
#[derive(Clone, Copy, Debug)]
struct Written {
    sequence: u64,
    /// What `written_bytes` was after it.
    end: u64,
    /// The end of its entry in the log.
    log_position: u64,
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// At the first logged message that this connection has not begun.
    log_cursor: Cursor,
    /// The messages up to here in the log may have gone out on an earlier connection.
    resend_until: u64,
    /// Of the message that was last begun.
    header: Header,
    rest: Option<Rest>,
    kept: Vec<u8>,
    map_version: Option<u64>,
    /// Only of what the peer will acknowledge: over InfiniBand, that is no map.
    written_bytes: u64,
    acknowledged_bytes: u64,
    unacknowledged: VecDeque<Written>,
    has_settled_any: bool,
    /// What the last fragment acknowledged.
    told_acknowledgement: u64,
    pub numbering: Numbering,
}

impl Outbound {
    pub fn new(log: &Log) -> Self {
        Self {
            log_cursor: log.saved.log.front(),
            resend_until: log.saved.log.end(),
            header: Header::default(),
            rest: None,
            kept: Vec::new(),
            map_version: None,
            written_bytes: 0,
            acknowledged_bytes: 0,
            unacknowledged: VecDeque::new(),
            has_settled_any: false,
            told_acknowledgement: 0,
            numbering: Numbering::default(),
        }
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub fn has_settled_any(&self) -> bool {
        self.has_settled_any
    }

    /// The peer's TCP has this much of the stream.
    pub fn acknowledge<M: StoreMemory, R: SharedMemory>(
        &mut self,
        log: &mut Log,
        host: &mut Host<M, R>,
        bytes: u64,
    ) {
        self.acknowledged_bytes = bytes.clamp(self.acknowledged_bytes, self.written_bytes);
        let whole =
            (self.unacknowledged).partition_point(|message| message.end <= self.acknowledged_bytes);
        if let Some(last) = self.unacknowledged.drain(..whole).next_back() {
            log.acknowledge(host, last.log_position);
            self.has_settled_any = true;
        }
    }

    /// The peer has had every message up to `sequence`.
    pub fn acknowledge_sequence<M: StoreMemory, R: SharedMemory>(
        &mut self,
        log: &mut Log,
        host: &mut Host<M, R>,
        sequence: u64,
    ) {
        let whole = (self.unacknowledged).partition_point(|message| message.sequence <= sequence);
        // A number that we have not given out is about an earlier life of ours.
        if whole > 0 && sequence < log.saved.next_sequence {
            self.acknowledge(log, host, self.unacknowledged[whole - 1].end);
        }
    }

    /// The kernel obeys a map only when its own sockets send, and what we have written cannot be
    /// taken back. So little is written ahead, and a map or another flow never waits long.
    fn has_window(&self, log: &Log) -> bool {
        log.has_window() && self.written_bytes - self.acknowledged_bytes < MAX_UNACKED_KERNEL_BYTES
    }

    /// Whether a write is likely to find something. `acknowledgement` is as for `write_fragment`.
    pub fn has_work(&self, sources: &Sources<'_>, acknowledgement: u64) -> bool {
        self.rest.is_some()
            || self.told_acknowledgement != acknowledgement
            || self.map_version != Some(sources.own_map.version)
            || self.log_cursor.position() < sources.log.saved.log.end()
            || (self.numbering.has_work(sources) && self.has_window(sources.log))
    }

    /// Fills `buffer` with as much of the stream as there is, and returns how much that was.
    pub fn write_stream<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
        buffer: &mut [u8],
    ) -> usize {
        let mut out = Writer::new(buffer);
        loop {
            let before = out.written();
            match self.rest {
                Some(rest) if out.room() > 0 => {
                    self.write_rest(rest, sources.own_map, host, &mut out)
                }
                None if out.room() >= Header::BYTES => {
                    if !self.begin(sources, host) {
                        return before;
                    }
                    out.put(&self.header);
                }
                _ => return before,
            }
            self.count_written(out.written() - before);
        }
    }

    /// Writes one SEND, which also acknowledges the peer's messages up to `acknowledgement`. Returns its
    /// length, or 0 if there is nothing to say.
    pub fn write_fragment<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
        acknowledgement: u64,
        buffer: &mut [u8],
    ) -> usize {
        let is_news =
            std::mem::replace(&mut self.told_acknowledgement, acknowledgement) != acknowledgement;
        let mut header = if self.rest.is_some() || self.begin(sources, host) {
            self.header
        } else if is_news {
            Header::default()
        } else {
            return 0;
        };
        let is_numbered = header.sequence != 0;
        header.acknowledged = acknowledgement;
        // Linux has no timer for acknowledgements. It sends one at a time, so asking costs little.
        header.flags |= if is_numbered { Header::ACK_REQUIRED } else { 0 };
        let mut out = Writer::new(&mut buffer[..Header::BYTES + FRAGMENT_BYTES]);
        out.put(&header.sealed());
        if let Some(rest) = self.rest {
            self.write_rest(rest, sources.own_map, host, &mut out);
        }
        if is_numbered {
            self.count_written(out.written());
        }
        out.written()
    }

    fn count_written(&mut self, bytes: usize) {
        self.written_bytes += bytes as u64;
        if let Some(Rest::Payload { left: 0, .. } | Rest::Kept { left: 0 }) = self.rest {
            self.rest = None;
            self.unacknowledged.push_back(Written {
                sequence: self.header.sequence,
                end: self.written_bytes,
                log_position: self.log_cursor.position(),
            });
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
    fn begin<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
    ) -> bool {
        if self.map_version.replace(sources.own_map.version) != Some(sources.own_map.version) {
            self.header = Header::of_map();
            self.rest = Some(Rest::Map { offset: 0 });
            host.counters.linux_maps_sent += 1;
            return true;
        }
        let Some((message, cursor)) = self.next_message(sources, host) else {
            return false;
        };
        let is_resent =
            self.log_cursor.position() <= self.resend_until && message.sequence != OPENING;
        self.header = Header {
            flags: if is_resent { Header::RETRANSMITTED } else { 0 },
            ..Header::of_message(
                message.sequence,
                message.source_port,
                message.destination_port,
                message.payload_bytes,
            )
        };
        host.counters.linux_messages_sent += 1;
        host.counters.linux_messages_resent += u64::from(is_resent);
        self.rest = Some(Rest::Payload {
            flow: FlowId(message.flow),
            cursor,
            left: message.payload_bytes as usize,
        });
        true
    }

    /// The next in the log that has not been withdrawn, or a new one, and where its payload is.
    fn next_message<M: StoreMemory, R: SharedMemory>(
        &mut self,
        sources: &mut Sources<'_>,
        host: &mut Host<M, R>,
    ) -> Option<(LoggedMessage, Cursor)> {
        loop {
            if self.log_cursor.position() == sources.log.saved.log.end() {
                let has_more = self.has_window(sources.log)
                    && (self.numbering.log_next(sources, host)).unwrap_or_else(|StoreFull| {
                        host.note_store_full();
                        false
                    });
                if !has_more {
                    return None;
                }
            }
            let queue = sources.log.saved.log;
            let message: LoggedMessage =
                host.store.read_entry(&queue, &mut self.log_cursor).ok()?;
            if let Some(flow) = message.holder(host) {
                let mut cursor = flow.saved.queue.front();
                let payload = message.start.position + PREFIX_BYTES as u64;
                host.store.seek(&flow.saved.queue, &mut cursor, payload);
                return Some((message, cursor));
            }
            if message.flow == NO_FLOW {
                return Some((message, Cursor::default()));
            }
            // Its number stays unused, and its entry goes with the one before it.
            match self.unacknowledged.back_mut() {
                Some(last) => last.log_position = self.log_cursor.position(),
                None => sources.log.acknowledge(host, self.log_cursor.position()),
            }
        }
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
