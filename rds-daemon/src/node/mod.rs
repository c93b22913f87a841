//! The node: all of the daemon but its I/O.
//!
//! It is given an adapter, memory and the time, and hands back notices and its next deadline. The mio
//! loop is one driver of it, and the simulator is the other.

mod access;
mod audit;
mod info;
mod quotas;
mod recovery;
mod soundness;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ib::subnet::{self, SubnetConfig};
use rds_ib::{AllowList, Event, Hca, PeerRules, ServiceId, Time};
use rds_proto::cluster::{Listing, Query};
use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_proto::session::TrialRequest;
use rds_sock::shared::SharedMemory;

use crate::directory::{Directory, QueryTicket};
use crate::examination::Examinations;
use crate::host::{Host, Notice, Owner, Socket};
use crate::limits::{DOWN_AFTER, PAUSE_TIME, STORE_BYTES};
use crate::linux::Kernels;
use crate::log_limits::Cause;
use crate::session::Sessions;
use crate::store::StoreMemory;
use crate::timers::Timer;

#[derive(Clone, Debug)]
pub struct NodeConfig {
    /// The node's addresses, and its place in the cluster. The first address is its own. The seed
    /// is the source of all its randomness, and must differ at every start.
    pub subnet: SubnetConfig,
    /// For a new store. Its memory must be `store_file_bytes` of this.
    pub store_bytes: u64,
    /// Which transport reaches which peer. The adapter must have the same rules.
    pub peers: PeerRules,
}

impl NodeConfig {
    pub fn new(addr: IpAddr, seed: u64) -> Self {
        Self {
            subnet: SubnetConfig {
                down_after: DOWN_AFTER,
                ..SubnetConfig::new(vec![addr], seed)
            },
            store_bytes: STORE_BYTES,
            peers: PeerRules::default(),
        }
    }
}

/// Calls between turns only note what has happened. The next turn acts on it, and commits.
#[derive(Debug)]
pub struct Node<M, R> {
    host: Host<M, R>,
    sessions: Sessions,
    kernels: Kernels,
    directory: Directory,
    examinations: Examinations,
    rules: PeerRules,
    allowed: AllowList,
    /// The deadline as of the last turn's end, to notice a pause by.
    expected_by: Option<Time>,
}

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// Makes a socket on zeroed shared memory.
    pub fn bind(
        &mut self,
        port: u16,
        owner: Owner,
        memory: R,
    ) -> Result<(SocketId, SocketAddr), Denial> {
        self.host.bind(port, owner, memory)
    }

    /// Makes a socket on the memory of a client that outlived its daemon's state, and has taken over
    /// its own accounts.
    pub fn adopt(
        &mut self,
        port: u16,
        owner: Owner,
        memory: R,
    ) -> Result<(SocketId, SocketAddr), Denial> {
        self.host.adopt(port, owner, memory)
    }

    /// Undoes a bind or an adoption, before the next turn, when its client cannot be told of it.
    pub fn discard(&mut self, id: SocketId) {
        self.host.discard(id);
    }

    pub fn addr(&self) -> IpAddr {
        self.host.addr
    }

    pub fn socket_at(&self, port: u16) -> Option<SocketId> {
        self.host.ports.socket_at(port)
    }

    /// The recovered sockets that are open and have no rings, with how far each one's send ring has
    /// been taken. Until one is attached or hung up, its port is kept and its datagrams wait.
    pub fn detached_sockets(&self) -> Vec<(SocketId, u64)> {
        let ids = self.host.sockets_where(Socket::is_detached).into_iter();
        ids.filter_map(|id| Some((id, self.host.sockets.get(&id)?.saved.send_head)))
            .collect()
    }

    /// The port and the owner of such a socket.
    pub fn detached_owner(&self, id: SocketId) -> Option<(u16, Owner)> {
        let saved = &self
            .host
            .sockets
            .get(&id)
            .filter(|socket| socket.is_detached())?
            .saved;
        Some((
            saved.port,
            Owner {
                pid: saved.pid,
                uid: saved.uid,
                token: saved.token,
            },
        ))
    }

    /// The port of a socket that has its rings, if `token` is its owner's.
    pub fn attached_port(&self, id: SocketId, token: u128) -> Option<u16> {
        let socket = self.host.sockets.get(&id)?;
        let saved = &socket.saved;
        (!saved.closed && !socket.is_detached() && saved.token == token).then_some(saved.port)
    }

    /// Gives a recovered socket its rings back. False means that there is no such socket.
    pub fn attach(&mut self, id: SocketId, memory: R) -> bool {
        self.host.attach(id, memory)
    }

    /// The client rang its doorbell.
    pub fn wake(&mut self, id: SocketId) {
        self.host.wake(id);
    }

    /// The client has gone, or will send no more. What is in its ring is still taken.
    pub fn hang_up(&mut self, now: Time, id: SocketId) {
        self.host.now = now;
        self.host.hang_up(id);
    }

    /// Whether a line that this user caused may be logged.
    pub fn may_log(&mut self, now: Time, uid: u32) -> bool {
        self.host.now = now;
        self.host.may_log(Cause::User(uid))
    }

    /// Says which addresses the hosts to join through have now.
    pub fn set_seeds(&mut self, now: Time, seeds: &[IpAddr]) {
        self.directory.subnet.set_seeds(now, seeds);
    }

    /// Ends all dealings with hosts outside `allowed`. The adapter must have the same list.
    pub fn set_allow_list(&mut self, now: Time, allowed: AllowList) {
        self.host.now = now;
        self.sessions.hang_up_outside(&mut self.host, &allowed);
        self.kernels.hang_up_outside(&mut self.host, &allowed);
        self.directory.subnet.hang_up_outside(now, &allowed);
        self.allowed = allowed;
    }

    /// Has the session with `peer` connect anew, and returns whether there is one.
    pub fn reset(&mut self, now: Time, peer: IpAddr) -> bool {
        self.host.now = now;
        self.sessions.reset(&mut self.host, peer) || self.kernels.reset(&mut self.host, peer)
    }

    /// Asks the cluster's master. The answer comes from [`next_listing`](Self::next_listing).
    pub fn query(&mut self, query: Query) -> Result<QueryTicket, Denial> {
        self.directory.query(query)
    }

    pub fn next_listing(&mut self) -> Option<(QueryTicket, Result<Listing, Denial>)> {
        let mut next = self.directory.next_listing();
        if let Some((_, Ok(Listing::Paths(paths)))) = &mut next {
            // The directory knows only of sessions with daemons.
            for path in paths {
                path.active |= self.kernels.is_connected(path.remote);
            }
        }
        next
    }

    /// Starts to examine the way to `host`. What it finds comes from [`examinations`](Self::examinations).
    pub(crate) fn examine(&mut self, now: Time, host: IpAddr) {
        self.examinations.begin(now, host, &self.rules);
    }

    pub(crate) fn examinations(&mut self) -> &mut Examinations {
        &mut self.examinations
    }

    /// Sets how long a socket's rings are watched after its last work. Meanwhile the node asks for
    /// one turn after another, and its client needs no doorbell.
    pub fn set_patience(&mut self, patience: Duration) {
        self.host.patience = patience;
    }

    /// Does a bounded amount of everything, and returns whether there was anything to do.
    ///
    /// Nothing is seen by a peer or a client before the one commit near the end.
    pub fn turn(&mut self, now: Time, hca: &mut impl Hca) -> bool {
        self.host.now = now;
        if self
            .expected_by
            .is_some_and(|expected| now - expected > PAUSE_TIME)
        {
            (self.sessions.awake_since, self.kernels.awake_since) = (now, now);
            self.directory.subnet.resume(now);
            self.host.counters.pauses += 1;
        }
        hca.poll(now);
        let mut worked = self.take_events(hca);
        // Before the rings, so that a datagram goes to every member that has been acknowledged.
        worked |= self
            .directory
            .take_news(&mut self.host, &mut self.sessions, hca);
        worked |= self.host.serve_sockets();
        // After the rings and before any transmission, so that nothing is sent past its deadline.
        self.run_timers();
        self.directory.turn(&mut self.host, &mut self.sessions, hca);
        self.take_agenda();
        worked |= self.sessions.serve_ports(&mut self.host);
        self.take_agenda();
        (self.examinations).turn(&mut self.host, hca, &mut self.kernels, &self.allowed);
        self.kernels.serve_due(&mut self.host, hca);
        self.sessions.serve_due(&mut self.host, hca);
        self.host.commit();
        hca.flush(now);
        self.expected_by = self.own_deadline().map(|at| at.max(now));
        worked
    }

    #[inline]
    fn take_agenda(&mut self) {
        self.kernels.take_agenda(&mut self.host);
        self.sessions.take_agenda(&mut self.host);
    }

    fn take_events(&mut self, hca: &mut impl Hca) -> bool {
        let (host, sessions) = (&mut self.host, &mut self.sessions);
        let (kernels, directory) = (&mut self.kernels, &mut self.directory);
        let examinations = &mut self.examinations;
        let (now, mut any) = (host.now, false);
        while let Some(event) = hca.next_event(now) {
            any = true;
            let subnet = &mut directory.subnet;
            match event {
                // Sessions first: theirs are nearly all the messages.
                Event::Message(channel, message) => {
                    if sessions.on_message(host, channel, message) {
                        continue;
                    }
                    if subnet.owns(channel) {
                        subnet.on_message(now, channel, message);
                    } else if kernels.owns(channel) {
                        kernels.on_message(host, channel, message);
                    } else {
                        examinations.on_message(channel, message);
                    }
                }
                Event::Writable(channel) if kernels.owns(channel) => kernels.on_writable(channel),
                Event::Established(channel) if kernels.owns(channel) => {
                    kernels.on_established(host, channel)
                }
                Event::Closed(channel, reason) if kernels.owns(channel) => {
                    kernels.on_closed(host, channel, reason)
                }
                Event::Replied(channel, reply) => kernels.on_reply(host, channel, &reply),
                Event::Writable(channel) if subnet.owns(channel) => subnet.on_writable(channel),
                Event::Writable(channel) => sessions.on_writable(channel),
                Event::Acknowledged(channel, bytes) => {
                    kernels.on_acknowledged(host, channel, bytes)
                }
                // The adapter had begun to listen to it when the list changed.
                Event::Request {
                    channel, remote, ..
                } if !self.allowed.allows(remote) => hca.disconnect(now, channel),
                Event::Request {
                    channel,
                    remote,
                    service,
                    private_data,
                } => match service {
                    subnet::SERVICE => subnet.on_request(now, hca, channel, remote, &private_data),
                    ServiceId::LINUX => {
                        kernels.on_request(host, hca, channel, remote, &private_data)
                    }
                    _ => match TrialRequest::recognise(&private_data) {
                        Some(trial) => examinations.on_request(host, hca, (channel, remote), trial),
                        None => sessions.on_request(host, hca, channel, remote, &private_data),
                    },
                },
                Event::Established(channel) if examinations.owns(channel) => {
                    examinations.on_established(now, channel)
                }
                Event::Closed(channel, reason) if examinations.owns(channel) => {
                    examinations.on_closed(now, channel, reason)
                }
                Event::Established(channel) if subnet.owns(channel) => {
                    subnet.on_established(now, channel);
                    directory.has_met_others = true;
                }
                Event::Established(channel) => sessions.on_established(host, channel),
                Event::Closed(channel, reason) if subnet.owns(channel) => {
                    subnet.on_closed(now, channel, reason)
                }
                Event::Closed(channel, reason) => sessions.on_closed(host, channel, reason),
                Event::Lookup { from, data, .. } => directory.on_lookup(now, hca, from, &data),
                Event::LookedUp(lookup, reply) => directory.on_looked_up(lookup, reply),
            }
        }
        any
    }

    fn run_timers(&mut self) {
        while let Some(timer) = self.host.timers.pop_due(self.host.now) {
            match timer {
                Timer::Session(key) => self.sessions.on_timer(key),
                Timer::Kernel(peer) => self.kernels.on_timer(peer),
                Timer::Flow(id) => self.host.expire(id),
                Timer::Linger(id) => self.host.close(id),
                Timer::FirstCall => self.sessions.allow_next_call(&mut self.host),
                Timer::StoreRetry => self.host.retry_starved(),
                Timer::Tidy => self.host.tidy(),
                Timer::Log => self.host.tell_left_out_lines(),
                Timer::Seal => self.host.seal_due = true,
            }
        }
    }

    /// What a turn left for the driver to do.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.host.notices.pop_front()
    }

    fn own_deadline(&self) -> Option<Time> {
        if self.host.has_work() || self.sessions.has_work() || self.kernels.has_work() {
            Some(self.host.now)
        } else {
            self.earliest_timer()
        }
    }

    fn earliest_timer(&self) -> Option<Time> {
        let deadlines = [
            self.host.timers.earliest(),
            self.directory.next_deadline(),
            self.examinations.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// When the next turn is due, if no packet comes and no doorbell rings.
    pub fn next_deadline(&self, hca: &impl Hca) -> Option<Time> {
        [self.own_deadline(), hca.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Whether a client whose rings are being watched has written something.
    pub(crate) fn has_ring_input(&self) -> bool {
        self.host.has_ring_input()
    }

    /// Whether another turn is known to have something to do, beyond watching rings.
    pub(crate) fn has_more_to_do(&self, now: Time, hca: &impl Hca) -> bool {
        let has_come = |deadline: Option<Time>| deadline.is_some_and(|at| at <= now);
        self.host.has_more_to_do()
            || self.sessions.has_work()
            || self.kernels.has_work()
            || has_come(hca.next_deadline())
            || has_come(self.earliest_timer())
    }

    /// Has the next turns look at every ring, and send the acknowledgements that peers are owed.
    pub fn begin_stop(&mut self) {
        for id in self.host.sockets_where(|_| true) {
            self.host.wake(id);
        }
        self.sessions.acknowledge_all();
    }

    /// Tells the peers that this node is stopping, and returns whether its store holds nothing that
    /// a successor or a peer would miss.
    pub fn finish_stop(&mut self, now: Time, hca: &mut impl Hca) -> bool {
        self.host.now = now;
        self.directory.subnet.stop(now, hca);
        self.kernels.hang_up_all(&mut self.host, hca);
        self.sessions.hang_up_all(&mut self.host, hca);
        hca.flush(now);
        self.host.commit();
        while self.host.store.has_unsealed() {
            self.host.store.seal_round(usize::MAX);
        }
        self.host.sockets.is_empty()
            && self.sessions.is_empty()
            && self.kernels.is_empty()
            && !self.directory.has_met_others
    }
}
