//! All connections to the Unix socket: their coming and going, and whose turn it is.

mod requests;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use hashbrown::HashMap;
use mio::net::UnixListener;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rds_ib::{RoutingHca, Time};
use rds_proto::datagram::SocketId;
use rds_proto::local::{Denial, Reply};
use rds_sock::os::monotonic_nanos;
use slab::Slab;

use super::RealNode;
use super::binding::Unannounced;
use super::callers::Callers;
use super::captures::Captures;
use super::claims::Claims;
use super::client::{Client, Reading, turn_away};
use super::disposal;
use super::examiner::Examiner;
use super::operator::Operator;
use super::peer_credentials::peer_credentials;
use super::plain::PlainClients;
use super::premises::Survey;
use super::stream::Stream;
use crate::directory::QueryTicket;
use crate::host::Notice;
use crate::limits::{ACCEPT_RETRY_TIME, ACCEPTS_PER_TURN, REQUEST_TURN_TIME};
use crate::quota::Item;

/// What answering a request takes.
pub(super) struct Service<'a> {
    pub now: Time,
    pub node: &'a mut RealNode,
    pub registry: &'a Registry,
    pub claims: &'a Claims,
    pub lifeline: BorrowedFd<'a>,
    pub hca: &'a mut RoutingHca,
    pub operator: &'a mut Operator,
    pub captures: &'a mut Captures,
}

#[derive(Debug)]
pub(super) struct Clients {
    listener: UnixListener,
    /// The listener may have connections that no new event will tell of.
    pub accepting: bool,
    /// When to try it again, after a failure that left a connection waiting.
    accept_at: Option<Time>,
    survey: Survey,
    /// A client's key is its mio token.
    table: Slab<Client>,
    /// A socket has a connection for each process that shares it.
    by_socket: HashMap<SocketId, Vec<usize>>,
    plain: PlainClients,
    /// Those to serve: the ones that have a socket, and the rest.
    ready: VecDeque<usize>,
    callers: Callers,
    /// This turn's binds, by client.
    unannounced: Vec<(usize, Unannounced)>,
    /// The clients that await a listing. None is removed until it has had it.
    queries: BTreeMap<QueryTicket, usize>,
    /// And those that await an examination, likewise.
    examiner: Examiner,
    unsent_bytes: usize,
    /// Given up for a moment when there are no more, so that a newcomer can be told so.
    spare_descriptor: Option<File>,
}

impl Clients {
    pub fn new(
        mut listener: UnixListener,
        registry: &Registry,
        token: Token,
        port: u16,
    ) -> io::Result<Self> {
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self {
            listener,
            accepting: true,
            accept_at: None,
            survey: Survey::new(),
            table: Slab::new(),
            by_socket: HashMap::new(),
            plain: PlainClients::default(),
            ready: VecDeque::new(),
            callers: Callers::default(),
            unannounced: Vec::new(),
            queries: BTreeMap::new(),
            examiner: Examiner::new(port),
            unsent_bytes: 0,
            spare_descriptor: File::open("/").ok(),
        })
    }

    fn has_callers(&self) -> bool {
        self.accepting || !self.callers.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.ready.is_empty() || (self.has_callers() && self.callers.paused_until().is_none())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let resume_at = self.callers.paused_until().filter(|_| self.has_callers());
        let deadlines = [self.plain.next_deadline(), self.accept_at, resume_at];
        deadlines.into_iter().flatten().min()
    }

    /// A stale token costs its new holder one empty read.
    pub fn mark_ready(&mut self, key: usize, closing: bool) {
        if let Some(client) = self.table.get_mut(key) {
            client.closing |= closing;
            if std::mem::replace(&mut client.ready, true) {
                return;
            }
            if client.socket.is_none() && client.tab.amounts[Item::Guests] > 0 {
                self.callers.push(client.credentials.uid, key);
            } else {
                self.ready.push_back(key);
            }
        }
    }

    fn accept(&mut self, service: &mut Service<'_>) {
        (service.node.accounts()).set_premises(self.survey.premises());
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.accepting {
                return;
            }
            if disposal::is_backed_up() {
                (self.accepting, self.accept_at) = (false, Some(service.now + ACCEPT_RETRY_TIME));
                return;
            }
            match self.listener.accept() {
                Ok((stream, _)) => self.admit(Stream::new(stream), service),
                Err(cause)
                    if matches!(
                        cause.kind(),
                        ErrorKind::Interrupted | ErrorKind::ConnectionAborted
                    ) => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.accepting = false,
                Err(cause) => {
                    self.spare_descriptor = None;
                    match self.listener.accept() {
                        Ok((stream, _)) => {
                            turn_away(Stream::new(stream), no_room(service.node, &cause))
                        }
                        Err(again) => {
                            self.accepting = false;
                            if again.kind() != ErrorKind::WouldBlock {
                                self.accept_at = Some(service.now + ACCEPT_RETRY_TIME);
                            }
                        }
                    }
                    self.spare_descriptor = File::open("/").ok();
                }
            }
        }
    }

    fn admit(&mut self, stream: Stream, service: &mut Service<'_>) {
        let node = &mut *service.node;
        let who = match peer_credentials(stream.as_fd()) {
            Ok(who) => who,
            Err(cause) => return turn_away(stream, no_room(node, &cause)),
        };
        if let Err(shortage) = node.accounts().check_connection(who.uid) {
            return turn_away(stream, node.refuse(service.now, who.uid, shortage));
        }
        let key = self.table.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE;
        let source = &mut SourceFd(&stream.as_fd().as_raw_fd());
        if let Err(cause) = service.registry.register(source, Token(key), interest) {
            return turn_away(stream, no_room(node, &cause));
        }
        let tab = node.accounts().open_tab(who.uid);
        self.table.insert(Client::new(stream, who, tab));
        self.recount(key, node);
    }

    /// Gives each ready socket one read, and the other connections their share of the time.
    pub fn serve(&mut self, service: &mut Service<'_>) {
        for key in self.plain.sweep(service.now).into_iter().flatten() {
            self.mark_ready(key, false);
        }
        for _ in 0..self.ready.len() {
            if let Some(key) = self.ready.pop_front() {
                self.serve_client(key, service);
            }
        }
        self.accepting |= self.accept_at.take_if(|at| *at <= service.now).is_some();
        if self.has_callers() && self.callers.resume(service.now) {
            self.serve_callers(service);
        }
    }

    fn serve_callers(&mut self, service: &mut Service<'_>) {
        let start = clock();
        if self.accepting {
            self.accept(service);
        }
        let mut now = clock();
        // Those that only connect and hang up must leave as fast as they come.
        let end = now + REQUEST_TURN_TIME.max(2 * (now - start));
        while now < end
            && let Some(key) = self.callers.pop()
        {
            self.serve_client(key, service);
            now = clock();
        }
        self.callers.charge(start, now);
        let longest = &mut service.operator.longest_requests;
        *longest = (now - start).max(*longest);
    }

    /// Gives a client one read, or one request.
    fn serve_client(&mut self, key: usize, service: &mut Service<'_>) {
        let Some(client) = self.table.get_mut(key) else {
            return;
        };
        // The entry may be one that an earlier holder of the key left.
        if !std::mem::take(&mut client.ready) {
            return;
        }
        let reading = match client.socket {
            Some(id) => {
                let reading = client.read();
                service.node.wake(id);
                if reading == Reading::Ended {
                    self.part(key, id, service);
                }
                reading
            }
            None => {
                let reading = match self.plain.serve(key, client, service) {
                    Some(Reading::Ended) => self.remove(key, service.node),
                    Some(reading) => reading,
                    None => self.converse(key, service),
                };
                self.recount(key, service.node);
                reading
            }
        };
        if reading == Reading::More {
            self.mark_ready(key, false);
        }
    }

    /// Brings a client's tab up to date. The first connection of a socket is counted with that.
    fn recount(&mut self, key: usize, node: &mut RealNode) {
        let Some(client) = self.table.get_mut(key) else {
            return;
        };
        let plain = self.plain.footprint(key);
        let keys = client.socket.and_then(|id| self.by_socket.get(&id));
        let has_socket = plain.has_socket || keys.is_some_and(|keys| keys.first() == Some(&key));
        for (item, amount) in [
            (Item::Guests, usize::from(!has_socket)),
            (Item::Queries, usize::from(client.awaiting)),
            (Item::Requests, plain.request_bytes),
            (Item::Replies, plain.reply_bytes + client.unsent_bytes()),
        ] {
            node.accounts().set(&mut client.tab, item, amount as u64);
        }
    }

    fn part(&mut self, key: usize, id: SocketId, service: &mut Service<'_>) {
        match self.by_socket.get_mut(&id) {
            Some(keys) if keys.len() > 1 => {
                keys.retain(|&other| other != key);
                let first = keys[0];
                self.remove(key, service.node);
                self.recount(first, service.node);
            }
            // We hang up in turn once its ring is stored, which is what `close` awaits.
            _ => {
                self.table[key].has_ended = true;
                service.node.hang_up(service.now, id);
            }
        }
    }

    /// Sends `reply` and whatever is before it, and returns whether all has gone.
    fn flush(&mut self, key: usize, reply: Option<&Reply>) -> bool {
        let client = &mut self.table[key];
        self.unsent_bytes -= client.unsent_bytes();
        reply.inspect(|reply| client.queue(reply));
        client.flush();
        self.unsent_bytes += client.unsent_bytes();
        client.unsent_bytes() == 0
    }

    fn remove(&mut self, key: usize, node: &mut RealNode) -> Reading {
        let client = self.table.remove(key);
        self.unsent_bytes -= client.unsent_bytes();
        node.accounts().close_tab(client.tab);
        Reading::Ended
    }

    /// Answers the binds that the turn has committed. It must precede `pass_on`, which removes clients.
    pub fn announce_binds(&mut self, now: Time, node: &mut RealNode, lifeline: BorrowedFd<'_>) {
        while let Some((key, socket)) = self.unannounced.pop() {
            let id = socket.id;
            if let Err(denial) = socket.announce(&mut self.table[key], lifeline) {
                self.flush(key, Some(&Reply::Denied(denial)));
                node.hang_up(now, id);
            }
        }
    }

    /// Tells clients what the turn has committed.
    pub fn pass_on(&mut self, node: &mut RealNode, claims: &Claims) {
        while let Some((ticket, listing)) = node.next_listing() {
            if let Some(key) = self.queries.remove(&ticket) {
                self.reply_late(key, listing.map(Reply::Listing), node);
            }
        }
        for (key, examination) in self.examiner.take_answers(clock, node) {
            self.reply_late(key, Ok(Reply::Examination(examination)), node);
        }
        while let Some(notice) = node.next_notice() {
            if let Some(key) = self.plain.note(notice) {
                self.mark_ready(key, false);
            }
            match notice {
                Notice::Wake(id) => {
                    for &key in self.by_socket.get(&id).into_iter().flatten() {
                        self.table[key].ring();
                    }
                }
                Notice::Closed(id) => {
                    claims.revoke(id);
                    for key in self.by_socket.remove(&id).into_iter().flatten() {
                        self.remove(key, node);
                    }
                }
            }
        }
    }
}

fn clock() -> Time {
    Time::from_nanos(monotonic_nanos())
}

fn no_room(node: &mut RealNode, cause: &io::Error) -> Denial {
    node.note_turned_away();
    Denial::Exhausted(format!("it cannot take another client: {cause}"))
}
