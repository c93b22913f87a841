//! Shows clients which of their destinations' hosts answer. The preload library needs that to tell a
//! full send buffer from a congested port, as Linux does.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_sock::shared::SharedMemory;
use rds_sock::shared::layout::{self, Route};

use super::{FlowId, Host, Notice};
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub fn set_answering(&mut self, peer: IpAddr, answers: bool) {
        let has_changed = match answers {
            true => self.answering.insert(peer),
            false => self.answering.remove(&peer),
        };
        if has_changed {
            for id in self.flows.to_host(peer) {
                self.show_answering(id);
            }
        }
    }

    /// It promises nothing about a datagram, so it need not wait for a commit.
    pub(super) fn show_answering(&mut self, id: FlowId) -> Option<()> {
        let flow = &self.flows.get(id)?.saved;
        let rings = self.sockets.get(&flow.owner)?.rings.as_ref()?;
        let (word, bit) = Route::at(flow.route)?.answering();
        let shown = rings.memory.load(word, Relaxed);
        let answers = flow.group.is_none() && self.answering.contains(&flow.destination.ip());
        if answers != (shown & bit != 0) {
            rings.memory.store(word, shown ^ bit, Release);
            if answers && layout::SEND.producer_sleep().take(&rings.memory) {
                self.notices.push_back(Notice::Wake(flow.owner));
            }
        }
        Some(())
    }
}
