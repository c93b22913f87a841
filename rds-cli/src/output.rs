//! Results go to standard output, as text or JSON; remarks go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use rds_sock::Group;
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::text;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints one result at once.
    pub fn print(self, result: &(impl Display + Serialize)) -> Result<()> {
        match self {
            Self::Text => print_line(result),
            Self::Json => print_line(text::json(result)),
        }
    }
}

pub fn print_line(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(Failure::output)
}

/// Writes a line to standard error, in one piece. If that fails there is nobody left to tell.
pub fn notice(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints datagrams through a buffer, which its owner flushes before waiting.
#[derive(Debug)]
pub struct DatagramPrinter {
    out: BufWriter<StdoutLock<'static>>,
    style: Style,
    terminator: &'static [u8],
}

#[derive(Clone, Copy, Debug)]
enum Style {
    Exact,
    Escaped,
    Json,
}

#[derive(Serialize)]
struct JsonDatagram<'a> {
    from: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    bytes: usize,
    #[serde(flatten)]
    payload: JsonPayload<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum JsonPayload<'a> {
    Text(&'a str),
    Base64(String),
}

impl DatagramPrinter {
    /// With `raw`, no newline follows a payload. JSON is always one object a line.
    pub fn new(format: Format, raw: bool) -> Self {
        let stdout = io::stdout().lock();
        let style = match format {
            Format::Json => Style::Json,
            Format::Text if stdout.is_terminal() => Style::Escaped,
            Format::Text => Style::Exact,
        };
        let bare = raw && format == Format::Text;
        Self {
            out: BufWriter::with_capacity(BUFFER_BYTES, stdout),
            style,
            terminator: if bare { b"" } else { b"\n" },
        }
    }

    pub fn print(&mut self, payload: &[u8], from: SocketAddr, group: Option<Group>) -> Result<()> {
        let written = match self.style {
            Style::Exact => self.out.write_all(payload),
            Style::Escaped => write!(self.out, "{}", text::printable_payload(payload)),
            Style::Json => {
                let datagram = JsonDatagram {
                    from,
                    group: group.map(|group| group.to_string()),
                    bytes: payload.len(),
                    payload: match str::from_utf8(payload) {
                        Ok(text) => JsonPayload::Text(text),
                        Err(_) => JsonPayload::Base64(BASE64_STANDARD.encode(payload)),
                    },
                };
                write!(self.out, "{}", text::json(&datagram))
            }
        };
        written
            .and_then(|()| self.out.write_all(self.terminator))
            .map_err(Failure::output)
    }

    /// Prints a line of JSON that is not a datagram, in its place among them.
    pub fn print_json(&mut self, value: &impl Serialize) -> Result<()> {
        writeln!(self.out, "{}", text::json(value)).map_err(Failure::output)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.out.flush().map_err(Failure::output)
    }
}
