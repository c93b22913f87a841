//! The client's side of a socket's rings, worked by requests and giving frames. It does no I/O.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_ib::Time;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, SocketId};
use rds_proto::local::plain::{Code, DONT_WAIT, Reply, Request};
use rds_proto::local::question::Question;
use rds_proto::local::record::{EventRecord, Subject, Terms};
use rds_sock::Event;
use rds_sock::os::Mapping;
use rds_sock::shared::layout::{self, BUFFER_BYTES, MAX_LINGER, MAX_WATCHES};
use rds_sock::shared::{FlushMark, Input, Receiver, SendBlock, Sender, SharedMemory, check_host};

use super::outflow::Outflow;
use super::{Failure, names};
use crate::limits::MAX_PLAIN_FLUSHES;

const NANOS_PER_MS: u64 = 1_000_000;

/// The most that a header, terms and padding add to a datagram in the ring.
const SEND_OVERHEAD_BYTES: usize = 32;

const SEND_BUFFER: u8 = 1;
const RECEIVE_BUFFER: u8 = 2;
const LINGER_MS: u8 = 3;

/// What became of a request that did not fail.
#[derive(Debug)]
pub(super) enum Outcome {
    Answered(Reply),
    /// It is taken, and its answer comes later.
    Begun,
    /// It must be made again, when the node has done more.
    AwaitsNode,
    /// It must be made again, when the client has read.
    AwaitsReader,
}

#[derive(Debug)]
pub(super) struct Socket {
    pub id: SocketId,
    local: IpAddr,
    memory: Mapping,
    sender: Sender,
    receiver: Receiver,
    /// By tag, those that have no answer yet.
    flushes: Vec<(u32, FlushMark)>,
    watched: BTreeSet<Subject>,
    /// Datagrams refused or reported since the last answer to a flush.
    pub undelivered: u64,
    /// At least what the node has yet to take from the ring, as of the last look.
    pub undrained_bytes: usize,
}

impl Socket {
    pub fn new(id: SocketId, local: IpAddr, memory: Mapping) -> Self {
        Self {
            id,
            local,
            memory,
            sender: Sender::default(),
            receiver: Receiver::default(),
            flushes: Vec::new(),
            watched: BTreeSet::new(),
            undelivered: 0,
            undrained_bytes: 0,
        }
    }

    /// `rest` is what follows the request's fields.
    pub fn perform(
        &mut self,
        now: Time,
        tag: u32,
        request: Request,
        rest: &[u8],
    ) -> Result<Outcome, Failure> {
        match request {
            Request::Bind { .. } => Err(Failure::invalid("this connection is bound already")),
            Request::Send {
                to,
                flags,
                time_to_live_ms,
                pin,
            } => {
                // Whole milliseconds, so that datagrams sent together can travel together.
                let deadline = match u64::from(time_to_live_ms) {
                    0 => Terms::NONE.deadline,
                    ms => (now.as_nanos().div_ceil(NANOS_PER_MS) + ms) * NANOS_PER_MS,
                };
                self.send(to, flags, Terms { deadline, pin }, rest)
            }
            Request::Flush if self.flushes.len() >= MAX_PLAIN_FLUSHES => Err(Failure::new(
                Code::Limit,
                format_args!("{MAX_PLAIN_FLUSHES} flushes have no answer yet"),
            )),
            Request::Flush => {
                let mark = self.sender.begin_flush(&self.memory, None);
                self.flushes.push((tag, mark));
                Ok(Outcome::Begun)
            }
            Request::Cancel { to } => {
                self.sender
                    .begin_cancel(&self.memory, self.destination(to)?);
                Ok(Outcome::Answered(Reply::Done))
            }
            Request::Set { option, value } => self.set(option, value),
            Request::Watch { subject } => self.watch(subject, true),
            Request::Unwatch { subject } => self.watch(subject, false),
            Request::Hold => self.ask(Question::Hold {
                holding: names::holding(rest)?,
            }),
            Request::Release => self.ask(Question::Release {
                holding: names::holding(rest)?,
            }),
            Request::Find => self.ask(names::search(rest, self.local)?),
        }
    }

    fn host(&self, host: IpAddr) -> Result<IpAddr, Failure> {
        check_host(host, self.local).map_err(Failure::invalid)
    }

    fn destination(&self, to: SocketAddr) -> Result<SocketAddr, Failure> {
        match Mgid::at(to) {
            Some(_) => Ok(to),
            None => Ok(SocketAddr::new(self.host(to.ip())?, to.port())),
        }
    }

    fn send(
        &mut self,
        to: SocketAddr,
        flags: u16,
        terms: Terms,
        payload: &[u8],
    ) -> Result<Outcome, Failure> {
        let len = payload.len();
        if flags & !DONT_WAIT != 0 {
            let text = format!("this daemon does not know all the flags in {flags:#06x}");
            return Err(Failure::new(Code::Unsupported, text));
        }
        if len > MAX_DATAGRAM_BYTES {
            return Err(Failure::new(Code::TooLarge, rds_sock::Error::TooLarge(len)));
        }
        let to = self.destination(to)?;
        if Mgid::at(to).is_some() && terms.pin != SocketId::NONE {
            return Err(Failure::invalid("a datagram for a group cannot be pinned"));
        }
        match self.sender.reserve(&self.memory, to, len, terms) {
            Ok(permit) => {
                self.memory.write(permit.offset, payload);
                self.undrained_bytes += len + SEND_OVERHEAD_BYTES;
                let number = self.sender.commit(&self.memory, permit).sequence();
                Ok(Outcome::Answered(Reply::Accepted { to, number }))
            }
            Err(SendBlock::UnreadReports) => Ok(Outcome::AwaitsReader),
            Err(_) if flags & DONT_WAIT == 0 => Ok(Outcome::AwaitsNode),
            Err(_) => Err(Failure::new(
                Code::WouldWait,
                format_args!("there is no room for a datagram to {to} now"),
            )),
        }
    }

    fn set(&mut self, option: u8, value: u64) -> Result<Outcome, Failure> {
        let buffer = *BUFFER_BYTES.start() as u64..=*BUFFER_BYTES.end() as u64;
        let (range, word) = match option {
            SEND_BUFFER => (buffer, None),
            RECEIVE_BUFFER => (buffer, Some(layout::RECEIVE_BUFFER)),
            LINGER_MS => (0..=MAX_LINGER.as_millis() as u64, Some(layout::LINGER_MS)),
            _ => {
                let text = format!("this daemon has no option {option}");
                return Err(Failure::new(Code::Unsupported, text));
            }
        };
        if !range.contains(&value) {
            let (least, most) = range.into_inner();
            return Err(Failure::invalid(format_args!(
                "option {option} is {least} to {most}, not {value}"
            )));
        }
        match word {
            Some(word) => self.memory.store(word, value, Relaxed),
            None => self.sender.set_budget_bytes(value),
        }
        self.sender.call_attention(&self.memory);
        Ok(Outcome::Answered(Reply::Done))
    }

    fn watch(&mut self, mut subject: Subject, wanted: bool) -> Result<Outcome, Failure> {
        match &mut subject {
            Subject::AllPeers => {}
            Subject::Peer { peer } => *peer = self.host(*peer)?,
            Subject::Socket { addr, .. } => addr.set_ip(self.host(addr.ip())?),
        }
        if wanted && self.watched.len() >= MAX_WATCHES && !self.watched.contains(&subject) {
            return Err(Failure::new(Code::Limit, rds_sock::Error::TooManyWatches));
        }
        if self.sender.watch(&self.memory, subject, wanted).is_err() {
            return Ok(Outcome::AwaitsNode);
        }
        if wanted {
            self.watched.insert(subject);
        } else {
            self.watched.remove(&subject);
        }
        Ok(Outcome::Answered(Reply::Done))
    }

    fn ask(&mut self, question: Question) -> Result<Outcome, Failure> {
        let Ok(answer) = self.sender.ask(&self.memory, &question) else {
            return Ok(Outcome::AwaitsNode);
        };
        self.sender.forget(&question);
        names::reply(answer, self.sender.why_masterless()).map(Outcome::Answered)
    }

    /// The next report, and its text.
    pub fn take_report(&mut self) -> Option<(Reply, String)> {
        let report = self.sender.take_report(&self.memory, None)?;
        self.undelivered += report.count();
        let reply = Reply::Report {
            to: report.destination(),
            fate: report.fate(),
            first: report.ids().next().map_or(0, |id| id.sequence()),
            count: report.count(),
            member: report.member(),
        };
        Some((reply, report.to_string()))
    }

    /// Queues a batch of reports, datagrams and events. Reports that wait meanwhile merge.
    pub fn tell_news(&mut self, out: &mut Outflow) {
        while out.has_room_for_news()
            && let Some((reply, text)) = self.take_report()
        {
            out.news(&reply, text.len())
                .copy_from_slice(text.as_bytes());
        }
        // What a deaf client leaves in the ring is counted as unread when the socket closes.
        while out.has_room_for_news()
            && !out.is_deaf
            && let Ok(Some(&input)) = self.receiver.peek(&self.memory)
        {
            match input {
                Input::Datagram(datagram) if out.is_outgrown_by(datagram.len) => break,
                Input::Datagram(datagram) => {
                    let reply = Reply::Datagram {
                        from: datagram.from,
                        sender: datagram.sender,
                        group: datagram.group,
                    };
                    self.memory
                        .read(datagram.offset, out.news(&reply, datagram.len));
                }
                Input::Event(event) => {
                    if let Event::SocketClosed { addr, id } = event {
                        self.watched.remove(&Subject::Socket { addr, id });
                    }
                    out.news(
                        &Reply::Event {
                            event: record(event),
                        },
                        0,
                    );
                }
            }
            self.receiver.consume(&self.memory);
        }
    }

    /// Answers the flushes that have ended, each after the reports that it covers.
    pub fn answer_flushes(&mut self, out: &mut Outflow) {
        // A later flush cannot end before an earlier one.
        while out.has_room_for_answers()
            && !out.is_deaf
            && let Some((_, mark)) = self.flushes.first_mut()
            && mark.awaited(&self.memory).is_none()
        {
            if let Some((reply, text)) = self.take_report() {
                out.answer(0, &reply, &text);
            } else {
                let undelivered = std::mem::take(&mut self.undelivered);
                out.answer(
                    self.flushes.remove(0).0,
                    &Reply::Flushed { undelivered },
                    "",
                );
            }
        }
    }

    pub fn note_drained(&mut self) {
        let [head, tail] = [layout::SEND.head(), layout::SEND.tail()];
        let span = self.memory.load(tail, Relaxed) - self.memory.load(head, Relaxed);
        self.undrained_bytes = self.undrained_bytes.min(span as usize);
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    pub fn abandon_flushes(&mut self) {
        self.flushes.clear();
    }

    /// For a client that has gone: what it left in the Unix socket should wait in the store instead.
    pub fn stop_holding_back(&mut self) {
        self.sender.set_budget_bytes(layout::MAX_UNSETTLED_BYTES);
    }

    pub fn linger(&self) -> Duration {
        Duration::from_millis(self.memory.load(layout::LINGER_MS, Relaxed))
    }

    pub fn close(&mut self) {
        self.sender.close(&self.memory);
    }

    /// Ends a turn, and returns whether the node must be woken. Since that runs on this thread,
    /// nothing can have changed between the last look and the raising of the flags.
    pub fn rest(&mut self, awaits_node: bool) -> bool {
        self.sender.publish(&self.memory);
        layout::RECEIVE.consumer_sleep().raise(&self.memory);
        layout::REPORTS.consumer_sleep().raise(&self.memory);
        if awaits_node || self.is_flushing() {
            layout::SEND.producer_sleep().raise(&self.memory);
        }
        self.sender.take_doorbell() | self.receiver.take_doorbell()
    }
}

fn record(event: Event) -> EventRecord {
    match event {
        Event::PeerUp(peer) => EventRecord::PeerUp { peer },
        Event::PeerDown(peer) => EventRecord::PeerDown { peer },
        Event::PeerRestarted(peer) => EventRecord::PeerRestarted { peer },
        Event::SocketClosed { addr, id } => EventRecord::SocketClosed { addr, id },
        Event::NodeUp(node) => EventRecord::NodeUp { node },
        Event::NodeDown(node) => EventRecord::NodeDown { node },
        Event::GroupCreated(group) => EventRecord::GroupCreated { group },
        Event::GroupDeleted(group) => EventRecord::GroupDeleted { group },
        Event::ServiceLost(name) => EventRecord::ServiceLost { name },
        Event::GroupLost(group) => EventRecord::GroupLost { group },
        Event::Gap { group, from } => EventRecord::Gap { group, from },
        _ => EventRecord::Missed,
    }
}
