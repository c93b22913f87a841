//! When a channel moves to its alternate path, and what moves with it.

use std::net::IpAddr;
use std::time::Duration;

use super::search::{Search, Step};
use super::upkeep::Upkeep;
use super::{Loaded, Migration, Order, Stage};
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;
use crate::soft::paths::Way;
use crate::soft::rc::{Incoming, QueuePair};
use crate::{ChannelId, CloseReason, Routes, Time};

impl Engine {
    /// The active side has opened a channel: it gets an alternate if there is another path.
    pub fn start_migration(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let channel = &self.channels[id];
        if self.paths.local_ports().len() == 1 && channel.ports.len() == 1 {
            return;
        }
        self.paths.choose(channel.node, channel.way);
        let (way, mtu) = (channel.way, channel.max_mtu());
        let away = self.paths_of(now, id, routes)[0].way != way;
        self.channels
            .set_migration(id, Migration::new(now, mtu, away));
        self.channels.arm(now, id);
    }

    pub fn set_port_up(&mut self, now: Time, port: usize, up: bool) {
        if self.paths.set_port_up(port, up) {
            self.resources.counters.ports_went_down += u64::from(!up);
            for id in self.channels.migrating(None) {
                self.order(now, id, Order::ReviewPorts);
            }
        }
    }

    pub fn order(&mut self, now: Time, id: ChannelId, order: Order) {
        if let Some((_, migration)) = self
            .channels
            .get_mut(id)
            .and_then(|channel| channel.migrating())
        {
            // A search is the least of them.
            if migration.order.is_none() || !matches!(order, Order::Search) {
                migration.order = Some(order);
            }
            self.channels.arm(now, id);
        }
    }

    /// What one channel finds holds for the others to its node, which may be too idle to find it.
    pub(super) fn order_siblings(&mut self, now: Time, node: IpAddr, id: ChannelId, order: Order) {
        for sibling in self.channels.migrating(Some(node)) {
            if sibling != id {
                self.order(now, sibling, order);
            }
        }
    }

    /// Does what is due, for a channel that has more than one path.
    pub fn run_migration(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let Some((_, migration)) = self.channels[id].migrating() else {
            return;
        };
        if let Some(order) = migration.order.take() {
            self.obey(now, id, order, routes);
        }
        if let Some((queue_pair, migration)) = self.channels[id].migrating()
            && migration.suspect_at(queue_pair).is_some_and(|at| at <= now)
        {
            self.start_search(now, id, routes);
        }
        self.keep_up(now, id, routes);
        self.continue_search(now, id, routes);
    }

    fn obey(&mut self, now: Time, id: ChannelId, order: Order, routes: &dyn Routes) {
        let primary = self.paths_of(now, id, routes)[0].way;
        let channel = &mut self.channels[id];
        let (current, passive) = (channel.way, channel.passive);
        let Some((_, migration)) = channel.migrating() else {
            return;
        };
        match (order, migration.armed()) {
            (Order::Search, _) => self.start_search(now, id, routes),
            (Order::ReviewPorts, _) if self.paths.is_up(current) => {
                migration.away = current != primary;
                migration.upkeep = Upkeep::due_at(now);
            }
            (Order::ReviewPorts, Some(alternate)) if self.paths.is_up(alternate.way) => {
                self.resources.counters.migrations_on_link_event += 1;
                self.migrate(now, id, alternate, None, routes);
            }
            (Order::ReviewPorts, _) => self.start_search(now, id, routes),
            (Order::Leave { from, to }, _) if from == current => {
                self.leave(now, id, to, None, routes)
            }
            (Order::Return(to), Some(alternate)) if !passive && alternate.way == to => {
                self.return_to(now, id, alternate, None, routes);
            }
            (Order::Leave { .. } | Order::Return(_), _) => {}
        }
    }

    pub(super) fn start_search(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let migration = self.channels[id].migration.as_ref();
        if migration.is_none_or(|migration| migration.search.is_some()) {
            return;
        }
        let paths = self.paths_of(now, id, routes);
        let current = self.channels[id].way;
        if let Some((queue_pair, migration)) = self.channels[id].migrating() {
            let alternate = migration.alternate().map(|alternate| alternate.way);
            let ways = paths.iter().map(|path| path.way);
            let rest = ways.filter(|&way| way != current && Some(way) != alternate);
            let others = alternate.into_iter().chain(rest);
            migration.search = Some(Search::new(now, queue_pair.newest_acked(), others));
            self.resources.counters.path_searches += 1;
        }
    }

    fn continue_search(&mut self, now: Time, id: ChannelId, routes: &dyn Routes) {
        let (node, current) = (self.channels[id].node, self.channels[id].way);
        let Some((queue_pair, migration)) = self.channels[id].migrating() else {
            return;
        };
        migration
            .search
            .take_if(|search| search.acknowledged != queue_pair.newest_acked());
        let Some(search) = &mut migration.search else {
            return;
        };
        match search.step(now) {
            Step::Wait => {}
            Step::Probe => {
                for way in [current].into_iter().chain(search.others()) {
                    queue_pair.probe_path(now, way, &mut self.resources);
                }
            }
            Step::Leave(found) => {
                let (from, to) = (current, found.way);
                self.leave(now, id, to, Some(found.round_trip), routes);
                self.order_siblings(now, node, id, Order::Leave { from, to });
            }
            Step::GiveUp => migration.end_search(now),
        }
    }

    /// Handles a path probe or its echo, whose CRC is checked. Either may come by any way.
    pub fn on_path_packet(
        &mut self,
        now: Time,
        id: ChannelId,
        way: Way,
        packet: &Incoming<'_>,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let channel = &mut self.channels[id];
        let current = channel.way;
        if packet.extension.path_probe {
            let queue_pair = channel.queue_pair().ok_or(DropReason::NotEstablished)?;
            queue_pair.echo_probe(way, &packet.extension, &mut self.resources);
            return Ok(());
        }
        let (queue_pair, migration) = channel.migrating().ok_or(DropReason::BadMigration)?;
        let round_trip = QueuePair::echo_age(now, &packet.extension);
        let search = migration.search.as_mut();
        // The stamp has whole microseconds.
        match search
            .filter(|search| round_trip <= now - search.started_at + Duration::from_micros(1))
        {
            Some(_) if way == current => migration.end_search(now),
            Some(search) => search.on_echo(now, way, round_trip, queue_pair.timeout()),
            None if way == current => {}
            None => self.on_other_echo(now, id, way, round_trip, routes),
        }
        self.channels.arm(now, id);
        Ok(())
    }

    /// Handles the way of a packet that did not come along the current path. Its CRC is checked.
    pub fn on_detour(
        &mut self,
        now: Time,
        id: ChannelId,
        way: Way,
        packet: &Incoming<'_>,
        routes: &dyn Routes,
    ) -> Result<(), DropReason> {
        let migration = self.channels[id].migration.as_ref();
        let migration = migration.ok_or(DropReason::WrongSource)?;
        let packet_number = packet.extension.packet_number;
        if let Some(alternate) = migration.judge_detour(way, packet_number, packet.bth.migrated)? {
            self.resources.counters.migrations_followed += 1;
            self.migrate(now, id, alternate, None, routes);
        }
        Ok(())
    }

    /// The current path has failed, and `to` works. If that is not armed, a new channel must take it.
    fn leave(
        &mut self,
        now: Time,
        id: ChannelId,
        to: Way,
        round_trip: Option<Duration>,
        routes: &dyn Routes,
    ) {
        let channel = &mut self.channels[id];
        match channel
            .migration
            .as_ref()
            .and_then(|migration| migration.armed())
        {
            Some(alternate) if alternate.way == to => {
                self.resources.counters.migrations_on_silence += 1;
                self.migrate(now, id, alternate, round_trip, routes);
            }
            _ => {
                self.resources.counters.paths_failed_unarmed += 1;
                self.paths.choose(channel.node, to);
                channel.way = to;
                self.fail(now, id, CloseReason::PathFailed);
            }
        }
    }

    pub(super) fn return_to(
        &mut self,
        now: Time,
        id: ChannelId,
        primary: Loaded,
        round_trip: Option<Duration>,
        routes: &dyn Routes,
    ) {
        self.resources.counters.migrations_back += 1;
        self.paths.on_return(now, self.channels[id].node);
        self.migrate(now, id, primary, round_trip, routes);
    }

    /// Makes the alternate the current path. PSNs continue, and packets carry MigReq until the
    /// next path is loaded.
    fn migrate(
        &mut self,
        now: Time,
        id: ChannelId,
        to: Loaded,
        round_trip: Option<Duration>,
        routes: &dyn Routes,
    ) {
        let primary = self.paths_of(now, id, routes)[0].way;
        let channel = &mut self.channels[id];
        let (node, from) = (channel.node, std::mem::replace(&mut channel.way, to.way));
        self.paths.choose(node, to.way);
        if from == primary {
            self.paths.on_primary_failed(now, node);
        }
        let Some((queue_pair, migration)) = channel.migrating() else {
            return;
        };
        *migration = Migration {
            stage: Stage::Migrated,
            previous: Some(Loaded {
                way: from,
                mtu: migration.mtu,
            }),
            transaction: migration.transaction,
            followed: false,
            newest_packet: migration.newest_packet,
            ..Migration::new(now, to.mtu, to.way != primary)
        };
        tracing::debug!(%node, from = %from.remote, to = %to.way.remote, "channel migrated");
        let mtu = self.reduced_paths.starting_mtu(to.way, to.mtu);
        if !queue_pair.migrate(now, to.way, mtu, to.mtu, round_trip) {
            self.resources.counters.mtu_reductions += 1;
            self.fail(now, id, CloseReason::MtuShrank);
        }
        self.touch(id);
    }
}
