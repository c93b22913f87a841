//! Datagrams and pings, over IPv4 and IPv6, whoever makes first contact.

use rds_sock::MAX_DATAGRAM_BYTES;
use system_tests::{Family, Lab, Turn, run};

use crate::case::{Case, Pair};

/// Among them the sizes of a header, a fragment and a congestion map.
pub const SIZES: [usize; 12] = [
    0,
    1,
    48,
    1500,
    4096,
    4097,
    8192,
    65_536,
    MAX_DATAGRAM_BYTES - 1,
    0,
    MAX_DATAGRAM_BYTES,
    7,
];

over!(linux_tcp, linux_roce => datagrams_of_0_bytes_to_1_mib_pass_both_ways);
fn datagrams_of_0_bytes_to_1_mib_pass_both_ways(case: Case) {
    let lab = Lab::lock();
    for (family, case) in [(Family::V4, case), (Family::V6, case.with_other_turn())] {
        let Pair { node, kernel } = case.start(&lab, family);
        kernel.exchange(&node.bind(), case.turn, &SIZES);
    }
}

over!(linux_tcp, linux_roce => pings_are_answered_both_ways);
fn pings_are_answered_both_ways(case: Case) {
    let lab = Lab::lock();
    for (family, case) in [(Family::V4, case.with_other_turn()), (Family::V6, case)] {
        let Pair { node, kernel } = case.start(&lab, family);
        for turn in [Turn::First, Turn::Second] {
            if turn == case.turn {
                let guest = kernel.addr.to_string();
                let ping = ["--json", "ping", &guest, "-c3", "-i10ms", "-W30s"];
                let lines = run(&mut node.cli(&ping)).succeeds().json_lines();
                assert_eq!(lines.last().unwrap()["answered"], 3, "{lines:?}");
            } else {
                assert_eq!(kernel.ping(node.addr(), 3), 3);
            }
        }
    }
}
