//! Groups: who gets what, who holds whom back, and what a member is told that it missed.

use std::thread;
use std::time::Duration;

use rds_sock::{Error, Event, Fate, Group, RdsSocket, Received, Refusal, SendOptions};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::assert_fails;
use crate::support::*;

const NEWS: &str = "group/news";

fn news() -> Group {
    "news".parse().unwrap()
}

fn gap_from(host: &Host) -> Event {
    Event::Gap {
        group: news().mgid(),
        from: host.ip(),
    }
}

/// Unlike `recv`, it fails at an event.
#[track_caller]
fn next_datagram(member: &RdsSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 20];
    match promptly(|| member.receive(&mut buffer)).unwrap() {
        Received::Datagram { len, group, .. } if group == Some(news().mgid()) => {
            buffer[..len].to_vec()
        }
        other => panic!("{other:?} came before the datagram"),
    }
}

fn numbered(number: u64) -> Vec<u8> {
    payload(
        number,
        [0, 64, 5000, 64, 70_000, 64, 64, 64][number as usize % 8],
    )
}

#[test]
fn every_member_gets_each_datagram_once_and_in_order_at_one_copy_a_host() {
    let [here, near, far] = Host::cluster();
    let members = [&here, &near, &near, &near, &far].map(|host| host.member("news"));
    let sender = here.bind(0);
    thread::scope(|scope| {
        for member in &members {
            scope.spawn(move || {
                (0..2000).for_each(|n| assert!(next_datagram(member) == numbered(n), "{n}"))
            });
        }
        (0..2000).for_each(|n| _ = send(&sender, &numbered(n), NEWS));
        flush(&sender);
    });
    assert_eq!(here.counter("group_copies"), 3 * 2000);
    assert_eq!(near.counter("datagrams_delivered"), 3 * 2000);
    let listed = far.directory().groups().unwrap();
    assert_eq!(
        (
            listed[0].group.name(),
            listed[0].members.len(),
            &listed[0].senders[..]
        ),
        (news().name(), 3, &[here.ip()][..])
    );
}

#[test]
fn a_member_gets_what_is_sent_as_soon_as_its_join_returns() {
    let [_master, here, there] = Host::cluster();
    let (sender, anchor) = (here.bind(0), here.member("news"));
    for round in 0..100 {
        let member = there.member("news");
        send(&sender, &[round], NEWS);
        assert_eq!(next_datagram(&member), [round]);
        assert_eq!(next_datagram(&anchor), [round]);
    }
    flush(&sender);
}

#[test]
fn a_name_and_its_mgid_are_the_same_group() {
    let host = Host::up();
    let member = host.member(&news().mgid().to_string());
    let sender = host.bind(0);
    send(&sender, b"by name", NEWS);
    send(&sender, b"by value", news());
    send(&sender, b"by address", sender.resolve(NEWS).unwrap());
    for text in ["by name", "by value", "by address"] {
        assert_eq!(next_datagram(&member), text.as_bytes());
    }
}

#[test]
fn a_group_goes_with_its_last_member() {
    let [here, there] = Host::cluster();
    let (sender, watcher) = (here.bind(0), here.bind(0));
    watcher.watch_cluster(true).unwrap();
    assert_fails!(sender.send_to(b"", NEWS), Error::EmptyGroup(group) if group.name() == news().name());

    let (first, last) = (there.member("news"), there.member("news"));
    assert_eq!(next_event(&watcher), Event::GroupCreated(news()));
    first.leave_group("news").unwrap();
    send(&sender, b"for the last", NEWS);
    assert_eq!(next_datagram(&last), b"for the last");
    flush(&sender);
    assert_fails!(first.try_recv_from(&mut [0; 64]), Error::WouldBlock);

    drop(last);
    assert_eq!(next_event(&watcher), Event::GroupDeleted(news()));
    assert_eq!(here.directory().groups().unwrap(), []);
    assert_fails!(sender.send_to(b"", NEWS), Error::EmptyGroup(_));
}

/// Sends until the sender is held back, and returns how many were accepted.
fn send_until_held_back(sender: &RdsSocket) -> u64 {
    sender.set_send_buffer_size(100_000).unwrap();
    sender.set_write_timeout(Some(10 * MOMENT)).unwrap();
    let sent = (0..1000)
        .take_while(|&n| sender.send_to(&payload(n, 50_000), NEWS).is_ok())
        .count();
    sender.set_write_timeout(Some(PATIENCE)).unwrap();
    assert!((1..1000).contains(&sent), "{sent} were sent");
    sent as u64
}

fn slow_member(host: &Host) -> RdsSocket {
    let member = host.member("news");
    member.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    member
}

#[test]
fn a_slow_member_holds_back_the_sender_and_no_other_destination() {
    let [here, there] = Host::cluster();
    let (sender, slow, bystander) = (here.bind(0), slow_member(&there), there.bind(0));
    let sent = send_until_held_back(&sender);
    assert_reaches(&sender, &bystander);
    (0..sent).for_each(|n| assert!(next_datagram(&slow) == payload(n, 50_000)));
    flush(&sender);
}

#[test]
fn a_member_that_leaves_is_a_failure_only_if_nobody_else_got_the_datagrams() {
    let [here, there] = Host::cluster();
    let (sender, stayer, leaver) = (here.bind(0), here.member("news"), slow_member(&there));
    send_until_held_back(&sender);
    drop(leaver);
    flush(&sender);

    drop(stayer);
    let only = slow_member(&there);
    send_until_held_back(&sender);
    drop(only);
    let fates = failures(&sender);
    assert!(
        fates
            .iter()
            .all(|&(_, fate)| fate == Fate::Refused(Refusal::EmptyGroup)),
        "{fates:?}"
    );
}

#[test]
fn a_datagram_that_reached_a_member_is_no_failure_though_all_have_left_since() {
    let [here, there] = Host::cluster();
    let (sender, quick, slow) = (here.bind(0), here.member("news"), slow_member(&there));
    (0..send_until_held_back(&sender)).for_each(|_| _ = next_datagram(&quick));
    drop(quick);
    wait_until(|| here.directory().groups().unwrap()[0].members.len() == 1);
    drop(slow);
    flush(&sender);
}

#[test]
fn a_datagram_that_reached_nobody_is_reported_though_a_member_has_come_since() {
    let [there, mut here] = Host::cluster();
    let (sender, slow) = (here.bind(0), slow_member(&there));
    send_until_held_back(&sender);
    let newcomer = here.member("news");
    here.restart();
    drop(slow);
    let after = send(&sender, b"after", NEWS);
    assert_eq!(recv(&newcomer), b"after");
    let fates = failures(&sender);
    assert!(
        fates
            .iter()
            .all(|&(id, fate)| id != after && fate == Fate::Refused(Refusal::EmptyGroup))
    );
}

#[test]
fn a_datagram_too_large_for_so_many_members_on_a_host_is_refused_and_stops_nothing() {
    // Each socket takes six descriptors of this process.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
    let [here, there] = Host::cluster();
    let members: Vec<_> = (0..256).map(|_| there.member("news")).collect();
    assert_fails!(there.bind(0).join_group("news"), Error::TooManyNames);
    let sender = here.bind(0);
    let large = send(&sender, &[0; 1 << 20], NEWS);
    send(&sender, b"small", NEWS);
    assert_eq!(
        failures(&sender),
        [(large, Fate::Refused(Refusal::GroupTooLarge))]
    );
    assert_eq!(next_event(&members[255]), gap_from(&here));
    assert_eq!(next_datagram(&members[255]), b"small");
}

#[test]
fn a_member_that_is_down_keeps_what_was_queued_and_is_told_what_it_missed() {
    let [here, mut there] = Host::cluster();
    let (sender, awake, away) = (here.bind(0), here.member("news"), there.member("news"));
    sender.watch_peer(there.ip()).unwrap();
    assert_eq!(next_event(&sender), Event::PeerUp(there.ip()));
    send(&sender, b"before", NEWS);
    assert_eq!(next_datagram(&away), b"before");
    there.restart_around(|there| {
        send(&sender, b"queued", NEWS);
        assert_eq!(next_event(&sender), Event::PeerDown(there.ip()));
        // More than a send buffer: the member that is down holds nobody back.
        let skipped: Vec<_> = (0..100)
            .map(|n| {
                let id = send(&sender, &payload(n, 100_000), NEWS);
                while next_datagram(&awake) != payload(n, 100_000) {}
                id
            })
            .collect();
        let report = sender.take_report().unwrap().unwrap();
        assert_eq!(
            (report.fate(), report.member()),
            (Fate::Skipped, Some(there.ip()))
        );
        assert_eq!(report.ids().collect::<Vec<_>>(), skipped);
        assert_fails!(sender.flush_timeout(MOMENT), Error::TimedOut(_));
    });
    assert_eq!(next_datagram(&away), b"queued");
    assert_eq!(next_event(&away), gap_from(&here));
    send(&sender, b"after", NEWS);
    assert_eq!(next_datagram(&away), b"after");
    flush(&sender);
}

#[test]
fn a_gap_is_told_though_its_sender_has_closed_and_its_daemon_restarted() {
    let [_master, mut here, mut there] = Host::cluster();
    let member = there.member("news");
    there.restart_around(|there| {
        wait_until(|| !here.nodes_up().contains(&there.ip()));
        let sender = here.bind(0);
        let id = send(&sender, b"skipped", NEWS);
        assert_eq!(failures(&sender), [(id, Fate::Skipped)]);
        drop(sender);
        here.restart();
    });
    assert_eq!(next_event(&member), gap_from(&here));
}

#[test]
fn a_datagram_that_expires_leaves_a_gap_in_its_place() {
    for hosts in [1, 2] {
        let cluster = Host::cluster::<2>();
        let (sender, slow) = (cluster[0].bind(0), slow_member(&cluster[hosts - 1]));
        let large = payload(1, 200_000);
        (0..3).for_each(|_| _ = send(&sender, &large, NEWS));
        let brief = SendOptions::new().time_to_live(Duration::from_millis(1));
        let expired = sender.send_with(b"expires", NEWS, brief).unwrap();
        send(&sender, b"after", NEWS);
        let report = eventually(|| sender.take_report().unwrap());
        assert!(
            report.covers(expired) && report.fate() == Fate::Expired,
            "{report}"
        );

        (0..3).for_each(|_| assert!(next_datagram(&slow) == large));
        assert_eq!(next_event(&slow), gap_from(&cluster[0]));
        assert_eq!(next_datagram(&slow), b"after");
    }
}

#[test]
fn gaps_in_a_row_are_one_event_until_it_is_read() {
    let host = Host::up();
    let (sender, slow) = (host.bind(0), slow_member(&host));
    send(&sender, &[0; 200_000], NEWS);
    let miss = |gaps| {
        let brief = SendOptions::new().time_to_live(Duration::from_millis(1));
        sender.send_with(b"expires", NEWS, brief).unwrap();
        failures(&sender);
        host.await_counter("gaps_announced", gaps);
    };
    (1..=3).for_each(miss);
    next_datagram(&slow);
    assert_eq!(next_event(&slow), gap_from(&host));
    assert_eq!(slow.take_event().unwrap(), None);
}

#[test]
fn a_stream_loses_nothing_when_each_daemon_restarts_in_turn() {
    let mut hosts = Host::cluster::<3>();
    let (sender, members) = (
        hosts[1].bind(0),
        [hosts[0].member("news"), hosts[2].member("news")],
    );
    thread::scope(|scope| {
        for member in &members {
            scope.spawn(move || {
                (0..3000).for_each(|n| assert!(next_datagram(member) == numbered(n), "{n}"))
            });
        }
        for (host, first) in hosts.iter_mut().zip([0, 1000, 2000]) {
            (first..first + 1000).for_each(|n| _ = send(&sender, &numbered(n), NEWS));
            host.restart();
        }
        flush(&sender);
    });
}

#[test]
fn a_member_whose_daemon_lost_its_state_is_told_and_is_a_member_again() {
    let [here, mut there] = Host::cluster();
    let (sender, member) = (here.bind(0), there.member("news"));
    send(&sender, b"before", NEWS);
    assert_eq!(next_datagram(&member), b"before");
    flush(&sender);
    there.restart_without_state();
    assert_eq!(next_event(&member), gap_from(&there));
    // The sender learns of the new membership late, and says so.
    assert_eq!(next_event(&member), gap_from(&here));
    send(&sender, b"after", NEWS);
    assert_eq!(recv(&member), b"after");
}

#[test]
fn a_sender_whose_daemon_lost_its_state_has_the_members_told() {
    let [there, mut here] = Host::cluster();
    let (sender, slow) = (here.bind(0), slow_member(&there));
    let sent = send_until_held_back(&sender);
    here.restart_without_state();
    let unknown = failures(&sender);
    assert!(unknown.iter().all(|&(_, fate)| fate == Fate::Unknown));
    send(&sender, b"after", NEWS);
    let mut buffer = vec![0; 50_000];
    let got = std::iter::repeat_with(|| slow.receive(&mut buffer).unwrap())
        .take_while(|received| *received != Received::Event(gap_from(&here)))
        .count();
    assert!((got as u64) < sent && got + unknown.len() >= sent as usize);
    assert_eq!(recv(&slow), b"after");
}

#[test]
fn a_groups_port_takes_nothing_that_was_not_sent_to_the_group() {
    let host = Host::up();
    let (sender, member) = (host.bind(0), host.member("news"));
    let others = (32_768..=u16::MAX).filter(|&port| {
        ![&sender, &member]
            .iter()
            .any(|socket| socket.local_addr().port() == port)
    });
    for port in others {
        send(&sender, b"stray", host.at(port));
        if port % 1000 == 0 {
            failures(&sender);
        }
    }
    host.await_counter("datagrams_turned_away", 32_766);
    assert_fails!(member.try_recv_from(&mut [0; 64]), Error::WouldBlock);
}

#[test]
fn when_every_mlid_is_taken_a_new_group_is_refused_until_one_is_freed() {
    let host = Host::up();
    let member = host.bind(0);
    let mlids = 0xC000..=0xFFFE;
    mlids
        .clone()
        .for_each(|n| _ = member.join_group(&format!("g{n}")).unwrap());
    assert_fails!(member.join_group("news"), Error::NoFreeMlid(_));
    let listed = host.directory().groups().unwrap();
    assert!(listed.iter().map(|group| group.mlid).eq(mlids));
    member.leave_group("g50000").unwrap();
    member.join_group("news").unwrap();
}
