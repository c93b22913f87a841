//! `rds-cli recv`: prints every datagram that it takes.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rds_sock::{Event, MAX_DATAGRAM_BYTES, Name, RdsSocket, Received};
use serde::Serialize;

use super::limits::Limits;
use super::names::Names;
use super::{Globals, say_listening};
use crate::absence::Absence;
use crate::failure::{Failure, Result};
use crate::output::{DatagramPrinter, notice};
use crate::units::parse_duration;
use crate::wait::{self, Interrupt};

/// How long to go on emptying the queue when it is time to stop, if senders keep it filled.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// A long queue goes on in the daemon, which needs a moment to pass the rest along. After this
/// many bytes, an empty socket is believed only once it has stayed so for `REFILL_TIME`.
const LONG_QUEUE_BYTES: usize = 256 << 10;
const REFILL_TIME: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The port to bind, or 0 for any free one
    port: u16,

    /// Stop after N datagrams, and fail if fewer come
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Stop after this long, such as 500ms or 2s
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Print no newline after each datagram
    #[arg(long)]
    raw: bool,

    #[command(flatten)]
    names: Names,

    /// With --json: also print an object for each gap and lost name, in its place among the datagrams
    #[arg(long)]
    events: bool,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    if args.events && !globals.json {
        return Err(Failure::usage("--events needs --json")
            .hint("without it, gaps and lost names are told on standard error"));
    }
    let limits = Limits::start(args.count, args.timeout);
    let socket = globals.bind(args.port)?;
    args.names.take(&socket, limits.deadline)?;
    // No sooner: a signal that is caught does not end the wait for a master.
    let interrupt = Interrupt::catch()?;
    say_listening(&socket);
    socket.set_nonblocking(true)?;
    let mut receiver = Receiver {
        socket: &socket,
        args: &args,
        printer: DatagramPrinter::new(globals.format(), args.raw),
        buffer: vec![0; MAX_DATAGRAM_BYTES],
        limits,
        absence: Absence::default(),
    };
    let outcome = receiver
        .print_until_limit(&interrupt)
        .and_then(|()| receiver.print_queued());
    receiver.printer.flush()?;
    outcome?;

    let addr = socket.local_addr();
    let hint = format!("check that the sender names {addr}, or raise --timeout");
    match receiver.limits.shortfall("datagram", &hint) {
        Some(failure) => Err(receiver.absence.explain(failure)),
        None => Ok(()),
    }
}

struct Receiver<'a> {
    socket: &'a RdsSocket,
    args: &'a Args,
    printer: DatagramPrinter,
    buffer: Vec<u8>,
    limits: Limits,
    absence: Absence,
}

impl Receiver<'_> {
    fn print_until_limit(&mut self, interrupt: &Interrupt) -> Result<()> {
        while self.limits.may_wait(interrupt) {
            if self.print_one()?.is_none() {
                self.printer.flush()?;
                self.absence.observe(self.socket);
                interrupt.sleep_on(self.socket, self.limits.deadline)?;
            }
        }
        Ok(())
    }

    /// What is queued counts as delivered at its sender, and closing would discard it.
    fn print_queued(&mut self) -> Result<()> {
        let limit = Instant::now() + DRAIN_LIMIT;
        let mut printed_bytes = 0;
        let mut refill_by = None;
        while self.limits.wants_more() && Instant::now() < limit {
            if let Some(len) = self.print_one()? {
                printed_bytes += len + 1;
                refill_by = None;
            } else if printed_bytes < LONG_QUEUE_BYTES || wait::has_passed(refill_by) {
                break;
            } else {
                refill_by.get_or_insert_with(|| Instant::now() + REFILL_TIME);
                wait::for_socket(self.socket, refill_by)?;
            }
        }
        Ok(())
    }

    /// Prints the next datagram, if one is queued, and returns its length. Events before it are told.
    fn print_one(&mut self) -> Result<Option<usize>> {
        loop {
            match wait::try_receive(self.socket, &mut self.buffer)? {
                None => return Ok(None),
                Some(Received::Event(event)) => self.tell(event)?,
                Some(Received::Datagram {
                    len, from, group, ..
                }) => {
                    let group = group.map(|mgid| self.args.names.group(mgid));
                    self.printer.print(&self.buffer[..len], from, group)?;
                    self.limits.received += 1;
                    return Ok(Some(len));
                }
            }
        }
    }

    fn tell(&mut self, event: Event) -> Result<()> {
        let news = match event {
            Event::Gap { group, from } => News::Gap {
                group: self.args.names.group(group).to_string(),
                host: Some(from).filter(|&from| from != self.socket.local_addr().ip()),
            },
            Event::ServiceLost(name) => News::ServiceLost { name },
            Event::GroupLost(group) => News::GroupLost {
                group: group.to_string(),
            },
            Event::Missed => News::Missed,
            _ => return Ok(()),
        };
        if self.args.events {
            self.printer.print_json(&news)?;
        }
        // Where both outputs go to one place, the remark keeps its place among the datagrams.
        self.printer.flush()?;
        notice(news);
        Ok(())
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum News {
    /// With no host, any sender's datagrams may be missing.
    Gap {
        group: String,
        host: Option<IpAddr>,
    },
    ServiceLost {
        name: Name,
    },
    GroupLost {
        group: String,
    },
    Missed,
}

impl fmt::Display for News {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gap { group, host } => {
                let host = host.map_or("any host".into(), |host| host.to_string());
                write!(
                    f,
                    "gap in group/{group}: datagrams from {host} may be missing here"
                )
            }
            Self::ServiceLost { name } => {
                write!(
                    f,
                    "lost service/{name}: another socket had the name too, and keeps it, or the daemon would not give it back"
                )
            }
            Self::GroupLost { group } => write!(
                f,
                "lost group/{group}: the daemon lost its state, and would not let this socket join again"
            ),
            Self::Missed => f.write_str("a gap or a lost name may have gone untold here"),
        }
    }
}
