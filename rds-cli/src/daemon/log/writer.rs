//! The daemon's log, written by a thread of its own: a reader that stalls must not stall the daemon.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

/// What may wait to be written. Lines past it are dropped, and counted.
const MAX_WAITING_BYTES: usize = 1 << 20;

/// How long a daemon that is ending waits for its log to be read.
const LAST_LINES_TIME: Duration = Duration::from_secs(1);

/// The way to standard error.
pub static LOG: LogWriter = LogWriter::new();

#[derive(Debug)]
struct Waiting {
    bytes: Vec<u8>,
    dropped_lines: u64,
    /// The thread has taken some, and has yet to write them.
    is_writing: bool,
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.dropped_lines == 0
    }
}

/// Each write is one line, which is queued whole or dropped whole.
#[derive(Debug)]
pub struct LogWriter {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

impl LogWriter {
    const fn new() -> Self {
        Self {
            waiting: Mutex::new(Waiting {
                bytes: Vec::new(),
                dropped_lines: 0,
                is_writing: false,
            }),
            changed: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start(&'static self, mut out: impl Write + Send + 'static) -> io::Result<()> {
        let keep_writing = move || {
            loop {
                // A log that cannot be written has nowhere to say so.
                let _ = out.write_all(&self.take_lines());
            }
        };
        let thread = thread::Builder::new().name("log".into());
        thread.spawn(keep_writing).map(drop)
    }

    fn take_lines(&self) -> Vec<u8> {
        let mut waiting = self.lock();
        waiting.is_writing = false;
        self.changed.notify_all();
        let mut waiting = (self.changed)
            .wait_while(waiting, |waiting| waiting.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        waiting.is_writing = true;
        let mut lines = std::mem::take(&mut waiting.bytes);
        let dropped = std::mem::take(&mut waiting.dropped_lines);
        if dropped > 0 {
            let note = format!("dropped {dropped} log lines: standard error was not being read\n");
            lines.extend(note.as_bytes());
        }
        lines
    }

    /// Waits a moment for all to be written, and returns whether it was.
    pub fn finish(&self) -> bool {
        let is_busy = |waiting: &mut Waiting| waiting.is_writing || !waiting.is_empty();
        (self.changed)
            .wait_timeout_while(self.lock(), LAST_LINES_TIME, is_busy)
            .is_ok_and(|(_waiting, wait)| !wait.timed_out())
    }
}

impl Write for &LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut waiting = self.lock();
        if waiting.dropped_lines > 0 || waiting.bytes.len() + line.len() > MAX_WAITING_BYTES {
            waiting.dropped_lines += 1;
        } else {
            waiting.bytes.extend(line);
        }
        self.changed.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_holds_nobody_up_and_later_learns_what_it_missed() {
        const LINES: usize = 5000;
        static WRITER: LogWriter = LogWriter::new();
        let (reader, pipe) = io::pipe().unwrap();
        WRITER.start(pipe).unwrap();
        let line = "x".repeat(1023) + "\n";
        (0..LINES).for_each(|_| (&WRITER).write_all(line.as_bytes()).unwrap());

        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let (mut kept, mut dropped) = (0, 0);
        while kept + dropped < LINES {
            let next = lines.next().unwrap();
            match next.split(' ').nth(1) {
                Some(count) => dropped += count.parse::<usize>().unwrap(),
                None => kept += usize::from(next == line.trim_end()),
            }
        }
        assert_eq!(kept + dropped, LINES);
        assert!(kept >= 1024 && dropped > 0, "{kept} and {dropped}");
        assert!(WRITER.finish());
    }
}
