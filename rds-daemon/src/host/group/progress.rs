//! How far a socket's datagrams for a group have got, over all its legs.
//!
//! They are *settled* up to the slowest leg, which is what a flush waits for. They are *released* up
//! to the slowest leg whose host is up, which is what the sender's budget goes by.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rds_proto::datagram::SocketId;
use rds_sock::shared::SharedMemory;
use rds_sock::shared::layout::Route;

use crate::host::{Flow, Host};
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
