//! What applications do with services, groups and notices, at random.

use rds_proto::cluster::{Group, Name};
use rds_proto::local::question::Holding;

use super::{Feature, Repair, Run, pick};
use crate::cluster::SEEDS;
use crate::{ClientId, Destination};

impl Run {
    /// So few that sockets meet in groups, and contend for services.
    fn name(&mut self) -> Name {
        let name = pick(&mut self.random, ["red", "red", "red", "green"]);
        name.parse().expect("it is a name")
    }

    /// Only a host that is no seed, and has never reached one, stays without a master for long.
    pub(super) fn start_without_master(&mut self) {
        let host = self.hosts - 1;
        if host < SEEDS || self.random.bool() {
            return;
        }
        self.cluster.network.split([host]);
        self.repairs.push(Repair::Split);
        self.bind(host);
        let client = self.any_client();
        (0..3).for_each(|_| self.use_directory(client, Feature::Services));
        let pause = self.duration(4_000_000..7_000_000);
        self.cluster.run_for(pause);
    }

    pub(super) fn use_directory(&mut self, client: ClientId, usage: Feature) {
        let name = self.name();
        let (holding, to) = match usage {
            Feature::Groups => {
                let group = Group::from(name);
                (Holding::Membership { group }, Some(group.into()))
            }
            Feature::Services if self.random.u8(..4) == 0 => {
                let other = self.any_client();
                let to = Destination::ServiceAt(name, self.cluster[other].addr.ip());
                (Holding::Service { name }, Some(to))
            }
            Feature::Services => (Holding::Service { name }, Some(name.into())),
            _ => (Holding::Notices, None),
        };
        let has_it = self.cluster[client].holdings().any(|held| held == holding);
        match (self.random.u8(..12), has_it, to) {
            (0, true, _) | (0..5, false, _) => {
                tracing::debug!("{client:?} wants {holding:?}: {}", !has_it);
                self.cluster.begin_call(client, holding, !has_it);
                // Otherwise most would be sent before anyone has joined.
                if self.random.bool() {
                    let pause = self.duration(1_000..50_000);
                    self.cluster.run_for(pause);
                }
            }
            (_, _, Some(to)) => self.send_to_name(client, to),
            _ => {}
        }
    }

    fn send_to_name(&mut self, client: ClientId, to: Destination) {
        let burst = self.burst(client);
        tracing::debug!("{client:?} sends to {to:?}: {burst:?}");
        self.cluster.send_all(client, to, burst);
        let Destination::Group(group) = to else {
            return;
        };
        let deed = pick(&mut self.random, [Feature::Cancel, Feature::Flush]);
        if self.features.deeds.contains(&deed) && self.random.u8(..4) == 0 {
            let pause = self.duration(20..10_000);
            self.cluster.run_for(pause);
            tracing::debug!("{client:?}: {deed:?}");
            match deed {
                _ if !self.cluster[client].is_open() => {}
                Feature::Cancel => self.cluster.cancel(client, group.mgid().addr()),
                _ => self.cluster.flush(client, Some(group.mgid().addr())),
            }
        }
    }
}
