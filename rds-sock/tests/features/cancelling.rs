//! A future that is dropped has done nothing.

use std::pin::pin;

use rds_sock::Error;
use test_daemon::TestDaemon;

use crate::{absent_host, bind, congest, is_pending, next, soon};

#[tokio::test]
async fn a_dropped_send_has_sent_nothing() {
    let near = TestDaemon::start();
    let (sender, (mut far, receiver)) = (bind(&near).await, absent_host().await);
    let to = receiver.local_addr();
    let accepted = congest(&sender, to);
    assert!(is_pending(pin!(sender.send_to(b"dropped", to))).await);

    far.resume();
    let (sent, ()) = tokio::join!(soon(sender.send_to(b"kept", to)), async {
        for _ in 0..accepted {
            assert_eq!(next(&receiver).await.len(), 1000);
        }
        assert_eq!(next(&receiver).await, b"kept");
    });
    sent.unwrap();
}

#[tokio::test]
async fn a_dropped_receive_has_taken_nothing_even_once_woken() {
    let daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    {
        let mut buf = [0; 8];
        let mut receive = pin!(socket.recv_from(&mut buf));
        assert!(is_pending(receive.as_mut()).await);
        socket.send_to(b"kept", socket.local_addr()).await.unwrap();
        soon(socket.flush()).await.unwrap();
    }
    assert_eq!(next(&socket).await, b"kept");
}

#[tokio::test]
async fn a_dropped_flush_loses_no_report() {
    let near = TestDaemon::start();
    let (socket, (_far, absent)) = (bind(&near).await, absent_host().await);
    let refused = std::net::SocketAddr::new(near.addr(), 9);
    socket.send_to(b"waits", absent.local_addr()).await.unwrap();
    socket.send_to(b"refused", refused).await.unwrap();
    // The daemon takes the ring in order, so by this one's return the other has its report.
    socket.send_to(b"after", socket.local_addr()).await.unwrap();
    next(&socket).await;
    assert!(is_pending(pin!(socket.flush())).await);

    soon(socket.cancel_sent_to(absent.local_addr()))
        .await
        .unwrap();
    let Err(Error::Undelivered(reports)) = soon(socket.flush()).await else {
        panic!("no reports");
    };
    assert_eq!(reports.len(), 2);
    assert!(reports.iter().any(|report| report.destination() == refused));
}

#[tokio::test]
async fn the_answer_to_a_dropped_call_is_not_given_to_a_later_one() {
    let daemon = TestDaemon::start();
    let (client, server) = (bind(&daemon).await, bind(&daemon).await);
    let unknown = soon(client.send_to(b"x", "service/db")).await;
    assert!(matches!(unknown, Err(Error::UnknownService { .. })));
    is_pending(pin!(client.send_to(b"dropped", "service/db"))).await;
    soon(client.resolve("service/other")).await.unwrap_err();

    is_pending(pin!(server.register_service("db"))).await;
    soon(server.unregister_service("db")).await.unwrap();
    soon(server.register_service("db")).await.unwrap();

    soon(client.send_to(b"kept", "service/db")).await.unwrap();
    assert_eq!(next(&server).await, b"kept");
}
