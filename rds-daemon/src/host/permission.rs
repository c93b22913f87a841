//! Applying the policy: each refusal is counted and logged.

use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_sock::shared::SharedMemory;

use super::Host;
use crate::log_limits::Cause;
use crate::policy::{Act, Credentials};
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub fn permit(&mut self, who: &Credentials, act: Act) -> Result<(), Denial> {
        self.access.check(who, act).map_err(|prohibition| {
            let why = format!("user {} {prohibition}", who.uid);
            self.counters.requests_forbidden += 1;
            if self.may_log(Cause::User(who.uid)) {
                tracing::warn!(pid = who.pid, "refused: {why}");
            }
            Denial::Forbidden(why)
        })
    }

    /// Whether the socket's owner may.
    pub fn permits_socket(&mut self, id: SocketId, act: Act) -> bool {
        let owner = (self.sockets.get(&id)).map(|socket| socket.credentials.clone());
        owner.is_some_and(|owner| self.permit(&owner, act).is_ok())
    }
}
