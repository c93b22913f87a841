use rds_daemon::Config;
use system_tests::{Process, run, wait_until};

use crate::Host;

const CACHE: &str = env!("CARGO_BIN_EXE_replicated-cache");

/// The first is the master, and has no replica.
fn cluster<const N: usize>() -> (Host, [Host; N]) {
    let mut config = Config::default();
    config.priority = 15;
    let first = Host::start_with(config);
    let others = std::array::from_fn(|_| {
        let mut config = Config::default();
        config.join = vec![first.config.addr.to_string()];
        Host::start_with(config)
    });
    (first, others)
}

fn replica(host: &Host, says: &str) -> Process {
    let mut replica = Process::spawn(&mut host.command(CACHE, &["serve"]));
    replica.wait_for_stderr(says);
    replica
}

fn ask(host: &Host, request: &[&str]) -> String {
    run(&mut host.command(CACHE, request)).succeeds().text()
}

#[test]
fn data_outlives_a_leader_that_is_killed_and_then_one_whose_host_goes_down() {
    let (client, mut hosts) = cluster::<3>();
    let mut leader = replica(&hosts[0], "leading");
    ask(&client, &["set", "early", "before the others came"]);
    let mut others = [1, 2].map(|host| replica(&hosts[host], "following"));
    for replica in &mut others {
        replica.wait_for_stderr("entries: 1");
    }
    ask(&client, &["set", "colour", "red"]);
    ask(&client, &["set", "colour", "blue"]);

    leader.kill();
    assert_eq!(ask(&client, &["get", "colour"]), "blue\n");
    ask(&client, &["set", "late", "to the second leader"]);

    let leads = |replica: &Process| replica.stderr().contains("leading");
    assert_eq!(others.iter().filter(|replica| leads(replica)).count(), 1);
    let second = others.iter().position(leads).unwrap();
    hosts[1 + second].stop_daemon();
    assert_eq!(ask(&client, &["get", "early"]), "before the others came\n");
    assert_eq!(ask(&client, &["get", "late"]), "to the second leader\n");
    run(&mut client.command(CACHE, &["get", "size"]))
        .exits(1)
        .says(&["size is not in the cache"]);
}

#[test]
fn replica_that_was_away_catches_up_on_what_it_missed() {
    let (client, [a, mut b]) = cluster();
    let mut leader = replica(&a, "leading");
    let mut follower = replica(&b, "caught up");

    b.stop_daemon();
    wait_until("a write skips the replica", || {
        ask(&client, &["set", "colour", "green"]);
        leader.stderr().contains("skipped")
    });
    ask(&client, &["set", "size", "9"]);
    b.start_daemon();
    follower.wait_for_stderr("entries: 2");

    leader.kill();
    assert_eq!(ask(&client, &["get", "size"]), "9\n");
}
