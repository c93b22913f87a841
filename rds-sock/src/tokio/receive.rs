//! Receiving datagrams and events.

use std::net::SocketAddr;

use super::RdsSocket;
use super::fast::{return_unless_blocked, take_turn};
use crate::{Awaited, Event, Received, Result};

impl RdsSocket {
    /// Waits for a datagram, copies it into `buf`, and returns its length and its sender.
    ///
    /// It never truncates: a datagram that does not fit stays queued, and the error gives its
    /// length. Events that come before it are kept for [`take_event`](Self::take_event).
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// let mut buf = [0; 1024];
    /// let (len, from) = socket.recv_from(&mut buf).await?;
    /// assert_eq!((&buf[..len], from), (&b"hello"[..], addr));
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        take_turn().await;
        let mut from = self.local_addr();
        if let Some(len) = self.core().recv_at_once(buf, &mut from) {
            return Ok((len, from));
        }
        self.retry(Awaited::Input, |core| core.recv_from(buf)).await
    }

    /// Like [`recv_from`](Self::recv_from), but it fails with
    /// [`WouldBlock`](crate::Error::WouldBlock) where that would wait.
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// assert!(matches!(socket.try_recv_from(&mut [0; 16]), Err(Error::WouldBlock)));
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn try_recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.core().try_recv_from(buf)
    }

    /// Like [`recv_from`](Self::recv_from), without the sender.
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// let outcome = socket.recv(&mut [0; 2]).await;
    /// assert!(matches!(outcome, Err(Error::BufferTooSmall { needed: 5, .. })));
    /// assert_eq!(socket.recv(&mut [0; 5]).await?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn recv(&self, buf: &mut [u8]) -> Result<usize> {
        take_turn().await;
        if let Some(len) = self.core().recv_at_once(buf, &mut self.local_addr()) {
            return Ok(len);
        }
        self.retry(Awaited::Input, |core| core.recv(buf)).await
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays queued.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// let mut buf = [0; 16];
    /// assert_eq!(socket.peek_from(&mut buf).await?, socket.recv_from(&mut buf).await?);
    /// # Ok(()) });
    /// ```
    pub async fn peek_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.retry(Awaited::Input, |core| core.peek_from(buf)).await
    }

    /// Waits for a datagram, and lends it to `read` straight from the shared memory.
    ///
    /// `read` should be brief, and must not receive on this socket: other receives wait while it runs.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// let text = socket.recv_in_place(|payload, _from| payload.to_ascii_uppercase()).await?;
    /// assert_eq!(text, b"HELLO");
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn recv_in_place<T>(&self, read: impl FnOnce(&[u8], SocketAddr) -> T) -> Result<T> {
        let mut read = Some(read);
        let mut read =
            |payload: &[u8], from| read.take().expect("a lent datagram is taken")(payload, from);
        take_turn().await;
        return_unless_blocked!(self.core().recv_in_place(&mut read));
        self.retry(Awaited::Input, |core| core.recv_in_place(&mut read))
            .await
    }

    /// Waits for a datagram, then lends `read` each that is already queued, up to `limit`, and
    /// returns how many. The rules of [`recv_in_place`](Self::recv_in_place) apply.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// # socket.send_to(b"hello", addr).await?;
    /// # socket.flush().await?;
    /// let mut bytes = 0;
    /// let count = socket.recv_batch(64, |payload, _from| bytes += payload.len()).await?;
    /// assert_eq!((count, bytes), (2, 10));
    /// # Ok(()) });
    /// ```
    pub async fn recv_batch(
        &self,
        limit: usize,
        mut read: impl FnMut(&[u8], SocketAddr),
    ) -> Result<usize> {
        self.retry(Awaited::Input, |core| core.recv_batch(limit, &mut read))
            .await
    }

    /// Waits for a datagram or an event, whichever comes next. A datagram is copied into `buf`, as
    /// by [`recv_from`](Self::recv_from).
    ///
    /// ```
    /// # use rds_sock::{Event, Received, SendOptions, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr).await?;
    /// match socket.receive(&mut [0; 1024]).await? {
    ///     Received::Datagram { from, sender, .. } => {
    ///         socket.send_with(b"seen", from, SendOptions::new().pinned_to(sender)).await?;
    ///     }
    ///     Received::Event(event) => println!("{event:?}"),
    /// }
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 4);
    /// # Ok(()) });
    /// ```
    pub async fn receive(&self, buf: &mut [u8]) -> Result<Received> {
        take_turn().await;
        return_unless_blocked!(self.core().receive(buf));
        self.retry(Awaited::Input, |core| core.receive(buf)).await
    }

    /// Takes the next event, unless an unread datagram comes before it.
    ///
    /// ```
    /// # use rds_sock::{Event, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.watch_peer(addr.ip()).await?;
    /// # socket.send_to(b"hello", addr).await?;
    /// socket.recv(&mut [0; 16]).await?; // It passes over the event.
    /// assert_eq!(socket.take_event()?, Some(Event::PeerUp(addr.ip())));
    /// # Ok(()) });
    /// ```
    pub fn take_event(&self) -> Result<Option<Event>> {
        self.core().take_event()
    }
}
