//! `rds-cli recv`: prints every datagram that it takes.

use std::time::{Duration, Instant};

use humantime::format_duration;
use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

use super::Globals;
use crate::absence::Absence;
use crate::failure::{Failure, Result};
use crate::output::DatagramPrinter;
use crate::units::{counted, grouped, parse_duration};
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
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let socket = globals.listen(args.port)?;
    let mut receiver = Receiver {
        socket: &socket,
        printer: DatagramPrinter::new(globals.format(), args.raw),
        buffer: vec![0; MAX_DATAGRAM_BYTES],
        wanted: args.count,
        received: 0,
        absence: Absence::default(),
    };
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let outcome = receiver
        .print_until(&interrupt, deadline)
        .and_then(|()| receiver.print_queued());
    receiver.printer.flush()?;
    outcome?;

    let received = receiver.received;
    let Some(wanted) = args.count.filter(|&wanted| received < wanted) else {
        return Ok(());
    };
    let shortfall = Failure::new(format!(
        "received {} of {}",
        grouped(received),
        counted(wanted, "datagram")
    ));
    Err(receiver.absence.explain(match args.timeout {
        Some(timeout) if !interrupt.is_raised() => shortfall
            .caused_by(format!("the timeout of {} ended", format_duration(timeout)))
            .hint(format!(
                "check that the sender names {}, or raise --timeout",
                socket.local_addr()
            )),
        _ => shortfall.caused_by("interrupted"),
    }))
}

struct Receiver<'a> {
    socket: &'a RdsSocket,
    printer: DatagramPrinter,
    buffer: Vec<u8>,
    wanted: Option<u64>,
    received: u64,
    absence: Absence,
}

impl Receiver<'_> {
    fn print_until(&mut self, interrupt: &Interrupt, deadline: Option<Instant>) -> Result<()> {
        while self.wants_more() && !interrupt.is_raised() && !wait::has_passed(deadline) {
            if self.print_one()?.is_none() {
                self.printer.flush()?;
                self.absence.observe(self.socket);
                interrupt.sleep_on(self.socket, deadline)?;
            }
        }
        Ok(())
    }

    /// What is queued counts as delivered at its sender, and closing would discard it.
    fn print_queued(&mut self) -> Result<()> {
        let limit = Instant::now() + DRAIN_LIMIT;
        let mut printed_bytes = 0;
        let mut refill_by = None;
        while self.wants_more() && Instant::now() < limit {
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

    fn wants_more(&self) -> bool {
        Some(self.received) != self.wanted
    }

    /// Prints the next datagram, if one is queued, and returns its length.
    fn print_one(&mut self) -> Result<Option<usize>> {
        let Some((payload, from)) = wait::try_recv(self.socket, &mut self.buffer)? else {
            return Ok(None);
        };
        self.printer.print(payload, from)?;
        self.received += 1;
        Ok(Some(payload.len()))
    }
}
