//! Verified streams between a daemon and the kernel, slow enough for an emulated processor.

use std::time::Duration;

use system_tests::{KernelSocket, Lab, Node, Sink, Sizes, Source, wait_until};

/// Several TCP segments, so that a break can fall inside a datagram.
pub const SIZE: usize = 6000;
pub const SIZES: Sizes = Sizes::Exactly(SIZE);
pub const PAUSE: Duration = Duration::from_millis(10);

pub struct ToKernel {
    pub source: Source,
    pub sink: KernelSocket,
}

impl ToKernel {
    pub fn start(lab: &Lab, node: &Node) -> Self {
        let socket = node.bind();
        let sink = KernelSocket::receiving(lab, node, socket.local_addr(), SIZE);
        let source = Source::start_paced(socket, sink.addr, SIZES, PAUSE);
        Self { source, sink }
    }

    /// Waits for `count` datagrams that are not sent yet, so that nothing queued can pass for
    /// progress.
    #[track_caller]
    pub fn advance(&mut self, count: u64) {
        let total = self.source.sent() + 1 + count;
        while self.sink.count("received") < total {
            self.sink.advance("received", 1);
        }
    }

    /// Ends it, checks that all arrived, and returns how many that was.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        self.source.stop();
        let received = self.sink.finish();
        assert_eq!(self.source.finish(), received);
        received
    }
}

pub struct FromKernel {
    pub source: KernelSocket,
    pub sink: Sink,
}

impl FromKernel {
    pub fn start(lab: &Lab, node: &Node) -> Self {
        let sink = Sink::stopped(node.bind(), SIZES, 1);
        sink.resume();
        let source = KernelSocket::sending(lab, node, sink.addr, SIZE, PAUSE);
        Self { source, sink }
    }

    /// Waits for `count` more datagrams than have been sent or received so far.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let total = self.source.count("sent").max(self.sink.received()) + count;
        wait_until("the kernel's stream moves", || {
            self.sink.received() >= total
        });
    }

    /// Ends it, checks that all arrived, and returns how many that was.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        self.sink.resume();
        let sent = self.source.finish();
        assert_eq!(self.sink.finish(), sent);
        sent
    }
}
