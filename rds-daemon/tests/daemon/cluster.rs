//! Joining a cluster, listing it, and hearing of its changes.

use rds_daemon::Daemon;
use rds_sock::{Error, Event, NodeRole};

use crate::assert_fails;
use crate::support::*;

fn lids(host: &Host) -> Vec<u16> {
    let nodes = host.directory().nodes().unwrap();
    nodes.iter().map(|node| node.ports[0].lid).collect()
}

#[test]
fn a_node_is_found_by_its_lid_and_by_its_gid() {
    let [master, here] = Host::cluster();
    let mut directory = here.directory();
    for node in directory.nodes().unwrap() {
        assert_eq!(node.role == NodeRole::Master, node.addr == master.ip());
        assert_eq!(
            directory.node_by_lid(node.ports[0].lid).unwrap().as_ref(),
            Some(&node)
        );
        assert_eq!(
            directory.node_by_gid(node.ports[0].gid.into()).unwrap(),
            Some(node)
        );
    }
    assert_eq!(directory.node_by_gid(Host::down().ip()).unwrap(), None);
    let [path] = directory.paths(master.ip()).unwrap()[..] else {
        panic!("there is not one path");
    };
    assert_eq!((path.local, path.remote), (here.ip(), master.ip()));
    assert!(path.local_lid.is_some() && path.remote_lid.is_some() && path.mtu > 0);
}

#[test]
fn lids_are_the_same_after_every_node_has_restarted() {
    let mut hosts = Host::cluster::<3>();
    let before = lids(&hosts[0]);
    hosts.iter_mut().for_each(Host::stop);
    hosts.iter_mut().rev().for_each(Host::start);
    wait_until(|| hosts[0].nodes_up().len() == 3);
    assert_eq!(lids(&hosts[1]), before);
}

#[test]
fn a_subscriber_hears_of_nodes_that_go_and_come_even_the_master() {
    let [mut master, here, mut other] = Host::cluster();
    let watcher = here.bind(0);
    watcher.watch_cluster(true).unwrap();
    for host in [&mut other, &mut master] {
        host.restart_around(|host| assert_eq!(next_event(&watcher), Event::NodeDown(host.ip())));
        assert_eq!(next_event(&watcher), Event::NodeUp(host.ip()));
    }
}

#[test]
fn a_subscription_outlives_its_daemon_and_marks_what_it_missed() {
    let [master, mut here] = Host::cluster();
    let watcher = here.bind(0);
    watcher.watch_cluster(true).unwrap();
    for restart in [Host::restart, Host::restart_without_state] {
        restart(&mut here);
        assert_eq!(next_event(&watcher), Event::Missed);
        let member = master.member("news");
        assert!(matches!(next_event(&watcher), Event::GroupCreated(_)));
        drop(member);
        assert!(matches!(next_event(&watcher), Event::GroupDeleted(_)));
    }
}

#[test]
fn with_no_master_only_what_needs_one_fails_and_says_who_was_tried() {
    let (mut here, mut seed, stranger) = (Host::down(), Host::down(), Host::up());
    here.config.join = vec![seed.ip().to_string()];
    here.start();
    let socket = here.bind(0);
    assert_fails!(socket.join_group("news"), Error::NoMaster(why) if why.contains(&seed.ip().to_string()));
    assert_fails!(socket.send_to(b"", "group/news"), Error::NoMaster(_));
    assert_fails!(socket.send_to(b"", "service/ledger"), Error::NoMaster(_));
    assert_fails!(here.directory().nodes(), Error::NoMaster(_));
    assert_eq!(
        here.directory().paths(stranger.ip()).unwrap()[0].remote_lid,
        None
    );
    assert_reaches(&socket, &stranger.bind(0));
    socket.register_service("ledger").unwrap();
    send(
        &stranger.bind(0),
        b"direct",
        format!("service/ledger@{}", here.ip()),
    );
    assert_eq!(recv(&socket), b"direct");

    seed.start();
    wait_until(|| seed.directory().services().unwrap().len() == 1);
    assert_eq!(seed.directory().groups().unwrap(), []);
}

#[test]
fn hosts_of_two_clusters_neither_join_nor_deliver() {
    let (there, mut here) = (Host::up(), Host::down());
    here.config.cluster = Some("blue".parse().unwrap());
    here.config.join = vec![there.ip().to_string()];
    here.start();
    let (sender, receiver) = (here.bind(0), there.service("ledger"));
    send(&sender, b"for another cluster", receiver.local_addr());
    assert_fails!(here.directory().nodes(), Error::NoMaster(why) if why.contains("cluster"));
    assert_fails!(
        sender.resolve(format!("service/ledger@{}", there.ip())),
        Error::HostSilent(_)
    );
    assert!(
        here.info().sessions[0]
            .last_error
            .as_ref()
            .unwrap()
            .contains("cluster of another name")
    );
    assert_fails!(receiver.try_recv_from(&mut [0; 64]), Error::WouldBlock);
    assert_eq!(there.nodes_up(), [there.ip()]);
}

#[test]
fn a_host_to_join_that_cannot_be_one_is_refused_at_the_start() {
    for (host, fault) in [
        ("127.0.0.2:16385", "neither a host's name nor an address"),
        ("", "it is empty"),
        ("192.0.2.256", "not a valid address"),
        ("0.0.0.0", "not the address of one host"),
        ("2001:db8::1", "one is IPv4"),
    ] {
        let mut config = Host::down().config.clone();
        config.join = vec![host.into()];
        let problem = Daemon::start(&config).unwrap_err().problem();
        assert!(problem.contains(fault), "{problem}");
    }
}
