//! Clients that break the rules harm only themselves.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

use rds_proto::local::record::Terms;
use rds_proto::local::{Denial, Reply, Request, WAKE_FRAME};
use rds_sock::Error;
use rds_sock::os::Mapping;
use rds_sock::shared::{Sender, SharedMemory, Word, layout};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, Rlimit, prlimit};

use crate::assert_fails;
use crate::support::*;

const BIND: Request = Request::Bind {
    port: 9,
    layout: layout::VERSION,
};

#[test]
fn garbage_on_the_unix_socket_ends_only_that_connection() {
    let host = Host::up();
    let bystander = host.bind(7);
    let headers: [&[u8]; 4] = [&[], &[1, 9], &[1, 1, 0, 0, 255], &[1, 1, 0, 0, 0, 0, 0, 99]];
    for seed in 0..100 {
        let mut client = RawClient::connect(&host);
        let garbage = [headers[seed % 4], &payload(seed as u64, 5000)].concat();
        client.stream.write_all(&garbage).unwrap();
        client.last_words();
    }
    let mut silent = RawClient::connect(&host);
    silent.stream.write_all(&frame(&BIND)[..9]).unwrap();
    assert_reaches(&host.bind(9), &bystander);
}

#[test]
fn a_client_that_reads_no_replies_is_held_back_and_later_gets_them_all() {
    let host = Host::up();
    let (mut deaf, request) = (RawClient::connect(&host), frame(&Request::Info));
    deaf.stream.set_write_timeout(Some(10 * MOMENT)).unwrap();
    let asked = (0..100_000)
        .take_while(|_| deaf.stream.write_all(&request).is_ok())
        .count();
    assert!(asked < 100_000, "the daemon queues replies without limit");
    assert_reaches(&host.bind(0), &host.bind(0));
    assert!((0..asked).all(|_| matches!(deaf.read_reply(), Reply::Info(_))));
}

#[test]
fn a_client_with_an_impossible_ring_is_closed_and_counted() {
    let host = Host::up();
    let mut client = RawClient::connect(&host);
    client.ask(&BIND, None);
    let memory = Mapping::open(&client.descriptors[2]).unwrap();
    memory.store(layout::SEND.tail(), 1 << 40, SeqCst);
    let _ = client.stream.write(&WAKE_FRAME);
    client.last_words();
    assert_eq!(host.counter("client_protocol_errors"), 1);
    assert_reaches(&host.bind(9), &host.bind(0));
}

/// Overwrites a control word, a word of the first routes, or the start of the send ring.
fn scribble(memory: &Mapping, random: &mut fastrand::Rng) {
    let rings = [layout::REPORTS, layout::SEND, layout::RECEIVE];
    let ring = rings[random.usize(..3)];
    let word = match random.u8(..5) {
        0 => [ring.tail(), ring.head(), ring.claim(), ring.trimming()][random.usize(..4)],
        1 => [
            layout::READ_BYTES,
            layout::READ_DATAGRAMS,
            layout::SETTLED_BYTES,
        ][random.usize(..3)],
        2 => [layout::ATTENTION, layout::RECEIVE_BUFFER, layout::LINGER_MS][random.usize(..3)],
        // Not its destination: traffic must stay on this host.
        3 => Word(layout::Route::at(0).unwrap().id_offset().0 + 8 * random.usize(..4)),
        _ => Word(layout::SEND.data + 8 * random.usize(..4)),
    };
    let value = match random.u8(..4) {
        0 => random.u64(..),
        1 => u64::MAX - random.u64(..16),
        2 => u64::MAX - 7,
        _ => 8 * random.u64(..16),
    };
    memory.store(word, value, SeqCst);
}

#[test]
fn clients_that_scribble_on_their_memory_harm_neither_the_daemon_nor_its_successor() {
    let mut host = Host::up();
    let bystander = host.bind(7);
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut client = RawClient::connect(&host);
        let request = Request::Bind {
            port: 0,
            layout: layout::VERSION,
        };
        let Reply::Bound { addr, .. } = client.ask(&request, None) else {
            panic!("seed {seed}: no bind");
        };
        let memory = Mapping::open(&client.descriptors[2]).unwrap();
        let (mut sender, to) = (Sender::default(), [addr, host.at(8)][random.usize(..2)]);
        for _ in 0..3 {
            let permit = sender.reserve(&memory, to, 8, Terms::NONE);
            sender.commit(&memory, permit.unwrap());
        }
        for round in 0..3 {
            scribble(&memory, &mut random);
            if round == 0 {
                sender.publish(&memory);
            }
            let _ = client.stream.write(&WAKE_FRAME);
            assert_reaches(&bystander, &bystander);
        }
    }
    let id = bystander.id();
    host.restart();
    assert_reaches(&bystander, &bystander);
    assert_eq!(bystander.id(), id);
}

fn memfd(bytes: usize, seals: SealFlags) -> OwnedFd {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = rustix::fs::memfd_create("test", flags).unwrap();
    rustix::fs::ftruncate(&file, bytes as u64).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

#[test]
fn only_the_right_token_with_sound_memory_gets_a_socket_back() {
    let mut host = Host::up();
    let mut owner = RawClient::connect(&host);
    let Reply::Bound {
        id, token, layout, ..
    } = owner.ask(&BIND, None)
    else {
        panic!("no bind");
    };
    host.restart();
    let (mut client, memory) = (RawClient::connect(&host), Some(&owner.descriptors[2]));
    let reattach = |token| Request::Reattach { id, token, layout };
    let unknown = Reply::Denied(Denial::UnknownSocket);
    assert_eq!(client.ask(&reattach(token ^ 1), memory), unknown);

    let fixed = SealFlags::SHRINK | SealFlags::GROW;
    let unsound = [
        memfd(layout::TOTAL_BYTES, SealFlags::empty()),
        memfd(layout::TOTAL_BYTES, SealFlags::SHRINK),
        memfd(layout::TOTAL_BYTES - 4096, fixed),
        memfd(layout::TOTAL_BYTES, fixed | SealFlags::WRITE),
        std::io::pipe().unwrap().0.into(),
    ];
    for file in &unsound {
        for request in [
            reattach(token),
            Request::Adopt {
                addr: host.at(8),
                layout,
            },
        ] {
            let reply = client.ask(&request, Some(file));
            assert!(
                matches!(reply, Reply::Denied(Denial::Memory(_))),
                "{reply:?}"
            );
        }
    }
    assert!(matches!(
        client.ask(&reattach(token), None),
        Reply::Denied(_)
    ));
    assert!(matches!(
        client.ask(&reattach(token), memory),
        Reply::Bound { .. }
    ));
    // Once it is attached, the token admits the other processes that share it.
    let mut sharer = RawClient::connect(&host);
    assert_eq!(sharer.ask(&reattach(token ^ 1), memory), unknown);
    assert!(matches!(
        sharer.ask(&reattach(token), memory),
        Reply::Bound { .. }
    ));
}

#[test]
fn at_its_descriptor_limit_a_daemon_tells_newcomers_so_and_serves_the_rest() {
    let (here, there) = (Host::killable(), Host::up());
    let (resident, remote) = (here.bind(7), there.bind(7));
    let limit = Rlimit {
        current: Some(40),
        maximum: Some(40),
    };
    prlimit(Some(here.process().pid()), Resource::Nofile, limit).unwrap();
    let is_clear = |why: &str| why.contains("Too many open files");

    let sockets: Vec<_> = (0..40).map_while(|_| here.try_bind(0).ok()).collect();
    assert_fails!(here.try_bind(0), Error::Exhausted(why) if is_clear(&why));
    let idlers: Vec<_> = (0..10).map(|_| RawClient::connect(&here)).collect();
    assert_fails!(here.try_bind(0), Error::Exhausted(why) if is_clear(&why));
    assert_reaches(&sockets[0], &resident);
    assert_reaches(&resident, &remote);

    drop((sockets, idlers));
    assert_reaches(&eventually(|| here.try_bind(0).ok()), &resident);
}

#[test]
fn what_a_client_left_in_its_ring_is_sent_though_it_vanished_without_closing_or_ringing() {
    let host = Host::up();
    let (receiver, mut client) = (host.bind(7), RawClient::connect(&host));
    client.ask(&BIND, None);
    let memory = Mapping::open(&client.descriptors[2]).unwrap();
    wait_until(|| memory.load(layout::SEND.consumer_sleep().0, SeqCst) != 0);
    let mut sender = Sender::default();
    let permit = sender.reserve(&memory, host.at(7), 4, Terms::NONE).unwrap();
    memory.write(permit.offset, b"will");
    sender.commit(&memory, permit);
    sender.publish(&memory);
    drop(client);
    assert_eq!(recv(&receiver), b"will");
}
