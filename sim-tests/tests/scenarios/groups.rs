//! A member gets each datagram once and in order, or a gap where it may not have.

use std::time::Duration;

use rds_proto::cluster::{Listing, Query};
use rds_proto::datagram::Refusal;
use rds_proto::local::question::{Answer, Holding};

use super::*;

/// A sender on `A`, members on `B` and `C` that have each had one datagram, and the master on `D`.
fn trio(setup: Setup) -> (Cluster, ClientId, [ClientId; 2]) {
    let mut cluster = formed(setup);
    let sender = cluster.bind(A, SOURCE_PORT);
    let members = [B, C].map(|host| member(&mut cluster, host));
    cluster.send(sender, group(), 4);
    cluster.run_for(ms(50));
    (cluster, sender, members)
}

fn gap(cluster: &Cluster, host: usize) -> Seen {
    let (group, from) = (group().mgid(), cluster.ip(host));
    Seen::Event(Event::Gap { group, from })
}

/// Each report's member host, fate and count.
fn copy_fates(cluster: &Cluster, sender: ClientId) -> Vec<(Option<usize>, Fate, u64)> {
    let host = |ip| (A..=D).find(|&host| cluster.ip(host) == ip);
    let reports = cluster[sender].reports.iter();
    reports
        .map(|r| (r.member().and_then(host), r.fate(), r.count()))
        .collect()
}

#[test]
fn a_member_gets_what_is_sent_the_moment_that_its_join_returns() {
    for seed in 0..20 {
        let (mut cluster, sender, _) = trio(Setup { seed, ..calm(4) });
        cluster.network.conditions.loss = 0.05;
        for (host, len) in [(D, 10), (A, 11), (B, 12)] {
            let newcomer = member(&mut cluster, host);
            cluster.send(sender, group(), len);
            cluster.run_until(|c| c[newcomer].lengths().ends_with(&[len]));
        }
        cluster.finish();
    }
}

#[test]
fn a_host_gets_one_copy_whatever_its_number_of_members() {
    let packets_for = |members| {
        let mut cluster = formed(calm(3));
        let sender = cluster.bind(A, SOURCE_PORT);
        let members = Vec::from_iter((0..members).map(|_| member(&mut cluster, B)));
        let before = cluster.network.packets_at[B];
        cluster.send_all(sender, group(), [KIB; 1000]);
        cluster.run_until(|c| members.iter().all(|&m| c[m].seen.len() == 1000));
        let packets = cluster.network.packets_at[B] - before;
        assert_eq!(cluster.counter(A, "group_copies"), 1000);
        cluster.finish();
        packets
    };
    let (one, eight) = (packets_for(1), packets_for(8));
    assert!(eight < one + one / 5, "{one} packets, then {eight}");
}

#[test]
fn datagrams_of_every_size_reach_every_member_and_the_sender_itself() {
    let (mut cluster, sender, [b, c]) = trio(calm(4));
    cluster.join(sender, group());
    cluster.network.conditions.loss = 0.02;
    let lengths = [0, MIB, 1, 64 * KIB, MIB - 1, 0, 1400, MIB];
    cluster.send_all(sender, group(), lengths);
    cluster.finish();
    assert_eq!(cluster[sender].lengths(), lengths);
    assert_eq!(cluster[b].lengths()[1..], lengths);
    assert_eq!(cluster[c].lengths()[1..], lengths);
}

#[test]
fn a_slow_member_holds_back_the_group_and_no_other_destination() {
    for slow_host in [A, B, D] {
        let (mut cluster, sender, [b, _]) = trio(calm(4));
        let slow = member(&mut cluster, slow_host);
        let neighbour = cluster.bind(slow_host, PORT);
        cluster.set_buffers(slow, 4096, 64 << 10);
        cluster.set_reading(slow, false);
        cluster.send_all(sender, group(), [64 * KIB; 300]);
        cluster.run_for(ms(10_000));
        assert!(cluster[sender].blocked_on().eq([group().into()]));
        assert!(
            cluster[sender].accepted < 150,
            "{}",
            cluster[sender].accepted
        );

        cluster.send_all(sender, cluster[neighbour].addr, [64 * KIB; 100]);
        cluster.run_until(|c| c[neighbour].seen.len() == 100);
        cluster.check_memory();
        cluster.finish();
        assert_eq!(
            (cluster[slow].seen.len(), cluster[b].seen.len()),
            (300, 301)
        );
    }
}

/// `C` is cut off. One datagram is queued for it, and two more skip it.
fn skip_a_member() -> (Cluster, ClientId, [ClientId; 2]) {
    let (mut cluster, sender, members) = trio(joined(4));
    cluster.network.isolate(C);
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(2000));
    cluster.send_all(sender, group(), [20, 21]);
    cluster.run_for(ms(10));
    assert_eq!(copy_fates(&cluster, sender), [(Some(C), Fate::Skipped, 2)]);
    (cluster, sender, members)
}

#[test]
fn a_member_that_was_down_gets_what_was_queued_then_a_gap_then_new_data() {
    for restarted in [None, Some(A), Some(C), Some(D)] {
        let (mut cluster, sender, [b, c]) = skip_a_member();
        restarted.inspect(|&host| cluster.kill(host, ms(10)));
        cluster.run_for(ms(3000));
        cluster.network.heal();
        cluster.run_until(|cl| cl[c].seen.len() >= 2);
        cluster.send(sender, group(), 30);
        cluster.finish();
        let sent = |len| datagram(&cluster[sender], len);
        assert_eq!(
            cluster[c].seen,
            [sent(4), sent(10), gap(&cluster, A), sent(30)]
        );
        assert_eq!(cluster[b].seen, [4, 10, 20, 21, 30].map(sent));
    }
}

#[test]
fn the_gap_comes_with_no_further_data_and_long_after_its_sender_closed() {
    for (wait, queued) in [(ms(1000), true), (ms(200_000), false)] {
        let (mut cluster, sender, [_, c]) = skip_a_member();
        cluster.close(sender);
        cluster.run_for(wait);
        cluster.finish();
        assert_eq!(cluster[c].seen.last(), Some(&gap(&cluster, A)));
        assert!(!queued || cluster[c].lengths() == [4, 10]);
    }
}

#[test]
fn a_gap_that_is_owed_outlives_the_senders_daemon() {
    let (mut cluster, sender, [_, c]) = trio(joined(4));
    cluster.network.isolate(C);
    cluster.run_for(ms(3000));
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(10));
    cluster.kill(A, ms(1));
    cluster.finish();
    assert_eq!(cluster[c].seen[1..], [gap(&cluster, A)]);
}

#[test]
fn a_member_that_is_down_holds_nobody_back() {
    let (mut cluster, sender, [b, c]) = trio(joined(4));
    cluster.kill(C, FOR_GOOD);
    cluster.send_all(sender, group(), [64 * KIB; 400]);
    let took = cluster.run_until(|cl| cl[b].seen.len() == 401);
    assert!(took < ms(2000), "{took:?}");
    cluster.finish();
    let skipped: u64 = cluster[sender].reports.iter().map(|r| r.count()).sum();
    assert!(skipped > 200, "{skipped}");
    assert_eq!(cluster[c].lengths().len() as u64, 401 - skipped);
}

#[test]
fn a_flush_waits_for_the_fate_of_every_copy() {
    let (mut cluster, sender, [_, c]) = skip_a_member();
    cluster.flush(sender, None);
    cluster.run_for(ms(30_000));
    assert!(cluster[sender].is_flushing());
    cluster.network.heal();
    cluster.run_until(|cl| !cl[sender].is_flushing());
    assert_eq!(cluster[c].lengths(), [4, 10]);
    cluster.finish();
}

#[test]
fn what_expires_or_is_cancelled_for_one_member_leaves_it_a_gap() {
    for fate in [Fate::Expired, Fate::Cancelled] {
        let (mut cluster, sender, [b, c]) = trio(calm(4));
        cluster.set_buffers(c, 4096, 4096);
        cluster.set_reading(c, false);
        let time_to_live = (fate == Fate::Expired).then_some(ms(100));
        let message = Message {
            time_to_live,
            ..(8 * KIB).into()
        };
        cluster.send_all(sender, group(), [message; 100]);
        cluster.run_for(ms(200));
        if fate == Fate::Cancelled {
            cluster.cancel(sender, group().mgid().addr());
            cluster.run_until(|cl| !cl[sender].is_flushing());
        }
        cluster.send(sender, group(), 30);
        cluster.finish();
        let missed = 102 - cluster[c].lengths().len() as u64;
        assert_eq!(copy_fates(&cluster, sender), [(Some(C), fate, missed)]);
        let end = [gap(&cluster, A), datagram(&cluster[sender], 30)];
        assert!(cluster[c].seen.ends_with(&end));
        assert_eq!((cluster[b].seen.len(), events(&cluster[b])), (102, vec![]));
    }
}

#[test]
fn a_gap_keeps_its_place_behind_all_that_is_queued() {
    let (mut cluster, sender, [_, c]) = trio(calm(4));
    cluster.set_buffers(c, 4096, 4096);
    cluster.set_reading(c, false);
    cluster.send_all(sender, group(), [8 * KIB; 100]);
    cluster.close(sender);
    cluster.run_for(ms(50));
    let next_owner = cluster.bind(A, SOURCE_PORT);
    cluster.send(next_owner, group(), expiring(10, ms(10)));
    cluster.run_for(ms(50));
    cluster.set_reading(c, true);
    cluster.finish();
    assert_eq!(cluster[c].seen[101..], [gap(&cluster, A)]);
}

#[test]
fn copies_that_would_crowd_the_store_are_refused_for_all() {
    let (mut cluster, sender, [b, c]) = trio(Setup {
        store_bytes: 8 << 20,
        ..calm(4)
    });
    cluster.send_all(sender, group(), [MIB, 30]);
    cluster.finish();
    let too_large = Fate::Refused(Refusal::GroupTooLarge);
    assert_eq!(copy_fates(&cluster, sender), [(None, too_large, 1)]);
    assert_eq!([cluster[b].lengths(), cluster[c].lengths()], [[4, 30]; 2]);
}

#[test]
fn a_member_that_leaves_is_no_failure_among_datagrams_that_expire() {
    let (mut cluster, sender, [b, c]) = trio(calm(4));
    let late = Message {
        time_to_live: Some(Duration::from_nanos(1)),
        ..Message::from(8)
    };
    // Its refusals then come after all that the other member got.
    cluster.network.cut(A, B);
    cluster.leave(b, group());
    for len in [10, 20, 30] {
        cluster.send_all(sender, group(), [late, len.into()]);
    }
    cluster.run_for(ms(50));
    cluster.network.heal();
    cluster.finish();
    assert_eq!(cluster[c].lengths(), [4, 10, 20, 30]);
    let fates = fates(&cluster[sender]);
    assert!(fates.iter().all(|&(fate, _)| fate == Fate::Expired));
}

#[test]
fn a_member_that_leaves_is_no_failure_until_the_last_has_left() {
    let (mut cluster, sender, [b, c]) = trio(calm(4));
    let watcher = cluster.bind(D, PORT);
    cluster.watch_cluster(watcher);
    // Each is sent before the sender's host can have heard.
    cluster.leave(b, group());
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(50));
    assert_eq!(cluster[sender].reports, []);
    cluster.leave(c, group());
    cluster.send(sender, group(), 20);
    cluster.run_for(ms(50));
    assert_eq!(
        fates(&cluster[sender]),
        [(Fate::Refused(Refusal::EmptyGroup), 1)]
    );

    cluster.send(sender, group(), 30);
    cluster.run_for(ms(50));
    assert_eq!(cluster[sender].refusals, [Answer::NotFound]);
    assert_eq!(cluster.query(A, Query::Groups), Ok(Listing::Groups(vec![])));
    cluster.join(b, group());
    cluster.send(sender, group(), 40);
    cluster.run_for(ms(50));
    assert_eq!(
        [cluster[b].lengths(), cluster[c].lengths()],
        [[4, 40], [4, 10]]
    );
    let notices = [Event::GroupDeleted(group()), Event::GroupCreated(group())];
    assert_eq!(events(&cluster[watcher]), notices);
    cluster.finish();
}

#[test]
fn a_restarted_sender_does_not_report_what_another_member_got() {
    let (mut cluster, sender, [b, c]) = trio(calm(4));
    cluster.network.cut(A, C);
    cluster.send(sender, group(), 10);
    cluster.leave(c, group());
    cluster.run_for(ms(50));
    cluster.kill(A, ms(1));
    cluster.finish();
    assert_eq!([b, c].map(|member| cluster[member].seen.len()), [2, 1]);
    assert_eq!(cluster[sender].reports, []);
}

#[test]
fn a_join_fails_while_every_mlid_is_taken() {
    let mut cluster =
        Cluster::configured(calm(3), |_, config| config.subnet.mlids = 0xC000..=0xC001);
    let [first, second] = [A, B].map(|host| cluster.bind(host, PORT));
    let [x, y, z] = ["x", "y", "z"].map(|name| name.parse::<Group>().unwrap());
    cluster.join(first, x);
    cluster.join(first, y);
    let answer = cluster.ask(second, Holding::Membership { group: z }, true);
    assert_eq!(answer, Answer::NoFreeMlid);
    cluster.join(second, y);
    cluster.leave(first, x);
    cluster.run_for(ms(50));
    cluster.join(second, z);
    cluster.finish();
}

#[test]
fn a_member_whose_daemon_lost_its_state_gets_a_gap_and_stays_a_member() {
    let (mut cluster, sender, [b, _]) = trio(joined(4));
    cluster.wipe(B, ms(100));
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(5000));
    cluster.send(sender, group(), 20);
    cluster.finish();
    assert_eq!(cluster[b].seen[1], gap(&cluster, B));
    assert_eq!(cluster[b].lengths(), [4, 20]);
}

#[test]
fn a_sender_whose_daemon_lost_its_state_leaves_a_gap_and_sends_on() {
    let (mut cluster, sender, [b, _]) = trio(joined(4));
    cluster.network.cut(A, B);
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(10));
    cluster.wipe(A, ms(100));
    cluster.network.heal();
    cluster.send(sender, group(), 20);
    cluster.finish();
    assert_eq!(copy_fates(&cluster, sender), [(None, Fate::Unknown, 1)]);
    assert_eq!(cluster[b].seen[1], gap(&cluster, A));
    assert_eq!(cluster[b].lengths(), [4, 20]);
}

#[test]
fn a_member_that_joined_across_a_partition_gets_a_gap_at_the_merge() {
    let (mut cluster, sender, _) = trio(joined(5));
    cluster.network.split([D]);
    cluster.run_for(ms(5000));
    let apart = member(&mut cluster, D);
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(100));
    cluster.network.heal();
    cluster.run_until(|c| !c[apart].seen.is_empty());
    cluster.send(sender, group(), 20);
    cluster.finish();
    assert_eq!(
        cluster[apart].seen,
        [gap(&cluster, A), datagram(&cluster[sender], 20)]
    );
}

#[test]
fn killing_any_daemon_at_any_write_costs_a_group_nothing() {
    // Returns how many writes the victim made.
    let exchange = |victim, kill_at: Option<u64>| {
        let mut cluster = formed(calm(3));
        let [sender, early, late] = [A, B, C].map(|host| cluster.bind(host, PORT));
        let before = cluster.writes(victim);
        kill_at.inspect(|&at| cluster.kill_after(victim, at, at % 2 == 1, ms(5)));
        cluster.join(early, group());
        cluster.send_all(sender, group(), [10, 3000]);
        cluster.join(late, group());
        cluster.send(sender, group(), 20);
        cluster.flush(sender, None);
        cluster.run_until(|c| {
            [early, late]
                .iter()
                .all(|&m| c[m].lengths().ends_with(&[20]))
        });
        cluster.leave(late, group());
        let writes = cluster.writes(victim) - before;
        cluster.finish();
        assert_eq!(cluster[early].lengths(), [10, 3000, 20]);
        writes
    };
    for victim in [A, B, C] {
        for kill_at in 0..exchange(victim, None) {
            println!("host {victim} is killed at write {kill_at}");
            exchange(victim, Some(kill_at));
        }
    }
}
