//! Names for sockets: registering them, finding them, and following them.

use std::thread;

use rds_sock::{Error, Event, Fate, Refusal, SendOptions};

use crate::assert_fails;
use crate::support::*;

#[test]
fn a_name_reaches_its_socket_from_any_host_and_is_listed() {
    let [master, here, there] = Host::cluster();
    let server = there.service("ledger");
    for host in [&master, &here, &there] {
        let client = host.bind(0);
        let id = send(&client, b"debit 40", "service/ledger");
        assert_eq!(id.destination(), server.local_addr());
        assert_eq!(recv(&server), b"debit 40");
        flush(&client);
    }
    let listed = here.directory().services().unwrap();
    let listed: Vec<_> = listed
        .iter()
        .map(|service| (service.name.as_str(), service.addr, service.id))
        .collect();
    assert_eq!(listed, [("ledger", server.local_addr(), server.id())]);
}

#[test]
fn a_second_registration_fails_and_names_the_holder() {
    let [here, there] = Host::cluster();
    let first = there.service("ledger");
    first.register_service("ledger").unwrap();
    for host in [&here, &there] {
        assert_fails!(
            host.bind(0).register_service("ledger"),
            Error::NameTaken { holder, .. } if holder == first.local_addr()
        );
    }
}

#[test]
fn a_name_goes_with_its_socket_and_later_sends_follow_it() {
    let [master, here, there] = Host::cluster();
    let client = here.bind(0);
    client.connect("service/ledger").unwrap();
    for host in [&there, &master, &here, &there] {
        let server = host.bind(0);
        wait_until(|| server.register_service("ledger").is_ok());
        client.send(b"hello").unwrap();
        assert_eq!(recv(&server), b"hello");
    }
    flush(&client);
    wait_until(|| here.directory().services().unwrap().is_empty());
    assert_fails!(
        client.send(b"anyone?"),
        Error::UnknownService { host: None, .. }
    );
}

#[test]
fn a_datagram_is_pinned_to_the_socket_that_had_the_name() {
    let [here, there] = Host::cluster();
    let (client, server) = (here.bind(0), there.service("ledger"));
    server.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for _ in 0..3 {
        send(&client, &[0; 200_000], "service/ledger");
    }
    let port = server.local_addr().port();
    there.await_counter("datagrams_delivered", 1);
    drop(server);
    // Whether they arrive before this bind or after it, they are not for it.
    let heir = there.bind(port);
    let fates = failures(&client);
    assert!(fates.iter().all(|(_, fate)| matches!(
        fate,
        Fate::Refused(Refusal::NoSocket | Refusal::OtherSocket)
    )));
    assert_reaches(&client, &heir);
}

#[test]
fn a_send_that_waits_for_a_stuck_holder_follows_the_name() {
    let [here, there] = Host::cluster();
    let (client, stuck) = (here.bind(0), there.service("ledger"));
    client.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    stuck.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for _ in 0..2 {
        send(&client, &[0; 200_000], "service/ledger");
    }
    thread::scope(|scope| {
        let sending = blocked(scope, || client.send_to(b"moved", "service/ledger"));
        stuck.unregister_service("ledger").unwrap();
        // For a moment nobody has the name, and the send says so.
        assert_fails!(sending.join().unwrap(), Error::UnknownService { .. });
    });
}

#[test]
fn a_host_is_asked_for_a_name_with_no_master() {
    let (here, there) = (Host::up(), Host::up());
    let (client, server) = (here.bind(0), there.service("ledger"));
    let at = |name| format!("service/{name}@{}", there.ip());
    send(&client, b"direct", at("ledger"));
    assert_eq!(recv(&server), b"direct");
    assert_fails!(
        client.send_to(b"", "service/ledger"),
        Error::UnknownService { host: None, .. }
    );
    assert_fails!(client.send_to(b"", at("other")), Error::UnknownService { host: Some(host), .. } if host == there.ip());

    server.unregister_service("ledger").unwrap();
    let heir = there.service("ledger");
    wait_until(|| client.resolve(at("ledger")).unwrap() == heir.local_addr());
}

#[test]
fn a_host_that_is_down_is_named_when_it_does_not_answer() {
    let (here, gone) = (Host::up(), Host::down());
    assert_fails!(
        here.bind(0).send_to(b"", format!("service/ledger@{}", gone.ip())),
        Error::HostSilent(host) if host == gone.ip()
    );
}

#[test]
fn a_non_blocking_send_to_a_new_name_is_woken_when_it_is_resolved() {
    let [here, there] = Host::cluster();
    let (client, server) = (here.bind(0), there.service("ledger"));
    client.set_nonblocking(true).unwrap();
    let send = || client.send_with(b"soon", "service/ledger", SendOptions::new());
    let poller = Poller::new(&client, Trigger::Edge);
    while let Err(error) = send() {
        assert!(matches!(error, Error::WouldBlock), "{error}");
        poller.sleep();
    }
    assert_eq!(recv(&server), b"soon");
    assert_eq!(client.take_room().unwrap(), None);
}

#[test]
fn a_name_outlives_its_daemon_with_or_without_its_state() {
    let [here, mut there] = Host::cluster();
    let (client, server) = (here.bind(0), there.service("ledger"));
    for restart in [Host::restart, Host::restart_without_state] {
        restart(&mut there);
        wait_until(|| server.take_event().unwrap().is_none() && server.is_attached());
        wait_until(|| {
            (here.directory().services().unwrap().iter()).any(|service| service.id == server.id())
        });
        send(&client, b"still there", "service/ledger");
        assert_eq!(recv(&server), b"still there");
    }
}

#[test]
fn at_a_merge_one_holder_keeps_the_name_and_the_other_is_told() {
    let (here, mut there) = (Host::up(), Host::up());
    let holders = [here.service("ledger"), there.service("ledger")];
    there.config.join = vec![here.ip().to_string()];
    there.restart();
    let loser = eventually(|| {
        let lost = |holder: &rds_sock::RdsSocket| {
            holder.take_event().unwrap() == Some(Event::ServiceLost("ledger".parse().unwrap()))
        };
        holders.iter().position(lost)
    });
    let winner = &holders[1 - loser];
    for host in [&here, &there] {
        send(&host.bind(0), b"for the one", "service/ledger");
        assert_eq!(recv(winner), b"for the one");
    }
    assert_eq!(winner.take_event().unwrap(), None);
}
