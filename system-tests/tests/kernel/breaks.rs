//! The connection is broken under two streams.

use std::time::Instant;

use system_tests::{Direction, Filter, Lab, Node, run, wait_until};

use crate::case::{Case, Pair};
use crate::streams::BothWays;

const BREAKS: u64 = 20;

/// Calls `break_connection` with each round's number. It must return with the connection ended.
fn streams_survive(case: Case, break_connection: impl Fn(&Pair, u64)) {
    let lab = Lab::lock();
    let pair = case.connect(&lab);
    let node = &pair.node;
    let mut streams = BothWays::start(node, &pair.kernel);
    streams.advance(3);
    let connections = || node.status().sessions[0].connections;
    let (start, at_first) = (Instant::now(), connections());
    for round in 0..BREAKS {
        let before = connections();
        break_connection(&pair, round);
        streams.advance(3);
        assert!(connections() > before, "break {round} broke nothing");
    }

    let [resent, repeats] =
        ["linux_messages_resent", "linux_duplicates_dropped"].map(|name| node.counter(name));
    let (made, took) = (connections() - at_first, start.elapsed());
    let [sent, received] = streams.finish();
    println!(
        "{made} new connections in {took:.1?}; {sent} datagrams sent, {resent} of them again; \
         {received} received, and {repeats} repeats dropped"
    );
    assert!(resent > 0 && repeats > 0, "no break met data on its way");
}

over!(linux_tcp => streams_are_whole_after_twenty_resets);
fn streams_are_whole_after_twenty_resets(case: Case) {
    streams_survive(case, |Pair { node, kernel }, round| {
        // With one direction dark, one end has data that never arrived, and the other has data that
        // arrived unacknowledged. Both send theirs again, and only the first may be delivered.
        let outages = [None, Some(("input", "daddr")), Some(("output", "saddr"))];
        let _filter = outages[round as usize % 3].map(|(hook, field)| {
            let condition = format!("ip {field} {}", node.addr());
            let filter = Filter::lose_tcp(node.host(), hook, &condition);
            wait_until("segments are lost", || filter.packets_hit() >= 3);
            filter
        });
        let (ours, theirs) = (node.addr(), kernel.addr);
        let args = format!("--kill -Htn state established src {ours} dst {theirs}");
        let killed = run(node.host().command("ss").args(args.split(' '))).succeeds();
        assert_eq!(killed.text().lines().count(), 1, "{killed:?}");
    });
}

/// Loses the RC packets that go one way, until an end runs out of retries. Those for queue pair 1
/// pass, so that the other end is told.
fn darken(node: &Node, direction: Direction) -> Filter {
    Filter::lose_on_bridge(node.host(), direction, "@th,104,24 != 1")
}

/// Once is enough, since who made the first connection has no bearing on the others.
#[test]
#[ignore = "needs root"]
fn linux_roce_streams_are_whole_after_twenty_breaks() {
    streams_survive(Case::ROCE_DAEMON_FIRST, |Pair { node, kernel }, round| {
        let failed = node.counter("connections_failed");
        let wait_for_the_end = || {
            wait_until("the connection ends", || {
                node.counter("connections_failed") > failed
            });
        };
        match round {
            0 | 10 => {
                let _filter = darken(node, Direction::Arriving);
                wait_for_the_end();
            }
            5 | 15 => {
                let _filter = darken(node, Direction::Leaving);
                wait_for_the_end();
            }
            // The kernel hangs up.
            12 => {
                let replug = "rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0";
                kernel.guest.shell(replug);
                wait_for_the_end();
            }
            // The daemon hangs up.
            _ => {
                let _writer = kernel.write_to_unoffered_memory(node.addr());
                wait_for_the_end();
            }
        }
    });
}
