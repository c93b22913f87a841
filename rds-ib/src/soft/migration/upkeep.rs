//! Getting a channel armed again after a move, and back to its primary path.

use std::time::Duration;

use super::{Loaded, Order, Stage};
use crate::limits::{BUSY_UPKEEP_INTERVAL, FIRST_CM_RETRY, IDLE_UPKEEP_INTERVAL, STEADY_PROBES};
use crate::soft::cm::usable_mtu;
use crate::soft::engine::Engine;
use crate::soft::paths::{Path, Way};
use crate::{ChannelId, Routes, Time};

/// After this many tries with no answer, the current path may be the trouble.
const SUSPECT_TRIES: u32 = 2;

/// When to try again. It backs off further on an idle channel than on a busy one.
#[derive(Debug)]
pub struct Upkeep {
    tried_at: Time,
    interval: Duration,
    tries: u32,
    /// The peer's newest packet at the last try.
    newest_packet: u64,
}

impl Upkeep {
    pub fn due_at(at: Time) -> Self {
        Self {
            tried_at: at,
            interval: Duration::ZERO,
            tries: 0,
            newest_packet: 0,
        }
    }

    pub fn deadline(&self, newest_packet: u64) -> Time {
        if newest_packet == self.newest_packet {
            self.tried_at + self.interval
        } else {
            self.tried_at + self.interval.min(BUSY_UPKEEP_INTERVAL)
        }
    }

    /// Whether the tries have backed off all the way, with no packet from the peer since the last.
    pub fn is_exhausted(&self, newest_packet: u64) -> bool {
        newest_packet == self.newest_packet && self.interval == IDLE_UPKEEP_INTERVAL
    }

    fn on_try(&mut self, now: Time, newest_packet: u64) {
        self.interval = (self.interval * 2).clamp(FIRST_CM_RETRY, IDLE_UPKEEP_INTERVAL);
        self.tries = self.tries.saturating_add(1);
        (self.tried_at, self.newest_packet) = (now, newest_packet);
    }
}

impl Engine {
    /// Takes the next step, if one is due: shows the peer our state, loads a path, or probes the
    /// primary.
    pub(super) fn keep_up(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let passive = self.channels[id].passive;
        let Some((queue_pair, migration)) = self.channels[id].migrating() else {
            return;
        };
        let newest_packet = migration.newest_packet;
        if !migration.needs_upkeep(passive) || now < migration.upkeep.deadline(newest_packet) {
            return;
        }
        let unanswered = migration.upkeep.tries == SUSPECT_TRIES;
        migration.upkeep.on_try(now, newest_packet);
        let awaits_peer = match migration.stage {
            Stage::Armed(_) => {
                self.probe_primary(now, id, routes);
                false
            }
            Stage::Migrated if migration.followed => self.load_alternate(now, id, routes),
            Stage::Migrated | Stage::Rearm(_) => {
                queue_pair.ping();
                true
            }
        };
        if awaits_peer && unanswered {
            self.start_search(now, id, routes);
        }
    }

    /// The paths to the channel's peer, the primary first.
    pub(super) fn paths_of(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) -> Vec<Path> {
        let channel = &self.channels[id];
        if self.paths.known_ports(channel.node).is_empty() {
            self.paths.learn(channel.node, &channel.ports);
        }
        self.paths.paths(now, channel.node, routes)
    }

    /// Sends a LAP, and returns true, if there is a path to load.
    fn load_alternate(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) -> bool {
        let paths = self.paths_of(now, id, routes);
        let current = self.channels[id].way;
        let Some((_, migration)) = self.channels[id].migrating() else {
            return false;
        };
        // The path just left is worth loading even with no route: it may be back when it is needed.
        let previous = |way| migration.previous.filter(|previous| previous.way == way);
        let others = paths.iter().filter(|path| path.way != current);
        let loadable = others.filter_map(|&Path { way, route }| {
            let routed = route.map(|route| Loaded {
                way,
                mtu: usable_mtu(route.mtu),
            });
            routed.or(previous(way))
        });
        let best = loadable.min_by_key(|&Loaded { way, .. }| {
            let is_steady_primary = migration.steady_since.is_some() && way == paths[0].way;
            let shared =
                u8::from(way.port == current.port) + u8::from(way.remote == current.remote);
            (
                !is_steady_primary,
                !self.paths.is_up(way),
                shared,
                previous(way).is_some(),
            )
        });
        let Some(best) = best else {
            return false;
        };
        if migration.loading.replace(best) != Some(best) {
            migration.transaction += 1;
        }
        let transaction = migration.transaction;
        self.send_load_path(id, transaction, best);
        true
    }

    fn probe_primary(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let primary = self.paths_of(now, id, routes)[0].way;
        let away = self.channels[id].way != primary;
        let Some((queue_pair, migration)) = self.channels[id].migrating() else {
            return;
        };
        migration.away = away;
        if std::mem::replace(&mut migration.probing_primary, true) {
            migration.steady_since = None;
        }
        if away && self.paths.is_up(primary) {
            queue_pair.probe_path(now, primary, &mut self.resources);
        }
    }

    /// An echo came by `way`, which is not the current path.
    pub(super) fn on_other_echo(
        &mut self,
        now: Time,
        id: ChannelId,
        way: Way,
        round_trip: Duration,
        routes: &dyn Routes,
    ) {
        let primary = self.paths_of(now, id, routes)[0].way;
        let node = self.channels[id].node;
        let steady_time = self.paths.steady_time(node);
        let Some((_, migration)) = self.channels[id].migrating() else {
            return;
        };
        if way != primary || !std::mem::take(&mut migration.probing_primary) {
            return;
        }
        let interval = (steady_time / STEADY_PROBES).min(BUSY_UPKEEP_INTERVAL);
        migration.upkeep.interval = interval.max(round_trip);
        if now - *migration.steady_since.get_or_insert(now) < steady_time {
            return;
        }
        match migration.armed() {
            Some(alternate) if alternate.way == primary => {
                self.return_to(now, id, alternate, Some(round_trip), routes);
                self.order_siblings(now, node, id, Order::Return(primary));
            }
            Some(_) => {
                migration.stage = Stage::Migrated;
                migration.upkeep = Upkeep::due_at(now);
            }
            None => {}
        }
    }
}
