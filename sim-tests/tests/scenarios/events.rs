//! Events come when they should, and keep their place among datagrams.

use rds_proto::local::record::Subject;

use super::*;

fn watch_peer(cluster: &mut Cluster, watcher: ClientId, host: usize) {
    let peer = cluster.ip(host);
    cluster.watch(watcher, Subject::Peer { peer });
    cluster.run_until(|c| c[watcher].seen == [Seen::Event(Event::PeerUp(peer))]);
}

#[test]
fn a_silent_peer_is_down_after_1500_ms_and_that_loses_nothing() {
    let (mut cluster, sender, receiver) = connected_pair();
    let peer = cluster.ip(B);
    cluster.watch(sender, Subject::AllPeers);
    cluster.network.isolate(B);
    cluster.send(sender, cluster[receiver].addr, 10);
    let took = cluster.run_until(|c| !c[sender].seen.is_empty());
    assert!((ms(1500)..ms(1501)).contains(&took), "{took:?}");
    cluster.finish();
    let expected = [Event::PeerDown(peer), Event::PeerUp(peer)];
    assert_eq!(events(&cluster[sender]), expected);
    assert_eq!(cluster[receiver].lengths(), [10]);
}

#[test]
fn a_watched_peer_is_down_only_when_it_stops_answering() {
    let (mut cluster, watcher, _) = pair();
    watch_peer(&mut cluster, watcher, B);
    cluster.run_for(ms(30_000));
    cluster.network.isolate(B);
    let took = cluster.run_until(|c| c[watcher].seen.len() == 2);
    assert!((ms(1000)..=ms(1501)).contains(&took), "{took:?}");
    assert_eq!(events(&cluster[watcher])[1], Event::PeerDown(cluster.ip(B)));
    cluster.finish();
}

#[test]
fn a_peer_whose_port_is_full_is_not_down() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_buffers(receiver, 4096, 4096);
    cluster.set_reading(receiver, false);
    cluster.send_all(sender, cluster[receiver].addr, [KIB; 100]);
    cluster.run_for(ms(30_000));
    assert_eq!(cluster.counter(A, "peers_down"), 0);
    cluster.finish();
}

#[test]
fn a_paused_node_declares_nobody_down() {
    let (mut cluster, watcher, _) = pair();
    watch_peer(&mut cluster, watcher, B);
    cluster.pause(A, ms(10_000));
    cluster.run_for(ms(15_000));
    assert_eq!(cluster.counter(A, "pauses"), 1);
    assert_eq!(events(&cluster[watcher]), [Event::PeerUp(cluster.ip(B))]);
    cluster.finish();
}

#[test]
fn peer_restarted_comes_between_the_datagrams_of_its_two_lives() {
    let (mut cluster, old, watcher) = pair();
    let (to, peer) = (cluster[watcher].addr, cluster.ip(A));
    watch_peer(&mut cluster, watcher, A);
    cluster.set_reading(watcher, false);
    cluster.send(old, to, 10);
    cluster.run_for(ms(10));
    cluster.reboot(A, ms(1));
    cluster.run_for(ms(10));
    let new = cluster.bind(A, SOURCE_PORT);
    cluster.send(new, to, 20);
    cluster.finish();
    let expected = [
        datagram(&cluster[old], 10),
        Seen::Event(Event::PeerRestarted(peer)),
        datagram(&cluster[new], 20),
    ];
    assert_eq!(cluster[watcher].seen[1..], expected);
}

#[test]
fn a_late_handshake_does_not_bring_back_a_peers_old_life() {
    let (mut cluster, old, receiver) = pair();
    cluster.send(old, cluster[receiver].addr, 10);
    // The requests have arrived. What follows them is slow enough to be overtaken.
    cluster.run_until(|c| c.network.packets > 2);
    cluster.network.conditions.delay = ms(10);
    cluster.run_for(ms(1));
    cluster.reboot(A, ms(1));
    cluster.network.heal();
    cluster.run_for(ms(2));
    let new = cluster.bind(A, SOURCE_PORT);
    cluster.send(new, cluster[receiver].addr, 20);
    cluster.run_for(ms(1000));
    assert_eq!(cluster[receiver].lengths(), [20]);
    assert_eq!(cluster.counter(B, "peers_restarted"), 0);
    cluster.finish();
}

#[test]
fn socket_closed_comes_after_its_last_datagram() {
    for host in [A, B] {
        let (mut cluster, _, watcher) = pair();
        let holder = cluster.bind(host, 7000);
        let (addr, id) = (cluster[holder].addr, cluster[holder].id);
        cluster.set_buffers(watcher, 4096, 4096);
        cluster.set_reading(watcher, false);
        cluster.watch(watcher, Subject::Socket { addr, id });
        cluster.send_all(holder, cluster[watcher].addr, [KIB; 200]);
        cluster.die(holder);
        cluster.run_for(ms(1000));
        cluster.finish();
        assert_eq!(cluster[watcher].lengths().len(), 200);
        let closed = Seen::Event(Event::SocketClosed { addr, id });
        assert_eq!(cluster[watcher].seen.last(), Some(&closed));
    }
}

#[test]
fn socket_closed_waits_for_room_on_a_full_file_system() {
    for host in [A, B] {
        let (mut cluster, watcher, _) = pair();
        let holder = cluster.bind(host, 7000);
        let (addr, id) = (cluster[holder].addr, cluster[holder].id);
        cluster.watch(watcher, Subject::Socket { addr, id });
        cluster.run_for(ms(100));
        // A daemon that recovers a queue starts even though it can get no spare memory.
        cluster.send(watcher, cluster.addr(C, PORT), 10);
        cluster.network.isolate(C);
        cluster.run_for(ms(1));
        cluster.set_disk_full(A, true);
        cluster.kill(A, ms(1));
        cluster.run_for(ms(100));
        cluster.close(holder);
        cluster.run_for(ms(1000));
        let closed = Event::SocketClosed { addr, id };
        assert!(cluster.is_running(A) && !events(&cluster[watcher]).contains(&closed));
        cluster.finish();
        assert!(events(&cluster[watcher]).contains(&closed));
    }
}

#[test]
fn a_socket_is_closed_when_its_host_loses_its_state() {
    let (mut cluster, watcher, holder) = pair();
    let (addr, id) = (cluster[holder].addr, cluster[holder].id);
    cluster.watch(watcher, Subject::Socket { addr, id });
    cluster.run_for(ms(100));
    cluster.reboot(B, ms(100));
    let closed = Event::SocketClosed { addr, id };
    let took = cluster.run_until(|c| events(&c[watcher]).contains(&closed));
    assert!(took < ms(1000), "{took:?}");
    cluster.finish();
}
