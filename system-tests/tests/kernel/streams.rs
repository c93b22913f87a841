//! Verified streams to and from a guest, slow enough for an emulated processor.

use std::time::Duration;

use system_tests::{GuestSocket, Node, Sink, Sizes, Source, Station, wait_until};

/// Several packets and two of Linux's fragments, so that a break can fall inside a datagram.
pub const SIZE: usize = 6000;
pub const SIZES: Sizes = Sizes::Exactly(SIZE);
pub const PAUSE: Duration = Duration::from_millis(10);
const BACKLOG_BYTES: usize = 256 << 10;

pub struct ToGuest {
    pub source: Source,
    pub sink: GuestSocket,
}

impl ToGuest {
    pub fn start(node: &Node, guest: &Station) -> Self {
        let socket = node.bind();
        // What piles up while the guest cannot keep pace must drain before the test goes on.
        socket.set_send_buffer_size(BACKLOG_BYTES).unwrap();
        let sink = guest.receiving(socket.local_addr(), SIZE);
        let source = Source::start_paced(socket, sink.addr, SIZES, PAUSE);
        Self { source, sink }
    }

    /// Waits for `count` datagrams that are not sent yet, so that nothing queued can pass for
    /// progress.
    #[track_caller]
    pub fn advance(&mut self, count: u64) {
        self.sink.reach("received", self.source.sent() + 1 + count);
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

pub struct FromGuest {
    pub source: GuestSocket,
    pub sink: Sink,
}

impl FromGuest {
    pub fn start(node: &Node, guest: &Station) -> Self {
        let sink = Sink::stopped(node.bind(), SIZES, 1);
        sink.resume();
        let source = guest.sending(sink.addr, SIZE, PAUSE);
        Self { source, sink }
    }

    /// Waits for `count` more datagrams than have been sent or received so far.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let total = self.source.count("sent").max(self.sink.received()) + count;
        while let received = self.sink.received()
            && received < total
        {
            wait_until("the guest's stream moves", || {
                self.sink.received() > received
            });
        }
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

pub struct BothWays {
    pub outward: ToGuest,
    pub inward: FromGuest,
}

impl BothWays {
    pub fn start(node: &Node, guest: &Station) -> Self {
        Self {
            outward: ToGuest::start(node, guest),
            inward: FromGuest::start(node, guest),
        }
    }

    #[track_caller]
    pub fn advance(&mut self, count: u64) {
        self.outward.advance(count);
        self.inward.advance(count);
    }

    /// Returns how many were sent, and how many received.
    #[track_caller]
    pub fn finish(self) -> [u64; 2] {
        self.outward.source.stop();
        let received = self.inward.finish();
        [self.outward.finish(), received]
    }
}
