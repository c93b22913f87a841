//! Every datagram arrives once and in order, whatever the network does.

use std::thread;
use std::time::{Duration, Instant};

use rds_proto::local::SessionState;
use system_tests::{
    Binaries, Family, Filter, Host, Network, Node, Signal, Sizes, Stream, wait_until,
};

const BREAKS: u64 = 60;
const BREAK_INTERVAL: Duration = Duration::from_millis(50);

/// Datagrams of part of a packet and of many, each way. The buffers are small, so that little is
/// left to drain over a slow path.
fn streams_both_ways(a: &Node, b: &Node) -> [Stream; 4] {
    let streams = [(a, b, 200), (a, b, 50_000), (b, a, 200), (b, a, 50_000)]
        .map(|(from, to, most)| Stream::with_buffers(from, to, Sizes::UpTo(most), 128 << 10));
    wait_for_fresh_datagrams(&streams);
    streams
}

fn wait_for_fresh_datagrams(streams: &[Stream]) {
    for stream in streams {
        stream.wait_for_fresh_datagram();
    }
}

fn finish(streams: impl IntoIterator<Item = Stream>) -> u64 {
    streams.into_iter().map(Stream::finish).sum()
}

#[test]
#[ignore = "needs root"]
fn streams_are_whole_through_20_percent_loss_each_way() {
    let mut network = Network::new(Family::V4).without_offloads();
    let [a, b] = network.start_nodes();
    let losses = [&a, &b].map(|node| Filter::lose_share(node.host(), 20));
    let start = Instant::now();
    let streams = streams_both_ways(&a, &b);
    let large = Stream::with_buffers(&a, &b, Sizes::Exactly(1 << 20), 1 << 20);
    large.advance(1);
    wait_until("enough packets are lost to tell their share", || {
        losses.iter().all(|loss| loss.packets_hit() >= 1000)
    });

    let datagrams = finish(streams) + large.finish();
    let counts = losses
        .each_ref()
        .map(|loss| (loss.packets_hit(), loss.packets_seen()));
    println!(
        "{datagrams} datagrams in {:.1?}; packets (lost, sent): {counts:?}",
        start.elapsed()
    );
    for (lost, sent) in counts {
        assert!((15..25).contains(&(100 * lost / sent)));
    }
}

/// Calls `break_connection` each `BREAK_INTERVAL`, or as soon after as there is a connection to
/// break, and checks at `witness` that a new one took its place.
fn streams_survive_breaks(
    witness: &Node,
    peer: &mut Node,
    mut break_connection: impl FnMut(&Node, &mut Node),
) {
    let streams = streams_both_ways(witness, peer);
    let received = || {
        streams
            .iter()
            .map(|stream| stream.sink.received())
            .sum::<u64>()
    };
    let (start, received_before) = (Instant::now(), received());
    let first_connection = witness.session_with(peer).connections;
    for round in 0..BREAKS as u32 {
        thread::sleep((BREAK_INTERVAL * round).saturating_sub(start.elapsed()));
        let broken = witness.session_with(peer).connections;
        break_connection(witness, peer);
        wait_until("a new connection is up", || {
            witness.session_with(peer).connections > broken
        });
    }
    let (elapsed, moved) = (start.elapsed(), received() - received_before);
    let connections = witness.session_with(peer).connections - first_connection;
    println!(
        "{connections} new connections in {elapsed:.1?}, one each {:.0?}; {moved} datagrams meanwhile",
        elapsed / connections as u32
    );
    assert!(connections >= BREAKS && moved > BREAKS);
    finish(streams);
}

#[test]
#[ignore = "needs root"]
fn streams_are_whole_when_the_peer_is_restarted_every_50_ms() {
    let mut network = Network::new(Family::V4);
    let [a, mut b] = network.start_nodes();
    streams_survive_breaks(&a, &mut b, |_, peer| {
        peer.daemon.stop(Signal::TERM).succeeds();
        peer.restart();
    });
}

#[test]
#[ignore = "needs root"]
fn streams_are_whole_when_living_daemons_lose_their_connection_every_50_ms() {
    let mut mtu = 9000;
    let mut network = Network::new(Family::V4).with_mtu(mtu);
    let [a, mut b] = network.start_nodes();
    // A packet that no longer fits its own link ends a connection at once, and the next connection
    // finds the new size. So each step down is a break.
    streams_survive_breaks(&a, &mut b, |witness, peer| {
        wait_until("packets fill the link", || {
            witness.session_with(peer).mtu == mtu
        });
        mtu -= 100;
        witness
            .host()
            .ip(&format!("link set {} mtu {mtu}", Host::INTERFACE));
    });
}

#[test]
#[ignore = "needs root"]
fn streams_move_within_two_seconds_of_the_end_of_a_minute_long_partition() {
    let mut network = Network::new(Family::V4);
    let [a, b] = network.start_nodes();
    let streams = streams_both_ways(&a, &b);

    let partition = Filter::partition(a.host(), b.host());
    thread::sleep(Duration::from_secs(60));
    assert_eq!(a.session_with(&b).state, SessionState::Down);
    assert_eq!(b.session_with(&a).state, SessionState::Down);
    let lost = partition.each_ref().map(Filter::packets_hit);
    assert!(lost.iter().all(|&lost| lost > 0));

    let healed = Instant::now();
    drop(partition);
    wait_for_fresh_datagrams(&streams);
    let pause = healed.elapsed();
    println!("every stream moved {pause:.0?} after the partition's end; packets lost: {lost:?}");
    assert!(pause < Duration::from_secs(2));
    finish(streams);
}

#[test]
#[ignore = "needs root"]
fn streams_are_whole_when_packets_over_1300_bytes_begin_to_vanish() {
    let mut network = Network::new(Family::V4).without_offloads();
    let [a, b] = network.start_nodes();
    let streams = streams_both_ways(&a, &b);
    assert!(a.session_with(&b).mtu > 1300);

    let black_holes = [&a, &b].map(|node| Filter::lose(node.host(), "meta length > 1300"));
    let start = Instant::now();
    wait_for_fresh_datagrams(&streams);
    let pause = start.elapsed();
    wait_for_fresh_datagrams(&streams);

    let mtus = [a.session_with(&b).mtu, b.session_with(&a).mtu];
    let lost = black_holes.each_ref().map(Filter::packets_hit);
    println!(
        "every stream moved again after {pause:.0?}, at MTUs {mtus:?}; packets lost: {lost:?}"
    );
    assert!(lost.iter().all(|&lost| lost > 0) && mtus.iter().all(|&mtu| mtu <= 1300));
    finish(streams);
}

#[test]
#[ignore = "needs root"]
fn streams_are_in_order_through_delay_with_jitter() {
    let (delay, jitter) = (Duration::from_millis(10), Duration::from_millis(8));
    let (binaries, mut network) = (
        Binaries::release(),
        Network::new(Family::V4).without_offloads(),
    );
    let a = Node::on_host(&binaries, &network.add_distant_host(delay, jitter));
    let b = Node::on_host(&binaries, &network.add_host());
    let start = Instant::now();
    let streams = streams_both_ways(&a, &b);
    // A packet that was taken for lost, and then came after all, had been overtaken.
    let overtaken =
        || a.counter("spurious_retransmissions") + b.counter("spurious_retransmissions");
    wait_until("packets are reordered", || overtaken() > 0);
    streams[1].advance(40);

    let round_trip = Duration::from_micros(a.session_with(&b).round_trip_us);
    let datagrams = finish(streams);
    println!(
        "{datagrams} datagrams in {:.1?} at a round trip of {round_trip:.0?}; of {} packets, {} were \
         resent for being overtaken",
        start.elapsed(),
        a.counter("packets_sent") + b.counter("packets_sent"),
        overtaken()
    );
    assert!(round_trip > delay - jitter);
}
