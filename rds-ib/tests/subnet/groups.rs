//! Groups: the join barrier, and rosters that outlive masters.

use rds_ib::subnet::SubnetEvent::{
    self, GroupResolved, JoinRefused, Joined, MemberAdded, MemberDown, MemberRemoved,
};
use rds_ib::subnet::{Member, Notice};
use rds_proto::cluster::{Group, GroupInfo};

use crate::cluster::{Cluster, addr, group, ms, name};

const FOLLOWER: usize = 4;
const MEMBER: usize = 5;
const PORT: u16 = 7;

/// Six hosts, one of which follows a group.
fn followed() -> (Cluster, Group) {
    let (mut cluster, group) = (Cluster::formed(6), group("cache"));
    cluster[FOLLOWER].follow(group);
    cluster.quiesce();
    (cluster, group)
}

/// And another is its member.
fn joined() -> (Cluster, Group) {
    let (mut cluster, group) = followed();
    cluster[MEMBER].join(group, PORT);
    cluster.quiesce();
    (cluster, group)
}

fn added(group: Group, host: usize, fresh: bool) -> SubnetEvent {
    let (mgid, member) = (
        group.mgid(),
        Member {
            host: addr(host),
            port: PORT,
        },
    );
    MemberAdded {
        mgid,
        member,
        fresh,
    }
}

fn removed(group: Group, host: usize) -> SubnetEvent {
    let (mgid, host) = (group.mgid(), addr(host));
    MemberRemoved { mgid, host }
}

/// The follower's events, but for those that each new registration gives.
fn changes(cluster: &mut Cluster) -> Vec<SubnetEvent> {
    let mut events = cluster[FOLLOWER].take_events();
    events.retain(|event| !matches!(event, GroupResolved(_)));
    events.dedup();
    events
}

#[test]
fn a_group_lives_from_its_first_member_to_its_last() {
    let (mut cluster, group) = followed();
    cluster[3].subscribe();
    cluster.quiesce();
    assert_eq!(cluster.groups(2), []);
    for host in [0, MEMBER] {
        cluster[host].join(group, PORT);
        cluster.run_for(ms(10));
        assert_eq!(cluster[host].events, [Joined(group.mgid())]);
    }
    let [
        GroupInfo {
            group: listed,
            mlid,
            members,
            senders,
        },
    ] = &cluster.groups(2)[..]
    else {
        panic!()
    };
    assert_eq!(listed.name(), Some(name("cache")));
    assert!((0xC000..=0xFFFE).contains(mlid));
    assert_eq!(
        (&members[..], &senders[..]),
        (&[addr(0), addr(MEMBER)][..], &[addr(FOLLOWER)][..])
    );

    for host in [0, MEMBER] {
        cluster[host].leave(group);
        cluster.run_for(ms(10));
    }
    assert_eq!(cluster.groups(2), []);
    let expected = [
        added(group, 0, true),
        added(group, MEMBER, true),
        removed(group, 0),
        removed(group, MEMBER),
    ];
    assert_eq!(changes(&mut cluster), expected);
    let notices = [Notice::GroupCreated(group), Notice::GroupDeleted(group)];
    assert_eq!(cluster[3].events, notices.map(SubnetEvent::Notice));
    assert!(
        matches!(cluster[3].events[1], SubnetEvent::Notice(Notice::GroupDeleted(it)) if it.name().is_some())
    );

    cluster[MEMBER].join(group, PORT);
    cluster.run_for(ms(10));
    assert_eq!(changes(&mut cluster), [added(group, MEMBER, true)]);
}

#[test]
fn a_late_follower_gets_the_roster_and_nobody_in_it_is_fresh() {
    let (mut cluster, group) = joined();
    cluster[2].follow(group);
    cluster.run_for(ms(10));
    assert_eq!(
        cluster[2].events,
        [added(group, MEMBER, false), GroupResolved(group.mgid())]
    );
}

#[test]
fn a_join_waits_for_a_slow_follower() {
    let (mut cluster, group) = followed();
    cluster.pause(FOLLOWER);
    cluster[MEMBER].join(group, PORT);
    cluster.run_for(ms(800));
    assert!(!cluster[MEMBER].has_joined(group));
    cluster.resume(FOLLOWER);
    assert!(cluster.run_until(|cluster| cluster[MEMBER].has_joined(group)) < ms(10));
    assert_eq!(changes(&mut cluster), [added(group, MEMBER, true)]);
}

#[test]
fn a_join_waits_for_a_follower_that_restarts() {
    let (mut cluster, group) = followed();
    cluster.kill(FOLLOWER);
    cluster[MEMBER].join(group, PORT);
    cluster.run_for(ms(1_000));
    assert!(!cluster[MEMBER].has_joined(group));
    cluster.start(FOLLOWER);
    assert!(cluster.run_until(|cluster| cluster[MEMBER].has_joined(group)) < ms(10));
    assert_eq!(changes(&mut cluster), [added(group, MEMBER, true)]);
}

#[test]
fn a_follower_that_does_not_answer_is_cut_off_and_learns_that_it_was_late() {
    let (mut cluster, group) = followed();
    cluster.pause(FOLLOWER);
    cluster[MEMBER].join(group, PORT);
    assert!(cluster.run_until(|cluster| cluster[MEMBER].has_joined(group)) < ms(1_800));
    assert!(!cluster.nodes(1)[FOLLOWER].up);
    // The report that called the member fresh is still in its socket.
    cluster.resume(FOLLOWER);
    cluster.run_for(ms(500));
    assert_eq!(changes(&mut cluster), [added(group, MEMBER, false)]);
}

#[test]
fn a_new_master_confirms_no_join_before_the_followers_are_back() {
    let (mut cluster, group) = followed();
    cluster.kill(0);
    cluster.split(|host| host == FOLLOWER);
    cluster[MEMBER].join(group, PORT);
    cluster.run_for(ms(2_000));
    assert!(!cluster[MEMBER].has_joined(group));
    cluster.heal();
    cluster.run_until(|cluster| cluster[MEMBER].has_joined(group));
    assert_eq!(changes(&mut cluster), [added(group, MEMBER, true)]);
}

#[test]
fn followers_learn_of_a_join_or_a_leave_at_whatever_moment_the_master_dies() {
    for moment in 0..10 {
        let (mut cluster, group) = followed();
        let moment = ms(moment) / 10;
        cluster[MEMBER].join(group, PORT);
        cluster.run_for(moment);
        cluster.kill(0);
        cluster.run_until(|cluster| cluster[MEMBER].has_joined(group));
        assert_eq!(changes(&mut cluster), [added(group, MEMBER, true)]);

        cluster.run_until_master(1);
        cluster[MEMBER].leave(group);
        cluster.run_for(moment);
        cluster.kill(1);
        cluster.run_until_master(2);
        assert_eq!(changes(&mut cluster), [removed(group, MEMBER)]);
    }
}

#[test]
fn a_change_of_master_removes_nobody_not_even_the_old_master() {
    let (mut cluster, group) = joined();
    cluster[0].join(group, PORT);
    cluster.quiesce();
    let before = cluster.groups(2);
    for master in 0..2 {
        cluster.kill(master);
        cluster.run_until_master(master + 1);
        assert_eq!(changes(&mut cluster), [MemberDown { host: addr(0) }]);
        assert_eq!(cluster.groups(3), before);
    }
    cluster.start(0);
    cluster.run_until_master(0);
    assert_eq!(changes(&mut cluster), []);
    assert!(cluster[FOLLOWER].down_members.is_empty());
}

#[test]
fn a_partition_removes_nobody() {
    let (mut cluster, _) = joined();
    cluster.split(|host| host == FOLLOWER);
    cluster.run_for(ms(10_000));
    assert!(cluster.serves(FOLLOWER, [FOLLOWER]));
    cluster.heal();
    cluster.run_until_master(0);
    assert_eq!(changes(&mut cluster), [MemberDown { host: addr(MEMBER) }]);
    assert!(cluster[FOLLOWER].down_members.is_empty());
}

#[test]
fn a_down_member_goes_after_ten_minutes_whatever_masters_come_and_go() {
    let (mut cluster, group) = joined();
    cluster.kill(MEMBER);
    cluster.run_for(ms(300_000));
    cluster.kill(0);
    cluster.run_for(ms(299_000));
    assert_eq!(changes(&mut cluster), [MemberDown { host: addr(MEMBER) }]);
    cluster.run_for(ms(5_000));
    assert_eq!(changes(&mut cluster), [removed(group, MEMBER)]);
    assert_eq!(cluster.groups(2), []);
}

#[test]
fn a_member_whose_node_returns_without_it_is_removed() {
    let (mut cluster, group) = joined();
    cluster.kill(MEMBER);
    cluster.kill(0);
    cluster.run_until_master(1);
    cluster[MEMBER].state.memberships.clear();
    cluster.start(MEMBER);
    cluster.run_for(ms(20));
    assert_eq!(
        changes(&mut cluster),
        [MemberDown { host: addr(MEMBER) }, removed(group, MEMBER)]
    );
}

#[test]
fn a_recovered_roster_does_not_bring_back_a_member_that_has_left() {
    let (mut cluster, group) = joined();
    cluster.kill(FOLLOWER);
    cluster[MEMBER].leave(group);
    cluster.run_for(ms(5_000));
    cluster.start(FOLLOWER);
    cluster.run_for(ms(20));
    assert_eq!(changes(&mut cluster), [removed(group, MEMBER)]);
    assert_eq!(cluster.groups(2), []);
}

/// Four hosts, whose masters have these MLIDs.
fn with_mlids(count: u16) -> Cluster {
    let mut cluster = Cluster::new(4, &[0]);
    (0..4).for_each(|host| cluster[host].config.mlids = 0xC000..=0xBFFF + count);
    cluster.start_all();
    cluster.run_for(ms(2_000));
    cluster
}

#[test]
fn a_new_group_is_refused_while_no_mlid_is_free() {
    let mut cluster = with_mlids(2);
    let [a, b, c] = ["a", "b", "ff15::c"].map(group);
    for group in [a, b, c] {
        cluster[1].join(group, PORT);
        cluster.run_for(ms(10));
    }
    cluster[2].join(a, PORT);
    cluster.run_for(ms(10));
    assert_eq!(
        cluster[1].take_events(),
        [Joined(a.mgid()), Joined(b.mgid()), JoinRefused(c.mgid())]
    );
    assert!(cluster[2].has_joined(a));

    cluster[1].leave(b);
    cluster[3].join(c, PORT);
    cluster.run_for(ms(10));
    assert!(cluster[3].has_joined(c));
}

#[test]
fn mlids_outlive_the_master() {
    let mut cluster = with_mlids(12);
    for number in 0..12 {
        cluster[2 + number % 2].join(group(&format!("group-{number}")), PORT);
        cluster.run_for(ms(10));
    }
    let before = cluster.groups(2);
    assert!(before.iter().map(|info| info.mlid).eq(0xC000..0xC00C));
    cluster.kill(0);
    cluster.run_until_master(1);
    assert_eq!(cluster.groups(2), before);
}

#[test]
fn a_group_that_a_merge_leaves_without_an_mlid_works_and_gets_the_next() {
    let mut cluster = with_mlids(1);
    let [a, b] = ["a", "b"].map(group);
    cluster.split(|host| host < 2);
    cluster.run_until(|cluster| cluster.serves(2, 2..4));
    cluster[1].join(a, PORT);
    cluster[3].join(b, PORT);
    cluster[0].follow(b);
    cluster.quiesce();
    cluster.heal();
    cluster.run_until_master(0);
    assert_eq!(cluster[0].roster(b), [addr(3)]);
    let mlids = |cluster: &mut Cluster| {
        Vec::from_iter(cluster.groups(2).iter().map(|it| (it.group, it.mlid)))
    };
    assert_eq!(mlids(&mut cluster), [(b, 0), (a, 0xC000)]);
    cluster[1].leave(a);
    cluster.quiesce();
    assert_eq!(mlids(&mut cluster), [(b, 0xC000)]);
}
