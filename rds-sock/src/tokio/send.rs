//! Sending, and learning what became of what was sent.

use std::net::SocketAddr;

use super::RdsSocket;
use crate::{Awaited, DatagramId, Error, Report, Result, SendOptions, ToDestination};

impl RdsSocket {
    /// Accepts `payload` as one datagram for `destination`, and returns its length.
    ///
    /// It waits only if that destination has a send buffer's worth of datagrams on their way, or is
    /// a name that must be looked up. Sends to other destinations go on meanwhile.
    #[inline]
    pub async fn send_to(&self, payload: &[u8], destination: impl ToDestination) -> Result<usize> {
        let target = self.target(destination).await?;
        self.retry_named(|core| core.send_to(payload, target)).await
    }

    /// Like [`send_to`](Self::send_to), for the destination that [`connect`](Self::connect) set.
    #[inline]
    pub async fn send(&self, payload: &[u8]) -> Result<usize> {
        self.retry_named(|core| core.send(payload)).await
    }

    /// Like [`send_to`](Self::send_to), but on conditions, and returns the id that a report on the
    /// datagram would name. A time to live counts from when the datagram is accepted.
    #[inline]
    pub async fn send_with(
        &self,
        payload: &[u8],
        destination: impl ToDestination,
        options: SendOptions,
    ) -> Result<DatagramId> {
        let target = self.target(destination).await?;
        self.retry_named(|core| core.send_with(payload, target, options))
            .await
    }

    /// Like [`send_with`](Self::send_with), but it fails with [`Error::Congested`] or
    /// [`Error::WouldBlock`] where that would wait.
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
    #[inline]
    pub async fn send_in_place(
        &self,
        len: usize,
        destination: impl ToDestination,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<DatagramId> {
        let target = self.target(destination).await?;
        let mut fill = Some(fill);
        self.retry_named(|core| {
            core.send_in_place(len, target, |room| {
                fill.take().expect("a filled datagram is accepted")(room);
            })
        })
        .await
    }

    /// Sends datagrams in order, at less cost than one call each, and returns how many it accepted.
    ///
    /// Only the first may wait or fail. It stops before any later one that would do either.
    pub async fn send_batch<P: AsRef<[u8]>>(&self, datagrams: &[(P, SocketAddr)]) -> Result<usize> {
        self.retry_named(|core| core.send_batch(datagrams)).await
    }

    /// Waits until `destination` is no longer [`Congested`](Error::Congested).
    pub async fn wait_for_room(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.retry(Awaited::Progress, |core| core.try_room(destination))
            .await
    }

    /// Waits until every datagram sent before it is first polled is delivered or reported.
    ///
    /// If any report is unread, it takes them all and fails with [`Error::Undelivered`]. Each report
    /// goes to one caller, so another task's flush may take those on this task's datagrams.
    pub async fn flush(&self) -> Result<()> {
        self.finish(self.core().begin_flush(None)?).await
    }

    /// Like [`flush`](Self::flush), for the datagrams and reports of one destination.
    pub async fn flush_to(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.finish(self.core().begin_flush(Some(destination))?)
            .await
    }

    /// Cancels every datagram to `destination` that has no fate yet. Each is reported as cancelled,
    /// or as unknown if it had been transmitted.
    pub async fn cancel_sent_to(&self, destination: impl ToDestination) -> Result<()> {
        let destination = self.resolve(destination).await?;
        self.finish(self.core().begin_cancel(destination)?).await
    }

    /// Waits for a report on datagrams that were not delivered, and takes it.
    pub async fn next_report(&self) -> Result<Report> {
        self.retry(Awaited::Progress, |core| {
            core.take_report()?.ok_or(Error::WouldBlock)
        })
        .await
    }

    /// Takes a report, if there is one.
    pub fn take_report(&self) -> Result<Option<Report>> {
        self.core().take_report()
    }
}
