//! Random faults of the network and of hosts.

use std::time::Duration;

use rds_ib::TransmitError;

use super::{Feature, Run, pick};
use crate::{Bottleneck, Conditions, Way};

/// What ends a fault that lasts.
#[derive(Clone, Copy, Debug)]
pub enum Repair {
    Conditions,
    Cut { from: usize, to: usize },
    Split,
    DarkLink { host: usize, network: usize },
    SendError(usize),
    FullDisk(usize),
}

impl Run {
    pub(super) fn make_trouble(&mut self) {
        let Some(&trouble) = self.random.choice(&self.features.troubles) else {
            return;
        };
        let host = self.random.usize(..self.hosts);
        let time = self.downtime(3_000_000);
        tracing::debug!("{trouble:?}, host {host}, {time:?}");
        match trouble {
            Feature::Partition => {
                let other = (host + self.random.usize(1..self.hosts)) % self.hosts;
                let ways = self.random.usize(1..=2);
                for &(from, to) in &[(host, other), (other, host)][..ways] {
                    self.cluster.network.cut(from, to);
                    self.repairs.push(Repair::Cut { from, to });
                }
                self.note(["partition_one_way", "partition_both_ways"][ways - 1]);
            }
            Feature::Split => {
                let others = (0..self.hosts).filter(|_| self.random.u8(..3) == 0);
                self.cluster.network.split(others.chain([host]));
                self.repairs.push(Repair::Split);
                self.note("network_split");
            }
            Feature::DarkLink => {
                let network = self.random.usize(..self.networks);
                let way = pick(&mut self.random, [Way::In, Way::Out, Way::Both]);
                if self.random.u8(..3) == 0 {
                    self.cluster.set_link_up(host, network, false);
                    self.note("link_down");
                } else {
                    self.cluster.network.darken(host, network, way);
                }
                self.repairs.push(Repair::DarkLink { host, network });
            }
            Feature::SendError => {
                let errors = [TransmitError::Blocked, TransmitError::Failed];
                let error = pick(&mut self.random, errors);
                self.cluster.set_send_error(host, Some(error));
                self.repairs.push(Repair::SendError(host));
            }
            Feature::Rotation => {
                (0..self.random.usize(1..=self.hosts)).for_each(|_| self.cluster.rotate_key());
            }
            Feature::FullDisk => {
                self.cluster.set_disk_full(host, true);
                self.repairs.push(Repair::FullDisk(host));
                self.note("disk_filled");
            }
            Feature::Break => {
                if self.cluster.break_channel(host) {
                    self.note("channel_broken");
                }
            }
            Feature::Pause => self.cluster.pause(host, time),
            Feature::Crash => {
                let (writes, tear) = (self.spread(1..128) - 1, self.random.bool());
                self.cluster.kill_after(host, writes, tear, time / 8);
            }
            Feature::Kill | Feature::Reboot | Feature::Wipe => self.end_daemon(host, trouble),
            _ => self.worsen_network(trouble),
        }
    }

    fn downtime(&mut self, max_micros: u64) -> Duration {
        self.duration(
            100..if self.features.is_calm {
                50_000
            } else {
                max_micros
            },
        )
    }

    fn end_daemon(&mut self, host: usize, how: Feature) {
        let downtime = self.downtime(2_000_000);
        match how {
            Feature::Reboot => self.cluster.reboot(host, downtime),
            Feature::Wipe => self.cluster.wipe(host, downtime),
            _ => self.cluster.kill(host, downtime),
        }
        self.note(if how == Feature::Kill {
            "crash_between_turns"
        } else {
            "state_lost"
        });
        // Its successor may not get far.
        if self.features.troubles.contains(&Feature::Crash) && self.random.bool() {
            let (writes, tear) = (self.random.u64(..24), self.random.bool());
            self.cluster.kill_after(host, writes, tear, downtime);
        }
    }

    fn worsen_network(&mut self, trouble: Feature) {
        let chance = pick(&mut self.random, [0.01, 0.05, 0.2, 0.4]);
        let mut conditions = self.cluster.network.conditions;
        match trouble {
            Feature::Loss => conditions.loss = chance,
            Feature::Corruption => conditions.corruption = chance / 2.0,
            Feature::Delay => conditions.delay = self.duration(500..200_000),
            Feature::Duplication => {
                conditions.duplication = chance;
                conditions.straggle = self.duration(100..8_000_000);
            }
            Feature::Reordering => {
                conditions.reordering = chance;
                conditions.straggle = self.duration(100..1_000_000);
            }
            Feature::BlackHole => {
                conditions.black_hole_above = Some(pick(&mut self.random, [600, 1300, 1400, 4000]));
            }
            Feature::Bottleneck => {
                conditions.bottleneck = Some(Bottleneck {
                    bytes_per_second: self.spread(200_000..100_000_000),
                    queue: self.duration(200..50_000),
                    ecn: self.random.bool(),
                });
            }
            _ => unreachable!("{trouble:?} is not a fault of the network"),
        }
        if self.features.is_calm {
            conditions.loss = conditions.loss.min(0.05);
            conditions.straggle = conditions.straggle.min(Duration::from_millis(20));
        }
        self.cluster.network.conditions = conditions;
        self.repairs.push(Repair::Conditions);
    }

    pub(super) fn repair(&mut self) {
        if self.repairs.is_empty() {
            return;
        }
        let repair = self.repairs.remove(self.random.usize(..self.repairs.len()));
        tracing::debug!("repaired: {repair:?}");
        match repair {
            Repair::Conditions => self.cluster.network.conditions = Conditions::default(),
            Repair::Cut { from, to } => self.cluster.network.mend(from, to),
            Repair::Split => self.cluster.network.split([]),
            Repair::DarkLink { host, network } => self.cluster.set_link_up(host, network, true),
            Repair::SendError(host) => self.cluster.set_send_error(host, None),
            Repair::FullDisk(host) => self.cluster.set_disk_full(host, false),
        }
    }
}
