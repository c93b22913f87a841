//! Checks that recovered records agree with each other, and that their queues hold what they say.
//!
//! Checksums find damage in all but the newest bytes. These make sure that no store, whatever it holds,
//! can lead the node outside a queue or a ring, or make a count overflow.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, PREFIX_BYTES, SocketId};
use rds_proto::local::record::Subject;
use rds_sock::shared::RingLayout;

use crate::host::{FlowId, Host};
use crate::store::saved::{
    BacklogHeader, LoggedMessage, LoggedRefusal, LoggedRun, Mark, Saved, SavedFlow, SavedOutlet,
    Segment,
};
use crate::store::{Cursor, Damage, Queue, RecordId, Store, StoreMemory};

/// A client can start its socket's counts at up to 2^63. No count lives to grow by 2^62.
const MAX_COUNT: u64 = 3 << 62;

const MISFIT: &str = "a flow's datagrams do not add up";

fn require(sound: bool, otherwise: &'static str) -> Result<(), Damage> {
    if sound {
        Ok(())
    } else {
        Err(Damage::Broken(otherwise))
    }
}

/// What only one record may be about.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Socket(SocketId),
    Port(u16),
    Flow(u64),
    Fanout(SocketId, u16),
    Session(IpAddr),
    Kernel(IpAddr),
    Partial(IpAddr, u16, u16),
    Roster(Mgid),
    Member(Mgid, IpAddr),
    Watch(SocketId, Subject),
}

fn key(saved: &Saved) -> Option<Key> {
    Some(match saved {
        Saved::Socket { socket } => Key::Socket(socket.id),
        Saved::Flow { flow } => Key::Flow(flow.id),
        Saved::Fanout { fanout } => Key::Fanout(fanout.owner, fanout.route),
        Saved::Session { session } => Key::Session(session.peer),
        Saved::Kernel { kernel } => Key::Kernel(kernel.peer),
        Saved::Partial { partial } => {
            let first = partial.first;
            Key::Partial(partial.peer, first.source_port, first.destination_port)
        }
        Saved::Roster { group, .. } => Key::Roster(*group),
        Saved::Member { member } => Key::Member(member.group, member.host),
        Saved::Watch { watcher, subject } => Key::Watch(*watcher, *subject),
        _ => return None,
    })
}

/// Whether a record's own numbers are possible, at the node whose address is `here`.
fn is_possible(saved: &Saved, here: IpAddr) -> bool {
    let are_counts = |counts: &[u64]| counts.iter().all(|&count| count < MAX_COUNT);
    let are_queues = (saved.queues().iter()).all(|queue| queue.start() <= queue.end());
    are_queues
        && match saved {
            Saved::Socket { socket } => {
                let (inbox, reports) = (socket.inbox.ring_tail, socket.reports.ring_tail);
                let positions = [socket.send_head, inbox, reports];
                let datagrams = [socket.accepted_datagrams, socket.delivered_datagrams];
                positions.iter().all(|position| position.is_multiple_of(8))
                    && are_counts(&positions)
                    && are_counts(&datagrams)
                    && are_counts(&[socket.accepted_bytes, socket.delivered_bytes])
            }
            Saved::Flow { flow } => {
                (flow.settled_count..=flow.accepted_count).contains(&flow.next.count)
                    && flow.accepted_count < 1 << 62
                    && flow.id < 1 << 62
            }
            Saved::Session { session } => {
                session.peer != here
                    && are_counts(&[session.settled, session.sent, session.received])
                    && (session.refusals.len()).is_multiple_of(LoggedRefusal::BYTES as u64)
            }
            Saved::Kernel { kernel } => kernel.peer != here,
            Saved::Partial { partial } => {
                let len = partial.first.datagram_bytes as usize;
                len <= MAX_DATAGRAM_BYTES && partial.bytes.len() < (PREFIX_BYTES + len) as u64
            }
            _ => true,
        }
}

/// All that can be checked before any record is taken in.
pub(super) fn records(records: &[(RecordId, Saved)], here: IpAddr) -> Result<(), Damage> {
    let all = || records.iter().map(|(_, saved)| saved);
    // No socket has these.
    let mut keys = BTreeSet::from([Key::Socket(SocketId::NONE), Key::Port(0), Key::Flow(0)]);
    let mut unsettled = BTreeMap::<SocketId, u128>::new();
    let (mut streams, mut open) = (BTreeSet::new(), BTreeSet::new());
    for saved in all() {
        require(is_possible(saved, here), "a record has an impossible value")?;
        let mut is_new = key(saved).is_none_or(|key| keys.insert(key));
        match saved {
            Saved::Socket { socket } if !socket.closed => {
                is_new &= keys.insert(Key::Port(socket.port));
                open.insert(socket.id);
            }
            Saved::Flow { flow } if flow.group.is_none() => {
                *unsettled.entry(flow.owner).or_default() += u128::from(flow.queue.len())
            }
            Saved::Fanout { fanout } => {
                let unreleased = fanout.accepted.position.wrapping_sub(fanout.released);
                *unsettled.entry(fanout.owner).or_default() += u128::from(unreleased)
            }
            Saved::Session { session } if session.sent > 0 => _ = streams.insert(session.peer),
            _ => {}
        }
        require(is_new, "two records are about one thing")?;
    }
    let has_fanout = |leg: &SavedFlow| keys.contains(&Key::Fanout(leg.owner, leg.route));
    all().try_for_each(|saved| match saved {
        Saved::Socket { socket } => require(
            u128::from(socket.settled_bytes) + unsettled.get(&socket.id).unwrap_or(&0)
                == u128::from(socket.accepted_bytes),
            "a socket's flows do not add up",
        ),
        Saved::Flow { flow } if flow.group.is_some() && !has_fanout(flow) => {
            Err(Damage::Broken("a group's flow has no route"))
        }
        Saved::Flow { flow } => require(
            flow.fragment_left == 0 || streams.contains(&flow.destination.ip()),
            "half a datagram was sent with no session",
        ),
        // They end in the commit that closes their socket.
        Saved::Watch { watcher, .. } => require(open.contains(watcher), "a watch has no socket"),
        _ => Ok(()),
    })
}

pub(super) fn outlet(
    store: &Store<impl StoreMemory>,
    outlet: &SavedOutlet,
    ring: RingLayout,
) -> Result<(), Damage> {
    let queue = &outlet.backlog;
    let mut cursor = queue.front();
    while cursor.position() < queue.end() {
        let BacklogHeader { body_bytes, .. } = store.read_entry(queue, &mut cursor)?;
        let end = cursor.position() + u64::from(body_bytes);
        require(
            body_bytes as usize <= ring.max_body_bytes() && end <= queue.end(),
            "a waiting record has an impossible length",
        )?;
        store.seek(queue, &mut cursor, end);
    }
    Ok(())
}

/// A walk along a flow's datagrams, from its head.
struct Walk {
    queue: Queue,
    cursor: Cursor,
    count: u64,
}

impl Walk {
    fn new(flow: &SavedFlow) -> Self {
        Self {
            queue: flow.queue,
            cursor: flow.queue.front(),
            count: flow.settled_count,
        }
    }

    /// Goes on to the start of the datagram that `count` others come before, and returns its position.
    fn reach(&mut self, store: &Store<impl StoreMemory>, count: u64) -> Result<u64, Damage> {
        while self.count < count {
            let len = (store.read_entry::<u32>(&self.queue, &mut self.cursor))
                .map_err(|_| Damage::Broken(MISFIT))?;
            let end = self.cursor.position() + u64::from(len);
            let fits = len as usize <= MAX_DATAGRAM_BYTES && end <= self.queue.end();
            require(fits, MISFIT)?;
            store.seek(&self.queue, &mut self.cursor, end);
            self.count += 1;
        }
        require(self.count == count, MISFIT)?;
        Ok(self.cursor.position())
    }

    /// Likewise, for a mark that must lie between two datagrams.
    fn reach_mark(&mut self, store: &Store<impl StoreMemory>, mark: Mark) -> Result<(), Damage> {
        require(self.reach(store, mark.count)? == mark.position, MISFIT)
    }
}

/// The datagrams' lengths must add up to the queue, and each segment must start at a datagram.
pub(super) fn flow(store: &Store<impl StoreMemory>, flow: &SavedFlow) -> Result<(), Damage> {
    let mut walk = Walk::new(flow);
    let mut segments = flow.segments.front();
    while segments.position() < flow.segments.end() {
        let is_first = segments.position() == flow.segments.start();
        let Segment { start, .. } = store.read_entry(&flow.segments, &mut segments)?;
        // Only the first may have begun before the head.
        if !is_first || start.count > flow.settled_count {
            walk.reach_mark(store, start)?;
        }
    }
    let end = walk.reach(store, flow.accepted_count)?;
    require(end == flow.queue.end(), MISFIT)?;

    let (mut walk, next) = (Walk::new(flow), flow.next);
    if flow.fragment_left == 0 {
        return walk.reach_mark(store, next);
    }
    let (start, end) = (
        walk.reach(store, next.count)?,
        walk.reach(store, next.count + 1)?,
    );
    let left = end.checked_sub(next.position);
    require(
        start < next.position && left == Some(flow.fragment_left.into()),
        MISFIT,
    )
}

/// An entry of a session's log.
pub(super) trait Logged: Field {
    /// Its flow, its place there, and how many bytes and ends of datagrams it covers.
    fn extent(&self) -> (u64, Mark, u64, u32);
}

impl Logged for LoggedRun {
    fn extent(&self) -> (u64, Mark, u64, u32) {
        let bytes = self.header.body_bytes.into();
        (self.flow, self.start, bytes, self.datagrams)
    }
}

impl Logged for LoggedMessage {
    fn extent(&self) -> (u64, Mark, u64, u32) {
        let bytes = PREFIX_BYTES as u64 + u64::from(self.payload_bytes);
        (self.flow, self.start, bytes, 1)
    }
}

/// An acknowledgement moves a flow's head to an entry's end, so that must be a datagram's. The log's
/// owner has checked that each entry lies within its flow.
pub(super) fn log<L: Logged, M: StoreMemory, R>(
    host: &Host<M, R>,
    peer: IpAddr,
    log: &Queue,
) -> Result<(), Damage> {
    let (mut cursor, mut walks) = (log.front(), BTreeMap::new());
    while cursor.position() < log.end() {
        let entry: L = host.store.read_entry(log, &mut cursor)?;
        let (id, start, bytes, datagrams) = entry.extent();
        let flow = host.flows.get(FlowId(id)).map(|flow| &flow.saved);
        let Some(flow) = flow.filter(|flow| flow.queue.start() <= start.position) else {
            continue;
        };
        require(
            flow.destination.ip() == peer,
            "a log names another host's flow",
        )?;
        if datagrams > 0 {
            let end = Mark {
                position: start.position + bytes,
                count: start.count + u64::from(datagrams),
            };
            let walk = walks.entry(id).or_insert_with(|| Walk::new(flow));
            walk.reach_mark(&host.store, end)?;
        }
    }
    Ok(())
}
