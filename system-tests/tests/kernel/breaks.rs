//! The TCP connection is reset under two streams.

use system_tests::{Family, Filter, Lab, Node, Side, run, wait_until};

use crate::streams::{FromKernel, ToKernel};

const BREAKS: usize = 20;

/// Aborts the node's connection with the guest, which gets a reset.
fn reset_connection(node: &Node) {
    let (ours, theirs) = (node.addr(), Lab::guest_addr(node));
    let args = format!("--kill -Htn state established src {ours} dst {theirs}");
    let killed = run(node.host().command("ss").args(args.split(' '))).succeeds();
    assert_eq!(killed.text().lines().count(), 1, "{killed:?}");
}

from_both_sides!(streams_are_whole_after_twenty_resets);
fn streams_are_whole_after_twenty_resets(side: Side) {
    let lab = Lab::lock();
    let node = lab.start_node(Family::V4, side);
    let (mut outward, inward) = (ToKernel::start(&lab, &node), FromKernel::start(&lab, &node));

    // With one direction dark, one end has data that never arrived, and the other has data that
    // arrived unacknowledged. Both send theirs again, and only the first may be delivered.
    let outages = [
        None,
        Some(("input", format!("ip daddr {}", node.addr()))),
        Some(("output", format!("ip saddr {}", node.addr()))),
    ];
    for outage in outages.iter().cycle().take(BREAKS) {
        outward.advance(3);
        inward.advance(3);
        let _filter = outage.as_ref().map(|(hook, condition)| {
            let filter = Filter::lose_tcp(node.host(), hook, condition);
            wait_until("segments are lost", || filter.packets_hit() >= 3);
            filter
        });
        reset_connection(&node);
    }
    outward.advance(3);
    inward.advance(3);

    let connections = node.status().sessions[0].connections;
    assert!(connections > BREAKS as u64, "{connections} connections");
    let (sent, received) = (outward.finish(), inward.finish());
    println!("{connections} connections, {sent} datagrams sent, {received} received");
}
