//! The bytes that a client has sent, cut into frames. At most one read more than a frame is held.

use rds_proto::codec::Field;
use rds_proto::local::plain::{Code, Header, MAGIC, VERSION};
use rustix::io::Errno;

use super::Failure;
use crate::quota::Ration;
use crate::server::client::Reading;
use crate::server::stream::Stream;

#[derive(Clone, Copy, Debug)]
pub(super) struct Frame<'a> {
    pub tag: u32,
    pub body: &'a [u8],
}

#[derive(Debug)]
pub(super) struct Inflow {
    bytes: Vec<u8>,
    start: usize,
    /// The length of the frame at `start`, once its header has been checked.
    frame_bytes: usize,
    /// How many frames have been passed.
    pub taken: u64,
}

impl Inflow {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            start: 0,
            frame_bytes: 0,
            taken: 0,
        }
    }

    /// The next frame if it is whole, which stays the next until `advance`.
    pub fn peek(&mut self, max_body_bytes: usize) -> Result<Option<Frame<'_>>, Failure> {
        let rest = &self.bytes[self.start..];
        let Ok(header) = Header::from_bytes(rest) else {
            return Ok(None);
        };
        let body_bytes = header.body_bytes as usize;
        if header.magic != MAGIC {
            return Err(Failure::invalid(format_args!(
                "a frame starts with {:#04x}, not with 'P': was the last one's length right?",
                header.magic
            )));
        }
        if header.version != VERSION {
            let text = format!(
                "this daemon speaks version {VERSION} of plain frames, not {}",
                header.version
            );
            return Err(Failure::new(Code::Unsupported, text));
        }
        if body_bytes > max_body_bytes {
            let text =
                format!("a body of {body_bytes} bytes is over the limit of {max_body_bytes}");
            return Err(Failure::new(Code::TooLarge, text));
        }
        self.frame_bytes = Header::BYTES + body_bytes;
        let tag = header.tag;
        Ok((rest.get(Header::BYTES..self.frame_bytes)).map(|body| Frame { tag, body }))
    }

    pub fn advance(&mut self) {
        self.start += std::mem::take(&mut self.frame_bytes);
        self.taken += 1;
    }

    /// Reads once. It is for when `peek` finds no whole frame.
    pub fn read(&mut self, stream: &mut Stream, ration: Ration) -> Reading {
        self.bytes.drain(..std::mem::take(&mut self.start));
        let room = self.frame_bytes.max(ration.batch_bytes());
        if ration != Ration::Ample {
            self.bytes.shrink_to(room);
        }
        let filled = self.bytes.len();
        self.bytes.reserve_exact(room - filled);
        self.bytes.resize(room, 0);
        let outcome = stream.read(&mut self.bytes[filled..]);
        self.bytes.truncate(filled + outcome.unwrap_or(0));
        match outcome {
            Err(Errno::AGAIN) => Reading::Drained,
            Ok(1..) | Err(Errno::INTR) => Reading::More,
            Ok(_) | Err(_) => Reading::Ended,
        }
    }

    /// Whether the frame that has begun needs more memory than it has, and than `ration` gives.
    pub fn outgrows(&self, ration: Ration) -> bool {
        ration == Ration::Spent
            && self.frame_bytes > self.bytes.capacity().max(ration.batch_bytes())
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn unused_bytes(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn holds_spare_memory(&self) -> bool {
        self.bytes.capacity() > self.unused_bytes().max(self.frame_bytes)
    }

    /// Keeps only what has been read and not used, and the room for a frame that has begun.
    pub fn release_spare_memory(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.start));
        self.bytes.shrink_to(self.frame_bytes);
    }
}
