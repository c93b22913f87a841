//! P4 and P5: who waits for whom, and how much is kept meanwhile.

use super::*;

fn queued_at(cluster: &Cluster, host: usize) -> u64 {
    let sockets = cluster.info(host).sockets;
    sockets
        .iter()
        .map(|socket| socket.receive_queue_bytes)
        .sum()
}

fn assert_even(shares: &[usize]) {
    let (least, most) = (shares.iter().min().unwrap(), shares.iter().max().unwrap());
    assert!(*least > 0 && most * 2 <= least * 3, "{shares:?}");
}

#[test]
fn small_datagrams_pass_between_the_fragments_of_a_large_one() {
    let (mut cluster, bulky, receiver) = connected_pair();
    let nimble = cluster.bind(A, SOURCE_PORT + 1);
    slow_down(&mut cluster);
    cluster.send(bulky, cluster[receiver].addr, MIB);
    cluster.run_for(ms(20));
    assert!(cluster.counter(B, "runs_received") > 2);
    cluster.send(nimble, cluster[receiver].addr, 64);
    let took = cluster.run_until(|c| !c[receiver].seen.is_empty());
    assert!(took < ms(15), "{took:?}");
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [64, MIB]);
}

#[test]
fn a_newcomer_waits_only_for_the_run_that_is_being_sent() {
    let (mut cluster, bulky, receiver) = connected_pair();
    let nimble = cluster.bind(A, SOURCE_PORT + 1);
    slow_down(&mut cluster);
    cluster.send(bulky, cluster[receiver].addr, MIB);
    cluster.run_for(ms(20));
    let cut_before = cluster.counter(A, "runs_sent");
    cluster.send(nimble, cluster[receiver].addr, 64);
    cluster.run_until(|c| c[receiver].lengths() == [64]);
    assert_eq!(cluster.counter(B, "runs_received"), cut_before + 1);
}

#[test]
fn sockets_share_a_session_fairly_whatever_their_datagrams_size() {
    let mut cluster = Cluster::new(2);
    slow_down(&mut cluster);
    let mut ends = Vec::new();
    for (port, len) in [(10, 200), (11, 4 * KIB), (12, 100 * KIB)] {
        let (sender, receiver) = (cluster.bind(A, port), cluster.bind(B, port));
        cluster.send_all(sender, cluster[receiver].addr, vec![len; 2 * MIB / len]);
        ends.push((sender, receiver));
    }
    cluster.run_for(ms(400));
    let share = |&(sender, receiver): &(_, _)| bytes_from(&cluster[receiver], &cluster[sender]);
    assert_even(&ends.iter().map(share).collect::<Vec<_>>());
    cluster.finish();
}

#[test]
fn a_slow_readers_credit_is_shared_fairly_among_many_senders() {
    let mut cluster = Cluster::new(9);
    let receiver = cluster.bind(A, PORT);
    cluster.set_buffers(receiver, 4096, 64 << 10);
    cluster.set_reading(receiver, false);
    let senders: Vec<_> = (1..9).map(|host| cluster.bind(host, SOURCE_PORT)).collect();
    for &sender in &senders {
        cluster.send_all(sender, cluster[receiver].addr, [KIB; 1000]);
    }
    for _ in 0..30 {
        cluster.run_for(ms(10));
        cluster.set_reading(receiver, true);
        cluster.set_reading(receiver, false);
    }
    let share = |&sender: &ClientId| bytes_from(&cluster[receiver], &cluster[sender]);
    assert_even(&senders.iter().map(share).collect::<Vec<_>>());
    cluster.finish();
}

#[test]
fn a_full_port_or_a_dead_host_holds_up_no_other_destination() {
    let (mut cluster, sender, receiver) = pair();
    let (stalled, dead) = (cluster.bind(B, PORT + 1), cluster.bind(C, PORT));
    cluster.set_buffers(sender, 256 << 10, 4096);
    cluster.set_buffers(stalled, 4096, 64 << 10);
    cluster.set_reading(stalled, false);
    cluster.network.isolate(C);
    let stuck = [cluster[stalled].addr, cluster[dead].addr];
    for to in stuck {
        cluster.send_all(sender, to, [KIB; 1000]);
    }
    cluster.run_for(ms(100));
    cluster.send_all(sender, cluster[receiver].addr, [KIB; 1000]);
    let took = cluster.run_until(|c| c[receiver].seen.len() == 1000);
    assert!(took < ms(20), "{took:?}");
    assert!(cluster[sender].blocked_on().eq(stuck.map(Into::into)));
    cluster.finish();
}

#[test]
fn a_stopped_readers_queue_levels_off_even_under_constant_reconnects() {
    let mut cluster = Cluster::new(5);
    let receiver = cluster.bind(A, PORT);
    cluster.set_buffers(receiver, 4096, 64 << 10);
    cluster.set_reading(receiver, false);
    for host in 1..5 {
        let sender = cluster.bind(host, SOURCE_PORT);
        cluster.send_all(sender, cluster[receiver].addr, [KIB; 1000]);
    }
    cluster.run_for(ms(100));
    let level = queued_at(&cluster, A);
    for round in 0..400 {
        cluster.break_channel(round % 5);
        cluster.run_for(ms(100));
    }
    assert!(cluster.counter(A, "connections_opened") > 200);
    assert_eq!(queued_at(&cluster, A), level);
    cluster.finish();
    assert_eq!(cluster[receiver].seen.len(), 4000);
}

#[test]
fn a_ring_that_is_read_late_still_gives_its_memory_back() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_reading(receiver, false);
    cluster.send(sender, cluster[receiver].addr, MIB);
    cluster.run_for(ms(10_000));
    assert!(cluster[receiver].ring_bytes() > MIB);
    cluster.set_reading(receiver, true);
    cluster.run_for(ms(10_000));
    assert!(cluster[receiver].ring_bytes() < 64 * KIB);
    cluster.finish();
}

#[test]
fn an_empty_queue_admits_a_datagram_larger_than_its_buffer() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_buffers(sender, 4096, 4096);
    cluster.set_buffers(receiver, 4096, 4096);
    cluster.send_all(sender, cluster[receiver].addr, [MIB, 0, MIB]);
    cluster.finish();
    assert_eq!(cluster[receiver].lengths(), [MIB, 0, MIB]);
}

#[test]
fn a_queue_longer_than_the_ring_waits_in_the_store() {
    let (mut cluster, sender, receiver) = pair();
    cluster.set_buffers(receiver, 4096, 8 << 20);
    cluster.set_reading(receiver, false);
    cluster.send_all(sender, cluster[receiver].addr, [256 * KIB; 28]);
    cluster.run_for(ms(1000));
    assert!(cluster.info(B).store_used_bytes > 2 << 20);
    cluster.kill(B, ms(1));
    cluster.finish();
    assert_eq!(cluster[receiver].seen.len(), 28);
}

/// Has eight sockets on each of two hosts send 1 MB to the other, across a partition.
fn fill_both_stores(cluster: &mut Cluster) -> Vec<ClientId> {
    cluster.network.isolate(B);
    let mut clients = Vec::new();
    for (port, (host, other)) in (10..18).flat_map(|port| [(port, (A, B)), (port, (B, A))]) {
        clients.push(cluster.bind(host, port));
        cluster.send_all(
            clients[clients.len() - 1],
            cluster.addr(other, port),
            [KIB; 1000],
        );
    }
    cluster.run_for(ms(100));
    assert!(cluster.counter(A, "store_full") > 0 && cluster.counter(B, "store_full") > 0);
    cluster.network.heal();
    clients
}

#[test]
fn a_datagram_waits_while_its_session_finds_no_room_on_the_file_system() {
    let (mut cluster, sender, receiver) = pair();
    // These fill the first block of records, but for one that the flow will take.
    let idlers = Vec::from_iter((10..38).map(|port| cluster.bind(A, port)));
    cluster.set_disk_full(A, true);
    cluster.send(sender, cluster[receiver].addr, 10);
    cluster.run_for(ms(100));
    assert_eq!(cluster.counter(A, "datagrams_accepted"), 1);
    assert_eq!(cluster.info(A).sessions, []);
    cluster.close(idlers[0]);
    cluster.run_until(|c| c[receiver].lengths() == [10]);
    cluster.finish();
}

#[test]
fn two_full_stores_drain_into_each_other() {
    let mut cluster = Cluster::with(Setup {
        store_bytes: 8 << 20,
        ..Setup::default()
    });
    let clients = fill_both_stores(&mut cluster);
    cluster.finish();
    assert!(clients.iter().all(|&c| cluster[c].seen.len() == 1000));
}

#[test]
fn two_hosts_whose_file_systems_stay_full_drain_into_each_other() {
    let mut cluster = Cluster::new(2);
    // A first exchange gives each store its records, and a little more memory than it must keep.
    let (a, b) = (cluster.bind(A, PORT), cluster.bind(B, PORT));
    cluster.send(a, cluster[b].addr, 256 * KIB);
    cluster.send(b, cluster[a].addr, 256 * KIB);
    cluster.run_for(ms(100));
    cluster.set_disk_full(A, true);
    cluster.set_disk_full(B, true);
    let clients = fill_both_stores(&mut cluster);
    cluster.run_until(|cluster| clients.iter().all(|&c| cluster[c].seen.len() == 1000));
    cluster.finish();
}

#[test]
fn credit_held_in_amounts_too_small_to_use_does_not_stop_large_datagrams() {
    let mut cluster = Cluster::new(64);
    let receiver = cluster.bind(A, PORT);
    cluster.set_buffers(receiver, 4096, 60 << 20);
    let senders: Vec<_> = (1..64)
        .map(|host| cluster.bind(host, SOURCE_PORT))
        .collect();
    for &sender in &senders {
        cluster.send(sender, cluster[receiver].addr, 1);
    }
    cluster.run_until(|c| c[receiver].seen.len() == senders.len());
    // Each is left with its share of the buffer, just under 1 MiB, until the port has no more to give.
    for (before, &sender) in senders.iter().enumerate() {
        cluster.send(sender, cluster[receiver].addr, 500 * KIB);
        let took = cluster.run_until(|c| c[receiver].seen.len() > senders.len() + before);
        assert!(
            took < ms(100),
            "sender {before} waited {took:?} for others to hand credit back"
        );
    }
    for &sender in &senders {
        cluster.send(sender, cluster[receiver].addr, MIB);
    }
    cluster.finish();
}
