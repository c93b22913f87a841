//! Receiving datagrams and notifications.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libc::{MSG_ERRQUEUE, MSG_OOB, MSG_PEEK};
use rds_sock::Error;
use rustix::io::Errno;
use rustix::net::sockopt::Timeout;

use super::{Socket, may_wait, timeout};
use crate::Result;
use crate::address::Name;
use crate::failure::errno;
use crate::wait::{self, Deadline, Interest, Signals, Sleep};

#[derive(Clone, Copy, Debug)]
pub enum Input {
    Datagram {
        len: usize,
        from: SocketAddr,
    },
    /// A bit for each port, modulo 64, that is no longer congested.
    ClearedPorts(u64),
    Nothing,
}

impl Input {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Datagram { len, .. } => len,
            _ => 0,
        }
    }

    /// What a call with these flags and this much room returns.
    #[inline]
    pub fn returned(self, capacity: usize, flags: i32) -> usize {
        match flags & libc::MSG_TRUNC {
            0 => self.len().min(capacity),
            _ => self.len(),
        }
    }

    #[inline]
    pub fn name(self) -> Name {
        match self {
            Self::Datagram { from, .. } => from.into(),
            _ => Name::NONE,
        }
    }
}

impl Socket {
    /// `copy` is lent the payload.
    #[inline]
    pub fn receive(
        self: &Arc<Self>,
        placeholder: BorrowedFd<'_>,
        flags: i32,
        copy: impl Fn(&[u8]),
    ) -> Result<Input> {
        if flags & MSG_OOB != 0 {
            return Ok(Input::Nothing);
        }
        if flags & MSG_ERRQUEUE != 0 {
            return Err(Errno::AGAIN);
        }
        match self.try_receive(flags, &copy)? {
            Some(input) => Ok(input),
            None => self.wait_to_receive(placeholder, flags, &copy),
        }
    }

    #[inline]
    fn try_receive(&self, flags: i32, copy: &impl Fn(&[u8])) -> Result<Option<Input>> {
        let Some(link) = self.link()? else {
            return Ok(None);
        };
        if self.room.cleared_ports(link) != 0
            && self.settings.load().monitors_congestion
            && let ports @ 1.. = self.room.take_cleared_ports()
        {
            return Ok(Some(Input::ClearedPorts(ports)));
        }
        let read = |payload: &[u8], from| {
            copy(payload);
            Input::Datagram {
                len: payload.len(),
                from: link.inward(from),
            }
        };
        match link.core.try_recv_or_peek(flags & MSG_PEEK != 0, read) {
            Ok(input) => Ok(Some(input)),
            Err(Error::WouldBlock) => Ok(None),
            Err(error) => Err(errno(error)),
        }
    }

    #[cold]
    fn wait_to_receive(
        self: &Arc<Self>,
        placeholder: BorrowedFd<'_>,
        flags: i32,
        copy: &impl Fn(&[u8]),
    ) -> Result<Input> {
        if !may_wait(placeholder, flags)? {
            return Err(Errno::AGAIN);
        }
        let deadline = Deadline::after(timeout(placeholder, Timeout::Recv)?);
        let interest = Interest {
            input: true,
            room: false,
        };
        let watch = |sleep: &mut Sleep| sleep.watch_socket(self, interest);
        let attempt = || self.try_receive(flags, copy);
        wait::until(deadline, Signals::Restart, watch, attempt)?.ok_or(Errno::TIMEDOUT)
    }
}
