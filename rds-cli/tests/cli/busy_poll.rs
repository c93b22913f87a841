use std::fs;

use system_tests::{Node, Signal, random_loopback, run, wait_until};

use crate::{assert_reaches, binaries, check, name_of, node, private_file};

/// A field of the status of a process's first thread.
fn status(pid: u32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap().trim().to_owned()
}

#[test]
fn a_pinned_busy_daemon_carries_datagrams_without_sleeping() {
    let allowed = status(std::process::id(), "Cpus_allowed_list:");
    let cpu = allowed.rsplit([',', '-']).next().unwrap();
    let args = ["--busy-poll", "--cpu", cpu];
    let (mut busy, other) = (
        Node::on_loopback(&binaries(), random_loopback(), &args),
        node(),
    );
    let pid = busy.daemon.pid();
    assert_reaches(&other, &busy);
    assert_reaches(&busy, &other);
    assert_eq!(status(pid, "Cpus_allowed_list:"), cpu);

    // One that slept would read its UDP port only when a packet had come.
    let reads = busy.counter("receive_calls");
    wait_until("it has polled", || {
        busy.counter("receive_calls") > reads + 10_000
    });
    busy.daemon.stop(Signal::TERM).succeeds();
}

#[test]
fn a_processor_that_is_not_there_is_named() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let socket = directory.path().join("rds.sock");
    let mut rdsd = std::process::Command::new(binaries().rdsd);
    rdsd.args([
        "--cpu",
        "1023",
        "--addr",
        &random_loopback().to_string(),
        "--socket",
    ])
    .arg(&socket);
    run(&mut rdsd)
        .exits(1)
        .says(&["cannot run on CPU 1023", "lscpu"]);
    assert!(!socket.exists());

    check(&["--cpu", "0-3"]).exits(2).says(&["one processor"]);
    let file = private_file("busy-poll = true\ncpu = 99999\n");
    check(&["--config", name_of(&file)])
        .exits(1)
        .says(&["line 2", "CPU 99999"]);
}
