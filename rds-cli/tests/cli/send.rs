use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::{fs, thread};

use rds_sock::MAX_DATAGRAM_BYTES;
use serde_json::json;
use system_tests::{Node, Process, assert_same_bytes, noise, numbered_lines, random_loopback, run};

use crate::{binaries, bind, echo, node, receive};

/// Keeps writing until the process stops reading.
fn feed_for_ever(process: &mut Process, chunk: Vec<u8>) {
    let mut stdin = process.take_stdin();
    thread::spawn(move || while stdin.write_all(&chunk).is_ok() {});
}

#[test]
fn text_is_one_datagram_of_exactly_its_bytes() {
    let (a, b) = (node(), node());
    let receiver = bind(&b, 4000);
    for text in [&b"two\nlines \xff"[..], b""] {
        let mut send = a.cli(&["send", &b.dest(4000), "--from", "5000"]);
        let sent = run(send.arg(OsStr::from_bytes(text))).succeeds();
        assert_eq!(sent.text(), "");
        assert_eq!(receive(&receiver), (text.to_vec(), (a.addr(), 5000).into()));
    }
}

#[test]
fn each_line_is_a_datagram_even_if_empty_binary_or_unterminated() {
    let (a, b) = (node(), node());
    let receiver = bind(&b, 4000);
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(4000), "--json"]))
        .feed(b"one\n\n\0\xff\r\nlast");
    let receipt = send.finish().succeeds().json();
    assert_eq!(
        receipt,
        json!({"to": b.dest(4000), "delivered": 4, "bytes": 10})
    );
    for line in [&b"one"[..], b"", b"\0\xff\r", b"last"] {
        assert_eq!(receive(&receiver).0, line);
    }
}

#[test]
fn million_lines_cross_between_two_daemons() {
    let (a, b) = (node(), node());
    let lines = numbered_lines(1_000_000);
    let mut recv = b.listen(&["recv", "4000", "--count", "1000000"]);
    Process::spawn(&mut a.cli(&["send", &b.dest(4000)]))
        .feed(&*lines)
        .finish()
        .succeeds();
    assert_same_bytes(&recv.finish().succeeds().stdout, &lines);
}

#[test]
fn line_is_sent_while_the_input_stays_open() {
    let a = node();
    let receiver = bind(&a, 4000);
    let mut send = Process::spawn(&mut a.cli(&["send", &a.dest(4000)]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"first\nsec").unwrap();
    assert_eq!(receive(&receiver).0, b"first");
    stdin.write_all(b"ond\n").unwrap();
    assert_eq!(receive(&receiver).0, b"second");
    drop(stdin);
    send.finish().succeeds();
}

#[test]
fn file_of_the_largest_size_is_one_datagram() {
    let (a, b) = (node(), node());
    let receiver = bind(&b, 4000);
    let (file, contents) = (
        tempfile::NamedTempFile::new().unwrap(),
        noise(MAX_DATAGRAM_BYTES),
    );
    fs::write(&file, &contents).unwrap();
    run(a.cli(&["send", &b.dest(4000), "--file"]).arg(file.path())).succeeds();
    assert_same_bytes(&receive(&receiver).0, &contents);
}

#[test]
fn lines_before_an_endless_one_are_still_delivered() {
    let (a, b) = (node(), node());
    let receiver = bind(&b, 4000);
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(4000)]));
    let mut stdin = send.take_stdin();
    let longest = vec![b'x'; MAX_DATAGRAM_BYTES];
    stdin
        .write_all(&[b"short\n", &*longest, b"\n"].concat())
        .unwrap();
    thread::spawn(move || while stdin.write_all(&[b'y'; 4096]).is_ok() {});

    assert_eq!(receive(&receiver).0, b"short");
    assert_same_bytes(&receive(&receiver).0, &longest);
    send.finish()
        .exits(1)
        .says(&["cannot send line 3", "1 MiB", "hint:"]);
}

#[test]
fn unbound_port_is_a_failure_on_this_host_and_on_another() {
    let (a, b) = (node(), node());
    for dest in [a.dest(4000), b.dest(4000)] {
        let sent = run(&mut a.cli(&["send", &dest, "hello"]));
        sent.exits(1)
            .says(&["1 of 1 datagram", &dest, "refused", "hint:"]);
    }
}

#[test]
fn refusal_ends_an_endless_input() {
    let (a, b) = (node(), node());
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(4000)]));
    feed_for_ever(&mut send, b"y\n".repeat(1000));
    send.finish().exits(1).says(&["refused"]);
}

#[test]
fn refusal_ends_an_idle_input() {
    let (a, b) = (node(), node());
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(4000)]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"hello\n").unwrap();
    send.finish().exits(1).says(&["refused"]);
}

#[test]
fn absent_host_is_waited_for_aloud_whatever_the_input_is_doing() {
    let a = node();
    let dest = || format!("{}:4000", random_loopback());
    let ended = Process::spawn(&mut a.cli(&["send", &dest(), "hello"]));
    let mut idle = Process::spawn(&mut a.cli(&["send", &dest()]));
    let mut stdin = idle.take_stdin();
    stdin.write_all(b"hello\n").unwrap();
    let mut blocked = Process::spawn(&mut a.cli(&["send", &dest()]));
    feed_for_ever(&mut blocked, [&[b'y'; 4095][..], b"\n"].concat());

    for mut send in [ended, idle, blocked] {
        send.wait_for_stderr("waiting for 127.");
        assert!(send.is_running());
    }
}

#[test]
fn datagram_waits_for_a_host_that_starts_late() {
    let (a, late) = (node(), random_loopback());
    let mut send = Process::spawn(&mut a.cli(&["send", &format!("{late}:0"), "hello"]));
    send.wait_for_stderr("waiting for");
    // Port 0 is the one port that is served from a daemon's first moment.
    let _b = Node::on_loopback(&binaries(), late, &[]);
    send.finish().succeeds();
}

#[test]
fn slow_reader_holds_the_sender_back_and_loses_nothing() {
    let (a, b) = (node(), node());
    let receiver = bind(&b, 4000);
    let line = |number: u32| format!("{number:>60000}");
    let input: String = (0..1000).map(|number| line(number) + "\n").collect();
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(4000)])).feed(input);
    send.wait_for_stderr("waiting for");
    for number in 0..1000 {
        assert_same_bytes(&receive(&receiver).0, line(number).as_bytes());
    }
    send.finish().succeeds();
}

#[test]
fn timeout_is_the_deadline_of_the_datagrams() {
    let a = node();
    let dest = format!("{}:4000", random_loopback());
    let sent = run(&mut a.cli(&["send", &dest, "hello", "--timeout", "200ms"]));
    sent.exits(1).says(&["1 of 1 datagram", "expired", "hint:"]);

    let mut blocked = Process::spawn(&mut a.cli(&["send", &dest, "--timeout", "200ms"]));
    feed_for_ever(&mut blocked, b"y\n".repeat(1000));
    blocked.finish().exits(1).says(&["expired"]);
}

#[test]
fn reply_prints_the_answer_to_each_datagram() {
    let (a, b) = (node(), node());
    echo(&b, 7);
    let asked = run(&mut a.cli(&["send", &b.dest(7), "hello", "--reply"]));
    assert_eq!(asked.succeeds().text(), "hello\n");

    let lines = numbered_lines(100_000);
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(7), "--reply"])).feed(&*lines);
    assert_same_bytes(&send.finish().succeeds().stdout, &lines);
}

#[test]
fn unwanted_answers_do_not_deadlock_the_sender() {
    let (a, b) = (node(), node());
    echo(&b, 7);
    let more_than_all_queues = [&[b'y'; 65_535][..], b"\n"].concat().repeat(1000);
    let mut send = Process::spawn(&mut a.cli(&["send", &b.dest(7)])).feed(more_than_all_queues);
    assert_eq!(send.finish().succeeds().text(), "");
}

#[test]
fn missing_reply_is_a_failure_that_says_the_datagram_was_delivered() {
    let a = node();
    let _mute = bind(&a, 4000);
    let asked = run(&mut a.cli(&["send", &a.dest(4000), "hello", "--reply", "--timeout", "1s"]));
    asked
        .exits(1)
        .says(&["an answer", "1 datagram delivered, 0 answered"]);
}
