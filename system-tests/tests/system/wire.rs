//! What is on the wire is RoCEv2, by an independent reading.

use system_tests::{Capture, Family, Network, Process, noise, run};

const UD_SEND_ONLY: u8 = 0x64;
const RC_SEND_ONLY: u8 = 0x04;

/// Captures a handshake, a large datagram and a small one, from the first host to the second.
fn capture_exchange(network: &mut Network) -> Capture {
    let [a, b] = network.start_nodes();
    let mut capture = Capture::start(&network.hosts()[0]);
    let mut receiver = b.listen(&["recv", "4000", "--count", "2"]);
    let dest = b.dest(4000);
    Process::spawn(&mut a.cli(&["send", &dest, "--file", "-"]))
        .feed(noise(100_000))
        .finish()
        .succeeds();
    run(&mut a.cli(&["send", &dest, "the last words"])).succeeds();
    receiver.finish().succeeds();
    capture.stop_after(r#"frame contains "the last words""#);
    capture
}

fn tshark_decodes(family: Family) {
    let mut network = Network::new(family).without_offloads();
    let capture = capture_exchange(&mut network);

    // Data and control each have a channel, opened by a REQ that a REP and an RTU refer to.
    let distinct = |filter: &str, field| {
        let filter = format!(
            "infiniband.bth.opcode == {UD_SEND_ONLY} && infiniband.bth.destqp == 1 && {filter}"
        );
        capture
            .values(&filter, field)
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
    };
    let requests = distinct("infiniband.cm.req", "infiniband.cm.req");
    assert_eq!(requests.len(), 2, "{requests:?}");
    assert_eq!(
        distinct("infiniband.cm.rep", "infiniband.cm.rep.remotecommid"),
        requests
    );
    let ready = "infiniband.cm.rtu.localcommid";
    assert_eq!(distinct(ready, ready), requests);

    let sends = format!("infiniband.bth.opcode == {RC_SEND_ONLY}");
    assert!(capture.count(&sends) > 100_000 / 1500);
    assert!(capture.count(&format!(r#"{sends} && frame contains "the last words""#)) > 0);
    assert_eq!(capture.count("_ws.malformed || !infiniband.bth"), 0);
}

#[test]
#[ignore = "needs root"]
fn tshark_reads_a_cm_handshake_and_rc_sends_over_ipv4() {
    tshark_decodes(Family::V4);
}

#[test]
#[ignore = "needs root"]
fn tshark_reads_a_cm_handshake_and_rc_sends_over_ipv6() {
    tshark_decodes(Family::V6);
}

#[test]
#[ignore = "needs root"]
fn packets_fill_the_mtu_and_are_never_fragmented() {
    const ETHERNET_HEADER: u32 = 14;
    for mtu in [1280, 9000] {
        let mut network = Network::new(Family::V4).with_mtu(mtu).without_offloads();
        let capture = capture_exchange(&mut network);
        let lengths = capture.values("udp", "frame.len");
        let longest = lengths
            .iter()
            .map(|len| len.parse::<u32>().unwrap())
            .max()
            .unwrap();
        let longest = longest - ETHERNET_HEADER;
        // Payloads are padded to four bytes.
        assert!(
            (mtu - 3..=mtu).contains(&longest),
            "{longest} bytes at MTU {mtu}"
        );
        assert_eq!(capture.count("ip.flags.df == 0"), 0);
    }
}
