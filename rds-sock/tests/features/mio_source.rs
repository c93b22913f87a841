use mio::{Events, Interest, Poll, Token};
use rds_sock::RdsSocket;
use test_daemon::TestDaemon;

use crate::PATIENCE;

#[test]
fn mio_is_woken_for_each_datagram_whatever_the_interest() {
    let daemon = TestDaemon::start();
    let mut socket = RdsSocket::bind_at(daemon.path(), 0).unwrap();
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(4));
    poll.registry()
        .register(&mut socket, Token(0), Interest::WRITABLE)
        .unwrap();
    for round in 0..50 {
        socket.send_to(b"x", socket.local_addr()).unwrap();
        loop {
            poll.poll(&mut events, Some(PATIENCE)).unwrap();
            assert_eq!(events.iter().next().unwrap().token(), Token(round / 25));
            if std::iter::from_fn(|| socket.try_recv_from(&mut [0]).ok()).count() == 1 {
                break;
            }
        }
        if round == 24 {
            poll.registry()
                .reregister(&mut socket, Token(1), Interest::READABLE)
                .unwrap();
        }
    }
    poll.registry().deregister(&mut socket).unwrap();
    socket.send_to(b"x", socket.local_addr()).unwrap();
    socket.flush().unwrap();
    poll.poll(&mut events, Some(std::time::Duration::ZERO))
        .unwrap();
    assert!(events.is_empty());
}
