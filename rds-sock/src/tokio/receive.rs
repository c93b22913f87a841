//! Receiving datagrams and events.

use std::net::SocketAddr;

use super::RdsSocket;
use crate::{Awaited, Event, Received, Result};

impl RdsSocket {
    /// Waits for a datagram, copies it into `buf`, and returns its length and its sender.
    ///
    /// It never truncates: a datagram that does not fit stays queued, and the error gives its
    /// length. Events that come before it are kept for [`take_event`](Self::take_event).
    #[inline]
    pub async fn recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.retry(Awaited::Input, |core| core.recv_from(buf)).await
    }

    /// Like [`recv_from`](Self::recv_from), but it fails with
    /// [`WouldBlock`](crate::Error::WouldBlock) where that would wait.
    #[inline]
    pub fn try_recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.core().try_recv_from(buf)
    }

    /// Like [`recv_from`](Self::recv_from), without the sender.
    #[inline]
    pub async fn recv(&self, buf: &mut [u8]) -> Result<usize> {
        self.retry(Awaited::Input, |core| core.recv(buf)).await
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays queued.
    pub async fn peek_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.retry(Awaited::Input, |core| core.peek_from(buf)).await
    }

    /// Waits for a datagram, and lends it to `read` straight from the shared memory.
    ///
    /// `read` should be brief, and must not receive on this socket: other receives wait while it runs.
    #[inline]
    pub async fn recv_in_place<T>(&self, read: impl FnOnce(&[u8], SocketAddr) -> T) -> Result<T> {
        let mut read = Some(read);
        self.retry(Awaited::Input, |core| {
            core.recv_in_place(|payload, from| {
                read.take().expect("a lent datagram is taken")(payload, from)
            })
        })
        .await
    }

    /// Waits for a datagram, then lends `read` each that is already queued, up to `limit`, and
    /// returns how many. The rules of [`recv_in_place`](Self::recv_in_place) apply.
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
    pub async fn receive(&self, buf: &mut [u8]) -> Result<Received> {
        self.retry(Awaited::Input, |core| core.receive(buf)).await
    }

    /// Takes the next event, unless an unread datagram comes before it.
    pub fn take_event(&self) -> Result<Option<Event>> {
        self.core().take_event()
    }
}
