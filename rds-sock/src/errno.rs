//! The `errno` of each error, which the C and Python bindings share.

use std::io::ErrorKind;

use crate::Error;

impl Error {
    /// The nearest `errno` value.
    #[doc(hidden)]
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoDaemon { cause, .. } | Self::Io(cause) => {
                cause.raw_os_error().unwrap_or(errno_of(cause.kind()))
            }
            Self::Protocol(_) => libc::EPROTO,
            Self::AddressFamily { .. } => libc::EAFNOSUPPORT,
            Self::TooLarge(_) | Self::BufferTooSmall { .. } => libc::EMSGSIZE,
            Self::Forked => libc::EBADF,
            other => errno_of(other.kind()),
        }
    }
}

fn errno_of(kind: ErrorKind) -> i32 {
    match kind {
        ErrorKind::AddrInUse => libc::EADDRINUSE,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionReset => libc::ECONNRESET,
        ErrorKind::HostUnreachable => libc::EHOSTUNREACH,
        ErrorKind::Interrupted => libc::EINTR,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::NetworkUnreachable => libc::ENETUNREACH,
        ErrorKind::NotConnected => libc::ENOTCONN,
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::QuotaExceeded => libc::ENOBUFS,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::WouldBlock => libc::EAGAIN,
        _ => libc::EIO,
    }
}
