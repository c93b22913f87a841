//! The descriptor that applications poll.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rds_sock::{Error, RdsSocket};

use crate::assert_fails;
use crate::support::*;

/// It may be readable for nothing, but only until a call that finds nothing.
#[track_caller]
fn assert_falls_quiet(socket: &RdsSocket, poller: &Poller) {
    for _ in 0..5 {
        assert_fails!(socket.try_recv_from(&mut []), Error::WouldBlock);
        if !poller.wakes_within(MOMENT) {
            return;
        }
    }
    panic!("the descriptor keeps waking its poller for nothing");
}

#[test]
fn the_descriptor_is_readable_for_as_long_as_a_datagram_a_report_or_an_event_waits() {
    let host = Host::up();
    let (socket, peer) = (host.bind(7), host.bind(8));
    let poller = Poller::new(&socket, Trigger::Level);
    assert_falls_quiet(&socket, &poller);

    peer.send_batch(&[(b"", host.at(7)); 3]).unwrap();
    flush(&peer);
    poller.sleep();
    for _ in 0..3 {
        assert!(is_readable(&socket));
        recv(&socket);
    }
    assert_falls_quiet(&socket, &poller);

    send(&socket, b"", host.at(9));
    host.await_counter("datagrams_refused", 1);
    assert_fails!(socket.recv(&mut []), Error::WouldBlock);
    assert!(is_readable(&socket));
    assert!(socket.take_report().unwrap().is_some());
    assert_falls_quiet(&socket, &poller);

    socket.watch_socket(host.at(8), peer.id()).unwrap();
    drop(peer);
    poller.sleep();
    send(&socket, b"", host.at(7));
    flush(&socket);
    recv(&socket);
    assert!(is_readable(&socket));
    assert!(socket.take_event().unwrap().is_some());
    assert_falls_quiet(&socket, &poller);
}

#[test]
fn a_datagram_that_came_before_the_descriptor_was_asked_for_makes_it_readable() {
    let host = Host::up();
    let socket = host.bind(7);
    send(&socket, b"early", host.at(7));
    flush(&socket);
    assert!(is_readable(&socket));
}

#[test]
fn an_edge_triggered_poller_is_not_woken_again_by_what_it_leaves_unread() {
    let (host, dead) = (Host::up(), Host::down());
    let (socket, gone) = (host.bind(7), host.bind(8).id());
    socket.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    socket.watch_socket(host.at(8), gone).unwrap();
    send(&socket, b"refused", host.at(9));
    send(&socket, &[0; SMALLEST_BUFFER], dead.at(7));
    host.await_counter("datagrams_refused", 1);
    let poller = Poller::new(&socket, Trigger::Edge);
    assert_fails!(socket.send_to(b"", dead.at(7)), Error::Congested(_));
    assert_falls_quiet(&socket, &poller);
}

/// Each datagram fills both buffers. The stream goes on until both ends have slept `rounds` times.
fn fill_and_drain(from: &Host, to: &Host, trigger: Trigger, rounds: u64) {
    let (sender, reader) = (from.bind(0), to.bind(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    reader.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    let reader_rounds = AtomicU64::new(0);
    thread::scope(|scope| {
        let reading = scope.spawn(|| {
            let poller = Poller::new(&reader, trigger);
            let (mut received, mut wakes) = (0, 0);
            loop {
                let (len, sleeps) = poller.drive(|| reader.recv_in_place(|bytes, _| bytes.len()));
                if len == 0 {
                    return (received, wakes);
                }
                reader_rounds.fetch_add(sleeps.min(1), Relaxed);
                (received, wakes) = (received + 1, wakes + sleeps);
            }
        });
        let (poller, to) = (Poller::new(&sender, trigger), reader.local_addr());
        let (mut sent, mut sender_rounds, mut sender_wakes) = (0, 0, 0);
        while sender_rounds.min(reader_rounds.load(Relaxed)) < rounds {
            let (_, sleeps) = poller.drive(|| sender.send_to(&[0; SMALLEST_BUFFER], to));
            sent += 1;
            sender_rounds += sleeps.min(1);
            sender_wakes += sleeps;
        }
        poller.drive(|| sender.send_to(b"", to));
        let (received, reader_wakes) = reading.join().unwrap();
        assert_eq!(received, sent);
        assert!(sender_wakes.max(reader_wakes) < 5 * sent, "a busy loop");
    });
}

#[test]
fn no_wake_up_is_lost_in_100_000_rounds_under_level_triggered_epoll() {
    let host = Host::up();
    fill_and_drain(&host, &host, Trigger::Level, 100_000);
}

#[test]
fn no_wake_up_is_lost_in_100_000_rounds_under_edge_triggered_epoll() {
    let host = Host::up();
    fill_and_drain(&host, &host, Trigger::Edge, 100_000);
}

#[test]
fn no_wake_up_is_lost_between_two_hosts() {
    for trigger in [Trigger::Level, Trigger::Edge] {
        fill_and_drain(&Host::up(), &Host::up(), trigger, 1000);
    }
}

#[test]
fn a_thread_blocked_in_a_flush_does_not_take_the_wake_ups_of_a_poller() {
    let (host, dead) = (Host::up(), Host::down());
    let (socket, peer) = (host.bind(7), host.bind(0));
    let poller = Poller::new(&socket, Trigger::Edge);
    socket.set_write_timeout(None).unwrap();
    let stuck = send(&socket, b"", dead.at(7));
    thread::scope(|scope| {
        let flusher = blocked(scope, || failures(&socket));
        let polled = scope.spawn(|| {
            for _ in 0..3000 {
                send(&peer, b"", socket.local_addr());
                poller.drive(|| socket.recv(&mut []));
            }
        });
        let polled = polled.join();
        socket.cancel_sent_to(dead.at(7)).unwrap();
        assert_eq!(flusher.join().unwrap()[0].0, stuck);
        polled.unwrap();
    });
}
