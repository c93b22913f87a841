//! Streams that run while a test does its worst, and whose every byte is checked.
//!
//! Each end is a thread in plain blocking calls, and any error fails the test. A datagram is made
//! from its sequence number, so one that is lost, repeated, torn or out of place is not the one
//! due. An empty datagram ends a stream.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rds_sock::{Error, MAX_DATAGRAM_BYTES, RdsSocket};

use crate::{Node, assert_same_bytes, eventually, noise, wait_until};

const SEQUENCE_BYTES: usize = 8;
/// A prime, so that neighbouring datagrams differ throughout.
const BODY_OFFSETS: usize = 65_521;
pub(crate) static BODIES: LazyLock<Vec<u8>> =
    LazyLock::new(|| noise(MAX_DATAGRAM_BYTES + BODY_OFFSETS));

/// The lengths of a stream's datagrams, each at least 8 bytes.
#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    Exactly(usize),
    UpTo(usize),
}

impl Sizes {
    /// Makes `datagram` the one with this sequence number.
    pub fn write(self, sequence: u64, datagram: &mut Vec<u8>) {
        let len = match self {
            Self::Exactly(len) => len,
            Self::UpTo(most) => fastrand::Rng::with_seed(sequence).usize(SEQUENCE_BYTES..=most),
        };
        datagram.clear();
        datagram.extend(sequence.to_le_bytes());
        datagram.extend(&BODIES[sequence as usize % BODY_OFFSETS..][SEQUENCE_BYTES..len]);
    }
}

/// What a test and one of its threads share.
#[derive(Debug, Default)]
struct Controls {
    datagrams: AtomicU64,
    /// Ends a source, and keeps a sink from reading.
    stopped: AtomicBool,
    pause_micros: AtomicU64,
}

impl Controls {
    fn count_datagram(&self) {
        self.datagrams.fetch_add(1, SeqCst);
        match self.pause_micros.load(SeqCst) {
            0 => {}
            micros => thread::sleep(Duration::from_micros(micros)),
        }
    }
}

#[derive(Debug)]
struct Worker {
    controls: Arc<Controls>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn spawn(controls: Controls, work: impl FnOnce(&Controls) + Send + 'static) -> Self {
        let controls = Arc::new(controls);
        let shared = Arc::clone(&controls);
        let thread = thread::spawn(move || work(&shared));
        Self { controls, thread }
    }

    /// Fails at once if the thread has, so that no wait goes on in vain.
    fn datagrams(&self) -> u64 {
        assert!(!self.thread.is_finished(), "a stream failed: see above");
        self.controls.datagrams.load(SeqCst)
    }

    fn set_pause(&self, pause: Duration) {
        self.controls
            .pause_micros
            .store(pause.as_micros() as u64, SeqCst);
    }

    #[track_caller]
    fn finish(self) -> u64 {
        // On a slow path, draining may take longer than any one wait.
        while !self.thread.is_finished() {
            let before = self.controls.datagrams.load(SeqCst);
            wait_until("the stream moves or ends", || {
                self.thread.is_finished() || self.controls.datagrams.load(SeqCst) > before
            });
        }
        assert!(self.thread.join().is_ok(), "a stream failed: see above");
        self.controls.datagrams.load(SeqCst)
    }
}

/// Sends until it is told to stop.
#[derive(Debug)]
pub struct Source(Worker);

impl Source {
    pub fn start(socket: RdsSocket, to: SocketAddr, sizes: Sizes) -> Self {
        Self::start_paced(socket, to, sizes, Duration::ZERO)
    }

    /// Like `start`, with a pause after each datagram.
    pub fn start_paced(socket: RdsSocket, to: SocketAddr, sizes: Sizes, pause: Duration) -> Self {
        let controls = Controls {
            pause_micros: (pause.as_micros() as u64).into(),
            ..Controls::default()
        };
        Self(Worker::spawn(controls, move |controls| {
            let mut datagram = Vec::new();
            for sequence in (0..).take_while(|_| !controls.stopped.load(SeqCst)) {
                sizes.write(sequence, &mut datagram);
                socket.send_to(&datagram, to).unwrap();
                controls.count_datagram();
            }
            socket.send_to(&[], to).unwrap();
            socket.flush().unwrap();
            socket.close().unwrap();
        }))
    }

    pub fn sent(&self) -> u64 {
        self.0.datagrams()
    }

    /// Sends no more after the datagram in hand.
    pub fn stop(&self) {
        self.0.controls.stopped.store(true, SeqCst);
    }

    /// Stops, waits until all is delivered, and returns how many it sent.
    #[track_caller]
    pub fn finish(self) -> u64 {
        self.stop();
        self.0.finish()
    }
}

/// Checks the streams of one or more sources.
#[derive(Debug)]
pub struct Sink {
    worker: Worker,
    pub addr: SocketAddr,
}

impl Sink {
    /// It reads nothing until `resume`.
    pub fn stopped(socket: RdsSocket, sizes: Sizes, sources: usize) -> Self {
        let addr = socket.local_addr();
        let controls = Controls {
            stopped: true.into(),
            ..Controls::default()
        };
        let worker = Worker::spawn(controls, move |controls| {
            while controls.stopped.load(SeqCst) {
                thread::park();
            }
            check_streams(&socket, sizes, sources, controls);
        });
        Self { worker, addr }
    }

    pub fn resume(&self) {
        self.worker.controls.stopped.store(false, SeqCst);
        self.worker.thread.thread().unpark();
    }

    /// Makes it pause after each datagram.
    pub fn slow_down(&self, pause: Duration) {
        self.worker.set_pause(pause);
    }

    pub fn received(&self) -> u64 {
        self.worker.datagrams()
    }

    /// Reads to the end of every stream, and returns how many datagrams they had.
    #[track_caller]
    pub fn finish(self) -> u64 {
        self.slow_down(Duration::ZERO);
        self.resume();
        self.worker.finish()
    }
}

fn check_streams(socket: &RdsSocket, sizes: Sizes, mut sources: usize, controls: &Controls) {
    let (mut buffer, mut expected) = (vec![0; MAX_DATAGRAM_BYTES], Vec::new());
    let mut next_sequence = HashMap::new();
    while sources > 0 {
        let (len, from) = socket.recv_from(&mut buffer).unwrap();
        let Some(sequence) = buffer[..len].first_chunk().copied().map(u64::from_le_bytes) else {
            assert_eq!(len, 0, "a stump of a datagram from {from}");
            sources -= 1;
            continue;
        };
        let due = next_sequence.entry(from).or_insert(0);
        assert_eq!(sequence, *due, "out of sequence from {from}");
        *due += 1;
        sizes.write(sequence, &mut expected);
        if buffer[..len] != expected {
            assert_same_bytes(&buffer[..len], &expected);
        }
        controls.count_datagram();
    }
    let extra = socket.try_recv_from(&mut buffer);
    assert!(
        matches!(extra, Err(Error::WouldBlock)),
        "{extra:?} after the end"
    );
}

/// One source and its sink.
#[derive(Debug)]
pub struct Stream {
    pub source: Source,
    pub sink: Sink,
}

impl Stream {
    /// As fast as it goes, with the default buffers.
    pub fn start(from: &Node, to: &Node, sizes: Sizes) -> Self {
        Self::start_paced(from, to, sizes, Duration::ZERO)
    }

    /// With a pause after each datagram.
    pub fn start_paced(from: &Node, to: &Node, sizes: Sizes, pause: Duration) -> Self {
        let sink = Sink::stopped(to.bind(), sizes, 1);
        sink.resume();
        let source = Source::start_paced(from.bind(), sink.addr, sizes, pause);
        Self { source, sink }
    }

    /// With both buffers of that size.
    pub fn with_buffers(from: &Node, to: &Node, sizes: Sizes, buffer_bytes: usize) -> Self {
        let stream = Self::unread(from, to, sizes, buffer_bytes);
        stream.sink.resume();
        stream
    }

    /// Like `with_buffers`, but the sink is stopped.
    pub fn unread(from: &Node, to: &Node, sizes: Sizes, buffer_bytes: usize) -> Self {
        let (sender, receiver) = (from.bind(), to.bind());
        sender.set_send_buffer_size(buffer_bytes).unwrap();
        receiver.set_recv_buffer_size(buffer_bytes).unwrap();
        let sink = Sink::stopped(receiver, sizes, 1);
        let source = Source::start(sender, sink.addr, sizes);
        Self { source, sink }
    }

    /// Waits until `count` more datagrams have arrived, and says how long that took.
    #[track_caller]
    pub fn advance(&self, count: u64) -> Duration {
        self.wait_for_total(self.sink.received() + count)
    }

    /// Waits for a datagram that is not sent yet, so that nothing queued can pass for progress.
    #[track_caller]
    pub fn wait_for_fresh_datagram(&self) -> Duration {
        // One more may be sent already, and not yet counted.
        self.wait_for_total(self.source.sent() + 2)
    }

    #[track_caller]
    fn wait_for_total(&self, total: u64) -> Duration {
        let start = Instant::now();
        let arrived = eventually(|| self.source.sent().min(self.sink.received()) >= total);
        let (sent, received, to) = (self.source.sent(), self.sink.received(), self.sink.addr);
        assert!(
            arrived,
            "the stream to {to} is stuck short of {total}: {sent} sent, {received} received"
        );
        start.elapsed()
    }

    /// Ends it, checks that all arrived, and returns how many that was.
    #[track_caller]
    pub fn finish(self) -> u64 {
        self.source.stop();
        let received = self.sink.finish();
        assert_eq!(self.source.finish(), received);
        received
    }
}
