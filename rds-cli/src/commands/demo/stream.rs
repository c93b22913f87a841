//! A stream that runs beside a fault: two threads in plain blocking calls, which know nothing of it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rds_sock::{Error, RdsSocket};

use crate::commands::bench::payload::{Payload, is_intact};
use crate::failure::{Failure, Result};

pub const DATAGRAM_BYTES: usize = 1024;

/// Small, so that little is left to drain when the stream is told to stop.
const SEND_BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
struct Progress {
    sent: AtomicU64,
    received: AtomicU64,
    stopping: AtomicBool,
}

/// If it is dropped unfinished, its threads end with the process.
#[derive(Debug)]
pub struct Stream {
    progress: Arc<Progress>,
    sender: JoinHandle<Result<()>>,
    receiver: JoinHandle<Result<Duration>>,
}

impl Stream {
    /// `to` is the address at which `sender` reaches `receiver`.
    pub fn start(sender: RdsSocket, receiver: RdsSocket, to: SocketAddr) -> Self {
        let progress = Arc::<Progress>::default();
        let [for_sender, for_receiver] = [&progress; 2].map(Arc::clone);
        Self {
            progress,
            sender: thread::spawn(move || send(&sender, to, &for_sender)),
            receiver: thread::spawn(move || receive(&receiver, &for_receiver)),
        }
    }

    pub fn sent(&self) -> u64 {
        self.progress.sent.load(SeqCst)
    }

    pub fn received(&self) -> u64 {
        self.progress.received.load(SeqCst)
    }

    pub fn stop(&self) {
        self.progress.stopping.store(true, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.sender.is_finished()
    }

    /// For a stream that has ended: how many datagrams it had, and the longest gap between two.
    pub fn finish(self) -> Result<(u64, Duration)> {
        let sent = self.sender.join().expect("the sender does not panic");
        // A receiver that failed has closed its port, which explains the sender's failure too.
        let longest_pause = match sent {
            Err(failure) if !self.receiver.is_finished() => return Err(failure),
            _ => self.receiver.join().expect("the receiver does not panic")?,
        };
        sent?;
        let [sent, received] =
            [&self.progress.sent, &self.progress.received].map(|count| count.load(SeqCst));
        if sent != received {
            return Err(Failure::new(format!(
                "{received} of {sent} datagrams arrived"
            )));
        }
        Ok((received, longest_pause))
    }
}

/// An empty datagram ends the stream.
fn send(socket: &RdsSocket, to: SocketAddr, progress: &Progress) -> Result<()> {
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    let mut payload = Payload::new(DATAGRAM_BYTES);
    for sequence in (0..).take_while(|_| !progress.stopping.load(SeqCst)) {
        despite_signals(|| socket.send_to(payload.numbered(sequence), to))?;
        progress.sent.store(sequence + 1, SeqCst);
    }
    despite_signals(|| socket.send_to(&[], to))?;
    despite_signals(|| socket.flush())
}

fn receive(socket: &RdsSocket, progress: &Progress) -> Result<Duration> {
    let mut buffer = [0; DATAGRAM_BYTES];
    let (mut last_arrival, mut longest_pause) = (None, Duration::ZERO);
    for sequence in 0.. {
        let len = despite_signals(|| socket.recv(&mut buffer))?;
        if len == 0 {
            break;
        }
        if !is_intact(&buffer[..len], DATAGRAM_BYTES, sequence) {
            return Err(Failure::new(format!(
                "datagram {sequence} is not what was sent"
            )));
        }
        let now = Instant::now();
        longest_pause = longest_pause.max(now - last_arrival.replace(now).unwrap_or(now));
        progress.received.store(sequence + 1, SeqCst);
    }
    Ok(longest_pause)
}

/// Signals are the main thread's business, but may land on any.
fn despite_signals<T>(mut call: impl FnMut() -> rds_sock::Result<T>) -> Result<T> {
    loop {
        match call() {
            Err(Error::Interrupted) => {}
            outcome => return Ok(outcome?),
        }
    }
}
