//! What a sender learns of its datagrams.

use std::thread;
use std::time::Duration;

use rds_sock::{Error, Fate, Refusal, SendOptions};

use crate::assert_fails;
use crate::support::*;

const NO_SOCKET: Fate = Fate::Refused(Refusal::NoSocket);

#[test]
fn a_refusal_names_its_datagrams_is_read_once_and_stops_no_later_one() {
    let (here, there) = (Host::up(), Host::up());
    let sender = here.bind(0);
    for host in [&here, &there] {
        let ids = [0, 100, 300_000].map(|len| send(&sender, &payload(0, len), host.at(7)));
        assert_eq!(failures(&sender), ids.map(|id| (id, NO_SOCKET)));
        assert_eq!(sender.take_report().unwrap(), None);
        assert_reaches(&sender, &host.bind(7));
    }
}

#[test]
fn unread_reports_merge_into_one_range() {
    let host = Host::up();
    let sender = host.bind(0);
    let ids: Vec<_> = (0..10_000)
        .map(|_| send(&sender, b"", host.at(7)))
        .collect();
    assert_fails!(
        sender.flush(),
        Error::Undelivered(reports) if reports.len() == 1 && reports[0].ids().eq(ids.clone())
    );
}

#[test]
fn at_the_limit_of_unread_reports_sends_fail_until_they_are_read_and_none_is_lost() {
    let host = Host::up();
    let sender = host.bind(7);
    let sent = (8..u16::MAX)
        .take_while(|&port| sender.send_to(b"", host.at(port)).is_ok())
        .count();
    assert_fails!(sender.send_to(b"", host.at(7)), Error::TooManyReports);
    assert!(sent >= 4096);
    assert_eq!(failures(&sender).len(), sent);
    assert_reaches(&sender, &sender);
}

#[test]
fn a_flush_that_times_out_names_the_destination_and_cancels_nothing() {
    let (here, mut there) = (Host::up(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    there.restart_around(|there| {
        let to = there.at(7);
        send(&sender, b"patient", to);
        assert_fails!(sender.flush_timeout(MOMENT), Error::TimedOut(Some(at)) if at == to);
        assert_fails!(sender.flush_timeout(Duration::ZERO), Error::TimedOut(_));
        assert_fails!(sender.flush_to(to, Some(MOMENT)), Error::TimedOut(_));
    });
    flush(&sender);
    assert_eq!(recv(&receiver), b"patient");
}

#[test]
fn flushing_one_destination_ignores_the_datagrams_and_reports_of_others() {
    let (here, dead) = (Host::up(), Host::down());
    let sender = here.bind(7);
    send(&sender, b"waits", dead.at(7));
    let refused = send(&sender, b"refused", here.at(8));
    here.await_counter("datagrams_refused", 1);
    assert_reaches(&sender, &sender);
    assert_fails!(
        sender.flush_to(here.at(8), Some(PATIENCE)),
        Error::Undelivered(reports) if reports[0].covers(refused)
    );
}

#[test]
fn a_cancel_ends_another_threads_flush_and_its_datagrams_never_arrive() {
    let (here, mut there) = (Host::up(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    there.restart_around(|there| {
        let ids = [b"one", b"two"].map(|payload| send(&sender, payload, there.at(7)));
        thread::scope(|scope| {
            let flusher = blocked(scope, || failures(&sender));
            promptly(|| sender.cancel_sent_to(there.at(7))).unwrap();
            assert_eq!(flusher.join().unwrap(), ids.map(|id| (id, Fate::Cancelled)));
        });
    });
    assert_reaches(&sender, &receiver);
}

#[test]
fn a_datagram_cancelled_after_its_transmission_is_unknown() {
    let (here, there) = (Host::up(), Host::killable());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    assert_reaches(&sender, &receiver);
    there.process().pause();
    let id = send(&sender, b"on the wire", there.at(7));
    here.await_counter("runs_sent", 2);
    sender.cancel_sent_to(there.at(7)).unwrap();
    assert_eq!(failures(&sender), [(id, Fate::Unknown)]);
    there.process().resume();
}

#[test]
fn a_deadline_expires_its_own_datagram_and_not_its_neighbours() {
    let (here, mut there) = (Host::up(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    let expired = there.restart_around(|there| {
        let (to, options) = (there.at(7), SendOptions::new());
        send(&sender, b"first", to);
        let by_option = sender.send_with(b"x", to, options.time_to_live(MOMENT));
        sender.set_time_to_live(Some(MOMENT)).unwrap();
        let by_default = send(&sender, b"y", to);
        (sender.send_with(b"last", to, options.time_to_live(Duration::MAX))).unwrap();
        here.await_counter("datagrams_expired", 2);
        [by_option.unwrap(), by_default]
    });
    assert_eq!(failures(&sender), expired.map(|id| (id, Fate::Expired)));
    assert_eq!([recv(&receiver), recv(&receiver)], [&b"first"[..], b"last"]);
}

#[test]
fn a_closed_sockets_datagrams_end_with_its_linger_time_and_are_counted_and_logged() {
    let (here, dead) = (Host::up(), Host::down());
    let sender = here.bind(9);
    sender.set_linger(MOMENT).unwrap();
    send(&sender, b"orphan", dead.at(7));
    drop(sender);
    here.await_counter("datagrams_failed_after_close", 1);
    assert_eq!(here.socket_info(9), None);
    assert!(here.log().contains("were not delivered"));
}

#[test]
fn a_pinned_datagram_reaches_that_socket_and_no_later_owner_of_the_port() {
    let (here, there) = (Host::up(), Host::up());
    let sender = here.bind(0);
    for host in [&here, &there] {
        let first = host.bind(7);
        let pinned = SendOptions::new().pinned_to(first.id());
        sender.send_with(b"yours", host.at(7), pinned).unwrap();
        assert_eq!(recv(&first), b"yours");
        drop(first);

        let second = host.bind(7);
        let id = sender.send_with(b"not yours", host.at(7), pinned).unwrap();
        assert_eq!(
            failures(&sender),
            [(id, Fate::Refused(Refusal::OtherSocket))]
        );
        assert_reaches(&sender, &second);
    }
}
