//! Packet memory that all channels share: blocks, allocated on demand and reused hottest first.
//!
//! A channel fills a block from front to back, so consecutive packets are contiguous.

use crate::limits::{BLOCK_BYTES, IDLE_POOL_BYTES};

/// Bytes in a block, which they keep from being reused until they are released.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    block: u32,
    offset: u16,
    length: u16,
}

impl Span {
    #[inline]
    pub fn len(self) -> usize {
        self.length.into()
    }

    /// Grows to cover `next` too, if that follows directly. The result is only for reading.
    #[inline]
    pub fn join(&mut self, next: Self) -> bool {
        let adjacent = self.block == next.block && self.offset + self.length == next.offset;
        if adjacent {
            self.length += next.length;
        }
        adjacent
    }
}

/// Copies to and from it are fastest when they start on a cache line.
#[derive(Debug)]
#[repr(align(64))]
struct BlockBytes([u8; BLOCK_BYTES]);

#[derive(Debug)]
struct Block {
    bytes: Box<BlockBytes>,
    /// Its spans, and the lease that is filling it.
    users: u32,
}

#[derive(Debug)]
pub struct Pool {
    blocks: Vec<Block>,
    free: Vec<u32>,
    limit_bytes: usize,
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            blocks: Vec::new(),
            free: Vec::new(),
            limit_bytes,
        }
    }

    pub fn used_bytes(&self) -> usize {
        (self.blocks.len() - self.free.len()) * BLOCK_BYTES
    }

    #[inline]
    pub fn bytes(&self, span: Span) -> &[u8] {
        &self.blocks[span.block as usize].bytes.0[span.offset.into()..][..span.len()]
    }

    #[inline]
    pub fn bytes_mut(&mut self, span: Span) -> &mut [u8] {
        &mut self.blocks[span.block as usize].bytes.0[span.offset.into()..][..span.len()]
    }

    /// Frees a span that its lease has handed over.
    #[inline]
    pub fn release(&mut self, span: Span) {
        self.leave(span.block);
    }

    fn take_block(&mut self) -> u32 {
        let block = self.free.pop().unwrap_or_else(|| {
            self.blocks.push(Block {
                bytes: Box::new(BlockBytes([0; BLOCK_BYTES])),
                users: 0,
            });
            (self.blocks.len() - 1) as u32
        });
        self.blocks[block as usize].users = 1;
        block
    }

    #[inline]
    fn leave(&mut self, block: u32) {
        let users = &mut self.blocks[block as usize].users;
        *users -= 1;
        if *users == 0 {
            self.recycle(block);
        }
    }

    fn recycle(&mut self, block: u32) {
        const IDLE_BLOCKS: usize = IDLE_POOL_BYTES / BLOCK_BYTES;
        self.free.push(block);
        if self.free.len() == self.blocks.len() && self.blocks.len() > IDLE_BLOCKS {
            self.blocks.truncate(IDLE_BLOCKS);
            self.free.retain(|&block| (block as usize) < IDLE_BLOCKS);
        }
    }
}

/// One channel's share of a pool.
///
/// It may grow while it is smaller than what the pool has left, so channels that hoard leave room
/// for the others (Choudhury and Hahne's dynamic threshold). An empty lease is never refused.
#[derive(Debug, Default)]
pub struct Lease {
    /// The block being filled, and how much of it is.
    filling: Option<(u32, usize)>,
    held_bytes: usize,
}

impl Lease {
    #[inline]
    pub fn has_room(&self, pool: &Pool, bytes: usize) -> bool {
        self.fits(bytes)
            || self.held_bytes == 0
            || self.held_bytes + pool.used_bytes() + BLOCK_BYTES <= pool.limit_bytes
    }

    #[inline]
    fn fits(&self, bytes: usize) -> bool {
        self.filling
            .is_some_and(|(_, filled)| filled + bytes <= BLOCK_BYTES)
    }

    /// Lends `write` a buffer of `room` bytes, and keeps as many as it returns, unless none.
    /// The caller has asked [`has_room`](Self::has_room).
    #[inline]
    pub fn write(
        &mut self,
        pool: &mut Pool,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Span> {
        if !self.fits(room) {
            self.stop_filling(pool);
        }
        let (index, filled) = self.filling.get_or_insert_with(|| (pool.take_block(), 0));
        let block = &mut pool.blocks[*index as usize];
        let length = write(&mut block.bytes.0[*filled..][..room]);
        if length == 0 {
            if self.held_bytes == 0 {
                self.stop_filling(pool);
            }
            return None;
        }
        let span = Span {
            block: *index,
            offset: *filled as u16,
            length: length as u16,
        };
        block.users += 1;
        *filled += length;
        self.held_bytes += length;
        Some(span)
    }

    /// Keeps a copy of `bytes`, unless there are none.
    #[inline]
    pub fn copy(&mut self, pool: &mut Pool, bytes: &[u8]) -> Option<Span> {
        self.write(pool, bytes.len(), |buffer| {
            buffer.copy_from_slice(bytes);
            bytes.len()
        })
    }

    /// Stops counting `span` as this channel's. The caller must [`Pool::release`] it.
    #[inline]
    pub fn hand_over(&mut self, pool: &mut Pool, span: Span) {
        self.held_bytes -= span.len();
        if self.held_bytes == 0 {
            self.stop_filling(pool);
        }
    }

    #[inline]
    pub fn release(&mut self, pool: &mut Pool, span: Span) {
        self.hand_over(pool, span);
        pool.release(span);
    }

    fn stop_filling(&mut self, pool: &mut Pool) {
        if let Some((block, _)) = self.filling.take() {
            pool.leave(block);
        }
    }
}
