//! The frames that a client has yet to be sent: one batch of news, and a bounded amount of answers.

use std::os::fd::AsFd;

use rds_proto::local::plain::{Reply, begin_frame};
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::quota::Ration;

#[derive(Debug, Default)]
pub(super) struct Outflow {
    bytes: Vec<u8>,
    sent: usize,
    /// Counted apart from news, so that unread datagrams do not hold up requests.
    answer_bytes: usize,
    /// The client can read no more, and frames are thrown away.
    pub is_deaf: bool,
    pub ration: Ration,
}

impl Outflow {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn has_room_for_news(&self) -> bool {
        self.bytes.len() < self.ration.batch_bytes()
    }

    /// Whether a datagram of `len` bytes must wait for its user's other clients to read.
    pub fn is_outgrown_by(&self, len: usize) -> bool {
        self.ration == Ration::Spent && len > self.ration.batch_bytes()
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn has_room_for_answers(&self) -> bool {
        self.answer_bytes < self.ration.batch_bytes()
    }

    /// Queues a frame that nobody asked for, and lends its last `more_bytes` to be filled.
    pub fn news(&mut self, reply: &Reply, more_bytes: usize) -> &mut [u8] {
        begin_frame(&mut self.bytes, 0, reply, more_bytes);
        let start = self.bytes.len();
        self.bytes.resize(start + more_bytes, 0);
        &mut self.bytes[start..]
    }

    pub fn answer(&mut self, tag: u32, reply: &Reply, text: &str) {
        let before = self.bytes.len();
        begin_frame(&mut self.bytes, tag, reply, text.len());
        self.bytes.extend(text.as_bytes());
        self.answer_bytes += self.bytes.len() - before;
    }

    /// Sends what the socket takes, and returns whether that was anything.
    pub fn write(&mut self, stream: impl AsFd) -> bool {
        let before = self.sent;
        while self.sent < self.bytes.len() && !self.is_deaf {
            match send(&stream, &self.bytes[self.sent..]) {
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN) => return self.sent > before,
                Err(Errno::INTR) => {}
                Err(_) => self.is_deaf = true,
            }
        }
        let had_frames = !self.is_empty();
        self.bytes.clear();
        (self.sent, self.answer_bytes) = (0, 0);
        had_frames
    }

    /// Tells a client that has closed from one that has only shut down its sending side.
    pub fn probe(&mut self, stream: impl AsFd) {
        self.is_deaf |= send(stream, &[]) == Err(Errno::PIPE);
    }

    pub fn holds_spare_memory(&self) -> bool {
        self.is_empty() && self.bytes.capacity() > 0
    }

    pub fn release_spare_memory(&mut self) {
        if self.is_empty() {
            self.bytes = Vec::new();
        }
    }
}

fn send(stream: impl AsFd, bytes: &[u8]) -> Result<usize, Errno> {
    rustix::net::send(stream, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
}
