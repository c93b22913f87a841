//! What a socket knows of itself, and its options. None of these waits.

use std::net::SocketAddr;
use std::time::Duration;

use super::RdsSocket;
use crate::{Result, SocketId};

impl RdsSocket {
    /// The node's address and this socket's port.
    pub fn local_addr(&self) -> SocketAddr {
        self.core().local_addr()
    }

    /// This bind's id, which receivers see. It changes only if the daemon loses its state.
    pub fn id(&self) -> SocketId {
        self.core().id()
    }

    /// Whether the socket has a daemon now. While it has none, calls wait, and look for the next.
    pub fn is_attached(&self) -> bool {
        self.core().is_attached()
    }

    /// Gives each later datagram a deadline: see [`crate::RdsSocket::set_time_to_live`].
    pub fn set_time_to_live(&self, time_to_live: Option<Duration>) -> Result<()> {
        self.core().set_time_to_live(time_to_live)
    }

    /// How long a datagram has to be delivered.
    pub fn time_to_live(&self) -> Option<Duration> {
        self.core().time_to_live()
    }

    /// Sets how long undelivered datagrams outlive the socket: see [`crate::RdsSocket::set_linger`].
    pub fn set_linger(&self, linger: Duration) -> Result<()> {
        self.core().set_linger(linger)
    }

    /// How long undelivered datagrams live on after a close.
    pub fn linger(&self) -> Duration {
        self.core().linger()
    }

    /// Sets how many bytes may be on their way to each destination: see
    /// [`crate::RdsSocket::set_send_buffer_size`].
    pub fn set_send_buffer_size(&self, bytes: usize) -> Result<()> {
        self.core().set_send_buffer_size(bytes)
    }

    /// How many bytes may be on their way to each destination.
    pub fn send_buffer_size(&self) -> Result<usize> {
        self.core().send_buffer_size()
    }

    /// Sets how many unread bytes make this port congested: see
    /// [`crate::RdsSocket::set_recv_buffer_size`].
    pub fn set_recv_buffer_size(&self, bytes: usize) -> Result<()> {
        self.core().set_recv_buffer_size(bytes)
    }

    /// How many unread bytes make this port congested.
    pub fn recv_buffer_size(&self) -> Result<usize> {
        self.core().recv_buffer_size()
    }
}
