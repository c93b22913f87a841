//! A reader that stops holds back its own senders, and no others.

use system_tests::{Lab, Node, Sink, Source, Station, wait_until};

use crate::case::{Case, Pair};
use crate::streams::{FromGuest, PAUSE, SIZE, SIZES, ToGuest};

const BUFFER_BYTES: usize = 64 << 10;
/// Enough to show that a port flows, and that a sender beside it had time to send.
const A_WHILE: u64 = 30;

/// A stream from the kernel that has filled its port.
fn held_back(node: &Node, kernel: &Station) -> FromGuest {
    let socket = node.bind();
    socket.set_recv_buffer_size(BUFFER_BYTES).unwrap();
    let sink = Sink::stopped(socket, SIZES, 1);
    let mut source = kernel.sending_nonblocking(sink.addr, SIZE);
    // Twice, since the count of what it sent comes up to date between two refusals.
    source.advance("enobufs", 2);
    FromGuest { source, sink }
}

over!(linux_tcp, linux_roce => kernel_gets_enobufs_while_our_reader_is_stopped);
fn kernel_gets_enobufs_while_our_reader_is_stopped(case: Case) {
    let lab = Lab::lock();
    let Pair { node, kernel } = case.connect(&lab);
    let other = FromGuest::start(&node, &kernel);
    let mut held = held_back(&node, &kernel);
    let sent = held.source.count("sent");
    assert!(sent as usize * SIZE >= BUFFER_BYTES / 2, "only {sent} sent");
    other.advance(A_WHILE);
    held.source.advance("enobufs", 2);
    assert_eq!(held.source.count("sent"), sent);

    held.sink.resume();
    held.advance(A_WHILE);
    println!("refused after {sent} of {} datagrams", held.finish());
    other.finish();
}

// Over RoCE, a kernel that sends nothing cannot notice that the connection has ended.
over!(linux_roce => kernel_is_released_by_a_daemon_that_was_killed_meanwhile);
fn kernel_is_released_by_a_daemon_that_was_killed_meanwhile(case: Case) {
    let lab = Lab::lock();
    let Pair { mut node, kernel } = case.connect(&lab);
    let held = held_back(&node, &kernel);
    node.daemon.kill();
    node.restart();
    held.sink.resume();
    held.advance(A_WHILE);
    held.finish();
}

over!(linux_tcp, linux_roce => our_sender_waits_while_the_kernels_reader_is_stopped);
fn our_sender_waits_while_the_kernels_reader_is_stopped(case: Case) {
    let lab = Lab::lock();
    let Pair { node, kernel } = case.connect(&lab);
    let mut other = ToGuest::start(&node, &kernel);
    let socket = node.bind();
    socket.set_send_buffer_size(BUFFER_BYTES).unwrap();
    let sink = kernel.not_reading(socket.local_addr(), SIZE, BUFFER_BYTES);
    let source = Source::start_paced(socket, sink.addr, SIZES, PAUSE);
    let held = ToGuest { source, sink };

    // The kernel queues whatever arrives, so nothing but its congestion map can stop the sender.
    wait_until("the sender stands still while the other port flows", || {
        let before = held.source.sent();
        other.advance(A_WHILE);
        held.source.sent() == before
    });
    let sent = held.source.sent();
    assert!(sent as usize * SIZE > BUFFER_BYTES, "only {sent} sent");
    other.advance(A_WHILE);
    assert_eq!(held.source.sent(), sent);

    println!("held back after {sent} of {} datagrams", held.finish());
    other.finish();
}
