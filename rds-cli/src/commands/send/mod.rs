//! `rds-cli send`: from arguments, a file or standard input to datagrams.

mod answers;
mod failures;
mod lines;
mod lookout;
mod sender;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rds_sock::MAX_DATAGRAM_BYTES;

use self::lines::{Lines, TooLong};
use self::sender::Sender;
use super::Globals;
use crate::endpoint::Destination;
use crate::failure::{Context, Failure, Result};
use crate::output::{DatagramPrinter, Format, print_line};
use crate::text;
use crate::units::{bytes, parse_duration};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// HOST:PORT, service/NAME, service/NAME@HOST or group/NAME, where HOST is a name, an IPv4
    /// address or [an IPv6 address]
    dest: Destination,

    /// The datagram [default: one for each line of standard input, without its newline]
    text: Option<OsString>,

    /// Send this file as one datagram; - is standard input
    #[arg(long, value_name = "F", conflicts_with = "text")]
    file: Option<PathBuf>,

    /// The port to send from [default: any free one]
    #[arg(long, value_name = "PORT")]
    from: Option<u16>,

    /// Give up on a datagram after this long, such as 500ms or 2s [default: wait for ever]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Wait for an answer to each datagram, and print it; from a group, the first
    #[arg(long)]
    reply: bool,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let single = match &args.file {
        Some(path) => Some(read_datagram(path)?),
        None => args.text.map(OsString::into_vec),
    };
    let socket = globals.bind(args.from.unwrap_or(0))?;
    let target = args.dest.resolve(&socket)?;
    let format = globals.format();
    let printer = args.reply.then(|| DatagramPrinter::new(format, false));

    let mut sender = Sender::new(
        socket,
        target,
        args.timeout,
        printer,
        globals.socket.clone(),
    )?;
    let fed = match single {
        Some(datagram) => sender.send(&datagram),
        None => send_lines(&mut sender),
    };
    // Bad input does not excuse us from seeing the earlier datagrams through.
    let receipt = match (sender.finish(), fed) {
        (Err(undelivered), Err(unsent)) => Err(undelivered.and_then(unsent)),
        (finished, fed) => fed.and(finished),
    }?;
    match format {
        Format::Json => print_line(text::json(&receipt)),
        Format::Text => Ok(()),
    }
}

fn send_lines(sender: &mut Sender) -> Result<()> {
    const UNREADABLE: &str = "cannot read standard input";
    // `Stdin` has a buffer, which would hide input from `poll`.
    let stdin = io::stdin().as_fd().try_clone_to_owned();
    let stdin = File::from(stdin.context(UNREADABLE)?);
    let mut lines = Lines::new(MAX_DATAGRAM_BYTES);
    while !lines.has_ended() && sender.wait_for_input(stdin.as_fd())? {
        lines.fill(&stdin).context(UNREADABLE)?;
        while let Some(line) = lines.next_line().map_err(line_too_long)? {
            sender.send(line)?;
        }
    }
    Ok(())
}

fn read_datagram(path: &Path) -> Result<Vec<u8>> {
    let read = || -> io::Result<Vec<u8>> {
        let input: Box<dyn Read> = if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut datagram = Vec::new();
        input
            .take(MAX_DATAGRAM_BYTES as u64 + 1)
            .read_to_end(&mut datagram)?;
        Ok(datagram)
    };
    let datagram = read().context(format_args!("cannot read {}", path.display()))?;
    if datagram.len() > MAX_DATAGRAM_BYTES {
        return Err(too_large(path.display())
            .hint("send it in pieces (`split -b 1M`), and join them with `rds-cli recv --raw`"));
    }
    Ok(datagram)
}

fn line_too_long(TooLong { line }: TooLong) -> Failure {
    too_large(format_args!("line {line}"))
        .hint("every line before it was delivered; shorten it, and send again from there")
}

fn too_large(what: impl Display) -> Failure {
    let limit = bytes(MAX_DATAGRAM_BYTES as u64);
    Failure::new(format!("cannot send {what}")).caused_by(format!(
        "it is larger than a datagram, which holds at most {limit} ({MAX_DATAGRAM_BYTES} bytes)"
    ))
}
