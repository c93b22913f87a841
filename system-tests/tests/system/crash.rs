//! A daemon's death costs its clients a pause, and nothing else.

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use rds_sock::MAX_DATAGRAM_BYTES;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use system_tests::{Binaries, Family, Network, Node, Process, Sizes, Stream, wait_until};

const MIB: u64 = 1 << 20;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// Small and large datagrams each way and within each host, and last a stream to a slow reader.
fn start_streams([a, b]: &[Node; 2]) -> Vec<Stream> {
    let small = |from, to| Stream::with_buffers(from, to, Sizes::UpTo(200), 256 << 10);
    let large =
        |from, to| Stream::with_buffers(from, to, Sizes::Exactly(MAX_DATAGRAM_BYTES), 1 << 20);
    let congested = Stream::with_buffers(a, b, Sizes::Exactly(4000), 16 << 10);
    congested.sink.slow_down(Duration::from_millis(1));
    vec![
        small(a, b),
        small(b, a),
        small(a, a),
        large(a, b),
        large(b, a),
        large(b, b),
        congested,
    ]
}

#[test]
#[ignore = "needs root"]
fn streams_lose_nothing_through_a_thousand_kills_at_random_moments() {
    let (wanted, seed) = (setting("RDS_TEST_KILLS", 1000), setting("RDS_TEST_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut network = Network::new(Family::V4);
    let mut nodes = network.start_nodes::<2>();
    let incarnations = nodes.each_ref().map(|node| node.status().incarnation);
    let streams = start_streams(&nodes);

    let start = Instant::now();
    let (mut kills, mut kills_before_ready, mut rounds, mut rounds_congested) = (0, 0, 0, 0);
    while kills < wanted {
        // The first blow of a round hits full flow, and the rest start-up, recovery or re-attachment.
        for _ in 0..random.u32(1..=5) {
            let longest_micros = 1 << random.u32(9..=15);
            thread::sleep(Duration::from_micros(random.u64(..longest_micros)));
            let victims = &mut nodes[random.choice([0..1, 1..2, 0..2]).unwrap()];
            for node in &mut *victims {
                kills_before_ready += u64::from(!node.is_ready());
                node.daemon.kill();
            }
            victims.iter_mut().for_each(Node::begin_restart);
            kills += 1;
        }
        nodes.iter_mut().for_each(Node::wait_until_ready);
        let sent: Vec<_> = streams.iter().map(|stream| stream.source.sent()).collect();
        for (stream, sent) in streams.iter().zip(sent) {
            let what = format!(
                "a new datagram reaches {} after {kills} kills",
                stream.sink.addr
            );
            wait_until(&what, || stream.sink.received() > sent);
        }
        rounds += 1;
        rounds_congested += u64::from(nodes[1].counter("ports_congested") > 0);
    }

    let counts: Vec<_> = streams.into_iter().map(Stream::finish).collect();
    println!(
        "{kills} kills of one daemon or both in {:.1?} (seed {seed}), {kills_before_ready} of a daemon \
         not yet ready; every stream moved after each of {rounds} rounds, with a port congested in \
         {rounds_congested}; datagrams checked: {counts:?}",
        start.elapsed()
    );
    assert!(kills_before_ready > 0 && rounds_congested > 0);
    assert_eq!(
        nodes.each_ref().map(|node| node.status().incarnation),
        incarnations
    );
}

#[test]
#[ignore = "needs root"]
fn traffic_resumes_promptly_with_a_hundred_sockets_and_64_mib_queued() {
    // Each of the 200 sockets holds five descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let mut network = Network::new(Family::V4);
    let mut nodes = network.start_nodes::<2>();
    let [a, b] = &nodes;
    let unread: Vec<_> = (0..4)
        .map(|_| Stream::unread(a, b, Sizes::UpTo(4000), 22 << 20))
        .collect();
    let pause = Duration::from_millis(10);
    let live: Vec<_> = (0..96)
        .map(|_| Stream::start_paced(a, b, Sizes::Exactly(64), pause))
        .collect();

    for (victim, role) in ["sending", "receiving"].into_iter().enumerate() {
        for outage in [Duration::from_millis(10), Duration::from_secs(3)] {
            let node = &mut nodes[victim];
            wait_until("64 MiB are queued", || {
                node.status().store_used_bytes >= 64 * MIB
            });
            let status = node.status();
            assert_eq!(status.sockets.len(), 100);

            node.daemon.kill();
            thread::sleep(outage);
            // The readers have emptied their rings, so any more must come through the new daemon.
            let before: Vec<_> = live.iter().map(|stream| stream.sink.received()).collect();
            let moving = || {
                live.iter()
                    .zip(&before)
                    .filter(|(stream, before)| stream.sink.received() > **before)
                    .count()
            };
            node.begin_restart();
            let start = Instant::now();
            wait_until("a stream moves", || moving() > 0);
            let first = start.elapsed();
            wait_until("every stream moves", || moving() == live.len());
            let all = start.elapsed();
            println!(
                "{role} daemon, {} MiB stored, away for {outage:?}: the first stream moved {first:.0?} \
                 after its start, and all {} after {all:.0?}",
                status.store_used_bytes / MIB,
                live.len()
            );
            assert!(all < Duration::from_secs(5));
            live.iter()
                .for_each(|stream| _ = stream.wait_for_fresh_datagram());
        }
    }
    for stream in live.into_iter().chain(unread) {
        assert!(stream.finish() > 0);
    }
}

/// `rds-cli` as in a container: the socket's directory is mounted at `window`, and all else of the
/// daemon's is hidden, its process included.
fn contained_cli(node: &Node, window: &std::path::Path, args: &[&str]) -> Process {
    const ENTER: &str = r#"
        mount --bind "$1" "$2" && mount -t tmpfs hidden /dev/shm && [ ! -e "$1" ] && [ ! -e "$3" ] &&
        shift 3 && exec "$@""#;
    Process::spawn(
        Command::new("unshare")
            .args(["--mount", "--net", "--pid", "--mount-proc", "--kill-child"])
            .args(["sh", "-c", ENTER, "sh"])
            .args([node.socket().parent().unwrap(), window, node.state_dir()])
            .arg(Binaries::release().cli)
            .arg("--socket")
            .arg(window.join("rds.sock"))
            .args(args),
    )
}

#[test]
#[ignore = "needs root"]
fn client_given_only_the_socket_directory_reattaches() {
    let mut network = Network::new(Family::V4);
    let mut nodes = network.start_nodes::<2>();
    let window = tempfile::tempdir_in("/tmp").unwrap();
    let mut receiver = contained_cli(&nodes[1], window.path(), &["recv", "4000", "--count", "3"]);
    receiver.wait_for_stderr("listening on");
    let mut sender = contained_cli(&nodes[0], window.path(), &["send", &nodes[1].dest(4000)]);
    let mut input = sender.take_stdin();
    writeln!(input, "before").unwrap();
    receiver.wait_for_stdout("before");

    for line in ["between", "after"] {
        nodes.iter_mut().for_each(|node| node.daemon.kill());
        writeln!(input, "{line}").unwrap();
        nodes.iter_mut().for_each(Node::restart);
        receiver.wait_for_stdout(line);
    }
    drop(input);
    sender.finish().succeeds();
    assert_eq!(
        receiver.finish().succeeds().text(),
        "before\nbetween\nafter\n"
    );
}
