//! Daemons are killed at random moments while applications keep them awake.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use rds_sock::{Error, Fate, RdsSocket};

use crate::support::*;

/// Runs `load` on a thread, with numbers that count up until `kill` has been called 30 times.
fn under_kills<T: Send>(
    mut kill: impl FnMut(&mut fastrand::Rng),
    load: impl FnOnce(&(dyn Fn(&u64) -> bool + Sync)) -> T + Send,
) -> T {
    let (finished, start) = (AtomicBool::new(false), Instant::now());
    let goes_on = |_: &u64| !finished.load(Relaxed) && start.elapsed() < PATIENCE;
    thread::scope(|scope| {
        let loading = scope.spawn(|| load(&goes_on));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..30 {
            thread::sleep(Duration::from_millis(random.u64(..60)));
            kill(&mut random);
        }
        finished.store(true, Relaxed);
        loading.join().unwrap()
    })
}

/// The datagrams before the first empty one.
fn stream_at(receiver: &RdsSocket) -> impl Iterator<Item = Vec<u8>> {
    std::iter::repeat_with(|| recv(receiver)).take_while(|bytes| !bytes.is_empty())
}

fn numbers_at(receiver: &RdsSocket) -> Vec<u64> {
    let number = |bytes: Vec<u8>| u64::from_be_bytes(bytes.try_into().unwrap());
    stream_at(receiver).map(number).collect()
}

fn check_stream(sender: &RdsSocket, receiver: &RdsSocket, goes_on: &(dyn Fn(&u64) -> bool + Sync)) {
    const SIZES: [usize; 7] = [8, 9, 64, 1000, 5000, 40_000, 1 << 20];
    let datagram = |number: u64| payload(number, SIZES[number as usize % SIZES.len()]);
    thread::scope(|scope| {
        let receiving = scope.spawn(|| {
            let check = |(bytes, number)| assert!(bytes == datagram(number), "datagram {number}");
            stream_at(receiver).zip(0..).map(check).count()
        });
        let send_one = |number| send(sender, &datagram(number), receiver.local_addr());
        let sent: Vec<_> = (0..).take_while(goes_on).map(send_one).collect();
        send(sender, b"", receiver.local_addr());
        flush(sender);
        assert_eq!(receiving.join().unwrap(), sent.len());
    });
}

#[test]
fn streams_lose_repeat_and_tear_nothing() {
    let mut hosts = [Host::killable(), Host::killable()];
    let streams = [(0, 1), (1, 0), (0, 0)].map(|(a, b)| (hosts[a].bind(0), hosts[b].bind(0)));
    streams[0].1.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    under_kills(
        |random| hosts[random.usize(..2)].restart(),
        |goes_on| {
            thread::scope(|scope| {
                for (sender, receiver) in &streams {
                    scope.spawn(|| check_stream(sender, receiver, goes_on));
                }
            });
        },
    );
}

#[test]
fn sockets_that_bind_send_and_close_at_once_lose_nothing() {
    let mut host = Host::killable();
    let (receiver, path) = (host.bind(7), host.socket_path().to_owned());
    let bind = || match RdsSocket::bind_at(&path, 9) {
        // The last owner's claim may still be open in a child that is about to `exec`.
        Err(Error::NoDaemon { .. } | Error::DaemonGone | Error::PortInUse { .. }) => None,
        outcome => Some(outcome.unwrap()),
    };
    let send_and_close = |payload: &[u8]| {
        let sender = eventually(bind);
        send(&sender, payload, receiver.local_addr());
        promptly(|| sender.close()).unwrap();
    };
    let sent: Vec<u64> = under_kills(
        |_| host.restart(),
        |goes_on| {
            let numbers = (0..100_000).take_while(goes_on);
            numbers
                .inspect(|number| send_and_close(&number.to_be_bytes()))
                .collect()
        },
    );
    send_and_close(b"");
    assert!(numbers_at(&receiver) == sent);
}

#[test]
fn when_the_state_is_lost_again_and_again_each_datagram_arrives_at_most_once_or_is_reported() {
    let (mut here, there) = (Host::killable(), Host::up());
    let (sender, receiver) = (here.bind(0), there.bind(7));
    sender.set_send_buffer_size(SMALLEST_BUFFER).unwrap();
    let kill = |random: &mut fastrand::Rng| match random.bool() {
        true => here.restart(),
        false => here.restart_without_state(),
    };
    thread::scope(|scope| {
        let receiving = scope.spawn(|| numbers_at(&receiver));
        let ids: Vec<_> = under_kills(kill, |goes_on| {
            let send_one = |number: u64| send(&sender, &number.to_be_bytes(), there.at(7));
            (0..).take_while(goes_on).map(send_one).collect()
        });
        let reported = failures(&sender);
        send(&sender, b"", there.at(7));
        let arrived = receiving.join().unwrap();

        assert!(arrived.is_sorted_by(|a, b| a < b));
        assert!(reported.iter().all(|&(_, fate)| fate == Fate::Unknown));
        let reported: BTreeSet<_> = reported.into_iter().map(|(id, _)| id).collect();
        for (number, id) in (0..).zip(ids) {
            assert!(
                arrived.binary_search(&number).is_ok() || reported.contains(&id),
                "{number}"
            );
        }
    });
}
