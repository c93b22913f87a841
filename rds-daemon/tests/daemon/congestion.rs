//! Back-pressure.

use std::thread;

use rds_sock::Error;

use crate::assert_fails;
use crate::support::*;

const BUFFERFUL: &[u8] = &[0; SMALLEST_BUFFER];

#[test]
fn a_reader_that_stops_holds_back_only_its_own_port_and_misses_nothing() {
    let (here, there) = (Host::up(), Host::up());
    for host in [&here, &there] {
        let (sender, slow, other) = (here.bind(0), host.bind(7), host.bind(8));
        slow.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
        sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
        sender.set_write_timeout(Some(MOMENT)).unwrap();
        let mut sent = 0;
        wait_until(|| {
            while sender.send_to(&payload(sent, 1000), host.at(7)).is_ok() {
                sent += 1;
                assert!(sent < 1000, "nothing holds the sender back");
            }
            host.socket_info(7).unwrap().congested
        });
        sender.set_write_timeout(Some(PATIENCE)).unwrap();
        assert_reaches(&sender, &other);

        thread::scope(|scope| {
            scope.spawn(|| {
                for number in sent..sent + 500 {
                    send(&sender, &payload(number, 1000), host.at(7));
                }
            });
            assert!((0..sent + 500).all(|number| recv(&slow) == payload(number, 1000)));
        });
    }
}

#[test]
fn a_destination_at_its_budget_is_congested_and_others_are_not() {
    let (here, dead) = (Host::up(), Host::down());
    let (sender, to) = (here.bind(0), dead.at(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    assert_eq!(sender.send_batch(&[(&[0; 1020], to); 9]).unwrap(), 4);
    assert_reaches(&sender, &sender);

    sender.set_write_timeout(Some(MOMENT)).unwrap();
    assert_fails!(sender.send_to(b"", to), Error::TimedOut(Some(at)) if at == to);
    sender.set_nonblocking(true).unwrap();
    assert_fails!(sender.send_to(b"", to), Error::Congested(at) if at == to);
    assert_fails!(sender.wait_for_room(to, Some(MOMENT)), Error::TimedOut(_));
    assert_eq!(sender.take_room().unwrap(), None);
    send(&sender, BUFFERFUL, dead.at(8));
}

#[test]
fn room_wakes_a_waiting_thread_and_is_announced_once() {
    let (here, mut there) = (Host::up(), Host::up());
    let (sender, _receiver, to) = (here.bind(0), there.bind(7), there.at(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    let poller = Poller::new(&sender, Trigger::Level);
    thread::scope(|scope| {
        let waiter = there.restart_around(|_| {
            send(&sender, BUFFERFUL, to);
            assert_fails!(sender.send_to(b"", to), Error::Congested(_));
            blocked(scope, || sender.wait_for_room(to, Some(PATIENCE)))
        });
        waiter.join().unwrap().unwrap();
    });
    poller.sleep();
    assert_eq!(sender.take_room().unwrap(), Some(to));
    assert_eq!(sender.take_room().unwrap(), None);
}

#[test]
fn a_larger_send_buffer_wakes_a_blocked_sender() {
    let (here, dead) = (Host::up(), Host::down());
    let (sender, to) = (here.bind(0), dead.at(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    send(&sender, BUFFERFUL, to);
    thread::scope(|scope| {
        let waiter = blocked(scope, || sender.send_to(b"more", to));
        sender.set_send_buffer_size(2 * SMALLEST_BUFFER).unwrap();
        assert_eq!(waiter.join().unwrap().unwrap(), 4);
    });
}

#[test]
fn a_larger_receive_buffer_ends_congestion_without_a_read() {
    let host = Host::up();
    let (sender, receiver) = (host.bind(0), host.bind(7));
    receiver.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for _ in 0..100 {
        send(&sender, BUFFERFUL, host.at(7));
    }
    assert_fails!(sender.flush_timeout(MOMENT), Error::TimedOut(_));
    receiver.set_recv_buffer_size(1 << 20).unwrap();
    flush(&sender);
}

#[test]
fn the_largest_datagram_passes_through_the_smallest_buffers() {
    let (here, there) = (Host::up(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    receiver.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for number in 0..3 {
        send(&sender, &payload(number, 1 << 20), there.at(7));
        assert!(recv(&receiver) == payload(number, 1 << 20));
    }
}

#[test]
fn a_client_is_shown_whether_what_is_unsettled_waits_for_a_port_or_for_a_host() {
    let (mut here, mut there) = (Host::up(), Host::down());
    let sender = here.bind(0);
    send(&sender, &[0; 100], there.at(7));
    assert_eq!(sender.unanswered_bytes(), 100);

    there.start();
    assert!(sender.flush_timeout(PATIENCE).is_err());
    let slow = there.bind(7);
    slow.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for _ in 0..200 {
        send(&sender, &[0; 1000], there.at(7));
    }
    wait_until(|| there.socket_info(7).unwrap().congested);
    assert!(sender.has_unsettled(there.at(7)));
    assert_eq!(sender.unanswered_bytes(), 0);

    there.stop();
    wait_until(|| sender.unanswered_bytes() > 100_000);
    here.restart();
    there.start();
    wait_until(|| {
        let _ = (sender.take_report(), slow.take_report());
        sender.unanswered_bytes() == 0
    });
    assert!(sender.has_unsettled(there.at(7)));
}
