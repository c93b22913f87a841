//! A connection to the daemon, for requests and their replies.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rds_proto::local::{
    Denial, FrameHeader, FrameKind, Info, MAX_REPLY_BYTES, Reply, Request, decode_body,
    encode_frame,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use crate::os::paths;
use crate::shared::layout;
use crate::{Error, Result};

/// How long a daemon may take to answer before it is taken to be stuck.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Asks a daemon about its state.
#[derive(Debug)]
pub struct DaemonClient {
    stream: UnixStream,
    path: PathBuf,
    descriptor: Option<OwnedFd>,
}

impl DaemonClient {
    /// Connects to the daemon at `path`. With none, to the one at `$RDS_SOCKET` if that is set, else
    /// to this user's own, else to the system's.
    pub fn connect(path: Option<&Path>) -> Result<Self> {
        if let Some(path) = path.map(Path::to_owned).or_else(paths::from_environment) {
            return Self::connect_to(&path).map_err(|cause| Error::NoDaemon {
                paths: vec![path],
                cause,
            });
        }
        let own = paths::user_socket();
        // Its directory may lie in a public one, where another user could have made it first.
        let trusted = own.as_ref().filter(|path| {
            path.parent()
                .is_some_and(|dir| paths::check_private(dir).is_ok())
        });
        if let Some(Ok(client)) = trusted.map(|path| Self::connect_to(path)) {
            return Ok(client);
        }
        let system = paths::system_socket();
        Self::connect_to(&system).map_err(|cause| Error::NoDaemon {
            paths: own.into_iter().chain([system]).collect(),
            cause,
        })
    }

    fn connect_to(path: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self {
            stream,
            path: path.to_owned(),
            descriptor: None,
        })
    }

    /// The daemon's sockets, sessions and counters.
    pub fn info(&mut self) -> Result<Info> {
        match self.ask(&Request::Info)? {
            Reply::Info(info) => Ok(info),
            _ => Err(Error::Protocol("it answered another question".into())),
        }
    }

    pub(crate) fn ask(&mut self, request: &Request) -> Result<Reply> {
        let mut frame = Vec::new();
        encode_frame(request, &mut frame);
        // A daemon that is full says so and hangs up unasked, so its reply is read all the same.
        match retry_on_intr(|| rustix::net::send(&self.stream, &frame, SendFlags::NOSIGNAL)) {
            Ok(_) | Err(Errno::PIPE) => {}
            Err(errno) => return Err(Error::from_os(errno)),
        }
        let unreadable = |error| Error::Protocol(format!("{error}"));
        loop {
            let mut header = [0; FrameHeader::BYTES];
            self.read_exact(&mut header)?;
            let header = FrameHeader::parse(header, MAX_REPLY_BYTES).map_err(unreadable)?;
            if header.kind == FrameKind::Message {
                let mut body = vec![0; header.body_bytes];
                self.read_exact(&mut body)?;
                return match decode_body(&body).map_err(unreadable)? {
                    Reply::Denied(denial) => Err(denied(denial)),
                    reply => Ok(reply),
                };
            }
        }
    }

    /// Fills `buffer`, and keeps a descriptor that comes with the bytes.
    fn read_exact(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let parts = &mut [IoSliceMut::new(buffer)];
            let flags = RecvFlags::CMSG_CLOEXEC;
            let len = match retry_on_intr(|| {
                rustix::net::recvmsg(&self.stream, parts, &mut control, flags)
            }) {
                Ok(message) if message.bytes == 0 => return Err(Error::DaemonGone),
                Ok(message) => message.bytes,
                Err(Errno::AGAIN) => {
                    let cause = io::Error::new(
                        ErrorKind::TimedOut,
                        "it took the call, then said nothing for 10 s",
                    );
                    return Err(Error::NoDaemon {
                        paths: vec![self.path.clone()],
                        cause,
                    });
                }
                Err(errno) => return Err(Error::from_os(errno)),
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(mut descriptors) = message {
                    self.descriptor = descriptors.next();
                }
            }
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    /// The connection, and the descriptor that came with the last reply.
    pub(crate) fn into_parts(self) -> Result<(UnixStream, OwnedFd)> {
        // The kernel drops a descriptor that the receiver has no number left for.
        let descriptor = self
            .descriptor
            .ok_or_else(|| Error::from_os(Errno::MFILE))?;
        self.stream.set_read_timeout(None).map_err(Error::Io)?;
        Ok((self.stream, descriptor))
    }
}

fn denied(denial: Denial) -> Error {
    match denial {
        Denial::PortInUse { addr, pid, program } => Error::PortInUse { addr, pid, program },
        Denial::PortReserved => Error::PortReserved,
        Denial::Layout { oldest } => Error::Protocol(format!(
            "it needs ring layout version {oldest} or later, and this library has version {}",
            layout::VERSION
        )),
        Denial::Exhausted(what) => Error::Exhausted(what),
    }
}
