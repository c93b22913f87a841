//! Writing the log from a thread of its own: a reader that stalls must not stall the daemon.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use crate::limits::MAX_WAITING_LOG_BYTES;

/// How long a daemon that is ending waits for its log to be read.
const LAST_LINES_TIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Waiting {
    lines: Vec<Vec<u8>>,
    bytes: usize,
    dropped_lines: u64,
    /// The thread has taken some, and has yet to write them.
    is_writing: bool,
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.dropped_lines == 0
    }
}

#[derive(Debug)]
pub struct LogWriter {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

impl LogWriter {
    pub const fn new() -> Self {
        Self {
            waiting: Mutex::new(Waiting {
                lines: Vec::new(),
                bytes: 0,
                dropped_lines: 0,
                is_writing: false,
            }),
            changed: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The thread gives each line to `write`. `tell_dropped` may queue one more.
    pub fn start(
        &'static self,
        mut write: impl FnMut(&[u8]) + Send + 'static,
        tell_dropped: fn(u64),
    ) -> io::Result<()> {
        let keep_writing = move || {
            loop {
                let (lines, dropped) = self.take_lines();
                if dropped > 0 {
                    tell_dropped(dropped);
                }
                lines.iter().for_each(|line| write(line));
            }
        };
        let thread = thread::Builder::new().name("log".into());
        thread.spawn(keep_writing).map(drop)
    }

    /// The line is queued whole, or dropped whole.
    pub fn queue(&self, line: Vec<u8>) {
        let mut waiting = self.lock();
        if waiting.dropped_lines > 0 || waiting.bytes + line.len() > MAX_WAITING_LOG_BYTES {
            waiting.dropped_lines += 1;
        } else {
            waiting.bytes += line.len();
            waiting.lines.push(line);
        }
        self.changed.notify_all();
    }

    /// Also says how many were dropped after them.
    fn take_lines(&self) -> (Vec<Vec<u8>>, u64) {
        let mut waiting = self.lock();
        waiting.is_writing = false;
        self.changed.notify_all();
        let mut waiting = (self.changed)
            .wait_while(waiting, |waiting| waiting.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        (waiting.is_writing, waiting.bytes) = (true, 0);
        let dropped = mem::take(&mut waiting.dropped_lines);
        (mem::take(&mut waiting.lines), dropped)
    }

    /// Waits a moment for all to be written, and returns whether it was.
    pub fn finish(&self) -> bool {
        let is_busy = |waiting: &mut Waiting| waiting.is_writing || !waiting.is_empty();
        (self.changed)
            .wait_timeout_while(self.lock(), LAST_LINES_TIME, is_busy)
            .is_ok_and(|(_waiting, wait)| !wait.timed_out())
    }
}

/// Each write is one line.
impl Write for &LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.queue(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stalled_reader_holds_nobody_up_and_later_learns_what_it_missed() {
        const LINES: u64 = 5000;
        static WRITER: LogWriter = LogWriter::new();
        static DROPPED: AtomicU64 = AtomicU64::new(0);
        let (pipe, reader) = mpsc::sync_channel(0);
        let write = move |line: &[u8]| pipe.send(line.len()).unwrap();
        (WRITER.start(write, |lines| _ = DROPPED.fetch_add(lines, SeqCst))).unwrap();
        (0..LINES).for_each(|_| WRITER.queue(vec![b'x'; 1024]));

        let mut kept = 0;
        while kept + DROPPED.load(SeqCst) < LINES {
            kept += u64::from(reader.recv_timeout(Duration::from_millis(1)) == Ok(1024));
        }
        assert_eq!(kept + DROPPED.load(SeqCst), LINES);
        assert!((1024..=2048).contains(&kept), "{kept}");
        assert!(WRITER.finish());
    }
}
