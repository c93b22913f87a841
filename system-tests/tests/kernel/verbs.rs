//! A daemon in a guest, on its Soft-RoCE device, with each kind of peer.

use system_tests::{Family, GuestNode, Lab, Side, Stack, Station, Turn};

use crate::delivery::SIZES;
use crate::streams::{BothWays, PAUSE, SIZE};

const DATAGRAMS: u64 = 100;

fn streams_between_guests(a: &Station, b: &Station) {
    let mut streams = [a.stream_to(b, SIZE, PAUSE), b.stream_to(a, SIZE, PAUSE)];
    for [_, receiver] in &mut streams {
        receiver.reach("received", DATAGRAMS);
    }
    for [sender, receiver] in &mut streams {
        assert_eq!(sender.finish(), receiver.finish());
    }
}

/// A session recovers from these, so whole streams do not rule them out.
fn assert_no_protocol_errors(node: &GuestNode) {
    let info = node.info();
    assert_eq!(info["counters"]["peer_protocol_errors"], 0, "{info}");
}

#[test]
#[ignore = "needs root"]
fn verbs_exchanges_streams_with_roce() {
    let lab = Lab::lock();
    for (family, turn) in [(Family::V4, Turn::First), (Family::V6, Turn::Second)] {
        let [outer, inner] = [(); 2].map(|()| lab.unused_address(family, Side::Lower));
        let outside = lab.start_node(outer, inner, "roce");
        let inside = lab.plain.start_node(inner, outer, "verbs");
        inside.station.exchange(&outside.bind(), turn, &SIZES);
        let mut streams = BothWays::start(&outside, &inside.station);
        streams.advance(DATAGRAMS);
        streams.finish();
        assert_no_protocol_errors(&inside);
    }
}

#[test]
#[ignore = "needs root"]
fn verbs_exchanges_streams_with_a_second_guests_verbs() {
    let lab = Lab::lock();
    let [a, b] = [(); 2].map(|()| lab.unused_address(Family::V4, Side::Lower));
    let nodes = [
        lab.kernel.start_node(a, b, "verbs"),
        lab.plain.start_node(b, a, "verbs"),
    ];
    let [a, b] = nodes.each_ref().map(|node| &node.station);
    a.exchange_with(b, &SIZES);
    streams_between_guests(a, b);
    nodes.iter().for_each(assert_no_protocol_errors);
}

#[test]
#[ignore = "needs root"]
fn linux_verbs_exchanges_streams_with_a_second_guests_kernel() {
    let lab = Lab::lock();
    for (family, turn) in [(Family::V4, Turn::First), (Family::V6, Turn::Second)] {
        let kernel = lab.kernel.station(family, Stack::RdsRdma);
        let addr = lab.unused_address(family, Side::Lower);
        let node = lab.plain.start_node(addr, kernel.addr, "linux-verbs");
        match turn {
            Turn::First => node.station.exchange_with(&kernel, &SIZES),
            Turn::Second => kernel.exchange_with(&node.station, &SIZES),
        }
        streams_between_guests(&node.station, &kernel);
        assert_no_protocol_errors(&node);
        // The kernel will call for ever. Silence costs later tests less than a refusal of each call.
        let nobody = "02:00:00:00:00:ff";
        lab.kernel.shell(&format!(
            "ip neighbour replace {addr} lladdr {nobody} dev eth0"
        ));
    }
}
