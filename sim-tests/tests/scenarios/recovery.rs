//! P3: a daemon is rebuilt from its store, or finds that it has none.

use rds_proto::local::record::Subject;

use super::*;

fn stream_through_a_restart_of(host: usize) {
    let (mut cluster, sender, receiver) = pair();
    let lengths = [64, 9 * KIB, 0, 200 * KIB].repeat(12);
    cluster.send_all(sender, cluster[receiver].addr, lengths.clone());
    cluster.run_until(|c| c[receiver].seen.len() >= 10);
    let incarnation = cluster.info(host).incarnation;
    cluster.kill(host, ms(5));
    cluster.run_for(ms(1));
    assert!(cluster[receiver].seen.len() < lengths.len());
    let took = cluster.run_until(|c| c[receiver].seen.len() == lengths.len());
    assert!(took < ms(100), "{took:?}");
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), lengths);
    assert_eq!(cluster.info(host).incarnation, incarnation);
}

#[test]
fn the_senders_node_is_rebuilt_from_its_store_mid_stream() {
    stream_through_a_restart_of(A);
}

#[test]
fn the_receivers_node_is_rebuilt_from_its_store_mid_stream() {
    stream_through_a_restart_of(B);
}

#[test]
fn a_port_is_kept_and_its_datagrams_wait_until_its_owner_is_back() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_reattach_time(receiver, ms(5000));
    cluster.kill(B, ms(1));
    cluster.send_all(sender, cluster[receiver].addr, [10, 20]);
    cluster.run_for(ms(4000));
    assert_eq!(cluster.try_bind(B, PORT), None);
    assert_eq!(cluster[receiver].seen, []);
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [10, 20]);
}

#[test]
fn a_port_whose_owner_died_while_the_daemon_was_down_is_freed() {
    let (mut cluster, _, receiver) = pair();
    cluster.kill(B, ms(10));
    cluster.die(receiver);
    cluster.run_for(ms(11));
    assert!(cluster.try_bind(B, PORT).is_some());
    cluster.finish();
}

#[test]
fn what_was_transmitted_to_one_incarnation_is_not_sent_to_the_next() {
    let (mut cluster, sender, old) = connected_pair();
    let to = cluster[old].addr;
    cluster.network.cut(B, A);
    cluster.send(sender, to, 10);
    cluster.run_for(ms(5000));
    cluster.send(sender, to, 20);
    cluster.reboot(B, ms(1));
    cluster.run_for(ms(2));
    let new = cluster.bind(B, PORT);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Unknown, 1)]);
    assert_eq!(cluster[old].lengths(), [10]);
    assert_eq!(cluster[new].lengths(), [20]);
}

#[test]
fn a_client_outlives_its_daemons_state() {
    let (mut cluster, sender, receiver) = pair();
    let (to, old_id) = (cluster[receiver].addr, cluster[sender].id);
    cluster.network.isolate(B);
    cluster.send(sender, to, 10);
    cluster.run_for(ms(10));
    cluster.wipe(A, ms(10));
    cluster.send(sender, to, 20);
    cluster.finish();
    assert_eq!(fates(&cluster[sender]), [(Fate::Unknown, 1)]);
    assert_eq!(cluster[receiver].seen, [datagram(&cluster[sender], 20)]);
    assert_ne!(cluster[sender].id, old_id);
}

#[test]
fn a_store_restored_from_an_old_copy_starts_the_session_afresh() {
    for host in [A, B] {
        let (mut cluster, a, b) = connected_pair();
        let backup = cluster.back_up(host);
        cluster.send(a, cluster[b].addr, 10);
        cluster.drain();
        cluster.restore(host, backup);
        cluster.run_for(ms(1000));
        assert!(cluster.tally().get("sessions_reset") > 0);

        let (a, b) = (cluster.bind(A, 7000), cluster.bind(B, 7000));
        cluster.send(a, cluster[b].addr, 20);
        cluster.send(b, cluster[a].addr, 30);
        cluster.finish();
        assert_eq!(cluster[a].lengths(), [30]);
        assert_eq!(cluster[b].lengths(), [20]);
    }
}

#[test]
fn a_watch_of_its_own_host_is_recovered_in_silence() {
    let (mut cluster, watcher, _) = pair();
    let peer = cluster.ip(A);
    cluster.watch(watcher, Subject::Peer { peer });
    cluster.run_for(ms(1));
    cluster.kill(A, ms(1));
    cluster.finish();
    assert_eq!(events(&cluster[watcher]), [Event::PeerUp(peer)]);
}

#[test]
fn half_a_datagram_is_freed_though_neither_side_has_more_to_send() {
    for sender_reboots in [false, true] {
        let (mut cluster, sender, receiver) = connected_pair();
        slow_down(&mut cluster);
        cluster.send(sender, cluster[receiver].addr, MIB);
        cluster.run_for(ms(30));
        cluster.network.isolate(A);
        cluster.cancel(sender, cluster[receiver].addr);
        if sender_reboots {
            cluster.reboot(A, ms(1));
        }
        cluster.run_for(ms(20_000));
        assert!(cluster.info(B).store_used_bytes > 0);
        cluster.network.heal();
        cluster.run_for(ms(60_000));
        assert_eq!(cluster.info(B).store_used_bytes, 0);
        cluster.finish();
    }
}

#[test]
fn a_connection_whose_channels_reach_two_daemons_breaks_no_protocol() {
    // Under loss, some of these restarts fall between the handshakes of a connection's two channels.
    let mut straddles = 0;
    for seed in 0..100 {
        let mut cluster = Cluster::with(Setup {
            seed,
            ..Setup::default()
        });
        let (sender, receiver) = (cluster.bind(A, SOURCE_PORT), cluster.bind(B, PORT));
        cluster.network.conditions.loss = 0.3;
        cluster.send(receiver, cluster[sender].addr, 10);
        cluster.send_all(sender, cluster[receiver].addr, [10 * KIB; 2]);
        cluster.run_for(ms(10));
        cluster.reboot(A, ms(1));
        cluster.network.heal();
        cluster.run_for(ms(15));
        let sessions = cluster.info(A).sessions.into_iter();
        let errors = sessions.filter_map(|session| session.last_error);
        straddles += errors
            .filter(|error| error.contains("earlier daemon"))
            .count();
        cluster.finish();
    }
    assert!(straddles > 0);
}

/// A little of everything that writes: both directions, fragments, the same host, a refusal, an
/// expiry, a cancel, a watch and a close. `arm` is called once the sockets are bound.
fn run_miniature(arm: impl FnOnce(&mut Cluster)) -> Cluster {
    let (mut cluster, a, b) = pair();
    let leaver = cluster.bind(A, PORT);
    let (addr, id) = (cluster[leaver].addr, cluster[leaver].id);
    let (to_a, to_b, nowhere) = (cluster[a].addr, cluster[b].addr, cluster.addr(C, PORT));
    cluster.network.isolate(C);
    arm(&mut cluster);
    cluster.watch(b, Subject::Socket { addr, id });
    cluster.send_all(a, to_b, [10, 40 * KIB, 0, 20]);
    cluster.send(b, to_a, 30);
    cluster.send(a, cluster.addr(B, PORT + 1), 40);
    cluster.send_all(a, nowhere, [50.into(), expiring(60, ms(2))]);
    cluster.send(leaver, to_a, 70);
    cluster.send(leaver, to_b, 80);
    cluster.close(leaver);
    cluster.run_for(ms(10));
    cluster.cancel(a, nowhere);
    cluster.run_for(ms(3000));

    assert_eq!(cluster[a].lengths().len(), 2);
    assert_eq!(cluster[b].lengths().len(), 5);
    assert_eq!(cluster[a].reports.len(), 3);
    assert!(events(&cluster[b]).contains(&Event::SocketClosed { addr, id }));
    cluster
}

#[test]
fn nothing_is_lost_or_repeated_by_a_crash_at_any_write() {
    for host in [A, B] {
        let mut before = 0;
        let writes = run_miniature(|cluster| before = cluster.writes(host)).writes(host) - before;
        assert!(writes > 50);
        for (write, tear) in (0..writes).flat_map(|write| [(write, false), (write, true)]) {
            println!("host {host} dies at write {write}, torn: {tear}");
            let mut cluster = run_miniature(|c| c.kill_after(host, write, tear, ms(1)));
            assert_eq!(cluster.tally().get("crash_between_writes"), 1);
            cluster.finish();
        }
    }
}
