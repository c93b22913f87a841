//! Datagrams and pings, over IPv4 and IPv6, whoever makes first contact.

use rds_sock::MAX_DATAGRAM_BYTES;
use system_tests::{Family, KernelSocket, Lab, Opener, Side, run};

/// Among them the sizes of a header, a page and a congestion map.
const SIZES: [usize; 12] = [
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

from_both_sides!(datagrams_of_0_bytes_to_1_mib_pass_both_ways);
fn datagrams_of_0_bytes_to_1_mib_pass_both_ways(side: Side) {
    let lab = Lab::lock();
    for (family, opener) in [(Family::V4, Opener::Daemon), (Family::V6, Opener::Kernel)] {
        let node = lab.start_node(family, side);
        KernelSocket::exchange(&lab, &node, &node.bind(), opener, &SIZES);
    }
}

from_both_sides!(pings_are_answered_both_ways);
fn pings_are_answered_both_ways(side: Side) {
    let lab = Lab::lock();
    for (family, opener) in [(Family::V4, Opener::Kernel), (Family::V6, Opener::Daemon)] {
        let node = lab.start_node(family, side);
        let ping_daemon = || assert_eq!(KernelSocket::ping(&lab, &node, 3), 3);
        if opener == Opener::Kernel {
            ping_daemon();
        }
        let guest = Lab::guest_addr(&node).to_string();
        let ping = ["--json", "ping", &guest, "-c3", "-i10ms", "-W30s"];
        let lines = run(&mut node.cli(&ping)).succeeds().json_lines();
        assert_eq!(lines.last().unwrap()["answered"], 3, "{lines:?}");
        if opener == Opener::Daemon {
            ping_daemon();
        }
    }
}
