//! Unmodified `AF_RDS` programs, through `librds_preload.so`.

use std::process::Command;

use system_tests::{Binaries, Family, Network, Node, Process, run};

const CHECKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/preload_checks.py");
const C_PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/preload.c");

/// A program on the node's host, with the library that was built beside the daemon.
fn preloaded(node: &Node, program: &str) -> Command {
    let library = Binaries::release().rdsd.with_file_name("librds_preload.so");
    assert!(library.exists(), "run `cargo build --release --workspace`");
    let mut command = node.host().command("env");
    command.arg(format!("LD_PRELOAD={}", library.display()));
    command.arg(program).env("RDS_SOCKET", node.socket());
    command
}

fn check(node: &Node, name: &str) -> Command {
    let mut python = preloaded(node, "/usr/bin/python3");
    python.args(["-B", CHECKS, name, &node.addr().to_string()]);
    python
}

#[test]
#[ignore = "needs root and libpython3.11-testsuite"]
fn cpythons_rds_tests_pass_and_none_is_skipped() {
    let mut network = Network::new(Family::V4);
    let [node] = network.start_nodes();
    let suites = ["test.test_socket.BasicRDSTest", "test.test_socket.RDSTest"];
    let mut python = preloaded(&node, "/usr/bin/python3");
    // With a skip, the last line is "OK (skipped=N)".
    run(python.args(["-m", "unittest"]).args(suites))
        .succeeds()
        .says(&["Ran 8 tests", "\nOK\n"]);
}

#[test]
#[ignore = "needs root and qperf"]
fn qperf_measures_latency_and_bandwidth_between_two_hosts() {
    let mut network = Network::new(Family::V4);
    let [client, server] = network.start_nodes();
    let _server = Process::spawn(&mut preloaded(&server, "qperf"));
    // The server names a TCP port before it listens there, so a quick client can be refused. A
    // batch process does not preempt it.
    let mut qperf = preloaded(&client, "chrt");
    qperf.args(["--batch", "0", "qperf", &server.addr().to_string()]);
    qperf.args(["--time", "1", "rds_lat", "rds_bw"]);
    let mut runs = (0..10).map(|_| run(&mut qperf));
    let finished = runs.find(|run| !run.text().contains("connect failed"));
    let figures = finished.expect("its TCP connects").succeeds().text();
    println!("{figures}");
    for name in ["latency", "bw"] {
        let value = figures.lines().find_map(|line| {
            let (key, value) = line.split_once('=')?;
            let number = value.split_whitespace().next()?.parse::<f64>().ok();
            number.filter(|_| key.trim() == name)
        });
        assert!(value > Some(0.0), "{figures}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_stream_loses_nothing_when_either_daemon_is_killed() {
    let mut network = Network::new(Family::V4);
    let mut nodes: [Node; 2] = network.start_nodes();
    let mut echo = Process::spawn(&mut check(&nodes[1], "echo"));
    echo.wait_for_stdout("bound");
    let mut stream = Process::spawn(check(&nodes[0], "stream").arg(nodes[1].addr().to_string()));
    for victim in [0, 1, 0, 1] {
        let before = stream.stdout().len();
        stream.wait_until("more echoes", |it| it.stdout().len() > before + 1);
        nodes[victim].daemon.kill();
        nodes[victim].restart();
    }
    stream.finish().succeeds();
    echo.finish().succeeds();
}

#[test]
#[ignore = "needs root"]
fn with_a_paused_daemon_no_call_waits_and_pollout_is_kept() {
    let mut network = Network::new(Family::V4);
    let [node] = network.start_nodes();
    let absent = network.add_host().addr.to_string();
    run(check(&node, "paused_daemon").args([absent, node.daemon.pid().to_string()])).succeeds();
}

#[test]
#[ignore = "needs root"]
fn the_placeholder_fails_after_exec_or_passing_and_does_not_show_in_epoll() {
    let mut network = Network::new(Family::V4);
    let [node] = network.start_nodes();
    run(&mut check(&node, "unknown_descriptors_fail")).succeeds();
    run(&mut check(&node, "epoll_wakes_only_for_input")).succeeds();
}

#[test]
#[ignore = "needs root"]
fn ipv6_reaches_this_host_and_another() {
    let mut network = Network::new(Family::V6);
    let [node, peer] = network.start_nodes();
    run(check(&node, "inet6").arg(peer.addr().to_string())).succeeds();
}

#[test]
#[ignore = "needs root"]
fn a_fortified_program_spawns_children_and_closes_ranges() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    let flags = [
        "-O2",
        "-D_FORTIFY_SOURCE=2",
        "-Wall",
        "-Werror",
        C_PROGRAM,
        "-o",
    ];
    run(Command::new("cc").args(flags).arg(&program)).succeeds();
    let calls = [
        "__read_chk",
        "__recv_chk",
        "__recvfrom_chk",
        "__poll_chk",
        "__ppoll_chk",
    ];
    let symbols = run(Command::new("nm").arg(&program)).text();
    assert!(calls.iter().all(|call| symbols.contains(call)), "{symbols}");

    let mut network = Network::new(Family::V4);
    let [node] = network.start_nodes();
    let mut program = preloaded(&node, program.to_str().unwrap());
    run(&mut program).succeeds();
    run(program.arg("overrun")).says(&["buffer overflow detected"]);
}

#[test]
#[ignore = "needs root and git"]
fn with_no_daemon_bind_says_why_once_and_other_programs_are_unharmed() {
    let mut network = Network::new(Family::V4);
    let [mut node] = network.start_nodes();
    node.daemon.kill();
    let told = run(&mut check(&node, "no_daemon")).succeeds().stderr;
    assert!(
        told.starts_with("librds_preload: ") && told.contains("rdsd"),
        "{told}"
    );
    assert_eq!(told.lines().count(), 1, "{told}");

    let directory = tempfile::tempdir().unwrap();
    let script = "git init -q -b main; exec 7< <(seq 3); git hash-object -w --stdin <&7 | \
                  xargs git cat-file -p | python3 -c 'print(sum(map(int, open(0))))'";
    let mut bash = preloaded(&node, "bash");
    let finished = run(bash.args(["-ec", script]).current_dir(&directory)).succeeds();
    assert_eq!((finished.text().trim(), &*finished.stderr), ("6", ""));
}
