//! One plain client's life: bind, requests in order, and a last frame that says why it ends.
//!
//! A request that must wait stays at the front of the input, and nothing more is read meanwhile.
//! News is taken from the rings only when all earlier frames have been sent.

use rds_ib::Time;
use rds_proto::codec::{DecodeError, Reader};
use rds_proto::datagram::SocketId;
use rds_proto::local::plain::{Code, MAX_BODY_BYTES, Reply, Request};
use rds_proto::local::{Denial, MAX_REQUEST_BYTES};
use rds_sock::os::Mapping;
use rustix::net::Shutdown;

use super::inflow::Inflow;
use super::outflow::Outflow;
use super::socket::{Outcome, Socket};
use super::{Failure, Footprint};
use crate::limits::{
    LEAN_BATCH_BYTES, MIN_DRAIN_TIME, PLAIN_FRAMES_PER_TURN, PLAIN_SWEEP_TIME, PLAIN_UNREAD_TIME,
};
use crate::policy::Act;
use crate::quota::{Item, Ration};
use crate::server::binding::name_holder;
use crate::server::client::{Client, Reading};
use crate::server::clients::Service;
use crate::server::random_bytes;

const SEND_KIND: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    /// No more requests are taken, but flushes await their answers.
    Flushing,
    /// The node is storing what is in the ring.
    Closing,
    /// The port is free, and the last reports are to be queued.
    Closed,
    /// The last frame is queued.
    Parting,
}

/// Why a turn takes no more requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    TurnIsOver,
    NoInput,
    InputEnded,
    AwaitsNode,
    AwaitsReader,
}

#[derive(Debug)]
pub(super) struct Connection {
    stage: Stage,
    inflow: Inflow,
    /// For that, and for what waits in the ring.
    ration: Ration,
    outflow: Outflow,
    socket: Option<Socket>,
    failure: Option<Failure>,
    /// Since when requests have waited for a client that reads nothing.
    unread_since: Option<Time>,
    /// When the client closed its end altogether.
    gone_since: Option<Time>,
    busy_at: Time,
}

impl Connection {
    pub fn new(read: Vec<u8>) -> Self {
        Self {
            stage: Stage::Open,
            inflow: Inflow::new(read),
            ration: Ration::Ample,
            outflow: Outflow::default(),
            socket: None,
            failure: None,
            unread_since: None,
            gone_since: None,
            busy_at: Time::ZERO,
        }
    }

    pub fn socket_id(&self) -> Option<SocketId> {
        self.socket.as_ref().map(|socket| socket.id)
    }

    pub fn note_closed(&mut self) {
        if self.stage != Stage::Closing {
            self.failure = Some(Failure::new(Code::Internal, "the daemon closed the socket"));
        }
        self.stage = Stage::Closed;
    }

    pub fn needs_clock(&self) -> bool {
        self.unread_since.or(self.gone_since).is_some()
            || self.inflow.holds_spare_memory()
            || self.outflow.holds_spare_memory()
            || self.undrained_bytes() > 0
            // Nothing else tells it when its user has room again.
            || [self.ration, self.outflow.ration].contains(&Ration::Spent)
    }

    fn undrained_bytes(&self) -> usize {
        (self.socket.as_ref()).map_or(0, |socket| socket.undrained_bytes)
    }

    pub fn footprint(&self) -> Footprint {
        let request_bytes = self.inflow.held_bytes() + self.undrained_bytes();
        Footprint {
            has_socket: self.socket.is_some()
                && !matches!(self.stage, Stage::Closed | Stage::Parting),
            request_bytes: request_bytes.saturating_sub(LEAN_BATCH_BYTES),
            reply_bytes: self.outflow.held_bytes().saturating_sub(LEAN_BATCH_BYTES),
        }
    }

    /// What went wrong that the client may not have heard of.
    pub fn untold_loss(&self) -> Option<String> {
        let undelivered = self.socket.as_ref().map_or(0, |socket| socket.undelivered);
        match &self.failure {
            Some(failure) => Some(failure.text.clone()),
            None => (undelivered > 0).then(|| {
                format!("{undelivered} datagrams since its last flush were not delivered")
            }),
        }
    }

    pub fn serve(&mut self, client: &mut Client, service: &mut Service<'_>) -> Reading {
        let (now, taken) = (service.now, self.inflow.taken);
        let accounts = service.node.accounts();
        self.ration = accounts.ration(&client.tab, Item::Requests);
        self.outflow.ration = accounts.ration(&client.tab, Item::Replies);
        if client.closing {
            self.outflow.probe(&client.stream);
        }
        let mut wrote = self.outflow.write(&client.stream);
        if let Some(socket) = &mut self.socket {
            socket.note_drained();
            if client.closing && self.outflow.is_deaf {
                self.gone_since.get_or_insert(now);
                socket.stop_holding_back();
            }
            if self.outflow.is_empty() && matches!(self.stage, Stage::Open | Stage::Flushing) {
                socket.tell_news(&mut self.outflow);
            }
        }
        let mut pause = Pause::InputEnded;
        if self.stage == Stage::Open {
            match (self.take_requests(client, service))
                .and_then(|pause| self.check_patience(now, pause, wrote))
            {
                Ok(Pause::InputEnded) => self.stop_taking(client, None),
                Ok(other) => pause = other,
                Err(failure) => self.stop_taking(client, Some(failure)),
            }
        }
        if let Some(socket) = &mut self.socket {
            socket.answer_flushes(&mut self.outflow);
            let is_owed_memory = self.ration != Ration::Ample && socket.undrained_bytes > 0;
            if socket.rest(pause == Pause::AwaitsNode || is_owed_memory) {
                service.node.wake(socket.id);
            }
        }
        self.wind_down(service);
        let was_deaf = self.outflow.is_deaf;
        wrote |= self.outflow.write(&client.stream);

        if wrote || self.inflow.taken != taken {
            self.busy_at = now;
        }
        let is_idle = now >= self.busy_at + PLAIN_SWEEP_TIME;
        if is_idle || self.ration != Ration::Ample {
            self.inflow.release_spare_memory();
        }
        if is_idle || self.outflow.ration != Ration::Ample {
            self.outflow.release_spare_memory();
        }
        // With frames left over, the poll tells when the client has read.
        let is_sent = self.outflow.is_empty();
        if is_sent && self.stage == Stage::Parting {
            Reading::Ended
        } else if pause == Pause::TurnIsOver
            || (wrote && is_sent)
            || was_deaf != self.outflow.is_deaf
        {
            Reading::More
        } else {
            Reading::Drained
        }
    }

    /// Reads at most once.
    fn take_requests(
        &mut self,
        client: &mut Client,
        service: &mut Service<'_>,
    ) -> Result<Pause, Failure> {
        let mut has_read = false;
        for _ in 0..PLAIN_FRAMES_PER_TURN {
            let limit = match self.socket {
                Some(_) => MAX_BODY_BYTES,
                None => MAX_REQUEST_BYTES,
            };
            let Some(frame) = self.inflow.peek(limit)? else {
                if std::mem::replace(&mut has_read, true) {
                    break;
                }
                // Short of memory, it holds one read at a time: in its buffer, then in its ring.
                if self.inflow.outgrows(self.ration)
                    || (self.ration != Ration::Ample && self.undrained_bytes() > 0)
                {
                    return Ok(Pause::AwaitsNode);
                }
                match (
                    self.inflow.read(&mut client.stream, self.ration),
                    self.inflow.unused_bytes(),
                ) {
                    (Reading::More, _) => continue,
                    (Reading::Drained, _) => return Ok(Pause::NoInput),
                    (Reading::Ended, 0) => return Ok(Pause::InputEnded),
                    (Reading::Ended, bytes) => {
                        let text = format!("its input ended {bytes} bytes into a frame");
                        return Err(Failure::invalid(text));
                    }
                }
            };
            if !self.outflow.has_room_for_answers() {
                return Ok(Pause::AwaitsReader);
            }
            let (tag, request) = (frame.tag, parse(frame.body));
            let outcome = match &mut self.socket {
                Some(socket) => request
                    .and_then(|(request, rest)| socket.perform(service.now, tag, request, rest))
                    // By its kind alone, so that a Send too short to parse counts too.
                    .inspect_err(|_| {
                        socket.undelivered += u64::from(frame.body.first() == Some(&SEND_KIND));
                    }),
                // Any failure is the end, or requests sent behind a bind would each fail in turn.
                None => {
                    let (Request::Bind { port }, _) = request? else {
                        return Err(Failure::invalid("the first request must be Bind"));
                    };
                    let (socket, bound) = bind(port, client, service).map_err(denied)?;
                    self.socket = Some(socket);
                    Ok(Outcome::Answered(bound))
                }
            };
            match outcome {
                Ok(Outcome::AwaitsNode) => return Ok(Pause::AwaitsNode),
                Ok(Outcome::AwaitsReader) => return Ok(Pause::AwaitsReader),
                Ok(Outcome::Begun) => {}
                Ok(Outcome::Answered(Reply::Done | Reply::Accepted { .. })) if tag == 0 => {}
                Ok(Outcome::Answered(reply)) => self.outflow.answer(tag, &reply, ""),
                Err(Failure { code, text }) => {
                    self.outflow.answer(tag, &Reply::Error { code }, &text)
                }
            }
            self.inflow.advance();
        }
        Ok(Pause::TurnIsOver)
    }

    /// Ends the waits that only the client could end, and will not.
    fn check_patience(
        &mut self,
        now: Time,
        pause: Pause,
        has_read: bool,
    ) -> Result<Pause, Failure> {
        if pause != Pause::AwaitsReader || has_read {
            self.unread_since = None;
        }
        if pause == Pause::AwaitsReader
            && now >= *self.unread_since.get_or_insert(now) + PLAIN_UNREAD_TIME
        {
            let text = format!(
                "its requests waited {PLAIN_UNREAD_TIME:?} for it to read its answers and reports"
            );
            return Err(Failure::new(Code::NotReading, text));
        }
        if let Some(socket) = &self.socket
            && let Some(gone_since) = self.gone_since
            && now >= gone_since + socket.linger().max(MIN_DRAIN_TIME)
            && pause == Pause::AwaitsNode
        {
            let text = "its last requests found no room within its linger time, and are dropped";
            return Err(Failure::new(Code::Limit, text));
        }
        Ok(pause)
    }

    fn stop_taking(&mut self, client: &mut Client, failure: Option<Failure>) {
        // A client that is blocked in a write gets EPIPE, and can then read why.
        let _ = rustix::net::shutdown(&client.stream, Shutdown::Read);
        self.unread_since = None;
        (self.stage, self.failure) = (Stage::Flushing, failure);
    }

    fn wind_down(&mut self, service: &mut Service<'_>) {
        if self.stage == Stage::Flushing {
            match &mut self.socket {
                None => self.stage = Stage::Closed,
                Some(socket)
                    if socket.is_flushing() && self.failure.is_none() && !self.outflow.is_deaf => {}
                Some(socket) => {
                    socket.close();
                    service.node.hang_up(service.now, socket.id);
                    self.stage = Stage::Closing;
                }
            }
        }
        while self.stage == Stage::Closed && self.outflow.has_room_for_answers() {
            if let Some((reply, text)) = self.socket.as_mut().and_then(Socket::take_report) {
                self.outflow.answer(0, &reply, &text);
                continue;
            }
            let (code, text) = (self.failure.as_ref())
                .map_or((Code::AsAsked, ""), |failure| (failure.code, &failure.text));
            let taken = self.inflow.taken;
            self.outflow.answer(0, &Reply::Closed { code, taken }, text);
            // Nothing may follow that frame.
            self.socket.iter_mut().for_each(Socket::abandon_flushes);
            self.stage = Stage::Parting;
        }
    }
}

/// The request, and what follows its fields.
fn parse(body: &[u8]) -> Result<(Request, &[u8]), Failure> {
    let mut reader = Reader::new(body);
    let request = reader.get().map_err(|cause| match cause {
        DecodeError::Invalid { .. } => Failure::new(Code::Unsupported, cause),
        DecodeError::Truncated { .. } => {
            Failure::invalid(format_args!("the body is too short: {cause}"))
        }
    })?;
    match (request, reader.take_up_to(usize::MAX)) {
        (Request::Send { .. } | Request::Hold | Request::Release | Request::Find, rest)
        | (_, rest @ []) => Ok((request, rest)),
        (_, rest) => Err(Failure::invalid(format_args!(
            "{} bytes follow the request's fields",
            rest.len()
        ))),
    }
}

fn bind(
    port: u16,
    client: &mut Client,
    service: &mut Service<'_>,
) -> Result<(Socket, Reply), Denial> {
    let who = &client.credentials;
    service.node.permit(service.now, who, Act::Bind(port))?;
    let exhausted = |cause| Denial::Exhausted(format!("it cannot make a socket: {cause}"));
    let (nodes_view, file) = Mapping::create().map_err(exhausted)?;
    let memory = Mapping::open(&file).map_err(exhausted)?;
    // Nobody is told it, so nobody can attach to the socket.
    let token = u128::from_ne_bytes(random_bytes().map_err(exhausted)?);
    if let Some(holder) = service.node.socket_at(port) {
        service.claims.check(service.now, service.node, holder);
    }
    let (id, addr) = service
        .node
        .bind(port, client.owner(token), nodes_view)
        .map_err(|denial| name_holder(denial, service.node, who))?;
    service.node.identify(id, who);
    Ok((
        Socket::new(id, addr.ip(), memory),
        Reply::Bound { addr, id },
    ))
}

fn denied(denial: Denial) -> Failure {
    match denial {
        Denial::Forbidden(why) => Failure::new(Code::Forbidden, why),
        Denial::PortInUse { addr, pid: 0, .. } => Failure::new(
            Code::InUse,
            format_args!("{addr} is held by another process"),
        ),
        Denial::PortInUse { addr, pid, program } => Failure::new(
            Code::InUse,
            format_args!("{addr} is held by pid {pid} ({program:?})"),
        ),
        Denial::PortReserved => Failure::invalid("port 1 is reserved"),
        other => Failure::new(Code::Limit, format_args!("the daemon refused: {other}")),
    }
}
