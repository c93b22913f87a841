//! How far a socket's datagrams for a group have got, over all its legs.
//!
//! They are *settled* up to the slowest leg, which is what a flush waits for. They are *released* up
//! to the slowest leg whose host is up, which is what the sender's budget goes by.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;
use rds_sock::shared::SharedMemory;
use rds_sock::shared::layout::{self, Route};

use crate::host::{Flow, FlowId, Host};
use crate::limits::{FANOUT_SHARE, GROUP_WINDOW_SHARE};
use crate::store::saved::{Mark, Saved, SavedFanout};
use crate::store::{Damage, RecordId, StoreMemory};

/// A route to a group. Like a flow, it exists only until all is settled and the client is shown so.
#[derive(Debug)]
pub struct Fanout {
    record: RecordId,
    pub saved: SavedFanout,
    /// As of the last commit.
    settled: Mark,
    pub changed: bool,
}

fn route_counts(leg: &Flow, counts: Range<u64>) -> Range<u64> {
    let base = leg.saved.route_base.count;
    base.wrapping_add(counts.start)..base.wrapping_add(counts.end)
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Takes in a new or a recovered one. It must come after its socket.
    pub fn add_fanout(&mut self, record: RecordId, saved: SavedFanout) -> Result<(), Damage> {
        let socket = (self.sockets.get_mut(&saved.owner))
            .ok_or(Damage::Broken("a route to a group has no socket"))?;
        let fanout = Fanout {
            record,
            saved,
            settled: saved.accepted,
            changed: true,
        };
        socket.fanouts.insert(saved.route, fanout);
        socket.touch(&mut self.changed);
        Ok(())
    }

    /// Whether copies that take `room` in all would never fit the store.
    pub(in crate::host) fn is_too_large_to_copy(&self, room: u64) -> bool {
        room > self.store.capacity_bytes() / FANOUT_SHARE
    }

    /// Narrows a socket's budget for groups to suit this one's size. Each host that goes down keeps
    /// a budget's worth, and all of them together must leave room for the rest to go on.
    pub fn limit_group_budget(&mut self, id: SocketId, group: Mgid) {
        let hosts = self
            .rosters
            .get(group)
            .map_or(1, |roster| roster.len().max(1));
        let by_quota = (self.account_of(id)).map_or(u64::MAX, |it| it.allotment.queue_bytes / 3);
        let window = by_quota.min(self.store.capacity_bytes() / GROUP_WINDOW_SHARE);
        let budget = (window / hosts as u64).max(1);
        if let Some(rings) = self
            .sockets
            .get(&id)
            .and_then(|socket| socket.rings.as_ref())
            && !(1..=budget).contains(&rings.memory.load(layout::GROUP_BUDGET, Relaxed))
        {
            rings.memory.store(layout::GROUP_BUDGET, budget, Relaxed);
        }
    }

    /// Notes that a leg's datagrams from `first_count` to its head were delivered, or have expired.
    /// The latter expire on every leg, so they need no other report, and must leave no hole.
    pub(in crate::host) fn note_reached(&mut self, id: FlowId, first_count: u64) {
        let is_moved_leg =
            |flow: &&Flow| flow.saved.group.is_some() && first_count < flow.saved.settled_count;
        let Some(leg) = self.flows.get(id).filter(is_moved_leg) else {
            return;
        };
        let counts = first_count..leg.saved.settled_count;
        let socket = self.sockets.get_mut(&leg.saved.owner);
        let Some(Fanout { saved, changed, .. }) =
            socket.and_then(|socket| socket.fanouts.get_mut(&leg.saved.route))
        else {
            return;
        };
        saved.reached.add(route_counts(leg, counts));
        *changed = true;
    }

    /// The stretches of a leg's datagrams that no other leg can have delivered, or still holds.
    pub(in crate::host) fn unreached(&self, id: FlowId, counts: Range<u64>) -> Vec<Range<u64>> {
        let Some((leg, socket)) = self
            .flows
            .get(id)
            .and_then(|leg| Some((leg, self.sockets.get(&leg.saved.owner)?)))
        else {
            return vec![counts];
        };
        let fanout = socket.fanouts.get(&leg.saved.route);
        let reached = fanout
            .into_iter()
            .flat_map(|fanout| fanout.saved.reached.stretches());
        let held = (socket.flows.on_route(leg.saved.route))
            .filter(|&other| other != id)
            .filter_map(|other| self.flows.get(other))
            .map(|other| (other.route_progress().count, other.route_end().count));
        let in_leg = |count: u64| {
            (count.saturating_sub(leg.saved.route_base.count)).clamp(counts.start, counts.end)
        };
        let mut covered: Vec<_> = (held.chain(reached))
            .map(|(from, to)| (in_leg(from), in_leg(to)))
            .filter(|(from, to)| from < to)
            .chain([(counts.end, counts.end)])
            .collect();
        covered.sort_unstable();
        let mut start = counts.start;
        let before = |(from, to): (u64, u64)| {
            let stretch = start..from;
            start = start.max(to);
            (!stretch.is_empty()).then_some(stretch)
        };
        covered.into_iter().filter_map(before).collect()
    }

    /// Before a commit: works out and saves the progress of a socket's fan-outs.
    pub(in crate::host) fn review_fanouts(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        for (&route, fanout) in &mut socket.fanouts {
            if !std::mem::take(&mut fanout.changed) {
                continue;
            }
            // The client chose the counts' base, so they may wrap, and only distances compare.
            let accepted = fanout.saved.accepted;
            let behind = |leg: &Flow| {
                accepted
                    .position
                    .wrapping_sub(leg.route_progress().position)
            };
            let legs = (socket.flows.on_route(route))
                .filter_map(|id| self.flows.get(id))
                .filter(|leg| !leg.is_empty());
            let is_up = |leg: &&Flow| {
                !self
                    .rosters
                    .absent
                    .contains_key(&leg.saved.destination.ip())
            };

            let slowest = legs.clone().max_by_key(|leg| behind(leg));
            fanout.settled = slowest.map_or(accepted, Flow::route_progress);
            fanout.saved.reached.add(0..fanout.settled.count);
            let held = legs.filter(is_up).map(behind).max().unwrap_or(0);
            let unreleased = accepted.position.wrapping_sub(fanout.saved.released);
            let released = unreleased.saturating_sub(held);
            fanout.saved.released = fanout.saved.released.wrapping_add(released);
            socket.saved.settled_bytes += released;
            socket.fanouts_unpublished = true;
            self.store.put(
                fanout.record,
                &Saved::Fanout {
                    fanout: fanout.saved,
                },
            );
        }
    }

    /// After it: shows the client, and forgets the fan-outs that have no leg left.
    pub(in crate::host) fn publish_fanouts(&mut self, id: SocketId) {
        let Some(socket) = self
            .sockets
            .get_mut(&id)
            .filter(|socket| socket.fanouts_unpublished)
        else {
            return;
        };
        socket.fanouts_unpublished = false;
        if let Some(rings) = &socket.rings {
            for (&route, fanout) in &socket.fanouts {
                let (Some(route), memory) = (Route::at(route), &rings.memory) else {
                    continue;
                };
                memory.store(route.released_bytes(), fanout.saved.released, Release);
                memory.store(route.settled_datagrams(), fanout.settled.count, Relaxed);
                memory.store(route.settled_bytes(), fanout.settled.position, Release);
            }
        }
        self.remove_fanouts(id, |_, _| true);
    }

    /// At an attachment: the client may have given a route to another destination as soon as it saw
    /// it settled.
    pub(in crate::host) fn remove_spent_fanouts(&mut self, id: SocketId) {
        self.remove_fanouts(id, |saved, memory| {
            let shown = (Route::at(saved.route).zip(memory))
                .map(|(route, memory)| memory.load(route.settled_bytes(), Acquire));
            shown == Some(saved.accepted.position)
        });
    }

    fn remove_fanouts(
        &mut self,
        id: SocketId,
        is_shown: impl Fn(&SavedFanout, Option<&R>) -> bool,
    ) {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        let memory = socket.rings.as_ref().map(|rings| &rings.memory);
        socket.fanouts.retain(|&route, fanout| {
            let spent = socket.flows.on_route(route).next().is_none()
                && fanout.saved.released == fanout.saved.accepted.position
                && is_shown(&fanout.saved, memory);
            if spent {
                self.store.erase(fanout.record);
            }
            !spent
        });
    }
}
