//! Either end goes away, and traffic resumes with no help.

use rds_sock::RdsSocket;
use system_tests::{Family, KernelSocket, Lab, Opener, PATIENCE, Side, assert_same_bytes};

use crate::streams::{PAUSE, SIZE, SIZES, ToKernel};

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

from_both_sides!(streams_resume_after_the_daemon_is_killed);
fn streams_resume_after_the_daemon_is_killed(side: Side) {
    let lab = Lab::lock();
    let mut node = lab.start_node(Family::V4, side);
    let mut outward = ToKernel::start(&lab, &node);
    // The kernel forgets what TCP has acknowledged, so what the daemon had not read dies with it.
    let mut inward = GapCounter {
        socket: node.bind(),
        due: 0,
        missing: 0,
    };
    inward.socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut source = KernelSocket::sending(&lab, &node, inward.socket.local_addr(), SIZE, PAUSE);
    outward.advance(10);
    inward.read_past(10);
    assert_eq!(inward.missing, 0);

    for _ in 0..3 {
        node.daemon.kill();
        source.advance("sent", 5);
        node.restart();
        outward.advance(10);
        inward.read_past(source.count("sent") + 10);
    }
    let (sent, GapCounter { due, missing, .. }) = (outward.finish(), inward);
    println!("{sent} datagrams sent; of the kernel's {due}, {missing} were lost");
}

/// One test for all four cases, since a boot takes long.
#[test]
#[ignore = "needs root"]
fn traffic_resumes_after_the_guest_reboots() {
    let sizes = [100, 0, 20_000];
    let lab = Lab::lock();
    let cases = [Side::Lower, Side::Higher].map(|side| {
        [Opener::Daemon, Opener::Kernel].map(|opener| {
            let node = lab.start_node(Family::V4, side);
            (node.bind(), node, opener)
        })
    });
    let exchange_in_each = || {
        for (socket, node, opener) in cases.as_flattened() {
            println!("{}, {opener:?} first", node.addr());
            KernelSocket::exchange(&lab, node, socket, *opener, &sizes);
        }
    };
    exchange_in_each();
    lab.reboot();
    exchange_in_each();
}
