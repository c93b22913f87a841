//! Either end goes away, and traffic resumes with no help.

use std::time::Instant;

use rds_sock::RdsSocket;
use system_tests::{Family, Lab, Node, PATIENCE, assert_same_bytes};

use crate::case::{Case, Pair, Transport};
use crate::streams::{PAUSE, SIZE, SIZES, ToGuest};

/// Reads a stream that may have gaps, but no repeat, disorder or damage.
struct GapCounter {
    socket: RdsSocket,
    due: u64,
    missing: u64,
}

impl GapCounter {
    fn read_past(&mut self, last: u64) {
        let (mut buffer, mut expected) = (vec![0; SIZE], Vec::new());
        while self.due <= last {
            let (len, _) = self.socket.recv_from(&mut buffer).unwrap();
            let sequence = u64::from_le_bytes(*buffer.first_chunk().unwrap());
            assert!(sequence >= self.due, "{sequence} came for {}", self.due);
            SIZES.write(sequence, &mut expected);
            assert_same_bytes(&buffer[..len], &expected);
            self.missing += sequence - self.due;
            self.due = sequence + 1;
        }
    }
}

over!(linux_tcp, linux_roce => streams_resume_after_the_daemon_is_killed);
fn streams_resume_after_the_daemon_is_killed(case: Case) {
    let lab = Lab::lock();
    let Pair { mut node, kernel } = case.connect(&lab);
    let mut inward = GapCounter {
        socket: node.bind(),
        due: 0,
        missing: 0,
    };
    inward.socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut source = kernel.sending(inward.socket.local_addr(), SIZE, PAUSE);
    inward.read_past(10);
    assert_eq!(inward.missing, 0);

    let mut kill_and_resume = |node: &mut Node| {
        node.daemon.kill();
        source.advance("sent", 5);
        node.restart();
        inward.read_past(source.count("sent") + 10);
    };
    // At first the daemon has nothing of its own to call about.
    kill_and_resume(&mut node);
    let mut outward = ToGuest::start(&node, &kernel);
    for _ in 0..3 {
        outward.advance(10);
        kill_and_resume(&mut node);
    }
    outward.advance(10);
    let sent = outward.finish();

    let GapCounter { due, missing, .. } = inward;
    println!("{sent} datagrams sent; of the kernel's {due}, {missing} were lost");
    // The kernel forgets what TCP has acknowledged, so what the daemon had not read dies with it.
    assert!(missing == 0 || case.transport == Transport::LinuxTcp);
}

/// One test for all the cases, since a boot takes long.
#[test]
#[ignore = "needs root"]
fn traffic_resumes_after_the_guest_reboots() {
    let lab = Lab::lock();
    let cases = [
        Case::TCP_LOWER,
        Case::TCP_LOWER.with_other_turn(),
        Case::TCP_HIGHER,
        Case::TCP_HIGHER.with_other_turn(),
        Case::ROCE_DAEMON_FIRST,
        Case::ROCE_KERNEL_FIRST,
    ];
    let pairs = cases.map(|case| {
        let pair = case.start(&lab, Family::V4);
        (pair.node.bind(), pair, case)
    });
    let exchange_in_each = || {
        for (socket, pair, case) in &pairs {
            let start = Instant::now();
            pair.kernel.exchange(socket, case.turn, &[100, 0, 20_000]);
            println!("{case:?}: {:.1?}", start.elapsed());
        }
    };
    exchange_in_each();
    lab.kernel.reboot();
    exchange_in_each();
}
