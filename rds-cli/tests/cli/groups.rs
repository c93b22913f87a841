//! Sending to many.

use std::io::Write;

use rds_sock::Group;
use serde_json::json;
use system_tests::{
    Process, Signal, assert_same_bytes, numbered_lines, run, wait_for_cluster, wait_until,
};

use crate::cluster::listing;
use crate::{bind, cluster, node, receive};

#[test]
fn every_member_gets_every_line_in_order() {
    let [a, b, c] = cluster();
    let recv = ["recv", "0", "--group", "news", "--count", "100000"];
    let members = [&a, &b, &c, &c].map(|node| node.listen(&recv));
    let lines = numbered_lines(100_000);
    let mut send = Process::spawn(&mut b.cli(&["send", "group/news"])).feed(&*lines);
    send.finish().succeeds();
    for mut member in members {
        let received = member.finish().succeeds();
        assert_same_bytes(&received.stdout, &lines);
        assert!(!received.stderr.contains("gap"), "{}", received.stderr);
    }
}

#[test]
fn group_is_listed_and_reached_by_name_or_mgid_and_json_says_which_it_was() {
    let [a, b] = cluster();
    let mgid = "news".parse::<Group>().unwrap().mgid();
    let mut recv = b.listen(&[
        "recv", "4000", "--group", "news", "--group", "ff12::7", "--count", "4", "--json",
    ]);
    let groups = listing(&a, &["groups"]);
    let expected = |place: usize, name, mgid: &str| {
        let mlid = groups[place]["mlid"].as_u64().unwrap();
        assert!((0xc000..0xffff).contains(&mlid));
        json!({"name": name, "mgid": mgid, "mlid": mlid, "members": [b.addr()], "senders": []})
    };
    assert_eq!(
        groups,
        [
            expected(0, Some("news"), &mgid.to_string()),
            expected(1, None, "ff12::7")
        ]
    );
    let table = run(&mut a.cli(&["groups"])).succeeds().text();
    assert!(table.contains(&format!("\nnews   {mgid}  0x")), "{table}");

    for dest in [
        "group/news",
        &format!("group/{mgid}"),
        "group/ff12::7",
        &b.dest(4000),
    ] {
        run(&mut a.cli(&["send", dest, "hi", "--from", "5000"])).succeeds();
    }
    let received = recv.finish().succeeds().json_lines();
    let through: Vec<_> = received.iter().map(|line| line["group"].as_str()).collect();
    assert_eq!(through, [Some("news"), Some("news"), Some("ff12::7"), None]);
    assert!(received.iter().all(|line| line["from"] == a.dest(5000)));
}

#[test]
fn empty_group_is_named_as_it_was_written() {
    let [_a, b] = cluster();
    for command in [
        &["send", "group/news", "hello"][..],
        &["bench", "stream", "group/news"],
    ] {
        run(&mut b.cli(command))
            .exits(1)
            .says(&["the group news is empty", "rds-cli groups"]);
    }
}

#[test]
fn exhausted_mlids_are_named() {
    let a = node();
    let mut holders = vec![bind(&a, 0)];
    for mlid in 0xc000..=0xfffe {
        let name = format!("g{mlid}");
        if let Err(rds_sock::Error::TooManyNames) = holders.last().unwrap().join_group(&name) {
            holders.push(bind(&a, 0));
            holders.last().unwrap().join_group(&name).unwrap();
        }
    }
    run(&mut a.cli(&["recv", "0", "--group", "one-more"]))
        .exits(1)
        .says(&["cannot join group/one-more", "MLIDs are exhausted"]);
    assert_eq!(listing(&a, &["groups"]).len(), 16_383);
}

#[test]
fn member_that_is_down_is_skipped_aloud_and_told_of_the_gap_while_the_others_get_everything() {
    let [a, b, mut c] = cluster();
    let mut live = b.listen(&["recv", "0", "--group", "news", "--count", "4"]);
    let away = ["recv", "0", "--group", "news", "--json", "--count", "2"];
    let mut plain = c.listen(&away);
    let mut with_events = c.listen(&[&away[..], &["--events"]].concat());
    let mut send = Process::spawn(&mut a.cli(&["send", "group/news"]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"1\n").unwrap();
    plain.wait_for_stdout("text");
    wait_until("the first is acknowledged", || {
        a.session_with(&c).queued_bytes == 0
    });

    c.daemon.kill();
    wait_for_cluster(&[&a, &b], &a);
    stdin.write_all(b"2\n").unwrap();
    let member = format!("{} in group/news: skipped", c.addr());
    send.wait_for_stderr(&format!("not delivered to {member}"));
    stdin.write_all(b"3\n").unwrap();
    live.wait_for_stdout("3\n");

    c.restart();
    wait_for_cluster(&[&a, &b, &c], &a);
    run(&mut a.cli(&["ping", &c.addr().to_string(), "-c", "1", "-W", "60s"])).succeeds();
    stdin.write_all(b"4\n").unwrap();
    drop(stdin);
    send.finish()
        .exits(1)
        .says(&[&format!("2 datagrams for {member}"), "hint: "]);
    assert_eq!(live.finish().succeeds().text(), "1\n2\n3\n4\n");

    let plain = plain.finish().succeeds().says(&["gap in group/news"]);
    let texts: Vec<_> = plain
        .json_lines()
        .iter()
        .map(|line| line["text"].clone())
        .collect();
    assert_eq!(texts, ["1", "4"]);
    let lines = with_events.finish().succeeds().json_lines();
    let gap = json!({"type": "gap", "group": "news", "host": a.addr()});
    assert!(lines[1..].contains(&gap), "{lines:?}");
    assert_eq!(lines.last().unwrap()["text"], "4");
}

#[test]
fn sender_says_which_member_it_waits_for() {
    let [a, b] = cluster();
    let mut member = b.listen(&["recv", "0", "--group", "news", "--count", "2"]);
    let mut send = Process::spawn(&mut a.cli(&["send", "group/news"]));
    let mut stdin = send.take_stdin();
    stdin.write_all(b"1\n").unwrap();
    member.wait_for_stdout("1\n");

    b.daemon.signal(Signal::STOP);
    stdin.write_all(b"2\n").unwrap();
    drop(stdin);
    send.wait_for_stderr(&format!("waiting for {} in group/news", b.addr()));
    b.daemon.signal(Signal::CONT);
    send.finish().succeeds();
    assert_eq!(member.finish().succeeds().text(), "1\n2\n");
}

#[test]
fn reply_prints_the_first_answer_to_each_line() {
    let [a, b] = cluster();
    let [near, far] = [&a, &b].map(|node| bind(node, 0));
    near.join_group("ask").unwrap();
    far.join_group("ask").unwrap();
    let mut send = Process::spawn(&mut a.cli(&["send", "group/ask", "--reply"])).feed("1\n2\n");
    for (member, answer) in [(&far, "far 1"), (&near, "near 1"), (&near, "near 2")] {
        let (_, asker) = receive(member);
        member.send_to(answer.as_bytes(), asker).unwrap();
        member.flush().unwrap();
    }
    assert_eq!(send.finish().succeeds().text(), "far 1\nnear 2\n");
}

#[test]
fn bench_streams_to_every_member() {
    let [a, b, c] = cluster();
    let _servers = [&b, &c].map(|node| node.listen(&["bench", "serve", "0", "--group", "bench"]));
    let args = [
        "bench",
        "stream",
        "group/bench",
        "--duration",
        "100ms",
        "--json",
    ];
    let messages = run(&mut a.cli(&args)).succeeds().json()["messages"]
        .as_u64()
        .unwrap();
    for node in [&b, &c] {
        // The two that open and close the run come on top.
        wait_until("the member has them all", || {
            node.status().sockets[0].datagrams_received == messages + 2
        });
    }
}
