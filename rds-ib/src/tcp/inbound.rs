//! Reading: one connection at a time into one buffer, which messages are lent from.

use std::io::{ErrorKind, Read};
use std::mem;
use std::ops::Range;

use rds_proto::local::capture::Form;
use rds_proto::roce::TAG_BYTES;

use super::TcpHca;
use super::connection::{Protection, State, id_of};
use super::listening::LISTENERS;
use super::wire::{Fault, Frame};
use crate::limits::{RAW_MESSAGE_BYTES, TCP_HANDSHAKES_PER_TURN, TCP_STEPS_PER_TURN, TURN_BYTES};
use crate::tap::Direction;
use crate::{ChannelId, Time};

/// What one connection reads before the next has its turn.
pub const BUFFER_BYTES: usize = TURN_BYTES / 2;

/// What is left of a turn's allowance.
#[derive(Debug, Default)]
pub struct Budget {
    bytes: usize,
    reads: usize,
    accepts: usize,
    timers: usize,
}

impl Budget {
    pub fn spend_handshake(&mut self) {
        self.bytes = (self.bytes).saturating_sub(TURN_BYTES / TCP_HANDSHAKES_PER_TURN);
    }
}

/// A frame, or a message of the handshake, that has been dealt with.
struct Taken {
    length: usize,
    /// Where in it a message for the consumer lies.
    message: Option<Range<usize>>,
}

pub enum Step {
    Message(ChannelId, Range<usize>),
    Worked,
    Idle,
}

fn spend(allowance: &mut usize) -> bool {
    mem::replace(allowance, allowance.saturating_sub(1)) > 0
}

impl TcpHca {
    /// Notes which sockets are ready, and renews the budget.
    pub(super) fn begin_turn(&mut self, now: Time) {
        self.budget = Budget {
            bytes: TURN_BYTES,
            reads: TCP_STEPS_PER_TURN,
            accepts: TCP_STEPS_PER_TURN,
            timers: TCP_STEPS_PER_TURN,
        };
        let Some(mut readiness) = self.readiness.take() else {
            return;
        };
        let polled = self.poll.poll(&mut readiness, Some(Default::default()));
        self.poll_again = polled.is_err() || readiness.iter().count() == readiness.capacity();
        for event in &readiness {
            if event.token() == LISTENERS {
                for listener in &mut self.listeners {
                    listener.due_at.get_or_insert(now);
                }
                continue;
            }
            let id = id_of(event.token());
            let Some(connection) = self.table.all.get_mut(&id) else {
                continue;
            };
            connection.ending |= event.is_read_closed() || event.is_error();
            connection.readable |= event.is_readable() || connection.ending;
            connection.writable |= event.is_writable();
            let has_output = connection.writable && !connection.outbox.is_empty();
            if connection.state == State::Dialling {
                self.on_dialled(now, id);
            }
            if has_output {
                self.table.queue_writer(id);
            }
            self.table.queue_reader(id);
        }
        self.readiness = Some(readiness);
    }

    /// Does one thing. Timers run last, so that what came while this process was paused counts.
    pub(super) fn step(&mut self, now: Time) -> Step {
        if let Some((id, bytes)) = self.unparsed.take() {
            return self.parse(now, id, bytes);
        }
        if self.budget.bytes > 0
            && self.budget.reads > 0
            && let Some(id) = self.table.next_reader()
        {
            self.budget.reads -= 1;
            return self.read(now, id);
        }
        if self.budget.accepts > 0 && self.accept_connection(now) {
            self.budget.accepts -= 1;
            return Step::Worked;
        }
        if spend(&mut self.budget.timers) {
            if let Some((_, id)) = self.table.first_timer().filter(|&(at, _)| at <= now) {
                self.on_deadline(now, id);
                return Step::Worked;
            }
            if self.run_lookup_timer(now) {
                return Step::Worked;
            }
        }
        Step::Idle
    }

    fn read(&mut self, now: Time, id: ChannelId) -> Step {
        let Some(connection) = self.table.all.get_mut(&id) else {
            return Step::Worked;
        };
        let kept = connection.partial.len();
        let limit = match connection.is_raw {
            true => RAW_MESSAGE_BYTES,
            false => BUFFER_BYTES,
        };
        let count = match connection.socket.read(&mut self.buffer[kept..limit]) {
            Ok(count @ 1..) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock && connection.failure.is_none() => {
                connection.readable = false;
                return Step::Worked;
            }
            end => {
                self.on_stream_end(now, id, end.err().map(|error| error.kind()));
                return Step::Worked;
            }
        };
        self.buffer[..kept].copy_from_slice(&connection.partial);
        self.partials.reclaim(&mut connection.partial);
        // A short read has emptied the socket, and more bytes will be announced. Its end has been.
        connection.readable = kept + count == limit || connection.ending;
        self.counters.bytes_received += count as u64;
        self.budget.bytes = self.budget.bytes.saturating_sub(count);
        let is_piece = connection.is_raw && connection.state == State::Open;
        let (peer, start) = (connection.peer, connection.bytes_read);
        connection.bytes_read += count as u64;
        self.table.queue_reader(id);
        if is_piece {
            (self.tap).stream(Direction::In, peer, id, start, &self.buffer[..count]);
            return Step::Message(id, 0..count);
        }
        self.parse(now, id, 0..kept + count)
    }

    fn parse(&mut self, now: Time, id: ChannelId, bytes: Range<usize>) -> Step {
        // Lent out, so that a frame can borrow from it while it is acted on.
        let mut buffer = mem::take(&mut self.buffer);
        let mut step = Step::Worked;
        match self.take(now, id, &mut buffer[bytes.clone()]) {
            Ok(Some(Taken { length, message })) => {
                let end = bytes.start + length;
                self.unparsed = (end < bytes.end).then_some((id, end..bytes.end));
                if let Some(Range { start, end }) = message {
                    step = Step::Message(id, bytes.start + start..bytes.start + end);
                }
            }
            Ok(None) => {
                if let Some(connection) = self.table.all.get_mut(&id) {
                    (self.partials.provide(&mut connection.partial)).extend(&buffer[bytes]);
                }
            }
            Err(fault) => self.on_fault(now, id, fault),
        }
        self.buffer = buffer;
        step
    }

    /// Acts on what `bytes` start with, or gives `None` while that is not whole.
    fn take(&mut self, now: Time, id: ChannelId, bytes: &mut [u8]) -> Result<Option<Taken>, Fault> {
        let only = |length| Taken {
            length,
            message: None,
        };
        let connection = self.table.all.get_mut(&id);
        let Some(connection) =
            connection.filter(|c| !matches!(c.state, State::Leaving | State::Ended))
        else {
            return Ok(Some(only(bytes.len())));
        };
        let (taken, trailer) = match &mut connection.protection {
            Protection::None => (connection.decoder.take(bytes)?, 0),
            Protection::Sealed(cipher) => (cipher.take(bytes)?, TAG_BYTES),
            Protection::Due | Protection::Offered(_) => {
                return Ok(self.take_handshake(now, id, bytes)?.map(only));
            }
        };
        Ok(match taken {
            None => None,
            Some((Frame::Message(body), length)) if connection.state == State::Open => {
                let form = Form::TcpMessage {
                    channel: id.number(),
                };
                self.tap.message(Direction::In, connection.peer, form, body);
                let end = length - trailer;
                let message = Some(end - body.len()..end);
                Some(Taken { length, message })
            }
            Some((frame, length)) => {
                self.on_frame(now, id, frame);
                Some(only(length))
            }
        })
    }
}
