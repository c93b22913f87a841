//! Datagrams in a stream of bytes: each follows its length.

use std::io::Read;
use std::ops::Range;

use anyhow::{Result, ensure};

pub const PREFIX_LEN: usize = size_of::<u32>();
const READ_AHEAD: usize = 256 << 10;
/// A read always has this much room, since UDP drops the part of a batch that does not fit.
const LEAST_ROOM: usize = 64 << 10;

#[inline]
pub fn prefix(datagram: &[u8]) -> Result<[u8; PREFIX_LEN]> {
    Ok(u32::try_from(datagram.len())?.to_be_bytes())
}

#[inline]
pub fn announced(prefix: [u8; PREFIX_LEN]) -> usize {
    u32::from_be_bytes(prefix) as usize
}

/// Lends datagrams from its read buffer, which spares the copy of a `BufReader`.
pub struct Deframer {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Deframer {
    pub fn new(longest: usize) -> Self {
        Self {
            buffer: vec![0; PREFIX_LEN + longest + READ_AHEAD + LEAST_ROOM],
            unread: 0..0,
        }
    }

    #[inline]
    pub fn next(&mut self, source: &mut impl Read) -> Result<&[u8]> {
        let len = announced(self.take(source, PREFIX_LEN)?.try_into()?);
        self.take(source, len)
    }

    #[inline]
    fn take(&mut self, source: &mut impl Read, len: usize) -> Result<&[u8]> {
        let last_end = self.buffer.len() - LEAST_ROOM;
        ensure!(len <= last_end, "a message claims {len} bytes");
        while self.unread.len() < len {
            if self.unread.is_empty() || self.unread.start + len > last_end {
                self.buffer.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
            }
            let read = source.read(&mut self.buffer[self.unread.end..])?;
            ensure!(read > 0, "the peer closed the connection");
            self.unread.end += read;
        }
        let start = self.unread.start;
        self.unread.start += len;
        Ok(&self.buffer[start..start + len])
    }
}
