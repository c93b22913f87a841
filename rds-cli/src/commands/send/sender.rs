//! Sends datagrams to one destination and learns the fate of each.
//!
//! Whatever it waits for, it keeps reading its socket: reports, so that a refusal ends an endless
//! input, and datagrams, so that a peer that answers is never blocked on us while we are on it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use humantime::format_duration;
use rds_sock::{Error, MAX_DATAGRAM_BYTES, RdsSocket, Report};
use serde::Serialize;

use crate::absence::Absence;
use crate::failure::{Failure, Result};
use crate::output::{DatagramPrinter, notice};
use crate::units::{counted, grouped};
use crate::wait;

/// The longest that one blocking call keeps us from reading the socket.
const SLICE: Duration = Duration::from_millis(100);

/// A wait this long is worth telling the user about.
const PATIENCE: Duration = Duration::from_millis(500);

/// How long after a deadline the daemon gets to say what became of the datagrams.
const VERDICT_GRACE: Duration = Duration::from_secs(2);

/// The JSON result of a send in which everything was delivered.
#[derive(Debug, Serialize)]
pub struct Receipt {
    to: SocketAddr,
    delivered: u64,
    bytes: u64,
}

pub struct Sender {
    socket: RdsSocket,
    destination: SocketAddr,
    timeout: Option<Duration>,
    /// Present while answers are wanted. Otherwise they are discarded.
    printer: Option<DatagramPrinter>,
    buffer: Vec<u8>,
    sent: u64,
    sent_bytes: u64,
    answers: u64,
    failures: Failures,
    output_failure: Option<Failure>,
    /// When the first datagram since the last completed flush was sent.
    unconfirmed_since: Option<Instant>,
    said_waiting: bool,
    absence: Absence,
}

impl Sender {
    pub fn new(
        socket: RdsSocket,
        destination: SocketAddr,
        timeout: Option<Duration>,
        printer: Option<DatagramPrinter>,
    ) -> Result<Self> {
        socket.set_write_timeout(Some(SLICE))?;
        socket.set_time_to_live(timeout)?;
        Ok(Self {
            socket,
            destination,
            timeout,
            printer,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
            sent: 0,
            sent_bytes: 0,
            answers: 0,
            failures: Failures::default(),
            output_failure: None,
            unconfirmed_since: None,
            said_waiting: false,
            absence: Absence::default(),
        })
    }

    /// Sends `datagram`, waiting for room. Fails without sending once anything else has failed.
    pub fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let mut waited = Duration::ZERO;
        while let Err(error) = self.socket.send_to(datagram, self.destination) {
            if !wait::is_transient(&error) {
                // If unread reports were the obstacle, they are the better explanation.
                self.read_socket()?;
                return Err(error.into());
            }
            waited += SLICE;
            self.read_socket()?;
            if self.has_failed() || self.timeout.is_some_and(|timeout| waited >= timeout) {
                return Err(self.timed_out("room to send"));
            }
            if waited >= PATIENCE {
                self.say_waiting();
            }
        }
        self.sent += 1;
        self.sent_bytes += datagram.len() as u64;
        self.unconfirmed_since.get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Waits until `input` is readable. Returns false if something has failed, so that there is
    /// no point in sending more.
    pub fn wait_for_input(&mut self, input: BorrowedFd) -> Result<bool> {
        loop {
            // An input that stays open must not hide a host that is not answering.
            let confirm_at = self.unconfirmed_since.map(|since| since + PATIENCE);
            let confirm_at = confirm_at.filter(|_| !self.said_waiting);
            let is_readable = wait::for_input(input, &self.socket, confirm_at)?;
            if wait::has_passed(confirm_at) && !self.confirm_within(Some(PATIENCE))? {
                self.say_waiting();
            }
            self.read_socket()?;
            if self.absence.has_lasted(self.timeout) && !self.confirm_within(Some(SLICE))? {
                return Ok(false);
            }
            if self.has_failed() || is_readable {
                return Ok(!self.has_failed());
            }
        }
    }

    /// Waits for the fate of every datagram, then for the answers.
    pub fn finish(mut self) -> Result<Receipt> {
        let mut confirmed = self.confirm_within(Some(PATIENCE))?;
        if !confirmed {
            self.say_waiting();
            confirmed = self.confirm_within(self.timeout.map(|timeout| timeout + VERDICT_GRACE))?;
        }
        if !confirmed {
            // Their deadline has passed, so closing need not wait for a daemon to take them.
            self.socket.set_linger(Duration::ZERO)?;
        }
        if self.failures.count > 0 {
            return Err(self.failures.explain(self.sent, self.destination));
        }
        if !confirmed {
            return Err(self.timed_out("delivery"));
        }
        self.wait_for_answers()?;
        match self.output_failure {
            Some(failure) => Err(failure),
            None => Ok(Receipt {
                to: self.destination,
                delivered: self.sent,
                bytes: self.sent_bytes,
            }),
        }
    }

    /// Says whether the fate of every datagram became known within `limit`.
    fn confirm_within(&mut self, limit: Option<Duration>) -> Result<bool> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while self.unconfirmed_since.is_some() && !wait::has_passed(deadline) {
            match self.socket.flush_timeout(SLICE) {
                Ok(()) => self.unconfirmed_since = None,
                Err(Error::Undelivered(reports)) => {
                    reports
                        .into_iter()
                        .for_each(|report| self.failures.add(report));
                }
                Err(error) if wait::is_transient(&error) => {
                    self.read_socket()?;
                    // No verdict can come without a daemon.
                    if self.absence.has_lasted(self.timeout) {
                        break;
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.unconfirmed_since.is_none())
    }

    fn wait_for_answers(&mut self) -> Result<()> {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        while self.printer.is_some() && self.answers < self.sent {
            if wait::has_passed(deadline) {
                let (answers, sent) = (grouped(self.answers), counted(self.sent, "datagram"));
                let failure = self
                    .timed_out("an answer")
                    .caused_by(format!("{sent} delivered, {answers} answered"));
                if self.absence.is_on() {
                    return Err(failure);
                }
                return Err(
                    failure.hint("check that the program on that port answers, or raise --timeout")
                );
            }
            wait::for_socket(&self.socket, deadline)?;
            self.read_socket()?;
        }
        Ok(())
    }

    /// Takes the datagrams and reports that are queued.
    fn read_socket(&mut self) -> Result<()> {
        let mut printed = Ok(());
        while let Some((payload, from)) = wait::try_recv(&self.socket, &mut self.buffer)? {
            if let (Some(printer), Ok(())) = (&mut self.printer, &printed) {
                printed = printer.print(payload, from);
                self.answers += u64::from(from == self.destination);
            }
        }
        if let Some(printer) = &mut self.printer
            && let Err(failure) = printed.and_then(|()| printer.flush())
        {
            self.output_failure = Some(failure);
            self.printer = None;
        }
        while let Some(report) = self.socket.take_report()? {
            self.failures.add(report);
        }
        self.absence.observe(&self.socket);
        Ok(())
    }

    fn has_failed(&self) -> bool {
        self.failures.count > 0 || self.output_failure.is_some()
    }

    fn say_waiting(&mut self) {
        if !self.absence.is_on() && !std::mem::replace(&mut self.said_waiting, true) {
            let limit = match self.timeout {
                Some(timeout) => format!("for up to {}", format_duration(timeout)),
                None => "with no --timeout".into(),
            };
            notice(format_args!(
                "waiting for {} {limit}: its host is not answering, or its reader is behind",
                self.destination
            ));
        }
    }

    fn timed_out(&self, awaited: &str) -> Failure {
        let to = self.destination;
        self.absence.explain(
            Failure::new(format!("timed out waiting for {awaited} ({to})")).hint(format!(
                "`rds-cli ping {}` shows whether the host answers; if so, its reader is behind",
                to.ip()
            )),
        )
    }
}

/// The datagrams that were not delivered: all are counted, and the first few reports kept.
#[derive(Default)]
struct Failures {
    count: u64,
    reports: Vec<Report>,
}

impl Failures {
    const REPORTS_KEPT: usize = 3;

    fn add(&mut self, report: Report) {
        self.count += report.count();
        if self.reports.len() < Self::REPORTS_KEPT {
            self.reports.push(report);
        }
    }

    fn explain(self, sent: u64, destination: SocketAddr) -> Failure {
        let (failed, sent) = (grouped(self.count), counted(sent, "datagram"));
        let headline = Failure::new(format!("{failed} of {sent} to {destination} failed"));
        let failure = self.reports.iter().fold(headline, Failure::caused_by);
        match Error::Undelivered(self.reports).hint() {
            Some(hint) => failure.hint(hint),
            None => failure,
        }
    }
}
