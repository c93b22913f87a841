//! One TCP connection, and the table of them all.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;

use hashbrown::HashMap;
use mio::Token;
use socket2::Socket;

use super::handshake::Offer;
use super::lookup::Question;
use super::sealed::Cipher;
use super::wire::{Decoder, Encoder, Frame};
use crate::limits::TCP_SPARE_BUFFERS;
use crate::{Carrier, ChannelId, CloseReason, Endpoint, KeyId, Time};

pub fn token(id: ChannelId) -> Token {
    Token(Carrier::unmark(id.0) as usize)
}

pub fn id_of(token: Token) -> ChannelId {
    ChannelId(Carrier::Tcp.mark(token.0 as u64))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The next flush dials.
    Undialled,
    Dialling,
    /// Our request or lookup awaits its answer.
    Calling,
    /// A peer has connected, and the consumer has not been told.
    Arrived,
    /// The consumer owes an answer to a request.
    Requested,
    /// The consumer owes an answer to a lookup.
    Asked,
    /// The caller has yet to confirm.
    Accepted,
    Open,
    /// The consumer is done with it. It sends its last bytes, and waits for the peer to close.
    Leaving,
    /// Only its `Closed` is left to be taken.
    Ended,
}

/// How far a connection has come with the cluster key.
#[derive(Debug)]
pub enum Protection {
    /// The adapter has no key, or the connection is raw.
    None,
    /// The call has yet to be sent, or to arrive.
    Due,
    Offered(Offer),
    Sealed(Box<Cipher>),
}

impl Protection {
    pub fn key(&self) -> Option<KeyId> {
        match self {
            Self::Sealed(cipher) => Some(cipher.key),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Connection {
    pub socket: Socket,
    pub peer: IpAddr,
    pub state: State,
    pub is_raw: bool,
    pub protection: Protection,
    /// The channel that it was dialled for, until that has been asked for.
    pub request: Option<Box<Endpoint>>,
    /// What it was dialled to ask, if it is not a channel.
    pub question: Option<Box<Question>>,
    /// No deferral lasts beyond a limit from this.
    pub opened_at: Time,
    deadline: Option<Time>,

    pub decoder: Decoder,
    /// The start of a frame whose rest has not come.
    pub partial: Vec<u8>,
    pub bytes_read: u64,
    pub readable: bool,
    pub held: bool,
    /// No more will arrive, so what is there is read even if held.
    pub ending: bool,
    /// Why it will close once it has been read to its end.
    pub failure: Option<CloseReason>,
    in_readers: bool,

    pub encoder: Encoder,
    pub outbox: Vec<u8>,
    /// How much of the outbox the kernel has taken.
    pub outbox_sent: usize,
    pub writable: bool,
    pub owes_writable: bool,
    in_writers: bool,
    pub bytes_written: u64,
    pub bytes_acknowledged: u64,
}

impl Connection {
    pub fn new(
        now: Time,
        socket: Socket,
        peer: IpAddr,
        state: State,
        is_raw: bool,
        protection: Protection,
    ) -> Self {
        Self {
            socket,
            peer,
            state,
            is_raw,
            protection,
            request: None,
            question: None,
            opened_at: now,
            deadline: None,
            decoder: Decoder::default(),
            partial: Vec::new(),
            bytes_read: 0,
            readable: state == State::Arrived,
            held: false,
            ending: false,
            failure: None,
            in_readers: false,
            encoder: Encoder::default(),
            outbox: Vec::new(),
            outbox_sent: 0,
            writable: state == State::Arrived,
            owes_writable: false,
            in_writers: false,
            bytes_written: 0,
            bytes_acknowledged: 0,
        }
    }

    /// Adds a frame to the outbox. Between a key's two ends, none goes out in the clear.
    pub fn put(&mut self, frame: Frame<'_>) {
        match &mut self.protection {
            Protection::None => self.encoder.put(frame, &mut self.outbox),
            Protection::Sealed(cipher) => cipher.put(frame, &mut self.outbox),
            Protection::Due | Protection::Offered(_) => {}
        }
    }

    fn wants_reading(&self) -> bool {
        self.readable
            && match self.state {
                State::Undialled | State::Dialling | State::Ended => false,
                State::Leaving => true,
                State::Open => !self.held || self.ending,
                _ => !self.is_raw,
            }
    }
}

/// Buffers that connections borrow for as long as they have bytes to keep.
#[derive(Debug, Default)]
pub struct Spares(Vec<Vec<u8>>);

impl Spares {
    pub fn provide<'a>(&mut self, buffer: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        if buffer.capacity() == 0 {
            *buffer = self.0.pop().unwrap_or_default();
        }
        buffer
    }

    pub fn reclaim(&mut self, buffer: &mut Vec<u8>) {
        let mut buffer = mem::take(buffer);
        if buffer.capacity() > 0 && self.0.len() < TCP_SPARE_BUFFERS {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}

#[derive(Debug, Default)]
pub struct Table {
    pub all: HashMap<ChannelId, Connection>,
    serial: u64,
    /// Those that a new arrival may displace, oldest first.
    pub half_open: BTreeSet<ChannelId>,
    /// The same for those that have keys. Only another of them displaces one.
    pub half_open_keyed: BTreeSet<ChannelId>,
    /// The raw channels that the consumer knows of.
    pub raw: BTreeSet<(IpAddr, ChannelId)>,
    readers: VecDeque<ChannelId>,
    writers: VecDeque<ChannelId>,
    timers: BTreeSet<(Time, ChannelId)>,
}

impl Table {
    pub fn insert(&mut self, connection: Connection, deadline: Time) -> ChannelId {
        self.serial += 1;
        let id = ChannelId(Carrier::Tcp.mark(self.serial));
        self.all.insert(id, connection);
        self.set_deadline(id, Some(deadline));
        id
    }

    pub fn in_state(&mut self, id: ChannelId, state: State) -> Option<&mut Connection> {
        (self.all.get_mut(&id)).filter(|connection| connection.state == state)
    }

    /// Takes a connection out of every index, and leaves it in `all`.
    pub fn unlist(&mut self, id: ChannelId) {
        self.set_deadline(id, None);
        self.half_open.remove(&id);
        self.half_open_keyed.remove(&id);
        if let Some(connection) = self.all.get(&id) {
            self.raw.remove(&(connection.peer, id));
        }
    }

    pub fn raw_channels_with(&self, peer: IpAddr) -> impl Iterator<Item = ChannelId> {
        let range = (peer, ChannelId(0))..=(peer, ChannelId(u64::MAX));
        self.raw.range(range).map(|&(_, id)| id)
    }

    pub fn set_deadline(&mut self, id: ChannelId, deadline: Option<Time>) {
        if let Some(connection) = self.all.get_mut(&id) {
            if let Some(old) = mem::replace(&mut connection.deadline, deadline) {
                self.timers.remove(&(old, id));
            }
            self.timers.extend(deadline.map(|at| (at, id)));
        }
    }

    pub fn first_timer(&self) -> Option<(Time, ChannelId)> {
        self.timers.first().copied()
    }

    /// Puts a connection in line to be read, if it may be.
    pub fn queue_reader(&mut self, id: ChannelId) {
        if let Some(connection) = self.all.get_mut(&id)
            && connection.wants_reading()
            && !mem::replace(&mut connection.in_readers, true)
        {
            self.readers.push_back(id);
        }
    }

    pub fn next_reader(&mut self) -> Option<ChannelId> {
        loop {
            let id = self.readers.pop_front()?;
            if let Some(connection) = self.all.get_mut(&id) {
                connection.in_readers = false;
                if connection.wants_reading() {
                    return Some(id);
                }
            }
        }
    }

    /// Has the next flush visit a connection.
    pub fn queue_writer(&mut self, id: ChannelId) {
        if let Some(connection) = self.all.get_mut(&id)
            && !mem::replace(&mut connection.in_writers, true)
        {
            self.writers.push_back(id);
        }
    }

    pub fn next_writer(&mut self) -> Option<ChannelId> {
        let id = self.writers.pop_front()?;
        if let Some(connection) = self.all.get_mut(&id) {
            connection.in_writers = false;
        }
        Some(id)
    }

    pub fn has_work(&self) -> bool {
        !self.readers.is_empty() || !self.writers.is_empty()
    }
}
