//! A client that speaks the local protocol itself, and so can get it wrong.

use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rds_proto::local::{FrameHeader, MAX_REPLY_BYTES, Reply, Request, decode_body, encode_frame};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::{Host, PATIENCE};

pub struct RawClient {
    pub stream: UnixStream,
    /// All that came with replies. A bind gives the lifeline, the claim and the shared memory.
    pub descriptors: Vec<OwnedFd>,
}

pub fn frame(request: &Request) -> Vec<u8> {
    let mut frame = Vec::new();
    encode_frame(request, &mut frame);
    frame
}

pub fn send_frame(stream: &UnixStream, frame: &[u8], descriptor: Option<BorrowedFd<'_>>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    sendmsg(
        stream,
        &[IoSlice::new(frame)],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
}

impl RawClient {
    pub fn connect(host: &Host) -> Self {
        let stream = UnixStream::connect(host.socket_path()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream,
            descriptors: Vec::new(),
        }
    }

    pub fn ask(&mut self, request: &Request, memory: Option<&OwnedFd>) -> Reply {
        send_frame(&self.stream, &frame(request), memory.map(AsFd::as_fd));
        self.read_reply()
    }

    pub fn read_reply(&mut self) -> Reply {
        let mut header = [0; FrameHeader::BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        recvmsg(
            &self.stream,
            &mut [IoSliceMut::new(&mut header)],
            &mut control,
            flags,
        )
        .unwrap();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        let mut body = vec![
            0;
            FrameHeader::parse(header, MAX_REPLY_BYTES)
                .unwrap()
                .body_bytes
        ];
        self.stream.read_exact(&mut body).unwrap();
        decode_body(&body).unwrap()
    }

    /// Waits for the daemon to hang up, and returns what it said first.
    #[track_caller]
    pub fn last_words(&mut self) -> Vec<u8> {
        let mut words = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut words) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        words
    }
}
