//! The subnet manager and administrator: the cluster's directory.
#![allow(unused_variables)]

mod api;
pub mod limits;

use std::net::IpAddr;

use rds_proto::cluster::{ClusterKey, Group, Mgid, Name, Query};

pub use self::api::{Member, Notice, QueryId, ServiceAddr, SubnetConfig, SubnetEvent};
use crate::{ChannelId, CloseReason, Hca, PrivateData, ServiceId, Time};

/// What every node's subnet manager listens on.
pub const SERVICE: ServiceId = ServiceId(0x0200_5244_5300_534d);

rds_proto::field_struct! {
    /// What the daemon stores for the next start.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Memory {
        cluster: ClusterKey,
    }
}

/// The interface alone: it has no master, ever.
#[derive(Debug)]
pub struct Subnet {
    cluster: ClusterKey,
    started_at: Time,
}

impl Subnet {
    pub fn new(
        config: SubnetConfig,
        memory: Option<Memory>,
        now: Time,
        hca: &mut impl Hca,
    ) -> Self {
        Self {
            cluster: config.cluster,
            started_at: now,
        }
    }
    pub fn set_seeds(&mut self, now: Time, seeds: &[IpAddr]) {}
    pub fn owns(&self, channel: ChannelId) -> bool {
        false
    }
    pub fn on_request(
        &mut self,
        now: Time,
        hca: &mut impl Hca,
        channel: ChannelId,
        remote: IpAddr,
        private_data: &PrivateData,
    ) {
    }
    pub fn on_established(&mut self, now: Time, channel: ChannelId) {}
    pub fn on_message(&mut self, now: Time, channel: ChannelId, message: &[u8]) {}
    pub fn on_writable(&mut self, channel: ChannelId) {}
    pub fn on_closed(&mut self, now: Time, channel: ChannelId, reason: CloseReason) {}
    pub fn turn(&mut self, now: Time, hca: &mut impl Hca) {}
    pub fn next_deadline(&self) -> Option<Time> {
        None
    }
    pub fn next_event(&mut self) -> Option<SubnetEvent> {
        None
    }
    pub fn resume(&mut self, now: Time) {}
    pub fn stop(&mut self, now: Time, hca: &mut impl Hca) {}
    pub fn memory(&self) -> Memory {
        Memory {
            cluster: self.cluster,
        }
    }
    pub fn masterless_since(&self) -> Option<Time> {
        Some(self.started_at)
    }
    pub fn why_masterless(&self) -> String {
        "there is no election yet".into()
    }
    pub fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {}
    pub fn register_service(&mut self, name: Name, at: ServiceAddr, held: bool) {}
    pub fn unregister_service(&mut self, name: Name) {}
    pub fn follow_service(&mut self, name: Name) {}
    pub fn unfollow_service(&mut self, name: Name) {}
    pub fn join_group(&mut self, group: Group, port: u16, held: bool) {}
    pub fn leave_group(&mut self, mgid: Mgid) {}
    pub fn follow_group(&mut self, mgid: Mgid, known: &[Member]) {}
    pub fn unfollow_group(&mut self, mgid: Mgid) {}
    pub fn subscribe(&mut self, wanted: bool) {}
    pub fn want_path(&mut self, node: IpAddr) {}
    pub fn query(&mut self, query: Query) -> QueryId {
        QueryId(0)
    }
    pub fn forget_query(&mut self, id: QueryId) {}
}
