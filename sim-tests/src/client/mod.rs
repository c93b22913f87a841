//! An application with one socket, on the production `Sender` and `Receiver`.
//!
//! It runs only when it is given something to do or is woken. Before it sleeps it raises the flags
//! for what it awaits and no others, so a wake-up that the daemon forgets leaves it stuck.

mod directory;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Answer, Holding};
use rds_proto::local::record::{Subject, Terms};
use rds_sock::shared::{FlushMark, Input, Receiver, RingError, Sender, SharedMemory, layout};
use rds_sock::{Event, Report};

use self::directory::Dealings;
pub use self::directory::Destination;
use crate::ledger::Ledger;
use crate::memory::Rings;
use crate::payload;

/// Clients are numbered in the order that they bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub(crate) usize);

/// A datagram to send. A plain length converts into one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub len: usize,
    pub time_to_live: Option<Duration>,
    pub pin: Option<SocketId>,
}

impl From<usize> for Message {
    fn from(len: usize) -> Self {
        Self {
            len,
            ..Self::default()
        }
    }
}

/// What a client read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Datagram { sender: SocketId, len: usize },
    Event(Event),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Open,
    /// In `close`, waiting for the daemon to store what is in its ring.
    Closing,
    /// Its process is dead, and the daemon may not know yet.
    Dead,
    /// The daemon has closed its socket.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Stored,
    Lost,
    /// Adopted in a turn that has yet to end.
    Uncommitted,
}

#[derive(Debug)]
struct Flush {
    mark: FlushMark,
    only: Option<SocketAddr>,
    /// How many datagrams the ledger had when it began.
    covers: u64,
}

/// What it wants to send to one destination.
#[derive(Debug)]
struct Unsent {
    messages: VecDeque<Message>,
    /// When the call that sends the first of them began.
    since: Time,
}

#[derive(Debug)]
pub struct Client {
    pub id: SocketId,
    pub addr: SocketAddr,
    /// All that it has read, in order.
    pub seen: Vec<Seen>,
    /// All the reports that it has taken.
    pub reports: Vec<Report>,
    /// What its calls have failed with. A send that fails gives up those behind it.
    pub refusals: Vec<Answer>,
    /// How many datagrams `send` has accepted.
    pub accepted: u64,
    pub(crate) me: ClientId,
    pub(crate) host: usize,
    pub(crate) uid: u32,
    pub(crate) phase: Phase,
    pub(crate) attached: bool,
    /// Whether the daemon's store has its socket.
    pub(crate) record: Record,
    /// How far its send ring had been taken, as the last daemon to recover its socket noted.
    pub(crate) noted_head: u64,
    /// Credit for its port may have been given out by a daemon that did not know its buffer's size.
    pub(crate) has_default_credit: bool,
    pub(crate) was_adopted: bool,
    pub(crate) reattach_after: Duration,
    pub(crate) reads: bool,
    pub(crate) takes_reports: bool,
    pub(crate) memory: Rings,
    pub(crate) sender: Sender,
    receiver: Receiver,
    /// What it wants to send. A destination without room holds up no other.
    unsent: BTreeMap<Destination, Unsent>,
    unsent_watches: VecDeque<(Subject, bool)>,
    dealings: Dealings,
    flushes: Vec<Flush>,
    buffer: Vec<u8>,
}

impl Client {
    pub(crate) fn new(
        me: ClientId,
        host: usize,
        (id, addr): (SocketId, SocketAddr),
        memory: Rings,
    ) -> Self {
        Self {
            id,
            addr,
            seen: Vec::new(),
            reports: Vec::new(),
            refusals: Vec::new(),
            accepted: 0,
            me,
            host,
            uid: 0,
            phase: Phase::Open,
            attached: true,
            record: Record::Stored,
            noted_head: 0,
            has_default_credit: false,
            was_adopted: false,
            reattach_after: Duration::ZERO,
            reads: true,
            takes_reports: true,
            memory,
            sender: Sender::default(),
            receiver: Receiver::default(),
            unsent: BTreeMap::new(),
            unsent_watches: VecDeque::new(),
            dealings: Dealings::default(),
            flushes: Vec::new(),
            buffer: Vec::new(),
        }
    }

    /// The lengths of the datagrams that it has read.
    pub fn lengths(&self) -> Vec<usize> {
        let length = |seen: &Seen| match *seen {
            Seen::Datagram { len, .. } => Some(len),
            Seen::Event(_) => None,
        };
        self.seen.iter().filter_map(length).collect()
    }

    /// The memory behind its rings.
    pub fn ring_bytes(&self) -> usize {
        self.memory.resident_bytes()
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether a flush or a cancel has yet to return.
    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// The destinations for which it is waiting to have room.
    pub fn blocked_on(&self) -> impl Iterator<Item = Destination> {
        self.unsent.keys().copied()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.unsent.is_empty()
            || !self.unsent_watches.is_empty()
            || self.is_flushing()
            || self.is_asking()
            || self.dealings.is_resuming
    }

    pub(crate) fn receive_buffer_bytes(&self) -> u64 {
        self.memory.load(layout::RECEIVE_BUFFER, Relaxed)
    }

    pub(crate) fn queue(&mut self, now: Time, to: Destination, message: Message) {
        let unsent = self.unsent.entry(to).or_insert(Unsent {
            messages: VecDeque::new(),
            since: now,
        });
        unsent.messages.push_back(message);
    }

    pub(crate) fn queue_watch(&mut self, subject: Subject, wanted: bool) {
        self.unsent_watches.push_back((subject, wanted));
    }

    pub(crate) fn begin_flush(&mut self, ledger: &Ledger, only: Option<SocketAddr>) {
        let mark = self.sender.begin_flush(&self.memory, only);
        let covers = ledger.accepted();
        self.flushes.push(Flush { mark, only, covers });
    }

    pub(crate) fn begin_cancel(&mut self, ledger: &mut Ledger, to: SocketAddr) {
        self.unsent.remove(&to.into());
        ledger.cancel(self.me, Some(to));
        self.flushes.push(Flush {
            mark: self.sender.begin_cancel(&self.memory, to),
            only: Some(to),
            covers: ledger.accepted(),
        });
    }

    /// Settles its own accounts, on finding that the daemon does not know it.
    pub(crate) fn take_over(&mut self) {
        self.sender.take_over(&self.memory, self.noted_head);
    }

    /// Asks again for the watches and holdings that went with the daemon's state.
    pub(crate) fn renew(&mut self, ledger: &Ledger) {
        self.dealings.lost_holdings = self.holdings().collect();
        for subject in ledger.watches(self.me) {
            self.unsent_watches.push_front((subject, true));
        }
    }

    /// Gives up all that it was waiting for.
    pub(crate) fn leave(&mut self, phase: Phase) {
        self.phase = phase;
        self.unsent.clear();
        self.unsent_watches.clear();
        self.flushes.clear();
        self.dealings = Dealings::default();
    }

    /// Does all that it can and goes to sleep. Returns whether it rang the daemon's doorbell.
    pub(crate) fn run(&mut self, now: Time, ledger: &mut Ledger) -> bool {
        if self.is_open() {
            if self.takes_reports {
                self.take_reports(now, ledger, None);
            }
            self.send_watches(ledger);
            let may_ask = self.resume();
            if may_ask {
                self.make_calls(now, ledger);
            }
            self.send_datagrams(now, ledger, may_ask);
            self.end_flushes(now, ledger);
            if self.reads {
                self.read(ledger);
                layout::RECEIVE.consumer_sleep().raise(&self.memory);
            }
            // The daemon cannot run meanwhile, so there is no need to look again.
            if self.is_waiting() {
                layout::SEND.producer_sleep().raise(&self.memory);
            }
            if self.is_waiting() || self.takes_reports {
                layout::REPORTS.consumer_sleep().raise(&self.memory);
            }
        }
        self.sender.take_doorbell() | self.receiver.take_doorbell()
    }

    fn send_watches(&mut self, ledger: &mut Ledger) {
        while let Some(&(subject, wanted)) = self.unsent_watches.front()
            && self.sender.watch(&self.memory, subject, wanted).is_ok()
        {
            self.unsent_watches.pop_front();
            ledger.watch(self.me, subject, wanted);
        }
    }

    fn send_datagrams(&mut self, now: Time, ledger: &mut Ledger, may_ask: bool) {
        let mut waiting = std::mem::take(&mut self.unsent);
        waiting.retain(|&to, unsent| {
            while let Some(&(mut message)) = unsent.messages.front() {
                let addr = match to.addr() {
                    Ok(addr) => addr,
                    Err(question) => {
                        let Some(answer) = may_ask.then(|| self.locate(now, &question)).flatten()
                        else {
                            return true;
                        };
                        ledger.resolve(self.me, unsent.since, question, answer);
                        let Answer::Found { addr, id } = answer else {
                            tracing::debug!("{:?} cannot send to {to:?}: {answer:?}", self.me);
                            self.refusals.push(answer);
                            return false;
                        };
                        message.pin = Some(id);
                        addr
                    }
                };
                if !self.send_datagram(now, ledger, addr, message) {
                    return true;
                }
                unsent.messages.pop_front();
                unsent.since = now;
            }
            false
        });
        self.unsent = waiting;
    }

    /// Returns whether there was room.
    fn send_datagram(
        &mut self,
        now: Time,
        ledger: &mut Ledger,
        to: SocketAddr,
        message: Message,
    ) -> bool {
        let (memory, sender) = (&self.memory, &mut self.sender);
        let deadline = message.time_to_live.map(|time| (now + time).as_nanos());
        let terms = Terms {
            deadline: deadline.unwrap_or(Terms::NONE.deadline),
            pin: message.pin.unwrap_or(SocketId::NONE),
        };
        let Ok(permit) = sender.reserve(memory, to, message.len, terms) else {
            return false;
        };
        let id = sender.commit(memory, permit);
        let (stream, number) = ledger.accept(now, self.me, id, message.len, terms);
        let (number, noise) = payload::parts(stream, number, message.len);
        number.inspect(|number| memory.write(permit.offset, number));
        memory.write(permit.offset + message.len - noise.len(), noise);
        sender.publish(memory);
        self.accepted += 1;
        true
    }

    fn end_flushes(&mut self, now: Time, ledger: &mut Ledger) {
        self.sender.collect_reports(&self.memory);
        for mut flush in std::mem::take(&mut self.flushes) {
            if flush.mark.awaited(&self.memory).is_some() {
                self.flushes.push(flush);
            } else {
                self.take_reports(now, ledger, flush.only);
                ledger.flushed(self.me, flush.only, flush.covers);
            }
        }
    }

    pub(crate) fn take_reports(
        &mut self,
        now: Time,
        ledger: &mut Ledger,
        only: Option<SocketAddr>,
    ) {
        while let Some(report) = self.sender.take_report(&self.memory, only) {
            tracing::debug!("{:?} is told: {report}", self.me);
            ledger.report(now, self.me, &report);
            self.reports.push(report);
        }
    }

    fn read(&mut self, ledger: &mut Ledger) {
        while let Some(seen) = self.read_one(ledger) {
            self.seen.push(seen);
        }
    }

    /// Shows the ledger what was delivered and never read, and returns how many datagrams that is.
    pub(crate) fn sift_remains(&mut self, ledger: &mut Ledger) -> u64 {
        let remains = std::iter::from_fn(|| self.read_one(ledger));
        let datagrams = remains.filter(|seen| matches!(seen, Seen::Datagram { .. }));
        datagrams.count() as u64
    }

    fn read_one(&mut self, ledger: &mut Ledger) -> Option<Seen> {
        let seen = match self.receiver.peek(&self.memory) {
            Ok(Some(&Input::Datagram(datagram))) => {
                let (sender, len) = (datagram.sender, datagram.len);
                self.buffer.resize(self.buffer.len().max(len), 0);
                self.memory.read(datagram.offset, &mut self.buffer[..len]);
                let (source, bytes) = ((datagram.from, sender), &self.buffer[..len]);
                match datagram.group {
                    Some(group) => ledger.arrive_by_group(self.me, group, source, bytes),
                    None => ledger.arrive(self.me, source, bytes),
                }
                Seen::Datagram { sender, len }
            }
            Ok(Some(&Input::Event(event))) => {
                tracing::debug!("{:?} reads {event:?}", self.me);
                ledger.event(self.me, event);
                if let Event::ServiceLost(name) = event {
                    self.dealings.holdings.remove(&Holding::Service { name });
                }
                Seen::Event(event)
            }
            Ok(None) | Err(RingError::Closed) => return None,
            Err(error) => panic!("the receive ring of {:?} is broken: {error:?}", self.me),
        };
        self.receiver.consume(&self.memory);
        Some(seen)
    }
}
