//! A thousand whole nodes.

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
