//! News of peers and of sockets.

use std::time::Duration;

use rds_sock::{Error, Event, Received, SocketId};

use crate::assert_fails;
use crate::support::*;

#[test]
fn a_watched_peer_is_reported_up_then_down_then_up_and_loses_nothing() {
    let (mut here, mut there) = (Host::down(), Host::killable());
    here.config.down_after = Duration::from_secs(1);
    here.start();
    let (watcher, receiver) = (here.bind(0), there.bind(7));
    watcher.watch_peer(there.ip()).unwrap();
    assert_eq!(next_event(&watcher), Event::PeerUp(there.ip()));
    there.restart_around(|there| {
        send(&watcher, b"kept", there.at(7));
        assert_eq!(next_event(&watcher), Event::PeerDown(there.ip()));
    });
    assert_eq!(next_event(&watcher), Event::PeerUp(there.ip()));
    assert_eq!(recv(&receiver), b"kept");
}

#[test]
fn a_peers_restart_is_reported_between_the_datagrams_of_its_two_lives() {
    let (mut here, mut there) = (Host::down(), Host::up());
    here.config.down_after = PATIENCE;
    here.start();
    let (watcher, sender) = (here.bind(7), there.bind(0));
    watcher.watch_all_peers(true).unwrap();
    assert_reaches(&watcher, &watcher);
    send(&sender, b"old", here.at(7));
    flush(&sender);
    there.restart_without_state();
    send(&sender, b"new", here.at(7));
    flush(&sender);

    assert_eq!(next_event(&watcher), Event::PeerUp(there.ip()));
    assert_eq!(watcher.take_event().unwrap(), None);
    assert_eq!(recv(&watcher), b"old");
    assert_eq!(next_event(&watcher), Event::PeerRestarted(there.ip()));
    assert_eq!(recv(&watcher), b"new");
}

#[test]
fn a_killed_process_is_reported_to_the_watchers_of_its_socket() {
    let (here, there) = (Host::up(), Host::up());
    for host in [&here, &there] {
        let (watcher, echo) = (here.bind(0), Child::echo(host, 7));
        send(&watcher, b"who?", host.at(7));
        let Ok(Received::Datagram { from, sender, .. }) = watcher.receive(&mut [0; 4]) else {
            panic!("no answer");
        };
        watcher.watch_socket(from, sender).unwrap();
        drop(echo);
        let closed = Event::SocketClosed {
            addr: from,
            id: sender,
        };
        wait_until(|| watcher.take_event().unwrap() == Some(closed));
        assert_reaches(&watcher, &host.bind(7));
    }
}

#[test]
fn a_sockets_closing_is_reported_after_its_last_datagram() {
    let (here, there) = (Host::up(), Host::up());
    let (watcher, sender) = (here.bind(7), there.bind(0));
    let (addr, id) = (sender.local_addr(), sender.id());
    watcher.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    watcher.watch_socket(addr, id).unwrap();
    for _ in 0..500 {
        send(&sender, &[0; 1000], here.at(7));
    }
    drop(sender);
    let mut datagrams = 0;
    loop {
        match watcher.receive(&mut [0; 1000]).unwrap() {
            Received::Datagram { .. } => datagrams += 1,
            Received::Event(event) if event == (Event::SocketClosed { addr, id }) => break,
            Received::Event(_) => {}
        }
    }
    assert_eq!(datagrams, 500);
}

#[test]
fn an_event_that_a_receive_passes_over_is_kept_and_an_ended_watch_gives_none() {
    let host = Host::up();
    let (watcher, watched, unwatched) = (host.bind(0), host.bind(7), host.bind(8));
    let (addr, id) = (host.at(7), watched.id());
    watcher.watch_socket(addr, id).unwrap();
    watcher.watch_socket(host.at(8), unwatched.id()).unwrap();
    watcher.unwatch_socket(host.at(8), unwatched.id()).unwrap();
    assert_reaches(&watcher, &watcher);
    drop((unwatched, watched));
    assert_reaches(&watcher, &watcher);
    assert_eq!(next_event(&watcher), Event::SocketClosed { addr, id });
    assert_eq!(watcher.take_event().unwrap(), None);

    // It is gone already, so a new watch ends at once.
    watcher.watch_socket(addr, id).unwrap();
    assert_eq!(next_event(&watcher), Event::SocketClosed { addr, id });
}

#[test]
fn watches_have_a_limit_and_ending_one_makes_room() {
    let (here, dead) = (Host::up(), Host::down());
    let watcher = here.bind(0);
    let watch = |id| watcher.watch_socket(dead.at(7), SocketId::from_bits(id));
    (1..=4096).try_for_each(watch).unwrap();
    assert_fails!(watch(5000), Error::TooManyWatches);
    (watcher.unwatch_socket(dead.at(7), SocketId::from_bits(1))).unwrap();
    watch(5000).unwrap();
}

#[test]
fn at_the_limit_of_unread_events_receives_fail_until_they_are_read_and_none_is_lost() {
    let host = Host::up();
    let watcher = host.bind(7);
    let closed = |id| Event::SocketClosed {
        addr: host.at(8),
        id,
    };
    let ids = || (1..=4096).map(SocketId::from_bits);
    ids()
        .try_for_each(|id| watcher.watch_socket(host.at(8), id))
        .unwrap();
    assert_reaches(&watcher, &watcher);
    let first = SocketId::from_bits(1);
    watcher.unwatch_socket(host.at(8), first).unwrap();
    watcher.watch_socket(host.at(8), first).unwrap();
    assert_fails!(watcher.recv(&mut []), Error::TooManyEvents);
    assert!(
        ids()
            .chain([first])
            .all(|id| next_event(&watcher) == closed(id))
    );
    assert_reaches(&watcher, &watcher);
}
