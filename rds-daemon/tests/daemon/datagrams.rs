//! The calls that send and receive.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use rds_sock::{Error, MAX_DATAGRAM_BYTES};
use rustix::process::{Signal, kill_process};

use crate::assert_fails;
use crate::support::*;

#[test]
fn datagrams_of_every_size_arrive_whole_and_in_order_on_this_host_and_another() {
    let (here, there) = (Host::up(), Host::up());
    let sender = here.bind(0);
    let powers = (0..=20).flat_map(|power| [(1 << power) - 1, 1 << power]);
    let sizes: Vec<usize> = powers.chain([MAX_DATAGRAM_BYTES; 9]).collect();
    for receiver in [here.bind(0), there.bind(0)] {
        thread::scope(|scope| {
            scope.spawn(|| {
                for (number, &len) in (0..).zip(&sizes) {
                    let sent = sender.send_to(&payload(number, len), receiver.local_addr());
                    assert_eq!(sent.unwrap(), len);
                }
            });
            let mut buf = vec![0; MAX_DATAGRAM_BYTES];
            for (number, &len) in (0..).zip(&sizes) {
                let received = receiver.recv_from(&mut buf).unwrap();
                assert_eq!(received, (len, sender.local_addr()));
                assert!(buf[..len] == payload(number, len), "{len} bytes differ");
            }
        });
        flush(&sender);
    }
}

#[test]
fn a_datagram_over_the_limit_is_not_sent() {
    let host = Host::up();
    let (socket, len) = (host.bind(7), MAX_DATAGRAM_BYTES + 1);
    assert_fails!(socket.send_to(&vec![0; len], host.at(7)), Error::TooLarge(n) if n == len);
    assert_fails!(
        socket.send_in_place(len, host.at(7), |_| ()),
        Error::TooLarge(_)
    );
    assert_reaches(&socket, &socket);
}

#[test]
fn a_datagram_stays_queued_when_peeked_at_or_too_long_for_the_buffer() {
    let host = Host::up();
    let socket = host.bind(7);
    send(&socket, b"abcde", host.at(7));
    let (short, buf) = (&mut [0; 4], &mut [0; 5]);
    assert_fails!(
        socket.recv(short),
        Error::BufferTooSmall {
            needed: 5,
            capacity: 4
        }
    );
    assert_fails!(socket.peek(short), Error::BufferTooSmall { needed: 5, .. });
    assert_fails!(
        socket.receive(short),
        Error::BufferTooSmall { needed: 5, .. }
    );
    assert_eq!(socket.peek_from(buf).unwrap(), (5, host.at(7)));
    assert_eq!(buf, b"abcde");
    assert_eq!(recv(&socket), b"abcde");
    assert_fails!(socket.try_recv_from(buf), Error::WouldBlock);
}

#[test]
fn connect_sets_where_send_goes_and_filters_nothing() {
    let host = Host::up();
    let (socket, peer, stranger) = (host.bind(0), host.bind(7), host.bind(0));
    assert_fails!(socket.send(b"x"), Error::NotConnected);
    socket.connect(host.at(7).to_string()).unwrap();
    assert_eq!(socket.peer_addr().unwrap(), host.at(7));
    socket.send(b"hello").unwrap();
    assert_eq!(recv(&peer), b"hello");
    assert_reaches(&stranger, &socket);
}

#[test]
fn a_receive_gives_up_after_its_timeout_or_at_once_if_non_blocking() {
    let host = Host::up();
    let socket = host.bind(0);
    socket.set_read_timeout(Some(MOMENT)).unwrap();
    let start = Instant::now();
    assert_fails!(socket.recv(&mut []), Error::TimedOut(None));
    assert!(start.elapsed() >= MOMENT);
    socket.set_nonblocking(true).unwrap();
    assert_fails!(socket.recv(&mut []), Error::WouldBlock);
    assert_fails!(socket.peek(&mut []), Error::WouldBlock);
    assert_fails!(socket.recv_batch(9, |_, _| ()), Error::WouldBlock);
}

#[test]
fn a_batch_keeps_its_order_and_stops_before_a_datagram_that_would_fail() {
    let host = Host::up();
    let (sender, receiver) = (host.bind(0), host.bind(7));
    let batch = [0, 1, 2, MAX_DATAGRAM_BYTES + 1, 4].map(|len| (vec![9; len], host.at(7)));
    assert_eq!(sender.send_batch(&batch).unwrap(), 3);
    assert_fails!(sender.send_batch(&batch[3..]), Error::TooLarge(_));
    flush(&sender);

    let mut lengths = Vec::new();
    for expected in [2, 1] {
        let taken = receiver.recv_batch(2, |payload, _| lengths.push(payload.len()));
        assert_eq!(taken.unwrap(), expected);
    }
    assert_eq!(lengths, [0, 1, 2]);
}

#[test]
fn a_lent_datagram_can_be_answered_in_place() {
    let host = Host::up();
    let (client, server) = (host.bind(0), host.bind(7));
    send(&client, b"abc", host.at(7));
    let answer = |request: &[u8], from| {
        server.send_in_place(3, from, |room| {
            room.copy_from_slice(&request.to_ascii_uppercase())
        })
    };
    server.recv_in_place(answer).unwrap().unwrap();
    assert_eq!(recv(&client), b"ABC");
}

#[test]
fn a_panic_while_filling_a_datagram_sends_nothing_and_spoils_nothing() {
    let host = Host::up();
    let socket = host.bind(7);
    let fill = || socket.send_in_place(8, socket.local_addr(), |_| panic!("as intended"));
    assert!(thread::scope(|scope| scope.spawn(fill).join()).is_err());
    assert_reaches(&socket, &socket);
}

#[test]
fn threads_that_share_a_socket_get_each_datagram_once_and_each_senders_in_order() {
    const THREADS: u8 = 4;
    const EACH: u32 = 2000;
    let (here, there) = (Host::up(), Host::up());
    let (socket, _echo) = (&here.bind(0), Child::echo(&there, 7));
    socket.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    let to = there.at(7);
    let mut all: Vec<_> = thread::scope(|scope| {
        let start_pair = |sender: u8| {
            scope.spawn(move || {
                for number in 0..EACH {
                    send(
                        socket,
                        &[&[sender; 60][..], &number.to_be_bytes()].concat(),
                        to,
                    );
                }
                flush(socket);
            });
            scope.spawn(|| (0..EACH).map(|_| recv(socket)).collect::<Vec<_>>())
        };
        let readers: Vec<_> = (0..THREADS).map(start_pair).collect();
        let seen = readers.into_iter().map(|reader| reader.join().unwrap());
        seen.inspect(|seen| {
            assert!((0..THREADS).all(|sender| seen.iter().filter(|d| d[0] == sender).is_sorted()));
        })
        .flatten()
        .collect()
    });
    all.sort();
    all.dedup();
    assert_eq!(all.len(), usize::from(THREADS) * EACH as usize);
}

#[test]
fn a_datagram_to_port_zero_is_answered_by_the_daemon() {
    let (here, there) = (Host::up(), Host::up());
    let socket = here.bind(0);
    for host in [&here, &there] {
        send(&socket, b"", host.at(0));
        assert_eq!(socket.recv_from(&mut []).unwrap(), (0, host.at(0)));
    }
}

#[test]
fn a_destination_that_is_not_one_reachable_host_is_an_error_of_the_send() {
    let host = Host::up();
    let socket = host.bind(0);
    assert_fails!(socket.send_to(b"", "no port"), Error::Unresolved { .. });
    assert_fails!(socket.connect("255.255.255.255:7"), Error::NotAHost(_));
    assert_fails!(socket.connect("[::1]:7"), Error::AddressFamily { .. });
}

#[test]
fn a_signal_handler_interrupts_a_timed_receive_with_or_without_a_daemon() {
    in_own_process(|| {
        let mut host = Host::killable();
        let socket = host.bind(7);
        signal_hook::flag::register(libc::SIGUSR1, Arc::default()).unwrap();
        let interrupt = || {
            thread::scope(|scope| {
                let (tell, told) = mpsc::channel();
                let socket = &socket;
                let reader = blocked(scope, move || {
                    tell.send(rustix::thread::gettid()).unwrap();
                    socket.recv(&mut [])
                });
                // Given a thread's id, `kill` signals the process, and prefers that thread.
                let thread = told.recv().unwrap();
                wait_until(|| reader.is_finished() || kill_process(thread, Signal::USR1).is_err());
                assert_fails!(reader.join().unwrap(), Error::Interrupted);
            })
        };
        interrupt();
        host.restart_around(|_| interrupt());
        assert_reaches(&socket, &socket);
    });
}
