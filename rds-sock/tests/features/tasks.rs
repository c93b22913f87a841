//! Tasks that share a socket are all woken, and none holds up the runtime.

use std::pin::pin;
use std::sync::Arc;

use rds_sock::tokio::RdsSocket;
use rds_sock::{Error, Event, Received};
use test_daemon::TestDaemon;
use tokio::task::JoinSet;

use crate::{absent_host, bind, congest, is_pending, next, soon};

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_tasks_send_receive_and_flush_on_one_socket_through_restarts() {
    const TASKS: u32 = 6;
    const EACH: u32 = 1500;
    let mut daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    socket.set_send_buffer_size(4096).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let (progress, mut received) = tokio::sync::mpsc::channel(1);
    let mut tasks = JoinSet::new();
    for task in 0..TASKS {
        let (sender, receiver, progress) = (socket.clone(), socket.clone(), progress.clone());
        tasks.spawn(async move {
            for number in task * EACH..(task + 1) * EACH {
                let payload = number.to_be_bytes().repeat(50);
                sender.send_to(&payload, sender.local_addr()).await.unwrap();
                if number % 100 == 0 {
                    sender.flush().await.unwrap();
                }
            }
        });
        tasks.spawn(async move {
            for _ in 0..EACH {
                let number = *next(&receiver).await.first_chunk().unwrap();
                progress.send(u32::from_be_bytes(number)).await.unwrap();
            }
        });
    }
    let mut numbers = Vec::new();
    for count in 1..=TASKS * EACH {
        numbers.push(soon(received.recv()).await.unwrap());
        if count % 2000 == 0 {
            daemon.stop();
            daemon.resume();
        }
    }
    soon(tasks.join_all()).await;
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..TASKS * EACH));
}

#[tokio::test]
async fn a_waiter_hears_of_a_new_daemon_that_another_call_found() {
    let (mut daemon, socket) = absent_host().await;
    let waiter = tokio::spawn({
        let socket = socket.clone();
        async move { socket.send_to(b"x", socket.local_addr()).await }
    });
    tokio::task::yield_now().await;
    // The runtime does not run meanwhile, so it sees nothing of the search.
    daemon.resume();
    while !socket.is_attached() {
        socket.take_report().unwrap();
        std::thread::yield_now();
    }
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test]
async fn no_call_blocks_while_the_daemon_is_away_and_all_end_when_it_has_lost_its_state() {
    let (mut daemon, socket) = absent_host().await;
    let (me, host) = (socket.local_addr(), daemon.addr());
    let mut calls = pin!(async {
        tokio::try_join!(
            socket.register_service("db"),
            socket.join_group("news"),
            socket.watch_cluster(true),
            socket.watch_peer(host),
            socket.wait_for_room(me),
            socket.send_to(b"first", me),
        )
    });
    assert!(is_pending(calls.as_mut()).await);
    daemon.lose_state();
    daemon.resume();
    soon(calls).await.unwrap();
    soon(socket.send_to(b"second", "service/db")).await.unwrap();
    assert_eq!(next(&socket).await, b"first");
    assert_eq!(next(&socket).await, b"second");
    soon(socket.send_to(b"third", "group/news")).await.unwrap();
    assert_eq!(next(&socket).await, b"third");
}

#[tokio::test]
async fn every_waiter_learns_that_the_port_is_lost_when_another_call_finds_it() {
    let (mut daemon, socket) = absent_host().await;
    let mut waiters = JoinSet::new();
    for _ in 0..3 {
        let socket = socket.clone();
        waiters.spawn(async move { socket.recv(&mut [0; 8]).await });
    }
    tokio::task::yield_now().await;
    daemon.lose_state();
    daemon.resume();
    let port = socket.local_addr().port();
    let _usurper = rds_sock::RdsSocket::bind_at(daemon.path(), port).unwrap();
    while socket.take_report().is_ok() {
        std::thread::yield_now();
    }
    for outcome in soon(waiters.join_all()).await {
        assert!(
            matches!(outcome, Err(Error::PortLost { .. })),
            "{outcome:?}"
        );
    }
}

#[tokio::test]
async fn a_congested_destination_holds_up_no_other() {
    let near = TestDaemon::start();
    let (socket, (_far, absent)) = (bind(&near).await, absent_host().await);
    congest(&socket, absent.local_addr());
    let mut stuck = pin!(socket.send_to(b"stuck", absent.local_addr()));
    assert!(is_pending(stuck.as_mut()).await);
    socket.send_to(b"free", socket.local_addr()).await.unwrap();
    soon(socket.flush_to(socket.local_addr())).await.unwrap();
    assert_eq!(next(&socket).await, b"free");
}

#[tokio::test]
async fn a_socket_that_is_always_ready_lets_other_tasks_run() {
    let daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    let other = tokio::spawn(async {});
    for _ in 0..2000 {
        socket.send_to(b"x", socket.local_addr()).await.unwrap();
    }
    assert!(other.is_finished());
}

#[tokio::test]
async fn a_dropped_socket_delivers_what_it_sent_and_a_closed_one_frees_its_port() {
    let daemon = TestDaemon::start();
    let (receiver, sender) = (bind(&daemon).await, bind(&daemon).await);
    let (addr, id) = (sender.local_addr(), sender.id());
    receiver.watch_socket(addr, id).await.unwrap();
    sender
        .send_to(b"last", receiver.local_addr())
        .await
        .unwrap();
    drop(sender);
    assert_eq!(next(&receiver).await, b"last");
    let closed = Received::Event(Event::SocketClosed { addr, id });
    while soon(receiver.receive(&mut [])).await.unwrap() != closed {}

    let port = receiver.local_addr().port();
    soon(Arc::into_inner(receiver).unwrap().close())
        .await
        .unwrap();
    RdsSocket::bind_at(daemon.path(), port).await.unwrap();
}

#[tokio::test]
async fn a_hosts_name_is_looked_up() {
    let daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    let expected = "127.0.0.1:7".parse().unwrap();
    assert_eq!(socket.resolve("localhost:7").await.unwrap(), expected);
    assert_eq!(socket.resolve(("localhost", 7)).await.unwrap(), expected);
    let portless = socket.send_to(b"x", "localhost").await;
    assert!(matches!(portless, Err(Error::Unresolved { .. })));
}
