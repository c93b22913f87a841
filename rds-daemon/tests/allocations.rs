//! The steady data path allocates nothing for each datagram. The count is the whole process's, so
//! this binary has one test.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rds_daemon::{Config, Daemon};
use rds_proto::local::capture::Selection;
use rds_sock::{DaemonClient, RdsSocket, ToDestination};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: every call is passed on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's obligations are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's obligations are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn stream(from: &RdsSocket, to: &RdsSocket, datagrams: u64) {
    stream_to(from, to, to.local_addr(), datagrams);
}

fn to_a_service(from: &RdsSocket, to: &RdsSocket, datagrams: u64) {
    to.register_service("sink").unwrap();
    stream_to(from, to, "service/sink", datagrams);
    to.unregister_service("sink").unwrap();
}

fn to_a_group(from: &RdsSocket, to: &RdsSocket, datagrams: u64) {
    to.join_group("sinks").unwrap();
    stream_to(from, to, "group/sinks", datagrams);
    to.leave_group("sinks").unwrap();
}

fn stream_to(
    from: &RdsSocket,
    to: &RdsSocket,
    destination: impl ToDestination + Sync,
    datagrams: u64,
) {
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..datagrams {
                from.send_to(&[7; 1000], &destination).unwrap();
            }
        });
        for _ in 0..datagrams {
            to.recv(&mut [0; 1000]).unwrap();
        }
    });
}

fn round_trips(client: &RdsSocket, server: &RdsSocket, datagrams: u64) {
    for _ in 0..datagrams / 2 {
        for (from, to) in [(client, server), (server, client)] {
            from.send_to(&[7; 64], to.local_addr()).unwrap();
            to.recv(&mut [0; 64]).unwrap();
        }
    }
}

#[test]
fn neither_a_socket_nor_a_daemon_allocates_for_each_datagram() {
    ["udp", "roce"].into_iter().for_each(count_allocations);
}

fn count_allocations(transport: &str) {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let [.., high, low] = std::process::id().to_be_bytes();
    let [here, there] = [1, 2].map(|host| {
        let mut config = Config::default();
        config.addr = [127, high | 0x80, low, host].into();
        config.join = vec![format!("127.{}.{low}.1", high | 0x80)];
        config.peers = vec![format!("127.0.0.0/8={transport}").parse().unwrap()];
        config.socket = Some(dir.path().join(format!("{host}.sock")));
        config.state_dir = Some(dir.path().join(format!("{host}.state")));
        let daemon = Daemon::start(&config).unwrap();
        let (path, stopper) = (daemon.socket_path().to_owned(), daemon.stopper());
        (path, stopper, thread::spawn(|| daemon.run()))
    });
    let [sender, local, remote] = [&here, &here, &there].map(|(path, ..)| {
        let socket = RdsSocket::bind_at(path, 0).unwrap();
        (socket.set_read_timeout(Some(Duration::from_secs(20)))).unwrap();
        socket
    });

    // One of the daemons is being captured, which must not allocate either.
    let everything = Selection {
        peers: None,
        snap_bytes: u16::MAX,
    };
    let client = DaemonClient::connect(Some(&here.0)).unwrap();
    let mut capture = client.capture(everything).unwrap();
    capture.set_read_timeout(None).unwrap();
    let captured = thread::spawn(move || std::io::copy(&mut capture, &mut std::io::sink()));

    let mut counts = Vec::new();
    for receiver in [&local, &remote] {
        // The cluster's upkeep allocates as time passes. The limits allow for that, and not for one
        // allocation a batch; in round trips every datagram is a batch.
        for (exchange, datagrams, limit) in [
            (stream as fn(_, _, _), 100_000, 1000),
            (round_trips, 4000, 400),
            (to_a_service, 50_000, 500),
            (to_a_group, 50_000, 500),
        ] {
            // The first pass grows the pools and the tables.
            exchange(&sender, receiver, datagrams);
            let before = ALLOCATIONS.load(Relaxed);
            exchange(&sender, receiver, datagrams);
            counts.push((ALLOCATIONS.load(Relaxed) - before, limit));
        }
    }
    assert!(
        counts
            .iter()
            .all(|&(allocations, limit)| allocations < limit),
        "(allocations, limit) in a stream, in round trips, to a service and to a group, here and then on a peer over {transport}: {counts:?}"
    );

    drop((sender, local, remote));
    for (_, stopper, thread) in [here, there] {
        stopper.stop();
        thread.join().unwrap().unwrap();
    }
    assert!(captured.join().unwrap().unwrap() > 1 << 20);
}
