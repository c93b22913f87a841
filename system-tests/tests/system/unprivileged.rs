//! No root, no capability, no network but loopback.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use system_tests::{Binaries, Family, Network, run};

#[test]
#[ignore = "needs root"]
fn demo_runs_as_nobody_from_a_lone_binary() {
    // A copy, since `nobody` may have no way into the checkout, and `rdsd` must not be needed.
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(directory.path(), Permissions::from_mode(0o755)).unwrap();
    let cli = directory.path().join("rds-cli");
    fs::copy(Binaries::release().cli, &cli).unwrap();

    let mut network = Network::new(Family::V4);
    let demo = run(network
        .add_host()
        .command("setpriv")
        .args([
            "--reuid=nobody",
            "--regid=65534",
            "--clear-groups",
            "--reset-env",
        ])
        .arg(&cli)
        .args(["demo", "--json"]));

    let acts = demo.succeeds().json_lines();
    assert!(acts.len() >= 3, "{acts:?}");
    assert!(
        acts.iter().all(|act| act["messages"].as_u64() > Some(0)),
        "{acts:?}"
    );
}
