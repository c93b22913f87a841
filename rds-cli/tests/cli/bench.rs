use std::thread;

use serde_json::Value;
use system_tests::{Node, Process, Signal, run};

use crate::terminal::Terminal;
use crate::{bind, echo, node, receive};

fn start(from: &Node, mode: &str, dest: &str, size: &str) -> Process {
    let args = [
        "bench",
        mode,
        dest,
        "--size",
        size,
        "--duration",
        "100ms",
        "--json",
    ];
    Process::spawn(&mut from.cli(&args))
}

fn assert_adds_up(result: &Value, size: f64) {
    let number = |name: &str| {
        result[name]
            .as_f64()
            .unwrap_or_else(|| panic!("{name}: {result}"))
    };
    let is_close = |a: f64, b: f64| (a - b).abs() <= 1e-6 * b;
    assert_eq!(number("size"), size);
    assert!(
        number("messages") >= 1.0 && number("seconds") >= 0.1,
        "{result}"
    );
    assert!(is_close(
        number("messages_per_s"),
        number("messages") / number("seconds")
    ));
    assert!(is_close(
        number("bytes_per_s"),
        number("messages_per_s") * size
    ));
}

#[test]
fn one_server_measures_every_size_in_turn() {
    let (a, b) = (node(), node());
    let mut server = b.listen(&["bench", "serve", "4000"]);
    for (size, bytes) in [("0", 0.0), ("3", 3.0), ("64", 64.0), ("1MiB", 1_048_576.0)] {
        assert_adds_up(
            &start(&a, "stream", &b.dest(4000), size)
                .finish()
                .succeeds()
                .json(),
            bytes,
        );

        let result = start(&a, "pingpong", &b.dest(4000), size)
            .finish()
            .succeeds()
            .json();
        assert_adds_up(&result, bytes);
        let rtt = ["min", "p50", "p99", "p999", "max"].map(|name| result["rtt_us"][name].as_f64());
        assert!(rtt[0] > Some(0.0) && rtt.is_sorted(), "{result}");
        let buckets = result["histogram"].as_array().unwrap();
        let counts = buckets.iter().map(|bucket| bucket["count"].as_u64());
        assert_eq!(counts.sum::<Option<u64>>(), result["messages"].as_u64());
        assert!(
            buckets[buckets.len() - 1]["to_us"].as_f64() > rtt[4],
            "{result}"
        );
        assert!(buckets[0]["from_us"].as_f64() <= rtt[1], "{result}");
    }
    server.stop(Signal::TERM).succeeds();
}

#[test]
fn clients_are_served_together_and_after_one_dies() {
    let (a, b) = (node(), node());
    let _server = b.listen(&["bench", "serve", "4000"]);
    let dest = b.dest(4000);
    let mut doomed = Process::spawn(&mut a.cli(&["bench", "pingpong", &dest, "--duration", "1m"]));
    doomed.wait_until("running", |_| {
        b.info()["sockets"][0]["datagrams_received"].as_u64() > Some(9)
    });

    let together = [&a, &a, &b].map(|from| start(from, "stream", &dest, "100"));
    for mut client in together {
        assert_adds_up(&client.finish().succeeds().json(), 100.0);
    }
    doomed.stop(Signal::KILL);
    let text = run(&mut a.cli(&["bench", "stream", &dest, "--duration", "100ms"]))
        .succeeds()
        .text();
    assert!(text.contains(" datagrams/s of 64 B, "), "{text}");
}

/// Runs a client through a relay that passes its second payload through `tamper`.
fn run_tampered(mode: &str, tamper: fn(Vec<u8>) -> Option<Vec<u8>>) -> system_tests::Finished {
    let a = node();
    let _server = a.listen(&["bench", "serve", "4000"]);
    let (front, back, server) = (bind(&a, 4001), bind(&a, 0), a.dest(4000));
    let echoes = mode == "pingpong";
    thread::spawn(move || {
        let mut buffer = [0; 256];
        for index in 0.. {
            let Ok((len, client)) = front.recv_from(&mut buffer) else {
                return;
            };
            let datagram = buffer[..len].to_vec();
            let is_answered = echoes || datagram.starts_with(b"rdsbench");
            if let Some(datagram) = if index == 2 {
                tamper(datagram)
            } else {
                Some(datagram)
            } {
                back.send_to(&datagram, &*server).unwrap();
            }
            if is_answered {
                front.send_to(&receive(&back).0, client).unwrap();
            }
        }
    });
    start(&a, mode, &a.dest(4001), "64").finish()
}

#[test]
fn damaged_or_lost_datagram_fails_the_run() {
    let damage = |mut datagram: Vec<u8>| {
        datagram[40] ^= 1;
        Some(datagram)
    };
    run_tampered("stream", Some).succeeds();
    run_tampered("stream", damage)
        .exits(1)
        .says(&["found 1 damaged"]);
    run_tampered("stream", |_| None)
        .exits(1)
        .says(&["did not arrive as it was sent"]);
    run_tampered("pingpong", damage)
        .exits(1)
        .says(&["echo 1 is not what was sent"]);
}

#[test]
fn missing_or_foreign_server_is_named() {
    let a = node();
    let dest = a.dest(4000);
    start(&a, "stream", &dest, "64")
        .finish()
        .exits(1)
        .says(&["refused", "bench serve 4000"]);
    echo(&a, 4000);
    start(&a, "stream", &dest, "64")
        .finish()
        .exits(1)
        .says(&["not as a benchmark server"]);
}

#[test]
fn progress_shows_only_to_a_person_and_a_histogram_follows() {
    let a = node();
    let _server = a.listen(&["bench", "serve", "4000"]);
    let dest = a.dest(4000);
    let bench = |mode, duration| a.cli(&["bench", mode, &dest, "--duration", duration]);
    let mut piped = Process::spawn(&mut bench("pingpong", "500ms"));
    let mut as_json = Terminal::run(bench("pingpong", "500ms").arg("--json"));
    for mode in ["pingpong", "stream"] {
        Terminal::run(&bench(mode, "1m")).wait_for(" sent, ");
    }

    assert_eq!(as_json.exit_code(), Some(0));
    assert!(as_json.shown().starts_with('{'));
    let piped = piped.finish().succeeds();
    assert_eq!(piped.stderr, "");
    assert!(piped.text().contains("  100.000%  "), "{piped:?}");
}
