use std::net::UdpSocket;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};
use system_tests::{Node, Process, random_loopback, run, wait_until};

use crate::terminal::Terminal;
use crate::{assert_reaches, binaries, bind, cli, node};

pub fn keys(object: &Value) -> String {
    let keys: Vec<_> = object
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect();
    keys.join(" ")
}

#[test]
fn json_has_the_documented_fields() {
    let (a, b) = (node(), node());
    let mut recv = b.listen(&["recv", "4000"]);
    run(&mut a.cli(&["send", &b.dest(4000), "hello"])).succeeds();
    recv.wait_for_stdout("hello");

    let info = b.info();
    assert_eq!(
        keys(&info),
        "addr cluster counters hidden_sockets incarnation keys master missing_seeds port sessions sockets \
         store_capacity_bytes store_used_bytes uptime_seconds users version why_masterless"
    );
    assert_eq!(
        (&info["addr"], &info["port"]),
        (&json!(b.addr()), &json!(16385))
    );

    let topic = |name| run(&mut b.cli(&["info", name, "--json"])).succeeds().json();
    let socket = &topic("sockets")[0];
    assert_eq!(
        keys(socket),
        "datagrams_received datagrams_sent id pid port process receive_buffer_bytes \
         receive_queue_bytes received_bytes send_queue_bytes sent_bytes state uid user"
    );
    assert_eq!(
        (&socket["port"], &socket["pid"]),
        (&json!(4000), &json!(recv.pid()))
    );
    assert_eq!(
        (&socket["datagrams_received"], &socket["state"]),
        (&json!(1), &json!("open"))
    );

    let session = &topic("sessions")[0];
    assert_eq!(
        keys(session),
        "connections held_ports key last_error mtu path peer queued_bytes received_bytes \
         retransmissions rtt_us sent_bytes state transport window_bytes"
    );
    assert_eq!(
        session["path"],
        json!({"local": b.addr(), "remote": a.addr(), "alternate": false})
    );
    assert_eq!(
        (&session["peer"], &session["state"]),
        (&json!(a.addr()), &json!("up"))
    );

    let user = &topic("users")[0];
    assert_eq!(
        keys(user),
        "memory_bytes memory_quota_bytes queue_quota_bytes receiving_bytes sending_bytes \
         socket_quota sockets uid user waiting"
    );
    assert_eq!(
        (&user["uid"], &user["socket_quota"]),
        (&socket["uid"], &Value::Null)
    );

    let counters = topic("counters");
    assert_eq!(keys(&counters), keys(&info["counters"]));
    assert!(
        counters
            .as_object()
            .unwrap()
            .values()
            .any(|value| value.as_u64() > Some(0))
    );
}

#[test]
fn text_has_a_table_for_each_topic_or_says_why_not() {
    let (a, b) = (node(), node());
    let show = |args| run(&mut b.cli(args)).succeeds().text();
    assert_eq!(show(&["info", "sockets"]), "No port is bound.\n");
    assert!(show(&["info", "sessions"]).starts_with("No session"));
    assert!(show(&["info", "users"]).starts_with("USER  "));
    assert!(show(&["info", "counters"]).starts_with("COUNTER  "));

    let _recv = b.listen(&["recv", "4000"]);
    run(&mut a.cli(&["send", &b.dest(4000), "hello"])).succeeds();
    let overview = show(&["info"]);
    for part in [
        &format!("on {}", b.addr()),
        "\n4000  open  ",
        &format!("\n{}  up     udp        unauthenticated  ", a.addr()),
    ] {
        assert!(overview.contains(part), "no {part:?} in {overview}");
    }
}

#[test]
fn name_of_a_process_cannot_steer_the_terminal() {
    let a = node();
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("odd\x1b[2J\tname");
    symlink(binaries().cli, &program).unwrap();
    let mut recv = Process::spawn(
        Command::new(program)
            .args(["recv", "4000"])
            .env("RDS_SOCKET", a.socket()),
    );
    recv.wait_for_stderr("listening on");

    let table = run(&mut a.cli(&["info", "sockets"])).succeeds().text();
    assert!(table.ends_with("odd\\x1b[2J\\x09name\n"), "{table:?}");
    assert_eq!(a.info()["sockets"][0]["process"], "odd\x1b[2J\tname");
}

#[test]
fn filters_narrow_a_topic_or_say_why_nothing_is_left() {
    let (a, b) = (node(), node());
    let recv = a.listen(&["recv", "4000"]);
    let _sockets = [4001, 5000].map(|port| bind(&a, port));
    let pid = recv.pid().to_string();
    let id = |option| run(Command::new("id").arg(option)).text().trim().to_owned();
    let user = Some(id("-un"))
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| id("-u"));
    let info = |args: &[&str]| run(a.cli(&["info"]).args(args)).succeeds();
    let rows = |field: &str, args: &[&str]| {
        let rows = info(&[args, &["--json"]].concat()).json();
        Value::from_iter(
            rows.as_array()
                .unwrap()
                .iter()
                .map(|row| row[field].clone()),
        )
    };
    for (args, ports) in [
        (&["--port", "4000-4999"][..], &[4000, 4001][..]),
        (&["sockets", "--port", "4001,5000"], &[4001, 5000]),
        (&["--pid", &pid], &[4000]),
        (&["--pid", &pid, "--port", "5000"], &[]),
        (&["--user", &user, "--state", "OPEN"], &[4000, 4001, 5000]),
        (&["--user", "4000000"], &[]),
        (&["--state", "congested"], &[]),
    ] {
        assert_eq!(rows("port", args), json!(ports), "{args:?}");
    }
    assert_eq!(
        info(&["--port", "9"]).text(),
        "No match for --port among 3 sockets: `rds-cli info sockets` lists them all.\n"
    );

    assert_reaches(&a, &b);
    assert_eq!(
        rows("peer", &["--peer", "127.0.0.0/8", "--state", "up"]),
        json!([b.addr()])
    );
    assert_eq!(rows("peer", &["--peer", "::1"]), json!([]));
    info(&["--state", "down", "--json"]).says(&["No match for --state down among 1 session"]);
    assert_eq!(
        info(&["--name", "Datagrams-A", "--nonzero", "--json"]).json(),
        json!({"datagrams_accepted": 1})
    );
}

#[test]
fn filter_that_does_not_fit_is_wrong_usage() {
    for (args, complaint) in [
        (
            &["sessions", "--port", "1"][..],
            "--port does not apply to sessions",
        ),
        (
            &["sockets", "--state", "down"],
            "--state down does not apply to sockets",
        ),
        (
            &["--pid", "1", "--nonzero"],
            "--nonzero does not apply to sockets",
        ),
        (&["--port", "5-4"], "rising range"),
        (&["--user", "no such name"], "no such user"),
    ] {
        run(cli(&["info"]).args(args)).exits(2).says(&[complaint]);
    }
}

#[test]
fn every_drop_has_its_reason_and_the_commonest_is_first() {
    let a = Node::on_loopback(&binaries(), random_loopback(), &["--peer", "127.0.0.9=tcp"]);
    let stray = UdpSocket::bind("127.0.0.1:0").unwrap();
    stray.send_to(b"?", (a.addr(), 16385)).unwrap();
    wait_until("it is dropped", || a.counter("dropped_malformed") == 1);
    let table = run(&mut a.cli(&["info", "drops"])).succeeds().text();
    assert!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .starts_with("dropped_malformed "),
        "{table}"
    );
    assert!(
        table.contains("tcp_bad_tags") && !table.contains(" -\n"),
        "{table}"
    );
    let counted = run(&mut a.cli(&["info", "drops", "--nonzero", "--json"])).json();
    assert_eq!(counted, json!({"dropped_malformed": 1}));
}

#[test]
fn tables_keep_to_the_terminal_unless_told_to_be_wide() {
    let (a, b) = (node(), node());
    let _recv = a.listen(&["recv", "4000"]);
    assert_reaches(&a, &b);
    let widest = |args: &[&str]| {
        let mut info = Terminal::run(&a.cli(args));
        assert_eq!(info.exit_code(), Some(0));
        info.shown()
            .lines()
            .map(|line| line.chars().count())
            .max()
            .unwrap()
    };
    assert!(widest(&["info"]) <= 80 && widest(&["info", "drops"]) <= 80);
    assert!(widest(&["info", "--wide"]) > 80);
}

#[test]
fn every_counter_has_its_meaning() {
    let rules = ["--peer", "10.1.0.0/16=tcp", "--peer", "10.2.0.0/16=roce"];
    let a = system_tests::Node::on_loopback(
        &crate::binaries(),
        system_tests::random_loopback(),
        &rules,
    );
    let table = run(&mut a.cli(&["info", "counters"])).succeeds().text();
    let unexplained = Vec::from_iter(table.lines().filter(|line| line.ends_with(" -")));
    assert!(
        table.contains("MEANING") && unexplained.is_empty(),
        "{unexplained:#?}"
    );
}
