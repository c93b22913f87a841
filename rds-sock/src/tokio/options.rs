//! What a socket knows of itself, and its options. None of these waits.

use std::net::SocketAddr;
use std::time::Duration;

use super::RdsSocket;
use crate::{Result, SocketId};

impl RdsSocket {
    /// The node's address and this socket's port.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// let socket = RdsSocket::bind(4000).await?;
    /// assert_eq!(socket.local_addr().port(), 4000);
    /// # Ok(()) });
    /// ```
    pub fn local_addr(&self) -> SocketAddr {
        self.core().local_addr()
    }

    /// This bind's id, which receivers see. It changes only if the daemon loses its state.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// let first = RdsSocket::bind(4000).await?;
    /// let old_id = first.id();
    /// first.close().await?;
    /// assert_ne!(RdsSocket::bind(4000).await?.id(), old_id);
    /// # Ok(()) });
    /// ```
    pub fn id(&self) -> SocketId {
        self.core().id()
    }

    /// Whether the socket has a daemon now. While it has none, calls wait, and look for the next.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// assert!(RdsSocket::bind(0).await?.is_attached());
    /// # Ok(()) });
    /// ```
    pub fn is_attached(&self) -> bool {
        self.core().is_attached()
    }

    /// Gives each later datagram a deadline: see [`crate::RdsSocket::set_time_to_live`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.set_time_to_live(Some(Duration::from_secs(5)))?;
    /// assert_eq!(socket.time_to_live(), Some(Duration::from_secs(5)));
    /// # Ok(()) });
    /// ```
    pub fn set_time_to_live(&self, time_to_live: Option<Duration>) -> Result<()> {
        self.core().set_time_to_live(time_to_live)
    }

    /// How long a datagram has to be delivered.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// assert_eq!(socket.time_to_live(), None);
    /// # Ok(()) });
    /// ```
    pub fn time_to_live(&self) -> Option<Duration> {
        self.core().time_to_live()
    }

    /// Sets how long undelivered datagrams outlive the socket: see [`crate::RdsSocket::set_linger`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.set_linger(Duration::from_secs(600))?;
    /// assert_eq!(socket.linger().as_secs(), 600);
    /// # Ok(()) });
    /// ```
    pub fn set_linger(&self, linger: Duration) -> Result<()> {
        self.core().set_linger(linger)
    }

    /// How long undelivered datagrams live on after a close.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// assert_eq!(socket.linger().as_secs(), 60);
    /// # Ok(()) });
    /// ```
    pub fn linger(&self) -> Duration {
        self.core().linger()
    }

    /// Sets how many bytes may be on their way to each destination: see
    /// [`crate::RdsSocket::set_send_buffer_size`].
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.set_send_buffer_size(16 << 20)?;
    /// assert!(matches!(socket.set_send_buffer_size(1), Err(Error::InvalidOption(_))));
    /// # Ok(()) });
    /// ```
    pub fn set_send_buffer_size(&self, bytes: usize) -> Result<()> {
        self.core().set_send_buffer_size(bytes)
    }

    /// How many bytes may be on their way to each destination.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// assert_eq!(socket.send_buffer_size()?, 4 << 20);
    /// # Ok(()) });
    /// ```
    pub fn send_buffer_size(&self) -> Result<usize> {
        self.core().send_buffer_size()
    }

    /// Sets how many unread bytes make this port congested: see
    /// [`crate::RdsSocket::set_recv_buffer_size`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.set_recv_buffer_size(64 << 10)?;
    /// assert_eq!(socket.recv_buffer_size()?, 64 << 10);
    /// # Ok(()) });
    /// ```
    pub fn set_recv_buffer_size(&self, bytes: usize) -> Result<()> {
        self.core().set_recv_buffer_size(bytes)
    }

    /// How many unread bytes make this port congested.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// assert_eq!(socket.recv_buffer_size()?, 4 << 20);
    /// # Ok(()) });
    /// ```
    pub fn recv_buffer_size(&self) -> Result<usize> {
        self.core().recv_buffer_size()
    }
}
