//! Linux's dialect over InfiniBand against a scripted peer: what a real kernel does rarely, or never.

use rds_ib::{CloseReason, RDMA_MESSAGE_BYTES};
use rds_proto::codec::Field;
use rds_proto::linux::{Header, Hello, Version};
use rds_sock::{Error, Fate};

use crate::assert_fails;
use crate::support::ib_kernel::{IbKernel, Seen, fragment};
use crate::support::*;

const RESENT: u8 = Header::RETRANSMITTED;
const REJECTED: Seen = Seen::Closed(CloseReason::Rejected([0; _]));

#[track_caller]
fn assert_last_error(host: &Host, reason: &str) {
    let last_error = host.info().sessions[0].last_error.clone().unwrap();
    assert!(last_error.contains(reason), "{last_error}");
}

#[test]
fn datagrams_of_every_size_cross_in_fragments_and_are_acknowledged_unasked() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    kernel.connect();
    for (sequence, len) in (1..).zip([0, 1, 4096, 4097, 1 << 20]) {
        let datagram = payload(sequence, len);
        send(&socket, &datagram, kernel.at(5000));
        let (header, received) = kernel.next_message();
        assert!(received == datagram);
        assert_eq!(header.flags, Header::ACK_REQUIRED);
        kernel.acknowledge(header.sequence);
        flush(&socket);

        kernel.send_datagram(sequence, 0, 7, &datagram);
        kernel.await_acknowledgement(sequence);
        assert!(recv(&socket) == datagram);
    }
}

#[test]
fn only_the_kernels_own_acknowledgement_delivers_a_datagram() {
    let (mut kernel, mut host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    send(&socket, b"first", kernel.at(5000));
    send(&socket, b"second", kernel.at(5000));
    kernel.answer();
    let [first, second] = [(); 2].map(|()| kernel.next_message().0.sequence);
    kernel.acknowledge(first);
    // No message has had this number.
    kernel.acknowledge(1_000_000);
    kernel.send_datagram(1, 0, 7, b"after those");
    kernel.await_acknowledgement(1);
    assert_fails!(socket.flush_timeout(MOMENT), Error::TimedOut(_));

    host.restart();
    assert!(matches!(kernel.next(), Seen::Closed(_)));
    kernel.answer();
    let (header, payload) = kernel.next_message();
    assert_eq!((header.sequence, &payload[..]), (second, &b"second"[..]));
    assert!(header.is_retransmitted());
    // A kernel that had restarted would take the old acknowledgement for one of its new messages.
    assert_eq!(header.acknowledged, 0);
    kernel.acknowledge(second);
    flush(&socket);
}

#[test]
fn a_restarted_daemon_calls_though_it_has_nothing_to_send() {
    let (mut kernel, mut host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    kernel.connect();
    kernel.send_datagram(1, 0, 7, b"before");
    kernel.await_acknowledgement(1);
    host.restart();
    assert!(matches!(kernel.next(), Seen::Closed(_)));
    kernel.answer();
    kernel.send_datagram(2, RESENT, 7, b"after");
    assert_eq!([recv(&socket), recv(&socket)], [&b"before"[..], b"after"]);
}

#[test]
fn a_message_sent_again_is_acknowledged_again_and_delivered_once() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    kernel.connect();
    kernel.send_datagram(1, 0, 7, b"one");
    // Half a message goes with its connection.
    kernel.send_raw(&fragment(Header::of_message(2, 5000, 7, 5000), &[0; 4096]));
    kernel.await_acknowledgement(1);
    kernel.disconnect();
    kernel.connect();
    kernel.send_datagram(1, RESENT, 7, b"one");
    kernel.await_acknowledgement(1);
    kernel.send_datagram(2, RESENT, 7, &[2; 5000]);
    kernel.await_acknowledgement(2);
    assert_eq!([recv(&socket), recv(&socket)], [&b"one"[..], &[2; 5000]]);
}

#[test]
fn what_was_cancelled_is_not_sent_again() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    kernel.connect();
    let id = send(&socket, b"withdrawn", kernel.at(5000));
    kernel.next_message();
    socket.cancel_sent_to(kernel.at(5000)).unwrap();
    assert_eq!(failures(&socket), [(id, Fate::Unknown)]);
    kernel.disconnect();
    kernel.connect();
    send(&socket, b"after", kernel.at(5000));
    let (header, payload) = kernel.next_message();
    assert_eq!(
        (header.is_retransmitted(), &payload[..]),
        (false, &b"after"[..])
    );
    kernel.acknowledge(header.sequence);
    flush(&socket);
}

#[test]
fn a_call_proposes_4_1_then_3_1_and_yields_to_the_kernels() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    send(&socket, b"waiting", kernel.at(5000));
    let (daemon, ip) = (host.ip(), kernel.ip);
    assert_eq!(kernel.next_call(), Hello::new(daemon, ip, Version::V4_1));
    kernel.reject();
    kernel.run(|kernel| kernel.calls.first().map(|_| ()));
    assert_eq!(kernel.calls[0].1, Hello::new(daemon, ip, Version::V3_1));
    assert_eq!(
        kernel.call(kernel.hello(4, 1)),
        Seen::Replied(Version::V4_1)
    );
    assert_eq!(kernel.next_message().1, b"waiting");
}

#[test]
fn a_reply_of_another_version_ends_the_call() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    send(&socket, b"waiting", kernel.at(5000));
    kernel.next_call();
    kernel.accept(kernel.hello(3, 0));
    while !matches!(kernel.next(), Seen::Closed(_)) {}
    assert_eq!(host.counter("peer_protocol_errors"), 1);
    assert_last_error(&host, "neither 3.1 nor 4.1");
    assert_eq!(host.counter("linux_maps_sent"), 0);
}

#[test]
fn a_request_that_cannot_be_served_leaves_the_connection_alone() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    kernel.connect();
    let sound = kernel.hello(4, 1);
    let cases = [
        (kernel.hello(3, 0), "neither 3.1 nor 4.1"),
        (kernel.hello(5, 1), "neither 3.1 nor 4.1"),
        (
            Hello {
                source: host.ip(),
                ..sound
            },
            "other addresses",
        ),
        (
            Hello {
                type_of_service: 8,
                ..sound
            },
            "type of service 8",
        ),
    ];
    for (failures, (hello, reason)) in (1..).zip(cases) {
        assert_eq!(kernel.call(hello), REJECTED);
        assert_eq!(host.counter("connections_failed"), failures);
        assert_last_error(&host, reason);
    }
    kernel.send_datagram(1, 0, 7, b"sound");
    assert_eq!(recv(&socket), b"sound");
}

#[test]
fn a_fragment_that_no_kernel_sends_ends_only_that_connection() {
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    let of_len = |len| Header::of_message(1, 5000, 7, len);
    let mut damaged = fragment(of_len(0), &[]);
    damaged[7] ^= 2;
    let first = fragment(of_len(5000), &[0; 4096]);
    let cases = [
        (vec![vec![0; Header::BYTES - 1]], "shorter than its header"),
        (vec![damaged], "checksum"),
        (
            vec![fragment(of_len((1 << 20) + 1), &[0; 4096])],
            "over 1 MiB",
        ),
        (vec![fragment(of_len(5000), &[0; 4095])], "wrong length"),
        (
            vec![fragment(
                of_len(9),
                &[0; RDMA_MESSAGE_BYTES - Header::BYTES],
            )],
            "wrong length",
        ),
        (
            vec![first, fragment(of_len(5001), &[0; 904])],
            "not that of its message",
        ),
    ];
    for (errors, (fragments, reason)) in (1..).zip(cases) {
        kernel.connect();
        fragments.iter().for_each(|bytes| kernel.send_raw(bytes));
        assert_eq!(kernel.next(), Seen::Closed(CloseReason::Disconnected));
        assert_eq!(host.counter("peer_protocol_errors"), errors);
        assert_last_error(&host, reason);
    }
    kernel.connect();
    kernel.send_datagram(1, 0, 7, b"sound");
    assert_eq!(recv(&socket), b"sound");
}

#[test]
fn what_goes_far_past_a_full_port_is_not_acknowledged_and_is_asked_for_again() {
    const LAST: u64 = 40;
    let (mut kernel, host) = IbKernel::beside_a_host();
    let socket = host.bind(7);
    socket.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    kernel.connect();
    (1..=LAST).for_each(|n| kernel.send_datagram(n, 0, 7, &payload(n, 1 << 20)));
    let counted =
        || host.counter("linux_messages_received") + host.counter("linux_messages_put_off");
    kernel.run(|_| (counted() == LAST).then_some(()));
    let taken = host.counter("linux_messages_received");
    assert!((32..LAST).contains(&taken), "{taken}");
    kernel.run(|kernel| (kernel.acknowledged() == taken).then_some(()));

    // Our own sends go on meanwhile.
    send(&socket, b"outward", kernel.at(5000));
    let (header, _) = kernel.next_message();
    assert_eq!(header.acknowledged, taken);
    kernel.acknowledge(header.sequence);
    flush(&socket);

    (1..=taken).for_each(|n| assert!(recv(&socket) == payload(n, 1 << 20)));
    assert_eq!(kernel.next(), Seen::Closed(CloseReason::Disconnected));
    kernel.connect();
    (taken + 1..=LAST).for_each(|n| kernel.send_datagram(n, RESENT, 7, &payload(n, 1 << 20)));
    kernel.await_acknowledgement(LAST);
    (taken + 1..=LAST).for_each(|n| assert!(recv(&socket) == payload(n, 1 << 20)));
}
