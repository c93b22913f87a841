//! Many whole nodes.

use super::*;

const IDLE_TIME: Duration = Duration::from_secs(6);

/// Starts `hosts` at once, splits and heals them, and returns the most packets that any but the
/// master then sends and gets in [`IDLE_TIME`], and the median.
fn split_and_heal(hosts: usize) -> (u64, u64) {
    let mut cluster = Cluster::with(Setup {
        store_bytes: 32 << 20,
        ..joined(hosts)
    });
    let mut phase_start = cluster.now();
    let mut note = |cluster: &Cluster, what| {
        let took = cluster.now() - std::mem::replace(&mut phase_start, cluster.now());
        println!("{hosts} hosts: {what} after {took:.1?}");
    };
    cluster.await_one_view();
    note(&cluster, "one view was seen");
    let lids = |cluster: &mut Cluster| {
        Vec::from_iter(cluster.nodes(A).iter().map(|node| node.ports[0].lid))
    };
    let before = lids(&mut cluster);
    let sender = cluster.bind(A, PORT);
    let members = [hosts - 2, hosts - 1].map(|host| member(&mut cluster, host));

    cluster.network.split((1..hosts).step_by(2));
    cluster.run_for(ms(8000));
    for host in [A, B] {
        let up = cluster.nodes(host).iter().filter(|node| node.up).count();
        assert_eq!(up, hosts / 2, "on the side of host {host}");
    }
    note(&cluster, "each side had its view");
    cluster.network.heal();
    cluster.await_one_view();
    note(&cluster, "one view was seen again");
    assert_eq!(lids(&mut cluster), before);
    cluster.send(sender, group(), 10);
    cluster.run_until(|c| members.iter().all(|&m| c[m].lengths() == [10]));

    cluster.run_for(ms(5000));
    let master = cluster.master_of(A);
    cluster.run_for(ms(100));
    cluster.network.packets_at.fill(0);
    cluster.run_for(IDLE_TIME);
    let mut packets = cluster.network.packets_at.clone();
    let at_master = packets.remove(master);
    packets.sort_unstable();
    let (most, median) = (packets[hosts - 2], packets[hosts / 2]);
    println!("{hosts} hosts: idle packets {median}, at most {most}, at the master {at_master}");
    (most, median)
}

#[test]
fn a_thousand_nodes_split_and_heal_and_an_idle_one_sees_no_more_than_among_ten() {
    let (few, many) = (split_and_heal(10), split_and_heal(1000));
    // Where a heartbeat falls in the interval accounts for a few.
    assert!(
        many.0 <= few.0 + 4 && many.1 <= few.1 + 4,
        "{few:?} {many:?}"
    );
}

/// A sender on `A`, and a receiver on each other host.
fn star(hosts: usize) -> (Cluster, ClientId, Vec<ClientId>) {
    let mut cluster = Cluster::with(Setup {
        hosts,
        store_bytes: 32 << 20,
        ..Setup::default()
    });
    let sender = cluster.bind(A, SOURCE_PORT);
    let receivers = (1..hosts).map(|host| cluster.bind(host, PORT)).collect();
    (cluster, sender, receivers)
}

#[test]
fn first_calls_are_spread_out_and_dead_hosts_do_not_hold_them_up() {
    let (mut cluster, sender, receivers) = star(81);
    (1..=40).for_each(|host| cluster.kill(host, FOR_GOOD));
    for &receiver in &receivers {
        cluster.send(sender, cluster[receiver].addr, 8);
    }
    let reached = |c: &Cluster| receivers.iter().filter(|&&r| !c[r].seen.is_empty()).count();
    cluster.run_until(|c| reached(c) > 0);
    let took = cluster.run_until(|c| reached(c) == 40);
    assert!((ms(10)..ms(25)).contains(&took), "{took:?}");
}

#[test]
fn a_session_that_carried_little_falls_silent_at_once() {
    let (mut cluster, sender, receivers) = star(2);
    cluster.send(sender, cluster[receivers[0]].addr, 8);
    cluster.run_for(ms(100));
    assert_eq!(cluster[receivers[0]].lengths(), [8]);
    cluster.network.packets_at.fill(0);
    cluster.run_for(ms(20_000));
    assert_eq!(cluster.network.packets_at, [0, 0]);
}

#[test]
fn datagrams_to_many_hosts_in_turn_each_reach_their_own() {
    let (mut cluster, sender, receivers) = star(17);
    let length = |host: usize, round: usize| host * 40 + round % 7;
    for round in 0..300 {
        for (host, &receiver) in receivers.iter().enumerate() {
            cluster.send(sender, cluster[receiver].addr, length(host, round));
        }
    }
    cluster.finish();
    for (host, &receiver) in receivers.iter().enumerate() {
        let lengths: Vec<_> = (0..300).map(|round| length(host, round)).collect();
        assert_eq!(cluster[receiver].lengths(), lengths);
    }
}
