//! Node and path records, LIDs, and notices of nodes.

use std::net::IpAddr;

use rds_ib::Hca;
use rds_ib::subnet::{Memory, Notice, SubnetEvent};
use rds_proto::cluster::{Listing, NodeInfo, NodeRole, PortInfo, Query};
use rds_proto::codec::Field;

use crate::cluster::{Cluster, addr, alternate, group, ms, name};

/// Three hosts, of which the last two are also on a second network.
fn with_two_networks() -> Cluster {
    let mut cluster = Cluster::new(3, &[0]);
    (1..3).for_each(|host| cluster[host].config.ports.push(alternate(host)));
    cluster
}

#[test]
fn a_node_is_found_by_the_lid_or_the_gid_of_any_port() {
    let mut cluster = with_two_networks();
    cluster[2].config.description = "é".repeat(40);
    cluster.start_all();
    cluster.run_until_master(0);
    let node = cluster.nodes(1).remove(2);
    let port = |addr, guid, gid: &str, index: usize| PortInfo {
        addr,
        guid,
        gid: gid.parse().unwrap(),
        lid: node.ports[index].lid,
    };
    let expected = NodeInfo {
        addr: addr(2),
        description: "é".repeat(31),
        up: true,
        role: NodeRole::Standby,
        priority: 0,
        ports: vec![
            port(addr(2), 0x0200_0000_0a00_0003, "::ffff:10.0.0.3", 0),
            port(alternate(2), 0x0200_0000_0a01_0003, "::ffff:10.1.0.3", 1),
        ],
    };
    assert_eq!(node, expected);
    for port in &expected.ports {
        assert!((1..=0xBFFF).contains(&port.lid));
        for query in [Query::NodeByLid(port.lid), Query::NodeByGid(port.addr)] {
            assert_eq!(
                cluster.ask(1, query),
                Listing::Nodes(vec![expected.clone()])
            );
        }
    }
    for query in [
        Query::NodeByLid(0),
        Query::NodeByLid(0xC000),
        Query::NodeByGid(addr(9)),
    ] {
        assert_eq!(cluster.ask(1, query), Listing::Nodes(Vec::new()));
    }
}

#[test]
fn path_records_give_both_paths_and_teach_the_adapter() {
    let mut cluster = with_two_networks();
    cluster.start_all();
    cluster.run_until_master(0);
    let known_ports = |cluster: &Cluster| {
        let process = cluster[1].process.as_ref().unwrap();
        process.hca.known_ports(addr(2)).to_vec()
    };
    assert_eq!(known_ports(&cluster), [] as [IpAddr; 0]);
    let before = cluster[0].counter("subnet_mads_received");
    for _ in 0..1_000 {
        cluster[1].subnet_mut().want_path(addr(2));
        cluster.run_for(ms(1));
    }
    assert_eq!(known_ports(&cluster), [addr(2), alternate(2)]);
    assert!(cluster[0].counter("subnet_mads_received") - before < 40);

    let lids = cluster.lids(1);
    let Listing::Paths(paths) = cluster.ask(1, Query::Paths(alternate(2))) else {
        panic!()
    };
    let ends: Vec<_> = paths
        .iter()
        .map(|it| (it.local, it.remote, it.local_lid, it.remote_lid))
        .collect();
    let primary = (addr(1), addr(2), Some(lids[1]), Some(lids[3]));
    assert_eq!(
        ends,
        [
            primary,
            (alternate(1), alternate(2), Some(lids[2]), Some(lids[4]))
        ]
    );
    assert_eq!(
        cluster.ask(1, Query::Paths(addr(9))),
        Listing::Paths(Vec::new())
    );
}

#[test]
fn a_seed_may_be_an_alternate_address() {
    let mut cluster = with_two_networks();
    (0..3).for_each(|host| cluster[host].seeds = vec![alternate(1)]);
    cluster.start_all();
    assert!(cluster.run_until_master(1) < ms(20));
    cluster.run_until_master(0);
}

#[test]
fn the_cluster_outlives_its_primary_network_and_then_its_master() {
    let mut cluster = Cluster::new(6, &[0]);
    (0..6).for_each(|host| cluster[host].config.ports.push(alternate(host)));
    cluster.start_all();
    cluster.run_for(ms(2_000));
    cluster.filter(|from, to, packet| {
        (packet.from.ip(), packet.to.ip()) == (alternate(from), alternate(to))
    });
    cluster.run_for(ms(5_000));
    assert!(cluster.serves(0, 0..6));
    assert_eq!(cluster.total("subnet_attachments"), 5);
    cluster.kill(0);
    let took = cluster.run_until_master(1);
    assert!(took < ms(2_000), "{took:?}");
}

/// Four hosts. The alternate address of the last suggests the same LID as the third's own address.
fn with_lid_conflict() -> Cluster {
    let mut cluster = Cluster::new(4, &[0]);
    // The two differ by a multiple of the number of LIDs, and the second still leads to host 3.
    let distance = (0..)
        .map(|turns| 3 + (turns << 16))
        .find(|host| (host - 2) % 0xBFFF == 0);
    cluster[3].config.ports.push(addr(distance.unwrap()));
    cluster
}

#[test]
fn a_lid_that_was_second_choice_stays_through_every_restart() {
    let mut cluster = with_lid_conflict();
    for host in [0, 1, 3, 2] {
        cluster.start(host);
        cluster.run_for(ms(500));
    }
    let lids = cluster.lids(0);
    assert_eq!((lids[4], lids[2]), (lids[1] + 1, lids[1] + 3));

    // By the table, which the standby has.
    cluster.kill(2);
    cluster.kill(3);
    cluster.kill(0);
    cluster.run_until_master(1);
    cluster[2].state.memory = None;
    for host in [2, 3, 0] {
        cluster.start(host);
        cluster.run_for(ms(500));
    }
    cluster.run_until_master(0);
    assert_eq!(cluster.lids(0), lids);

    // By each node's memory.
    (0..4).for_each(|host| cluster.kill(host));
    for host in 0..4 {
        let stored: [u8; 180] = cluster[host].state.memory.unwrap().to_bytes();
        cluster[host].state.memory = Some(Memory::from_bytes(&stored).unwrap());
        cluster.start(host);
        cluster.run_for(ms(3_000));
    }
    assert_eq!(cluster.lids(0), lids);
}

#[test]
fn a_merge_leaves_a_contested_lid_with_the_winners_node() {
    let mut cluster = with_lid_conflict();
    (0..4).for_each(|host| cluster[host].seeds = vec![addr(0), addr(1)]);
    cluster.split(|host| host % 2 == 0);
    cluster.start_all();
    cluster.run_for(ms(3_000));
    let contested = cluster.lids(0)[1];
    assert_eq!(cluster.lids(1)[2], contested);
    cluster.heal();
    cluster.run_until_master(0);
    let mut lids = cluster.lids(3);
    assert_eq!(lids[2], contested);
    lids.sort();
    lids.dedup();
    assert_eq!(lids.len(), 5);
}

#[test]
fn a_subscriber_hears_once_of_each_node_that_goes_or_comes() {
    let mut cluster = Cluster::formed(6);
    cluster[4].subscribe();
    cluster.run_for(ms(10));
    assert_eq!(cluster[4].take_events(), [SubnetEvent::Subscribed]);
    cluster.kill(5);
    assert!(cluster.run_until(|cluster| !cluster[4].events.is_empty()) < ms(1_800));
    cluster.kill(0);
    cluster.run_until_master(1);
    cluster.start(5);
    cluster.run_for(ms(1_000));
    cluster[4].subnet_mut().subscribe(false);
    cluster.start(0);
    cluster.run_until_master(0);
    let notices = [
        Notice::NodeDown(addr(5)),
        Notice::NodeDown(addr(0)),
        Notice::NodeUp(addr(5)),
    ];
    assert_eq!(cluster[4].events, notices.map(SubnetEvent::Notice));
}

#[test]
fn a_daemon_that_restarts_within_a_second_is_never_down_and_loses_nothing() {
    // The master, a standby and a member; killed at each phase of the beat, or stopped.
    for (host, way) in [0, 1, 5]
        .into_iter()
        .flat_map(|host| (0..6).map(move |way| (host, way)))
    {
        let (mut cluster, name, group) = (Cluster::formed(6), name("locks"), group("cache"));
        cluster[host].register(name, 4000);
        cluster[host].join(group, 7);
        cluster[4].follow_name(name);
        cluster[4].follow(group);
        cluster.quiesce();
        cluster[4].subscribe();
        cluster.run_for(ms(500 + 50 * way));
        cluster.quiesce();
        if way == 5 {
            cluster.stop(host)
        } else {
            cluster.kill(host)
        }
        cluster.run_for(ms(1_100));
        cluster.start(host);
        cluster.run_for(ms(5_000));
        assert!(cluster.serves(0, 0..6));
        cluster[4]
            .events
            .retain(|event| !matches!(event, SubnetEvent::GroupResolved(_)));
        assert_eq!(cluster[4].events, [], "host {host}, way {way}");
    }
}

#[test]
fn a_down_node_is_listed_for_a_day() {
    let mut cluster = Cluster::new(2, &[0]);
    // Long beats, for a short test.
    (0..2).for_each(|host| cluster[host].config.down_after = ms(600_000));
    cluster.start_all();
    cluster.run_until_master(0);
    cluster.kill(1);
    cluster.run_for(ms(24 * 3_600_000));
    assert!(!cluster.nodes(0)[1].up);
    cluster.run_for(ms(3_600_000));
    assert_eq!(cluster.nodes(0).len(), 1);
}

#[test]
fn a_query_outlives_the_master_unless_it_is_forgotten() {
    let mut cluster = Cluster::formed(3);
    cluster.kill(0);
    let [forgotten, kept] = [(); 2].map(|()| cluster[2].subnet_mut().query(Query::Groups));
    cluster.run_for(ms(100));
    cluster[2].subnet_mut().forget_query(forgotten);
    cluster.run_for(ms(2_000));
    assert_eq!(
        cluster[2].events,
        [SubnetEvent::Answer(kept, Listing::Groups(Vec::new()))]
    );
}
