//! Joining, and who is master.

use rds_ib::subnet::{Notice, SubnetEvent};
use rds_proto::cluster::{ClusterId, NodeRole};
use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::Packet;

use crate::cluster::{Cluster, addr, ms, name};

#[test]
fn a_node_alone_is_master_at_once_and_sleeps() {
    for seeds in [&[][..], &[0]] {
        let mut cluster = Cluster::new(1, seeds);
        cluster.start(0);
        assert_eq!(cluster.run_until_master(0), ms(0));
        assert_eq!(cluster[0].next_deadline(), None);
        cluster.run_for(ms(60_000));
        assert_eq!(cluster.nodes(0)[0].role, NodeRole::Master);
        assert_eq!(cluster[0].next_deadline(), None);
    }
}

#[test]
fn a_node_whose_seed_is_not_up_has_no_master_until_it_is() {
    let mut cluster = Cluster::new(2, &[0]);
    let started_at = cluster.now;
    cluster.start(1);
    cluster.run_for(ms(20_000));
    assert_eq!(cluster[1].subnet().masterless_since(), Some(started_at));
    assert_eq!(
        cluster[1].subnet().why_masterless(),
        "10.0.0.1 does not answer"
    );

    cluster.start(0);
    assert!(cluster.run_until_master(0) < ms(600));
}

#[test]
fn a_seed_that_starts_late_is_found_though_only_a_member_names_it() {
    for priority in [0, 1] {
        let mut cluster = Cluster::new(3, &[]);
        (cluster[1].seeds, cluster[2].seeds) = (vec![addr(0)], vec![addr(1)]);
        cluster[2].config.priority = priority;
        (1..3).for_each(|host| cluster.start(host));
        cluster.run_for(ms(60_000));
        let master = if priority == 0 { 0 } else { 2 };
        cluster.start(0);
        assert!(cluster.run_until_master(master) < ms(1_000));
    }
}

#[test]
fn a_member_that_gains_a_seed_joins_two_clusters() {
    let mut cluster = Cluster::new(4, &[]);
    (cluster[2].seeds, cluster[3].seeds) = (vec![addr(0)], vec![addr(1)]);
    cluster.start_all();
    cluster.run_for(ms(5_000));
    assert!(cluster.serves(0, [0, 2]) && cluster.serves(1, [1, 3]));
    // Among many that lead nowhere.
    let (now, seeds) = (cluster.now, Vec::from_iter((3..60).map(addr)));
    cluster[2].subnet_mut().set_seeds(now, &seeds);
    cluster.run_until_master(0);
    assert_eq!(cluster[2].counter("subnet_dials"), 1);
}

#[test]
fn any_member_redirects_to_the_master() {
    let mut cluster = Cluster::new(7, &[0]);
    (0..6).for_each(|host| cluster.start(host));
    cluster.run_until_master(0);
    cluster[6].seeds = vec![addr(5)];
    cluster.start(6);
    assert!(cluster.run_until_master(0) < ms(20));
    assert_eq!(cluster[6].counter("subnet_dials"), 2);
}

#[test]
fn hosts_with_one_command_line_elect_one_master_and_no_other() {
    for count in [2, 3, 30] {
        let mut cluster = Cluster::new(count, &Vec::from_iter(0..count));
        cluster.start_all();
        assert!(cluster.run_until_master(0) < ms(600));
        assert_eq!(cluster.total("subnet_takeovers"), 1);
    }
}

#[test]
fn two_hosts_that_name_only_each_other_form_a_cluster() {
    let mut cluster = Cluster::new(2, &[0]);
    cluster[0].seeds = vec![addr(1)];
    cluster.start_all();
    cluster.run_until_master(0);
    assert_eq!(cluster.total("subnet_takeovers"), 1);
}

#[test]
fn priority_counts_before_the_guid() {
    let mut cluster = Cluster::new(6, &[0]);
    (cluster[4].config.priority, cluster[5].config.priority) = (3, 3);
    cluster.start_all();
    cluster.run_until_master(4);
    cluster.run_for(ms(500));
    let roles: Vec<_> = cluster.nodes(2).iter().map(|node| node.role).collect();
    let (master, standby, member) = (NodeRole::Master, NodeRole::Standby, NodeRole::Member);
    assert_eq!(roles, [standby, standby, member, member, master, standby]);
}

#[test]
fn ever_better_nodes_that_start_in_a_row_cause_one_handover() {
    let mut cluster = Cluster::new(20, &[19]);
    for host in (0..20).rev() {
        cluster.start(host);
        cluster.run_for(ms(400));
    }
    cluster.run_until_master(0);
    assert_eq!(cluster.total("subnet_handovers"), 1);
}

#[test]
fn a_handover_takes_milliseconds_and_gives_no_notice() {
    let mut cluster = Cluster::new(6, &[1]);
    (1..6).for_each(|host| cluster.start(host));
    cluster.run_until_master(1);
    cluster[5].subscribe();
    cluster.quiesce();
    cluster.start(0);
    cluster.run_until(|cluster| cluster[0].counter("subnet_is_master") == 1);
    assert!(cluster.run_until_master(0) < ms(20));
    cluster.run_for(ms(5_000));
    assert_eq!(
        cluster[5].events,
        [SubnetEvent::Notice(Notice::NodeUp(addr(0)))]
    );
}

#[test]
fn a_handover_is_tried_again_if_the_heir_restarts_in_the_middle() {
    let mut cluster = Cluster::new(2, &[1]);
    cluster.start_all();
    cluster.run_for(ms(1_300));
    cluster.kill(0);
    cluster.run_for(ms(600));
    cluster.start(0);
    cluster.run_until_master(0);
}

#[test]
fn a_killed_master_is_replaced_within_two_seconds_and_lids_stay() {
    let mut times = Vec::new();
    for phase in 0..10 {
        let mut cluster = Cluster::new(8, &[0]);
        for host in 0..8 {
            cluster.start(host);
            cluster.run_for(ms(35));
        }
        let lids = cluster.lids(5);
        cluster.run_for(ms(2_000 + 25 * phase));
        cluster.kill(0);
        times.push(cluster.run_until_master(1));
        assert_eq!(cluster.lids(5), lids);
        assert_eq!(cluster.total("subnet_takeovers"), 1);
    }
    times.sort();
    println!("failover: {:?} to {:?}", times[0], times[9]);
    assert!(times[9] < ms(1_600), "{times:?}");
}

#[test]
fn masters_can_die_one_after_another_down_to_the_last_node() {
    let mut cluster = Cluster::formed(7);
    for master in 0..6 {
        cluster.kill(master);
        assert!(cluster.run_until_master(master + 1) < ms(2_000));
    }
    let up: Vec<_> = cluster.nodes(6).iter().map(|node| node.up).collect();
    assert_eq!(up, [false, false, false, false, false, false, true]);
}

#[test]
fn a_node_that_dies_with_the_master_delays_the_next_by_the_grace_period() {
    let mut cluster = Cluster::formed(6);
    cluster.kill(0);
    cluster.kill(5);
    let took = cluster.run_until_master(1);
    assert!((ms(2_400)..ms(2_900)).contains(&took), "{took:?}");
    assert!(!cluster.nodes(2)[5].up);
}

#[test]
fn a_master_that_stops_is_followed_at_once_and_awaited_briefly() {
    let mut cluster = Cluster::formed(4);
    cluster.stop(0);
    assert!(cluster.run_until(|cluster| cluster[1].counter("subnet_is_master") == 1) < ms(300));
    assert!(cluster.run_until_master(1) < ms(1_300));
}

#[test]
fn each_part_of_a_split_gets_one_master_and_they_merge() {
    let mut cluster = Cluster::formed(40);
    let lids = cluster.lids(0);
    // The seed, the master and every standby are on one side.
    cluster.split(|host| host < 20);
    cluster.run_until(|cluster| cluster.serves(0, 0..20) && cluster.serves(20, 20..40));
    cluster.heal();
    assert!(cluster.run_until_master(0) < ms(1_000));
    assert_eq!(cluster.lids(39), lids);
    assert!(cluster.nodes(39).iter().all(|node| node.up));
}

#[test]
fn parts_merge_when_the_seed_is_gone_for_good() {
    let mut cluster = Cluster::formed(6);
    cluster.kill(0);
    cluster.run_until_master(1);
    cluster.split(|host| host < 4);
    cluster.run_until(|cluster| cluster.serves(4, 4..6));
    cluster.run_for(ms(700_000));
    cluster.heal();
    assert!(cluster.run_until_master(1) < ms(1_000));
}

#[test]
fn the_first_host_is_found_again_when_it_restarts_with_no_seed_and_no_state() {
    for absence in [100, 1_000, 10_000] {
        let mut cluster = Cluster::formed(5);
        let lids = cluster.lids(4);
        cluster.kill(0);
        (cluster[0].seeds, cluster[0].state.memory) = (Vec::new(), None);
        cluster.run_for(ms(absence));
        cluster.start(0);
        cluster.run_for(ms(3_000));
        assert!(cluster.serves(0, 0..5));
        assert_eq!(cluster.lids(4), lids);
    }
}

#[test]
fn a_restarted_node_finds_the_cluster_without_its_seed() {
    let mut cluster = Cluster::formed(6);
    cluster.kill(0);
    cluster.kill(5);
    cluster.run_until_master(1);
    cluster.start(5);
    assert!(cluster.run_until_master(1) < ms(20));
}

#[test]
fn a_paused_master_accuses_nobody_when_it_wakes() {
    for pause in [700, 1_400, 10_000] {
        let mut cluster = Cluster::formed(5);
        cluster[0].subscribe();
        cluster.quiesce();
        cluster.pause(0);
        cluster.run_for(ms(pause));
        cluster.resume(0);
        cluster.run_for(ms(5_000));
        assert!(cluster.serves(0, 0..5));
        assert_eq!(cluster[0].events, []);
    }
}

#[test]
fn an_asymmetric_partition_settles() {
    type Passes = fn(usize, usize, bool) -> bool;
    let faults: [Passes; 5] = [
        |from, to, _| (from, to) != (1, 0),
        |from, to, _| (from, to) != (0, 4),
        |from, _, _| from != 0,
        // Firewalls: connections can be opened one way only.
        |_, to, is_request| !(to == 0 && is_request),
        |from, _, is_request| !(from == 0 && is_request),
    ];
    for passes in faults {
        for seed in [0, 2] {
            let mut cluster = Cluster::new(5, &[seed]);
            cluster.start_all();
            cluster.run_for(ms(if seed == 0 { 2_000 } else { 500 }));
            cluster.filter(move |from, to, packet| {
                let body = match Packet::parse(&packet.bytes) {
                    Ok(Packet::Mad(mad)) => CmMessage::parse(mad).ok().map(|message| message.body),
                    _ => None,
                };
                passes(from, to, matches!(body, Some(CmBody::Request(_))))
            });
            cluster.run_for(ms(10_000));
            let changes = |cluster: &Cluster| {
                cluster.total("subnet_takeovers") + cluster.total("subnet_attachments")
            };
            let before = changes(&cluster);
            cluster.run_for(ms(30_000));
            assert_eq!(changes(&cluster), before);
            assert!(cluster.hosts.iter().all(|host| host.master().is_some()));
            cluster.heal();
            cluster.run_until_master(0);
        }
    }
}

#[test]
fn another_cluster_is_refused_and_the_reason_given() {
    let mut cluster = Cluster::new(2, &[0]);
    cluster[1].config.cluster = ClusterId::of(name("other"));
    cluster.start_all();
    cluster.run_for(ms(10_000));
    assert_eq!(cluster[1].master(), None);
    assert_eq!(
        cluster[1].subnet().why_masterless(),
        "10.0.0.1 is of another cluster"
    );
    assert_eq!(cluster.nodes(0).len(), 1);
    for host in 0..2 {
        assert!((5..=12).contains(&cluster[host].counter("subnet_other_cluster")));
    }
}

#[test]
fn memory_of_another_cluster_is_ignored() {
    let mut cluster = Cluster::formed(2);
    cluster.kill(1);
    (cluster[1].config.cluster, cluster[1].seeds) = (ClusterId::of(name("other")), Vec::new());
    cluster.start(1);
    cluster.run_for(ms(1));
    assert!(cluster.serves(1, [1]));
    assert_eq!(cluster[1].counter("subnet_dials"), 0);
}
