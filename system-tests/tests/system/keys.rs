//! With a cluster key, the link shows nothing and can change nothing, and the promises still hold.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::time::Duration;

use rds_proto::roce::Label;
use rustix::fs::{XattrFlags, setxattr};
use system_tests::{
    Binaries, Capture, Family, Filter, Host, KeyFile, Network, Node, Player, Process, Sizes,
    Stream, Tap, run, wait_for_cluster, wait_until,
};

/// With no keys, it is insecure.
pub fn start(host: &Host, keys: Option<&KeyFile>, args: &[&str]) -> Node {
    match keys {
        Some(keys) => Node::on_host_keyed(&Binaries::release(), host, keys, args),
        None => Node::on_host_with(&Binaries::release(), host, args),
    }
}

pub fn new_key() -> KeyFile {
    KeyFile::generate(&Binaries::release())
}

/// The first is the master, and the second has joined it.
fn start_pair([a, b]: &[Host; 2], keys: [Option<&KeyFile>; 2]) -> [Node; 2] {
    let nodes = [
        start(a, keys[0], &["--priority", "15"]),
        start(b, keys[1], &["--join", &a.addr.to_string()]),
    ];
    wait_for_cluster(&nodes.each_ref(), &nodes[0]);
    nodes
}

fn two_hosts(network: &mut Network) -> [Host; 2] {
    [(); 2].map(|()| network.add_host())
}

#[test]
#[ignore = "needs root"]
fn capture_shows_payloads_and_names_without_a_key_and_none_of_them_with_one() {
    let secrets = [
        "payroll-service",
        "audit-group",
        "for one",
        "for all",
        "for that host",
    ];
    for keys in [None, Some(&new_key())] {
        let mut network = Network::new(Family::V4).without_offloads();
        let hosts = two_hosts(&mut network);
        let mut capture = Capture::start(&hosts[0]);
        let [a, b] = start_pair(&hosts, [keys; 2]);
        let [service, group, for_one, for_all, for_host] = secrets;
        let names = ["--service", service, "--group", group];
        let mut receiver = b.listen(&[&["recv", "0", "--count", "3"], &names[..]].concat());
        for (dest, text) in [
            (format!("service/{service}"), for_one),
            (format!("group/{group}"), for_all),
            (format!("service/{service}@{}", b.addr()), for_host),
        ] {
            run(&mut a.cli(&["send", &dest, text])).succeeds();
        }
        assert_eq!(
            receiver
                .finish()
                .succeeds()
                .text()
                .lines()
                .collect::<Vec<_>>(),
            secrets[2..]
        );

        Player::new(&hosts[0], &hosts[1]).play(b"the end of the capture");
        capture.stop_after(r#"frame contains "the end of the capture""#);
        assert_eq!(secrets.map(|text| capture.shows(text)), [keys.is_none(); 5]);
    }
}

#[test]
#[ignore = "needs root"]
fn wrong_key_or_none_delivers_nothing_joins_nothing_and_both_operators_are_told() {
    let (right, wrong) = (new_key(), new_key());
    let mut network = Network::new(Family::V4);
    let [member, mistaken, keyless] = [Some(&right), Some(&wrong), None].map(|keys| {
        let host = network.add_host();
        let seed = network.hosts()[0].addr.to_string();
        start(&host, keys, &["--join", &seed])
    });
    let (requires, lacks) = ("requires a cluster key", "has no cluster key");
    let cases = [
        (&mistaken, &member, "wrong key", "wrong key"),
        (&member, &mistaken, "wrong key", "wrong key"),
        (&keyless, &member, requires, lacks),
        (&member, &keyless, lacks, requires),
    ];
    let _receivers = [&member, &mistaken, &keyless].map(|node| node.listen(&["recv", "4000"]));
    let listings = [&mistaken, &keyless].map(|node| Process::spawn(&mut node.cli(&["nodes"])));
    let senders = cases
        .map(|(from, to, ..)| Process::spawn(&mut from.cli(&["send", &to.dest(4000), "hello"])));

    for (mut sender, (from, to, callers_reason, callees_reason)) in senders.into_iter().zip(cases) {
        sender.wait_for_stderr(callers_reason);
        let error = from.session_with(to).last_error.unwrap();
        assert!(error.contains(callers_reason), "{error}");
        for (node, other, reason) in [(from, to, callers_reason), (to, from, callees_reason)] {
            let other = other.addr().to_string();
            wait_until(
                &format!("{} logs {reason:?} of {other}", node.addr()),
                || {
                    let log = node.daemon.stderr();
                    log.lines()
                        .any(|line| line.contains(reason) && line.contains(&other))
                },
            );
        }
    }
    for (mut listing, reason) in listings.into_iter().zip(["wrong key", requires]) {
        listing.finish().exits(1).says(&["no master", reason]);
    }
    assert_eq!(Vec::from_iter(member.lids().into_keys()), [member.addr()]);
    for node in [&member, &mistaken, &keyless] {
        assert_eq!(node.counter("channels_established"), 0);
        assert_eq!(node.counter("datagrams_delivered"), 0);
        let log = node.daemon.stderr();
        assert!(log.lines().count() < 15, "{log}");
    }
}

/// Plays each packet, no faster than the daemon takes them.
fn play_all(player: &Player, packets: &[Vec<u8>], to: &Node) {
    for batch in packets.chunks(64) {
        let before = to.counter("packets_received");
        batch.iter().for_each(|packet| player.play(packet));
        wait_until("they arrive", || {
            to.counter("packets_received") >= before + batch.len() as u64
        });
    }
}

fn with_each_bit_changed(packet: &[u8]) -> Vec<Vec<u8>> {
    let change = |bit: usize| {
        let mut changed = packet.to_vec();
        changed[bit / 8] ^= 1 << (bit % 8);
        changed
    };
    (0..packet.len() * 8).map(change).collect()
}

#[test]
#[ignore = "needs root"]
fn recorded_packets_and_packets_with_a_bit_changed_have_no_effect_on_a_stream() {
    let keys = new_key();
    let mut network = Network::new(Family::V4).without_offloads();
    let hosts = two_hosts(&mut network);
    let [a, b] = hosts.each_ref().map(|host| start(host, Some(&keys), &[]));
    let (tap, player) = (
        Tap::start(a.host(), b.host()),
        Player::new(a.host(), b.host()),
    );
    let stream = Stream::start_paced(&a, &b, Sizes::Exactly(64), Duration::from_millis(1));
    let recorded: Vec<_> = (0..200).map(|_| tap.next_packet()).collect();
    let (envelopes, sends): (Vec<_>, Vec<_>) =
        (recorded.iter()).partition(|packet| Label::of(packet).is_some());
    assert!(envelopes.len() >= 4, "the handshakes were recorded");
    stream.wait_for_fresh_datagram();

    play_all(&player, &recorded, &b);
    stream.wait_for_fresh_datagram();
    let replays = b.counter("dropped_replayed");
    assert!(replays >= sends.len() as u64, "{replays}");

    // A copy of what has arrived is dropped for its number, so its tag would not be put to the test.
    let loss = Filter::lose(b.host(), "");
    let lost = Tap::start(a.host(), b.host()).next_packet();
    drop(loss);
    let changed = with_each_bit_changed(&lost);
    play_all(&player, &changed, &b);
    let bad_tags = b.counter("dropped_bad_tag");
    assert!(
        bad_tags > changed.len() as u64 / 2,
        "{bad_tags} of {}",
        changed.len()
    );
    let changed_requests = with_each_bit_changed(envelopes[0]);
    play_all(&player, &changed_requests, &b);
    stream.wait_for_fresh_datagram();

    println!(
        "{} packets played again, {replays} dropped as replays; {} with a bit changed, {} dropped for \
         their tag; {} datagrams checked",
        recorded.len(),
        changed.len() + changed_requests.len(),
        b.counter("dropped_bad_tag"),
        stream.finish()
    );
    for node in [&a, &b] {
        let counters = [
            "channels_established",
            "connections_failed",
            "channels_half_open",
        ];
        assert_eq!(counters.map(|name| node.counter(name)), [2, 0, 0]);
    }
}

fn streams_both_ways([a, b]: &[Node; 2]) -> [Stream; 2] {
    [
        Stream::with_buffers(a, b, Sizes::UpTo(200), 256 << 10),
        Stream::with_buffers(b, a, Sizes::UpTo(200_000), 1 << 20),
    ]
}

fn wait_for_fresh_datagrams(streams: &[Stream]) {
    for stream in streams {
        stream.wait_for_fresh_datagram();
    }
}

#[test]
#[ignore = "needs root"]
fn streams_under_a_key_lose_nothing_when_daemons_are_killed() {
    let keys = new_key();
    let mut network = Network::new(Family::V6);
    let mut nodes = start_pair(&two_hosts(&mut network), [Some(&keys); 2]);
    let streams = streams_both_ways(&nodes);
    for victims in [0..1, 1..2, 0..2].into_iter().cycle().take(12) {
        wait_for_fresh_datagrams(&streams);
        nodes[victims.clone()]
            .iter_mut()
            .for_each(|node| node.daemon.kill());
        nodes[victims].iter_mut().for_each(Node::restart);
    }
    wait_for_fresh_datagrams(&streams);
    assert_eq!(nodes[0].info()["sessions"][0]["key"], keys.fingerprint());
    println!("datagrams checked: {:?}", streams.map(Stream::finish));
}

#[test]
#[ignore = "needs root"]
fn rotation_by_reload_loses_nothing_and_shuts_out_the_old_key() {
    let [keys, left_behind] = [new_key(), new_key()];
    fs::copy(keys.path(), left_behind.path()).unwrap();
    let mut network = Network::new(Family::V4);
    let mut nodes = start_pair(&two_hosts(&mut network), [Some(&keys); 2]);
    let outcast = start(&network.add_host(), Some(&left_behind), &[]);
    run(&mut outcast.cli(&["send", &nodes[0].dest(0), ""])).succeeds();
    let streams = streams_both_ways(&nodes);
    wait_for_fresh_datagrams(&streams);

    let [old, new] = keys.keygen(&["--add"]).try_into().unwrap();
    assert_eq!(nodes[1].info()["sessions"][0]["key"], old);
    for step in [&["--list"][..], &["--prefer", &new], &["--drop", &old]] {
        let fingerprints = keys.keygen(step);
        for node in &mut nodes {
            node.reload();
            assert_eq!(node.info()["keys"], serde_json::json!(fingerprints));
            wait_for_fresh_datagrams(&streams);
        }
    }
    for node in &nodes {
        assert_eq!(node.info()["sessions"][0]["key"], new);
    }
    println!("datagrams checked: {:?}", streams.map(Stream::finish));
    wait_for_cluster(&nodes.each_ref(), &nodes[0]);

    let mut sender = Process::spawn(&mut outcast.cli(&["send", &nodes[0].dest(0), ""]));
    wait_until("the old key is refused", || {
        (outcast.session_with(&nodes[0]).last_error)
            .is_some_and(|error| error.contains("wrong key"))
    });
    assert!(sender.is_running());
    assert_eq!(nodes[0].counter("pings_answered"), 1);
}

const NOBODY: u32 = 65534;

/// As systemd leaves a credential: root's, mode 0440, with a list that lets only `uid` read it.
fn share_with(path: &str, uid: u32) {
    let anyone = u32::MAX;
    let entries = [
        (0x01, 4, anyone),
        (0x02, 4, uid),
        (0x04, 0, anyone),
        (0x10, 4, anyone),
        (0x20, 0, anyone),
    ];
    let entry = |(tag, rights, id): (u8, u8, u32)| [[tag, 0, rights, 0], id.to_le_bytes()].concat();
    let acl = [vec![2, 0, 0, 0], entries.map(entry).concat()].concat();
    setxattr(path, "system.posix_acl_access", &acl, XattrFlags::empty()).unwrap();
    assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o440);
}

#[test]
#[ignore = "needs root"]
fn key_file_is_for_the_daemons_user_alone_and_so_is_its_memory() {
    // A copy, since `nobody` may have no way into the checkout.
    let directory = tempfile::tempdir().unwrap();
    chown(&directory, Some(NOBODY), None).unwrap();
    let rdsd = directory.path().join("rdsd");
    fs::copy(Binaries::release().rdsd, &rdsd).unwrap();
    let keys = new_key();
    let key_directory = std::path::Path::new(keys.path()).parent().unwrap();
    fs::set_permissions(key_directory, fs::Permissions::from_mode(0o755)).unwrap();
    let mut network = Network::new(Family::V4);
    let host = network.add_host();
    let start_as = |uid: u32, key_args: &[&str]| {
        let ids = [format!("--reuid={uid}"), format!("--regid={uid}")];
        let mut command = host.command("setpriv");
        command
            .args(ids)
            .arg("--clear-groups")
            .arg(&rdsd)
            .args(key_args);
        command
            .arg("--socket")
            .arg(directory.path().join("rds.sock"));
        Process::spawn(
            command
                .arg("--state-dir")
                .arg(directory.path().join("state")),
        )
    };
    // The kernel gives root the files in /proc of a process that is not dumpable.
    let owner_of_memory = |key_args: &[&str]| {
        let mut daemon = start_as(NOBODY, key_args);
        daemon.wait_for_stderr("ready");
        fs::metadata(format!("/proc/{}/mem", daemon.pid()))
            .unwrap()
            .uid()
    };

    chown(keys.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    keys.keygen(&["--add"]);
    assert_eq!(
        (owner_of_memory(&[]), owner_of_memory(&keys.args())),
        (NOBODY, 0)
    );
    start_as(0, &keys.args())
        .finish()
        .exits(1)
        .says(&["its owner is uid 65534", "chown"]);

    chown(keys.path(), Some(0), Some(0)).unwrap();
    share_with(keys.path(), NOBODY);
    keys.keygen(&["--prefer", &keys.keygen(&["--list"])[1]]);
    assert_eq!(owner_of_memory(&keys.args()), 0);
    start_as(0, &keys.args())
        .finish()
        .exits(1)
        .says(&["other users can read"]);
}
