//! The TCP carrier's limits, as `docs/tcp.md` states them. The tests choose each turn and its time.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rds_ib::{ChannelId, CloseReason, Event, OpenError, SendStatus, Time};

use crate::host::*;
use crate::raw::{accepted, reset};

/// More than one turn takes news of.
const CROWD: usize = 300;

pub fn allow_many_descriptors() {
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
}

fn crowd() -> (Host, Vec<(TcpStream, ChannelId)>) {
    allow_many_descriptors();
    let [here, higher] = addresses();
    let mut hosts = [Host::tcp(here, "127.0.0.0/8=linux-tcp")];
    let channels = Vec::from_iter((0..CROWD).map(|_| accepted(&mut hosts, higher)));
    let [host] = hosts;
    (host, channels)
}

/// Takes a turn at `time`, and more for as long as they are due. Returns what `weigh` made of each.
fn turns_at(host: &mut Host, time: Time, weigh: fn(Event<'_>) -> usize) -> Vec<usize> {
    let mut turns = Vec::new();
    while turns.is_empty() || host.hca.next_deadline().is_some_and(|at| at <= time) {
        host.hca.poll(time);
        let mut weight = 0;
        while let Some(event) = host.hca.next_event(time) {
            weight += weigh(event);
        }
        host.hca.flush(time);
        turns.push(weight);
    }
    turns
}

#[test]
fn a_turn_reads_a_bounded_batch_and_asks_for_another() {
    let (mut host, mut channels) = crowd();
    for size in [1, 8 << 10] {
        for (stream, _) in &mut channels {
            stream.write_all(&vec![1; size]).unwrap();
        }
        let turns = turns_at(&mut host, now(), |event| match event {
            Event::Message(_, bytes) => bytes.len(),
            other => panic!("{other:?}"),
        });
        assert_eq!(turns.iter().sum::<usize>(), CROWD * size);
        assert!(turns.iter().all(|&bytes| bytes < 512 << 10), "{turns:?}");
    }
}

#[test]
fn channels_share_one_pool_and_give_it_back_when_they_end() {
    let (mut host, channels) = crowd();
    for (stream, id) in channels {
        let before = host.counter("tcp_outbox_bytes");
        let status = host.hca.send(now(), id, &mut |buffer| buffer.len());
        assert_eq!(status, SendStatus::Blocked);
        let taken = host.counter("tcp_outbox_bytes") - before;
        assert_eq!(
            taken,
            if before < 32 << 20 {
                256 << 10
            } else {
                64 << 10
            }
        );
        reset(stream);
    }
    let hosts = &mut [host];
    run_until(hosts, |hosts| hosts[0].counter("tcp_connections") == 0);
    assert_eq!(hosts[0].counter("tcp_outbox_bytes"), 0);
}

#[test]
fn no_deferral_lasts_much_over_a_minute() {
    let hosts = &mut addresses::<2>().map(|ip| Host::tcp(ip, "127.0.0.0/8=tcp"));
    let start = now();
    hosts[0].connect(hosts[1].ip, SERVICE);
    let far = next_request(hosts, 1);
    let callee = &mut hosts[1];
    let closes = |event: Event<'_>| matches!(event, Event::Closed(_, CloseReason::NoAnswer)).into();
    for (time, expected) in [
        (start + Duration::from_secs(50), 0),
        (now() + Duration::from_secs(63), 1),
    ] {
        callee.hca.defer(time, far, Duration::from_secs(30));
        assert_eq!(
            turns_at(callee, time, closes).iter().sum::<usize>(),
            expected
        );
    }
}

#[test]
fn unanswered_lookups_are_limited_until_they_end() {
    allow_many_descriptors();
    let [here, nobody] = addresses();
    let (mut host, start) = (Host::tcp(here, "127.0.0.0/8=tcp"), now());
    let ask = |host: &mut Host, time| host.hca.look_up(time, nobody, SERVICE, &[0; _]);
    for _ in 0..1024 {
        ask(&mut host, start).unwrap();
    }
    let refused = ask(&mut host, start);
    assert!(matches!(refused, Err(OpenError::TooManyLookups { .. })));
    let later = start + Duration::from_secs(4);
    let ended = turns_at(&mut host, later, |event| {
        matches!(event, Event::LookedUp(_, None)).into()
    });
    assert_eq!(ended.iter().sum::<usize>(), 1024);
    ask(&mut host, later).unwrap();
}
