//! The work that the host's side hands the sessions: flows, watches, and the lines at ports.

use std::net::{IpAddr, SocketAddr};

use rds_proto::cluster::Mgid;
use rds_proto::datagram::{Fate, PING_PORT, Refusal, SocketId};
use rds_proto::local::record::{EventRecord, Subject};
use rds_proto::session::{DataFrame, SocketWatch};
use rds_sock::shared::SharedMemory;

use super::connection::Connection;
use super::grants::Turn;
use super::table::NoSession;
use super::{Session, SessionKey, Sessions};
use crate::host::{Agenda, FlowId, Host, Waiter, push_live};
use crate::limits::{ALLOWANCE_BYTES, TURN_BYTES};
use crate::store::StoreMemory;

impl Sessions {
    /// Does all that is on the host's agenda.
    pub fn take_agenda<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        if self.postponed_at.take_if(|at| *at < host.now).is_some() {
            host.agenda.runnable.append(&mut self.postponed.runnable);
            host.agenda.watches.append(&mut self.postponed.watches);
            host.agenda.gaps.append(&mut self.postponed.gaps);
            host.agenda
                .departures
                .append(&mut self.postponed.departures);
            // A later large datagram has displaced the fragments, and must not be withdrawn for them.
            let withdrawn = self.postponed.withdrawn.drain(..);
            let still_due = withdrawn.filter(|&(port, to)| !host.flows.is_mid_datagram(port, to));
            host.agenda.withdrawn.extend(still_due);
        }
        while let Some(flow) = host.agenda.runnable.pop_front() {
            self.enlist(host, flow);
        }
        while let Some((source_port, destination)) = host.agenda.withdrawn.pop_front() {
            if let Some(session) = self.touch_peer(destination.ip())
                && session
                    .stream
                    .log_withdrawal(&mut host.store, source_port, destination.port())
                    .is_err()
            {
                self.postpone(host)
                    .withdrawn
                    .push_back((source_port, destination));
            }
        }
        while let Some(peer) = host.agenda.hurried.pop_front() {
            if let Some(Session {
                stream,
                connection: Some(connection),
                ..
            }) = self.touch_peer(peer)
                && let Some(duplex) = &mut connection.duplex
            {
                duplex.outbound.hurry(stream);
            }
        }
        while let Some((watcher, watcher_port, subject, wanted)) = host.agenda.watches.pop_front() {
            self.pass_on_watch(host, watcher, watcher_port, subject, wanted);
        }
        while let Some(socket) = host.agenda.departures.pop_front() {
            self.announce_departure(host, socket);
        }
        while let Some((group, peer)) = host.agenda.gaps.pop_front() {
            self.pay_gap(host, group, peer);
        }
    }

    /// Tells a group's members that they may have missed datagrams, without waiting for the next.
    fn pay_gap<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        group: Mgid,
        peer: IpAddr,
    ) {
        let Some(port) = host.gap_due(group, peer) else {
            return;
        };
        if peer == host.addr {
            host.take_gap(group, peer);
            host.announce_gap(port, peer);
            return;
        }
        let Ok(key) = self.open(host, peer) else {
            return self.postpone(host).gaps.push_back((group, peer));
        };
        let session = self.touch(key);
        if !session.connection.as_ref().is_some_and(Connection::is_up) {
            // A greeting may start the stream afresh, so the debt waits for it.
            session.owes_gaps_since.get_or_insert(host.now);
        } else if (session.stream)
            .log_withdrawal(&mut host.store, PING_PORT, port)
            .is_ok()
        {
            host.take_gap(group, peer);
        } else {
            self.postpone(host).gaps.push_back((group, peer));
        }
    }

    /// Puts a flow in the line that it takes its turns from.
    fn enlist<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, id: FlowId) {
        let Some(destination) = host.flows.get(id).map(|flow| flow.saved.destination) else {
            return;
        };
        if destination.ip() == host.addr {
            let is_live = |waiter: &Waiter| !matches!(*waiter, Waiter::Local(flow) if host.flows.get(flow).is_none());
            push_live(
                &mut host.ports.entry(destination.port()).waiting,
                Waiter::Local(id),
                is_live,
            );
            host.ports.mark_due(destination.port());
            return;
        }
        match self.open(host, destination.ip()) {
            Ok(key) => self.touch(key).stream.enlist(id, &host.flows),
            Err(NoSession::TooMany) => host.turn_away(id, Fate::Refused(Refusal::TooManyPeers)),
            Err(NoSession::StoreFull) => self.postpone(host).runnable.push_back(id),
        }
    }

    /// Where to leave work for the next turn. The store's retry timer makes sure that one comes.
    fn postpone<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) -> &mut Agenda {
        host.note_store_full();
        self.postponed_at = Some(host.now);
        &mut self.postponed
    }

    fn pass_on_watch<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        watcher: SocketId,
        watcher_port: u16,
        subject: Subject,
        wanted: bool,
    ) {
        let peer = match subject {
            Subject::AllPeers => return,
            Subject::Peer { peer } => peer,
            Subject::Socket { addr, .. } => addr.ip(),
        };
        if !wanted && !self.by_peer.contains_key(&peer) {
            return;
        }
        let key = match self.open(host, peer) {
            Ok(key) => key,
            // It cannot be reached, which is all that "down" claims.
            Err(NoSession::TooMany) => return host.tell(watcher, EventRecord::PeerDown { peer }),
            Err(NoSession::StoreFull) => {
                let watch = (watcher, watcher_port, subject, wanted);
                return self.postpone(host).watches.push_back(watch);
            }
        };
        let session = self.touch(key);
        match (subject, &mut session.connection) {
            (Subject::Socket { id, .. }, Some(connection)) => {
                let watch = SocketWatch {
                    socket: id,
                    watcher_port,
                };
                connection.queue(if wanted {
                    DataFrame::Watch { watch }
                } else {
                    DataFrame::Unwatch { watch }
                });
            }
            (Subject::Peer { .. }, _) if wanted => session.liveness.welcome(host, peer, watcher),
            _ => {}
        }
    }

    /// Tells the watchers of a closed socket, each once the socket has nothing more on its way to it.
    fn announce_departure<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
    ) {
        let here = host.addr;
        let told = host.announce_closed(here, socket, |host, port| {
            host.has_departed(socket, SocketAddr::new(here, port))
        });
        if told.is_err() {
            self.postpone(host).departures.push_back(socket);
        }
        let first = (
            SocketWatch {
                socket,
                watcher_port: 0,
            },
            SessionKey(0),
        );
        let watches: Vec<_> = self
            .watched
            .range(first..)
            .take_while(|(watch, _)| watch.socket == socket)
            .copied()
            .collect();
        for (watch, key) in watches {
            self.review_watch(host, key, watch, true);
        }
    }

    /// Begins, ends or answers a peer's watch of one of our sockets.
    pub(super) fn review_watch<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &Host<M, R>,
        key: SessionKey,
        watch: SocketWatch,
        wanted: bool,
    ) {
        let watcher = SocketAddr::new(self.table[key.0].stream.peer(), watch.watcher_port);
        let departed = wanted && host.has_departed(watch.socket, watcher);
        let keep = wanted && !departed;
        let changed = if keep {
            self.watched.insert((watch, key))
        } else {
            self.watched.remove(&(watch, key))
        };
        if let Some(connection) = &mut self.touch(key).connection {
            if changed {
                connection.watch_count = if keep {
                    connection.watch_count + 1
                } else {
                    connection.watch_count - 1
                };
            }
            if departed {
                connection.queue(DataFrame::SocketClosed { watch });
            }
        }
    }

    /// Gives everyone in a due port's line a turn, while the port has room. Returns whether any
    /// datagram moved.
    pub fn serve_ports<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) -> bool {
        let delivered = host.counters.datagrams_delivered;
        for _ in 0..host.ports.due_count() {
            let Some(port) = host.ports.pop_due() else {
                break;
            };
            let entry = host.ports.entry(port);
            let (waiting, senders) = (
                entry.waiting.len(),
                entry.sharers.max(entry.waiting.len() as u64),
            );
            // Fixed for the round, so that the last in line gets as much as the first.
            let room = host.room_at(port);
            let share = (room / senders.max(1)).max(room.min(ALLOWANCE_BYTES));
            for _ in 0..waiting {
                if host.room_at(port) == 0 {
                    break;
                }
                let Some(waiter) = host.ports.entry(port).waiting.pop_front() else {
                    break;
                };
                let turn = self.serve_waiter(host, port, waiter, share);
                if turn != Turn::Served {
                    host.ports.entry(port).waiting.push_back(waiter);
                }
                if turn == Turn::StoreFull {
                    host.ports.mark_starved(port);
                    host.note_store_full();
                }
            }
            host.ports.forget_if_unused(port);
        }
        host.counters.datagrams_delivered != delivered
    }

    fn serve_waiter<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        waiter: Waiter,
        share: u64,
    ) -> Turn {
        match waiter {
            Waiter::Lane(key) => match &mut self.touch(key).connection {
                Some(connection) => {
                    connection
                        .grants
                        .serve(host, port, share, &mut connection.control_frames)
                }
                None => Turn::Served,
            },
            Waiter::Kernels => {
                host.agenda.relieved.push_back(port);
                Turn::Served
            }
            Waiter::Local(id) => {
                if host.deliver_locally(id, share.min(2 * TURN_BYTES)).is_err() {
                    return Turn::StoreFull;
                }
                if let Some(flow) = host.flows.get_mut(id) {
                    flow.in_line = false;
                }
                host.stir(id);
                Turn::Served
            }
        }
    }
}
