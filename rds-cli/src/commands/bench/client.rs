//! The sending end of a benchmark. It measures what an application gets: default settings, and
//! one `send_to` and one `recv_from` for each datagram.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use humantime::format_duration;
use rds_sock::{Error, MAX_DATAGRAM_BYTES, RdsSocket};

use super::control::{Control, Count};
use super::measurement::Measurement;
use super::payload::{self, Payload};
use crate::absence::Absence;
use crate::endpoint::Target;
use crate::failure::{Failure, Result};
use crate::units::{counted, grouped};
use crate::wait::{self, Interrupt};

/// A call that blocks looks up this often, for a refusal or a signal.
const SLICE: Duration = Duration::from_millis(100);

/// A server that is silent for this long is taken to be gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// A stream reads the clock after about this many bytes, and never for every datagram.
const BURST_BYTES: usize = 256 << 10;

pub struct Client<'a> {
    socket: &'a RdsSocket,
    server: Target,
    /// The servers that have taken up the run, and not yet sent their count.
    counting: Vec<SocketAddr>,
    interrupt: &'a Interrupt,
    buffer: Vec<u8>,
    absence: Absence,
    odometer: Arc<AtomicU64>,
}

impl<'a> Client<'a> {
    pub fn new(socket: &'a RdsSocket, server: Target, interrupt: &'a Interrupt) -> Result<Self> {
        socket.set_read_timeout(Some(SLICE))?;
        socket.set_write_timeout(Some(SLICE))?;
        // What is queued when a run is abandoned would only disturb the next.
        socket.set_linger(Duration::ZERO)?;
        Ok(Self {
            socket,
            server,
            counting: Vec::new(),
            interrupt,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
            absence: Absence::default(),
            odometer: Arc::default(),
        })
    }

    /// How many the present run has sent. It is written between bursts and between round trips.
    pub(super) fn odometer(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.odometer)
    }

    /// Sends as fast as the server takes them.
    pub fn stream(&mut self, size: usize, duration: Duration) -> Result<Measurement> {
        let burst = (BURST_BYTES / size.max(64)).max(4) as u64;
        let mut payload = Payload::new(size);
        self.start(size, false)?;
        let end = Instant::now() + duration;
        let mut sent = 0;
        while sent == 0 || Instant::now() < end {
            for sequence in sent..sent + burst {
                self.send(payload.numbered(sequence))?;
            }
            sent += burst;
            self.odometer.store(sent, Ordering::Relaxed);
            self.absence.observe(self.socket);
            self.check()?;
        }
        Ok(Measurement::new(size, self.finish(sent)?, None))
    }

    /// Sends one at a time, and times each echo.
    pub fn pingpong(&mut self, size: usize, duration: Duration) -> Result<Measurement> {
        let mut nanos = Histogram::new_with_max(2 * SILENCE_LIMIT.as_nanos() as u64, 3)
            .expect("the bounds are constant and valid");
        let mut payload = Payload::new(size);
        self.start(size, true)?;
        let end = Instant::now() + duration;
        loop {
            let sequence = nanos.len();
            let datagram = payload.numbered(sequence);
            let sent_at = Instant::now();
            self.send(datagram)?;
            let (echo, _) = self.recv()?;
            let now = Instant::now();
            if !payload::is_intact(echo, size, sequence) {
                return Err(Failure::new(format!(
                    "echo {sequence} is not what was sent"
                )));
            }
            nanos.saturating_record((now - sent_at).as_nanos() as u64);
            self.odometer.store(nanos.len(), Ordering::Relaxed);
            self.absence.observe(self.socket);
            self.interrupt.check()?;
            if now >= end {
                return Ok(Measurement::new(
                    size,
                    self.finish(nanos.len())?,
                    Some(&nanos),
                ));
            }
        }
    }

    /// The exchange also opens the session, which keeps the handshake out of the figures.
    fn start(&mut self, size: usize, echo: bool) -> Result<()> {
        self.send(&Control::Start { size, echo }.encode())?;
        match self.recv_control()? {
            (Some(Control::Ready), server) => self.counting = vec![server],
            (_, other) => return Err(self.not_a_server(other)),
        }
        Ok(())
    }

    fn not_a_server(&self, other: SocketAddr) -> Failure {
        Failure::new(format!("{other} answers, but not as a benchmark server"))
            .hint(self.how_to_serve())
    }

    fn how_to_serve(&self) -> String {
        match self.server {
            Target::Addr(addr) => {
                format!("run `rds-cli bench serve {}` on {}", addr.port(), addr.ip())
            }
            _ => "run `rds-cli bench serve 0 --group NAME` on each member".into(),
        }
    }

    /// Checks every server's count, and returns the slowest's.
    fn finish(&mut self, sent: u64) -> Result<Count> {
        self.send(&Control::Finish.encode())?;
        let mut slowest = Count::default();
        while !self.counting.is_empty() {
            match self.recv_control()? {
                // The run began when the first member of a group was ready.
                (Some(Control::Ready), member) => self.counting.push(member),
                (Some(Control::Counted(count)), server) => {
                    check_count(count, sent, server)?;
                    self.counting.retain(|&other| other != server);
                    slowest = std::cmp::max_by_key(slowest, count, |count| count.elapsed);
                }
                (_, other) => return Err(self.not_a_server(other)),
            }
        }
        Ok(slowest)
    }

    fn recv_control(&mut self) -> Result<(Option<Control>, SocketAddr)> {
        let (datagram, from) = self.recv()?;
        Ok((Control::decode(datagram), from))
    }

    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let mut waited = Duration::ZERO;
        while let Err(error) = self.server.send(self.socket, datagram) {
            self.keep_waiting(error, &mut waited)?;
        }
        Ok(())
    }

    fn recv(&mut self) -> Result<(&[u8], SocketAddr)> {
        let mut waited = Duration::ZERO;
        loop {
            match self.socket.recv_from(&mut self.buffer) {
                Ok((_, stranger)) if matches!(self.server, Target::Addr(addr) if addr != stranger) =>
                    {}
                Ok((len, from)) => return Ok((&self.buffer[..len], from)),
                Err(error) => self.keep_waiting(error, &mut waited)?,
            }
        }
    }

    /// Fails unless the call that gave `error` is worth making again.
    #[cold]
    fn keep_waiting(&mut self, error: Error, waited: &mut Duration) -> Result<()> {
        self.check()?;
        if !wait::is_transient(&error) {
            return Err(error.into());
        }
        // The server is not to blame for the time that our own daemon is away.
        if !self.absence.observe(self.socket) {
            *waited += SLICE;
        }
        if *waited < SILENCE_LIMIT {
            return Ok(());
        }
        let (server, limit) = (&self.server, format_duration(SILENCE_LIMIT));
        Err(
            Failure::new(format!("{server} has been silent for {limit}"))
                .hint(server.how_to_check()),
        )
    }

    /// Fails on a signal, or on a datagram that was not delivered.
    fn check(&self) -> Result<()> {
        self.interrupt.check()?;
        match self.socket.take_report()? {
            Some(report) => Err(match report.member() {
                Some(member) => {
                    Failure::new(format!("{member} in {}: {}", self.server, report.fate()))
                        .hint(self.server.how_to_check())
                }
                None => Failure::new(report).hint(self.how_to_serve()),
            }),
            None => Ok(()),
        }
    }
}

fn check_count(count: Count, sent: u64, server: SocketAddr) -> Result<()> {
    if count.received == sent && count.wrong == 0 {
        return Ok(());
    }
    Err(Failure::new(format!(
        "the stream did not arrive as it was sent, at {server}"
    ))
    .caused_by(format!(
        "of {}, the server received {}, and found {} damaged or out of place",
        counted(sent, "datagram"),
        grouped(count.received),
        grouped(count.wrong)
    )))
}
