//! Reports tell the truth, and `flush` waits for them.

use rds_proto::datagram::Refusal;
use rds_sock::shared::layout::MAX_UNREAD_REPORTS;

use super::*;

const NO_SOCKET: Fate = Fate::Refused(Refusal::NoSocket);

#[test]
fn a_datagram_for_an_unbound_port_is_refused_and_stops_no_later_one() {
    for host in [A, C] {
        let (mut cluster, sender, _) = pair();
        cluster.send(sender, cluster.addr(host, PORT), 100 * KIB);
        cluster.run_until(|c| fates(&c[sender]) == [(NO_SOCKET, 1)]);
        let latecomer = cluster.bind(host, PORT);
        cluster.send(sender, cluster.addr(host, PORT), 20);
        cluster.finish();
        assert_eq!(cluster[latecomer].lengths(), [20]);
    }
}

#[test]
fn a_refusal_outlives_its_connection_and_its_daemon() {
    let (mut cluster, sender, _) = connected_pair();
    cluster.network.cut(B, A);
    cluster.send(sender, cluster.addr(B, PORT + 1), 10);
    cluster.run_until(|c| c.counter(B, "datagrams_turned_away") == 1);
    cluster.kill(B, ms(1));
    cluster.run_for(ms(10));
    let latecomer = cluster.bind(B, PORT + 1);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(NO_SOCKET, 1)]);
    assert_eq!(cluster[latecomer].seen, []);
}

#[test]
fn cancelled_datagrams_are_never_delivered_and_later_ones_are() {
    let (mut cluster, sender, receiver) = pair();
    let to = cluster[receiver].addr;
    cluster.network.isolate(B);
    cluster.send_all(sender, to, [10, 20, 30]);
    cluster.cancel(sender, to);
    cluster.send(sender, to, 40);
    let took = cluster.run_until(|c| !c[sender].is_flushing());
    assert!(took < ms(1), "a cancel does not wait for the destination");
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Cancelled, 3)]);
    assert_eq!(cluster[receiver].lengths(), [40]);
}

#[test]
fn a_datagram_cancelled_after_transmission_is_unknown() {
    let (mut cluster, sender, receiver) = connected_pair();
    let to = cluster[receiver].addr;
    cluster.network.cut(B, A);
    cluster.send(sender, to, 10);
    cluster.run_until(|c| c[receiver].lengths() == [10]);
    cluster.cancel(sender, to);
    cluster.send(sender, to, 20);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Unknown, 1)]);
    assert_eq!(cluster[receiver].lengths(), [10, 20]);
}

#[test]
fn a_large_datagram_cancelled_half_way_leaves_nothing_at_the_receiver() {
    let (mut cluster, sender, receiver) = connected_pair();
    slow_down(&mut cluster);
    cluster.send(sender, cluster[receiver].addr, MIB);
    cluster.run_for(ms(30));
    cluster.cancel(sender, cluster[receiver].addr);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Cancelled, 1)]);
    assert_eq!(cluster.counter(B, "partial_datagrams_dropped"), 1);
}

#[test]
fn a_datagram_expires_on_time_even_behind_one_with_no_deadline() {
    let (mut cluster, sender, receiver) = pair();
    cluster.network.isolate(B);
    let messages = [10.into(), expiring(20, ms(100)), 30.into()];
    cluster.send_all(sender, cluster[receiver].addr, messages);
    let took = cluster.run_until(|c| !c[sender].reports.is_empty());
    assert!((ms(100)..ms(101)).contains(&took), "{took:?}");
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Expired, 1)]);
    assert_eq!(cluster[receiver].lengths(), [10, 30]);
}

#[test]
fn a_datagram_that_expires_after_transmission_is_unknown() {
    let (mut cluster, sender, receiver) = connected_pair();
    cluster.network.isolate(B);
    cluster.send(sender, cluster[receiver].addr, expiring(20, ms(100)));
    cluster.run_for(ms(101));
    assert_eq!(fates(&cluster[sender]), [(Fate::Unknown, 1)]);
    cluster.finish();
}

#[test]
fn a_datagram_without_a_deadline_waits_for_ever() {
    let (mut cluster, sender, receiver) = pair();
    cluster.network.isolate(B);
    cluster.send(sender, cluster[receiver].addr, 10);
    cluster.run_for(ms(600_000));
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [10]);
}

#[test]
fn a_pinned_datagram_is_refused_by_the_next_owner_of_the_port() {
    let (mut cluster, sender, first) = pair();
    let (to, pin) = (cluster[first].addr, Some(cluster[first].id));
    let pinned = |len: usize| Message { pin, ..len.into() };
    cluster.send(sender, to, pinned(10));
    cluster.run_until(|c| c[first].lengths() == [10]);
    cluster.close(first);
    cluster.run_for(ms(1));
    let second = cluster.bind(B, PORT);
    cluster.send_all(sender, to, [pinned(20), 30.into()]);
    cluster.finish();
    let refused = Fate::Refused(Refusal::OtherSocket);
    assert_eq!(fates(&cluster[sender]), [(refused, 1)]);
    assert_eq!(cluster[second].seen, [datagram(&cluster[sender], 30)]);
}

#[test]
fn a_flush_covers_the_sends_before_it_and_returns_their_failures() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_taking_reports(sender, false);
    cluster.network.isolate(C);
    cluster.send(sender, cluster[receiver].addr, 10);
    cluster.send(sender, cluster.addr(B, PORT + 1), 20);
    cluster.flush(sender, None);
    cluster.send(sender, cluster.addr(C, PORT), 30);
    cluster.run_until(|c| !c[sender].is_flushing());
    assert_eq!(cluster[receiver].lengths(), [10]);
    assert_eq!(fates(&cluster[sender]), [(NO_SOCKET, 1)]);
    cluster.finish();
}

#[test]
fn a_flush_of_one_destination_does_not_wait_for_another() {
    let (mut cluster, sender, receiver) = pair();
    let distant = cluster.bind(C, PORT);
    cluster.network.isolate(C);
    cluster.send(sender, cluster[distant].addr, 10);
    cluster.send(sender, cluster[receiver].addr, 20);
    cluster.flush(sender, Some(cluster[receiver].addr));
    cluster.run_until(|c| !c[sender].is_flushing());

    cluster.flush(sender, None);
    cluster.run_for(ms(10_000));
    assert!(cluster[sender].is_flushing());
    cluster.finish();
    assert_eq!(cluster[distant].lengths(), [10], "waiting cancels nothing");
}

#[test]
fn unread_reports_merge_into_ranges() {
    let (mut cluster, sender, _) = pair();
    cluster.set_taking_reports(sender, false);
    for _ in 0..100 {
        cluster.send_all(sender, cluster.addr(C, PORT), [10; 5]);
        cluster.run_for(ms(2));
    }
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(NO_SOCKET, 500)]);
}

#[test]
fn send_fails_at_the_limit_of_unread_reports_and_none_is_lost() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_taking_reports(sender, false);
    for port in 0..MAX_UNREAD_REPORTS as u16 {
        cluster.send(sender, cluster.addr(C, 10 + port), 10);
    }
    // More than the report ring holds: the rest wait in the store until the client has made room.
    for _ in 0..100 {
        cluster.run_for(ms(10));
        cluster.flush(sender, Some(cluster[receiver].addr));
    }
    cluster.send(sender, cluster[receiver].addr, 20);
    cluster.run_for(ms(100));
    assert_eq!(cluster[sender].accepted, MAX_UNREAD_REPORTS as u64);
    cluster.finish();
    assert_eq!(cluster[sender].reports.len(), MAX_UNREAD_REPORTS);
    assert_eq!(cluster[receiver].lengths(), [20]);
}
