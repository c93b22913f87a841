//! Which pages of a client's memory the daemon has touched, and so has resident.

use rds_sock::shared::RingLayout;

const PAGE_BYTES: usize = 4096;

/// From the first offset that was touched to the end of the last.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    start: usize,
    end: usize,
}

impl Default for Extent {
    fn default() -> Self {
        Self {
            start: usize::MAX,
            end: 0,
        }
    }
}

impl Extent {
    #[inline]
    pub fn cover(&mut self, offset: usize, len: usize) {
        self.start = self.start.min(offset);
        self.end = self.end.max(offset + len);
    }

    /// Covers the records from one position of a ring to another, which took at most `most_bytes`.
    /// The distance alone would not do: a ring that is found empty skips the rest of its lap.
    #[inline]
    pub fn cover_records(&mut self, ring: RingLayout, from: u64, to: u64, most_bytes: u64) {
        let capacity = ring.capacity as u64;
        let (start, left) = (from % capacity, capacity - from % capacity);
        if to - from <= left {
            self.cover(start as usize, (to - from) as usize);
        } else {
            self.cover(start as usize, most_bytes.min(left) as usize);
            self.cover(0, (to % capacity) as usize);
        }
    }

    #[inline]
    fn bytes(self) -> usize {
        (self.end.div_ceil(PAGE_BYTES)).saturating_sub(self.start / PAGE_BYTES) * PAGE_BYTES
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Touched {
    pub routes: Extent,
    pub send: Extent,
    pub inbox: Extent,
    pub reports: Extent,
}

impl Touched {
    #[inline]
    pub fn bytes(&self) -> u64 {
        (self.routes.bytes() + self.send.bytes() + self.inbox.bytes() + self.reports.bytes()) as u64
    }
}
