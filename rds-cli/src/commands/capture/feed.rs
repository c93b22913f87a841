//! The records that the daemon sends to a capture.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rds_proto::codec::{DecodeError, Reader};
use rds_proto::local::capture::{Ending, PacketHeader, Record};

use super::cut_short;
use crate::failure::{Context, Result};

/// Several times the longest record.
const BUFFER_BYTES: usize = 256 << 10;

pub enum Item<'a> {
    Packet(PacketHeader, &'a [u8]),
    End { why: Ending, dropped: u64 },
}

pub struct Feed {
    stream: UnixStream,
    buffer: Box<[u8]>,
    unread: Range<usize>,
}

impl Feed {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_nonblocking(true).context("cannot capture")?;
        Ok(Self {
            stream,
            buffer: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
        })
    }

    /// The next record, if all of it has been received.
    pub fn next(&mut self) -> Result<Option<Item<'_>>> {
        let mut reader = Reader::new(&self.buffer[self.unread.clone()]);
        let item = match reader.get() {
            Ok(Record::Packet { header }) if reader.left() >= header.kept_bytes.into() => {
                Item::Packet(header, reader.take_up_to(header.kept_bytes.into()))
            }
            Ok(Record::End { why, dropped }) => Item::End { why, dropped },
            Ok(Record::Packet { .. }) | Err(DecodeError::Truncated { .. }) => return Ok(None),
            Err(error) => return Err(cut_short(error).hint("use the daemon's own rds-cli")),
        };
        self.unread.start = self.unread.end - reader.left();
        Ok(Some(item))
    }

    /// Once `next` has no more: takes what has come, and says whether anything had.
    pub fn receive(&mut self) -> Result<bool> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        match self.stream.read(&mut self.buffer[self.unread.end..]) {
            Ok(length @ 1..) => {
                self.unread.end += length;
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            _ => Err(cut_short(
                "the daemon hung up, so its last packets may be neither written nor counted",
            )),
        }
    }

    /// The daemon stops recording, sends what it holds, and then its count of drops.
    pub fn ask_for_the_end(&self) {
        // If it has gone, `receive` says so.
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

impl AsFd for Feed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
