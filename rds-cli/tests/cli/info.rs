use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};
use system_tests::{Process, run};

use crate::{binaries, node};

fn keys(object: &Value) -> String {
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
        "addr counters hidden_sockets incarnation keys port sessions sockets store_capacity_bytes \
         store_used_bytes users version"
    );
    assert_eq!(
        (&info["addr"], &info["port"]),
        (&json!(b.addr()), &json!(16385))
    );

    let topic = |name| run(&mut b.cli(&["info", name, "--json"])).succeeds().json();
    let socket = &topic("sockets")[0];
    assert_eq!(
        keys(socket),
        "datagrams_received datagrams_sent pid port process receive_queue_bytes \
         send_queue_bytes state uid"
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
        "connections key last_error mtu peer queued_bytes received_bytes retransmissions rtt_us \
         sent_bytes state transport window_bytes"
    );
    assert_eq!(
        (&session["peer"], &session["state"]),
        (&json!(a.addr()), &json!("up"))
    );

    let user = &topic("users")[0];
    assert_eq!(
        keys(user),
        "memory_bytes memory_quota_bytes queue_quota_bytes receiving_bytes sending_bytes \
         socket_quota sockets uid waiting"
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
    assert!(show(&["info", "users"]).starts_with("UID  "));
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
