//! Calls for the preload library, which does its own waiting: a signal must reach each of its threads,
//! and it tells input from room. None of them waits. No promise of stability covers them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rds_proto::local::record::Terms;

use super::driven::Awaited;
use super::wait::Patience;
use super::{RdsSocket, lock};
use crate::destination::Target;
use crate::shared::{RouteKey, SendBlock, SharedMemory, layout};
use crate::{Error, Result, SendOptions};

/// Given a descriptor, returns a duplicate to use in its place, if it is to move.
pub(super) type Relocate = fn(BorrowedFd<'_>) -> Option<OwnedFd>;

#[doc(hidden)]
impl RdsSocket {
    /// [`send_in_place`](Self::send_in_place) as on a non-blocking socket.
    #[inline]
    pub fn try_send_in_place(
        &self,
        len: usize,
        to: SocketAddr,
        fill: impl Fn(&mut [u8]),
    ) -> Result<()> {
        let fill = |offset| self.memory.lend_reserved(offset, len, &fill);
        if self.send_at_once(len, RouteKey::of(&to), fill) {
            return Ok(());
        }
        let to = Target::Addr(self.resolve(to)?);
        (self.send_filled(to, len, SendOptions::new(), |_| Patience::None, fill)).map(drop)
    }

    /// Lends `read` the next datagram, and moves past it unless this is a `peek`.
    #[inline]
    pub fn try_recv_or_peek<T>(
        &self,
        peek: bool,
        read: impl FnOnce(&[u8], SocketAddr) -> T,
    ) -> Result<T> {
        let mut read = Some(read);
        self.await_input(
            |_| Patience::None,
            |inbox| {
                let next = inbox.peek_datagram(&self.memory)?;
                let lent = next.and_then(|datagram| Some(self.lend(datagram, read.take()?)));
                if lent.is_some() && !peek {
                    inbox.ring.consume(&self.memory);
                }
                Ok(lent)
            },
        )
    }

    /// Has the daemon ring once, and returns where. The caller looks again before it sleeps.
    /// `None` means that there is no daemon yet, and that the caller must ask again soon.
    pub fn ask_to_be_woken(&self, input: bool, room: bool) -> Result<Option<Arc<UnixStream>>> {
        if !self.reattach()? {
            return Ok(None);
        }
        if input {
            self.arm_bell(Awaited::Input);
        }
        if room {
            self.arm_bell(Awaited::Progress);
            self.discard_reports();
        }
        Ok(Some(self.doorbell.stream()))
    }

    /// Reads the wake-ups that have come, or notes that the daemon has gone.
    pub fn hear_doorbell(&self) {
        self.doorbell.drain();
    }

    /// Has the daemon wake whoever has asked for room, though there may be none.
    pub fn provoke_doorbell(&self) {
        self.with_sender(|sender| sender.call_attention(&self.memory));
    }

    /// Whether there is something to receive.
    #[inline]
    pub fn has_input(&self) -> Result<bool> {
        let attached = self.reattach();
        Ok(layout::RECEIVE.is_unread(&self.memory) || attached.map(|_| false)?)
    }

    /// A count that grows whenever something arrives.
    pub fn arrivals(&self) -> u64 {
        self.memory.load(layout::RECEIVE.tail(), Acquire)
    }

    /// Whether any datagram has been accepted.
    pub fn has_sent(&self) -> bool {
        self.with_sender(|sender| sender.sent_datagrams()) != 0
    }

    /// Fails as a non-blocking send of `len` bytes to the host `to` would, but sends nothing.
    pub fn check_room(&self, to: SocketAddr, len: usize) -> Result<()> {
        self.discard_reports();
        match self.with_sender(|sender| sender.reserve(&self.memory, to, len, Terms::NONE)) {
            Ok(_) | Err(SendBlock::UnreadReports) => Ok(()),
            Err(SendBlock::Destination(_)) => Err(Error::Congested(to)),
            Err(SendBlock::Socket(_)) => Err(Error::WouldBlock),
        }
    }

    /// Drops every unread report.
    pub fn discard_reports(&self) {
        self.with_sender(|sender| while sender.take_report(&self.memory, None).is_some() {});
    }

    /// Whether any datagram for `to` has no fate yet.
    pub fn has_unsettled(&self, to: SocketAddr) -> bool {
        self.with_sender(|sender| sender.has_unsettled(&self.memory, to))
    }

    /// The bytes of payload that wait for other hosts which do not answer.
    pub fn unanswered_bytes(&self) -> u64 {
        self.with_sender(|sender| sender.unanswered_bytes(&self.memory, self.addr.ip()))
    }

    /// Offers each of the socket's descriptors to `relocate`. The one to poll is of no use afterwards.
    pub fn move_descriptors(&mut self, relocate: Relocate) {
        self.doorbell.move_stream(relocate);
        self.readiness.move_descriptors(relocate);
        lock(&self.attachment).move_descriptors(relocate);
    }
}

pub(super) fn move_each<const N: usize>(descriptors: [&mut OwnedFd; N], relocate: Relocate) {
    for descriptor in descriptors {
        if let Some(moved) = relocate(descriptor.as_fd()) {
            *descriptor = moved;
        }
    }
}
