//! Linux's dialect against a scripted peer: what a real kernel does rarely, or never.

use std::io::Read;

use rds_proto::linux::{Header, PROBE_PORT};
use rds_sock::{Error, Event, Fate, Refusal, SendOptions, SocketId};

use crate::assert_fails;
use crate::support::*;

const RESENT: u8 = Header::RETRANSMITTED;

#[test]
fn datagrams_of_every_size_cross_both_ways_from_either_address() {
    for kernel_is_lower in [true, false] {
        let (kernel, host) = Kernel::beside_a_host(kernel_is_lower);
        let (socket, mut wire) = (host.bind(7), kernel.connect());
        for (sequence, len) in (1..).zip([0, 1, 4096, 70_000, 1 << 20]) {
            let datagram = payload(sequence, len);
            wire.send_datagram(sequence, 0, 7, &datagram);
            assert_eq!(
                socket.peek_from(&mut vec![0; len]).unwrap(),
                (len, kernel.at(5000))
            );
            assert!(recv(&socket) == datagram);
            send(&socket, &datagram, kernel.at(5000));
            let (header, echo) = wire.next_message();
            assert!((header.source_port, header.destination_port, echo) == (7, 5000, datagram));
        }
        flush(&socket);
    }
}

#[test]
fn the_higher_address_knocks_until_it_is_called_and_writes_nothing() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let socket = host.bind(7);
    send(&socket, b"waiting", kernel.at(5000));
    for _ in 0..2 {
        assert_eq!(kernel.answer().0.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(kernel.connect().next_message().1, b"waiting");
}

#[test]
fn nothing_is_sent_before_the_kernel_has_spoken_and_then_a_map_a_probe_and_an_answer() {
    let (kernel, host) = Kernel::beside_a_host(false);
    let socket = host.bind(7);
    send(&socket, b"precious", kernel.at(5000));
    let mut refused = kernel.answer();
    refused.0.set_read_timeout(Some(MOMENT)).unwrap();
    assert!(refused.0.read(&mut [0]).is_err());
    refused.reset();

    let mut wire = kernel.answer();
    wire.send_map(&[]);
    assert!(wire.read().0.is_map());
    assert_eq!(wire.read().0, Header::of_message(1, PROBE_PORT, 0, 0));
    // The kernel's own probe may have gone with the last connection.
    assert_eq!(wire.read().0, Header::of_message(2, 0, PROBE_PORT, 0));
    assert_eq!(
        wire.next_message(),
        (Header::of_message(3, 7, 5000, 8), b"precious".to_vec())
    );
}

#[test]
fn a_probe_is_told_of_one_path_and_a_ping_gets_its_pong() {
    let (kernel, _host) = Kernel::beside_a_host(true);
    let mut wire = kernel.connect();
    wire.send(Header::of_message(1, PROBE_PORT, 0, 0), &[]);
    // The first answer is the one that every connection has.
    let headers = std::iter::repeat_with(|| wire.read().0);
    let answer = headers
        .filter(|header| header.destination_port == PROBE_PORT)
        .nth(1)
        .unwrap();
    assert_eq!(
        (answer.destination_port, &answer.extensions[..4]),
        (PROBE_PORT, &[5, 0, 1, 0][..])
    );
    wire.send_datagram(2, 0, 0, b"ping");
    let (pong, payload) = wire.next_message();
    assert_eq!(
        (pong.source_port, pong.destination_port, payload.len()),
        (0, 5000, 0)
    );
}

#[test]
fn a_message_sent_again_is_delivered_once_even_across_a_restart() {
    let (kernel, mut host) = Kernel::beside_a_host(true);
    let (socket, mut wire) = (host.bind(7), kernel.connect());
    wire.send_datagram(1, 0, 7, b"one");
    wire.send_datagram(3, 0, 7, b"three");
    assert_eq!([recv(&socket), recv(&socket)], [&b"one"[..], b"three"]);
    host.restart();
    let mut wire = kernel.connect();
    wire.send_datagram(3, RESENT, 7, b"three");
    wire.send_datagram(4, RESENT, 7, b"four");
    assert_eq!(recv(&socket), b"four");
    assert_eq!(host.counter("linux_duplicates_dropped"), 1);
}

#[test]
fn numbers_that_start_again_mean_that_the_kernel_has_restarted() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let socket = host.bind(7);
    socket.watch_all_peers(true).unwrap();
    // The daemon has the watch once it has taken what follows it in the ring.
    send(&socket, b"", host.at(7));
    recv(&socket);
    let mut wire = kernel.connect();
    assert_eq!(next_event(&socket), Event::PeerUp(kernel.ip));
    wire.send_datagram(9, 0, 7, b"old life");
    // The old connection is still open, and the newer one wins.
    kernel.connect().send_datagram(1, 0, 7, b"new life");
    assert_eq!(recv(&socket), b"old life");
    assert_eq!(next_event(&socket), Event::PeerRestarted(kernel.ip));
    assert_eq!(recv(&socket), b"new life");
}

#[test]
fn what_tcp_had_not_acknowledged_is_sent_again_marked_and_with_its_number() {
    for restarts in [false, true] {
        let (kernel, mut host) = Kernel::beside_a_host(true);
        let (socket, mut wire) = (host.bind(7), kernel.connect());
        // A receive buffer of a few kilobytes cannot acknowledge them.
        rustix::net::sockopt::set_socket_recv_buffer_size(&wire.0, 4096).unwrap();
        (0..2).for_each(|n| _ = send(&socket, &payload(n, 1 << 20), kernel.at(5000)));
        while wire.read().0.destination_port != PROBE_PORT {}
        wire.0.read_exact(&mut [0; 1000]).unwrap();
        assert_fails!(socket.flush_timeout(MOMENT), Error::TimedOut(_));
        if restarts {
            host.restart();
        }
        wire.reset();

        let mut wire = kernel.connect();
        let (first, second) = (wire.next_message(), wire.next_message());
        assert_eq!((first.0.sequence, first.0.flags), (3, RESENT));
        assert!(first.1 == payload(0, 1 << 20) && second.1 == payload(1, 1 << 20));
        flush(&socket);
    }
}

#[test]
fn a_datagram_cancelled_half_way_is_finished_and_the_stream_goes_on() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let (socket, mut wire) = (host.bind(7), kernel.connect());
    // Left to grow, it would acknowledge them all.
    rustix::net::sockopt::set_socket_recv_buffer_size(&wire.0, 128 << 10).unwrap();
    let ids: Vec<_> = (0..4)
        .map(|n| send(&socket, &payload(n, 1 << 20), kernel.at(5000)))
        .collect();
    assert!(wire.next_message().1 == payload(0, 1 << 20));
    socket.cancel_sent_to(kernel.at(5000)).unwrap();
    let fates = failures(&socket);
    assert_eq!(fates.last(), Some(&(ids[3], Fate::Cancelled)));
    send(&socket, b"after", kernel.at(5000));
    for n in 1.. {
        match wire.next_message().1 {
            after if after == b"after" => break,
            whole => assert!(
                whole == payload(n, 1 << 20)
                    && !fates.contains(&(ids[n as usize], Fate::Cancelled))
            ),
        }
    }
    assert_eq!(host.counter("connections_opened"), 1);
}

#[test]
fn a_congested_port_of_the_kernels_holds_back_only_its_own_datagrams() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let (socket, mut wire) = (host.bind(7), kernel.connect());
    wire.send_map(&[5000]);
    wire.send_datagram(1, 0, 7, b"after the map");
    recv(&socket);
    send(&socket, b"held", kernel.at(5000));
    send(&socket, b"free", kernel.at(5001));
    assert_eq!(wire.next_message().1, b"free");
    wire.send_map(&[]);
    assert_eq!(wire.next_message().1, b"held");
}

#[test]
fn a_full_port_here_is_in_the_map_until_it_is_read_and_a_kernel_that_goes_on_is_not_read() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let (socket, mut wire) = (host.bind(7), kernel.connect());
    socket.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    wire.send_datagram(1, 0, 7, &[0; 5000]);
    wire.await_map(7, true);
    recv(&socket);
    wire.await_map(7, false);

    std::thread::scope(|scope| {
        scope.spawn(|| (2..66).for_each(|n| wire.send_datagram(n, 0, 7, &payload(n, 1 << 20))));
        wait_until(|| host.counter("linux_reads_held") > 0);
        assert!(host.socket_info(7).unwrap().receive_queue_bytes < 40 << 20);
        (2..66).for_each(|n| assert!(recv(&socket) == payload(n, 1 << 20)));
    });
}

#[test]
fn a_header_that_no_kernel_sends_ends_only_that_connection() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let socket = host.bind(7);
    let message = Header::of_message(1, 5000, 7, 0);
    let cases = [
        (
            Header {
                payload_bytes: (1 << 20) + 1,
                ..message
            },
            "over 1 MiB",
        ),
        (
            Header {
                flags: 0x80,
                ..message
            },
            "flags",
        ),
        (
            Header {
                sequence: 0,
                ..message
            },
            "no sequence number",
        ),
        (
            Header {
                payload_bytes: 100,
                ..Header::of_map()
            },
            "8,192 bytes",
        ),
    ];
    for (errors, (header, reason)) in (1..).zip(cases) {
        let mut wire = kernel.connect();
        wire.send(header, &[]);
        wire.await_end();
        assert_eq!(host.counter("peer_protocol_errors"), errors);
        let last_error = host.info().sessions[0].last_error.clone().unwrap();
        assert!(last_error.contains(reason), "{last_error}");
    }
    kernel.connect().send_datagram(1, 0, 7, b"sound");
    assert_eq!(recv(&socket), b"sound");
}

#[test]
fn a_pinned_datagram_is_refused_in_its_place() {
    let (kernel, host) = Kernel::beside_a_host(true);
    let (socket, pinned) = (
        host.bind(7),
        SendOptions::new().pinned_to(SocketId::from_bits(1)),
    );
    send(&socket, b"before", kernel.at(5000));
    let id = socket
        .send_with(b"pinned", kernel.at(5000), pinned)
        .unwrap();
    send(&socket, b"after", kernel.at(5000));
    let mut wire = kernel.connect();
    assert_eq!(
        [wire.next_message().1, wire.next_message().1],
        [&b"before"[..], b"after"]
    );
    assert_eq!(
        failures(&socket),
        [(id, Fate::Refused(Refusal::NoSocketIds))]
    );
}

#[test]
fn what_was_transmitted_is_not_sent_again_when_the_peers_rule_changes() {
    let (kernel, mut host) = Kernel::beside_a_host(true);
    let (socket, mut wire) = (host.bind(7), kernel.connect());
    rustix::net::sockopt::set_socket_recv_buffer_size(&wire.0, 4096).unwrap();
    let id = send(&socket, &[0; 1 << 20], kernel.at(5000));
    while wire.read().0.destination_port != PROBE_PORT {}
    wire.0.read_exact(&mut [0; 1000]).unwrap();
    host.config.peers.clear();
    host.restart();
    assert_eq!(failures(&socket), [(id, Fate::Unknown)]);
}

#[test]
fn a_kernel_that_is_connected_has_an_active_path_and_cannot_be_joined() {
    let (kernel, mut host) = Kernel::beside_a_host(true);
    let mut wire = kernel.connect();
    wire.read();
    let paths = host.directory().paths(kernel.ip);
    assert!(matches!(paths.unwrap()[..], [path] if path.active));

    host.config.join = vec![kernel.ip.to_string()];
    let error = rds_daemon::Daemon::start(&host.config).unwrap_err();
    assert!(error.to_string().contains("is a kernel"), "{error}");
}
