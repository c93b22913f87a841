//! Taking from the host's agenda the work that is for kernels, ahead of our own sessions.

use std::net::IpAddr;

use rds_proto::datagram::{Fate, Refusal, SocketId};
use rds_proto::local::record::{EventRecord, Subject};
use rds_sock::shared::SharedMemory;

use super::Kernels;
use crate::host::{FlowId, Host, push_live};
use crate::store::StoreMemory;

impl Kernels {
    #[inline]
    pub fn take_agenda<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        if self.is_in_use {
            self.sift_agenda(host);
        }
    }

    fn is_kernel(&self, here: IpAddr, peer: IpAddr) -> bool {
        peer != here && self.rules.transport(peer).is_linux()
    }

    fn sift_agenda<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        let here = host.addr;
        let mut runnable = std::mem::take(&mut host.agenda.runnable);
        runnable.retain(
            |&id| match host.flows.get(id).map(|flow| flow.saved.destination.ip()) {
                Some(peer) if self.is_kernel(here, peer) => self.enlist(host, peer, id),
                _ => true,
            },
        );
        runnable.append(&mut host.agenda.runnable);
        host.agenda.runnable = runnable;

        let mut watches = std::mem::take(&mut host.agenda.watches);
        watches.retain(|&(watcher, _, subject, wanted)| {
            let peer = match subject {
                Subject::AllPeers => return true,
                Subject::Peer { peer } => peer,
                Subject::Socket { addr, .. } => addr.ip(),
            };
            let is_ours = self.is_kernel(here, peer);
            if is_ours && wanted {
                self.welcome(host, peer, watcher);
            }
            !is_ours
        });
        host.agenda.watches = watches;

        host.agenda.hurried.retain(|&peer| {
            let Some(kernel) = self.touch(peer) else {
                return true;
            };
            if let Some(connection) = &mut kernel.connection {
                connection.outbound.numbering.probe();
            }
            false
        });
        while let Some(port) = host.agenda.relieved.pop_front() {
            self.own_map.clear(port);
        }
    }

    /// Returns false, for the flow to leave the agenda.
    fn enlist<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        id: FlowId,
    ) -> bool {
        match self.open(host, peer) {
            Some(kernel) => push_live(&mut kernel.ready, id, |&flow| {
                host.flows.get(flow).is_some()
            }),
            None => host.turn_away(id, Fate::Refused(Refusal::TooManyPeers)),
        }
        false
    }

    /// A kernel says nothing of its sockets, so a watch of one is only a watch of its host.
    fn welcome<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        watcher: SocketId,
    ) {
        match self.open(host, peer) {
            Some(kernel) => kernel.liveness.welcome(host, peer, watcher),
            None => host.tell(watcher, EventRecord::PeerDown { peer }),
        }
    }
}
