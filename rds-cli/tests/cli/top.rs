use system_tests::{Node, Process, Signal, run};

use crate::info::keys;
use crate::terminal::Terminal;
use crate::{assert_reaches, cli, deliver, node};

const LEAVES_SCREEN: &str = "\x1b[?1049l\x1b[?25h";
const CYAN: &str = "38;5;6";

/// Has the whole screen sent again, and not only the letters that changed.
const REDRAW: &str = "\x0c";

fn top(node: &Node) -> Terminal {
    let mut top = Terminal::run(&node.cli(&["top", "--interval", "100ms"]));
    top.wait_for("quit");
    top
}

#[track_caller]
fn assert_leaves_no_trace(mut top: Terminal) {
    assert_eq!(top.exit_code(), Some(0));
    assert!(top.is_cooked() && top.shown().ends_with(LEAVES_SCREEN));
}

#[test]
fn view_follows_keys_and_outlives_its_daemon() {
    let (mut a, b) = (node(), node());
    assert_reaches(&a, &b);
    let _recv = a.listen(&["recv", "4000"]);
    let mut top = top(&a);
    assert!(!top.is_cooked());
    let shown = top.shown();
    for word in [&b.addr().to_string(), "4000", "rds-cli", CYAN] {
        assert!(shown.contains(word), "no {word:?} in {shown:?}");
    }

    a.daemon.kill();
    top.wait_for("DAEMON");
    top.press(&format!("\t{REDRAW}"));
    top.wait_for("unread,");

    a.restart();
    let _newcomer = a.listen(&["recv", "23456"]);
    system_tests::wait_until("the new socket shows", || {
        top.press(REDRAW);
        top.shown().contains("23456")
    });

    a.daemon.signal(Signal::STOP);
    top.wait_for("paused");
    top.press("q");
    assert_leaves_no_trace(top);
}

#[test]
fn every_way_out_restores_the_terminal() {
    let a = node();
    for signal in [Signal::TERM, Signal::HUP, Signal::INT] {
        let top = top(&a);
        top.signal(signal);
        assert_leaves_no_trace(top);
    }

    let mut suspended = top(&a);
    suspended.press("\x1a");
    suspended.wait_for(LEAVES_SCREEN);
    system_tests::wait_until("it draws again", || {
        suspended.signal(Signal::CONT);
        suspended.shown().matches("quit").count() == 2
    });
    suspended.press("\x03");
    assert_leaves_no_trace(suspended);

    let mut abandoned = top(&a);
    abandoned.hang_up();
    assert!(matches!(abandoned.exit_code(), Some(0 | 1)));
}

#[test]
fn no_color_leaves_bold_and_takes_colour() {
    let a = node();
    let mut top = Terminal::run(
        a.cli(&["top", "-i", "100ms", "-c", "1"])
            .env("NO_COLOR", "1"),
    );
    assert_eq!(top.exit_code(), Some(0));
    let shown = top.shown();
    assert!(
        shown.contains("\x1b[1mrdsd") && !shown.contains("38;5;"),
        "{shown:?}"
    );
    // A colour that is merely emptied reads as a reset, which ends bold and reverse as well.
    assert!(!shown.contains("\x1b[;m"), "{shown:?}");
}

#[test]
fn it_needs_a_terminal_and_a_daemon_to_start() {
    run(&mut cli(&["top"]))
        .exits(2)
        .says(&["needs a terminal", "--json"]);
    run(&mut cli(&["top", "--json", "-i", "1ms"]))
        .exits(2)
        .says(&["100ms"]);
    let mut top = Terminal::run(&cli(&["top"]));
    assert_eq!(top.exit_code(), Some(1));
    assert!(top.is_cooked() && top.shown().contains("/nonexistent/rds.sock"));
}

#[test]
fn json_rates_add_up_to_what_was_sent_and_go_on_after_a_restart() {
    let (mut a, b) = (node(), node());
    assert_reaches(&a, &b);
    let _recv = a.listen(&["recv", "4000"]);
    let mut top = Process::spawn(&mut a.cli(&["--json", "top", "-i", "100ms", "--sort", "port"]));
    top.wait_for_stdout("\n");
    deliver(&a, &[b"one", b"two", b"three"]);
    top.wait_for_stdout(r#""datagrams_received":3"#);

    a.daemon.kill();
    top.wait_for_stderr("waiting for the daemon");
    let before = top.stdout().len();
    a.restart();
    top.wait_until("a line", |top| top.stdout().len() > before);

    let lines = top.stop(Signal::INT).succeeds().json_lines();
    let received = lines.iter().filter_map(|line| {
        let sockets = line["sockets"].as_array()?;
        let socket = sockets.iter().find(|socket| socket["port"] == 4000)?;
        Some(socket["rates"]["datagrams_received_per_s"].as_f64()? * line["seconds"].as_f64()?)
    });
    assert_eq!(received.sum::<f64>().round(), 3.0);

    let line = &lines[0];
    let fields = [
        line,
        &line["rates"],
        &line["sessions"][0]["rates"],
        &line["sockets"][0]["rates"],
    ];
    assert_eq!(
        fields.map(keys),
        [
            "addr hidden_sockets rates seconds sessions sockets uptime_seconds",
            "datagrams_failed_per_s datagrams_received_per_s datagrams_sent_per_s drops_per_s \
             received_bytes_per_s retransmissions_per_s sent_bytes_per_s",
            "received_bytes_per_s retransmissions_per_s sent_bytes_per_s",
            "datagrams_received_per_s datagrams_sent_per_s received_bytes_per_s sent_bytes_per_s",
        ]
    );
}
