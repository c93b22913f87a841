//! The sending end of a benchmark. It measures what an application gets: default settings, and
//! one `send_to` and one `recv_from` for each datagram.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use humantime::format_duration;
use rds_sock::{Error, MAX_DATAGRAM_BYTES, RdsSocket};

use super::control::{Control, Count};
use super::measurement::Measurement;
use super::payload::{self, Payload};
use crate::absence::Absence;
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
    server: SocketAddr,
    interrupt: &'a Interrupt,
    buffer: Vec<u8>,
    absence: Absence,
}

impl<'a> Client<'a> {
    pub fn new(
        socket: &'a RdsSocket,
        server: SocketAddr,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        socket.set_read_timeout(Some(SLICE))?;
        socket.set_write_timeout(Some(SLICE))?;
        // What is queued when a run is abandoned would only disturb the next.
        socket.set_linger(Duration::ZERO)?;
        Ok(Self {
            socket,
            server,
            interrupt,
            buffer: vec![0; MAX_DATAGRAM_BYTES],
            absence: Absence::default(),
        })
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
            let echo = self.recv()?;
            let now = Instant::now();
            if !payload::is_intact(echo, size, sequence) {
                return Err(Failure::new(format!(
                    "echo {sequence} is not what was sent"
                )));
            }
            nanos.saturating_record((now - sent_at).as_nanos() as u64);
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
        if self.ask(Control::Start { size, echo })? != Some(Control::Ready) {
            let error = format!("{} answers, but not as a benchmark server", self.server);
            return Err(Failure::new(error).hint(self.how_to_serve()));
        }
        Ok(())
    }

    fn how_to_serve(&self) -> String {
        let (host, port) = (self.server.ip(), self.server.port());
        format!("run `rds-cli bench serve {port}` on {host}")
    }

    fn finish(&mut self, sent: u64) -> Result<Count> {
        let Some(Control::Counted(count)) = self.ask(Control::Finish)? else {
            return Err(Failure::new(format!(
                "{} did not send its count",
                self.server
            )));
        };
        if count.received != sent || count.wrong != 0 {
            return Err(
                Failure::new("the stream did not arrive as it was sent").caused_by(format!(
                    "of {}, the server received {}, and found {} damaged or out of place",
                    counted(sent, "datagram"),
                    grouped(count.received),
                    grouped(count.wrong)
                )),
            );
        }
        Ok(count)
    }

    fn ask(&mut self, request: Control) -> Result<Option<Control>> {
        self.send(&request.encode())?;
        self.recv().map(Control::decode)
    }

    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let mut waited = Duration::ZERO;
        while let Err(error) = self.socket.send_to(datagram, self.server) {
            self.keep_waiting(error, &mut waited)?;
        }
        Ok(())
    }

    fn recv(&mut self) -> Result<&[u8]> {
        let mut waited = Duration::ZERO;
        loop {
            match self.socket.recv_from(&mut self.buffer) {
                Ok((len, from)) if from == self.server => return Ok(&self.buffer[..len]),
                Ok(_stranger) => {}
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
        let (server, limit) = (self.server, format_duration(SILENCE_LIMIT));
        Err(
            Failure::new(format!("{server} has been silent for {limit}")).hint(format!(
                "`rds-cli ping {}` shows whether its host answers",
                server.ip()
            )),
        )
    }

    /// Fails on a signal, or on a datagram that was not delivered.
    fn check(&self) -> Result<()> {
        self.interrupt.check()?;
        match self.socket.take_report()? {
            Some(report) => Err(Failure::new(report).hint(self.how_to_serve())),
            None => Ok(()),
        }
    }
}
