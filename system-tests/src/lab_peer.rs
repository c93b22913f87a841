//! A socket of the guest's kernel, held by `lab/rds-peer.py`.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};

use crate::stream::BODIES;
use crate::{Lab, Node, PATIENCE, Process, assert_same_bytes};

/// Who sends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opener {
    Daemon,
    Kernel,
}

#[derive(Debug)]
pub struct KernelSocket {
    process: Process,
    pub addr: SocketAddr,
    /// Creating this file stops a sender, and starts a receiver.
    cue: PathBuf,
}

impl KernelSocket {
    /// Sends a stream as a `Source` does with `Sizes::Exactly(size)`, until `finish`.
    pub fn sending(lab: &Lab, node: &Node, to: SocketAddr, size: usize, pause: Duration) -> Self {
        let action = format!("send {size} --pause {} --until CUE", pause.as_secs_f64());
        Self::start(lab, node, to.port(), &action)
    }

    /// Like `sending`, with no pause, and with sends that fail rather than wait.
    pub fn sending_nonblocking(lab: &Lab, node: &Node, to: SocketAddr, size: usize) -> Self {
        let action = format!("send {size} --nonblocking --until CUE");
        Self::start(lab, node, to.port(), &action)
    }

    /// Checks a stream as a `Sink` does.
    pub fn receiving(lab: &Lab, node: &Node, from: SocketAddr, size: usize) -> Self {
        let action = format!("receive {size} --after CUE");
        let socket = Self::start(lab, node, from.port(), &action);
        socket.give_cue();
        socket
    }

    /// Like `receiving`, with a buffer of that size, but reads nothing until `finish`.
    pub fn not_reading(
        lab: &Lab,
        node: &Node,
        from: SocketAddr,
        size: usize,
        buffer_bytes: usize,
    ) -> Self {
        let action = format!("--receive-buffer {buffer_bytes} receive {size} --after CUE");
        Self::start(lab, node, from.port(), &action)
    }

    /// Pings `node`, and returns how many answers came.
    #[track_caller]
    pub fn ping(lab: &Lab, node: &Node, count: u64) -> u64 {
        Self::start(lab, node, 0, &format!("ping {count}")).finish()
    }

    /// Has `socket` and a new socket of the kernel send each other one datagram of each size.
    /// Both check every byte, the order and the sender.
    #[track_caller]
    pub fn exchange(lab: &Lab, node: &Node, socket: &RdsSocket, opener: Opener, sizes: &[usize]) {
        let list: String = sizes.iter().map(|size| format!(" {size}")).collect();
        let action = match opener {
            Opener::Daemon => format!("exchange{list}"),
            Opener::Kernel => format!("exchange{list} --first"),
        };
        let mut kernel = Self::start(lab, node, socket.local_addr().port(), &action);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        let send_all = || {
            for &size in sizes {
                socket.send_to(&BODIES[..size], kernel.addr).unwrap();
            }
            socket.flush_timeout(PATIENCE).unwrap();
        };
        if opener == Opener::Daemon {
            send_all();
        }
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        for &size in sizes {
            let (len, from) = socket.recv_from(&mut buffer).unwrap();
            assert_eq!(from, kernel.addr);
            assert_same_bytes(&buffer[..len], &BODIES[BODIES.len() - size..]);
        }
        if opener == Opener::Kernel {
            send_all();
        }
        assert_eq!(kernel.finish(), sizes.len() as u64);
    }

    /// Returns once it is bound. `CUE` in `action` stands for its cue's file.
    fn start(lab: &Lab, node: &Node, remote_port: u16, action: &str) -> Self {
        let (guest, port, remote) = (Lab::guest_addr(node), lab.unused_port(), node.addr());
        let cue = format!("cue-{port}");
        let args = format!(
            "-I -S rds-peer.py --bodies bodies --local {guest} {port} \
             --remote {remote} {remote_port} {}",
            action.replace("CUE", &cue)
        );
        let mut command = lab.guest_command("/usr/bin/python3");
        let mut process = Process::spawn(command.args(args.split(' ')));
        process.wait_for_stdout("bound ");
        Self {
            process,
            addr: SocketAddr::new(guest, port),
            cue: lab.share().join(cue),
        }
    }

    /// How many datagrams it has `sent` or `received`, or how often it got `enobufs`. The first
    /// two lag a little.
    pub fn count(&self, word: &str) -> u64 {
        last_told(&self.process, word).unwrap_or(0)
    }

    /// Waits until `count(word)` has grown by `more`.
    #[track_caller]
    pub fn advance(&mut self, word: &str, more: u64) {
        let total = self.count(word) + more;
        self.process.wait_until(&format!("{word} {total}"), |peer| {
            last_told(peer, word) >= Some(total)
        });
    }

    /// Ends a sender's stream, or reads a receiver's to its end, and returns its length. The
    /// socket stays open until dropped, since closing it would cancel what is on its way.
    #[track_caller]
    pub fn finish(&mut self) -> u64 {
        self.give_cue();
        self.process
            .wait_until("done", |peer| last_told(peer, "done").is_some());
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
