//! One socket in a parent and its forks, as the preload library has it.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rds_sock::{Error, RdsSocket};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::assert_fails;
use crate::support::*;

/// Dropping it is `kill -9`.
struct Fork(Option<Pid>);

impl Fork {
    /// Runs `body` in a child, on the socket as that has inherited it.
    fn with(socket: &RdsSocket, body: impl FnOnce(RdsSocket)) -> Self {
        socket.share().unwrap();
        // SAFETY: the child uses only its own copy of the socket, and the allocator, which the C
        // library makes safe across a fork. It ends before any destructor of the parent's can run.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let outcome = catch_unwind(AssertUnwindSafe(|| body(std::ptr::read(socket))));
                libc::_exit(outcome.is_err().into());
            }
            Self(Pid::from_raw(child))
        }
    }

    #[track_caller]
    fn succeeds(mut self) {
        let (_, status) = waitpid(self.0.take(), WaitOptions::empty())
            .unwrap()
            .unwrap();
        assert_eq!(status.exit_status(), Some(0));
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            kill_process(pid, Signal::KILL).unwrap();
            waitpid(Some(pid), WaitOptions::empty()).unwrap();
        }
    }
}

/// Sends each datagram back behind `name`, until an empty one comes.
fn echo_as(name: u8) -> impl FnOnce(RdsSocket) {
    move |inherited| {
        let (socket, mut buffer) = (inherited.inherit().unwrap(), [name; 9]);
        while let (len @ 1.., from) = socket.recv_from(&mut buffer[1..]).unwrap() {
            send(&socket, &buffer[..=len], from);
        }
    }
}

#[test]
fn parent_and_child_take_turns_within_one_run_and_send_in_one_order() {
    in_own_process(|| {
        let host = Host::killable();
        let (socket, other, third) = (host.bind(7), host.bind(8), host.bind(9));
        host.process().pause();
        for datagram in [b"1", b"2", b"3"] {
            send(&other, datagram, host.at(7));
        }
        host.process().resume();
        flush(&other);
        assert_eq!(recv(&socket), b"1");
        send(&socket, b"a", host.at(8));
        let child = Fork::with(&socket, |inherited| {
            assert_fails!(inherited.recv(&mut [0; 8]), Error::Forked);
            let socket = inherited.inherit().unwrap();
            assert_eq!(recv(&socket), b"2");
            send(&socket, b"b", host.at(8));
            send(&socket, b"elsewhere", host.at(9));
        });
        child.succeeds();
        assert_eq!(recv(&socket), b"3");
        send(&socket, b"c", host.at(8));
        send(&socket, b"again", host.at(9));
        flush(&socket);

        assert_eq!([(); 3].map(|()| recv(&other)), [b"a", b"b", b"c"]);
        assert_eq!([recv(&third), recv(&third)], [&b"elsewhere"[..], b"again"]);
    });
}

#[test]
fn each_datagram_goes_to_one_of_the_processes_through_a_restart_of_the_daemon() {
    const BURSTS: u64 = 200;
    const BURST: u64 = 50;
    in_own_process(|| {
        let mut host = Host::killable();
        let (socket, client) = (host.bind(7), host.bind(8));
        let _children = [1, 2, 3].map(|name| Fork::with(&socket, echo_as(name)));
        let mut answerers = std::collections::BTreeSet::new();
        for burst in 0..BURSTS {
            let numbers = Vec::from_iter(burst * BURST..(burst + 1) * BURST);
            numbers
                .iter()
                .for_each(|n| _ = send(&client, &n.to_be_bytes(), host.at(7)));
            if burst == BURSTS / 2 {
                host.restart();
            }
            let mut answered = Vec::from_iter(numbers.iter().map(|_| {
                let answer = recv(&client);
                answerers.insert(answer[0]);
                u64::from_be_bytes(answer[1..].try_into().unwrap())
            }));
            answered.sort_unstable();
            assert_eq!(answered, numbers);
        }
        assert!(answerers.len() > 1);
    });
}

#[test]
fn the_port_is_held_until_the_last_process_lets_go() {
    in_own_process(|| {
        let host = Host::killable();
        let (socket, client) = (host.bind(7), host.bind(8));
        let (mut gate, opener) = std::io::pipe().unwrap();
        let child = Fork::with(&socket, |inherited| {
            std::io::Read::read_exact(&mut gate, &mut [0]).unwrap();
            echo_as(1)(inherited);
        });
        // The child has not touched it yet.
        socket.close().unwrap();
        assert_fails!(host.try_bind(7), Error::PortInUse { .. });
        send(&client, b"early", host.at(7));
        flush(&client);
        std::io::Write::write_all(&mut &opener, &[0]).unwrap();
        assert_eq!(recv(&client), b"\x01early");
        send(&client, b"", host.at(7));
        child.succeeds();
        eventually(|| host.try_bind(7).ok());
    });
}

#[test]
fn a_child_that_is_killed_in_its_turn_leaves_the_socket_whole() {
    in_own_process(|| {
        let host = Host::killable();
        let (socket, other) = (host.bind(7), host.bind(8));
        send(&other, b"kept", host.at(7));
        let child = Fork::with(&socket, |inherited| {
            let socket = inherited.inherit().unwrap();
            let _ = socket.recv_in_place(|_, from| {
                send(&socket, b"dying", from);
                socket.send_in_place(8, host.at(9), |_| {
                    loop {
                        std::thread::park();
                    }
                })
            });
        });
        assert_eq!(recv(&other), b"dying");
        drop(child);
        assert_eq!(recv(&socket), b"kept");
        assert_reaches(&socket, &other);
    });
}

#[test]
fn both_processes_go_on_when_the_daemons_state_is_lost() {
    in_own_process(|| {
        let mut host = Host::killable();
        let (socket, client) = (host.bind(7), host.bind(8));
        let child = Fork::with(&socket, |inherited| {
            let socket = inherited.inherit().unwrap();
            send(&socket, b"ready", host.at(8));
            assert_eq!(recv(&socket), b"for the child");
            send(&socket, b"from the child", host.at(8));
        });
        assert_eq!(recv(&client), b"ready");
        flush(&socket);
        host.restart_without_state();
        wait_until(|| client.take_report().is_ok() && client.is_attached());
        send(&socket, b"from the parent", host.at(8));
        assert_eq!(recv(&client), b"from the parent");
        send(&client, b"for the child", host.at(7));
        assert_eq!(recv(&client), b"from the child");
        child.succeeds();
    });
}
