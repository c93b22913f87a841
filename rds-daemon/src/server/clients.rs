//! All connections to the Unix socket, and the answers to their requests.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use hashbrown::HashMap;
use mio::net::{UnixListener, UnixStream};
use mio::{Interest, Registry, Token};
use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::{Denial, FrameError, Info, Reply, Request, plain};
use slab::Slab;

use super::RealNode;
use super::binding::{Binding, Unannounced};
use super::claims::Claims;
use super::client::{Client, Reading};
use super::peer_credentials::peer_credentials;
use super::plain::PlainClients;
use crate::counters::LogLimit;
use crate::directory::QueryTicket;
use crate::host::Notice;
use crate::limits::{MAX_CLIENTS, MAX_UNSENT_REPLY_BYTES};
use crate::policy::{Act, Credentials};

/// How many connections one turn accepts.
const ACCEPTS_PER_TURN: usize = 32;

/// What answering a request takes.
pub(super) struct Service<'a> {
    pub now: Time,
    pub node: &'a mut RealNode,
    pub registry: &'a Registry,
    pub claims: &'a Claims,
    pub lifeline: BorrowedFd<'a>,
    pub info: &'a dyn Fn(&RealNode) -> Info,
}

#[derive(Debug)]
pub(super) struct Clients {
    listener: UnixListener,
    /// The listener may have connections that no new event will tell of.
    pub accepting: bool,
    /// A client's key is its mio token.
    table: Slab<Client>,
    /// A socket has a connection for each process that shares it.
    by_socket: HashMap<SocketId, Vec<usize>>,
    plain: PlainClients,
    ready: VecDeque<usize>,
    /// This turn's binds, by client.
    unannounced: Vec<(usize, Unannounced)>,
    /// The clients that await a listing. None is removed until it has had it.
    queries: BTreeMap<QueryTicket, usize>,
    unsent_bytes: usize,
    /// Given up for a moment when there are no more, so that a newcomer can be told so.
    spare_descriptor: Option<File>,
    log_limit: LogLimit,
}

impl Clients {
    pub fn new(mut listener: UnixListener, registry: &Registry, token: Token) -> io::Result<Self> {
        registry.register(&mut listener, token, Interest::READABLE)?;
        Ok(Self {
            listener,
            accepting: true,
            table: Slab::new(),
            by_socket: HashMap::new(),
            plain: PlainClients::default(),
            ready: VecDeque::new(),
            unannounced: Vec::new(),
            queries: BTreeMap::new(),
            unsent_bytes: 0,
            spare_descriptor: File::open("/").ok(),
            log_limit: LogLimit::default(),
        })
    }

    pub fn has_work(&self) -> bool {
        self.accepting || !self.ready.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.plain.next_deadline()
    }

    /// A stale token costs its new holder one empty read.
    pub fn mark_ready(&mut self, key: usize, closing: bool) {
        if let Some(client) = self.table.get_mut(key) {
            client.closing |= closing;
            if !std::mem::replace(&mut client.ready, true) {
                self.ready.push_back(key);
            }
        }
    }

    pub fn accept(&mut self, registry: &Registry) {
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.accepting {
                return;
            }
            match self.listener.accept() {
                Ok((stream, _)) if self.table.len() < MAX_CLIENTS => self.admit(stream, registry),
                Ok((stream, _)) => {
                    turn_away(stream, format!("it has its limit of {MAX_CLIENTS} clients"))
                }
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
                            turn_away(stream, format!("it cannot take another client: {cause}"))
                        }
                        Err(_) => self.accepting = false,
                    }
                    self.spare_descriptor = File::open("/").ok();
                }
            }
        }
    }

    fn admit(&mut self, mut stream: UnixStream, registry: &Registry) {
        let entry = self.table.vacant_entry();
        let admitted = peer_credentials(stream.as_fd()).and_then(|who| {
            registry.register(
                &mut stream,
                Token(entry.key()),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            Ok(who)
        });
        match admitted {
            Ok(who) => drop(entry.insert(Client::new(stream, who))),
            Err(cause) => turn_away(stream, format!("it cannot take another client: {cause}")),
        }
    }

    /// Gives each ready client one read and one request.
    pub fn serve(&mut self, service: &mut Service<'_>) {
        for key in self.plain.sweep(service.now).into_iter().flatten() {
            self.mark_ready(key, false);
        }
        for _ in 0..self.ready.len() {
            let Some(key) = self.ready.pop_front() else {
                break;
            };
            let Some(client) = self.table.get_mut(key) else {
                continue;
            };
            client.ready = false;
            let reading = match client.socket {
                Some(id) => {
                    let reading = client.read();
                    service.node.wake(id);
                    if reading == Reading::Ended {
                        self.part(key, id, service);
                    }
                    reading
                }
                None => match self.plain.serve(key, client, service) {
                    Some(Reading::Ended) => self.remove(key),
                    Some(reading) => reading,
                    None => self.converse(key, service),
                },
            };
            if reading == Reading::More {
                self.mark_ready(key, false);
            }
        }
    }

    fn part(&mut self, key: usize, id: SocketId, service: &mut Service<'_>) {
        match self.by_socket.get_mut(&id) {
            Some(keys) if keys.len() > 1 => {
                keys.retain(|&other| other != key);
                self.remove(key);
            }
            // We hang up in turn once its ring is stored, which is what `close` awaits.
            _ => {
                self.table[key].has_ended = true;
                service.node.hang_up(service.now, id);
            }
        }
    }

    /// Serves a client that has no socket. It is not read while a reply to it is owed or unsent.
    fn converse(&mut self, key: usize, service: &mut Service<'_>) -> Reading {
        if self.table[key].awaiting || !self.flush(key, None) {
            return Reading::Drained;
        }
        let client = &mut self.table[key];
        match client.next_request() {
            Ok(Some(request)) => {
                if let Some(reply) = self.answer(key, &request, service) {
                    self.flush(key, Some(&reply));
                }
                Reading::More
            }
            Ok(None) => match client.read() {
                Reading::Ended => self.remove(key),
                Reading::Drained if !client.has_whole_frame() => Reading::Drained,
                _ => Reading::More,
            },
            Err(FrameError::Version {
                theirs: plain::MAGIC,
            }) => {
                self.plain.admit(key, client.take_incoming());
                Reading::More
            }
            Err(error) => {
                if matches!(error, FrameError::Version { .. }) {
                    client.ring();
                }
                if self.log_limit.admits(service.now) {
                    tracing::warn!(pid = client.owner.pid, "dropping a client: {error}");
                }
                self.remove(key)
            }
        }
    }

    /// None means that the reply comes later: to a query, or to a client that is now a socket.
    fn answer(
        &mut self,
        key: usize,
        request: &Request,
        service: &mut Service<'_>,
    ) -> Option<Reply> {
        let sharers = match request {
            Request::Reattach { id, .. } => self.by_socket.get(id).map_or(&[][..], Vec::as_slice),
            _ => &[],
        };
        let is_closing = sharers.iter().any(|&other| self.table[other].has_ended);
        let client = &mut self.table[key];
        if matches!(request, Request::Info | Request::Query(_))
            && let Err(denial) =
                (service.node).permit(service.now, &client.credentials, Act::Attach)
        {
            return Some(Reply::Denied(denial));
        }
        let binding = Binding {
            now: service.now,
            node: service.node,
            claims: service.claims,
            lifeline: service.lifeline,
            client,
        };
        let bound = match *request {
            Request::Info | Request::Query(_) if self.unsent_bytes > MAX_UNSENT_REPLY_BYTES => Err(
                Denial::Exhausted("too many of its replies are unread".into()),
            ),
            Request::Info => {
                let mut info = (service.info)(service.node);
                (service.node.access()).conceal(&client.credentials, &mut info);
                return Some(Reply::Info(info));
            }
            Request::Query(query) => match service.node.query(query) {
                Ok(ticket) => {
                    client.awaiting = true;
                    self.queries.insert(ticket, key);
                    return None;
                }
                Err(denial) => Err(denial),
            },
            Request::Bind { port, layout } => binding.bind(port, layout).map(|socket| {
                let id = socket.id;
                self.unannounced.push((key, socket));
                id
            }),
            // Its next try finds the socket closed.
            Request::Reattach { .. } if is_closing => {
                Err(Denial::Exhausted("the socket is being closed".into()))
            }
            Request::Reattach { id, token, layout } if !sharers.is_empty() => {
                binding.join(id, token, layout, sharers.len())
            }
            Request::Reattach { id, token, layout } => binding.reattach(id, token, layout),
            Request::Adopt { addr, layout } => binding.adopt(addr, layout),
        };
        client.take_descriptor();
        let id = match bound {
            Ok(id) => id,
            Err(denial) => return Some(Reply::Denied(denial)),
        };
        client.socket = Some(id);
        // From here on it is only rung, so room to write is no news.
        let _ = service
            .registry
            .reregister(&mut client.stream, Token(key), Interest::READABLE);
        self.by_socket.entry(id).or_default().push(key);
        None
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

    fn remove(&mut self, key: usize) -> Reading {
        self.unsent_bytes -= self.table.remove(key).unsent_bytes();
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
                self.table[key].awaiting = false;
                self.flush(
                    key,
                    Some(&listing.map_or_else(Reply::Denied, Reply::Listing)),
                );
                self.mark_ready(key, false);
            }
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
                        self.remove(key);
                    }
                }
            }
        }
    }
}

fn turn_away(stream: UnixStream, why: String) {
    let mut client = Client::new(stream, Credentials::default());
    client.queue(&Reply::Denied(Denial::Exhausted(why)));
    client.flush();
}
