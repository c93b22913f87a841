//! Reservations, which bind even the daemon's own user. Tests with several users are in `system-tests`.

use rds_daemon::{Principal, Reservation};
use rds_sock::{Error, Event, Fate, Group};

use crate::assert_fails;
use crate::support::plain::{self, PlainClient};
use crate::support::{Host, assert_reaches, failures, flush, next_event, recv, send};

/// Port 7, the service `ledger`, and the groups from `audit` on, for somebody who is not us.
fn reserve_for_another(host: &mut Host) {
    let mut reservation = Reservation::default();
    reservation.ports = vec![7..=7];
    reservation.services = vec!["ledger".parse().unwrap()];
    reservation.groups = vec!["audit*".parse().unwrap()];
    reservation.users = vec![Principal::User(rustix::process::geteuid().as_raw() + 1)];
    host.config.policy.reservations = vec![reservation];
}

fn strict_host() -> Host {
    let mut host = Host::down();
    reserve_for_another(&mut host);
    host.start();
    host
}

#[test]
fn what_is_reserved_for_another_is_refused_counted_and_logged() {
    let host = strict_host();
    let refusal = host.try_bind(7).unwrap_err();
    assert_eq!(refusal.errno(), libc::EACCES);
    assert!(refusal.hint().unwrap().contains("[[reserve]]"));
    assert_fails!(Err::<(), _>(refusal), Error::Forbidden(why) if why.contains("port 7"));

    let socket = host.bind(8);
    let mgid = "audit".parse::<Group>().unwrap().mgid().to_string();
    assert_fails!(socket.register_service("ledger"), Error::Forbidden(_));
    assert_fails!(socket.join_group("audit.eu"), Error::Forbidden(_));
    assert_fails!(socket.join_group(&mgid), Error::Forbidden(why) if why.contains("its name"));
    socket.register_service("ledger2").unwrap();
    socket.join_group("news").unwrap();

    let mut directory = host.directory();
    assert_eq!(directory.services().unwrap().len(), 1);
    assert_eq!(directory.groups().unwrap().len(), 1);
    assert_eq!(host.counter("requests_forbidden"), 4);
    assert!(host.log().contains("may not have service/ledger"));
}

#[test]
fn a_client_of_plain_frames_is_refused_the_same() {
    let host = strict_host();
    let client = PlainClient::connect(&host);
    client.write(&plain::frame(1, plain::BIND, &7u16.to_be_bytes()));
    let (code, _, text) = client.last_words();
    assert_eq!(code, plain::FORBIDDEN);
    assert!(text.contains("may not bind port 7"), "{text}");

    let client = PlainClient::bind(&host, 8);
    for name in ["service/ledger", "group/audit"] {
        let error = client.ask(plain::HOLD, name.as_bytes(), plain::ERROR);
        assert_eq!(error[0], plain::FORBIDDEN);
    }
    client.ask(plain::HOLD, b"group/news", plain::DONE);
}

#[test]
fn neither_port_0_nor_a_group_gets_a_reserved_port_or_a_low_one() {
    let mut host = Host::down();
    let mut reservation = Reservation::default();
    reservation.ports = vec![1025..=39_999, 40_001..=65_535];
    host.config.policy.reservations = vec![reservation];
    host.start();
    let socket = host.bind(0);
    assert_eq!(socket.local_addr().port(), 40_000);
    socket.join_group("news").unwrap();
    assert_fails!(host.try_bind(1024), Error::PortInUse { .. });
    assert_fails!(host.try_bind(0), Error::Exhausted(why) if why.contains("reserved"));
}

#[test]
fn an_open_socket_keeps_what_it_has_through_a_restart_with_a_stricter_policy() {
    let mut host = Host::up();
    let (socket, sender) = (host.bind(7), host.bind(8));
    socket.register_service("ledger").unwrap();
    socket.join_group("audit").unwrap();
    reserve_for_another(&mut host);
    host.restart();

    for to in ["service/ledger", "group/audit"] {
        send(&sender, to.as_bytes(), to);
        assert_eq!(recv(&socket), to.as_bytes());
    }
    assert_fails!(socket.join_group("audit.eu"), Error::Forbidden(_));
    assert!(host.log().contains("keeps what it has"));
    drop(socket);
    assert_fails!(host.try_bind(7), Error::Forbidden(_));
}

#[test]
fn a_socket_that_may_not_have_its_port_back_after_lost_state_accounts_for_all_it_holds() {
    let mut host = Host::killable();
    let socket = host.bind(7);
    send(&socket, b"unread", host.at(7));
    flush(&socket);
    host.process().pause();
    let unsent = send(&socket, b"in the ring", host.at(7));
    host.stop();
    std::fs::remove_dir_all(host.state_dir()).unwrap();
    reserve_for_another(&mut host);
    host.start();

    assert_fails!(socket.send_to(b"", host.at(7)), Error::Forbidden(why) if why.contains("port 7"));
    assert_eq!(failures(&socket), [(unsent, Fate::Cancelled)]);
    assert_eq!(recv(&socket), b"unread");
    assert_fails!(socket.recv(&mut []), Error::Forbidden(_));
}

#[test]
fn a_socket_is_told_of_each_name_that_it_may_not_have_back_after_lost_state() {
    let mut host = Host::up();
    let socket = host.service("ledger");
    let audit = socket.join_group("audit").unwrap();
    reserve_for_another(&mut host);
    host.restart_without_state();

    let events = [next_event(&socket), next_event(&socket)];
    assert!(events.contains(&Event::ServiceLost("ledger".parse().unwrap())));
    assert!(events.contains(&Event::GroupLost(audit)), "{events:?}");
    assert_eq!(host.directory().groups().unwrap(), []);
    assert_reaches(&socket, &socket);
}
