//! This host's side of the node: sockets, ports, and the flows that leave them.
//!
//! It knows nothing of sessions or of the directory. What they must act on, it leaves in [`Agenda`].

mod acceptance;
mod answering;
mod delivery;
mod fate;
mod flow;
mod flows;
mod group;
mod intake;
mod outlet;
mod permission;
mod ports;
mod publish;
mod questions;
mod run_buffers;
mod schedule;
mod socket;
mod touched;
mod usage;
mod watches;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hashbrown::HashMap;
use rds_ib::Time;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;
use rds_proto::local::record::Subject;
use rds_sock::shared::SharedMemory;

pub use self::flow::{Flow, FlowId};
pub use self::flows::{Flows, push_live};
pub use self::group::Rosters;
use self::group::{Batch, LocalGroup};
pub use self::outlet::Body;
pub use self::ports::{Holder, Ports, Waiter};
pub use self::questions::{Asker, Errand};
pub use self::socket::{Owner, Socket};
pub use self::watches::Watches;
use crate::counters::Counters;
use crate::limits::{LOG_INTERVAL, STORE_RETRY_TIME};
use crate::log_limits::{Cause, LogLimits};
use crate::policy::Access;
use crate::quota::Accounts;
use crate::store::{Store, StoreMemory};
use crate::timers::{Alarm, Timer, Timers};

/// What the driver must do for a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Ring its doorbell.
    Wake(SocketId),
    /// Its socket is closed: hang up.
    Closed(SocketId),
}

/// Work for the sessions and the directory, done before they next transmit.
#[derive(Debug, Default)]
pub struct Agenda {
    /// Flows that have something to send, and no place in any line.
    pub runnable: VecDeque<FlowId>,
    /// The source port and destination of each large datagram that was withdrawn half way.
    pub withdrawn: VecDeque<(u16, SocketAddr)>,
    /// Peers whose acknowledgement somebody is waiting for.
    pub hurried: VecDeque<IpAddr>,
    /// Watches of other hosts that began (true) or ended, with the watcher's id and port.
    pub watches: VecDeque<(SocketId, u16, Subject, bool)>,
    /// Closed sockets whose watchers may now have to be told.
    pub departures: VecDeque<SocketId>,
    /// Hosts whose members of a group may be owed word that they have missed datagrams.
    pub gaps: VecDeque<(Mgid, IpAddr)>,
    pub errands: VecDeque<Errand>,
    /// Ports that the kernels can be told are no longer congested.
    pub relieved: VecDeque<u16>,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        self.runnable.is_empty()
            && self.withdrawn.is_empty()
            && self.hurried.is_empty()
            && self.watches.is_empty()
            && self.departures.is_empty()
            && self.gaps.is_empty()
            && self.errands.is_empty()
            && self.relieved.is_empty()
    }
}

#[derive(Debug)]
pub struct Host<M, R> {
    pub addr: IpAddr,
    pub incarnation: u64,
    /// The time of this turn.
    pub now: Time,
    pub store: Store<M>,
    /// The ids are ours and random, so a fast hash is safe.
    pub sockets: HashMap<SocketId, Socket<R>>,
    /// The same by user, in an order that a listing can resume.
    pub sockets_by_user: BTreeSet<(u32, SocketId)>,
    pub accounts: Accounts,
    pub ports: Ports,
    pub access: Access,
    pub flows: Flows,
    pub watches: Watches,
    /// The groups that have members here, and those that are sent to from here.
    pub groups: BTreeMap<Mgid, LocalGroup>,
    pub rosters: Rosters,
    batch: Batch,
    open_routes: acceptance::OpenRoutes,
    /// The peers that are connected, and not down.
    answering: BTreeSet<IpAddr>,
    pub agenda: Agenda,
    pub notices: VecDeque<Notice>,
    pub run_buffers: run_buffers::RunBuffers,
    pub timers: Timers,
    pub counters: Counters,
    pub random: fastrand::Rng,
    /// How long a socket's rings are watched after its last work, sparing it the doorbell.
    pub patience: Duration,
    /// Sockets whose rings are looked at every turn.
    hot: Vec<SocketId>,
    /// Sockets that the next commit saves.
    changed: Vec<SocketId>,
    /// Sockets that found the store full, or a group's members unknown.
    starved: Vec<SocketId>,
    /// Sockets whose rings may have pages to give back.
    untidy: VecDeque<SocketId>,
    /// Sockets whose receive buffers were full at some time since the last look, and may still be.
    filled: BTreeSet<SocketId>,
    retry_alarm: Alarm,
    tidy_alarm: Alarm,
    seal_alarm: Alarm,
    /// The seal timer has fired, and the next commit is followed by a round.
    pub seal_due: bool,
    log_limits: LogLimits,
    log_alarm: Alarm,
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub fn new(
        addr: IpAddr,
        incarnation: u64,
        now: Time,
        store: Store<M>,
        random: fastrand::Rng,
    ) -> Self {
        Self {
            addr,
            incarnation,
            now,
            accounts: Accounts::new(store.capacity_bytes()),
            store,
            sockets: HashMap::new(),
            sockets_by_user: BTreeSet::new(),
            ports: Ports::default(),
            access: Access::default(),
            flows: Flows::default(),
            watches: Watches::default(),
            groups: BTreeMap::new(),
            rosters: Rosters::default(),
            batch: Batch::default(),
            open_routes: Default::default(),
            answering: BTreeSet::new(),
            agenda: Agenda::default(),
            notices: VecDeque::new(),
            run_buffers: Default::default(),
            timers: Timers::default(),
            counters: Counters::default(),
            random,
            patience: Duration::ZERO,
            hot: Vec::new(),
            changed: Vec::new(),
            starved: Vec::new(),
            untidy: VecDeque::new(),
            filled: BTreeSet::new(),
            retry_alarm: None,
            tidy_alarm: None,
            seal_alarm: None,
            seal_due: false,
            log_limits: LogLimits::default(),
            log_alarm: None,
        }
    }

    /// Whether another turn is due at once.
    pub fn has_work(&self) -> bool {
        !self.hot.is_empty() || self.has_more_to_do()
    }

    /// Whether it is due for more than watching rings.
    pub fn has_more_to_do(&self) -> bool {
        let awaits_last_look = |id| self.sockets.get(id).is_none_or(|socket| socket.armed);
        !self.changed.is_empty()
            || self.hot.iter().any(awaits_last_look)
            || self.flows.has_changes()
            || self.ports.has_due()
            || self.accounts.has_due()
            || !self.agenda.is_empty()
    }

    /// Whether a line that a client or a peer caused may be logged.
    pub fn may_log(&mut self, cause: Cause) -> bool {
        let admitted = self.log_limits.admits(self.now, cause);
        if !admitted {
            self.counters.log_lines_suppressed += 1;
            self.timers
                .set_by(Timer::Log, &mut self.log_alarm, self.now + LOG_INTERVAL);
        }
        admitted
    }

    pub fn tell_left_out_lines(&mut self) {
        self.log_alarm = None;
        self.log_limits.tell_left_out();
    }

    /// Counts a want of room, and says when to try again.
    pub fn note_store_full(&mut self) -> Time {
        self.counters.store_full += 1;
        self.retry_soon()
    }

    fn retry_soon(&mut self) -> Time {
        let at = self.now + STORE_RETRY_TIME;
        self.timers
            .set_by(Timer::StoreRetry, &mut self.retry_alarm, at);
        at
    }

    /// Gives the sockets and ports that found the store full another try.
    pub fn retry_starved(&mut self) {
        self.retry_alarm = None;
        while let Some(id) = self.starved.pop() {
            if let Some(socket) = self.sockets.get_mut(&id) {
                socket.starved = false;
                socket.heat(&mut self.hot);
            }
        }
        self.ports.retry_starved();
    }
}
