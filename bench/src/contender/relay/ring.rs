//! A ring of bytes each way between an application and its pump, and how either waits.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::UdpSocket;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::contender::sys::SharedMemory;

const CAPACITY: usize = 1 << 20;
/// A side's part of the file is a page of words, each on a cache line of its own, and then the ring
/// that it writes.
const WORDS_LEN: usize = 4096;
const PART_LEN: usize = WORDS_LEN + CAPACITY;
const WRITTEN: usize = 0;
const READ: usize = 128;
const ASLEEP: usize = 256;

const SPIN: Duration = Duration::from_micros(50);
/// A yield this long means that something greedy shares the processor, and sleeping is quicker.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const SPIN_BAN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Side {
    Application,
    Pump,
}

pub struct Rings {
    memory: SharedMemory,
    ours: Part,
    theirs: Part,
    published_read: u64,
}

struct Part {
    offset: usize,
    /// A FIFO on which this side sleeps.
    bell: File,
    /// Bytes since the start. The other side's are as last seen.
    written: u64,
    read: u64,
}

impl Rings {
    /// Makes the directory that both sides then open.
    pub fn create(dir: &Path) -> io::Result<()> {
        fs::create_dir(dir)?;
        for side in 0..2 {
            mkfifoat(CWD, dir.join(format!("bell{side}")), Mode::RWXU)?;
        }
        fs::write(dir.join("rings"), vec![0; 2 * PART_LEN])
    }

    pub fn open(dir: &Path, side: Side) -> io::Result<Self> {
        let open = |name: &str| File::options().read(true).write(true).open(dir.join(name));
        let part = |side: usize| {
            open(&format!("bell{side}")).map(|bell| Part {
                offset: side * PART_LEN,
                bell,
                written: 0,
                read: 0,
            })
        };
        Ok(Self {
            memory: SharedMemory::map(&open("rings")?)?,
            ours: part(side as usize)?,
            theirs: part(1 - side as usize)?,
            published_read: 0,
        })
    }

    /// What may be written. The other side's word is loaded only if less than `wanted` is known of.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> usize {
        let known = |this: &Self| CAPACITY - (this.ours.written - this.theirs.read) as usize;
        if known(self) < wanted {
            self.theirs.read = self.word(&self.theirs, READ).load(SeqCst);
        }
        known(self)
    }

    /// What may be read, likewise.
    #[inline]
    pub fn unread(&mut self, wanted: usize) -> usize {
        let known = |this: &Self| (this.theirs.written - this.ours.read) as usize;
        if known(self) < wanted {
            self.theirs.written = self.word(&self.theirs, WRITTEN).load(SeqCst);
        }
        known(self)
    }

    /// The caller has seen to the [`room`](Self::room).
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        let ring = self.ours.offset + WORDS_LEN;
        let at = self.ours.written as usize % CAPACITY;
        self.ours.written += bytes.len() as u64;
        if let Some((head, wrapped)) = bytes.split_at_checked(CAPACITY - at) {
            self.memory.write(ring + at, head);
            self.memory.write(ring, wrapped);
        } else {
            self.memory.write(ring + at, bytes);
        }
    }

    /// The caller has seen that so much is [`unread`](Self::unread).
    #[inline]
    pub fn read(&mut self, bytes: &mut [u8]) {
        let ring = self.theirs.offset + WORDS_LEN;
        let at = self.ours.read as usize % CAPACITY;
        self.ours.read += bytes.len() as u64;
        if let Some((head, wrapped)) = bytes.split_at_mut_checked(CAPACITY - at) {
            self.memory.read(ring + at, head);
            self.memory.read(ring, wrapped);
        } else {
            self.memory.read(ring + at, bytes);
        }
    }

    /// What was read without the other side being told.
    #[inline]
    pub fn unpublished_room(&self) -> usize {
        (self.ours.read - self.published_read) as usize
    }

    /// Tells the other side what was written and read, and wakes it.
    #[inline]
    pub fn publish(&mut self) -> io::Result<()> {
        // These stores precede the load, and the sleeper's store precedes its loads, all in one
        // order: so either it sees the news, or it is seen to sleep.
        if self.published_read != self.ours.read {
            self.published_read = self.ours.read;
            self.word(&self.ours, READ).store(self.ours.read, SeqCst);
        }
        (self.word(&self.ours, WRITTEN)).store(self.ours.written, SeqCst);
        let asleep = self.word(&self.theirs, ASLEEP);
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            self.theirs.bell.write_all(&[0])?;
        }
        Ok(())
    }

    /// Unless `is_ready`, sleeps until the other side publishes or `socket` can be read.
    pub fn sleep(
        &mut self,
        socket: Option<&UdpSocket>,
        is_ready: impl FnOnce(&mut Self) -> bool,
    ) -> io::Result<()> {
        self.word(&self.ours, ASLEEP).store(1, SeqCst);
        if !is_ready(self) {
            let mut awaits_bell = true;
            if let Some(socket) = socket {
                let bell = PollFd::new(&self.ours.bell, PollFlags::IN);
                let mut both = [bell, PollFd::new(socket, PollFlags::IN)];
                poll(&mut both, None)?;
                awaits_bell = !both[0].revents().is_empty();
            }
            if awaits_bell {
                let _rings = self.ours.bell.read(&mut [0; 64])?;
            }
        }
        self.word(&self.ours, ASLEEP).store(0, Release);
        Ok(())
    }

    #[inline]
    fn word(&self, part: &Part, word: usize) -> &AtomicU64 {
        self.memory.word(part.offset + word)
    }
}

/// Yields for a short while before a sleep.
pub struct Spin {
    end: Option<Instant>,
    banned_until: Instant,
}

impl Spin {
    pub fn new() -> Self {
        Self {
            end: None,
            banned_until: Instant::now(),
        }
    }

    pub fn restart(&mut self) {
        self.end = None;
    }

    /// Yields, or returns false if it is time to sleep.
    pub fn once_more(&mut self) -> bool {
        let now = Instant::now();
        if now < self.banned_until || now >= *self.end.get_or_insert(now + SPIN) {
            return false;
        }
        std::thread::yield_now();
        if now.elapsed() > SLOW_YIELD {
            self.banned_until = now + SPIN_BAN;
        }
        true
    }
}
