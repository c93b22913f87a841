//! The optional features, against a daemon on a thread.

mod cancelling;
mod cost;
mod messages;
mod mio_source;
mod tasks;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rds_sock::tokio::RdsSocket;
use rds_sock::{Error, SendOptions};
use test_daemon::TestDaemon;

const PATIENCE: Duration = Duration::from_secs(30);

async fn bind(daemon: &TestDaemon) -> Arc<RdsSocket> {
    Arc::new(RdsSocket::bind_at(daemon.path(), 0).await.unwrap())
}

/// Fails on a lost wake-up, which `timeout` would hide by polling once more at its end.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("a call was never woken"),
        value = future => value,
    }
}

/// Polls once, as far as the call can go.
async fn is_pending(future: Pin<&mut impl Future>) -> bool {
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    poll_fn(|context| Poll::Ready(future.as_mut().poll(context).is_pending())).await
}

/// Sends until `to`, which must be out of reach, is congested. Returns how many were accepted.
fn congest(socket: &RdsSocket, to: SocketAddr) -> usize {
    socket.set_send_buffer_size(4096).unwrap();
    let is_accepted = |_: &usize| match socket.try_send_with(&[0; 1000], to, SendOptions::new()) {
        Ok(_) => true,
        Err(Error::Congested(_)) => false,
        Err(error) => panic!("{error}"),
    };
    (0..).take_while(is_accepted).count()
}

/// A daemon that has been stopped, and a socket of its own that outlives that.
async fn absent_host() -> (TestDaemon, Arc<RdsSocket>) {
    let mut daemon = TestDaemon::start();
    let socket = bind(&daemon).await;
    daemon.stop();
    (daemon, socket)
}

async fn next(socket: &RdsSocket) -> Vec<u8> {
    soon(socket.recv_in_place(|payload, _| payload.to_vec()))
        .await
        .unwrap()
}
