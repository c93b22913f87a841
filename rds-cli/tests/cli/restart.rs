//! Commands outlive their daemon.

use std::io::Write;
use std::time::{Duration, Instant};

use system_tests::{Finished, Node, Process, Signal, run};

use crate::node;

const WAITING: &str = "waiting for the daemon";

/// Far below the linger time, for which a careless exit would wait.
const PROMPTLY: Duration = Duration::from_secs(15);

/// Keeps the daemon away until each of `commands` has said that it waits.
fn restart_under(node: &mut Node, signal: Signal, commands: &mut [&mut Process]) {
    node.daemon.stop(signal);
    for command in commands {
        command.wait_for_stderr(WAITING);
    }
    node.restart();
}

#[track_caller]
fn waited_once(finished: Finished) -> Finished {
    assert_eq!(finished.stderr.matches(WAITING).count(), 1, "{finished:?}");
    finished.succeeds()
}

#[test]
fn send_and_recv_ride_through_a_restart() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut a = node();
        let mut recv = a.listen(&["recv", "4000", "--count", "2"]);
        let mut send = Process::spawn(&mut a.cli(&["send", &a.dest(4000)]));
        let mut input = send.take_stdin();
        writeln!(input, "before").unwrap();
        recv.wait_for_stdout("before");
        restart_under(&mut a, signal, &mut [&mut recv, &mut send]);
        writeln!(input, "after").unwrap();
        drop(input);
        waited_once(send.finish());
        assert_eq!(waited_once(recv.finish()).text(), "before\nafter\n");
    }
}

#[test]
fn ping_rides_through_a_restart() {
    let (mut a, b) = (node(), node());
    let mut ping = Process::spawn(&mut a.cli(&["ping", &b.addr().to_string(), "-i", "10ms"]));
    ping.wait_for_stdout("answer 1 ");
    restart_under(&mut a, Signal::KILL, &mut [&mut ping]);
    let answered = ping.stdout().split(|&byte| byte == b'\n').count();
    ping.wait_for_stdout(&format!("answer {} ", answered + 2));
    waited_once(ping.stop(Signal::INT));
}

/// Returns once its run is under way.
fn start_bench(node: &Node, mode: &str, duration: &str) -> Process {
    let mut client =
        Process::spawn(&mut node.cli(&["bench", mode, &node.dest(4000), "--duration", duration]));
    client.wait_until("running", |_| {
        node.status().sockets[0].datagrams_received > 9
    });
    client
}

#[test]
fn bench_rides_through_a_restart() {
    for mode in ["stream", "pingpong"] {
        let mut a = node();
        let mut server = a.listen(&["bench", "serve", "4000"]);
        let mut client = start_bench(&a, mode, "2s");
        restart_under(&mut a, Signal::KILL, &mut [&mut client, &mut server]);
        waited_once(client.finish());
        waited_once(server.stop(Signal::TERM));
    }
}

#[test]
fn timeout_ends_a_command_while_the_daemon_is_away() {
    let mut a = node();
    let mut recv = a.listen(&["recv", "4000", "--count", "9", "--timeout", "6s"]);
    let host = a.addr().to_string();
    let mut ping =
        Process::spawn(&mut a.cli(&["ping", &host, "-c", "9999", "-i", "100ms", "-W", "3s"]));
    let mut send = Process::spawn(&mut a.cli(&["send", &a.dest(4000), "--timeout", "3s"]));
    let mut input = send.take_stdin();
    writeln!(input, "delivered").unwrap();
    recv.wait_for_stdout("delivered");
    ping.wait_for_stdout("answer 1 ");

    // A line that no daemon ever takes from the ring, which is when closing waits.
    a.daemon.signal(Signal::STOP);
    writeln!(input, "stranded").unwrap();
    send.wait_for_stderr("waiting for");
    a.daemon.kill();
    let start = Instant::now();
    for command in [&mut recv, &mut ping, &mut send] {
        command
            .finish()
            .exits(1)
            .says(&[WAITING, "has not come back", "hint: start `rdsd`"]);
    }
    assert!(start.elapsed() < PROMPTLY);
}

#[test]
fn interrupt_ends_a_command_while_the_daemon_is_away() {
    let mut a = node();
    let server = a.listen(&["bench", "serve", "4000"]);
    let client = start_bench(&a, "stream", "1h");
    let recv = a.listen(&["recv", "4001"]);
    let mut ping = Process::spawn(&mut a.cli(&["ping", &a.addr().to_string(), "-i", "1ms"]));
    ping.wait_for_stdout("answer 1 ");
    a.daemon.kill();
    for (mut command, status) in [(server, 0), (client, 1), (recv, 0), (ping, 0)] {
        command.wait_for_stderr(WAITING);
        let start = Instant::now();
        command.stop(Signal::INT).exits(status);
        assert!(start.elapsed() < PROMPTLY);
    }
}

#[test]
fn port_taken_after_the_daemon_lost_its_state_is_named_with_its_new_owner() {
    let mut a = node();
    let mut former = a.listen(&["recv", "4000"]);
    a.daemon.kill();
    former.wait_for_stderr(WAITING);
    former.signal(Signal::STOP);
    std::fs::remove_dir_all(a.state_dir()).unwrap();
    a.restart();
    let mut owner = a.listen(&["recv", "4000", "--count", "1"]);
    former.stop(Signal::CONT).exits(1).says(&[
        "lost its state",
        &format!("pid {}", owner.pid()),
        "hint: ",
    ]);
    run(&mut a.cli(&["send", &a.dest(4000), "hello"])).succeeds();
    owner.finish().succeeds();
}
