//! Unmodified `AF_RDS` programs, through `librds_preload.so`.

use std::process::Command;

use system_tests::{Binaries, Family, Network, Node, Process, run};

/// A program on the node's host, with the library that was built beside the daemon.
fn preloaded(node: &Node, program: &str) -> Command {
    let library = Binaries::release().rdsd.with_file_name("librds_preload.so");
    assert!(library.exists(), "run `cargo build --release --workspace`");
    let mut command = node.host().command("env");
    command.arg(format!("LD_PRELOAD={}", library.display()));
    command.arg(program).env("RDS_SOCKET", node.socket());
    command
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
