//! A client cannot hold the daemon up with a descriptor that is slow to close.

use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rds_proto::limits::daemon::MAX_DISPOSALS_OF_USER;
use rds_proto::local::plain::{MAGIC, VERSION};
use rds_proto::local::{Reply, Request, WAKE_FRAME};
use rds_sock::shared::layout;
use rustix::net::sockopt::{set_socket_linger, set_socket_send_buffer_size};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::support::*;

/// A socket whose last close takes an hour, unless `listener` is closed.
fn lingering(listener: &TcpListener) -> TcpStream {
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    set_socket_send_buffer_size(&socket, 64 << 10).unwrap();
    set_socket_linger(&socket, Some(Duration::from_secs(3600))).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 64 << 10]).is_ok() {}
    socket
}

fn pass(client: &RawClient, bytes: &[u8], sockets: Vec<TcpStream>, flags: SendFlags) {
    let descriptors = Vec::from_iter(sockets.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&client.stream, &[IoSlice::new(bytes)], &mut control, flags).unwrap();
}

#[test]
fn a_socket_that_lingers_holds_up_nobody_however_it_is_passed() {
    let host = Host::killable();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let open_sockets = || {
        let path = format!("/proc/{}/fd", host.process().pid().as_raw_nonzero());
        let targets = std::fs::read_dir(path)
            .unwrap()
            .flatten()
            .flat_map(|entry| entry.path().read_link());
        targets
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count()
    };
    let at_first = open_sockets();
    let bind = frame(&Request::Bind {
        port: 0,
        layout: layout::VERSION,
    });
    let (plain, garbage) = ([MAGIC, VERSION], [9; 20_000]);
    for (before, count, flags) in [
        (&[][..], 1, SendFlags::empty()),
        (&[], 8, SendFlags::empty()),
        (&bind, 1, SendFlags::empty()),
        (&bind, 1, SendFlags::OOB),
        (&plain, 1, SendFlags::empty()),
        (&garbage, 1, SendFlags::empty()),
    ] {
        // So that the daemon's copy is the last.
        host.process().pause();
        let mut client = RawClient::connect(&host);
        client.stream.write_all(before).unwrap();
        (client.stream.write_all(&WAKE_FRAME.repeat(100))).unwrap();
        let sockets = (0..count).map(|_| lingering(&listener)).collect();
        pass(&client, &WAKE_FRAME[..1], sockets, flags);
        client.stream.shutdown(std::net::Shutdown::Write).unwrap();
        host.process().resume();
        client.last_words();
        assert!(matches!(
            RawClient::connect(&host).ask(&Request::Info, None),
            Reply::Info(_)
        ));
    }
    wait_until(|| open_sockets() <= at_first);
}

#[test]
fn one_user_ties_up_only_so_many_threads_with_sockets_that_linger() {
    let host = Host::killable();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let closers = || {
        let path = format!("/proc/{}/task", host.process().pid().as_raw_nonzero());
        let threads = std::fs::read_dir(path).unwrap().flatten();
        let names = threads.flat_map(|it| std::fs::read_to_string(it.path().join("comm")));
        names.filter(|name| name == "rds-disposal\n").count()
    };
    // Only once, since a pause ends any lingering.
    host.process().pause();
    let mut clients = [(); 2 * MAX_DISPOSALS_OF_USER].map(|()| RawClient::connect(&host));
    for client in &clients {
        let sockets = vec![lingering(&listener)];
        pass(client, &WAKE_FRAME, sockets, SendFlags::empty());
        client.stream.shutdown(std::net::Shutdown::Write).unwrap();
    }
    host.process().resume();
    clients
        .iter_mut()
        .for_each(|client| _ = client.last_words());
    wait_until(|| closers() == MAX_DISPOSALS_OF_USER);
}
