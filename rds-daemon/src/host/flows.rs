//! The table of flows: their beginning, their order and their end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use hashbrown::HashMap;
use rds_ib::Time;
use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;
use rds_proto::local::HeldPort;
use rds_sock::shared::SharedMemory;

use super::schedule::Schedule;
use super::{Flow, FlowId, Host};
use crate::limits::{MAX_HELD_PORTS, MAX_PORTS_SEARCHED};
use crate::store::saved::{Mark, Saved, SavedFlow, Segment};
use crate::store::{Claim, Damage, Queue, RecordId, Store, StoreFull, StoreMemory};
use crate::timers::Timer;

const MAX_SPARE_SCHEDULES: usize = 256;

#[derive(Debug, Default)]
pub struct Flows {
    table: HashMap<FlowId, Flow>,
    /// The newest flow from each port to each destination.
    newest: BTreeMap<(u16, SocketAddr), FlowId>,
    by_host: BTreeMap<IpAddr, HostLoad>,
    /// Flows that the next commit saves.
    changed: Vec<FlowId>,
    spare_schedules: Vec<Schedule>,
    /// How many carry answers to pings.
    pub(super) pongs: usize,
    last_id: u64,
}

/// The flows to one host.
#[derive(Debug)]
struct HostLoad {
    flows: u64,
    /// Since when it has had any.
    since: Time,
    /// As of the last commit.
    queued_bytes: u64,
}

/// Where a new flow comes from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Source {
    pub owner: SocketId,
    pub port: u16,
    pub route: u16,
    pub route_base: Mark,
    pub id_offset: u64,
    pub group: Option<Mgid>,
}

/// A socket's flows, by route. A route to a group has several.
#[derive(Debug, Default)]
pub(super) struct RouteFlows(pub BTreeSet<(u16, FlowId)>);

impl RouteFlows {
    #[inline]
    pub fn on_route(&self, route: u16) -> impl Iterator<Item = FlowId> + Clone {
        let flows = self.0.range((route, FlowId(0))..=(route, FlowId(u64::MAX)));
        flows.map(|&(_, id)| id)
    }

    pub fn ids(&self) -> impl Iterator<Item = FlowId> {
        self.0.iter().map(|&(_, id)| id)
    }
}

impl Flows {
    #[inline]
    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        self.table.get(&id)
    }

    /// For what is not stored.
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.table.get_mut(&id)
    }

    /// Has the next commit save the flow.
    #[inline]
    pub fn change(&mut self, id: FlowId) -> Option<&mut Flow> {
        let flow = self.table.get_mut(&id)?;
        if !std::mem::replace(&mut flow.changed, true) {
            self.changed.push(id);
        }
        Some(flow)
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub(super) fn save_changes(&mut self, store: &mut Store<impl StoreMemory>) {
        for id in self.changed.drain(..) {
            if let Some(flow) = self.table.get_mut(&id) {
                flow.changed = false;
                if let Some(load) = self.by_host.get_mut(&flow.saved.destination.ip()) {
                    let before = std::mem::replace(&mut flow.counted_bytes, flow.saved.queue.len());
                    load.queued_bytes = load.queued_bytes - before + flow.counted_bytes;
                }
                store.put(flow.record, &Saved::Flow { flow: flow.saved });
            }
        }
    }

    pub(super) fn newest(&self, source_port: u16, destination: SocketAddr) -> Option<&Flow> {
        self.get(*self.newest.get(&(source_port, destination))?)
    }

    /// Whether some of a large datagram has been sent from `source_port`, and the rest has not.
    pub fn is_mid_datagram(&self, source_port: u16, destination: SocketAddr) -> bool {
        let newest = self.newest(source_port, destination);
        std::iter::successors(newest, |flow| self.get(flow.before?))
            .any(|flow| flow.saved.fragment_left > 0)
    }

    /// Since when `host` has been owed datagrams, if it is.
    pub fn busy_since(&self, host: IpAddr) -> Option<Time> {
        self.by_host.get(&host).map(|load| load.since)
    }

    /// In no fixed order.
    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.table.values()
    }

    pub fn queued_bytes(&self, host: IpAddr) -> u64 {
        self.by_host.get(&host).map_or(0, |load| load.queued_bytes)
    }

    /// Of a peer's ports, each with its line of waiting flows, the first few at which one waits.
    pub fn held_ports<'a>(
        &self,
        lines: impl Iterator<Item = (u16, &'a VecDeque<FlowId>)>,
    ) -> Vec<HeldPort> {
        let held = lines.take(MAX_PORTS_SEARCHED).filter_map(|(port, line)| {
            // Flows that were cancelled or have expired keep their places for a while.
            let ends = [line.front()?, line.back()?].into_iter();
            let flow = ends
                .filter_map(|&id| self.get(id))
                .find(|it| it.has_unsent())?;
            let mark = flow.saved.id.rotate_left(32) ^ flow.saved.next.position;
            Some(HeldPort { port, mark })
        });
        held.take(MAX_HELD_PORTS).collect()
    }

    /// Oldest first.
    pub(super) fn to_host(&self, host: IpAddr) -> Vec<FlowId> {
        if !self.by_host.contains_key(&host) {
            return Vec::new();
        }
        let flows = self
            .iter()
            .filter(|flow| flow.saved.destination.ip() == host);
        let mut ids: Vec<_> = flows.map(Flow::id).collect();
        ids.sort_unstable();
        ids
    }

    /// Keeps new ids clear of one that a recovered log still names.
    pub fn reserve_id(&mut self, id: u64) {
        self.last_id = self.last_id.max(id);
    }
}

impl SavedFlow {
    /// The other host that its owner chose for it. A leg's is its group's choice.
    #[inline]
    pub fn chosen_host(&self, here: IpAddr) -> Option<IpAddr> {
        Some(self.destination.ip()).filter(|&host| host != here && self.group.is_none())
    }
}

/// Joins a line from which flows that end are not removed. Before the line grows it drops those
/// that `is_live` rejects, so its length stays in proportion to the living.
pub fn push_live<T>(line: &mut VecDeque<T>, member: T, is_live: impl FnMut(&T) -> bool) {
    if line.len() == line.capacity() {
        line.retain(is_live);
        line.reserve(line.len());
    }
    line.push_back(member);
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub(super) fn new_flow(
        &mut self,
        source: Source,
        destination: SocketAddr,
        claim: Claim,
    ) -> Result<FlowId, StoreFull> {
        let record = self.store.new_record(claim)?;
        let saved = SavedFlow {
            id: self.flows.last_id + 1,
            owner: source.owner,
            route: source.route,
            source_port: source.port,
            destination,
            queue: Queue::default(),
            settled_count: 0,
            accepted_count: 0,
            next: Mark::default(),
            fragment_left: 0,
            route_base: source.route_base,
            id_offset: source.id_offset,
            segments: Queue::default(),
            expired_deadline: 0,
            expired_count: 0,
            abandon_at: u64::MAX,
            group: source.group,
            passed_over: false,
            ends_in_gap: false,
            outlived_member: false,
        };
        let id = self.add_flow(record, saved);
        self.show_answering(id);
        Ok(id)
    }

    fn add_flow(&mut self, record: RecordId, saved: SavedFlow) -> FlowId {
        let flows = &mut self.flows;
        let id = FlowId(saved.id);
        flows.reserve_id(saved.id);
        let before = flows
            .newest
            .insert((saved.source_port, saved.destination), id);
        if let Some(older) = before.and_then(|before| flows.get_mut(before)) {
            older.after = Some(id);
        }
        let load = (flows.by_host.entry(saved.destination.ip())).or_insert(HostLoad {
            flows: 0,
            since: self.now,
            queued_bytes: 0,
        });
        load.flows += 1;
        load.queued_bytes += saved.queue.len();
        match self.sockets.get_mut(&saved.owner) {
            Some(socket) => {
                socket.flows.0.insert((saved.route, id));
                socket.copied_bytes += saved.group.map_or(0, |_| saved.queue.len());
                socket.segment_bytes += saved.segments.len();
                if let Some(host) = saved.chosen_host(self.addr) {
                    self.accounts.add_host(&socket.tab, host);
                }
            }
            None => flows.pongs += 1,
        }
        let mut cursor = saved.queue.front();
        self.store
            .seek(&saved.queue, &mut cursor, saved.next.position);
        let flow = Flow {
            saved,
            record,
            cursor,
            schedule: flows.spare_schedules.pop().unwrap_or_default(),
            before,
            after: None,
            counted_bytes: saved.queue.len(),
            hurry_until: 0,
            in_line: false,
            alarm: None,
            changed: false,
            unpublished: false,
        };
        flows.table.insert(id, flow);
        id
    }

    /// Takes in a stored flow that has been found sound. They must come oldest first, and after their sockets.
    pub fn recover_flow(&mut self, record: RecordId, saved: SavedFlow) -> Result<(), Damage> {
        if saved.owner != SocketId::NONE && !self.sockets.contains_key(&saved.owner) {
            return Err(Damage::Broken("a flow has no socket"));
        }
        let id = self.add_flow(record, saved);
        if let Some(flow) = self.flows.get_mut(id) {
            let mut at = saved.segments.front();
            while at.position() < saved.segments.end() {
                let segment: Segment = self.store.read_entry(&saved.segments, &mut at)?;
                let expired = flow.has_expired(segment.terms.deadline, segment.start.count);
                flow.schedule.push(segment, expired);
            }
        }
        self.note_progress(id, 0);
        self.stir(id);
        Ok(())
    }

    /// Puts a flow that has something to send on the agenda, and sets its timer.
    #[inline]
    pub fn stir(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        if let Some(at) = flow.next_deadline() {
            self.timers.set_by(Timer::Flow(id), &mut flow.alarm, at);
        }
        if !flow.in_line && flow.before.is_none() && flow.has_unsent() {
            flow.in_line = true;
            self.agenda.runnable.push_back(id);
        }
    }

    /// Has what is in the flow now acknowledged without delay.
    pub(super) fn hurry(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.is_empty()) else {
            return;
        };
        let end = flow.saved.queue.end();
        if std::mem::replace(&mut flow.hurry_until, end) != end && !flow.has_unsent() {
            self.agenda.hurried.push_back(flow.saved.destination.ip());
        }
    }

    /// Has all that is left of the flow expire at `at`.
    pub(super) fn abandon_at(&mut self, id: FlowId, at: Time) {
        if let Some(flow) = self.flows.change(id) {
            flow.saved.abandon_at = at.as_nanos();
            self.stir(id);
        }
    }

    /// Forgets an empty flow.
    pub(super) fn remove_flow(&mut self, id: FlowId) {
        let flows = &mut self.flows;
        let Some(mut flow) = flows.table.remove(&id) else {
            return;
        };
        let SavedFlow {
            owner,
            source_port,
            destination,
            ..
        } = flow.saved;
        let segment_bytes = flow.saved.segments.len();
        self.store.clear(&mut flow.saved.segments);
        self.store.erase(flow.record);
        self.timers.cancel(Timer::Flow(id), &mut flow.alarm);
        if flow.schedule.recycle() && flows.spare_schedules.len() < MAX_SPARE_SCHEDULES {
            flows.spare_schedules.push(flow.schedule);
        }
        if let Some(load) = flows.by_host.get_mut(&destination.ip()) {
            load.flows -= 1;
            load.queued_bytes -= flow.counted_bytes;
            if load.flows == 0 {
                flows.by_host.remove(&destination.ip());
            }
        }
        match self.sockets.get_mut(&owner) {
            Some(socket) => {
                socket.flows.0.remove(&(flow.saved.route, id));
                socket.segment_bytes -= segment_bytes;
                if let Some(host) = flow.saved.chosen_host(self.addr) {
                    self.accounts.subtract_host(&socket.tab, host);
                }
                if socket.saved.closed {
                    self.agenda.departures.push_back(owner);
                    socket.touch(&mut self.changed);
                }
            }
            None => flows.pongs -= 1,
        }

        if let Some(older) = flow.before.and_then(|before| flows.get_mut(before)) {
            older.after = flow.after;
        }
        match (flow.before, flow.after) {
            (None, None) => drop(flows.newest.remove(&(source_port, destination))),
            (Some(before), None) => drop(flows.newest.insert((source_port, destination), before)),
            (before, Some(after)) => {
                if let Some(newer) = flows.get_mut(after) {
                    newer.before = before;
                }
                self.stir(after);
            }
        }
        if let Some(group) = flow.saved.group
            && (flow.saved.passed_over || flow.saved.ends_in_gap)
        {
            // The gap belongs after what an older leg still holds.
            let older = flow.before.and_then(|before| self.flows.change(before));
            match older.filter(|older| older.saved.group == Some(group)) {
                Some(older) => older.saved.ends_in_gap = true,
                None => self.owe_gap(group, destination.ip()),
            }
        }
    }
}
