//! The same adapter on real sockets, on loopback.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rds_ib::{Ecn, Hca, Link, SoftHca, Time, Train, UdpLink};
use socket2::SockRef;

use crate::host::{FULL, Host, SERVICE};

const MESSAGES: u64 = 2_000;
const PATIENCE: Duration = Duration::from_secs(30);

/// Two hosts on one address. The first takes the second's port for every peer's, and the second
/// answers to where the request came from.
fn pair(address: &str) -> [Host<UdpLink>; 2] {
    let links = [(); 2].map(|()| UdpLink::bind(address.parse().unwrap()).unwrap());
    let (listener, mut seed) = (links[1].local_addr(), 0);
    links.map(|link| {
        seed += 1;
        Host::new(SoftHca::new(link, listener, seed))
    })
}

/// Streams both ways until all has arrived.
fn exchange([a, b]: &mut [Host<UdpLink>; 2]) {
    let start = Instant::now();
    let near = a.open(Time::ZERO, b.hca.link().local_addr().ip(), SERVICE);
    a.queue(near, MESSAGES, FULL);
    while a.stream(near).received < MESSAGES {
        assert!(start.elapsed() < PATIENCE, "{:?}", a.stream(near));
        for host in [&mut *a, &mut *b] {
            host.hca.link_mut().set_readable(0);
            host.turn(Time::ZERO + start.elapsed());
            echo_if_listener(host);
        }
    }
    assert_eq!(a.stream(near).closed, None);
    assert!(a.stream(near).received_bytes > MESSAGES * 8_900);
}

fn echo_if_listener(host: &mut Host<UdpLink>) {
    if let Some(&(channel, ..)) = host.requests.first() {
        host.stream(channel).echo = true;
    }
}

fn await_arrival(link: &mut UdpLink) {
    let start = Instant::now();
    while link.receive().unwrap() == 0 {
        assert!(start.elapsed() < PATIENCE);
        link.set_readable(0);
    }
}

#[test]
fn stream_crosses_ipv4_and_ipv6_in_trains() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let mut hosts = pair(address);
        exchange(&mut hosts);
        assert_eq!(hosts[0].counter("offload_failures"), 0);
        assert!(hosts[0].hca.link().max_train_packets() > 1);
        assert!(hosts[0].counter("send_calls") < MESSAGES / 4);
    }
}

#[test]
fn stream_crosses_with_the_kernels_default_socket_buffers() {
    let mut hosts = pair("127.0.0.1:0");
    for host in &hosts {
        let descriptor = host.hca.link().descriptors().next().unwrap();
        let socket = SockRef::from(&descriptor);
        socket.set_recv_buffer_size(212_992).unwrap();
        socket.set_send_buffer_size(212_992).unwrap();
    }
    exchange(&mut hosts);
    assert_eq!(hosts[1].counter("dropped_bad_crc"), 0);
}

#[test]
#[allow(unsafe_code)]
fn stream_goes_on_when_the_kernel_refuses_to_segment() {
    let mut hosts = pair("127.0.0.1:0");
    // The kernel does not segment for a socket that sends no checksums.
    let descriptor = hosts[0].hca.link().descriptors().next().unwrap();
    let (fd, on) = (descriptor.as_raw_fd(), 1_i32);
    // SAFETY: the pointer and length describe `on`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_NO_CHECK,
            (&raw const on).cast(),
            4,
        )
    };
    assert_eq!(result, 0);
    exchange(&mut hosts);
    assert_eq!(hosts[0].counter("offload_failures"), 1);
    assert_eq!(hosts[0].counter("unsent_socket_error"), 0);
}

#[test]
fn congestion_mark_and_source_are_read_on_both_families() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let address: SocketAddr = address.parse().unwrap();
        let mut link = UdpLink::bind(address).unwrap();
        let sender = UdpSocket::bind(address).unwrap();
        match address {
            SocketAddr::V4(_) => SockRef::from(&sender).set_tos_v4(3).unwrap(),
            SocketAddr::V6(_) => SockRef::from(&sender).set_tclass_v6(3).unwrap(),
        }
        sender.send_to(b"marked", link.local_addr()).unwrap();
        await_arrival(&mut link);
        let arrival = link.arrival(0);
        assert_eq!(
            (arrival.bytes, arrival.ecn),
            (&b"marked"[..], Ecn::CongestionExperienced)
        );
        assert_eq!(arrival.from, sender.local_addr().unwrap());
    }
}

#[test]
fn train_leaves_ecn_capable_or_not_as_asked_on_both_families() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let [mut sender, mut receiver] =
            [(); 2].map(|()| UdpLink::bind(address.parse().unwrap()).unwrap());
        for (ecn_capable, expected) in [(false, Ecn::NotCapable), (true, Ecn::Capable)] {
            let train = Train {
                port: 0,
                to: receiver.local_addr(),
                packet_bytes: 100,
                packets: 2,
                ecn_capable,
                parts: [&[7; 200][..]].into_iter(),
            };
            assert_eq!(sender.transmit([train].into_iter()), Ok(1));
            await_arrival(&mut receiver);
            let arrival = receiver.arrival(0);
            assert_eq!((arrival.packet_bytes, arrival.ecn), (100, expected));
        }
    }
}

#[test]
fn batches_grow_under_a_flood_of_single_packets() {
    let address = "127.0.0.1:0";
    let mut link = UdpLink::bind(address.parse().unwrap()).unwrap();
    let sender = UdpSocket::bind(address).unwrap();
    for _ in 0..212 {
        sender.send_to(b"single", link.local_addr()).unwrap();
    }
    assert_eq!([(); 4].map(|()| link.receive().unwrap()), [4, 16, 64, 128]);
}

#[test]
fn drained_socket_is_not_read_until_it_is_reported_readable() {
    let [mut host, _] = pair("127.0.0.1:0");
    assert_eq!(host.hca.next_deadline(), Some(Time::ZERO));
    host.turn(Time::ZERO);
    host.turn(Time::ZERO);
    assert_eq!(
        (host.counter("receive_calls"), host.hca.next_deadline()),
        (1, None)
    );
    host.hca.link_mut().set_readable(0);
    host.turn(Time::ZERO);
    assert_eq!(host.counter("receive_calls"), 2);
}

#[test]
fn port_in_use_is_the_plain_system_error() {
    let first = UdpLink::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    assert_eq!(
        UdpLink::bind(first.local_addr()).unwrap_err().kind(),
        ErrorKind::AddrInUse
    );
}
