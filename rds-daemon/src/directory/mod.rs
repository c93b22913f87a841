//! The node's side of the cluster's directory: what its sockets hold and ask, put to the subnet.
//!
//! The subnet keeps the master told of what is held. This module stores it, answers the sockets, and
//! gives up on their behalf when there is no master.

mod holdings;
mod lookups;
mod news;
mod queries;
mod waiting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rds_ib::subnet::{Member, QueryId, Subnet};
use rds_ib::{Hca, LookupId, Time};
use rds_proto::cluster::{ClusterId, Listing, Mgid, Name, Query};
use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_proto::local::question::{Answer, Question};
use rds_sock::shared::SharedMemory;

use self::holdings::Holdings;
use self::lookups::Followed;
pub use self::queries::QueryTicket;
use self::waiting::Waiting;
use crate::host::{Asker, Errand, Host};
use crate::limits::MASTER_WAIT;
use crate::session::Sessions;
use crate::store::{RecordId, StoreMemory};

#[derive(Debug)]
pub struct Directory {
    pub subnet: Subnet,
    /// Since this daemon started. If so, its successor needs the subnet's memory.
    pub has_met_others: bool,
    cluster: ClusterId,
    /// Where the subnet's memory is stored, once it has some.
    memory_record: Option<RecordId>,
    holdings: Holdings,
    /// The groups whose senders all know of this host.
    joined: BTreeSet<Mgid>,
    subscribed: bool,
    /// Whether a group with no known member is waiting for a master to confirm that.
    doubts_groups: bool,
    followed: BTreeMap<Name, Followed>,
    /// The sockets that have been told where a name leads, since one last changed.
    resolvers: BTreeSet<SocketId>,
    /// Each with the user whose share it counts in.
    host_lookups: BTreeMap<LookupId, (Question, u32)>,
    waiting: Waiting,
    queries: BTreeMap<QueryId, (QueryTicket, Query)>,
    last_query: u64,
    listings: VecDeque<(QueryTicket, Result<Listing, Denial>)>,
}

impl Directory {
    pub fn new(subnet: Subnet, cluster: ClusterId, memory_record: Option<RecordId>) -> Self {
        Self {
            subnet,
            has_met_others: false,
            cluster,
            memory_record,
            holdings: Holdings::default(),
            joined: BTreeSet::new(),
            subscribed: false,
            doubts_groups: false,
            followed: BTreeMap::new(),
            resolvers: BTreeSet::new(),
            host_lookups: BTreeMap::new(),
            waiting: Waiting::default(),
            queries: BTreeMap::new(),
            last_query: 0,
            listings: VecDeque::new(),
        }
    }

    /// Acts on what the sockets have asked, lets the subnet transmit, and acts on its news.
    #[inline]
    pub fn turn<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        sessions: &mut Sessions,
        hca: &mut impl Hca,
    ) {
        while let Some(errand) = host.agenda.errands.pop_front() {
            self.run_errand(host, hca, errand);
        }
        while let Some(peer) = sessions.next_unreached() {
            self.subnet.want_path(peer);
        }
        self.subnet.turn(host.now, hca);
        self.take_news(host, sessions, hca);
        if self.doubts_groups && self.subnet.masterless_since().is_none() {
            self.confirm_groups(host);
        }
        if self.give_up_at().is_some_and(|at| at <= host.now) {
            self.give_up(host);
            self.give_up_queries(sessions, hca);
        }
        self.waiting.deliver(host);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        [self.subnet.next_deadline(), self.give_up_at()]
            .into_iter()
            .flatten()
            .min()
    }

    /// When those who wait for a master are told that there is none.
    #[inline]
    fn give_up_at(&self) -> Option<Time> {
        if self.waiting.awaits_master() || !self.queries.is_empty() {
            Some(self.subnet.masterless_since()? + MASTER_WAIT)
        } else {
            None
        }
    }

    fn give_up<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        self.waiting.explanation = self.subnet.why_masterless();
        for question in self.waiting.for_master() {
            match question {
                Question::Hold { holding } => self.hold_without_master(host, holding),
                Question::FindService { name } => self.stop_following(name),
                Question::FindGroup { group } => host.close_roster_if_unused(group),
                _ => {}
            }
            self.waiting.answer_all(question, Answer::NoMaster);
        }
    }

    fn run_errand<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        errand: Errand,
    ) {
        match errand {
            Errand::Question {
                asker,
                question,
                spare,
            } => {
                let mut spare = Some(spare);
                let answer = self.consider(host, hca, asker, question, &mut spare);
                if !matches!(question, Question::Hold { .. } | Question::Release { .. }) {
                    self.resolvers.insert(asker.socket);
                }
                spare.inspect(|&record| host.store.erase(record));
                if !matches!(question, Question::Resume { .. }) {
                    self.waiting.add(asker, question, answer);
                }
            }
            Errand::Closed(socket) => {
                self.release_all(host, socket);
                self.resolvers.remove(&socket);
                self.waiting.forget(socket);
            }
            Errand::Follow(group) => {
                let addrs = host
                    .rosters
                    .get(group)
                    .into_iter()
                    .flat_map(|roster| roster.addrs());
                let known: Vec<_> = addrs
                    .map(|addr| Member {
                        host: addr.ip(),
                        port: addr.port(),
                    })
                    .collect();
                self.subnet.follow_group(group, &known);
            }
            Errand::Unfollow(group) => {
                self.subnet.unfollow_group(group);
                // If it was evicted, a socket may have been told that it has members.
                if host.rosters.is_full() {
                    self.outdate_names(host);
                }
            }
        }
    }

    /// None means that the answer comes later.
    fn consider<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        asker: Asker,
        question: Question,
        spare: &mut Option<RecordId>,
    ) -> Option<Answer> {
        let user = host.sharer(asker.socket);
        match question {
            Question::Release { holding } => {
                self.release(host, asker.socket, holding);
                Some(Answer::Done)
            }
            Question::Resume { holding } => {
                self.resume(host, asker.socket, holding, spare);
                None
            }
            _ if self.waiting.is_full_for(asker.socket) => Some(Answer::TooMany),
            Question::Hold { holding } => self.hold(host, asker.socket, holding, spare),
            Question::FindService { name } => self.find_service(host, user, name),
            Question::FindServiceAt { name, host: at } => {
                self.find_service_at(host, hca, user, name, at)
            }
            Question::FindGroup { group } => {
                let answer = self.find_group(host, user, group);
                host.limit_group_budget(asker.socket, group);
                answer
            }
        }
    }
}
