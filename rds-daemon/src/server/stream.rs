//! A client's Unix socket, read so that the kernel closes no descriptor of the client's on our time.
//!
//! A plain read closes those that it has no room for, which can [block](super::disposal). So each read
//! looks first.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use mio::net::UnixStream;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown};

use super::disposal::{Passed, dispose_of};
use crate::limits::{LAST_READ_BYTES, LAST_READS};

#[derive(Debug)]
pub(super) struct Stream {
    /// Only `drop` takes it.
    socket: Option<OwnedFd>,
    /// Descriptors that we could not take have come, and nothing more is read.
    is_spoilt: bool,
}

impl Stream {
    pub fn new(socket: UnixStream) -> Self {
        // Or a read would discard an urgent byte, and the descriptors that came with it.
        let is_spoilt = rustix::net::sockopt::set_socket_oobinline(&socket, true).is_err();
        let socket = Some(socket.into());
        Self { socket, is_spoilt }
    }

    /// Reads as `recv` does. Bytes that come with a descriptor are the stream's last.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        Ok(self.read_into(buffer, &mut [], 0)?.0)
    }

    /// The same, but it takes one descriptor, from the user `uid`.
    pub fn read_with_descriptor(
        &mut self,
        buffer: &mut [u8],
        uid: u32,
    ) -> Result<(usize, Option<Passed>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        match Passed::is_welcome_from(uid) {
            true => self.read_into(buffer, &mut space, uid),
            false => self.read_into(buffer, &mut [], uid),
        }
    }

    /// Whether the next read ends it, though no event will say so.
    pub fn is_spoilt(&self) -> bool {
        self.is_spoilt
    }

    fn read_into(
        &mut self,
        buffer: &mut [u8],
        space: &mut [MaybeUninit<u8>],
        uid: u32,
    ) -> Result<(usize, Option<Passed>), Errno> {
        if self.is_spoilt {
            return Err(Errno::PROTO);
        }
        let mut control = RecvAncillaryBuffer::new(space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let seen =
            rustix::net::recvmsg(&*self, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
        self.is_spoilt = seen.flags.contains(ReturnFlags::CTRUNC);
        let mut passed = None;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                // The padding of `space` has room for more than one.
                for file in files {
                    self.is_spoilt |= passed.replace(Passed::new(file, uid)).is_some();
                }
            }
        }
        if !self.is_spoilt && seen.bytes > 0 {
            // It closes its copy of `passed`, which is not the last.
            rustix::net::recv(&*self, &mut buffer[..seen.bytes], RecvFlags::DONTWAIT)?;
        }
        Ok((seen.bytes, passed))
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_ref().expect("only `drop` takes it").as_fd()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Nothing can come after this.
        let _ = rustix::net::shutdown(&*self, Shutdown::Both);
        let is_empty = (0..LAST_READS).any(|_| self.read(&mut [0; LAST_READ_BYTES]) == Ok(0));
        if let Some(socket) = self.socket.take_if(|_| !is_empty) {
            dispose_of(socket);
        }
    }
}
