//! One connection to the Unix socket: frames in and out, never blocking.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rds_proto::datagram::SocketId;
use rds_proto::local::{
    Denial, FrameError, FrameHeader, FrameKind, MAX_REQUEST_BYTES, Reply, Request, WAKE_FRAME,
    decode_body, encode_frame,
};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::disposal::Passed;
use super::stream::Stream;
use crate::host::Owner;
use crate::policy::Credentials;
use crate::quota::Tab;

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// What one turn reads from one client.
const READ_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    /// There may be more, and no new event will say so.
    More,
    Drained,
    /// The client will send no more.
    Ended,
}

#[derive(Debug)]
pub(super) struct Client {
    pub stream: Stream,
    pub credentials: Credentials,
    pub tab: Tab,
    pub socket: Option<SocketId>,
    /// It has asked what takes time, and its next request waits for the answer.
    pub awaiting: bool,
    /// It is in the list of those to serve.
    pub ready: bool,
    /// The poll has told of a hang-up, so a short read does not mean that nothing is left.
    pub closing: bool,
    /// It was its socket's last, and has hung up.
    pub has_ended: bool,
    incoming: Vec<u8>,
    /// The last one that came, for the request that it came with.
    descriptor: Option<Passed>,
    outgoing: Vec<u8>,
    sent: usize,
}

impl Client {
    pub fn new(stream: Stream, credentials: Credentials, tab: Tab) -> Self {
        Self {
            stream,
            credentials,
            tab,
            socket: None,
            awaiting: false,
            ready: false,
            closing: false,
            has_ended: false,
            incoming: Vec::new(),
            descriptor: None,
            outgoing: Vec::new(),
            sent: 0,
        }
    }

    /// Its identity as the owner of a socket with this token.
    pub fn owner(&self, token: u128) -> Owner {
        let Credentials { pid, uid, .. } = self.credentials;
        Owner { pid, uid, token }
    }

    pub fn read(&mut self) -> Reading {
        let mut buffer = [0; READ_BYTES];
        match self.receive(&mut buffer) {
            Ok(0) => Reading::Ended,
            Ok(len) => {
                // After a bind only wake frames come, and their bytes say nothing more.
                if self.socket.is_none() {
                    self.incoming.extend_from_slice(&buffer[..len]);
                }
                // A read also ends short at a descriptor.
                let is_cut = len == READ_BYTES || self.descriptor.is_some();
                if !self.has_whole_frame() {
                    // It comes with a whole request, or it would be one that no quota counts.
                    self.descriptor = None;
                }
                if is_cut || self.closing || self.stream.is_spoilt() {
                    Reading::More
                } else {
                    Reading::Drained
                }
            }
            Err(Errno::AGAIN) => Reading::Drained,
            Err(Errno::INTR) => Reading::More,
            Err(_) => Reading::Ended,
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        if self.socket.is_some() {
            return self.stream.read(buffer);
        }
        let (len, descriptor) = self
            .stream
            .read_with_descriptor(buffer, self.credentials.uid)?;
        self.descriptor = descriptor.or(self.descriptor.take());
        Ok(len)
    }

    pub fn take_descriptor(&mut self) -> Option<Passed> {
        self.descriptor.take()
    }

    /// What has been read and not acted on.
    pub fn take_incoming(&mut self) -> Vec<u8> {
        self.descriptor = None;
        std::mem::take(&mut self.incoming)
    }

    /// Whether `next_request` has something to act on.
    pub fn has_whole_frame(&self) -> bool {
        self.incoming
            .split_first_chunk()
            .is_some_and(|(&header, rest)| {
                FrameHeader::parse(header, MAX_REQUEST_BYTES)
                    .map_or(true, |header| rest.len() >= header.body_bytes)
            })
    }

    /// The next whole request that has been read.
    pub fn next_request(&mut self) -> Result<Option<Request>, FrameError> {
        while let Some((&header, rest)) = self.incoming.split_first_chunk() {
            let header = FrameHeader::parse(header, MAX_REQUEST_BYTES)?;
            let Some(body) = rest.get(..header.body_bytes) else {
                break;
            };
            let request = (header.kind == FrameKind::Message)
                .then(|| decode_body(body))
                .transpose()?;
            self.incoming
                .drain(..FrameHeader::BYTES + header.body_bytes);
            if request.is_some() {
                return Ok(request);
            }
        }
        self.descriptor = None;
        Ok(None)
    }

    /// The memory held by a reply that the client has not taken.
    pub fn unsent_bytes(&self) -> usize {
        self.outgoing.capacity()
    }

    pub fn queue(&mut self, reply: &Reply) {
        encode_frame(reply, &mut self.outgoing);
    }

    /// Sends what the socket takes. A client that is gone is found out by reading.
    pub fn flush(&mut self) {
        while self.sent < self.outgoing.len() {
            match rustix::net::send(&self.stream, &self.outgoing[self.sent..], SEND_FLAGS) {
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR) => {}
                Err(_) => break,
            }
        }
        (self.outgoing, self.sent) = (Vec::new(), 0);
    }

    /// Sends a short reply with up to three descriptors. A Unix socket takes so little whole or not at all.
    pub fn send_with(&mut self, reply: &Reply, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut frame = Vec::new();
        encode_frame(reply, &mut frame);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        rustix::net::sendmsg(
            self.stream.as_fd(),
            &[IoSlice::new(&frame)],
            &mut control,
            SEND_FLAGS,
        )?;
        Ok(())
    }

    /// If the socket is full, it holds a wake-up already.
    pub fn ring(&self) {
        let _ = rustix::net::send(&self.stream, &WAKE_FRAME, SEND_FLAGS);
    }
}

/// Tells a connection that is not let in why, and hangs up.
pub(super) fn turn_away(stream: Stream, denial: Denial) {
    let mut frame = Vec::new();
    encode_frame(&Reply::Denied(denial), &mut frame);
    // A new socket takes so little whole, unless its client has gone.
    let _ = rustix::net::send(&stream, &frame, SEND_FLAGS);
}
