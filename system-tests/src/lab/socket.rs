//! Sockets in a guest, each held by an `rds-peer`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use rds_sock::RdsSocket;

use super::{Guest, SITE};
use crate::{PATIENCE, Process, Turn, exchange};

/// What serves a guest's socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stack {
    RdsTcp,
    RdsRdma,
    /// The daemon with this Unix socket.
    Daemon(String),
}

/// An address in a guest, at which a test can open sockets.
#[derive(Clone, Debug)]
pub struct Station {
    pub guest: Guest,
    pub addr: IpAddr,
    stack: Stack,
}

impl Station {
    pub(super) fn new(guest: Guest, addr: IpAddr, stack: Stack) -> Self {
        Self { guest, addr, stack }
    }

    /// Sends a stream as a `Source` does with `Sizes::Exactly(size)`, until `finish`.
    pub fn sending(&self, to: SocketAddr, size: usize, pause: Duration) -> GuestSocket {
        self.start(self.unused_port(), to, &send_action(size, pause))
    }

    /// Like `sending`, with no pause, and with sends that fail rather than wait.
    pub fn sending_nonblocking(&self, to: SocketAddr, size: usize) -> GuestSocket {
        self.start(self.unused_port(), to, &format!("send-nonblocking {size}"))
    }

    /// Checks a stream as a `Sink` does.
    pub fn receiving(&self, from: SocketAddr, size: usize) -> GuestSocket {
        let socket = self.start(self.unused_port(), from, &format!("receive {size}"));
        socket.give_cue();
        socket
    }

    /// Like `receiving`, with a buffer of that size, but reads nothing until `finish`.
    pub fn not_reading(&self, from: SocketAddr, size: usize, buffer_bytes: usize) -> GuestSocket {
        let action = format!("--receive-buffer {buffer_bytes} receive {size}");
        self.start(self.unused_port(), from, &action)
    }

    /// The sender and the receiver of a stream to another guest.
    pub fn stream_to(&self, other: &Self, size: usize, pause: Duration) -> [GuestSocket; 2] {
        let local = self.unused_port();
        let receiver = other.receiving(local, size);
        let sender = self.start(local, receiver.addr, &send_action(size, pause));
        [sender, receiver]
    }

    /// Pings `host`, and returns how many answers came.
    #[track_caller]
    pub fn ping(&self, host: IpAddr, count: u64) -> u64 {
        let action = format!("ping {count}");
        self.start(self.unused_port(), (host, 0).into(), &action)
            .finish()
    }

    /// Has the kernel ask `host` for an RDMA WRITE that it must refuse, which fails both queue pairs.
    pub fn write_to_unoffered_memory(&self, host: IpAddr) -> GuestSocket {
        let to = (host, SITE.unused_port()).into();
        self.start(self.unused_port(), to, "bad-write")
    }

    /// Has `socket`, in its `turn`, and a new socket here send each other a datagram of each size.
    #[track_caller]
    pub fn exchange(&self, socket: &RdsSocket, turn: Turn, sizes: &[usize]) {
        let action = exchange_action(turn.other(), sizes);
        let mut peer = self.start(self.unused_port(), socket.local_addr(), &action);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        exchange(socket, peer.addr, turn, sizes);
        socket.flush_timeout(PATIENCE).unwrap();
        assert_eq!(peer.finish(), sizes.len() as u64);
    }

    /// The same with another guest, which answers.
    #[track_caller]
    pub fn exchange_with(&self, other: &Self, sizes: &[usize]) {
        let (ours, theirs) = (self.unused_port(), other.unused_port());
        let mut second = other.start(theirs, ours, &exchange_action(Turn::Second, sizes));
        let mut first = self.start(ours, theirs, &exchange_action(Turn::First, sizes));
        assert_eq!([second.finish(), first.finish()], [sizes.len() as u64; 2]);
    }

    fn unused_port(&self) -> SocketAddr {
        SocketAddr::new(self.addr, SITE.unused_port())
    }

    /// Returns once it is bound.
    fn start(&self, addr: SocketAddr, remote: SocketAddr, action: &str) -> GuestSocket {
        let stack = match &self.stack {
            Stack::RdsTcp => "rds_tcp",
            Stack::RdsRdma => "rds_rdma",
            Stack::Daemon(socket) => socket,
        };
        let cue = format!("cue-{}", addr.port());
        let args = format!("{stack} {addr} {remote} /run/share/{cue} {action}");
        let mut process = Process::spawn(self.guest.command(peer_program()).args(args.split(' ')));
        process.wait_for_stdout("bound ");
        GuestSocket {
            process,
            addr,
            cue: SITE.share.join(cue),
        }
    }
}

fn send_action(size: usize, pause: Duration) -> String {
    format!("send {size} {}", pause.as_micros())
}

fn exchange_action(turn: Turn, sizes: &[usize]) -> String {
    let list: String = sizes.iter().map(|size| format!(" {size}")).collect();
    format!("exchange {turn:?}{list}").to_lowercase()
}

/// Cargo builds it with this crate's tests, which run from `deps` beside it.
fn peer_program() -> PathBuf {
    let test = env::current_exe().unwrap();
    test.ancestors().nth(2).unwrap().join("rds-peer")
}

#[derive(Debug)]
pub struct GuestSocket {
    process: Process,
    pub addr: SocketAddr,
    /// Creating this file stops a sender, and starts a receiver.
    cue: PathBuf,
}

impl GuestSocket {
    /// How many datagrams it has `sent` or `received`, or how often it got `enobufs`. The first
    /// two lag a little.
    pub fn count(&self, word: &str) -> u64 {
        last_told(&self.process, word).unwrap_or(0)
    }

    /// Waits until `count(word)` has grown by `more`.
    #[track_caller]
    pub fn advance(&mut self, word: &str, more: u64) {
        self.reach(word, self.count(word) + more);
    }

    /// Waits until `count(word)` is at least `total`, for as long as it keeps growing.
    #[track_caller]
    pub fn reach(&mut self, word: &str, total: u64) {
        while let count = self.count(word)
            && count < total
        {
            self.process
                .wait_until(&format!("{word} {total}, after {count}"), |peer| {
                    last_told(peer, word) > Some(count)
                });
        }
    }

    /// Ends a sender's stream, or reads a receiver's to its end, and returns its length. The
    /// socket stays open until dropped, since closing it would cancel what is on its way.
    #[track_caller]
    pub fn finish(&mut self) -> u64 {
        self.give_cue();
        // On a slow path, draining may take longer than any one wait.
        while last_told(&self.process, "done").is_none() {
            let told = self.process.stdout().len();
            self.process.wait_until("done", |peer| {
                peer.stdout().len() > told || last_told(peer, "done").is_some()
            });
        }
        self.count("done")
    }

    fn give_cue(&self) {
        fs::write(&self.cue, "").unwrap();
    }
}

fn last_told(peer: &Process, word: &str) -> Option<u64> {
    let output = String::from_utf8(peer.stdout()).unwrap();
    output.split_inclusive('\n').rev().find_map(|line| {
        let number = line.strip_prefix(word)?.strip_suffix('\n')?;
        number.trim_start().parse().ok()
    })
}
