//! Sending, and learning what became of what was sent.

use std::net::SocketAddr;

use super::RdsSocket;
use super::fast::{return_unless_blocked, take_turn};
use crate::{Awaited, DatagramId, Error, Report, Result, SendOptions, ToDestination};

impl RdsSocket {
    /// Accepts `payload` as one datagram for `destination`, and returns its length.
    ///
    /// It waits only if that destination has a send buffer's worth of datagrams on their way, or is
    /// a name that must be looked up. Sends to other destinations go on meanwhile.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// assert_eq!(socket.send_to(b"hello", addr).await?, 5);
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn send_to(&self, payload: &[u8], destination: impl ToDestination) -> Result<usize> {
        take_turn().await;
        if self.core().send_to_at_once(payload, &destination) {
            return Ok(payload.len());
        }
        let target = self.target(destination).await?;
        self.retry_named(|core| core.send_to(payload, target)).await
    }

    /// Like [`send_to`](Self::send_to), for the destination that [`connect`](Self::connect) set.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.connect(addr).await?;
    /// assert_eq!(socket.send(b"hello").await?, 5);
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn send(&self, payload: &[u8]) -> Result<usize> {
        take_turn().await;
        // A failure may be a stale answer about a name.
        if let Ok(len) = self.core().send(payload) {
            return Ok(len);
        }
        self.retry_named(|core| core.send(payload)).await
    }

    /// Like [`send_to`](Self::send_to), but on conditions, and returns the id that a report on the
    /// datagram would name. A time to live counts from when the datagram is accepted.
    ///
    /// ```
    /// # use rds_sock::{Error, SendOptions, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// let nobody = (socket.local_addr().ip(), 9);
    /// let id = socket.send_with(b"hello", nobody, SendOptions::new()).await?;
    /// let outcome = socket.flush().await;
    /// assert!(matches!(outcome, Err(Error::Undelivered(reports)) if reports[0].covers(id)));
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn send_with(
        &self,
        payload: &[u8],
        destination: impl ToDestination,
        options: SendOptions,
    ) -> Result<DatagramId> {
        take_turn().await;
        if let Some(addr) = destination.as_address() {
            return_unless_blocked!(self.core().send_with(payload, addr, options));
        }
        let target = self.target(destination).await?;
        self.retry_named(|core| core.send_with(payload, target, options))
            .await
    }

    /// Like [`send_with`](Self::send_with), but it fails with [`Error::Congested`] or
    /// [`Error::WouldBlock`] where that would wait.
    ///
    /// ```
    /// # use rds_sock::{Error, SendOptions, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// match socket.try_send_with(b"hello", addr, SendOptions::new()) {
    ///     Err(Error::Congested(to)) => println!("{to} is behind, and misses this one"),
    ///     outcome => _ = outcome?,
    /// }
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn try_send_with(
        &self,
        payload: &[u8],
        destination: SocketAddr,
        options: SendOptions,
    ) -> Result<DatagramId> {
        self.core().send_with(payload, destination, options)
    }

    /// Sends a datagram of `len` bytes that `fill` writes straight into the shared memory, by the
    /// rules of [`crate::RdsSocket::send_in_place`]. `fill` runs only once there is room.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.send_in_place(8, addr, |room| room.copy_from_slice(&17u64.to_be_bytes())).await?;
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 8);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub async fn send_in_place(
        &self,
        len: usize,
        destination: impl ToDestination,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<DatagramId> {
        let mut fill = Some(fill);
        let mut fill = |room: &mut [u8]| fill.take().expect("a filled datagram is accepted")(room);
        take_turn().await;
        if let Some(addr) = destination.as_address() {
            return_unless_blocked!(self.core().send_in_place(len, addr, &mut fill));
        }
        let target = self.target(destination).await?;
        self.retry_named(|core| core.send_in_place(len, target, &mut fill))
            .await
    }

    /// Sends datagrams in order, at less cost than one call each, and returns how many it accepted.
    ///
    /// Only the first may wait or fail. It stops before any later one that would do either.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// let mut unsent = &[("one", addr), ("two", addr)][..];
    /// while !unsent.is_empty() {
    ///     unsent = &unsent[socket.send_batch(unsent).await?..];
    /// }
    /// # for _ in 0..2 { assert_eq!(socket.recv(&mut [0; 16]).await?, 3); }
    /// # Ok(()) });
    /// ```
    pub async fn send_batch<P: AsRef<[u8]>>(&self, datagrams: &[(P, SocketAddr)]) -> Result<usize> {
        self.retry_named(|core| core.send_batch(datagrams)).await
    }

    /// Waits until `destination` is no longer [`Congested`](Error::Congested).
    ///
    /// ```
    /// # use rds_sock::{SendOptions, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.wait_for_room(addr).await?;
    /// socket.try_send_with(b"the latest reading", addr, SendOptions::new())?;
    /// # Ok(()) });
    /// ```
    pub async fn wait_for_room(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.retry(Awaited::Progress, |core| core.try_room(destination))
            .await
    }

    /// Waits until every datagram sent before it is first polled is delivered or reported.
    ///
    /// If any report is unread, it takes them all and fails with [`Error::Undelivered`]. Each report
    /// goes to one caller, so another task's flush may take those on this task's datagrams.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.send_to(b"hello", addr).await?;
    /// socket.flush().await?;
    /// assert!(socket.try_recv_from(&mut [0; 16]).is_ok());
    /// # Ok(()) });
    /// ```
    pub async fn flush(&self) -> Result<()> {
        self.finish(self.core().begin_flush(None)?).await
    }

    /// Like [`flush`](Self::flush), for the datagrams and reports of one destination.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// let nobody = (socket.local_addr().ip(), 9);
    /// socket.send_to(b"refused", nobody).await?;
    /// socket.send_to(b"hello", addr).await?;
    /// socket.flush_to(addr).await?;
    /// assert!(socket.flush_to(nobody).await.is_err());
    /// # Ok(()) });
    /// ```
    pub async fn flush_to(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.finish(self.core().begin_flush(Some(destination))?)
            .await
    }

    /// Cancels every datagram to `destination` that has no fate yet. Each is reported as cancelled,
    /// or as unknown if it had been transmitted.
    ///
    /// ```
    /// # use rds_sock::{Fate, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.send_to(b"never mind", addr).await?;
    /// socket.cancel_sent_to(addr).await?;
    /// match socket.take_report()? {
    ///     Some(report) => assert!(matches!(report.fate(), Fate::Cancelled | Fate::Unknown)),
    ///     None => assert_eq!(socket.recv(&mut [0; 16]).await?, 10), // Too late.
    /// }
    /// # Ok(()) });
    /// ```
    pub async fn cancel_sent_to(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.finish(self.core().begin_cancel(destination)?).await
    }

    /// Waits for a report on datagrams that were not delivered, and takes it.
    ///
    /// ```
    /// # use rds_sock::{Fate, Refusal, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// let nobody = (socket.local_addr().ip(), 9);
    /// socket.send_to(b"hello", nobody).await?;
    /// assert_eq!(socket.next_report().await?.fate(), Fate::Refused(Refusal::NoSocket));
    /// # Ok(()) });
    /// ```
    pub async fn next_report(&self) -> Result<Report> {
        self.retry(Awaited::Progress, |core| {
            core.take_report()?.ok_or(Error::WouldBlock)
        })
        .await
    }

    /// Takes a report, if there is one.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// let nobody = (socket.local_addr().ip(), 9);
    /// socket.send_to(b"hello", nobody).await?;
    /// # socket.send_to(b"", addr).await?;
    /// # socket.recv(&mut []).await?;
    /// // Later:
    /// while let Some(report) = socket.take_report()? {
    ///     assert_eq!(report.destination(), nobody.into());
    /// }
    /// # Ok(()) });
    /// ```
    pub fn take_report(&self) -> Result<Option<Report>> {
        self.core().take_report()
    }
}
