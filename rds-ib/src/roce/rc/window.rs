//! The congestion window, which RC itself lacks: additive increase, multiplicative decrease.
//!
//! Every loss shrinks it, even one that is only noise, since going back wastes all that is in flight.

const INITIAL_PACKETS: usize = 16;
/// Enough that a loss is usually followed by a packet that draws a NAK.
const MIN_PACKETS: usize = 8;

#[derive(Debug)]
pub struct Window {
    packets: usize,
    max_packets: usize,
    slow_start_until: usize,
    /// Packets acknowledged since it last grew.
    credit: usize,
}

impl Window {
    pub fn new(max_packets: usize) -> Self {
        Self {
            packets: INITIAL_PACKETS,
            max_packets,
            slow_start_until: max_packets,
            credit: 0,
        }
    }

    pub fn packets(&self) -> usize {
        self.packets
    }

    /// Packets were acknowledged while the window was in full use.
    pub fn grow(&mut self, acknowledged: usize) {
        if self.packets < self.slow_start_until {
            self.packets += acknowledged;
        } else {
            self.credit += acknowledged;
            let gain = self.credit / self.packets;
            self.credit %= self.packets;
            self.packets += gain;
        }
        self.packets = self.packets.min(self.max_packets);
    }

    pub fn shrink(&mut self) {
        self.packets = (self.packets * 7 / 10).max(MIN_PACKETS);
        self.slow_start_until = self.packets;
        self.credit = 0;
    }
}
