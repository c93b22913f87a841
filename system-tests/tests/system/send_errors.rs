//! When its own host refuses its packets, the daemon neither dies nor spins.

use std::thread;
use std::time::{Duration, Instant};

use system_tests::{Family, Filter, Host, Network, Sizes, Stream, wait_until};

/// `impair` makes the host's sends fail, and returns what puts that right.
fn stream_outlasts<Repair: FnOnce()>(impair: impl FnOnce(Host) -> Repair) {
    let mut network = Network::new(Family::V4);
    let [a, b] = network.start_nodes();
    let streams = [(&a, &b), (&b, &a)].map(|(from, to)| Stream::start(from, to, Sizes::UpTo(5000)));
    streams.iter().for_each(|stream| _ = stream.advance(1000));

    // Long enough for both: an open connection that retries, and then calls that fail.
    let repair = impair(a.host().clone());
    let (start, before) = (Instant::now(), a.daemon.usage());
    let failures = a.counter("connections_failed");
    wait_until("the connection is given up", || {
        thread::sleep(Duration::from_millis(250));
        a.counter("connections_failed") > failures
    });
    thread::sleep(Duration::from_secs(1));
    let (elapsed, after) = (start.elapsed(), a.daemon.usage());
    let (cpu, wake_ups) = (after.cpu - before.cpu, after.wake_ups - before.wake_ups);
    let errors = a.counter("unsent_socket_error");

    let repaired = Instant::now();
    repair();
    streams
        .iter()
        .for_each(|stream| _ = stream.wait_for_fresh_datagram());
    println!(
        "{errors} packets refused in {elapsed:.1?}, with {cpu:?} of CPU and {wake_ups} wake-ups; \
         both streams moved {:.0?} after the repair",
        repaired.elapsed()
    );
    assert!(errors > 0);
    assert!(cpu < elapsed / 10 && wake_ups < 500 * elapsed.as_secs());
    assert!(
        streams
            .map(Stream::finish)
            .iter()
            .all(|&count| count > 1000)
    );
}

fn stream_outlasts_firewall(verdict: &str) {
    stream_outlasts(|host| {
        let filter = Filter::forbid_output(&host, verdict);
        move || drop(filter)
    });
}

#[test]
#[ignore = "needs root"]
fn stream_resumes_after_a_firewall_dropped_the_output() {
    stream_outlasts_firewall("drop");
}

#[test]
#[ignore = "needs root"]
fn stream_resumes_after_a_firewall_rejected_the_output() {
    stream_outlasts_firewall("reject");
}

#[test]
#[ignore = "needs root"]
fn stream_resumes_after_the_route_was_removed() {
    stream_outlasts(|host| {
        let route = host.ip("route show");
        host.ip(&format!("route delete {route}"));
        move || drop(host.ip(&format!("route add {route}")))
    });
}

#[test]
#[ignore = "needs root"]
fn stream_resumes_after_the_address_was_removed() {
    stream_outlasts(|host| {
        host.ip(&format!("-4 address flush dev {}", Host::INTERFACE));
        move || host.add_address()
    });
}
