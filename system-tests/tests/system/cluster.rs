//! A cluster loses its master, splits, and loses a member, and keeps its promises.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use rds_sock::{Error, Event, Fate, RdsSocket, Received};
use system_tests::{
    Binaries, Family, Filter, Network, Node, PATIENCE, Process, Signal, Sink, Sizes, Source,
    Stream, run, wait_for_cluster, wait_until,
};

/// Each joins through the first, and outranks those after it.
fn start_cluster<const N: usize>(network: &mut Network) -> [Node; N] {
    let hosts = [(); N].map(|()| network.add_host());
    let seed = hosts[0].addr.to_string();
    let nodes = std::array::from_fn(|place| {
        let args = ["--join", &seed, "--priority", &(15 - place).to_string()];
        Node::on_host_with(&Binaries::release(), &hosts[place], &args)
    });
    wait_for_cluster(&nodes.each_ref(), &nodes[0]);
    nodes
}

fn partition(left: &[&Node], right: &[&Node]) -> Vec<Filter> {
    let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
    pairs
        .flat_map(|(a, b)| Filter::partition(a.host(), b.host()))
        .collect()
}

fn member(node: &Node, group: &str) -> RdsSocket {
    let socket = node.bind();
    socket.join_group(group).unwrap();
    socket
}

#[test]
#[ignore = "needs root"]
fn killed_master_is_replaced_with_the_same_lids_and_no_stream_loses_anything() {
    for family in [Family::V4, Family::V6] {
        let mut network = Network::new(family);
        let [mut master, b, c, d] = start_cluster(&mut network);
        let mut lids = b.lids();
        let mut service = d.listen(&["recv", "0", "--service", "db", "--count", "1"]);

        let (sizes, pause) = (Sizes::UpTo(2000), Duration::from_micros(50));
        let unicast = Stream::start_paced(&c, &d, sizes, pause);
        let members = [&b, &c, &d].map(|node| Sink::stopped(member(node, "news"), sizes, 1));
        members.iter().for_each(Sink::resume);
        let sender = c.bind();
        let group = sender.resolve("group/news").unwrap();
        let source = Source::start_paced(sender, group, sizes, pause);
        let advance = || {
            let total = source.sent() + 1000;
            unicast.advance(1000);
            wait_until("the group stream moves", || {
                members.iter().all(|member| member.received() > total)
            });
        };
        advance();

        master.daemon.kill();
        let killed = Instant::now();
        for node in [&b, &c, &d] {
            wait_until("the next in rank serves", || {
                node.master() == Some(b.addr())
            });
        }
        let took = killed.elapsed();
        wait_for_cluster(&[&b, &c, &d], &b);
        let complete = killed.elapsed();
        let mut after = c.lids();
        for lids in [&mut lids, &mut after] {
            lids.remove(&master.addr());
        }
        assert_eq!(after, lids);
        run(&mut c.cli(&["send", "service/db", "still here"])).succeeds();
        service.finish().succeeds();
        advance();

        // Its return is one more change of master.
        master.restart();
        wait_for_cluster(&[&master, &b, &c, &d], &master);
        advance();

        let sent = source.finish();
        assert_eq!(members.map(Sink::finish), [sent; 3]);
        println!(
            "{family:?}: a new master answered all three survivors {took:.2?} after the kill, and \
             listed them all after {complete:.2?}; datagrams checked: {} unicast, {sent} at each of \
             3 members",
            unicast.finish()
        );
        assert!(took < Duration::from_secs(10));
    }
}

#[test]
#[ignore = "needs root"]
fn name_held_on_both_sides_of_a_partition_has_one_holder_after_the_merge() {
    let mut network = Network::new(Family::V4);
    let [a, b, c, d] = start_cluster(&mut network);
    let lids = a.lids();
    let hold = |node: &Node| node.listen(&["recv", "0", "--service", "db"]);
    let left = hold(&b);

    let filters = partition(&[&a, &b], &[&c, &d]);
    wait_for_cluster(&[&a, &b], &a);
    wait_for_cluster(&[&c, &d], &c);
    let mut holders = [left, hold(&d)];
    for (sender, holder) in [&a, &c].into_iter().zip(&mut holders) {
        run(&mut sender.cli(&["send", "service/db", "apart"])).succeeds();
        holder.wait_for_stdout("apart\n");
    }

    let healed = Instant::now();
    drop(filters);
    let has_lost = |holder: &Process| holder.stderr().contains("lost service/db");
    wait_for_cluster(&[&a, &b, &c, &d], &a);
    wait_until("one gives the name up", || holders.iter().any(has_lost));
    println!(
        "one master and one holder {:.2?} after the partition began to heal",
        healed.elapsed()
    );
    assert_eq!(d.lids(), lids);

    for sender in [&a, &b, &c, &d] {
        run(&mut sender.cli(&["send", "service/db", "together"])).succeeds();
    }
    holders.sort_by_key(has_lost);
    assert_eq!(holders.each_ref().map(has_lost), [false, true]);
    let [winner, loser] = holders.map(|mut holder| holder.stop(Signal::TERM).succeeds().text());
    assert_eq!(winner, format!("apart\n{}", "together\n".repeat(4)));
    assert_eq!(loser, "apart\n");
}

/// The next datagram as text, or `gap`.
fn next(member: &RdsSocket) -> String {
    member.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut buffer = [0; 64];
    match member.receive(&mut buffer).unwrap() {
        Received::Datagram { len, .. } => String::from_utf8_lossy(&buffer[..len]).into(),
        Received::Event(Event::Gap { .. }) => "gap".into(),
        Received::Event(other) => panic!("{other:?}"),
    }
}

#[test]
#[ignore = "needs root"]
fn dark_member_keeps_what_was_queued_and_hears_of_the_gap_before_more_data() {
    let mut network = Network::new(Family::V4);
    let [a, b, dark] = start_cluster(&mut network);
    let (live, away, sender) = (member(&a, "news"), member(&dark, "news"), b.bind());
    let send = |text: &str| {
        let sent = sender.send_with(text.as_bytes(), "group/news", Default::default());
        assert_eq!(next(&live), text);
        sent.unwrap()
    };
    send("before");
    sender.flush_timeout(PATIENCE).unwrap();

    // The sender's link first, so that nobody can know the host to be down by the next send.
    let mut filters = partition(&[&b], &[&dark]);
    send("queued");
    filters.extend(partition(&[&a], &[&dark]));
    wait_for_cluster(&[&a, &b], &a);
    let skipped = send("skipped");
    let mut report = None;
    wait_until("it is reported", || {
        report = sender.take_report().unwrap();
        report.is_some()
    });
    let report = report.unwrap();
    assert_eq!(
        (report.fate(), report.member()),
        (Fate::Skipped, Some(dark.addr()))
    );
    assert_eq!(report.ids().collect::<Vec<_>>(), [skipped]);
    let waiting = sender.flush_timeout(Duration::from_millis(100));
    assert!(matches!(waiting, Err(Error::TimedOut(_))), "{waiting:?}");

    drop(filters);
    sender.flush_timeout(PATIENCE).unwrap();
    wait_for_cluster(&[&a, &b, &dark], &a);
    send("after");
    sender.flush_timeout(PATIENCE).unwrap();

    let mut heard = vec![next(&away)];
    while heard.last().unwrap() != "after" {
        heard.push(next(&away));
    }
    println!("the member that was dark heard {heard:?}");
    // Its own daemon may add a gap, having been cut off from the master.
    assert_eq!(heard[heard.len() - 2], "gap");
    heard.retain(|text| text != "gap");
    assert_eq!(heard, ["before", "queued", "after"]);
}

#[test]
#[ignore = "needs root"]
fn join_name_is_resolved_again_when_its_addresses_change() {
    let mut network = Network::new(Family::V4);
    let [first, second, joiner, unused] = [(); 4].map(|()| network.add_host());
    let release = Binaries::release();

    // An `rdsd` with an /etc/hosts of its own, which is rewritten in place.
    let directory = tempfile::tempdir().unwrap();
    let (hosts, rdsd) = (
        directory.path().join("hosts"),
        directory.path().join("rdsd"),
    );
    let script = format!(
        "#!/bin/sh\nexec unshare --mount sh -c 'mount --bind {hosts:?} /etc/hosts && \
         exec {:?} \"$@\"' sh \"$@\"\n",
        release.rdsd
    );
    fs::write(&rdsd, script).unwrap();
    fs::set_permissions(&rdsd, fs::Permissions::from_mode(0o755)).unwrap();
    let point_at = |addrs: &[std::net::IpAddr]| {
        let mut file = fs::File::create(&hosts).unwrap();
        addrs
            .iter()
            .for_each(|addr| writeln!(file, "{addr} seeds.test").unwrap());
        Instant::now()
    };

    point_at(&[]);
    let private = Binaries {
        rdsd,
        ..release.clone()
    };
    let mut joiner = Node::on_host_with(&private, &joiner, &["--join", "seeds.test"]);
    joiner
        .daemon
        .wait_for_stderr("cannot resolve --join \"seeds.test\"");

    let mut first = Node::on_host_with(&release, &first, &["--priority", "14"]);
    let changed = point_at(&[first.addr()]);
    wait_for_cluster(&[&first, &joiner], &first);
    let appeared = changed.elapsed();

    // The second knows of nobody, so only the name can bring them together.
    first.daemon.kill();
    let second = Node::on_host_with(&release, &second, &["--priority", "15"]);
    let changed = point_at(&[unused.addr, second.addr()]);
    wait_for_cluster(&[&second, &joiner], &second);
    println!(
        "joined {appeared:.2?} after the name appeared, and {:.2?} after it moved",
        changed.elapsed()
    );
}
