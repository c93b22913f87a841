//! Names.

use rds_ib::subnet::SubnetEvent::{ServiceLost, ServiceRegistered, ServiceResolved};
use rds_proto::cluster::{Listing, Query};

use crate::cluster::{Cluster, ms, name};

#[test]
fn a_follower_learns_where_a_name_is_and_when_it_moves() {
    let (mut cluster, name) = (Cluster::formed(3), name("locks"));
    cluster[2].follow_name(name);
    cluster.run_for(ms(10));
    let first = cluster[0].register(name, 4000);
    cluster.run_until(|cluster| cluster[0].events == [ServiceRegistered(name)]);
    assert_eq!(cluster[2].state.followed[&name], Some(first));
    let Listing::Services(services) = cluster.ask(1, Query::Services) else {
        panic!()
    };
    let listed: Vec<_> = services
        .iter()
        .map(|it| (it.name, it.addr, it.id.to_bits()))
        .collect();
    assert_eq!(listed, [(name, first.addr, first.id)]);

    cluster[0].unregister(name);
    cluster.run_for(ms(10));
    let second = cluster[1].register(name, 4001);
    cluster.run_for(ms(10));
    let answers = [None, Some(first), None, Some(second)];
    assert_eq!(
        cluster[2].events,
        answers.map(|at| ServiceResolved { name, at })
    );
}

#[test]
fn a_registration_waits_for_its_followers() {
    let (mut cluster, name) = (Cluster::formed(3), name("locks"));
    cluster[2].follow_name(name);
    cluster.quiesce();
    cluster.pause(2);
    cluster[1].register(name, 4000);
    cluster.run_for(ms(400));
    assert_eq!(cluster[1].events, []);
    cluster.resume(2);
    cluster.run_for(ms(10));
    assert_eq!(cluster[1].events, [ServiceRegistered(name)]);
}

#[test]
fn the_incumbent_keeps_a_name() {
    let (mut cluster, name) = (Cluster::formed(3), name("locks"));
    let holder = cluster[2].register(name, 4000);
    cluster.quiesce();
    cluster[1].register(name, 4000);
    cluster.run_for(ms(10));
    assert_eq!(cluster[1].events, [ServiceLost { name, holder }]);
    assert_eq!(cluster[2].events, []);
}

#[test]
fn a_new_master_gives_no_name_away_and_denies_none_before_its_holder_is_back() {
    let (mut cluster, name) = (Cluster::formed(6), name("locks"));
    let holder = cluster[5].register(name, 4000);
    cluster[3].follow_name(name);
    cluster.quiesce();
    cluster.kill(0);
    cluster.split(|host| host == 5);
    cluster[1].register(name, 4001);
    cluster[4].follow_name(name);
    cluster.run_for(ms(2_000));
    assert!(
        cluster[4]
            .subnet()
            .why_masterless()
            .contains("10.0.0.2, is waiting")
    );
    cluster.heal();
    cluster.run_until_master(1);
    assert_eq!(cluster[1].events, [ServiceLost { name, holder }]);
    assert_eq!(cluster[3].events, []);
    assert_eq!(
        cluster[4].events,
        [ServiceResolved {
            name,
            at: Some(holder)
        }]
    );
    assert_eq!(cluster[5].events, []);
}

#[test]
fn a_down_nodes_name_goes_and_returns_with_it() {
    let (mut cluster, name) = (Cluster::formed(3), name("locks"));
    let at = cluster[1].register(name, 4000);
    cluster[2].follow_name(name);
    cluster.quiesce();
    cluster.kill(1);
    assert!(cluster.run_until(|cluster| cluster[2].state.followed[&name].is_none()) < ms(1_800));
    cluster.start(1);
    cluster.run_for(ms(20));
    assert_eq!(cluster[2].state.followed[&name], Some(at));
    assert_eq!(cluster[1].events, [ServiceRegistered(name)]);
}

#[test]
fn at_a_merge_one_holder_wins_and_the_other_is_told() {
    let (mut cluster, name) = (Cluster::formed(4), name("locks"));
    cluster.split(|host| host < 2);
    cluster.run_until(|cluster| cluster.serves(2, 2..4));
    let holder = cluster[1].register(name, 4000);
    cluster[3].register(name, 4000);
    cluster[2].follow_name(name);
    cluster.quiesce();
    cluster.heal();
    cluster.run_until_master(0);
    assert_eq!(cluster[1].events, []);
    assert_eq!(
        cluster[2].events,
        [ServiceResolved {
            name,
            at: Some(holder)
        }]
    );
    assert_eq!(cluster[3].events, [ServiceLost { name, holder }]);
}

#[test]
fn a_master_that_was_paused_does_not_defend_a_name_that_has_moved() {
    let (mut cluster, name) = (Cluster::formed(4), name("locks"));
    cluster[3].register(name, 4000);
    cluster.quiesce();
    cluster.pause(0);
    cluster.run_until_master(1);
    cluster[3].unregister(name);
    cluster.quiesce();
    cluster[2].register(name, 4000);
    cluster.quiesce();
    cluster.resume(0);
    cluster.run_for(ms(3_000));
    assert!(cluster.serves(0, 0..4));
    assert_eq!(cluster[2].events, []);
}

#[test]
fn a_name_that_a_restarted_daemon_does_not_recover_is_dropped() {
    let (mut cluster, name) = (Cluster::formed(3), name("locks"));
    cluster[1].register(name, 4000);
    cluster[2].follow_name(name);
    cluster.quiesce();
    cluster[1].state.names.clear();
    cluster.start(1);
    cluster.run_for(ms(20));
    assert_eq!(cluster[2].events, [ServiceResolved { name, at: None }]);
}
