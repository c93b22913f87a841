//! The daemon's account of itself comes in pages, so that no request takes it long.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use rds_proto::limits::daemon::PAGE_ROWS;
use rds_proto::local::{Bookmark, Reply, Request};

use crate::support::plain::PlainClient;
use crate::support::*;

#[test]
fn pages_are_small_and_have_each_lasting_row_once_though_others_come_and_go() {
    // Each socket takes two descriptors of the 1,024 that all these tests may have to share.
    const ROWS: u16 = PAGE_ROWS as u16 + 20;
    let mut host = Host::down();
    // So that its calls reach no other test's daemon.
    host.config.port = 16_999;
    host.start();
    let _clients = Vec::from_iter((0..ROWS).map(|index| PlainClient::bind(&host, 10 + index)));
    let sender = host.bind(7);
    sender.set_linger(MOMENT).unwrap();
    for index in 0..ROWS {
        let peer = Ipv4Addr::from_bits(0x7f00_0100 + u32::from(index));
        send(&sender, b"waits", SocketAddr::new(peer.into(), 7));
    }
    wait_until(|| host.info().sessions.len() == ROWS.into());

    let (mut asker, mut next) = (RawClient::connect(&host), Some(Bookmark::FIRST));
    let (mut ports, mut peers, mut users) = (Vec::new(), BTreeSet::new(), 0);
    let mut passing = Vec::new();
    while let Some(from) = next {
        let Reply::Page(page) = asker.ask(&Request::Page(from), None) else {
            panic!("it gave no page");
        };
        assert!(page.sockets.len() + page.sessions.len() + page.users.len() <= PAGE_ROWS);
        ports.extend(page.sockets.iter().map(|socket| socket.port));
        for session in page.sessions {
            assert!(peers.insert(session.peer) && session.queued_bytes == 9);
        }
        (users, next) = (users + page.users.len(), page.next);
        passing = Vec::from_iter((0..8).map(|_| host.bind(0)));
    }
    drop(passing);
    ports.retain(|port| (10..10 + ROWS).contains(port));
    ports.sort_unstable();
    assert_eq!(ports, Vec::from_iter(10..10 + ROWS));
    assert_eq!((peers.len(), users), (ROWS.into(), 1));

    drop(sender);
    wait_until(|| host.info().sessions.iter().all(|it| it.queued_bytes == 0));
}
