//! The commit, and what clients are shown after it. Also the giving back of idle memory.

use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::datagram::SocketId;
use rds_sock::shared::SharedMemory;
use rds_sock::shared::layout::{self, Route};

use super::socket::Shown;
use super::{Host, Notice, Socket};
use crate::limits::{SEAL_CHUNKS, SEAL_TIME, TIDY_PAUSE, TIDY_SOCKETS, TIDY_TIME};
use crate::store::StoreMemory;
use crate::store::saved::Saved;
use crate::timers::Timer;

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Saves what the turn changed, and only then lets clients see it. A crash between the two is
    /// mended by showing the same again.
    pub fn commit(&mut self) {
        self.flows.save_changes(&mut self.store);
        for index in 0..self.changed.len() {
            let id = self.changed[index];
            self.review_fanouts(id);
            if let Some(socket) = self.sockets.get_mut(&id) {
                socket.note_client_state();
                socket.recount(&mut self.accounts);
                self.store.put(
                    socket.record,
                    &Saved::Socket {
                        socket: socket.saved,
                    },
                );
            }
        }
        if self.store.commit() {
            self.timers
                .set_by(Timer::Tidy, &mut self.tidy_alarm, self.now + TIDY_TIME);
        }
        // Every ring is released before any is filled. So even if the store is then lost, a client
        // knows that what is still in its ring has reached nobody.
        for id in &self.changed {
            if self
                .sockets
                .get_mut(id)
                .is_some_and(Socket::release_send_ring)
            {
                self.notices.push_back(Notice::Wake(*id));
            }
        }
        // First, so that those who have waited come before those who have just made room.
        self.call_waiters();
        while let Some(id) = self.changed.pop() {
            self.publish(id);
        }

        if std::mem::take(&mut self.seal_due) {
            self.seal_alarm = None;
            self.store.seal_round(SEAL_CHUNKS);
        }
        if self.store.has_unsealed() {
            self.timers
                .set_by(Timer::Seal, &mut self.seal_alarm, self.now + SEAL_TIME);
        }
    }

    fn publish(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        let mut wake = false;
        if let Some(rings) = &mut socket.rings {
            let Shown {
                inbox_tail,
                reports_tail,
                ..
            } = &mut rings.shown;
            for (published, ring) in [(inbox_tail, &rings.inbox), (reports_tail, &rings.reports)] {
                if published.replace(ring.tail()) != Some(ring.tail()) {
                    wake |= ring.publish(&rings.memory);
                }
            }
            if !std::mem::replace(&mut socket.untidy, true) {
                self.untidy.push_back(id);
            }
        }

        // A datagram counts as settled only once its report is in the ring, or a flush could lie.
        let may_settle = socket.saved.closed
            || (socket.rings.is_some() && socket.saved.reports.backlog.is_empty());
        let settled = may_settle && (!socket.unpublished.is_empty() || socket.fanouts_unpublished);
        if settled {
            self.publish_settled(id);
        }

        let Some(socket) = self.sockets.get_mut(&id) else {
            return;
        };
        socket.changed = false;
        if self.accounts[&socket.tab].is_short_of_pages()
            && let Some(rings) = &mut socket.rings
            && rings.touched.bytes() > 0
        {
            wake |= rings.trim();
        }
        socket.recount(&mut self.accounts);
        if let Some(rings) = socket.rings.as_ref().filter(|_| settled) {
            wake |= layout::SEND.producer_sleep().take(&rings.memory);
        }
        if wake {
            self.notices.push_back(Notice::Wake(id));
        }
        if let Some(rings) = socket.closing.take() {
            // The hang-up that follows is its doorbell.
            let _ = rings.inbox.close(&rings.memory);
            self.notices.push_back(Notice::Closed(id));
        }
        if socket.saved.closed && socket.flows.0.is_empty() && socket.fanouts.is_empty() {
            self.remove_socket(id);
        }
    }

    fn publish_settled(&mut self, id: SocketId) {
        while let Some(socket) = self.sockets.get_mut(&id)
            && let Some(flow_id) = socket.unpublished.pop()
        {
            let Some(flow) = self.flows.get_mut(flow_id) else {
                continue;
            };
            flow.unpublished = false;
            if let (Some(rings), Some(route), None) =
                (&socket.rings, Route::at(flow.saved.route), flow.saved.group)
            {
                let progress = flow.route_progress();
                rings
                    .memory
                    .store(route.settled_datagrams(), progress.count, Relaxed);
                rings
                    .memory
                    .store(route.settled_bytes(), progress.position, Release);
            }
            if flow.is_empty() {
                self.remove_flow(flow_id);
            }
        }
        self.publish_fanouts(id);
        if let Some(socket) = self.sockets.get_mut(&id)
            && let Some(rings) = &socket.rings
        {
            rings
                .memory
                .store(layout::SETTLED_BYTES, socket.saved.settled_bytes, Release);
            // One that found the store full has its timer, and trying sooner could go on for ever.
            if !socket.starved
                && (rings.attend_until.is_some()
                    || rings.memory.load(layout::SEND.tail(), Relaxed) != rings.send.head())
            {
                // Its ring may have been waiting for this.
                socket.heat(&mut self.hot);
            }
        }
    }

    /// Gives back the memory of idle rings and of free chunks, a little at a time.
    pub fn tidy(&mut self) {
        self.tidy_alarm = None;
        let mut trimmed = 0;
        for _ in 0..self.untidy.len() {
            let Some(id) = self.untidy.pop_front() else {
                break;
            };
            let Some(socket) = self.sockets.get_mut(&id) else {
                continue;
            };
            let Some(rings) = &mut socket.rings else {
                continue;
            };
            // What was taken from its ring must be committed before those pages go.
            if self.now - socket.last_active < TIDY_TIME
                || rings.send.head() != socket.saved.send_head
            {
                self.untidy.push_back(id);
                continue;
            }
            // Unread records keep their pages, so their reader must tell us when it gets to them.
            for ring in [layout::RECEIVE, layout::REPORTS] {
                if ring.is_unread(&rings.memory) {
                    ring.producer_sleep().raise(&rings.memory);
                }
            }
            if rings.trim() {
                self.notices.push_back(Notice::Wake(id));
            }
            socket.recount(&mut self.accounts);
            socket.recount_unread(&mut self.accounts, &mut self.ports);
            socket.untidy = false;
            trimmed += 1;
            if trimmed == TIDY_SOCKETS {
                break;
            }
        }
        let more_now = self.store.trim() | (trimmed == TIDY_SOCKETS);
        if more_now || self.store.has_spare_memory() || !self.untidy.is_empty() {
            let wait = if more_now { TIDY_PAUSE } else { TIDY_TIME };
            self.timers
                .set_by(Timer::Tidy, &mut self.tidy_alarm, self.now + wait);
        }
    }
}
