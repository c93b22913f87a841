//! Setting up a connection over InfiniBand. Either side may call, and the two agree on a version.

use std::net::IpAddr;

use rds_ib::{ChannelId, Hca, PrivateData};
use rds_proto::linux::{Hello, Version};
use rds_sock::shared::SharedMemory;

use super::{Failure, Kernel, Kernels};
use crate::host::Host;
use crate::store::StoreMemory;

const NO_COMMON_VERSION: Failure = Failure::Protocol("its version is neither 3.1 nor 4.1");

impl Kernel {
    pub(super) fn hello(&self, here: IpAddr) -> PrivateData {
        Hello::new(here, self.log.saved.peer, self.proposal).to_bytes()
    }

    /// A kernel's rejection looks the same for a version that it lacks as for a call that crossed its own.
    pub(super) fn propose_other_version(&mut self) {
        self.proposal = match self.proposal {
            Version::V4_1 => Version::V3_1,
            _ => Version::V4_1,
        };
    }
}

/// The reply to a request from `peer`, or why it gets none.
fn answer(here: IpAddr, peer: IpAddr, request: &PrivateData) -> Result<PrivateData, Failure> {
    let hello = Hello::parse(request, peer.is_ipv6());
    let version = hello.agree().ok_or(NO_COMMON_VERSION)?;
    if (hello.source, hello.destination) != (peer, here) {
        return Err(Failure::Protocol("its request names other addresses"));
    }
    if hello.type_of_service != 0 {
        return Err(Failure::TypeOfService(hello.type_of_service));
    }
    Ok(Hello::new(here, peer, version).to_bytes())
}

impl Kernels {
    /// A kernel that is calling rejects our call, and one that calls has no other connection. So its
    /// call always wins.
    pub(super) fn on_hello<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        (channel, peer): (ChannelId, IpAddr),
        request: &PrivateData,
    ) {
        match answer(host.addr, peer, request) {
            Ok(reply) => {
                self.take_call(host, channel, peer);
                hca.accept_with(host.now, channel, &reply);
            }
            Err(failure) => {
                // Zeros make a kernel of either byte order try again.
                hca.reject(host.now, channel, &[0; _]);
                if let Some(kernel) = self.touch(peer) {
                    kernel.note_failure(host, failure);
                }
            }
        }
    }

    pub fn on_reply<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        channel: ChannelId,
        reply: &PrivateData,
    ) {
        if let Some(&peer) = self.channels.get(&channel)
            && !Hello::parse(reply, peer.is_ipv6()).version.is_spoken()
        {
            self.end(host, peer, Some(NO_COMMON_VERSION));
        }
    }
}
