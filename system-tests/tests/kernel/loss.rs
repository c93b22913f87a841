//! RoCE on a network that loses packets.

use std::time::Instant;

use system_tests::{Direction, Family, Filter, Lab};

use crate::case::{Case, Pair};
use crate::delivery::SIZES;
use crate::streams::BothWays;

const PERCENT: u64 = 2;
const DATAGRAMS: u64 = 200;
/// What a packet carries on the lab's links.
const MTU: usize = 1024;

over!(linux_roce => datagrams_and_streams_are_whole_under_two_percent_loss);
fn datagrams_and_streams_are_whole_under_two_percent_loss(case: Case) {
    let lab = Lab::lock();
    let Pair { node, kernel } = case.start(&lab, Family::V4);
    let condition = format!("numgen random mod 100 < {PERCENT}");
    let filters = [Direction::Arriving, Direction::Leaving]
        .map(|direction| Filter::lose_on_bridge(node.host(), direction, &condition));

    let (bytes, start) = (SIZES.iter().sum::<usize>(), Instant::now());
    kernel.exchange(&node.bind(), case.turn, &SIZES);
    println!("{bytes} bytes each way in {:.1?}", start.elapsed());
    for filter in &filters {
        assert!(
            filter.packets_seen() as usize > bytes / MTU,
            "it saw batches"
        );
    }

    let start = Instant::now();
    let mut streams = BothWays::start(&node, &kernel);
    streams.advance(DATAGRAMS);
    let [sent, received] = streams.finish();
    let connections = node.status().sessions[0].connections;
    println!(
        "{sent} datagrams sent and {received} received in {:.1?}; {connections} connections",
        start.elapsed()
    );
    for filter in &filters {
        let (lost, seen) = (filter.packets_hit(), filter.packets_seen());
        println!("{lost} of {seen} packets lost");
        assert!(lost * 100 > seen * PERCENT / 2);
    }
}
