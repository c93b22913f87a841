//! A single-producer, single-consumer ring of records, safe against whatever the other side writes.
//!
//! Positions count bytes and never wrap. A record is an 8-byte header (length and tag, little-endian)
//! and its body, padded to 8 bytes. It is always contiguous: a skip mark sends the consumer to the
//! ring's start. Each side keeps its own position in private, and checks the other's on every read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{SharedMemory, SleepFlag, Word};

const HEADER_BYTES: usize = 8;
const SKIP_TAG: u32 = u32::MAX;

/// A ring that is found empty starts over only for a record this many times smaller than the room
/// before it, since until the consumer passes the skip mark that room is all there is.
const EARLY_REWIND_FACTOR: u64 = 8;

/// Where a ring lies in the shared memory.
#[derive(Clone, Copy, Debug)]
pub struct RingLayout {
    /// The start of its `WORD_BYTES` of control words.
    pub words: usize,
    pub data: usize,
    /// A power of two.
    pub capacity: usize,
    /// How far the producer goes between looks at the consumer. A power of two.
    pub stride: usize,
}

/// Why a ring cannot be used any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingError {
    /// The producer closed it, and every record has been taken.
    Closed,
    Corrupt {
        what: &'static str,
        value: u64,
    },
}

/// A condition that any thread can check without a lock: a word has grown to a value.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub word: Word,
    pub at_least: u64,
}

impl Threshold {
    pub fn is_reached(self, memory: &impl SharedMemory) -> bool {
        memory.load(self.word, Acquire) >= self.at_least
    }
}

impl RingLayout {
    /// Three pairs of cache lines: the producer's, the consumer's, and one that seldom changes.
    pub const WORD_BYTES: usize = 384;

    pub const fn tail(self) -> Word {
        Word(self.words)
    }

    pub const fn head(self) -> Word {
        Word(self.words + 128)
    }

    /// Raised by a consumer that awaits a record.
    pub const fn consumer_sleep(self) -> SleepFlag {
        SleepFlag(Word(self.words + 256))
    }

    /// Raised by a producer that awaits room.
    pub const fn producer_sleep(self) -> SleepFlag {
        SleepFlag(Word(self.words + 264))
    }

    pub const fn closed(self) -> Word {
        Word(self.words + 272)
    }

    /// The position up to which the producer may write without looking at `trimming` again.
    pub const fn claim(self) -> Word {
        Word(self.words + 8)
    }

    /// Counts the starts and ends of the consumer's trims, so it is odd during one.
    pub const fn trimming(self) -> Word {
        Word(self.words + 280)
    }

    /// The largest body that an empty ring always admits.
    pub const fn max_body_bytes(self) -> usize {
        self.capacity / 2 - HEADER_BYTES
    }

    /// Whether there is a record that the consumer has not released. Any thread may ask.
    pub fn is_unread(self, memory: &impl SharedMemory) -> bool {
        memory.load(self.tail(), Acquire) != memory.load(self.head(), Acquire)
    }

    #[inline]
    const fn within(self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }

    /// Gives back the pages outside the positions from `keep_from` to `keep_to`.
    fn discard_except(self, memory: &impl SharedMemory, keep_from: u64, keep_to: u64) {
        if keep_to.saturating_sub(keep_from) >= self.capacity as u64 {
            return;
        }
        let (from, to) = (self.within(keep_from), self.within(keep_to.max(keep_from)));
        if from == to {
            memory.discard(self.data..self.data + self.capacity);
        } else if from < to {
            memory.discard(self.data..self.data + from);
            memory.discard(self.data + to..self.data + self.capacity);
        } else {
            memory.discard(self.data + to..self.data + from);
        }
    }
}

#[inline]
const fn record_bytes(body_bytes: usize) -> u64 {
    (HEADER_BYTES + body_bytes).next_multiple_of(8) as u64
}

/// Room for one record. Dropping it costs nothing.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    /// Where the body goes.
    pub offset: usize,
    body_bytes: usize,
    start: u64,
    limit: u64,
}

/// The writing side.
#[derive(Debug)]
pub struct Producer {
    layout: RingLayout,
    /// The end of the last record, published or not.
    tail: u64,
    /// Records may end here with no further check. Never past the end of the tail's lap.
    limit: u64,
    claimed: u64,
}

impl Producer {
    /// `tail` is zero for a new ring, or what [`tail`](Self::tail) last gave.
    pub fn new(layout: RingLayout, tail: u64) -> Self {
        Self {
            layout,
            tail,
            limit: tail,
            claimed: tail,
        }
    }

    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// Finds room for a body, or says when to try again. The size is at most `max_body_bytes`.
    #[inline]
    pub fn reserve(
        &mut self,
        memory: &impl SharedMemory,
        body_bytes: usize,
    ) -> Result<Reservation, Threshold> {
        let (start, limit) = if self.tail + record_bytes(body_bytes) <= self.limit {
            (self.tail, self.limit)
        } else {
            self.extend(memory, body_bytes)?
        };
        let offset = self.layout.data + self.layout.within(start) + HEADER_BYTES;
        Ok(Reservation {
            offset,
            body_bytes,
            start,
            limit,
        })
    }

    /// Returns where the record starts, and the limit that holds from there.
    fn extend(
        &mut self,
        memory: &impl SharedMemory,
        body_bytes: usize,
    ) -> Result<(u64, u64), Threshold> {
        let layout = self.layout;
        assert!(body_bytes <= layout.max_body_bytes());
        let (capacity, stride) = (layout.capacity as u64, layout.stride as u64);
        let size = record_bytes(body_bytes);
        // A consumer that claims to be ahead of us only has its own records overwritten.
        let head = memory.load(layout.head(), Acquire).min(self.tail);
        let within = layout.within(self.tail) as u64;

        // Starting over early keeps light traffic within a few warm pages.
        let early = head == self.tail && within >= (stride / 2).max(size * EARLY_REWIND_FACTOR);
        let rewind = early || within + size > capacity;
        let start = if rewind {
            self.tail + capacity - within
        } else {
            self.tail
        };
        let end = start + size;
        if end > head + capacity {
            return Err(Threshold {
                word: layout.head(),
                at_least: end - capacity,
            });
        }

        let limit = end.next_multiple_of(stride).min(head + capacity);
        self.claimed = self.claimed.max(limit);
        memory.store(layout.claim(), self.claimed, Relaxed);
        // Pairs with the fence in `Consumer::trim`: it sees this claim, or we see it at work.
        memory.fence(SeqCst);
        let trimming = memory.load(layout.trimming(), Acquire);
        // A threshold that is reached already would let the consumer make us spin.
        if trimming % 2 == 1 && trimming != u64::MAX {
            return Err(Threshold {
                word: layout.trimming(),
                at_least: trimming + 1,
            });
        }
        Ok((start, limit))
    }

    /// Ends the latest reservation's record. The consumer sees it after `publish`.
    #[inline]
    pub fn commit(&mut self, memory: &impl SharedMemory, reservation: Reservation, tag: u32) {
        let write_header = |position: u64, tag: u32, body_bytes: usize| {
            let header = u64::from(tag) << 32 | body_bytes as u64;
            memory.write(
                self.layout.data + self.layout.within(position),
                &header.to_le_bytes(),
            );
        };
        if reservation.start != self.tail {
            write_header(self.tail, SKIP_TAG, 0);
        }
        write_header(reservation.start, tag, reservation.body_bytes);
        self.tail = reservation.start + record_bytes(reservation.body_bytes);
        self.limit = reservation.limit;
    }

    /// Shows the consumer every committed record. True means that its doorbell must be rung.
    #[inline]
    #[must_use]
    pub fn publish(&self, memory: &impl SharedMemory) -> bool {
        memory.store(self.layout.tail(), self.tail, Release);
        self.layout.consumer_sleep().take(memory)
    }

    /// Says that no record follows those published. True means that the doorbell must be rung.
    #[must_use]
    pub fn close(&self, memory: &impl SharedMemory) -> bool {
        memory.store(self.layout.closed(), 1, Release);
        self.layout.consumer_sleep().take(memory)
    }

    /// Gives back the pages that hold no unread record.
    pub fn trim(&self, memory: &impl SharedMemory) {
        let head = memory.load(self.layout.head(), Acquire).min(self.tail);
        self.layout.discard_except(memory, head, self.tail);
    }
}

/// A record whose body is known to lie within the ring.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub tag: u32,
    pub offset: usize,
    pub body_bytes: usize,
}

/// The reading side.
#[derive(Clone, Debug)]
pub struct Consumer {
    layout: RingLayout,
    /// The start of the next record, released or not.
    head: u64,
    /// The producer's tail when last read and checked.
    tail: u64,
}

impl Consumer {
    /// `head` is zero for a new ring, or what [`head`](Self::head) last gave.
    pub fn new(layout: RingLayout, head: u64) -> Self {
        Self {
            layout,
            head,
            tail: head,
        }
    }

    pub fn head(&self) -> u64 {
        self.head
    }

    /// Whether every record up to the tail last read has been passed.
    pub fn is_caught_up(&self) -> bool {
        self.head == self.tail
    }

    /// The next record, which stays the next until `advance`.
    #[inline]
    pub fn peek(&mut self, memory: &impl SharedMemory) -> Result<Option<Record>, RingError> {
        loop {
            if self.head == self.tail && !self.refresh(memory)? {
                return Ok(None);
            }
            let within = self.layout.within(self.head);
            let header = u64::from_le_bytes(memory.read_array(self.layout.data + within));
            let (tag, body_bytes) = ((header >> 32) as u32, header as u32 as usize);
            let to_end = (self.layout.capacity - within) as u64;
            let size = if tag == SKIP_TAG {
                to_end
            } else {
                record_bytes(body_bytes)
            };
            if size > to_end.min(self.tail - self.head) {
                return Err(RingError::Corrupt {
                    what: "record length",
                    value: size,
                });
            }
            if tag != SKIP_TAG {
                let offset = self.layout.data + within + HEADER_BYTES;
                return Ok(Some(Record {
                    tag,
                    offset,
                    body_bytes,
                }));
            }
            if within == 0 {
                // Skipping whole laps could keep us here for ever.
                return Err(RingError::Corrupt {
                    what: "skip mark",
                    value: self.head,
                });
            }
            self.head += size;
        }
    }

    /// Reads the tail again, and says whether it moved.
    fn refresh(&mut self, memory: &impl SharedMemory) -> Result<bool, RingError> {
        // In this order: a closed ring's tail is final.
        let closed = memory.load(self.layout.closed(), Acquire) != 0;
        let tail = memory.load(self.layout.tail(), Acquire);
        if tail.wrapping_sub(self.head) > self.layout.capacity as u64 {
            return Err(RingError::Corrupt {
                what: "ring tail",
                value: tail,
            });
        }
        self.tail = tail;
        if closed && tail == self.head {
            return Err(RingError::Closed);
        }
        Ok(tail != self.head)
    }

    /// Moves past the record that `peek` last gave. The producer gets its room after `release`.
    #[inline]
    pub fn advance(&mut self, record: Record) {
        self.head += record_bytes(record.body_bytes);
    }

    /// Hands back every record passed. True means that the producer's doorbell must be rung.
    #[inline]
    #[must_use]
    pub fn release(&self, memory: &impl SharedMemory) -> bool {
        memory.store(self.layout.head(), self.head, Release);
        self.layout.producer_sleep().take(memory)
    }

    /// Gives back the pages that the producer has not claimed, for a producer that has no moment of
    /// its own to do so. Records passed are lost, released or not. True means that the producer's
    /// doorbell must be rung.
    #[must_use]
    pub fn trim(&self, memory: &impl SharedMemory) -> bool {
        let trimming = self.layout.trimming();
        memory.store(trimming, memory.load(trimming, Relaxed) | 1, Relaxed);
        memory.fence(SeqCst);
        let claim = memory.load(self.layout.claim(), Relaxed);
        self.layout.discard_except(memory, self.head, claim);
        self.end_trim(memory)
    }

    /// Lets the producer go on. A consumer that takes over from a dead one must call this.
    #[must_use]
    pub fn end_trim(&self, memory: &impl SharedMemory) -> bool {
        let trimming = self.layout.trimming();
        let ended = memory.load(trimming, Relaxed).wrapping_add(1) & !1;
        memory.store(trimming, ended, Release);
        self.layout.producer_sleep().take(memory)
    }
}
