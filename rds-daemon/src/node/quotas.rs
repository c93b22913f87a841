//! What the driver asks and tells of users' quotas. It keeps the tabs of their connections itself.

use rds_ib::Time;
use rds_proto::local::Denial;
use rds_sock::shared::SharedMemory;

use super::Node;
use crate::quota::{Accounts, Quotas, Shortage};
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// A user that holds more than its new quota keeps it, and gets no more.
    pub fn set_quotas(&mut self, quotas: &Quotas) {
        self.host.accounts.set_quotas(quotas);
        // Whether a reader must tell us when it reads depends on the quota.
        for id in self.host.sockets_where(|_| true) {
            self.host.wake(id);
        }
    }

    pub(crate) fn accounts(&mut self) -> &mut Accounts {
        &mut self.host.accounts
    }

    /// Counts and logs a refusal.
    pub(crate) fn refuse(&mut self, now: Time, uid: u32, shortage: Shortage) -> Denial {
        self.host.now = now;
        self.host.refuse(uid, shortage)
    }

    /// Counts a connection that the system had no descriptor or memory for.
    pub(crate) fn note_turned_away(&mut self) {
        self.host.counters.clients_turned_away += 1;
    }
}
