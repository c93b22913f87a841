//! Hosts on two networks, when one of them fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rds_sock::{Cluster, Error};
use system_tests::{
    Binaries, Family, Filter, Host, LinkDown, Network, Node, Signal, Sizes, Stream, wait_until,
};

const LINKS: [&str; 2] = [Host::INTERFACE, Host::SECOND_INTERFACE];
const FAILURES: usize = 20;
/// The target is 200 ms. This is less than any way to recover without a second path.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Two nodes that name as their master a host that does not exist.
fn masterless_pair(family: Family) -> (Network, [Node; 2]) {
    let mut network = Network::new(family).with_second_network();
    let absent = if family == Family::V4 {
        "10.77.0.200"
    } else {
        "fd77::200"
    };
    let nodes = [(); 2].map(|()| {
        Node::on_host_with(
            &Binaries::release(),
            &network.add_host(),
            &["--join", absent],
        )
    });
    (network, nodes)
}

fn start_stream(a: &Node, b: &Node) -> Stream {
    let stream = Stream::with_buffers(a, b, Sizes::UpTo(20_000), 256 << 10);
    stream.wait_for_fresh_datagram();
    stream
}

fn darken(nodes: [&Node; 2], link: &str) -> [Filter; 2] {
    nodes.map(|node| Filter::lose(node.host(), &format!("iifname {link}")))
}

/// Waits until both ends of the session use that network, and have the other armed.
#[track_caller]
fn wait_until_armed_on(network: usize, a: &Node, b: &Node) {
    wait_until("the session is armed on that network", || {
        [(a, b), (b, a)].into_iter().all(|(from, to)| {
            let mut cluster = Cluster::connect_at(from.socket()).unwrap();
            let paths = cluster.paths(to.addr()).unwrap();
            paths.len() == 2 && paths[network].active && paths[1 - network].armed
        })
    });
}

/// The longest time that the stream stood still during `events`.
fn longest_pause(stream: &Stream, events: impl FnOnce()) -> Duration {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let (mut longest, mut seen, mut since) = (Duration::ZERO, 0, Instant::now());
            while !done.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
                longest = longest.max(since.elapsed());
                let received = stream.sink.received();
                if received > seen {
                    (seen, since) = (received, Instant::now());
                }
            }
            longest
        });
        let finish = Finish(&done);
        events();
        drop(finish);
        watcher.join().unwrap()
    })
}

/// Fails each network in turn, for as long as what `fail` returns lives.
fn stream_survives_failures<T>(a: &Node, b: &Node, fail: impl Fn(usize) -> T) {
    let stream = start_stream(a, b);
    wait_until_armed_on(0, a, b);
    let connections = a.session_with(b).connections;
    let pause = longest_pause(&stream, || {
        for round in 0..FAILURES {
            let _failure = fail(round);
            wait_until_armed_on(1 - round % 2, a, b);
            stream.wait_for_fresh_datagram();
        }
    });
    let (sender, receiver) = (a.bind(), b.bind());
    let _failure = fail(FAILURES);
    sender
        .send_to(b"from the alternate", receiver.local_addr())
        .unwrap();
    let (_, from) = receiver.recv_from(&mut [0; 64]).unwrap();
    assert_eq!(from, sender.local_addr());
    assert_eq!(from.ip(), a.addr());

    let datagrams = stream.finish();
    println!("longest pause in {FAILURES} failures: {pause:.0?}; {datagrams} datagrams");
    assert!(pause < LONGEST_PAUSE);
    assert_eq!(a.session_with(b).connections, connections);
}

#[test]
#[ignore = "needs root"]
fn stream_survives_twenty_silent_failures_with_no_master() {
    for family in [Family::V4, Family::V6] {
        let (_network, [a, b]) = masterless_pair(family);
        stream_survives_failures(&a, &b, |round| darken([&a, &b], LINKS[round % 2]));
        let nodes = Cluster::connect_at(a.socket()).unwrap().nodes();
        assert!(matches!(nodes, Err(Error::NoMaster(_))), "{nodes:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn stream_survives_twenty_failures_of_one_direction() {
    let (_network, [a, b]) = masterless_pair(Family::V4);
    stream_survives_failures(&a, &b, |round| {
        let deaf = [&a, &b][round / 2 % 2];
        Filter::lose(deaf.host(), &format!("iifname {}", LINKS[round % 2]))
    });
}

#[test]
#[ignore = "needs root"]
fn stream_survives_twenty_links_going_down() {
    let (_network, [a, b]) = masterless_pair(Family::V4);
    stream_survives_failures(&a, &b, |round| {
        LinkDown::new([&a, &b][round / 2 % 2].host(), LINKS[round % 2])
    });
    for node in [&a, &b] {
        assert!(node.counter("migrations_on_link_event") > 0);
    }
}

#[test]
#[ignore = "needs root"]
fn stream_reopens_on_the_alternate_after_a_restart_and_returns_to_the_primary() {
    let (_network, [mut a, mut b]) = masterless_pair(Family::V4);
    let stream = start_stream(&a, &b);
    wait_until_armed_on(0, &a, &b);
    let darkness = darken([&a, &b], LINKS[0]);
    for restarted in [&mut a, &mut b] {
        restarted.daemon.signal(Signal::KILL);
        restarted.daemon.finish();
        restarted.restart();
        println!(
            "flowing {:.0?} after a restart",
            stream.wait_for_fresh_datagram()
        );
    }
    wait_until_armed_on(1, &a, &b);
    drop(darkness);
    let pause = longest_pause(&stream, || wait_until_armed_on(0, &a, &b));
    println!("longest pause in the return: {pause:.0?}");
    stream.finish();
}

#[test]
#[ignore = "needs root"]
fn stream_goes_on_along_an_alternate_with_a_smaller_mtu() {
    let (_network, [a, b]) = masterless_pair(Family::V4);
    for node in [&a, &b] {
        node.host().ip(&format!("link set {} mtu 1100", LINKS[1]));
    }
    let stream = start_stream(&a, &b);
    wait_until_armed_on(0, &a, &b);
    let pause = longest_pause(&stream, || {
        let _darkness = darken([&a, &b], LINKS[0]);
        wait_until_armed_on(1, &a, &b);
        stream.wait_for_fresh_datagram();
    });
    println!("longest pause: {pause:.0?}");
    assert!(pause < LONGEST_PAUSE);
    stream.finish();
}

#[test]
#[ignore = "needs root"]
fn address_that_is_missing_at_the_start_is_used_once_it_comes() {
    let mut network = Network::new(Family::V4).with_second_network();
    let hosts = [(); 2].map(|()| network.add_host());
    hosts[0].ip(&format!("address flush dev {}", LINKS[1]));
    let [mut a, b] = hosts
        .each_ref()
        .map(|host| Node::on_host(&Binaries::release(), host));
    a.daemon.wait_for_stderr("port down");
    let stream = start_stream(&a, &b);
    hosts[0].add_second_address();
    wait_until_armed_on(0, &a, &b);
    let _darkness = darken([&a, &b], LINKS[0]);
    stream.wait_for_fresh_datagram();
    stream.finish();
}
