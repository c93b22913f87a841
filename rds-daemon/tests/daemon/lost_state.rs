//! The next daemon finds no state, or state that it cannot trust.

use std::fs::{File, OpenOptions};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;

use rds_proto::local::{Denial, Reply, encode_frame};
use rds_sock::os::HeldLifeline;
use rds_sock::{Error, Event, Fate};

use crate::assert_fails;
use crate::support::*;

#[test]
fn what_the_lost_daemon_had_taken_is_unknown_and_new_datagrams_flow() {
    let (mut here, mut there) = (Host::killable(), Host::up());
    let (socket, receiver) = (here.bind(7), there.bind(7));
    let first_id = socket.id();
    assert_reaches(&socket, &receiver);
    let lost = there.restart_around(|there| {
        let lost = [b"one", b"two"].map(|payload| send(&socket, payload, there.at(7)));
        here.await_counter("datagrams_accepted", 3);
        here.restart_without_state();
        lost
    });
    assert_eq!(failures(&socket), lost.map(|id| (id, Fate::Unknown)));
    assert_reaches(&socket, &receiver);
    assert_reaches(&receiver, &socket);
    assert_ne!(socket.id(), first_id);
    assert_eq!(here.socket_info(7).unwrap().id, socket.id());
}

#[test]
fn what_was_still_in_the_ring_is_sent_and_what_was_unread_is_read() {
    let mut host = Host::killable();
    let socket = host.bind(7);
    send(&socket, b"unread", host.at(7));
    flush(&socket);
    host.process().pause();
    send(&socket, b"in the ring", host.at(7));
    host.restart_without_state();
    flush(&socket);
    assert_eq!(
        [recv(&socket), recv(&socket)],
        [&b"unread"[..], b"in the ring"]
    );
}

#[test]
fn a_peer_hears_unknown_for_what_it_had_transmitted_to_the_lost_daemon() {
    let (here, mut there) = (Host::up(), Host::killable());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    assert_reaches(&sender, &receiver);
    there.process().pause();
    let id = send(&sender, b"on the wire", there.at(7));
    here.await_counter("runs_sent", 2);
    there.restart_without_state();
    assert_eq!(failures(&sender), [(id, Fate::Unknown)]);
    assert_reaches(&receiver, &receiver);
    assert_reaches(&sender, &receiver);
}

#[test]
fn watches_and_options_outlive_the_state() {
    let (mut here, there) = (Host::up(), Host::up());
    let (socket, watched) = (here.bind(7), there.bind(7));
    let closed = Event::SocketClosed {
        addr: there.at(7),
        id: watched.id(),
    };
    socket.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    socket.watch_socket(there.at(7), watched.id()).unwrap();
    assert_reaches(&socket, &watched);
    here.restart_without_state();
    assert_reaches(&socket, &watched);
    drop(watched);
    while next_event(&socket) != closed {}
    assert_eq!(socket.recv_buffer_size().unwrap(), SMALLEST_BUFFER);
}

#[test]
fn a_socket_whose_port_was_taken_meanwhile_says_so_and_accounts_for_all_it_holds() {
    let mut host = Host::killable();
    let socket = host.bind(7);
    send(&socket, b"unread", host.at(7));
    flush(&socket);
    host.process().pause();
    let unsent = send(&socket, b"in the ring", host.at(7));
    host.restart_without_state();
    let usurper = host.bind(7);

    assert_fails!(socket.send_to(b"", host.at(7)), Error::PortLost { addr, .. } if addr == host.at(7));
    assert_eq!(failures(&socket), [(unsent, Fate::Cancelled)]);
    assert_eq!(recv(&socket), b"unread");
    assert!(is_readable(&socket));
    assert_fails!(socket.recv(&mut []), Error::PortLost { .. });
    drop(socket);
    assert_reaches(&usurper, &usurper);
}

#[test]
fn watches_that_wait_for_room_in_the_ring_outlive_a_daemon_that_dies_first() {
    let mut host = Host::killable();
    let (socket, watched) = (host.bind(7), host.bind(8));
    let (addr, id) = (host.at(8), watched.id());
    socket.watch_socket(addr, id).unwrap();
    assert_reaches(&socket, &watched);
    socket.set_send_buffer_size(64 << 20).unwrap();
    socket.set_nonblocking(true).unwrap();
    host.process().pause();
    for len in [50_000, 0] {
        while socket.send_to(&vec![0; len], host.at(9)).is_ok() {}
    }

    host.restart_around(|host| {
        std::fs::remove_dir_all(host.state_dir()).unwrap();
        std::fs::remove_file(host.socket_path()).unwrap();
        // This stands in for a daemon that adopts the socket, and dies before it drains the ring.
        let listener = UnixListener::bind(host.socket_path()).unwrap();
        listener.set_nonblocking(true).unwrap();
        let lifeline = HeldLifeline::hold().unwrap();
        let adopted = Reply::Bound {
            addr: host.at(7),
            id: socket.id(),
            layout: 1,
            token: 1,
        };
        let _streams = [Reply::Denied(Denial::UnknownSocket), adopted].map(|reply| {
            let (stream, _) = eventually(|| socket.take_event().ok().and(listener.accept().ok()));
            let mut frame = Vec::new();
            encode_frame(&reply, &mut frame);
            send_frame(&stream, &frame, Some(lifeline.as_fd()));
            stream
        });
        assert_eq!(socket.take_event().unwrap(), None);
        assert!(!socket.is_attached());
    });
    socket.set_nonblocking(false).unwrap();
    assert_eq!(next_event(&socket), Event::SocketClosed { addr, id });
}

fn flip(store: &File, offset: u64) {
    let mut byte = [0];
    store.read_exact_at(&mut byte, offset).unwrap();
    store.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

/// The offset of the first `needle` in a sparse file.
fn find(store: &File, needle: &[u8]) -> u64 {
    let within = |(start, bytes): (u64, Vec<u8>)| {
        let found = bytes
            .windows(needle.len())
            .position(|window| window == needle)?;
        Some(start + found as u64)
    };
    extents(store).into_iter().find_map(within).unwrap()
}

const QUEUED: &[u8] = b"a payload that waits in the store";

/// Stops a daemon with a datagram queued, lets `spoil` at its store, and starts the next.
#[track_caller]
fn assert_set_aside(reason: &str, spoil: impl FnOnce(&File, u64)) {
    let (mut here, mut there) = (Host::up(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    let id = there.restart_around(|there| {
        let id = send(&sender, QUEUED, there.at(7));
        here.restart_around(|here| {
            let store = OpenOptions::new()
                .read(true)
                .write(true)
                .open(here.store_path());
            spoil(&store.unwrap(), sender.id().to_bits());
        });
        id
    });
    assert!(here.log().contains(reason), "{}", here.log());
    assert!(here.state_dir().join("store.set-aside").exists());
    assert_eq!(failures(&sender), [(id, Fate::Unknown)]);
    assert_reaches(&sender, &receiver);
}

#[test]
fn a_store_with_a_damaged_record_is_set_aside() {
    assert_set_aside("a record fails its checksum", |store, socket_id| {
        flip(store, find(store, &socket_id.to_be_bytes()));
    });
}

#[test]
fn a_store_with_a_damaged_payload_is_set_aside() {
    assert_set_aside("queued bytes fail their checksum", |store, _| {
        flip(store, find(store, QUEUED));
    });
}

#[test]
fn a_truncated_store_is_set_aside() {
    assert_set_aside("cut short", |store, _| store.set_len(100).unwrap());
    assert_set_aside("size", |store, _| store.set_len(1 << 20).unwrap());
}

#[test]
fn a_file_that_is_no_store_is_set_aside() {
    assert_set_aside("not a state file", |store, _| flip(store, 0));
}

#[test]
fn a_store_of_a_newer_version_is_set_aside_and_the_log_names_both() {
    let reason = "format version 17, and this daemon knows version 1";
    assert_set_aside(reason, |store, _| flip(store, 8));
}
