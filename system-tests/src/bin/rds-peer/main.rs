//! An application for the tests to run in a guest of the kernel lab, on the kernel's `AF_RDS` or on
//! a daemon there.
//!
//! It tells its progress on standard output, as lines of a word and a number, and panics at the
//! first wrong datagram. A test steers it by creating a file, since a guest's commands have no input.

mod kernel;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};
use rds_sock::RdsSocket;
use system_tests::{Datagrams, Sizes, Turn, assert_same_bytes, exchange};

use crate::kernel::{KernelSocket, RDS_TRANS_IB, RDS_TRANS_TCP};

/// Output and file look-ups are too slow in a guest to do for each datagram.
const POLL_TIME: Duration = Duration::from_millis(40);

#[derive(Debug, Parser)]
struct Args {
    /// rds_tcp, rds_rdma, or the path of a daemon's socket
    stack: String,
    local: SocketAddr,
    remote: SocketAddr,
    /// The file that stops a sender, and starts a receiver
    cue: PathBuf,
    #[arg(long, default_value_t = 8 << 20)]
    receive_buffer: usize,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Send empty datagrams, and expect one back for each
    Ping { count: u64 },
    /// Send a datagram of each size, and expect one
    Exchange { turn: Turn, sizes: Vec<usize> },
    /// Send numbered datagrams, then an empty one
    Send { size: usize, pause_micros: u64 },
    /// The same with no pause and no waiting, and count each ENOBUFS
    SendNonblocking { size: usize },
    /// Check numbered datagrams, up to an empty one
    Receive { size: usize },
    /// Ask for an RDMA WRITE that the peer must refuse
    BadWrite,
}

enum Socket {
    Kernel(KernelSocket),
    Daemon(Box<RdsSocket>),
}

impl Socket {
    fn bind(args: &Args) -> Self {
        let kernel = |kind| Self::Kernel(KernelSocket::bind(args.local, kind, args.receive_buffer));
        match args.stack.as_str() {
            "rds_tcp" => kernel(RDS_TRANS_TCP),
            "rds_rdma" => kernel(RDS_TRANS_IB),
            path => {
                let socket = RdsSocket::bind_at(path, args.local.port()).unwrap();
                socket.set_recv_buffer_size(args.receive_buffer).unwrap();
                Self::Daemon(socket.into())
            }
        }
    }

    fn datagrams(&self) -> &dyn Datagrams {
        match self {
            Self::Kernel(socket) => socket,
            Self::Daemon(socket) => &**socket,
        }
    }

    fn kernel(&self) -> &KernelSocket {
        match self {
            Self::Kernel(socket) => socket,
            Self::Daemon(_) => panic!("only the kernel's sockets can do that"),
        }
    }
}

/// True at first, and then once in each `POLL_TIME`.
fn ticker() -> impl FnMut() -> bool {
    let mut due = Instant::now();
    move || {
        let now = Instant::now();
        let is_due = now >= due;
        if is_due {
            due = now + POLL_TIME;
        }
        is_due
    }
}

/// Offers each datagram to `send` until it is taken, and stops at the cue.
fn send_stream(size: usize, cue: &Path, mut send: impl FnMut(&[u8]) -> bool) -> u64 {
    let (mut is_due, mut datagram, mut sent) = (ticker(), Vec::new(), 0);
    loop {
        if is_due() {
            println!("sent {sent}");
            if cue.exists() {
                return sent;
            }
        }
        Sizes::Exactly(size).write(sent, &mut datagram);
        sent += u64::from(send(&datagram));
    }
}

fn send_nonblocking(socket: &KernelSocket, args: &Args, size: usize) -> u64 {
    let mut refusals = 0;
    send_stream(size, &args.cue, |datagram| {
        let Err(error) = socket.try_send(datagram, args.remote) else {
            return true;
        };
        if error.raw_os_error() == Some(libc::ENOBUFS) {
            refusals += 1;
            println!("enobufs {refusals}");
        } else {
            assert_eq!(error.raw_os_error(), Some(libc::EAGAIN), "{error}");
        }
        thread::sleep(POLL_TIME);
        false
    })
}

fn receive_stream(socket: &dyn Datagrams, args: &Args, size: usize) -> u64 {
    while !args.cue.exists() {
        thread::sleep(POLL_TIME);
    }
    let (mut buffer, mut expected) = (vec![0; size + 1], Vec::new());
    let (mut is_due, mut received) = (ticker(), 0);
    loop {
        let datagram = socket.expect_from(args.remote, &mut buffer);
        if datagram.is_empty() {
            return received;
        }
        let sequence = datagram.first_chunk().copied().map(u64::from_le_bytes);
        assert_eq!(sequence, Some(received), "out of sequence");
        Sizes::Exactly(size).write(received, &mut expected);
        assert_same_bytes(datagram, &expected);
        received += 1;
        if is_due() {
            println!("received {received}");
        }
    }
}

/// Returns how many datagrams it took.
fn act(bound: &Socket, args: &Args) -> u64 {
    let (socket, remote) = (bound.datagrams(), args.remote);
    let end_stream = |sent| {
        socket.send_datagram(&[], remote);
        sent
    };
    match args.action {
        Action::Ping { count } => {
            for _ in 0..count {
                socket.send_datagram(&[], remote);
                assert_same_bytes(socket.expect_from(remote, &mut [0]), &[]);
            }
            count
        }
        Action::Exchange { turn, ref sizes } => {
            exchange(socket, remote, turn, sizes);
            sizes.len() as u64
        }
        Action::Send { size, pause_micros } => {
            end_stream(send_stream(size, &args.cue, |datagram| {
                socket.send_datagram(datagram, remote);
                thread::sleep(Duration::from_micros(pause_micros));
                true
            }))
        }
        Action::SendNonblocking { size } => {
            end_stream(send_nonblocking(bound.kernel(), args, size))
        }
        Action::Receive { size } => receive_stream(socket, args, size),
        Action::BadWrite => {
            bound.kernel().write_to_unoffered_memory(remote);
            1
        }
    }
}

fn main() {
    let args = Args::parse();
    let socket = Socket::bind(&args);
    println!("bound {}", args.local.port());
    let count = act(&socket, &args);
    if let Socket::Daemon(socket) = &socket {
        socket.flush().unwrap();
    }
    println!("done {count}");
    // Closing would cancel what is not acknowledged yet, and the kernel has no flush.
    loop {
        thread::park();
    }
}
