//! A first-in, first-out queue of bytes, in a chain of chunks.

use std::ops::Range;

use rds_proto::codec::{DecodeError, Field};
use rds_proto::field_struct;

use super::{BLOCK_BYTES, Damage, Geometry, Store, StoreMemory};

const CHUNK: u64 = BLOCK_BYTES as u64;

/// Room for the largest entry that a queue holds.
const MAX_ENTRY_BYTES: usize = 64;

field_struct! {
    /// Positions count every byte ever appended, and give a byte's place within its chunk. An empty
    /// queue has no chunk.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Queue {
        start: u64,
        end: u64,
        first_chunk: u32,
        last_chunk: u32,
    }
}

/// A place in a queue. It stays valid while the queue's start has not passed it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    position: u64,
    /// The chunk of the byte before `position`, since the chunk of the next may not exist yet.
    chunk: u32,
}

impl Cursor {
    pub fn position(self) -> u64 {
        self.position
    }
}

impl Queue {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn front(&self) -> Cursor {
        Cursor {
            position: self.start,
            chunk: self.first_chunk,
        }
    }

    /// The last chunk, and how much of it is filled.
    pub(super) fn last_chunk(&self) -> Option<(u32, usize)> {
        (!self.is_empty()).then(|| (self.last_chunk, BLOCK_BYTES - self.slack() as usize))
    }

    /// How much can be appended without another chunk.
    #[inline]
    pub fn slack(&self) -> u64 {
        if self.is_empty() {
            0
        } else {
            self.end.wrapping_neg() % CHUNK
        }
    }
}

impl<M: StoreMemory> Store<M> {
    #[inline]
    fn link(&self, chunk: u32) -> u32 {
        let mut link = [0; 4];
        link.copy_from_slice(self.memory.bytes(link_bytes(chunk)));
        u32::from_le_bytes(link)
    }

    /// Up to `limit` bytes from `position` on, within `chunk`.
    #[inline]
    fn piece(&self, chunk: u32, position: u64, limit: usize) -> Range<usize> {
        let within = (position % CHUNK) as usize;
        let start = self.geometry.chunks + chunk as usize * BLOCK_BYTES + within;
        start..start + limit.min(BLOCK_BYTES - within)
    }

    fn add_chunk(&mut self, queue: &mut Queue) {
        let chunk = self.chunks.take();
        self.unseal(chunk, (queue.end % CHUNK) as usize);
        if queue.is_empty() {
            queue.first_chunk = chunk;
        } else {
            self.seals.extend(queue.last_chunk, BLOCK_BYTES);
            self.memory
                .bytes_mut(link_bytes(queue.last_chunk))
                .copy_from_slice(&chunk.to_le_bytes());
        }
        queue.last_chunk = chunk;
    }

    /// Appends `len` bytes, for which the caller has checked the room. `fill` gets each piece, with
    /// the count of bytes before it.
    #[inline]
    pub fn append_with(
        &mut self,
        queue: &mut Queue,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) {
        let mut done = 0;
        while done < len {
            if queue.slack() == 0 {
                self.add_chunk(queue);
            }
            let piece = self.piece(queue.last_chunk, queue.end, len - done);
            let piece_bytes = piece.len();
            fill(done, self.memory.bytes_mut(piece));
            queue.end += piece_bytes as u64;
            done += piece_bytes;
        }
    }

    /// Appends `len` bytes in one piece, if the last chunk has the slack.
    #[inline]
    pub fn append_piece(&mut self, queue: &mut Queue, len: usize) -> Option<&mut [u8]> {
        if len as u64 > queue.slack() {
            return None;
        }
        let start = self.piece(queue.last_chunk, queue.end, 0).start;
        queue.end += len as u64;
        Some(self.memory.bytes_mut(start..start + len))
    }

    /// Lends `fill` the rest of the last chunk, and appends as many of its bytes as that returns.
    #[inline(always)]
    pub fn append_to_slack(&mut self, queue: &mut Queue, fill: impl FnOnce(&mut [u8]) -> usize) {
        let slack = self.piece(queue.last_chunk, queue.end, queue.slack() as usize);
        queue.end += fill(self.memory.bytes_mut(slack)) as u64;
    }

    pub fn append(&mut self, queue: &mut Queue, bytes: &[u8]) {
        self.append_with(queue, bytes.len(), |done, piece| {
            piece.copy_from_slice(&bytes[done..][..piece.len()])
        });
    }

    /// Appends an entry of fixed size.
    pub fn push<F: Field>(&mut self, queue: &mut Queue, entry: &F) {
        self.append(queue, &entry.to_bytes::<MAX_ENTRY_BYTES>()[..F::BYTES]);
    }

    /// The bytes from `cursor` to the end of its chunk, but at most `limit`, and not none. The cursor
    /// moves past them.
    #[inline]
    pub fn next_piece(&self, queue: &Queue, cursor: &mut Cursor, limit: usize) -> &[u8] {
        let piece = self.step(queue, cursor, limit);
        self.memory.bytes(piece)
    }

    #[inline]
    fn step(&self, queue: &Queue, cursor: &mut Cursor, limit: usize) -> Range<usize> {
        debug_assert!(
            queue.start <= cursor.position && cursor.position + limit as u64 <= queue.end
        );
        if cursor.position == queue.start {
            cursor.chunk = queue.first_chunk;
        } else if cursor.position.is_multiple_of(CHUNK) {
            cursor.chunk = self.link(cursor.chunk);
        }
        let piece = self.piece(cursor.chunk, cursor.position, limit);
        cursor.position += piece.len() as u64;
        piece
    }

    /// Gives `take` each piece of the next `len` bytes, with the count of bytes before it.
    #[inline]
    pub fn read_with(
        &self,
        queue: &Queue,
        cursor: &mut Cursor,
        len: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) {
        let mut done = 0;
        while done < len {
            let piece = self.next_piece(queue, cursor, len - done);
            take(done, piece);
            done += piece.len();
        }
    }

    #[inline]
    pub fn read(&self, queue: &Queue, cursor: &mut Cursor, into: &mut [u8]) {
        self.read_with(queue, cursor, into.len(), |done, piece| {
            into[done..][..piece.len()].copy_from_slice(piece)
        });
    }

    /// Hints that the next `len` bytes, or as many as there are, are about to be read.
    #[inline]
    pub fn prefetch(&self, queue: &Queue, mut cursor: Cursor, len: usize) {
        let end = queue.end.min(cursor.position + len as u64);
        while cursor.position < end {
            let left = (end - cursor.position) as usize;
            self.memory.prefetch(self.step(queue, &mut cursor, left));
        }
    }

    /// Reads what [`push`](Self::push) wrote.
    pub fn read_entry<F: Field>(
        &self,
        queue: &Queue,
        cursor: &mut Cursor,
    ) -> Result<F, DecodeError> {
        let left = (queue.end - cursor.position) as usize;
        if left < F::BYTES {
            return Err(DecodeError::Truncated {
                needed: F::BYTES,
                left,
            });
        }
        let mut bytes = [0; MAX_ENTRY_BYTES];
        self.read(queue, cursor, &mut bytes[..F::BYTES]);
        F::from_bytes(&bytes)
    }

    /// Moves `cursor` forward to `position`.
    #[inline]
    pub fn seek(&self, queue: &Queue, cursor: &mut Cursor, position: u64) {
        while cursor.position < position {
            self.step(queue, cursor, (position - cursor.position) as usize);
        }
    }

    /// Appends `len` bytes of one queue to another.
    pub fn copy(&mut self, from: &Queue, mut cursor: Cursor, mut len: usize, to: &mut Queue) {
        let mut buffer = [0; 4096];
        while len > 0 {
            let part = &mut buffer[..len.min(4096)];
            self.read(from, &mut cursor, part);
            self.append(to, part);
            len -= part.len();
        }
    }

    /// Drops the bytes before `position`.
    pub fn pop_to(&mut self, queue: &mut Queue, position: u64) {
        debug_assert!((queue.start..=queue.end).contains(&position));
        if position == queue.start {
            return;
        }
        let last_dropped = if position == queue.end {
            position.div_ceil(CHUNK)
        } else {
            position / CHUNK
        };
        for _ in queue.start / CHUNK..last_dropped {
            self.chunks.retire(queue.first_chunk);
            self.seals.free(queue.first_chunk);
            queue.first_chunk = self.link(queue.first_chunk);
        }
        queue.start = position;
    }

    pub fn clear(&mut self, queue: &mut Queue) {
        self.pop_to(queue, queue.end);
    }

    /// Checks a recovered queue, and marks its chunks as in use.
    pub fn adopt(&mut self, queue: &Queue) -> Result<(), Damage> {
        if queue.start > queue.end || queue.end >= 1 << 63 {
            return Err(Damage::Broken("a queue ends before it starts"));
        }
        let (mut chunk, mut position) = (queue.first_chunk, queue.start);
        while position < queue.end {
            let from = (position % CHUNK) as usize;
            let len = (queue.end - position).min((BLOCK_BYTES - from) as u64);
            position += len;
            if position == queue.end && chunk != queue.last_chunk {
                return Err(Damage::Broken("a queue's chain misses its last chunk"));
            }
            self.chunks.adopt(chunk)?;
            self.check_seal(chunk, from..from + len as usize)?;
            chunk = self.link(chunk);
        }
        Ok(())
    }
}

#[inline]
fn link_bytes(chunk: u32) -> Range<usize> {
    let start = Geometry::LINKS + chunk as usize * 4;
    start..start + 4
}
