//! The policy in force, and the open sockets that it would not have allowed.

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_sock::shared::SharedMemory;

use super::Node;
use crate::log_limits::Cause;
use crate::policy::{Access, Act, Credentials};
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    pub(crate) fn access(&self) -> &Access {
        &self.host.access
    }

    pub(crate) fn set_access(&mut self, now: Time, access: Access) {
        (self.host.now, self.host.access) = (now, access);
        // A detached socket's groups are not known until its owner is back.
        for id in (self.host).sockets_where(|it| !it.saved.closed && !it.is_detached()) {
            self.review(id);
        }
    }

    pub(crate) fn permit(&mut self, now: Time, who: &Credentials, act: Act) -> Result<(), Denial> {
        self.host.now = now;
        self.host.permit(who, act)
    }

    /// Notes the groups of a socket's owner, which are not stored, as it binds or comes back.
    pub(crate) fn identify(&mut self, id: SocketId, who: &Credentials) {
        if let Some(socket) = self.host.sockets.get_mut(&id)
            && socket.saved.uid == who.uid
        {
            socket.credentials = who.clone();
        }
    }

    /// Tells the operator if the socket has something that it could not take now.
    pub(crate) fn review(&mut self, id: SocketId) {
        let Some(socket) = self.host.sockets.get(&id) else {
            return;
        };
        let (port, uid, pid) = (socket.saved.port, socket.saved.uid, socket.credentials.pid);
        let breach = std::iter::once(Act::Bind(port))
            .chain(self.directory.held_by(id).map(Act::Hold))
            .find_map(|act| self.host.access.check(&socket.credentials, act).err());
        if let Some(breach) = breach
            && self.host.may_log(Cause::User(uid))
        {
            tracing::warn!(
                port,
                pid,
                "a socket keeps what it has until it closes, though user {uid} {breach}"
            );
        }
    }

    /// The user whose socket has `port`, or is the first member of the group that has it.
    pub(crate) fn user_at(&self, port: u16) -> Option<u32> {
        self.host.holder_at(port).map(|socket| socket.saved.uid)
    }

    pub(crate) fn user_of(&self, id: SocketId) -> Option<u32> {
        self.host.sockets.get(&id).map(|socket| socket.saved.uid)
    }

    /// The user of each open socket.
    pub(crate) fn users(&self) -> impl Iterator<Item = u32> {
        let saved = self.host.sockets.values().map(|socket| &socket.saved);
        saved.filter(|saved| !saved.closed).map(|saved| saved.uid)
    }
}
