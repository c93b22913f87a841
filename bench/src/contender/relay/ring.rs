//! A ring of bytes each way between an application and its pump, and how either waits.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::UdpSocket;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::contender::sys::{Mirror, Words};

/// Holds the longest datagram while its reader looks at it, and the next ones behind it.
pub const CAPACITY: usize = 4 << 20;

// A side's words, of which only the last two share a cache line.
const WRITTEN: usize = 0;
const READ: usize = 16;
/// A sleeper is to be woken once the other side has written, or read, so far. Zero if it is not.
const AWAITS_WRITTEN: usize = 32;
const AWAITS_READ: usize = 33;
const WORDS_LEN: usize = 4096;

const SPIN: Duration = Duration::from_micros(50);
/// A yield this long means that something greedy shares the processor, and sleeping is quicker.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const SPIN_BAN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Side {
    Application,
    Pump,
}

/// What ends a wait: so many bytes to read, or room for so many.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub unread: Option<usize>,
    pub room: Option<usize>,
}

pub struct Rings {
    ours: Part,
    theirs: Part,
    published_read: u64,
}

struct Part {
    words: Words,
    /// The one that this side writes.
    ring: Mirror<CAPACITY>,
    /// A FIFO on which this side sleeps.
    bell: File,
    /// Bytes since the start. The other side's are as last seen.
    written: u64,
    read: u64,
}

impl Part {
    fn open(dir: &Path, side: usize) -> io::Result<Self> {
        let path = |name| dir.join(format!("{name}{side}"));
        let open = |name| File::options().read(true).write(true).open(path(name));
        Ok(Self {
            words: Words::map(&open("words")?)?,
            ring: Mirror::map(&open("ring")?)?,
            bell: open("bell")?,
            written: 0,
            read: 0,
        })
    }

    fn await_positions(&self, written: u64, read: u64) {
        self.words.at(AWAITS_WRITTEN).store(written, SeqCst);
        self.words.at(AWAITS_READ).store(read, SeqCst);
    }
}

impl Rings {
    /// Makes the directory that both sides then open.
    pub fn create(dir: &Path) -> io::Result<()> {
        fs::create_dir(dir)?;
        for side in 0..2 {
            let path = |name| dir.join(format!("{name}{side}"));
            File::create(path("words"))?.set_len(WORDS_LEN as u64)?;
            File::create(path("ring"))?.set_len(CAPACITY as u64)?;
            mkfifoat(CWD, path("bell"), Mode::RWXU)?;
        }
        Ok(())
    }

    pub fn open(dir: &Path, side: Side) -> io::Result<Self> {
        Ok(Self {
            ours: Part::open(dir, side as usize)?,
            theirs: Part::open(dir, 1 - side as usize)?,
            published_read: 0,
        })
    }

    /// What may be written. The other side's word is loaded only if less than `wanted` is known of.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> usize {
        if self.known_room() < wanted {
            self.theirs.read = self.theirs.words.at(READ).load(SeqCst);
        }
        self.known_room()
    }

    /// What may be read, likewise.
    #[inline]
    pub fn unread(&mut self, wanted: usize) -> usize {
        if self.known_unread() < wanted {
            self.theirs.written = self.theirs.words.at(WRITTEN).load(SeqCst);
        }
        self.known_unread()
    }

    #[inline]
    pub fn has(&mut self, Wanted { unread, room }: Wanted) -> bool {
        unread.is_some_and(|len| self.unread(len) >= len)
            || room.is_some_and(|len| self.room(len) >= len)
    }

    #[inline]
    fn known_room(&self) -> usize {
        CAPACITY - (self.ours.written - self.theirs.read) as usize
    }

    #[inline]
    fn known_unread(&self) -> usize {
        (self.theirs.written - self.ours.read) as usize
    }

    /// The start of the [`room`](Self::room), to fill and then [`commit`](Self::commit).
    #[inline]
    pub fn vacant(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.known_room());
        self.ours.ring.span_mut(self.ours.written, len)
    }

    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.ours.written += len as u64;
    }

    /// Lends the start of what is [`unread`](Self::unread).
    #[inline]
    pub fn take(&mut self, len: usize) -> &[u8] {
        assert!(len <= self.known_unread());
        let position = self.ours.read;
        self.ours.read += len as u64;
        self.theirs.ring.span(position, len)
    }

    /// What was taken without the other side being told.
    #[inline]
    pub fn unpublished_room(&self) -> usize {
        (self.ours.read - self.published_read) as usize
    }

    /// Tells the other side what was committed and taken, and wakes it if it waits for that.
    #[inline]
    pub fn publish(&mut self) -> io::Result<()> {
        // These stores precede the loads, as the sleeper's do, and all are in one order: so either
        // it sees the news, or it is seen to sleep.
        let Self { ours, theirs, .. } = self;
        if self.published_read != ours.read {
            self.published_read = ours.read;
            ours.words.at(READ).store(ours.read, SeqCst);
        }
        ours.words.at(WRITTEN).store(ours.written, SeqCst);
        let reached = |word, position| (1..=position).contains(&theirs.words.at(word).load(SeqCst));
        if reached(AWAITS_WRITTEN, ours.written) || reached(AWAITS_READ, ours.read) {
            theirs.await_positions(0, 0);
            theirs.bell.write_all(&[0])?;
        }
        Ok(())
    }

    /// Sleeps until it [`has`](Self::has) what is wanted or `socket` can be read, at the latest.
    pub fn sleep(&mut self, wanted: Wanted, socket: Option<&UdpSocket>) -> io::Result<()> {
        let (written, read) = (self.ours.written, self.ours.read);
        self.ours.await_positions(
            wanted.unread.map_or(0, |len| read + len as u64),
            (wanted.room).map_or(0, |len| written.saturating_sub((CAPACITY - len) as u64)),
        );
        if !self.has(wanted) {
            let mut awaits_bell = true;
            if let Some(socket) = socket {
                let bell = PollFd::new(&self.ours.bell, PollFlags::IN);
                let mut both = [bell, PollFd::new(socket, PollFlags::IN)];
                poll(&mut both, None)?;
                awaits_bell = !both[0].revents().is_empty();
            }
            if awaits_bell {
                let _chimes = self.ours.bell.read(&mut [0; 64])?;
            }
        }
        self.ours.await_positions(0, 0);
        Ok(())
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
