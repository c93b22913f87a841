//! Examining a kernel, through its session.

use std::net::IpAddr;

use rds_ib::{CloseReason, Hca, Time};
use rds_proto::local::{Contact, Obstacle, PacketSizes};
use rds_sock::shared::SharedMemory;

use super::{Failure, Kernels};
use crate::examination::{contact, obstacle_to_calling, obstacle_to_opening};
use crate::host::Host;
use crate::store::StoreMemory;

impl Kernels {
    /// What has been seen of `peer` from `since` on. Until that is something, it has this turn call
    /// or probe it.
    pub fn examine<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &impl Hca,
        peer: IpAddr,
        since: Time,
    ) -> Option<Result<Contact, Obstacle>> {
        let Some(kernel) = self.open(host, peer) else {
            let why = "this daemon has no room for another session";
            return Some(Err(Obstacle::Other(why.into())));
        };
        let is_first_look = kernel.examined_at.replace(host.now) < Some(since);
        if let Some(connection) = kernel.connection.as_mut().filter(|it| it.is_up) {
            if connection.opened_at.max(kernel.liveness.heard_at) >= since {
                return Some(Ok(contact(hca, connection.channel, PacketSizes::Untested)));
            }
            if is_first_look {
                connection.outbound.numbering.probe();
            }
            return None;
        }
        let failure = kernel.last_failure.as_ref();
        match failure.filter(|_| kernel.failed_at >= since)? {
            Failure::Open(error) => Some(obstacle_to_opening(error)),
            // The next call proposes another version.
            Failure::Channel(CloseReason::Rejected(_)) | Failure::Replaced => None,
            Failure::Channel(reason) => obstacle_to_calling(*reason),
            failure => Some(Obstacle::Other(failure.to_string())),
        }
        .map(Err)
    }
}
