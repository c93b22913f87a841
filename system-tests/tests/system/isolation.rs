//! A dead host or a stopped reader holds back only what is meant for it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rds_proto::local::SessionState;
use rds_sock::{Error, RdsSocket};
use system_tests::{Family, Filter, Network, PATIENCE, Sink, Sizes, Source, Stream, wait_until};

const MIB: u64 = 1 << 20;

/// Sends to each destination in turn while it has room, as an event loop would, until `stop`.
/// Returns how many each was sent.
fn send_to_both(
    socket: &RdsSocket,
    to: [SocketAddr; 2],
    sizes: Sizes,
    stop: &AtomicBool,
) -> [u64; 2] {
    socket.set_nonblocking(true).unwrap();
    let (mut sent, mut datagram) = ([0; 2], Vec::new());
    while !stop.load(SeqCst) {
        let before = sent;
        for (to, sent) in to.iter().zip(&mut sent) {
            for _ in 0..64 {
                sizes.write(*sent, &mut datagram);
                match socket.send_to(&datagram, to) {
                    Ok(_) => *sent += 1,
                    Err(Error::Congested(_) | Error::WouldBlock) => break,
                    Err(error) => panic!("{error}"),
                }
            }
        }
        if sent == before {
            socket.wait_for_room(to[0], Some(PATIENCE)).unwrap();
        }
    }
    socket.set_nonblocking(false).unwrap();
    for to in to {
        socket.send_to(&[], to).unwrap();
    }
    socket.flush().unwrap();
    sent
}

/// In datagrams a second.
fn measure_rate(sink: &Sink) -> f64 {
    let (start, before) = (Instant::now(), sink.received());
    thread::sleep(Duration::from_secs(1));
    (sink.received() - before) as f64 / start.elapsed().as_secs_f64()
}

#[test]
#[ignore = "needs root"]
fn socket_keeps_sending_to_one_host_while_another_is_dark() {
    let sizes = Sizes::Exactly(1024);
    let mut network = Network::new(Family::V4);
    let [a, lit, dark] = network.start_nodes();
    let sinks = [&lit, &dark].map(|node| Sink::stopped(node.bind(), sizes, 1));
    sinks.iter().for_each(Sink::resume);
    let (socket, to) = (a.bind(), sinks.each_ref().map(|sink| sink.addr));
    let stop = Arc::new(AtomicBool::new(false));
    let sender = thread::spawn({
        let stop = Arc::clone(&stop);
        move || send_to_both(&socket, to, sizes, &stop)
    });
    wait_until("both hosts receive", || {
        sinks.iter().all(|sink| sink.received() > 10_000)
    });
    let before = measure_rate(&sinks[0]);

    let partition = Filter::partition(a.host(), dark.host());
    let going_dark = measure_rate(&sinks[0]);
    wait_until("the host is down", || {
        a.session_with(&dark).state == SessionState::Down
    });
    let (down, dark_count) = (measure_rate(&sinks[0]), sinks[1].received());
    println!(
        "datagrams/s to the other host: {before:.0} before, {going_dark:.0} ({:.0}%) in the first \
         dark second, {down:.0} ({:.0}%) once the dark one is down",
        100.0 * going_dark / before,
        100.0 * down / before
    );
    assert!(a.session_with(&dark).queued_bytes > MIB);
    assert!(going_dark.min(down) > before / 10.0);

    drop(partition);
    wait_until("the dark host receives", || {
        sinks[1].received() > dark_count
    });
    stop.store(true, SeqCst);
    assert_eq!(sinks.map(Sink::finish), sender.join().unwrap());
}

fn stopped_reader_is_flooded(size: usize) {
    let sizes = Sizes::Exactly(size);
    let mut network = Network::new(Family::V4);
    let [target, flooders @ ..] = &network.start_nodes::<17>();
    let reader = Sink::stopped(target.bind(), sizes, flooders.len());
    let flood = flooders
        .each_ref()
        .map(|node| Source::start(node.bind(), reader.addr, sizes));
    // It shares its session with a part of the flood.
    let bystander = Stream::start(&flooders[0], target, Sizes::Exactly(64));

    // Level means that the flood stood still for a second, while the other port flowed.
    let flooded = || flood.iter().map(Source::sent).sum::<u64>();
    let (mut bystander_rate, mut peak_state_bytes) = (0.0, 0);
    wait_until("the flood is held back", || {
        let before = flooded();
        bystander_rate = measure_rate(&bystander.sink);
        peak_state_bytes = target.state_bytes().max(peak_state_bytes);
        flooded() == before
    });
    bystander.wait_for_fresh_datagram();
    assert!(flood.iter().all(|source| source.sent() > 0));
    let sockets = target.status().sockets;
    let port = sockets
        .iter()
        .find(|socket| socket.port == reader.addr.port());
    assert!(port.unwrap().congested);

    // The state file's mapped pages count twice, so the sum is an upper bound.
    let resident_bytes = target.daemon.peak_resident_bytes();
    println!(
        "{} datagrams of {size} B held back; the daemon's peak is {} MiB resident + {} MiB of state; \
         another port had {bystander_rate:.0} datagrams/s",
        flooded(),
        resident_bytes / MIB,
        peak_state_bytes / MIB
    );
    assert!(bystander_rate > 0.0);
    assert!(resident_bytes + peak_state_bytes < 128 * MIB);

    bystander.finish();
    flood.iter().for_each(Source::stop);
    assert_eq!(
        reader.finish(),
        flood.map(Source::finish).iter().sum::<u64>()
    );
}

#[test]
#[ignore = "needs root"]
fn stopped_reader_flooded_with_small_datagrams_by_sixteen_hosts_harms_nobody() {
    stopped_reader_is_flooded(64);
}

#[test]
#[ignore = "needs root"]
fn stopped_reader_flooded_with_large_datagrams_by_sixteen_hosts_harms_nobody() {
    stopped_reader_is_flooded(1 << 20);
}
