//! Sends datagrams to one destination and learns the fate of each.
//!
//! Whatever it waits for, it keeps reading its socket: reports, so that a refusal ends an endless
//! input, and datagrams, so that a peer that answers is never blocked on us while we are on it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use humantime::format_duration;
use rds_sock::{Error, MAX_DATAGRAM_BYTES, Mgid, RdsSocket};
use serde::Serialize;

use super::answers::Answers;
use super::failures::Failures;
use super::lookout::Lookout;
use crate::absence::Absence;
use crate::commands::session_trouble;
use crate::endpoint::Target;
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

/// How long a service that has had a holder may be without one, unless there is a timeout.
const MOVING_TIME: Duration = Duration::from_secs(5);

/// The JSON result of a send in which everything was delivered.
#[derive(Debug, Serialize)]
pub struct Receipt {
    to: String,
    delivered: u64,
    bytes: u64,
}

pub struct Sender {
    socket: RdsSocket,
    target: Target,
    /// The path of the daemon's socket, if the user gave one.
    daemon: Option<PathBuf>,
    timeout: Option<Duration>,
    /// Present while answers are wanted. Otherwise they are discarded.
    printer: Option<DatagramPrinter>,
    buffer: Vec<u8>,
    sent: u64,
    sent_bytes: u64,
    answers: Answers,
    failures: Failures,
    output_failure: Option<Failure>,
    /// When the first datagram since the last completed flush was sent.
    unconfirmed_since: Option<Instant>,
    /// The address that the last wait was for. A service may have left it since.
    awaited: Option<SocketAddr>,
    said_waiting: bool,
    lookout: Option<Lookout>,
    absence: Absence,
}

impl Sender {
    pub fn new(
        socket: RdsSocket,
        target: Target,
        timeout: Option<Duration>,
        printer: Option<DatagramPrinter>,
        daemon: Option<PathBuf>,
    ) -> Result<Self> {
        socket.set_write_timeout(Some(SLICE))?;
        // A blocking send that runs out of its slice would start the look-up of a name anew.
        socket.set_nonblocking(!matches!(target, Target::Addr(_)))?;
        socket.set_time_to_live(timeout)?;
        Ok(Self {
            socket,
            answers: Answers::new(&target),
            target,
            daemon,
            timeout,
            printer,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
            sent: 0,
            sent_bytes: 0,
            failures: Failures::default(),
            output_failure: None,
            unconfirmed_since: None,
            awaited: None,
            said_waiting: false,
            lookout: None,
            absence: Absence::default(),
        })
    }

    /// Sends `datagram`, waiting for room and for its destination's name.
    pub fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let mut since = None;
        let id = loop {
            match self.target.send(&self.socket, datagram) {
                Ok(id) => break id,
                Err(error) => self.wait_out(error, *since.get_or_insert_with(Instant::now))?,
            }
        };
        self.lookout.take_if(|_| since.is_some());
        self.answers.expect_from(id.destination());
        self.sent += 1;
        self.sent_bytes += datagram.len() as u64;
        self.unconfirmed_since.get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Fails unless a send that has been giving `error` is worth trying again.
    #[cold]
    fn wait_out(&mut self, error: Error, since: Instant) -> Result<()> {
        // If unread reports were the obstacle, they are the better explanation.
        self.read_socket()?;
        let waited = since.elapsed();
        let is_late = self.timeout.is_some_and(|timeout| waited >= timeout);
        self.awaited = match error {
            Error::Congested(addr) | Error::TimedOut(Some(addr)) => Some(addr),
            Error::UnknownService { .. }
                if self.sent > 0 && waited < self.timeout.unwrap_or(MOVING_TIME) =>
            {
                None
            }
            Error::TooManyReports if !self.has_failed() => return Ok(()),
            _ if wait::is_transient(&error) => None,
            _ => return Err(error.into()),
        };
        let is_named = !matches!(self.target, Target::Addr(_));
        if self.has_failed() {
            // `finish` says what failed.
            return Err(Failure::new("the rest of the input was not sent"));
        }
        if is_late {
            let is_lookup = is_named && self.awaited.is_none();
            return Err(self.timed_out(if is_lookup {
                "the look-up of a name"
            } else {
                "room to send"
            }));
        }
        if waited >= PATIENCE {
            self.say_waiting();
            self.look_out();
        }
        if is_named {
            wait::for_socket(&self.socket, Some(Instant::now() + SLICE))?;
        }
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
                self.look_out_for_host();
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
            self.look_out();
            confirmed = self.confirm_within(self.timeout.map(|timeout| timeout + VERDICT_GRACE))?;
        }
        self.lookout = None;
        if !confirmed {
            // Their deadline has passed, so closing need not wait for a daemon to take them.
            self.socket.set_linger(Duration::ZERO)?;
        }
        if !self.failures.is_empty() {
            if !self.failures.is_fatal() {
                // Those that got the datagrams may answer, but not every answer need come.
                let _ = self.wait_for_answers(self.timeout.or(Some(VERDICT_GRACE)));
            }
            let stuck_at = self.awaited_host().filter(|_| self.failures.has_overdue());
            let failure = self.failures.explain(self.sent, &self.target);
            return Err(match stuck_at {
                Some(host) => session_trouble::explain(failure, self.daemon.as_deref(), host),
                None => failure,
            });
        }
        if !confirmed {
            return Err(self.timed_out("delivery"));
        }
        self.wait_for_answers(self.timeout)?;
        match self.output_failure {
            Some(failure) => Err(failure),
            None => Ok(Receipt {
                to: self.target.to_string(),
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
                        .for_each(|report| self.failures.add(report, &self.target));
                }
                Err(error) if wait::is_transient(&error) => {
                    if let Error::TimedOut(awaited) = error {
                        self.awaited = awaited;
                    }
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

    fn wait_for_answers(&mut self, limit: Option<Duration>) -> Result<()> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while self.printer.is_some() && self.answers.count() < self.sent {
            if wait::has_passed(deadline) {
                let (answers, sent) = (
                    grouped(self.answers.count()),
                    counted(self.sent, "datagram"),
                );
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
            if let (Some(printer), Ok(())) = (&mut self.printer, &printed)
                && self.answers.admit(from)
            {
                printed = printer.print(payload, from, None);
            }
        }
        if let Some(printer) = &mut self.printer
            && let Err(failure) = printed.and_then(|()| printer.flush())
        {
            self.output_failure = Some(failure);
            self.printer = None;
        }
        while let Some(report) = self.socket.take_report()? {
            self.failures.add(report, &self.target);
        }
        self.absence.observe(&self.socket);
        Ok(())
    }

    fn has_failed(&self) -> bool {
        self.failures.is_fatal() || self.output_failure.is_some()
    }

    fn say_waiting(&mut self) {
        if !self.absence.is_on() && !std::mem::replace(&mut self.said_waiting, true) {
            let limit = match self.timeout {
                Some(timeout) => format!("for up to {}", format_duration(timeout)),
                None => "with no --timeout".into(),
            };
            let behind = "is not answering, or its reader is behind";
            let why = match (&self.target, self.awaited) {
                (Target::Addr(_), _) => format!("its host {behind}"),
                (_, None) => "it has not been found yet".into(),
                (_, Some(addr)) if Mgid::at(addr).is_some() => format!("a member's host {behind}"),
                (_, Some(addr)) => format!("the host of {addr} {behind}"),
            };
            notice(format_args!("waiting for {} {limit}: {why}", self.target));
        }
    }

    fn look_out(&mut self) {
        if let (Target::Group(group), None) = (&self.target, &self.lookout) {
            self.lookout = Some(Lookout::for_group(*group, self.daemon.clone()));
        }
        self.look_out_for_host();
    }

    fn look_out_for_host(&mut self) {
        if let (Some(host), None) = (self.awaited_host(), &self.lookout) {
            self.lookout = Some(Lookout::for_host(host, self.daemon.clone()));
        }
    }

    fn awaited_host(&self) -> Option<IpAddr> {
        match self.target {
            Target::Addr(addr) => Some(addr.ip()),
            Target::Service { .. } => self.awaited.map(|addr| addr.ip()),
            Target::Group(_) => None,
        }
    }

    fn timed_out(&self, awaited: &str) -> Failure {
        let to = &self.target;
        let mut hint = to.how_to_check();
        if matches!(to, Target::Addr(_)) || self.awaited.is_some() {
            hint += "; if all is well there, a reader is behind";
        }
        self.absence
            .explain(Failure::new(format!("timed out waiting for {awaited} ({to})")).hint(hint))
    }
}
