//! A thousand nodes.

use std::collections::BTreeSet;

use rds_ib::subnet::SubnetEvent;
use rds_ib::subnet::limits::MAX_NODE_GROUPS;

use crate::cluster::{Cluster, addr, group, ms, name};
use crate::host::Host;

const NODES: usize = 1_000;

type Side = fn(usize) -> bool;

/// The most packets a second that any node but the master receives.
fn idle_rate(cluster: &mut Cluster) -> u64 {
    const SECONDS: u64 = 3;
    cluster.run_for(ms(2_000));
    cluster
        .hosts
        .iter_mut()
        .for_each(|host| host.packets_received = 0);
    cluster.run_for(ms(1_000 * SECONDS));
    cluster.hosts[1..]
        .iter()
        .map(|host| host.packets_received)
        .max()
        .unwrap()
        / SECONDS
}

#[test]
fn a_thousand_nodes_start_at_once_split_and_heal() {
    let (group, name) = (group("everyone"), name("locks"));
    let watchers = [3, 250, 499, 500, 750, 999];
    let mut cluster = Cluster::new(NODES, &[NODES / 3]);
    cluster.start_all();
    let at = cluster[700].register(name, 4000);
    for host in 0..NODES {
        cluster[host].join(group, 7);
        cluster[host].follow_name(name);
    }
    watchers
        .into_iter()
        .for_each(|host| cluster[host].follow(group));
    println!("formed in {:?}", cluster.run_until_master(0));
    assert_eq!(
        (
            cluster.total("subnet_takeovers"),
            cluster.total("subnet_handovers")
        ),
        (2, 1)
    );
    let nodes = cluster.nodes(999);
    assert_eq!(BTreeSet::from_iter(cluster.lids(0)).len(), NODES);

    let (small, large) = (idle_rate(&mut Cluster::formed(10)), idle_rate(&mut cluster));
    println!("idle packets a second: {small} with 10 nodes, {large} with {NODES}");
    assert!(large <= small && small <= 8);

    // First with no standby and no seed on one side, then with every other node on each.
    watchers
        .into_iter()
        .for_each(|host| cluster[host].subscribe());
    let splits: [(Side, usize); 2] = [(|host| host < 500, 500), (|host| host % 2 == 0, 1)];
    for (side, other_master) in splits {
        cluster.quiesce();
        cluster.split(side);
        let parted = cluster.run_until(|cluster| {
            let part = |master| (0..NODES).filter(move |&host| side(host) == side(master));
            [0, other_master]
                .into_iter()
                .all(|master| cluster.serves(master, part(master)))
        });
        cluster.run_for(ms(1_000));
        cluster.heal();
        println!(
            "two masters after {parted:?}, and one {:?} after healing",
            cluster.run_until_master(0)
        );
        cluster.run_for(ms(500));
        for host in watchers {
            assert_eq!(cluster.nodes(host), nodes);
            assert_eq!(
                cluster[host].roster(group),
                Vec::from_iter((0..NODES).map(addr))
            );
            let Host {
                noticed, events, ..
            } = &cluster[host];
            assert!(noticed.len() >= NODES / 2 && noticed.values().all(|&up| up));
            assert!(
                !events
                    .iter()
                    .any(|event| matches!(event, SubnetEvent::MemberRemoved { .. }))
            );
        }
        assert!(
            cluster
                .hosts
                .iter()
                .all(|host| host.state.followed[&name] == Some(at))
        );
    }

    cluster.kill(0);
    let took = cluster.run_until_master(1);
    println!("failover in {took:?}");
    assert!(took < ms(2_000));
}

#[test]
fn one_node_can_take_every_mlid_and_register_them_all_again() {
    let mut cluster = Cluster::formed(3);
    for number in 0..MAX_NODE_GROUPS {
        cluster[2].join(group(&format!("group-{number}")), 7);
    }
    cluster.run_for(ms(1_000));
    let before = cluster.groups(1);
    assert!(before.iter().map(|info| info.mlid).eq(0xC000..=0xFFFE));
    assert_eq!(cluster[2].state.memberships.len(), before.len());
    cluster.kill(0);
    assert!(cluster.run_until_master(1) < ms(2_000));
    assert_eq!(cluster.groups(1), before);
}

#[test]
fn a_master_that_has_not_answered_is_polled_less_often() {
    let mut cluster = Cluster::formed(2);
    let master = crate::cluster::index(cluster[0].master().unwrap());
    cluster.run_for(ms(3_000));
    let before = cluster[master].counter("subnet_mads_received");
    cluster.filter(move |from, _, _| from != master);
    cluster.run_for(ms(1_000));
    assert_eq!(cluster[master].counter("subnet_mads_received") - before, 2);
}
