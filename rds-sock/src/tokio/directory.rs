//! Services, groups and watches.

use std::net::IpAddr;

use super::RdsSocket;
use crate::{Awaited, Group, Result, SocketId, ToDestination};

impl RdsSocket {
    /// Gives this socket a name, which others send to as `service/NAME`. A name is not a lock: see
    /// [`crate::RdsSocket::register_service`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.register_service("ledger").await?;
    /// RdsSocket::bind(0).await?.send_to(b"hello", "service/ledger").await?;
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    pub async fn register_service(&self, name: &str) -> Result<()> {
        self.finish(self.core().begin_service(name, true)?).await
    }

    /// Gives up a name, if this socket has it.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.register_service("ledger").await?;
    /// socket.unregister_service("ledger").await?;
    /// RdsSocket::bind(0).await?.register_service("ledger").await?;
    /// # Ok(()) });
    /// ```
    pub async fn unregister_service(&self, name: &str) -> Result<()> {
        self.finish(self.core().begin_service(name, false)?).await
    }

    /// Makes this socket a member of a group: see [`crate::RdsSocket::join_group`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// let news = socket.join_group("news").await?;
    /// socket.send_to(b"hello", news).await?; // Or to "group/news".
    /// assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    pub async fn join_group(&self, group: &str) -> Result<Group> {
        let (group, pending) = self.core().begin_membership(group, true)?;
        self.finish(pending).await?;
        Ok(group)
    }

    /// Leaves a group, if this socket is in it. What is queued already can still be read.
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.join_group("news").await?;
    /// socket.leave_group("news").await?;
    /// let outcome = socket.send_to(b"hello", "group/news").await;
    /// assert!(matches!(outcome, Err(Error::EmptyGroup(_))));
    /// # Ok(()) });
    /// ```
    pub async fn leave_group(&self, group: &str) -> Result<()> {
        let (_, pending) = self.core().begin_membership(group, false)?;
        self.finish(pending).await
    }

    /// Asks for the cluster's events, or ends that: see [`crate::RdsSocket::watch_cluster`].
    ///
    /// ```
    /// # use rds_sock::{Event, Received, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # socket.register_service("once-there-is-a-master").await?;
    /// socket.watch_cluster(true).await?;
    /// let news = socket.join_group("news").await?;
    /// while socket.receive(&mut []).await? != Received::Event(Event::GroupCreated(news)) {}
    /// # Ok(()) });
    /// ```
    pub async fn watch_cluster(&self, wanted: bool) -> Result<()> {
        self.finish(self.core().begin_watch_cluster(wanted)?).await
    }

    /// Asks for an [`Event`](crate::Event) when `peer` comes up, goes down or restarts. The first
    /// says how it is now.
    ///
    /// ```
    /// # use rds_sock::{Event, Received, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # let host = addr.ip();
    /// socket.watch_peer(host).await?;
    /// assert_eq!(socket.receive(&mut []).await?, Received::Event(Event::PeerUp(host)));
    /// # Ok(()) });
    /// ```
    pub async fn watch_peer(&self, peer: IpAddr) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_peer(peer, true))
            .await
    }

    /// Ends a [`watch_peer`](Self::watch_peer).
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # let host = addr.ip();
    /// socket.watch_peer(host).await?;
    /// socket.unwatch_peer(host).await?;
    /// # Ok(()) });
    /// ```
    pub async fn unwatch_peer(&self, peer: IpAddr) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_peer(peer, false))
            .await
    }

    /// Asks for the events of every peer, or ends that: see [`crate::RdsSocket::watch_all_peers`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.watch_all_peers(true).await?;
    /// while let Some(event) = socket.take_event()? {
    ///     println!("{event:?}");
    /// }
    /// # Ok(()) });
    /// ```
    pub async fn watch_all_peers(&self, wanted: bool) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_watch_all_peers(wanted))
            .await
    }

    /// Asks for [`SocketClosed`](crate::Event::SocketClosed) when the socket `id` at `addr` is gone,
    /// or at once if it is gone already. Until then its host is watched too.
    ///
    /// ```
    /// # use rds_sock::{Event, Received, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// let client = RdsSocket::bind(0).await?;
    /// let (addr, id) = (client.local_addr(), client.id());
    /// socket.watch_socket(addr, id).await?;
    /// drop(client);
    /// while socket.receive(&mut []).await? != Received::Event(Event::SocketClosed { addr, id }) {}
    /// # Ok(()) });
    /// ```
    pub async fn watch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        let addr = self.resolve(addr).await?;
        self.retry(Awaited::Progress, |core| {
            core.try_watch_socket(addr, id, true)
        })
        .await
    }

    /// Ends a [`watch_socket`](Self::watch_socket).
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # let id = socket.id();
    /// socket.watch_socket(addr, id).await?;
    /// socket.unwatch_socket(addr, id).await?;
    /// # Ok(()) });
    /// ```
    pub async fn unwatch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        let addr = self.resolve(addr).await?;
        self.retry(Awaited::Progress, |core| {
            core.try_watch_socket(addr, id, false)
        })
        .await
    }
}
