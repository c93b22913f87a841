//! Services, groups and watches.

use std::net::IpAddr;

use super::RdsSocket;
use crate::{Awaited, Group, Result, SocketId, ToDestination};

impl RdsSocket {
    /// Gives this socket a name, which others send to as `service/NAME`. A name is not a lock: see
    /// [`crate::RdsSocket::register_service`].
    pub async fn register_service(&self, name: &str) -> Result<()> {
        self.finish(self.core().begin_service(name, true)?).await
    }

    /// Gives up a name, if this socket has it.
    pub async fn unregister_service(&self, name: &str) -> Result<()> {
        self.finish(self.core().begin_service(name, false)?).await
    }

    /// Makes this socket a member of a group: see [`crate::RdsSocket::join_group`].
    pub async fn join_group(&self, group: &str) -> Result<Group> {
        let (group, pending) = self.core().begin_membership(group, true)?;
        self.finish(pending).await?;
        Ok(group)
    }

    /// Leaves a group, if this socket is in it. What is queued already can still be read.
    pub async fn leave_group(&self, group: &str) -> Result<()> {
        let (_, pending) = self.core().begin_membership(group, false)?;
        self.finish(pending).await
    }

    /// Asks for the cluster's events, or ends that: see [`crate::RdsSocket::watch_cluster`].
    pub async fn watch_cluster(&self, wanted: bool) -> Result<()> {
        self.finish(self.core().begin_watch_cluster(wanted)?).await
    }

    /// Asks for an [`Event`](crate::Event) when `peer` comes up, goes down or restarts. The first
    /// says how it is now.
    pub async fn watch_peer(&self, peer: IpAddr) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_peer(peer, true))
            .await
    }

    /// Ends a [`watch_peer`](Self::watch_peer).
    pub async fn unwatch_peer(&self, peer: IpAddr) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_peer(peer, false))
            .await
    }

    /// Asks for the events of every peer, or ends that: see [`crate::RdsSocket::watch_all_peers`].
    pub async fn watch_all_peers(&self, wanted: bool) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_all_peers(wanted))
            .await
    }

    /// Asks for [`SocketClosed`](crate::Event::SocketClosed) when the socket `id` at `addr` is gone,
    /// or at once if it is gone already. Until then its host is watched too.
    pub async fn watch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        let addr = self.resolve(addr).await?;
        self.retry(Awaited::Progress, |core| {
            core.try_watch_socket(addr, id, true)
        })
        .await
    }

    /// Ends a [`watch_socket`](Self::watch_socket).
    pub async fn unwatch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        let addr = self.resolve(addr).await?;
        self.retry(Awaited::Progress, |core| {
            core.try_watch_socket(addr, id, false)
        })
        .await
    }
}
