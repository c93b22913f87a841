use serde_json::json;
use system_tests::{Process, Signal, random_loopback, run};

use crate::node;

#[test]
fn remote_daemon_answers_each_ping() {
    let (a, b) = (node(), node());
    let host = b.addr().to_string();
    let args = ["ping", &host, "-c", "3", "-i", "1ms", "-W", "1m", "--json"];
    let lines = run(&mut a.cli(&args)).succeeds().json_lines();

    let (summary, answers) = lines.split_last().unwrap();
    assert_eq!(answers.len(), 3);
    let (min, max) = (
        summary["rtt_us"]["min"].as_f64(),
        summary["rtt_us"]["max"].as_f64(),
    );
    assert!(min > Some(0.0) && (min..=max).contains(&summary["rtt_us"]["mean"].as_f64()));
    for (seq, answer) in (1..).zip(answers) {
        let rtt = answer["rtt_us"].as_f64();
        assert_eq!(
            *answer,
            json!({"type": "answer", "host": host, "seq": seq, "rtt_us": rtt})
        );
        assert!((min..=max).contains(&rtt));
    }
    assert_eq!(
        (&summary["sent"], &summary["answered"]),
        (&json!(3), &json!(3))
    );
}

#[test]
fn interrupt_still_gives_the_summary() {
    let a = node();
    let host = a.addr().to_string();
    let mut ping = Process::spawn(&mut a.cli(&["ping", &host, "-i", "1h"]));
    ping.wait_for_stdout(&format!("answer 1 from {host} in "));
    let printed = ping.stop(Signal::INT).succeeds().text();
    assert!(
        printed.contains(&format!("{host} answered 1 of 1 ping: min ")),
        "{printed}"
    );
}

#[test]
fn silent_host_is_a_failure() {
    let a = node();
    let host = random_loopback().to_string();
    let args = [
        "ping", &host, "-c", "2", "-i", "1ms", "-W", "100ms", "--json",
    ];
    let pinged = run(&mut a.cli(&args))
        .exits(1)
        .says(&["no answer from", "firewall"]);
    assert_eq!(
        pinged.json(),
        json!({"type": "summary", "host": host, "sent": 2, "answered": 0, "rtt_us": null})
    );
}

#[test]
fn endless_ping_says_when_the_host_is_silent() {
    let a = node();
    let host = random_loopback().to_string();
    let mut ping = Process::spawn(&mut a.cli(&["ping", &host, "-i", "1h", "-W", "50ms"]));
    ping.wait_for_stderr("no answer in 50ms");
    ping.stop(Signal::INT).exits(1);
}
