//! Calls for the preload library, which does its own waiting: a signal must reach each of its threads,
//! and it tells input from room. No promise of stability covers them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rds_proto::local::record::Terms;

use super::wait::{FOR_INPUT, FOR_ROOM};
use super::{RdsSocket, lock};
use crate::shared::{SendBlock, SharedMemory, layout};
use crate::{Error, Result};

/// Given a descriptor, returns a duplicate to use in its place, if it is to move.
pub(super) type Relocate = fn(BorrowedFd<'_>) -> Option<OwnedFd>;

#[doc(hidden)]
impl RdsSocket {
    /// Has the daemon ring once, and returns where. The caller looks again before it sleeps.
    /// `None` means that there is no daemon yet, and that the caller must ask again soon.
    pub fn ask_to_be_woken(&self, input: bool, room: bool) -> Result<Option<Arc<UnixStream>>> {
        if !self.reattach()? {
            return Ok(None);
        }
        if input {
            FOR_INPUT.iter().for_each(|flag| flag.raise(&self.memory));
        }
        if room {
            FOR_ROOM.iter().for_each(|flag| flag.raise(&self.memory));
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

    /// Each destination with datagrams that have no fate yet, and the bytes of their payloads.
    pub fn unsettled_by_destination(&self) -> Vec<(SocketAddr, u64)> {
        self.with_sender(|sender| sender.unsettled_payloads(&self.memory).collect())
    }

    /// Where the daemon's Unix socket is.
    pub fn daemon_path(&self) -> PathBuf {
        lock(&self.attachment).daemon_path.clone()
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
