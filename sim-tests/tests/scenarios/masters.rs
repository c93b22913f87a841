//! The master may go, and clusters stay apart.

use rds_proto::cluster::{ClusterId, NodeInfo, PortInfo};

use super::*;

fn ports(nodes: Vec<NodeInfo>) -> Vec<PortInfo> {
    nodes.into_iter().flat_map(|node| node.ports).collect()
}

#[test]
fn another_master_serves_within_3_s_with_the_same_lids_and_streams_lose_nothing() {
    const MASTER: usize = 4;
    for seed in 0..10 {
        let mut cluster = formed(Setup { seed, ..calm(5) });
        let [sender, receiver, watcher] = [A, B, C].map(|host| cluster.bind(host, PORT));
        let members = [B, C, D].map(|host| member(&mut cluster, host));
        cluster.register(receiver, name());
        cluster.watch_cluster(watcher);
        let before = ports(cluster.nodes(A));
        cluster.network.conditions.loss = 0.01;
        slow_down(&mut cluster);
        let stream = [KIB; 20_000];
        cluster.send_all(sender, group(), stream);
        cluster.send_all(sender, name(), stream);
        cluster.run_for(ms(100 + 37 * seed));

        cluster.kill(MASTER, FOR_GOOD);
        let start = cluster.now();
        for host in A..=D {
            assert_eq!(cluster.master_of(host), D);
        }
        let took = cluster.now() - start;
        println!("another master served after {took:?}");
        assert!(took < ms(3000), "{took:?}");
        assert!(
            cluster[receiver].seen.len() < stream.len(),
            "the stream is over"
        );

        cluster.run_for(ms(5000));
        assert!(ports(cluster.nodes(A)).starts_with(&before[..MASTER]));
        assert_eq!(
            events(&cluster[watcher]),
            [Event::NodeDown(cluster.ip(MASTER))]
        );
        cluster.drain();
        await_master(&mut cluster, A, MASTER);
        cluster.await_one_view();
        assert_eq!(ports(cluster.nodes(A)), before);
        assert_eq!(
            events(&cluster[watcher])[1..],
            [Event::NodeUp(cluster.ip(MASTER))]
        );
        cluster.finish();
        for reader in members.into_iter().chain([receiver]) {
            assert_eq!(cluster[reader].seen.len(), stream.len());
        }
    }
}

#[test]
fn a_node_goes_down_and_comes_back_with_its_lid() {
    let mut cluster = formed(joined(4));
    let watcher = cluster.bind(A, PORT);
    cluster.watch_cluster(watcher);
    let (before, node) = (ports(cluster.nodes(A)), cluster.ip(B));
    cluster.reboot(B, ms(5000));
    let took = cluster.run_until(|c| !c[watcher].seen.is_empty());
    assert!(took < ms(1800), "{took:?}");
    assert!(!cluster.nodes(C)[B].up);
    cluster.run_until(|c| c[watcher].seen.len() == 2);
    assert_eq!(
        events(&cluster[watcher]),
        [Event::NodeDown(node), Event::NodeUp(node)]
    );
    assert_eq!(ports(cluster.nodes(B)), before);
    cluster.finish();
}

#[test]
fn halves_that_formed_apart_settle_their_lids_at_the_merge() {
    let mut cluster = Cluster::with(Setup {
        networks: 2,
        ..joined(8)
    });
    cluster.network.split([0, 3, 4, 5]);
    cluster.run_for(ms(10_000));
    let [left, right] = [A, B].map(|host| ports(cluster.nodes(host)));
    assert_eq!((left.len(), right.len()), (8, 8));
    cluster.finish();
}

#[test]
fn hosts_of_two_cluster_names_neither_merge_nor_exchange_datagrams() {
    let key = |host: usize| ClusterId::of(["even", "odd"][host % 2].parse().unwrap());
    let mut cluster =
        Cluster::configured(joined(4), |host, config| config.subnet.cluster = key(host));
    let [sender, stranger, fellow] = [A, B, C].map(|host| cluster.bind(host, PORT));
    cluster.register(stranger, name());
    cluster.register(fellow, name());
    cluster.send(sender, cluster[stranger].addr, 10);
    cluster.run_for(ms(20_000));
    cluster.send(sender, name(), 20);
    cluster.run_for(ms(100));
    for (host, fellows) in [(A, [A, C]), (D, [B, D])] {
        let listed = Vec::from_iter(cluster.nodes(host).iter().map(|node| node.addr));
        assert_eq!(listed, fellows.map(|fellow| cluster.ip(fellow)));
    }
    assert_eq!(cluster[stranger].seen, []);
    assert_eq!(cluster[fellow].seen, [datagram(&cluster[sender], 20)]);
    assert!(cluster.counter(B, "peers_of_other_clusters") > 0);
}
