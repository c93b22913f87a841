use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use serde_json::json;
use system_tests::{Node, Process, Signal, assert_same_bytes, numbered_lines, run};

use crate::{deliver, node};

fn listen_into(node: &Node, args: &[&str], stdout: impl Into<OwnedFd>) -> Process {
    let mut recv = Process::spawn_into(&mut node.cli(args), stdout.into());
    recv.wait_for_stderr("listening on");
    recv
}

#[test]
fn bytes_are_exact_when_the_output_is_not_a_terminal() {
    let a = node();
    for (option, expected) in [
        (None, &b"\x1b\xff\n\nb\n"[..]),
        (Some("--raw"), b"\x1b\xffb"),
    ] {
        let args: Vec<_> = ["recv", "4000", "--count", "3"]
            .into_iter()
            .chain(option)
            .collect();
        let mut recv = a.listen(&args);
        deliver(&a, &[b"\x1b\xff", b"", b"b"]);
        let received = recv.finish().succeeds();
        assert_eq!(received.stdout, expected);
        assert_eq!(received.stderr, format!("listening on {}\n", a.dest(4000)));
    }
}

#[test]
fn control_bytes_are_spelled_out_on_a_terminal() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();

    let a = node();
    let _recv = listen_into(&a, &["recv", "4000"], terminal);
    deliver(&a, &[b"\x1b[2Jcaf\xc3\xa9\xff"]);
    let shown = BufReader::new(File::from(screen))
        .lines()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(shown, r"\x1b[2Jcafé\xff");
}

#[test]
fn json_has_the_source_and_any_payload() {
    let a = node();
    let mut recv = a.listen(&["recv", "4000", "--count", "2", "--json"]);
    deliver(&a, &["é\n".as_bytes(), b"\xff\x00"]);
    assert_eq!(
        recv.finish().succeeds().json_lines(),
        [
            json!({"from": a.dest(5000), "bytes": 3, "text": "é\n"}),
            json!({"from": a.dest(5000), "bytes": 2, "base64": "/wA="}),
        ]
    );
}

#[test]
fn datagram_is_printed_before_waiting_for_the_next() {
    let a = node();
    let mut recv = a.listen(&["recv", "4000", "--raw"]);
    deliver(&a, &[b"prompt"]);
    recv.wait_for_stdout("prompt");
    assert!(recv.is_running());
}

#[test]
fn count_is_not_exceeded() {
    let a = node();
    let mut recv = a.listen(&["recv", "4000", "--count", "2"]);
    recv.signal(Signal::STOP);
    deliver(&a, &[b"1", b"2", b"3"]);
    assert_eq!(recv.stop(Signal::CONT).succeeds().text(), "1\n2\n");
}

#[test]
fn timeout_fails_only_if_it_leaves_the_count_short() {
    let a = node();
    run(&mut a.cli(&["recv", "4000", "--timeout", "50ms"])).succeeds();
    let short = run(&mut a.cli(&["recv", "4000", "--timeout", "50ms", "--count", "2"]));
    short
        .exits(1)
        .says(&["received 0 of 2 datagrams", "50ms", "hint:"]);
}

#[test]
fn signal_loses_nothing_that_was_delivered() {
    let a = node();
    let lines = numbered_lines(2000);
    for signal in [Signal::INT, Signal::TERM] {
        let mut recv = a.listen(&["recv", "4000"]);
        // Stopped, so that the signal finds every datagram still in the queue.
        recv.signal(Signal::STOP);
        Process::spawn(&mut a.cli(&["send", &a.dest(4000)]))
            .feed(&*lines)
            .finish()
            .succeeds();
        recv.signal(signal);
        assert_same_bytes(&recv.stop(Signal::CONT).succeeds().stdout, &lines);
    }
}

#[test]
fn signal_loses_nothing_of_a_queue_that_goes_on_in_the_daemon() {
    let a = node();
    let mut recv = a.listen(&["recv", "4000", "--raw"]);
    recv.signal(Signal::STOP);
    // The receive buffer takes four, and the ring only three.
    let datagram = vec![b'x'; (1 << 20) - 16];
    deliver(&a, &[&datagram[..]; 4]);
    recv.signal(Signal::TERM);
    assert_same_bytes(
        &recv.stop(Signal::CONT).succeeds().stdout,
        &datagram.repeat(4),
    );
}

#[test]
fn signal_does_not_cut_short_a_write_to_a_full_pipe() {
    let a = node();
    let (mut reader, writer) = io::pipe().unwrap();
    let mut recv = listen_into(&a, &["recv", "4000", "--raw"], writer);
    let more_than_a_pipe_holds = vec![b'x'; 1 << 20];
    deliver(&a, &[&more_than_a_pipe_holds]);
    let mut printed = vec![0];
    reader.read_exact(&mut printed).unwrap();
    recv.signal(Signal::TERM);
    reader.read_to_end(&mut printed).unwrap();
    assert_same_bytes(&printed, &more_than_a_pipe_holds);
    recv.finish().succeeds();
}

#[test]
fn closed_pipe_is_a_quiet_exit_that_needs_no_further_datagram() {
    let a = node();
    let (reader, writer) = io::pipe().unwrap();
    let mut recv = listen_into(&a, &["recv", "4000"], writer);
    drop(reader);
    assert_eq!(recv.finish().succeeds().stderr.lines().count(), 1);
}

#[test]
fn full_disk_is_a_failure() {
    let a = node();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let mut recv = listen_into(&a, &["recv", "4000", "--count", "1"], full);
    deliver(&a, &[b"hello"]);
    recv.finish()
        .exits(1)
        .says(&["cannot write to standard output", "No space left"]);
}
