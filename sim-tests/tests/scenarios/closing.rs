//! What becomes of a closed socket's datagrams, both ways.

use super::*;

#[test]
fn closing_discards_what_was_not_read_and_counts_it() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_reading(receiver, false);
    cluster.send_all(sender, cluster[receiver].addr, [10; 7]);
    cluster.flush(sender, None);
    cluster.run_until(|c| !c[sender].is_flushing());
    cluster.close(receiver);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [], "delivered means queued");
    assert_eq!(cluster.counter(B, "datagrams_discarded_unread"), 7);
}

#[test]
fn what_a_client_sent_just_before_it_died_is_delivered() {
    let (mut cluster, sender, receiver) = pair();
    cluster.send_all(sender, cluster[receiver].addr, [100 * KIB; 20]);
    cluster.die(sender);
    cluster.finish();
    assert_eq!(cluster[receiver].seen.len(), 20);
}

#[test]
fn a_closed_sockets_datagrams_go_ahead_of_the_next_owners() {
    let (mut cluster, first, receiver) = pair();
    cluster.network.isolate(B);
    cluster.send_all(first, cluster[receiver].addr, [200 * KIB, 10]);
    cluster.close(first);
    cluster.run_for(ms(59_000));
    let second = cluster.bind(A, SOURCE_PORT);
    cluster.send(second, cluster[receiver].addr, 20);
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [200 * KIB, 10, 20]);
}

#[test]
fn lingering_ends_after_60_s_and_its_failures_are_counted() {
    let (mut cluster, sender, receiver) = pair();
    cluster.network.isolate(B);
    cluster.send_all(sender, cluster[receiver].addr, [10; 3]);
    cluster.close(sender);
    cluster.run_for(ms(59_990));
    assert!(cluster.info(A).sockets[0].lingering);
    cluster.run_for(ms(20));
    assert_eq!(cluster.info(A).sockets, []);
    assert_eq!(cluster.counter(A, "datagrams_failed_after_close"), 3);
    cluster.finish();
    assert_eq!(cluster[receiver].seen, []);
}

#[test]
fn a_client_that_corrupts_its_ring_harms_only_itself() {
    let (mut cluster, sender, receiver) = pair();
    let vandal = cluster.bind(A, SOURCE_PORT + 1);
    cluster.send_all(sender, cluster[receiver].addr, [KIB; 100]);
    cluster.vandalise(vandal);
    cluster.finish();
    assert_eq!(cluster.counter(A, "client_protocol_errors"), 1);
    assert_eq!(cluster[receiver].seen.len(), 100);
}

#[test]
fn a_ring_is_drained_even_with_no_linger_time() {
    let mut cluster = Cluster::new(1);
    let (sender, receiver) = (cluster.bind(A, SOURCE_PORT), cluster.bind(A, PORT));
    cluster.set_linger(sender, ms(0));
    cluster.send_all(sender, cluster[receiver].addr, [100 * KIB; 20]);
    cluster.die(sender);
    cluster.finish();
    let failed = cluster.counter(A, "datagrams_failed_after_close");
    assert_eq!((cluster[receiver].seen.len(), failed), (20, 0));
}
