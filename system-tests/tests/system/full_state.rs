//! A state directory with no room holds senders back, and harms nothing.

use std::fs;
use std::process::Command;

use system_tests::{
    Binaries, Family, Network, Node, Sizes, Stream, Tmpfs, random_loopback, run, wait_until,
};

const TMPFS_BYTES: u64 = 8 << 20;

/// Two nodes stream to a stopped reader, with buffers far larger than one's file system.
fn stream_overfills(cramped: usize, sizes: Sizes) {
    let (binaries, tmpfs) = (Binaries::release(), Tmpfs::mount(TMPFS_BYTES));
    let mut network = Network::new(Family::V4);
    let mut nodes = [0, 1].map(|index| match network.add_host() {
        host if index == cramped => Node::with_state_in(&binaries, &host, tmpfs.path()),
        host => Node::on_host(&binaries, &host),
    });
    let stream = Stream::unread(&nodes[0], &nodes[1], sizes, 32 << 20);
    let node = &mut nodes[cramped];
    let incarnation = node.status().incarnation;
    let wait_until_full = |node: &Node| {
        wait_until("the file system is full", || {
            node.counter("store_full") > 0 && node.state_bytes() > TMPFS_BYTES / 4 * 3
        })
    };
    wait_until_full(node);

    // Recovery, too, has to do without a single free page.
    let ballast = tmpfs.fill();
    node.daemon.kill();
    node.restart();
    assert_eq!(node.status().incarnation, incarnation);
    fs::remove_file(ballast).unwrap();

    stream.sink.resume();
    stream.wait_for_fresh_datagram();
    println!("{} datagrams of {sizes:?} bytes passed", stream.finish());
    assert!(node.daemon.is_running());
}

#[test]
#[ignore = "needs root"]
fn full_state_directory_at_the_sender_holds_it_back_and_then_drains() {
    stream_overfills(0, Sizes::UpTo(2000));
    stream_overfills(0, Sizes::Exactly(1 << 20));
}

#[test]
#[ignore = "needs root"]
fn full_state_directory_at_the_receiver_holds_the_sender_back_and_then_drains() {
    stream_overfills(1, Sizes::UpTo(2000));
    stream_overfills(1, Sizes::Exactly(1 << 20));
}

#[test]
#[ignore = "needs root"]
fn new_daemon_with_no_room_at_all_says_so() {
    let (tmpfs, directory) = (Tmpfs::mount(TMPFS_BYTES), tempfile::tempdir().unwrap());
    tmpfs.fill();
    let refused = run(Command::new(Binaries::release().rdsd)
        .args(["--addr", &random_loopback().to_string(), "--socket"])
        .arg(directory.path().join("rds.sock"))
        .arg("--state-dir")
        .arg(tmpfs.path()));
    refused
        .exits(1)
        .says(&[tmpfs.path().to_str().unwrap(), "is full", "--state-dir"]);
}
