//! A connection to the daemon, for requests and their replies.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rds_proto::local::capture::Selection;
use rds_proto::local::{
    Denial, Examination, FrameError, FrameHeader, FrameKind, Info, LogLevel, MAX_REPLY_BYTES,
    Reply, Request, decode_body, encode_frame,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::os::paths::{self, Distrust, Place};
use crate::os::peer;
use crate::{Error, Result};

/// How long a daemon may take to answer before it is taken to be stuck.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a daemon was found, and the next is looked for on the same terms.
#[derive(Clone, Debug)]
pub(crate) struct DaemonPath {
    /// Absolute, so that it holds through a change of directory.
    path: PathBuf,
    place: Place,
}

impl DaemonPath {
    pub(crate) fn connect(&self) -> Result<DaemonClient> {
        self.open(&self.path, SocketFlags::empty())
    }

    /// Fails at once where `connect` would wait: at a daemon whose backlog of callers is full.
    pub(crate) fn try_connect(&self) -> Result<DaemonClient> {
        self.open(&self.path, SocketFlags::NONBLOCK)
    }

    /// `spelling` is the same path, perhaps relative and so short enough for a socket's address.
    fn open(&self, spelling: &Path, flags: SocketFlags) -> Result<DaemonClient> {
        let dial_trusted = || {
            let keeper = self.place.keeper(&self.path)?;
            let stream = dial(spelling, flags)?;
            // The directory may have changed hands since. This cannot.
            if let Some(keeper) = keeper {
                paths::check_listener(peer::credentials(stream.as_fd())?.uid, keeper)?;
            }
            Ok(stream)
        };
        match dial_trusted() {
            Ok(stream) => Ok(DaemonClient {
                stream: Arc::new(stream),
                path: self.clone(),
                descriptors: Vec::new(),
                other_version: None,
            }),
            Err(Distrust::Unreachable(cause)) => Err(no_daemon(spelling, cause)),
            Err(Distrust::Unsafe(cause)) => Err(Error::UntrustedDaemon {
                path: self.path.clone(),
                cause,
            }),
        }
    }
}

pub(crate) const WRONG_ANSWER: &str = "it answered another question";

pub(crate) fn wrong_answer() -> Error {
    Error::Protocol(WRONG_ANSWER.into())
}

fn no_daemon(path: &Path, cause: io::Error) -> Error {
    let paths = vec![path.to_owned()];
    Error::NoDaemon { paths, cause }
}

fn dial(path: &Path, flags: SocketFlags) -> io::Result<UnixStream> {
    let (family, flags) = (AddressFamily::UNIX, flags | SocketFlags::CLOEXEC);
    let stream = UnixStream::from(rustix::net::socket_with(
        family,
        SocketType::STREAM,
        flags,
        None,
    )?);
    // This one also limits the wait for room in the backlog.
    stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
    let address = SocketAddrUnix::new(path)?;
    retry_on_intr(|| rustix::net::connect(&stream, &address)).map_err(|errno| match errno {
        Errno::AGAIN => io::Error::new(ErrorKind::TimedOut, "it is not taking calls"),
        _ => errno.into(),
    })?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    Ok(stream)
}

/// Asks a daemon about its state.
#[derive(Debug)]
pub struct DaemonClient {
    stream: Arc<UnixStream>,
    path: DaemonPath,
    descriptors: Vec<OwnedFd>,
    other_version: Option<u8>,
}

impl DaemonClient {
    /// Connects to the daemon at `path`. With none, to the one at `$RDS_SOCKET` if that is set, else
    /// to this user's own, else to the system's.
    pub fn connect(path: Option<&Path>) -> Result<Self> {
        if let Some(path) = path.map(Path::to_owned).or_else(paths::from_environment) {
            return Self::connect_to(&path);
        }
        let Some(own) = paths::user_socket() else {
            return Self::connect_to(&paths::system_socket());
        };
        Self::connect_to(&own).or_else(|own_fault| {
            Self::connect_to(&paths::system_socket()).map_err(|fault| match (own_fault, fault) {
                (own_fault @ Error::UntrustedDaemon { .. }, Error::NoDaemon { .. }) => own_fault,
                (_, Error::NoDaemon { mut paths, cause }) => {
                    paths.insert(0, own);
                    Error::NoDaemon { paths, cause }
                }
                (_, fault) => fault,
            })
        })
    }

    fn connect_to(spelling: &Path) -> Result<Self> {
        let path = std::path::absolute(spelling).map_err(|cause| no_daemon(spelling, cause))?;
        let place = Place::of(&path);
        DaemonPath { path, place }.open(spelling, SocketFlags::empty())
    }

    /// The daemon's sockets, sessions, users and counters.
    pub fn info(&mut self) -> Result<Info> {
        (self.summary()?).with_pages(|from| match self.ask(&Request::Page(from))? {
            Reply::Page(page) => Ok(page),
            _ => Err(wrong_answer()),
        })
    }

    /// The same without the sockets, sessions and users.
    pub fn summary(&mut self) -> Result<Info> {
        match self.ask(&Request::Info)? {
            Reply::Info(info) => Ok(*info),
            _ => Err(wrong_answer()),
        }
    }

    /// Has the session with `peer` connect anew, and returns whether there is one.
    pub fn reset(&mut self, peer: IpAddr) -> Result<bool> {
        match self.ask(&Request::Reset(peer))? {
            Reply::Reset(found) => Ok(found),
            _ => Err(wrong_answer()),
        }
    }

    /// Sets the level of its log, if one is given, and returns it. An embedded daemon has none.
    pub fn log_level(&mut self, level: Option<LogLevel>) -> Result<Option<LogLevel>> {
        match self.ask(&Request::LogLevel(level))? {
            Reply::LogLevel(level) => Ok(level),
            _ => Err(wrong_answer()),
        }
    }

    /// Has the daemon try the way to `host`.
    pub fn examine(&mut self, host: IpAddr) -> Result<Examination> {
        match self.ask(&Request::Examine(host))? {
            Reply::Examination(examination) => Ok(examination),
            _ => Err(wrong_answer()),
        }
    }

    /// Starts a capture, and returns the connection that its records come on.
    pub fn capture(mut self, selection: Selection) -> Result<UnixStream> {
        match self.ask(&Request::Capture(selection))? {
            Reply::Capturing => Ok(Arc::into_inner(self.stream).expect("only a socket shares it")),
            _ => Err(wrong_answer()),
        }
    }

    /// Where it was found.
    pub fn socket_path(&self) -> &Path {
        &self.path.path
    }

    /// None if it is outside this PID namespace.
    pub fn daemon_pid(&self) -> Option<u32> {
        Some(peer::credentials(self.stream.as_fd()).ok()?.pid).filter(|&pid| pid != 0)
    }

    /// Its version of the local protocol, once a request has failed because that is not ours.
    pub fn other_version(&self) -> Option<u8> {
        self.other_version
    }

    pub(crate) fn path(&self) -> &DaemonPath {
        &self.path
    }

    pub(crate) fn stream(&self) -> Arc<UnixStream> {
        self.stream.clone()
    }

    pub(crate) fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.send(request, None)?;
        match self.read_reply()? {
            Reply::Denied(Denial::PortInUse { addr, pid, program }) => {
                Err(Error::PortInUse { addr, pid, program })
            }
            Reply::Denied(Denial::PortReserved) => Err(Error::PortReserved),
            Reply::Denied(Denial::Exhausted(what)) => Err(Error::Exhausted(what)),
            Reply::Denied(Denial::Forbidden(what)) => Err(Error::Forbidden(what)),
            Reply::Denied(Denial::NoMaster(why)) => Err(Error::NoMaster(why)),
            Reply::Denied(denial) => Err(Error::Protocol(denial.to_string())),
            reply => Ok(reply),
        }
    }

    pub(crate) fn send(&self, request: &Request, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
        let mut frame = Vec::new();
        encode_frame(request, &mut frame);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        match retry_on_intr(|| {
            rustix::net::sendmsg(
                &self.stream,
                &[IoSlice::new(&frame)],
                &mut control,
                SendFlags::NOSIGNAL,
            )
        }) {
            // A daemon that is full says so and hangs up unasked, so its reply is read all the same.
            Ok(_) | Err(Errno::PIPE) => Ok(()),
            Err(errno) => Err(Error::from_os(errno)),
        }
    }

    /// Whether `read_reply` would find a reply or a hang-up at once.
    pub(crate) fn has_answered(&self) -> bool {
        rustix::event::poll(
            &mut [PollFd::new(&self.stream, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    }

    pub(crate) fn read_reply(&mut self) -> Result<Reply> {
        let unreadable = |error| Error::Protocol(format!("{error}"));
        loop {
            let mut header = [0; FrameHeader::BYTES];
            self.read_exact(&mut header)?;
            let header = FrameHeader::parse(header, MAX_REPLY_BYTES);
            if let Err(FrameError::Version { theirs }) = header {
                self.other_version = Some(theirs);
            }
            let header = header.map_err(unreadable)?;
            if header.kind == FrameKind::Message {
                let mut body = vec![0; header.body_bytes];
                self.read_exact(&mut body)?;
                return decode_body(&body).map_err(unreadable);
            }
        }
    }

    /// Fills `buffer`, and keeps the descriptors that come with the bytes.
    fn read_exact(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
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
                    return Err(no_daemon(&self.path.path, cause));
                }
                Err(errno) => return Err(Error::from_os(errno)),
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptors = descriptors.collect();
                }
            }
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    /// The connection, and the descriptors that came with the last reply. The kernel drops those
    /// that this process has no number left for.
    pub(crate) fn into_parts(self) -> (Arc<UnixStream>, impl Iterator<Item = OwnedFd>) {
        // If the timeout stays, it only wakes an endless wait now and then.
        let _ = self.stream.set_read_timeout(None);
        (self.stream, self.descriptors.into_iter())
    }
}
