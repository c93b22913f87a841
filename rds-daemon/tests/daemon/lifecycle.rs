//! Binding, closing and forking, and what a socket costs its process.

use std::time::Duration;

use rds_sock::{Error, RdsSocket};

use crate::assert_fails;
use crate::support::*;

fn entries(dir: &str) -> usize {
    std::fs::read_dir(dir).unwrap().count()
}

#[test]
fn port_zero_gives_each_socket_a_port_and_an_id_of_its_own() {
    let host = Host::up();
    let (first, second) = (host.bind(0), host.bind(0));
    assert_eq!(first.local_addr().ip(), host.ip());
    assert!(first.local_addr().port() >= 32_768);
    assert_ne!(first.local_addr(), second.local_addr());
    assert_ne!(first.id(), second.id());
}

#[test]
fn a_bind_that_fails_says_why() {
    let mut host = Host::down();
    let error = host.try_bind(7).unwrap_err().to_string();
    assert!(
        error.contains("rds.sock") && error.contains("start `rdsd`"),
        "{error}"
    );

    host.start();
    let _holder = host.bind(7);
    assert_fails!(host.try_bind(1), Error::PortReserved);
    assert_fails!(
        host.try_bind(7),
        Error::PortInUse { addr, pid, program }
            if addr == host.at(7) && pid == std::process::id() && !program.is_empty()
    );
}

#[test]
fn dropping_a_socket_frees_its_port_at_once_and_its_datagrams_precede_the_next_owners() {
    let (here, mut there) = (Host::up(), Host::up());
    let receiver = there.bind(7);
    there.restart_around(|there| {
        for owner in 0..20 {
            let sender = here.bind(9);
            for number in owner * 50..(owner + 1) * 50 {
                send(&sender, &payload(number, 1000), there.at(7));
            }
        }
    });
    for number in 0..1000 {
        assert!(
            recv(&receiver) == payload(number, 1000),
            "datagram {number}"
        );
    }
}

#[test]
fn closing_discards_and_counts_what_was_not_read() {
    let host = Host::up();
    let (sender, receiver) = (host.bind(0), host.bind(7));
    for _ in 0..3 {
        send(&sender, b"for the first owner", host.at(7));
    }
    flush(&sender);
    recv(&receiver);
    receiver.close().unwrap();
    assert_eq!(host.counter("datagrams_discarded_unread"), 2);
    assert_reaches(&sender, &host.bind(7));
}

#[test]
fn an_option_out_of_range_is_refused_and_changes_nothing() {
    let host = Host::up();
    let socket = host.bind(0);
    for bytes in [SMALLEST_BUFFER - 1, (64 << 20) + 1] {
        assert_fails!(socket.set_send_buffer_size(bytes), Error::InvalidOption(_));
        assert_fails!(socket.set_recv_buffer_size(bytes), Error::InvalidOption(_));
    }
    assert_fails!(socket.set_linger(Duration::MAX), Error::InvalidOption(_));
    assert_eq!(socket.send_buffer_size().unwrap(), 4 << 20);
    assert_eq!(socket.recv_buffer_size().unwrap(), 4 << 20);
    assert_eq!(socket.linger(), Duration::from_secs(60));
}

#[test]
#[allow(unsafe_code)]
fn after_a_fork_a_socket_fails_in_the_child_and_is_whole_in_the_parent() {
    fn every_call_fails(socket: RdsSocket) -> bool {
        let to = socket.local_addr();
        let errors = [
            socket.send_to(b"x", to).err(),
            socket.recv(&mut [0; 64]).err(),
            socket.flush().err(),
            socket.cancel_sent_to(to).err(),
            socket.watch_all_peers(true).err(),
            socket.take_event().err(),
            socket.take_report().err(),
            socket.take_room().err(),
            socket.close().err(),
        ];
        errors
            .iter()
            .all(|error| matches!(error, Some(Error::Forked)))
    }

    in_own_process(|| {
        let host = Host::killable();
        let socket = host.bind(7);
        send(&socket, b"for the parent", host.at(7));
        flush(&socket);
        // SAFETY: the only other thread is the harness's, which waits for this one holding no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let failed = !every_call_fails(socket);
            // SAFETY: it ends the child before the destructors of the parent's daemon can run.
            unsafe { libc::_exit(failed.into()) };
        }
        let child = rustix::process::Pid::from_raw(child);
        let ended = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
        assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
        assert_eq!(recv(&socket), b"for the parent");
        assert_reaches(&socket, &socket);
    });
}

#[test]
fn a_socket_starts_no_thread_and_leaks_no_descriptor_here_or_in_the_daemon() {
    in_own_process(|| {
        let mut host = Host::killable();
        let (threads, descriptors) = (entries("/proc/self/task"), entries("/proc/self/fd"));
        let socket = host.bind(7);
        for restart in [Host::restart, Host::restart_without_state, Host::restart] {
            restart(&mut host);
            assert_reaches(&socket, &socket);
            assert_eq!(entries("/proc/self/fd"), descriptors + 5);
            assert_eq!(entries("/proc/self/task"), threads);
        }

        let daemons = format!("/proc/{}/fd", host.process().pid().as_raw_pid());
        let with_one_socket = entries(&daemons);
        for _ in 0..20 {
            assert_reaches(&host.bind(0), &socket);
            assert_fails!(host.try_bind(7), Error::PortInUse { .. });
        }
        drop(socket);
        assert_eq!(entries("/proc/self/fd"), descriptors);
        wait_until(|| entries(&daemons) < with_one_socket);
        wait_until(|| {
            std::fs::read_dir(host.state_dir().join("owners"))
                .unwrap()
                .count()
                == 0
        });
    });
}
