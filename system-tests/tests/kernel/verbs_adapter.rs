//! The verbs adapter on a guest's Soft-RoCE device: its own tests, and a daemon whose device fails.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use system_tests::{Binaries, Family, Guest, Lab, Side, run, wait_until};

use crate::streams::BothWays;

/// The program of `rds-ib/tests/carriers`. With `--workspace`, a build of all tests is reused.
fn carrier_tests() -> PathBuf {
    let build = "test --workspace --test carriers --no-run --message-format json";
    let output = Command::new(env!("CARGO"))
        .args(build.split(' '))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut artifacts = messages.map(Result::unwrap);
    let tests = artifacts.find(|artifact| artifact["target"]["name"] == "carriers");
    tests.unwrap()["executable"].as_str().unwrap().into()
}

/// Runs a test program, which must pass at least `count` tests.
fn assert_passes(command: &mut Command, count: usize) {
    let text = run(command).succeeds().text();
    println!("{text}");
    assert!(text.matches("... ok\n").count() >= count);
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn the_bindings_agree_with_the_headers() {
    assert_passes(
        Command::new(carrier_tests()).args(["--ignored", "verbs_layout::"]),
        1,
    );
}

#[test]
#[ignore = "needs root"]
fn the_adapter_conforms() {
    let (tests, lab) = (carrier_tests(), Lab::lock());
    // Whatever an earlier test did to the device.
    lab.plain
        .shell("rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0");
    let line = r#"trap "ip address flush dev eth0 to 203.0.113.0/24" EXIT
        RDS_TEST_RDMA_INTERFACE=eth0 "$0" --ignored --test-threads=1 verbs:: verbs_allocations::"#;
    assert_passes(lab.plain.command("sh").args(["-ec", line]).arg(tests), 18);
}

#[test]
#[ignore = "needs root"]
fn streams_start_after_the_port_was_down_and_are_whole_after_the_device_is_removed() {
    let lab = Lab::lock();
    let [outer, inner] =
        [Side::Lower, Side::Higher].map(|side| lab.unused_address(Family::V4, side));
    let outside = lab.start_node(outer, inner, "roce");
    let mut inside = lab.plain.start_node(inner, outer, "verbs");
    let bounce_port = |times: u64| {
        lab.plain
            .shell("echo 1 >/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down; ip link set eth0 down");
        wait_until("the daemon notices", || {
            inside.info()["counters"]["verbs_port_failures"] == times
        });
        lab.plain.shell("ip link set eth0 up");
    };
    // There is no channel yet. One can fail before the port is reported down, and after its DREQ
    // rxe serves nobody until it is added again.
    bounce_port(1);
    let mut streams = BothWays::start(&outside, &inside.station);
    streams.advance(20);
    bounce_port(2);
    for _ in 0..2 {
        // This returns only once the daemon has closed all that it had of the device.
        lab.plain.shell("rdma link delete rxe0");
        lab.plain.shell("rdma link add rxe0 type rxe netdev eth0");
        streams.advance(20);
    }
    let [sent, received] = streams.finish();
    println!("{sent} datagrams sent and {received} received");

    inside
        .daemon
        .wait_for_stderr("the RDMA device failed: the device was removed");
    let counters = &inside.info()["counters"];
    let names = [
        "verbs_device_failures",
        "verbs_device_reopens",
        "verbs_port_failures",
    ];
    assert_eq!(
        names.map(|name| counters[name].as_u64()),
        [2, 2, 2].map(Some)
    );
}

/// Starts `rdsd` after `setup`, in a mount namespace of its own. It must fail, saying `parts`.
#[track_caller]
fn assert_refuses(guest: Guest, setup: &str, addr: &str, transport: &str, parts: &[&str]) {
    let line = format!(
        "{setup} \"$0\" --addr {addr} --insecure --peer 192.0.2.1={transport} \
         --socket /var/tmp/refused.sock --state-dir /var/tmp/refused.state"
    );
    let mut command = guest.command("unshare");
    command.args(["--mount", "sh", "-ec", &line]);
    run(command.arg(Binaries::release().rdsd))
        .exits(1)
        .says(parts)
        .says(&["hint:"]);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_that_cannot_use_verbs_says_what_is_missing() {
    let lab = Lab::lock();
    let addr = &lab.plain.addr(Family::V4).to_string();
    let hide_file = |name| format!("mount --bind /dev/null /usr/lib/*/{name};");
    let hide_folder = |path| format!("mount -t tmpfs none {path};");
    for (setup, parts) in [
        (
            hide_file("libibverbs.so.1"),
            ["libibverbs.so.1", "libibverbs1 and ibverbs-providers"],
        ),
        (
            hide_file("librdmacm.so.1"),
            ["librdmacm.so.1", "librdmacm1"],
        ),
        (
            hide_folder("/etc/libibverbs.d"),
            ["devices (rxe0)", "ibverbs-providers"],
        ),
        (
            "ulimit -l 64; setpriv --bounding-set -ipc_lock".into(),
            ["RLIMIT_MEMLOCK", "ulimit -l"],
        ),
    ] {
        assert_refuses(lab.plain, &setup, addr, "verbs", &parts);
    }
    // The guest's other link has no device.
    let parts = ["(rxe0) has the address 198.51.100.10", "rdma link"];
    assert_refuses(lab.plain, "", "198.51.100.10", "verbs", &parts);
    let addr = &lab.kernel.addr(Family::V4).to_string();
    assert_refuses(
        lab.kernel,
        "",
        addr,
        "linux-verbs",
        &["18634", "in use", "rds_rdma"],
    );

    lab.plain.shell("rdma link delete rxe0");
    let outcome = std::panic::catch_unwind(|| {
        assert_refuses(
            lab.plain,
            "",
            "127.0.0.1",
            "verbs",
            &["no RDMA device", "rdma link add"],
        );
    });
    lab.plain.shell("rdma link add rxe0 type rxe netdev eth0");
    outcome.unwrap();
}
