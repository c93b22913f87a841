//! The `tcp` transport's bytes, and peers that get them wrong.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};

use rds_ib::{ChannelId, CloseReason};

use crate::host::*;
use crate::tcp_limits::allow_many_descriptors;

const PREAMBLE: &[u8] = b"\x01RDS";

fn start(ip: IpAddr) -> Host {
    Host::tcp(ip, "127.0.0.0/8=tcp")
}

/// As `docs/tcp.md` has it.
fn frame(number: u32, kind: u8, body: &[u8]) -> Vec<u8> {
    let [high, low] = (body.len() as u16).to_be_bytes();
    let header = [kind, high, low, !(kind ^ high ^ low)];
    let mut crc = crc32fast::Hasher::new_with_initial(number);
    crc.update(&[&header, body].concat());
    [&header, &crc.finalize().to_be_bytes(), body].concat()
}

fn request() -> Vec<u8> {
    let body = [&SERVICE.0.to_be_bytes()[..], &[0; 56]].concat();
    [PREAMBLE, &frame(0, 2, &body)].concat()
}

/// Opens a channel to the second host by hand. Its next frame is number 2.
fn handshake(hosts: &mut [Host]) -> (TcpStream, ChannelId) {
    let mut stream = dial(hosts[0].ip, (hosts[1].ip, PORT));
    stream.set_nodelay(true).unwrap();
    stream.write_all(&request()).unwrap();
    let id = next_request(hosts, 1);
    hosts[1].hca.accept(now(), id);
    hosts[1].hca.flush(now());
    let mut reply = [0; 12];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], [PREAMBLE, &frame(0, 3, &[])].concat());
    stream.write_all(&frame(1, 4, &[])).unwrap();
    assert_eq!(next(hosts, 1), Seen::Established(id));
    (stream, id)
}

#[test]
fn a_message_may_come_a_byte_at_a_time() {
    let hosts = &mut addresses::<2>().map(start);
    let (mut stream, id) = handshake(hosts);
    for byte in frame(2, 1, b"slowly") {
        let before = hosts[1].counter("tcp_bytes_received");
        stream.write_all(&[byte]).unwrap();
        run_until(hosts, |hosts| {
            hosts[1].counter("tcp_bytes_received") > before
        });
    }
    assert_eq!(hosts[1].received(id), [b"slowly"]);
}

#[test]
fn a_bad_frame_ends_its_channel_alone_with_a_counter_and_a_reason() {
    let hosts = &mut addresses::<2>().map(start);
    let bystander = open(hosts, 0, 1);
    let mut damaged = frame(3, 1, b"damaged");
    damaged[10] ^= 1;
    let too_long = frame(3, 1, &[0; (16 << 10) + 1])[..8].to_vec();
    for (bytes, counter, word) in [
        (damaged, "tcp_damaged_frames", "checksum"),
        (too_long, "tcp_oversized_frames", "size limit"),
        (frame(3, 99, &[]), "tcp_unexpected_frames", "malformed"),
        (frame(3, 4, &[]), "tcp_unexpected_frames", "out of place"),
    ] {
        let before = hosts[1].counter(counter);
        let (mut stream, id) = handshake(hosts);
        let all = [frame(2, 1, b"sound"), bytes, frame(4, 1, b"after")];
        stream.write_all(&all.concat()).unwrap();
        let closed = next(hosts, 1);
        let Seen::Closed(ended, CloseReason::Violation(reason)) = closed else {
            panic!("{closed:?}");
        };
        assert!(ended == id && reason.contains(word), "{reason}");
        assert_eq!(hosts[1].received(id), [b"sound"]);
        assert_eq!(hosts[1].counter(counter), before + 1);
        assert_carries(hosts, 1, bystander);
    }
}

#[test]
fn a_wrong_opening_is_counted_and_never_reaches_the_consumer() {
    let hosts = &mut addresses::<2>().map(start);
    for (bytes, counter, reply) in [
        (
            b"GET / HTTP/1.1\r\n".to_vec(),
            "tcp_wrong_preambles",
            &[][..],
        ),
        (b"\x02RDS and more".to_vec(), "tcp_wrong_versions", PREAMBLE),
        (
            [PREAMBLE, &frame(0, 1, b"early")].concat(),
            "tcp_unexpected_frames",
            &[],
        ),
        (request()[..20].to_vec(), "tcp_handshakes_timed_out", &[]),
    ] {
        let mut stream = dial(hosts[0].ip, (hosts[1].ip, PORT));
        stream.write_all(&bytes).unwrap();
        run_until(hosts, |hosts| hosts[1].counter(counter) == 1);
        let mut read = Vec::new();
        stream.read_to_end(&mut read).unwrap();
        assert_eq!(read, reply);
    }
    assert_eq!(hosts[1].seen, []);
    open(hosts, 0, 1);
}

#[test]
fn a_caller_learns_the_version_of_a_peer_that_has_another() {
    let [here, peer] = addresses();
    let (hosts, listener) = (&mut [start(here)], TcpListener::bind((peer, PORT)).unwrap());
    let id = hosts[0].connect(peer, SERVICE);
    hosts[0].hca.flush(now());
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"\x02RDS").unwrap();
    let mismatch = CloseReason::VersionMismatch { ours: 1, theirs: 2 };
    assert_eq!(next(hosts, 0), Seen::Closed(id, mismatch));
}

#[test]
fn half_open_connections_are_limited_and_keep_nobody_out() {
    allow_many_descriptors();
    let hosts = &mut addresses::<2>().map(start);
    let bystander = open(hosts, 0, 1);
    let mut silent = Vec::new();
    // Time stands still, so that none of them can time out.
    let frozen = now();
    while hosts[1].counter("tcp_half_open_displaced") == 0 {
        assert!(silent.len() < 2000);
        silent.push(dial(hosts[0].ip, (hosts[1].ip, PORT)));
        hosts[1].hca.poll(frozen);
        assert!(hosts[1].hca.next_event(frozen).is_none());
    }
    assert_eq!(hosts[1].counter("tcp_half_open"), 1024);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    open(hosts, 0, 1);
    assert_carries(hosts, 1, bystander);
    assert_eq!(hosts[0].counter("tcp_outbox_bytes"), 0);
}
