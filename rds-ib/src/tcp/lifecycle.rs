//! Dialling, the handshake, and the ways in which a connection ends.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_proto::mad::RejectReason;

use super::connection::{Connection, State, token};
use super::wire::{Fault, Frame, KEYED_PREAMBLE, PREAMBLE, VERSION};
use super::{TcpHca, handshake, socket};
use crate::limits::{MAX_DEFERRAL, TCP_MAX_CONNECTIONS, TCP_PATIENCE};
use crate::{Carrier, ChannelId, CloseReason, Event, Inquirer, OpenError, Time, Transport};

impl TcpHca {
    /// Makes a connection that the next flush dials.
    pub(super) fn prepare_call(
        &mut self,
        remote: IpAddr,
        is_raw: bool,
        now: Time,
    ) -> Result<ChannelId, OpenError> {
        let no_route = |cause| OpenError::NoRoute { remote, cause };
        match (self.rules.transport(remote), is_raw) {
            (Transport::Tcp, false) | (Transport::LinuxTcp, true) => {}
            (other, _) => {
                let flaw = format!("its transport is {other}, which does not have that service");
                return Err(no_route(io::Error::new(ErrorKind::Unsupported, flaw)));
            }
        }
        let limit = TCP_MAX_CONNECTIONS;
        if self.table.all.len() >= limit {
            return Err(OpenError::TooManyChannels { limit });
        }
        let socket = socket::caller(self.local).map_err(no_route)?;
        socket::tune(&socket, is_raw).map_err(no_route)?;
        let protection = self.protection(is_raw);
        let connection = Connection::new(now, socket, remote, State::Undialled, is_raw, protection);
        let id = self.table.insert(connection, now + TCP_PATIENCE);
        if is_raw {
            self.table.raw.insert((remote, id));
        }
        self.table.queue_writer(id);
        Ok(id)
    }

    pub(super) fn dial(&mut self, now: Time, id: ChannelId) {
        let connection = &self.table.all[&id];
        let address = self.address_of(connection.peer, connection.is_raw);
        let started = match connection.socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => socket::watch(&self.poll, &connection.socket, token(id)),
        };
        match started {
            Ok(()) => self.set_state(id, State::Dialling),
            Err(error) => self.end(now, id, CloseReason::Io(error.kind())),
        }
    }

    /// TCP's own handshake is over, one way or the other.
    pub(super) fn on_dialled(&mut self, now: Time, id: ChannelId) {
        let connection = &self.table.all[&id];
        let error = connection.socket.take_error().unwrap_or_else(Some);
        let error = error.map(|error| error.kind());
        match error {
            // These two come only after it was through, so there may be bytes to read.
            None | Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {}
            Some(ErrorKind::TimedOut) => return self.end(now, id, CloseReason::NoAnswer),
            Some(kind) => return self.end(now, id, CloseReason::Io(kind)),
        }
        if connection.is_raw {
            self.establish(id);
        } else {
            self.set_state(id, State::Calling);
            self.begin_call(id);
        }
        if let Some(kind) = error {
            self.fail(id, CloseReason::Io(kind));
        }
    }

    pub(super) fn set_state(&mut self, id: ChannelId, state: State) {
        if let Some(connection) = self.table.all.get_mut(&id) {
            connection.state = state;
        }
    }

    pub(super) fn establish(&mut self, id: ChannelId) {
        self.set_state(id, State::Open);
        self.table.set_deadline(id, None);
        self.table.half_open.remove(&id);
        self.table.half_open_keyed.remove(&id);
        self.table.queue_reader(id);
        self.counters.channels_established += 1;
        self.tell(id, Event::Established(id));
    }

    /// Gives a handshake `wait` more than usual.
    pub(super) fn extend(&mut self, now: Time, id: ChannelId, wait: Duration) {
        let latest = self.table.all[&id].opened_at + MAX_DEFERRAL;
        let deadline = (now + wait).min(latest) + TCP_PATIENCE;
        self.table.set_deadline(id, Some(deadline));
    }

    /// Acts on any frame but an open channel's message.
    pub(super) fn on_frame(&mut self, now: Time, id: ChannelId, frame: Frame<'_>) {
        let connection = &self.table.all[&id];
        let (remote, is_lookup) = (connection.peer, connection.question.is_some());
        let is_sealed = connection.protection.key().is_some();
        match (connection.state, frame) {
            (State::Calling, Frame::Close) if is_sealed => self.end(now, id, CloseReason::NoAnswer),
            (_, Frame::Close) if is_sealed => self.end(now, id, CloseReason::Disconnected),
            (State::Arrived, Frame::Request(service, _)) if !self.serves_framed(service) => {
                let RejectReason(reason) = RejectReason::INVALID_SERVICE_ID;
                self.put(id, Frame::Refuse { reason });
                self.leave(now, id);
            }
            (State::Arrived, Frame::Request(service, &private_data)) => {
                self.set_state(id, State::Requested);
                let request = Event::Request {
                    channel: id,
                    remote,
                    service,
                    private_data,
                };
                self.tell(id, request);
            }
            (State::Arrived, Frame::Lookup(service, &data)) => {
                self.set_state(id, State::Asked);
                let from = Inquirer {
                    addressing: None,
                    port: Carrier::Tcp.inquirer_port(),
                    from: SocketAddr::new(remote, 0),
                    transaction: id.0,
                    request_id: 0,
                    service: service.0,
                };
                if self.serves_framed(service) {
                    let lookup = Event::Lookup {
                        from,
                        service,
                        data,
                    };
                    self.tell(id, lookup);
                } else {
                    self.answer(now, id, None, &[0; _]);
                }
            }
            (State::Calling, Frame::Answer(qpn, &data)) if is_lookup => {
                self.on_answer(now, id, (qpn, data));
            }
            _ if is_lookup => self.on_fault(now, id, Fault::Unexpected),
            (State::Calling, Frame::Accept) => {
                self.put(id, Frame::Confirm);
                self.establish(id);
            }
            (State::Calling, Frame::Defer { millis }) => {
                self.extend(now, id, Duration::from_millis(millis.into()));
            }
            (State::Calling, Frame::Reject(&data)) => {
                self.end(now, id, CloseReason::Rejected(data));
            }
            (State::Calling, Frame::Refuse { reason }) => {
                self.end(now, id, CloseReason::Refused(reason));
            }
            (State::Accepted, Frame::Confirm) => self.establish(id),
            _ => self.on_fault(now, id, Fault::Unexpected),
        }
    }

    pub(super) fn on_fault(&mut self, now: Time, id: ChannelId, fault: Fault) {
        self.counters.count_fault(fault);
        let Connection { peer, state, .. } = self.table.all[&id];
        match fault {
            Fault::Key(fault) if state == State::Arrived => self.log_refusal(now, peer, fault),
            Fault::Key(_) => {}
            _ if self.may_log(now) => {
                tracing::warn!(%peer, "closed a TCP connection: {}", fault.reason());
            }
            _ => {}
        }
        match (fault, state) {
            // Our preamble tells the caller which version we have, and whether we have a key.
            (Fault::Version(_) | Fault::Key(_), State::Arrived) => {
                let ours = (self.keys.as_ref()).map_or(PREAMBLE, |_| KEYED_PREAMBLE);
                let notice = ours.into_iter().chain(handshake::verdict(fault));
                self.append(id, |connection| connection.outbox.extend(notice));
                self.leave(now, id);
            }
            (Fault::Key(fault), _) => self.end(now, id, CloseReason::Key(fault)),
            (Fault::Version(theirs), _) => {
                let ours = VERSION;
                self.end(now, id, CloseReason::VersionMismatch { ours, theirs });
            }
            _ => self.end(now, id, CloseReason::Violation(fault.reason())),
        }
    }

    /// Sends no more, and has the connection end once what it has received has been read.
    pub(super) fn fail(&mut self, id: ChannelId, reason: CloseReason) {
        if let Some(connection) = self.table.all.get_mut(&id) {
            connection.failure.get_or_insert(reason);
            (connection.ending, connection.readable) = (true, true);
            self.table.queue_reader(id);
        }
    }

    /// Everything has been read. `error` is what the last read said.
    pub(super) fn on_stream_end(&mut self, now: Time, id: ChannelId, error: Option<ErrorKind>) {
        use CloseReason::{Disconnected, Io, NoAnswer, RetriesExceeded};
        let connection = &self.table.all[&id];
        let reason = connection.failure.or(error.map(Io)).unwrap_or(Disconnected);
        let reason = match reason {
            _ if connection.is_raw => reason,
            _ if connection.state == State::Calling => NoAnswer,
            Io(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Disconnected,
            Io(ErrorKind::TimedOut) => RetriesExceeded,
            _ => reason,
        };
        // Under a key only a `Close` is the peer's word. Anyone on the path can end a connection.
        if reason == Disconnected && connection.protection.key().is_some() {
            self.counters.ends_without_close += u64::from(connection.state == State::Open);
            return self.end(now, id, Io(ErrorKind::UnexpectedEof));
        }
        self.end(now, id, reason);
    }

    pub(super) fn on_deadline(&mut self, now: Time, id: ChannelId) {
        self.counters.handshakes_timed_out +=
            u64::from(self.table.all[&id].state != State::Leaving);
        self.end(now, id, CloseReason::NoAnswer);
    }

    /// Ends a connection now, and tells the consumer if it knows of it.
    pub(super) fn end(&mut self, now: Time, id: ChannelId, reason: CloseReason) {
        let Some(connection) = self.table.all.get_mut(&id) else {
            return;
        };
        if let Some(question) = connection.question.take() {
            self.remove(id);
            return self.ask_later(now, question);
        }
        match connection.state {
            State::Ended => {}
            State::Arrived | State::Asked | State::Leaving => self.remove(id),
            _ => {
                self.update_acknowledged(id);
                self.set_state(id, State::Ended);
                self.table.unlist(id);
                self.counters.connections_failed += u64::from(matches!(
                    reason,
                    CloseReason::Io(_) | CloseReason::RetriesExceeded
                ));
                self.tell(id, Event::Closed(id, reason));
            }
        }
    }

    /// Closes gently: closing with bytes unread would be a reset, which may destroy our last frame.
    pub(super) fn leave(&mut self, now: Time, id: ChannelId) {
        self.set_state(id, State::Leaving);
        self.table.unlist(id);
        self.unacknowledged.channels.remove(&id);
        match (self.table.all.get(&id)).and_then(|connection| connection.protection.key()) {
            Some(_) => self.table.half_open_keyed.insert(id),
            None => self.table.half_open.insert(id),
        };
        self.table.set_deadline(id, Some(now + TCP_PATIENCE));
        self.table.queue_writer(id);
    }

    pub(super) fn remove(&mut self, id: ChannelId) {
        self.table.unlist(id);
        self.unacknowledged.channels.remove(&id);
        if let Some(mut connection) = self.table.all.remove(&id) {
            self.outbox_bytes -= connection.outbox.len();
            self.outboxes.reclaim(&mut connection.outbox);
            self.partials.reclaim(&mut connection.partial);
        }
    }
}
