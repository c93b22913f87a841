//! Writing: bytes wait in a connection's outbox until a flush, and until the kernel takes them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::mem;
use std::net::Shutdown;
use std::time::Duration;

use rds_proto::local::capture::Form;

use super::TcpHca;
use super::connection::{Connection, Protection, State};
use super::lookup::Question;
use super::wire::Frame;
use crate::limits::{
    FIRST_ACK_CHECK, MAX_ACK_CHECK, RAW_MESSAGE_BYTES, SEND_POOL_BYTES, TCP_MESSAGE_BYTES,
    TURN_BYTES,
};
use crate::link::sys;
use crate::tap::Direction;
use crate::{ChannelId, CloseReason, Event, SendStatus, Time};

/// The raw channels with bytes in flight. The kernel announces no acknowledgement, so it is asked.
#[derive(Debug, Default)]
pub struct Unacknowledged {
    pub channels: BTreeSet<ChannelId>,
    checked_at: Time,
    interval: Duration,
}

impl Unacknowledged {
    pub fn next_deadline(&self) -> Option<Time> {
        (!self.channels.is_empty()).then(|| self.checked_at + self.interval)
    }
}

impl TcpHca {
    pub(super) fn append(&mut self, id: ChannelId, write: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.table.all.get_mut(&id) {
            let before = self.outboxes.provide(&mut connection.outbox).len();
            write(connection);
            self.outbox_bytes += connection.outbox.len() - before;
            self.table.queue_writer(id);
        }
    }

    pub(super) fn put(&mut self, id: ChannelId, frame: Frame<'_>) {
        self.append(id, |connection| connection.put(frame));
    }

    /// Asks for what the connection was dialled for.
    pub(super) fn put_opening(&mut self, id: ChannelId) {
        self.append(id, |connection| {
            if let Some(request) = connection.request.take() {
                connection.put(Frame::Request(request.service, &request.private_data));
            } else if let Some(&Question { service, data, .. }) = connection.question.as_deref() {
                connection.put(Frame::Lookup(service, &data));
            }
        });
    }

    pub(super) fn fill_outbox(
        &mut self,
        now: Time,
        id: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let connection = self.table.in_state(id, State::Open);
        let Some(connection) = connection.filter(|connection| connection.failure.is_none()) else {
            return SendStatus::Blocked;
        };
        if let Protection::Sealed(cipher) = &mut connection.protection {
            self.counters.rekeys += u64::from(cipher.rekey_if_due(now));
        }
        let lent = match connection.is_raw {
            true => &mut self.draft[..RAW_MESSAGE_BYTES],
            false => &mut self.draft[..TCP_MESSAGE_BYTES],
        };
        let status = loop {
            let waiting = connection.outbox.len();
            if waiting >= TURN_BYTES || (waiting > 0 && self.outbox_bytes >= SEND_POOL_BYTES) {
                connection.owes_writable = true;
                break SendStatus::Blocked;
            }
            let length = fill(lent);
            if length == 0 {
                break SendStatus::Drained;
            }
            let outbox = self.outboxes.provide(&mut connection.outbox);
            let (peer, message) = (connection.peer, &lent[..length]);
            if connection.is_raw {
                outbox.extend_from_slice(message);
                let start = connection.bytes_written + (waiting - connection.outbox_sent) as u64;
                self.tap.stream(Direction::Out, peer, id, start, message);
            } else {
                connection.put(Frame::Message(message));
                let form = Form::TcpMessage {
                    channel: id.number(),
                };
                self.tap.message(Direction::Out, peer, form, message);
            }
            self.outbox_bytes += connection.outbox.len() - waiting;
        };
        if !connection.outbox.is_empty() {
            self.table.queue_writer(id);
        }
        status
    }

    /// Does what a flush owes one connection.
    pub(super) fn transmit(&mut self, now: Time, id: ChannelId) {
        match self.table.all.get(&id).map(|connection| connection.state) {
            None | Some(State::Dialling | State::Ended) => {}
            Some(State::Undialled) => self.dial(now, id),
            Some(State::Leaving) => {
                self.write(now, id);
                let connection = &self.table.all[&id];
                if connection.is_raw && connection.failure.is_some() {
                    self.remove(id);
                } else if connection.outbox.is_empty() {
                    let _ = connection.socket.shutdown(Shutdown::Write);
                    self.table.queue_reader(id);
                }
            }
            Some(_) => self.write(now, id),
        }
    }

    fn write(&mut self, now: Time, id: ChannelId) {
        let Some(connection) = self.table.all.get_mut(&id) else {
            return;
        };
        let mut failure = None;
        let before = connection.bytes_written;
        while connection.writable && connection.outbox_sent < connection.outbox.len() {
            let unsent = &connection.outbox[connection.outbox_sent..];
            match (connection.socket).send_with_flags(unsent, libc::MSG_NOSIGNAL) {
                Ok(count) => {
                    connection.outbox_sent += count;
                    connection.bytes_written += count as u64;
                }
                Err(error) => {
                    connection.writable = false;
                    failure = Some(error.kind()).filter(|&kind| kind != ErrorKind::WouldBlock);
                }
            }
        }
        self.counters.bytes_sent += connection.bytes_written - before;
        let is_open = connection.state == State::Open;
        if is_open && connection.is_raw && connection.bytes_written > before {
            if self.unacknowledged.channels.is_empty() {
                self.unacknowledged.checked_at = now;
            }
            self.unacknowledged.channels.insert(id);
            self.unacknowledged.interval = FIRST_ACK_CHECK;
        }
        if let Some(kind) = failure {
            self.fail(id, CloseReason::Io(kind));
        } else if connection.outbox_sent == connection.outbox.len() {
            self.outbox_bytes -= mem::take(&mut connection.outbox_sent);
            self.outboxes.reclaim(&mut connection.outbox);
            if mem::take(&mut connection.owes_writable) {
                self.tell(id, Event::Writable(id));
            }
        }
    }

    /// Asks about every channel with bytes in flight, unless that was done a moment ago.
    pub(super) fn check_acknowledgements(&mut self, now: Time) {
        let waiting = &mut self.unacknowledged;
        if waiting.channels.is_empty() || now - waiting.checked_at < FIRST_ACK_CHECK {
            return;
        }
        if now - waiting.checked_at >= waiting.interval {
            waiting.interval = (2 * waiting.interval).min(MAX_ACK_CHECK);
        }
        waiting.checked_at = now;
        let mut from = ChannelId(0);
        while let Some(&id) = self.unacknowledged.channels.range(from..).next() {
            self.update_acknowledged(id);
            from = ChannelId(id.0 + 1);
        }
    }

    pub(super) fn update_acknowledged(&mut self, id: ChannelId) {
        let is_waiting = self.unacknowledged.channels.contains(&id);
        let Some(connection) = self.table.all.get_mut(&id).filter(|_| is_waiting) else {
            return;
        };
        // The kernel keeps this figure after a reset.
        let Ok(in_flight) = sys::queued_bytes(&connection.socket) else {
            return;
        };
        if in_flight == 0 {
            self.unacknowledged.channels.remove(&id);
        }
        let acknowledged = connection.bytes_written.saturating_sub(in_flight as u64);
        if acknowledged > connection.bytes_acknowledged {
            connection.bytes_acknowledged = acknowledged;
            self.unacknowledged.interval = FIRST_ACK_CHECK;
            self.tell(id, Event::Acknowledged(id, acknowledged));
        }
    }
}
