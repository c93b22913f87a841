//! LAP and APR: the active side has both ends load an alternate path.

use std::time::Duration;

use rds_proto::mad::{
    CmBody, CmMessage, Greeting, LoadPath, PathResponse, PathStatus, PortList, TimeCode,
};

use super::incoming::Received;
use super::{cm_path, greeting, usable_mtu};
use crate::ChannelId;
use crate::limits::{FIRST_CM_RETRY, MAX_RETRY_INTERVAL};
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;
use crate::soft::migration::{Loaded, Migration};
use crate::soft::paths::Way;

/// What a LAP states. Each host's own routes decide.
const HOP_LIMIT: u8 = 64;

fn response(status: PathStatus, mtu: usize) -> CmBody {
    CmBody::PathResponse(PathResponse {
        status,
        private_data: greeting(mtu).to_private_data(),
    })
}

impl Engine {
    pub fn send_load_path(&mut self, id: ChannelId, transaction: u64, path: Loaded) {
        let channel = &self.channels[id];
        let load = LoadPath {
            qpn: channel.remote.qpn,
            response_timeout: TimeCode::at_least(MAX_RETRY_INTERVAL),
            path: cm_path(
                self.paths.local_address(path.way),
                path.way.remote.ip(),
                HOP_LIMIT,
            ),
            private_data: self.greeting_with_ports(path.mtu),
        };
        let message = CmMessage {
            transaction,
            ..channel.message(CmBody::LoadPath(load))
        };
        self.resources.counters.path_loads_sent += 1;
        self.post(id, channel.way, &message, false);
    }

    pub(super) fn on_load_path(
        &mut self,
        received: &Received<'_>,
        load: &LoadPath,
    ) -> Result<(), DropReason> {
        let id = self.addressee(received).inspect_err(|reason| {
            if reason.finds_no_channel() {
                self.answer_stray(received, response(PathStatus::INVALID_COMMUNICATION_ID, 0));
            }
        })?;
        // Like data, it stands in for a lost RTU.
        self.confirm(received.now, id, received.way);
        let channel = &mut self.channels[id];
        if !channel.passive || channel.queue_pair().is_none() {
            return Err(DropReason::UnexpectedMad);
        }
        if received.way != channel.way {
            return Err(DropReason::WrongSource);
        }
        if let Some(migration) = &channel.migration
            && received.message.transaction <= migration.transaction
        {
            // Our APR may have been lost. Any other LAP is from before the channel last moved.
            if received.message.transaction == migration.transaction
                && let Some(loaded) = migration.alternate()
            {
                self.answer(received, response(PathStatus::LOADED, loaded.mtu));
            }
            return Err(DropReason::UnexpectedMad);
        }
        match self.check_path(id, received, load) {
            Ok(alternate) => {
                let channel = &self.channels[id];
                if channel.migration.is_none() {
                    let migration = Migration::new(received.now, channel.max_mtu(), false);
                    self.channels.set_migration(id, migration);
                }
                if let Some((_, migration)) = self.channels[id].migrating() {
                    migration.transaction = received.message.transaction;
                }
                // The active side's next packet is on its way, and needs no prompting yet.
                self.load(received, id, alternate, FIRST_CM_RETRY);
                self.answer(received, response(PathStatus::LOADED, alternate.mtu));
            }
            Err(status) => {
                self.resources.counters.path_loads_refused += 1;
                self.answer(received, response(status, 0));
            }
        }
        Ok(())
    }

    /// The path that a LAP names, from this side. It also teaches the peer's ports.
    fn check_path(
        &mut self,
        id: ChannelId,
        received: &Received<'_>,
        load: &LoadPath,
    ) -> Result<Loaded, PathStatus> {
        if load.qpn != self.channels[id].local.qpn {
            return Err(PathStatus::INVALID_QPN);
        }
        self.learn_from_peer(id, &PortList::parse(&load.private_data[Greeting::BYTES..]));
        let channel = &self.channels[id];
        let mut locals = self.paths.local_ports().iter();
        let port = locals.position(|&local| local == load.path.remote);
        let port = port.filter(|_| channel.ports.contains(&load.path.local));
        let mut way = Way {
            port: port.ok_or(PathStatus::INVALID_GID)? as u8,
            ..channel.way
        };
        way.remote.set_ip(load.path.local);
        if way == channel.way {
            return Err(PathStatus::SAME_AS_CURRENT);
        }
        let previous = channel
            .migration
            .as_ref()
            .and_then(|migration| migration.previous);
        let mtu = match (received.routes.route(way.port, way.remote), previous) {
            (Ok(route), _) => usable_mtu(route.mtu),
            (Err(_), Some(previous)) if previous.way == way => previous.mtu,
            (Err(_), _) => return Err(PathStatus::REJECTED),
        };
        let theirs = usable_mtu(Greeting::parse(&load.private_data).mtu.into());
        Ok(Loaded {
            way,
            mtu: mtu.min(theirs),
        })
    }

    pub(super) fn on_path_response(
        &mut self,
        received: &Received<'_>,
        response: &PathResponse,
    ) -> Result<(), DropReason> {
        let id = self.addressee(received)?;
        let migration = self.channels[id].migration.as_ref();
        let Loaded { way, mtu } = migration
            .filter(|migration| migration.transaction == received.message.transaction)
            .and_then(|migration| migration.loading)
            .ok_or(DropReason::UnexpectedMad)?;
        if response.status == PathStatus::LOADED {
            let mtu = mtu.min(usable_mtu(
                Greeting::parse(&response.private_data).mtu.into(),
            ));
            self.load(received, id, Loaded { way, mtu }, Duration::ZERO);
        } else {
            // The LAP is repeated ever more slowly, as the peer may get a route.
            self.resources.counters.path_loads_refused += 1;
        }
        Ok(())
    }

    fn load(&mut self, received: &Received<'_>, id: ChannelId, alternate: Loaded, delay: Duration) {
        if let Some((_, migration)) = self.channels[id].migrating() {
            migration.load(received.now, alternate, delay);
            self.resources.counters.paths_loaded += 1;
            self.channels.arm(received.now, id);
        }
    }
}
