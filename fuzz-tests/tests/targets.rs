//! Each target runs its seeds, and a few mutants of them, without a finding and to some depth.

use std::collections::BTreeMap;

use fuzz_tests::TARGETS;

const MUTANTS: usize = 300;

/// The sum of each counter.
fn run(name: &str) -> BTreeMap<String, u64> {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
    let mutant = |_| (target.mutate)(random.choice(&seeds).unwrap(), random.u64(..));
    let mutants = Vec::from_iter((0..MUTANTS).map(mutant));
    let mut sums = BTreeMap::new();
    for input in seeds.iter().chain(&mutants) {
        let Ok(counters) = std::panic::catch_unwind(|| (target.run)(input)) else {
            panic!("{name} fails on {input:?}");
        };
        for (counter, value) in counters {
            let sum: &mut u64 = sums.entry(counter).or_default();
            *sum = sum.saturating_add(value);
        }
    }
    sums
}

#[track_caller]
fn assert_reaches(name: &str, counters: &[&str]) {
    let sums = run(name);
    let missed = counters.iter().filter(|&&counter| sums[counter] == 0);
    assert_eq!(Vec::from_iter(missed), [&""; 0], "{sums:?}");
}

#[test]
fn every_parser_accepts_some_seed() {
    let mut sums = run("parsers");
    sums.retain(|_, &mut accepted| accepted == 0);
    assert_eq!(sums, BTreeMap::new());
}

#[test]
fn forged_packets_get_past_the_checksums() {
    assert_reaches(
        "cm",
        &[
            "channels_established",
            "retransmissions",
            "dropped_invalid_ack",
            "dropped_bad_tag",
            "dropped_replayed",
            "rekeys",
            "channels_revoked",
            "migrations_on_silence",
            "lookups_answered",
            "roce_retransmissions",
        ],
    );
}

#[test]
fn forged_frames_reach_live_sessions() {
    assert_reaches(
        "session",
        &[
            "runs_resent",
            "credit_waits",
            "group_copies",
            "linux_messages_received",
            "peer_protocol_errors",
            "subnet_attachments",
            "subnet_protocol_errors",
        ],
    );
}

#[test]
fn scribbles_reach_what_the_daemon_reads() {
    assert_reaches(
        "ring",
        &[
            "client_protocol_errors",
            "datagrams_unknown",
            "datagrams_expired",
            "group_copies",
        ],
    );
}

#[test]
fn damaged_stores_are_refused_or_run() {
    assert_reaches(
        "recovery",
        &["stores_refused", "runs_resent", "linux_messages_resent"],
    );
}
