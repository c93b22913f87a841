//! Cuts a byte stream into lines, in bounded memory, with one `read` at a time.

use std::io::{self, Read};

/// Small enough that a refusal is noticed soon, large enough that reads cost nothing per line.
const READ_BYTES: usize = 16 << 10;

/// A line, counted from 1, is longer than the limit.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong {
    pub line: u64,
}

#[derive(Debug)]
pub struct Lines {
    max_line_bytes: usize,
    buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// No newline lies between `start` and here.
    searched: usize,
    returned: u64,
    ended: bool,
}

impl Lines {
    pub fn new(max_line_bytes: usize) -> Self {
        Self {
            max_line_bytes,
            buffer: Vec::new(),
            start: 0,
            searched: 0,
            returned: 0,
            ended: false,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Reads once, so it does not block on an input that polled readable.
    pub fn fill(&mut self, mut input: impl Read) -> io::Result<()> {
        self.buffer.drain(..self.start);
        self.searched -= self.start;
        self.start = 0;

        let mut chunk = [0; READ_BYTES];
        match input.read(&mut chunk) {
            Ok(0) => self.ended = true,
            Ok(len) => self.buffer.extend_from_slice(&chunk[..len]),
            Err(error) => match error.kind() {
                io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock => {}
                _ => return Err(error),
            },
        }
        Ok(())
    }

    /// The next whole line that has been read, without its newline. The last needs none.
    pub fn next_line(&mut self) -> Result<Option<&[u8]>, TooLong> {
        let unsearched = &self.buffer[self.searched..];
        let newline = unsearched.iter().position(|&byte| byte == b'\n');
        let end = self.searched + newline.unwrap_or(unsearched.len());
        let line = &self.buffer[self.start..end];
        if line.len() > self.max_line_bytes {
            return Err(TooLong {
                line: self.returned + 1,
            });
        }
        self.searched = end + usize::from(newline.is_some());
        if newline.is_none() && (!self.ended || line.is_empty()) {
            return Ok(None);
        }
        self.start = self.searched;
        self.returned += 1;
        Ok(Some(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines of `input` when it arrives `step` bytes at a time, with a limit of 4 bytes.
    fn split(mut input: &[u8], step: u64) -> Result<Vec<Vec<u8>>, TooLong> {
        let (mut lines, mut found) = (Lines::new(4), Vec::new());
        while !lines.has_ended() {
            lines.fill(input.by_ref().take(step)).unwrap();
            while let Some(line) = lines.next_line()? {
                found.push(line.to_vec());
            }
        }
        Ok(found)
    }

    #[test]
    fn lines_are_the_same_however_the_input_is_cut() {
        let expected: [&[u8]; 5] = [b"four", b"", b"\0\xff\r", b"", b"last"];
        for step in 1..20 {
            assert_eq!(split(b"four\n\n\0\xff\r\n\nlast", step).unwrap(), expected);
            assert_eq!(
                split(b"four\n\n\0\xff\r\n\nlast\n", step).unwrap(),
                expected
            );
        }
    }

    #[test]
    fn empty_input_has_no_line() {
        assert_eq!(split(b"", 1), Ok(vec![]));
    }

    #[test]
    fn long_line_is_refused_with_or_without_its_newline() {
        for step in 1..10 {
            assert_eq!(split(b"a\nfive!\nb\n", step), Err(TooLong { line: 2 }));
            assert_eq!(split(b"a\nfive!", step), Err(TooLong { line: 2 }));
        }
    }
}
