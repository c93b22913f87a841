//! Sending, with Linux's checks in Linux's order.

use std::cell::Cell;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libc::{MSG_DONTWAIT, MSG_ZEROCOPY};
use rds_sock::{Error, MAX_DATAGRAM_BYTES};
use rustix::io::Errno;
use rustix::net::sockopt::Timeout;

use super::{Link, Socket, control, may_wait, timeout};
use crate::failure::errno;
use crate::wait::{self, Deadline, Interest, Signals, Sleep};
use crate::{Result, address};

/// A datagram to send, but for its payload.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub len: usize,
    pub name: &'a [u8],
    pub control: &'a [u8],
    pub flags: i32,
    /// False if some of the payload is at a null pointer.
    pub is_readable: bool,
}

/// The outcome of one try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Try {
    Sent,
    Congested,
    Full,
}

impl Socket {
    /// `fill` copies the payload.
    #[inline]
    pub fn send(
        self: &Arc<Self>,
        placeholder: BorrowedFd<'_>,
        datagram: Outgoing<'_>,
        fill: impl Fn(&mut [u8]),
    ) -> Result<usize> {
        let Outgoing { len, flags, .. } = datagram;
        if flags & !(MSG_DONTWAIT | MSG_ZEROCOPY) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let to = match datagram.name {
            [] => self.settings.load().peer.ok_or(Errno::NOTCONN)?,
            name => address::of_host(name)?,
        };
        let link = self.link()?.ok_or(Errno::NOTCONN)?;
        if to.is_ipv4() != link.alias.is_ipv4() {
            return Err(Errno::OPNOTSUPP);
        }
        if len > self.room.limit().min(MAX_DATAGRAM_BYTES) {
            return Err(Errno::MSGSIZE);
        }
        if !datagram.control.is_empty() {
            control::refuse_operations(datagram.control)?;
        }
        if !datagram.is_readable {
            return Err(Errno::FAULT);
        }
        let to = link.outward(to);
        match self.try_send(link, to, len, &fill)? {
            Try::Sent => {}
            _ if may_wait(placeholder, flags)? => {
                self.wait_to_send(placeholder, link, to, len, &fill)?
            }
            _ => self.refuse(link, to, len, &fill)?,
        }
        Ok(len)
    }

    #[inline]
    fn try_send(
        &self,
        link: &Link,
        to: SocketAddr,
        len: usize,
        fill: &impl Fn(&mut [u8]),
    ) -> Result<Try> {
        if !self.room.is_below_limit(link) {
            return Ok(Try::Full);
        }
        loop {
            return match link.core.try_send_in_place(len, to, fill) {
                Ok(()) => {
                    self.room.charge(len);
                    Ok(Try::Sent)
                }
                Err(Error::Congested(_)) => Ok(Try::Congested),
                Err(Error::WouldBlock) => {
                    self.room.note_jammed(to, len);
                    Ok(Try::Full)
                }
                // Linux never tells of a datagram that failed.
                Err(Error::TooManyReports) => {
                    link.core.discard_reports();
                    continue;
                }
                Err(error) => Err(errno(error)),
            };
        }
    }

    /// Fails a send that may not wait, and sees to it that a sleeper learns when it could succeed.
    #[cold]
    fn refuse(
        &self,
        link: &Link,
        to: SocketAddr,
        len: usize,
        fill: &impl Fn(&mut [u8]),
    ) -> Result<()> {
        link.core.ask_to_be_woken(false, true).map_err(errno)?;
        let refusal = match self.try_send(link, to, len, fill)? {
            Try::Sent => return Ok(()),
            Try::Congested => {
                self.room.note_congested(to);
                Errno::NOBUFS
            }
            Try::Full => Errno::AGAIN,
        };
        if self.sleepers.are_present() {
            // One may have used that wake-up before the refusal was noted.
            link.core.ask_to_be_woken(false, true).map_err(errno)?;
            link.core.provoke_doorbell();
        }
        Err(refusal)
    }

    #[cold]
    fn wait_to_send(
        self: &Arc<Self>,
        placeholder: BorrowedFd<'_>,
        link: &Link,
        to: SocketAddr,
        len: usize,
        fill: &impl Fn(&mut [u8]),
    ) -> Result<()> {
        let interest = Interest {
            input: false,
            room: true,
        };
        let watch = |sleep: &mut Sleep| sleep.watch_socket(self, interest);
        let state = Cell::new(self.try_send(link, to, len, fill)?);
        loop {
            let reason = state.get();
            // The timeout does not limit a wait for a congested port.
            let deadline = match reason {
                Try::Sent => return Ok(()),
                Try::Congested => Deadline::NEVER,
                Try::Full => Deadline::after(timeout(placeholder, Timeout::Send)?),
            };
            let changed = || {
                state.set(self.try_send(link, to, len, fill)?);
                Ok((state.get() != reason).then_some(()))
            };
            wait::until(deadline, Signals::Restart, watch, changed)?.ok_or(Errno::TIMEDOUT)?;
        }
    }
}
