use std::fs;

use rustix::process::{Pid, kill_process};
use system_tests::{Process, Signal, run, wait_until};
use tempfile::TempDir;

use crate::cli;

struct Demo {
    process: Process,
    daemons: Vec<u32>,
    tmpdir: TempDir,
}

impl Demo {
    /// Returns once its daemons are running.
    fn start(args: &[&str]) -> Self {
        let tmpdir = TempDir::new_in("/dev/shm").unwrap();
        let mut process = Process::spawn(cli(args).env("TMPDIR", tmpdir.path()));
        process.wait_for_stderr("Started two daemons");
        let daemons = process.children();
        assert_eq!(daemons.len(), 2);
        assert_eq!(fs::read_dir(&tmpdir).unwrap().count(), 1);
        Self {
            process,
            daemons,
            tmpdir,
        }
    }

    fn daemons_are_gone(&self) -> bool {
        // An orphan stays a zombie where nobody reaps it.
        let has_ended = |pid| {
            fs::read_to_string(format!("/proc/{pid}/stat"))
                .map_or(true, |stat| stat.contains(") Z "))
        };
        self.daemons.iter().all(has_ended)
    }

    fn assert_cleaned_up(&self) {
        assert!(self.daemons_are_gone());
        assert_eq!(fs::read_dir(&self.tmpdir).unwrap().count(), 0);
    }
}

#[test]
fn demo_measures_two_daemons_puts_them_through_faults_and_cleans_up() {
    let mut demo = Demo::start(&["demo", "--json"]);
    let acts = demo.process.finish().succeeds().json_lines();
    let names: Vec<_> = acts.iter().map(|act| &act["act"]).collect();
    assert_eq!(names[..3], ["small_stream", "large_stream", "round_trip"]);
    assert_eq!(
        names[3..],
        [
            "packet_loss",
            "partition",
            "sender_killed",
            "receiver_killed"
        ]
    );
    assert!(acts.iter().all(|act| act["messages"].as_u64() > Some(0)));
    assert!(
        acts[..3]
            .iter()
            .all(|act| act["messages_per_s"].as_f64() > Some(0.0))
    );
    assert!(
        acts[3..5]
            .iter()
            .all(|act| act["packets_dropped"].as_u64() > Some(0))
    );
    for stoppage in &acts[4..] {
        assert!(
            stoppage["longest_pause_us"].as_f64() > Some(100e3),
            "{stoppage}"
        );
    }
    assert_eq!(acts[1]["size"], 1 << 20);
    assert!(acts[2]["rtt_us"]["p50"].as_f64() > Some(0.0));
    demo.assert_cleaned_up();
}

#[test]
fn interrupted_demo_cleans_up() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut demo = Demo::start(&["demo"]);
        demo.process.stop(signal).exits(1).says(&["interrupted"]);
        demo.assert_cleaned_up();
    }
}

#[test]
fn demo_whose_daemon_dies_says_so_and_cleans_up() {
    for victim in 0..2 {
        let mut demo = Demo::start(&["demo"]);
        demo.process.wait_for_stdout("datagrams/s of 64 B");
        let pid = demo.daemons[victim];
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        demo.process
            .finish()
            .exits(1)
            .says(&[&format!("(pid {pid}) ended early")]);
        demo.assert_cleaned_up();
    }
}

#[test]
fn daemons_do_not_outlive_a_killed_demo() {
    let mut demo = Demo::start(&["demo"]);
    demo.process.stop(Signal::KILL);
    wait_until("the daemons are gone", || demo.daemons_are_gone());
}

#[test]
fn unusable_temporary_directory_is_named() {
    run(cli(&["demo"]).env("TMPDIR", "/nonexistent"))
        .exits(1)
        .says(&["/nonexistent", "TMPDIR"]);
}
