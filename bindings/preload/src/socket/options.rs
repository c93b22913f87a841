//! Socket options and ioctls. The placeholder keeps those of `SOL_SOCKET`.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use libc::SOL_SOCKET;
use rds_sock::shared::layout::{BUFFER_BYTES, DEFAULT_BUFFER_BYTES};
use rustix::io::Errno;
use rustix::net::sockopt;

use super::{Socket, info};
use crate::failure::errno;
use crate::wait::{self, Deadline, Interest, Signals, Sleep};
use crate::{Result, address};

pub const SOL_RDS: i32 = 276;

const CANCEL_SENT_TO: i32 = 1;
const GET_MR: i32 = 2;
const FREE_MR: i32 = 3;
const RECVERR: i32 = 5;
const CONG_MONITOR: i32 = 6;
const GET_MR_FOR_DEST: i32 = 7;
const TRANSPORT: i32 = 8;
const RXPATH_LATENCY: i32 = 10;
const TIMESTAMP_OLD: i32 = 29;
const TIMESTAMP_NEW: i32 = 63;

/// With less, a destination whose datagrams are merely on their way would look congested.
const LEAST_BUDGET_BYTES: usize = 1 << 20;

/// How long a cancel waits for the daemon to carry it out.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);

/// The transport that Linux would have chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp = 2,
    Loopback = 3,
}

impl Transport {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_loopback() {
            Self::Loopback
        } else {
            Self::Tcp
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub bound: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub transport: Option<Transport>,
    /// Half of `SO_SNDBUF`.
    pub send_limit: usize,
    /// Half of `SO_RCVBUF`, if that was set.
    pub receive_limit: Option<usize>,
    pub monitors_congestion: bool,
    pub wants_rdma_errors: bool,
    /// The type of the control message that carries them.
    pub timestamps: Option<i32>,
}

impl Settings {
    pub fn of(placeholder: BorrowedFd<'_>) -> Result<Self> {
        Ok(Self {
            send_limit: sockopt::socket_send_buffer_size(placeholder)? / 2,
            ..Self::default()
        })
    }
}

/// What `getsockopt` gives.
#[derive(Debug)]
pub enum Answer {
    /// The placeholder has it.
    Placeholder,
    Value {
        bytes: Vec<u8>,
        returned: i32,
    },
    /// `ENOSPC`, with the length that would do.
    Needs(usize),
}

fn int(value: &[u8]) -> Result<i32> {
    Ok(i32::from_ne_bytes(
        *value.first_chunk().ok_or(Errno::INVAL)?,
    ))
}

impl Socket {
    pub fn get_option(&self, level: i32, name: i32, capacity: usize) -> Result<Answer> {
        let settings = self.settings.load();
        let value = match (level, name) {
            (SOL_SOCKET, libc::SO_DOMAIN) => libc::AF_RDS,
            (SOL_SOCKET, libc::SO_TYPE) => libc::SOCK_SEQPACKET,
            (SOL_SOCKET, _) => return Ok(Answer::Placeholder),
            (SOL_RDS, RECVERR | TRANSPORT) if capacity < 4 => return Err(Errno::INVAL),
            (SOL_RDS, RECVERR) => settings.wants_rdma_errors.into(),
            (SOL_RDS, TRANSPORT) => settings.transport.map_or(-1, |transport| transport as i32),
            (SOL_RDS, _) => return info::table(name, capacity),
            _ => return Err(Errno::NOPROTOOPT),
        };
        Ok(Answer::Value {
            bytes: value.to_ne_bytes()[..capacity.min(4)].to_vec(),
            returned: 0,
        })
    }

    /// Follows an option of `SOL_SOCKET` that the placeholder has accepted.
    pub fn follow_option(
        &self,
        placeholder: BorrowedFd<'_>,
        name: i32,
        value: &[u8],
    ) -> Result<()> {
        match name {
            libc::SO_SNDBUF | libc::SO_SNDBUFFORCE => {
                let limit = sockopt::socket_send_buffer_size(placeholder)? / 2;
                self.change(|settings| settings.send_limit = limit);
                self.apply_limits()
            }
            libc::SO_RCVBUF | libc::SO_RCVBUFFORCE => {
                let limit = sockopt::socket_recv_buffer_size(placeholder)? / 2;
                self.change(|settings| settings.receive_limit = Some(limit));
                self.apply_limits()
            }
            TIMESTAMP_OLD | TIMESTAMP_NEW => self.set_timestamps(name, value),
            _ => Ok(()),
        }
    }

    pub(super) fn apply_limits(&self) -> Result<()> {
        let settings = self.settings.load();
        self.room.set_limit(settings.send_limit);
        if settings.bound.is_some()
            && let Some(link) = self.link()?
        {
            let legal = |bytes: usize| bytes.clamp(*BUFFER_BYTES.start(), *BUFFER_BYTES.end());
            let mut receive_limit = settings.receive_limit.unwrap_or(DEFAULT_BUFFER_BYTES);
            if settings.transport == Some(Transport::Loopback) {
                // Linux never lets such a port be congested.
                receive_limit = receive_limit.max(DEFAULT_BUFFER_BYTES);
            }
            let budget = settings.send_limit.max(LEAST_BUDGET_BYTES);
            link.core
                .set_send_buffer_size(legal(budget))
                .map_err(errno)?;
            link.core
                .set_recv_buffer_size(legal(receive_limit))
                .map_err(errno)?;
        }
        self.sleepers.wake_all();
        Ok(())
    }

    fn set_timestamps(&self, kind: i32, value: &[u8]) -> Result<()> {
        let timestamps = (int(value)? != 0).then_some(kind);
        self.change(|settings| settings.timestamps = timestamps);
        Ok(())
    }

    /// Sets an option of `SOL_RDS`.
    pub fn set_option(self: &Arc<Self>, name: i32, value: &[u8]) -> Result<()> {
        match (name, value.len()) {
            (CANCEL_SENT_TO, _) => self.cancel(value),
            (GET_MR, 32) | (GET_MR_FOR_DEST, 160) => {
                self.link()?.ok_or(Errno::NOTCONN)?;
                Err(Errno::OPNOTSUPP)
            }
            (GET_MR | GET_MR_FOR_DEST | FREE_MR, _) => Err(Errno::INVAL),
            (RECVERR, _) => {
                let wanted = int(value)? != 0;
                self.change(|settings| settings.wants_rdma_errors = wanted);
                Ok(())
            }
            (CONG_MONITOR, _) => {
                let wanted = int(value)? != 0;
                self.change(|settings| settings.monitors_congestion = wanted);
                if !wanted {
                    self.room.forget_congestion();
                }
                Ok(())
            }
            (TRANSPORT, _) => self.set_transport(value),
            (TIMESTAMP_OLD | TIMESTAMP_NEW, 4) => self.set_timestamps(name, value),
            (RXPATH_LATENCY, 4) => match value[1..].get(..value[0].into()) {
                Some(positions) if positions.iter().all(|&position| position < 3) => Ok(()),
                _ => Err(Errno::FAULT),
            },
            (TIMESTAMP_OLD | TIMESTAMP_NEW | RXPATH_LATENCY, _) => Err(Errno::FAULT),
            _ => Err(Errno::NOPROTOOPT),
        }
    }

    fn set_transport(&self, value: &[u8]) -> Result<()> {
        if self.settings.load().transport.is_some() {
            return Err(Errno::OPNOTSUPP);
        }
        match (value.len(), int(value)?) {
            (4, 2) => self.change(|settings| settings.transport = Some(Transport::Tcp)),
            (4, 0 | 1) => return Err(Errno::NOPROTOOPT),
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }

    fn cancel(self: &Arc<Self>, name: &[u8]) -> Result<()> {
        let link = self.link()?.ok_or(Errno::NOTCONN)?;
        let to = address::for_cancel(name)?.map(|to| link.outward(to));
        let Some(to) = to.filter(|to| to.is_ipv4() == link.node.is_ipv4()) else {
            return Ok(());
        };
        link.core.cancel_sent_to(to).map_err(errno)?;
        // In Linux the room is there on return.
        let interest = Interest {
            input: false,
            room: true,
        };
        let watch = |sleep: &mut Sleep| sleep.watch_socket(self, interest);
        let settled = || Ok((!link.core.has_unsettled(to)).then_some(()));
        let deadline = Deadline::after(Some(CANCEL_PATIENCE));
        while let Err(Errno::INTR) = wait::until(deadline, Signals::Restart, watch, settled) {}
        Ok(())
    }

    /// `SIOCRDSSETTOS`. As over Linux's TCP, every value stands for 0.
    pub fn set_type_of_service(&self) -> Result<()> {
        if self.settings.load().transport != Some(Transport::Tcp) {
            return Err(Errno::NOTTY);
        }
        match self.link()? {
            Some(link) if link.core.has_sent() => Err(Errno::INVAL),
            _ => Ok(()),
        }
    }
}
