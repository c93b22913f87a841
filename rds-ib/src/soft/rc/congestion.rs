//! CUBIC (RFC 9438), which shares a bottleneck evenly with the commonest TCP.
//!
//! One rule is added. As in TCP Veno, a loss on a path with no standing queue is taken for noise;
//! as in BBR, only while under 2% of packets are lost.

use std::time::Duration;

use crate::Time;
use crate::common::rtt::RoundTrip;
use crate::limits::{MAX_TRAIN_BYTES, MAX_WINDOW_BYTES};

const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// Packets gained in a round trip by a Reno that backs off by `BETA`. The RFC raises it to 1 past
/// the old window; Linux does not, and a flow that did would take more than its share from Linux.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const INITIAL_PACKETS: f64 = 10.0;
const MIN_PACKETS: f64 = 4.0;

const STANDING_QUEUE: Duration = Duration::from_micros(500);
const NOISE_LOSS_RATE: f64 = 0.02;
/// The loss rate is of about this many recent packets.
const LOSS_MEMORY_PACKETS: f64 = 1024.0;

/// A batch is this part of what the channel has waiting in queues, which the path has shown room for.
const BATCH_OF_QUEUE: f64 = 0.3;

/// The window, in packets, and the curve that it follows.
#[derive(Clone, Copy, Debug)]
struct Curve {
    window: f64,
    slow_start_until: f64,
    /// The window at the last congestion.
    plateau: f64,
    /// What Reno would have.
    reno_window: f64,
    /// Time spent growing since then: idleness does not count.
    age_seconds: f64,
    seconds_to_plateau: f64,
}

/// What to go back to if every loss since a reduction proves to be reordering.
#[derive(Debug)]
struct Undo {
    curve: Curve,
    unexplained_losses: u32,
}

#[derive(Debug)]
pub struct Cubic {
    curve: Curve,
    undo: Option<Undo>,
    packet_bytes: f64,
    /// Packets numbered below this were sent before the last reduction, and cause no other.
    recovery_until: u64,
    /// Packets numbered below this were sent with the window in full use, and may grow it.
    limited_until: u64,
    acked_at: Time,
    recent_packets: f64,
    recent_losses: f64,
}

impl Cubic {
    pub fn new(packet_bytes: usize) -> Self {
        Self {
            curve: Curve {
                window: INITIAL_PACKETS,
                slow_start_until: f64::INFINITY,
                plateau: 0.0,
                reno_window: 0.0,
                age_seconds: 0.0,
                seconds_to_plateau: 0.0,
            },
            undo: None,
            packet_bytes: packet_bytes as f64,
            recovery_until: 0,
            limited_until: 0,
            acked_at: Time::ZERO,
            recent_packets: 0.0,
            recent_losses: 0.0,
        }
    }

    pub fn window_bytes(&self) -> usize {
        (self.curve.window * self.packet_bytes) as usize
    }

    pub fn set_packet_bytes(&mut self, packet_bytes: usize) {
        let scaled = self.curve.window * self.packet_bytes / packet_bytes as f64;
        self.curve.window = scaled.max(MIN_PACKETS);
        self.packet_bytes = packet_bytes as f64;
    }

    /// Bytes a second: ahead of the window, so that the window is what limits.
    pub fn pacing_rate(&self, rtt: &RoundTrip) -> f64 {
        let gain = if self.in_slow_start() { 2.0 } else { 1.25 };
        gain * self.curve.window * self.packet_bytes / rtt.smoothed.as_secs_f64()
    }

    /// The least that a sender who had to stop waits to send at once.
    ///
    /// Linux's TCP sends in batches too. A flow that trickled would slip into a full queue where
    /// those overflow it, and so leave all the backing off to them.
    pub fn batch_bytes(&self, rtt: &RoundTrip) -> usize {
        let queued_packets = self.curve.window * rtt.queueing().div_duration_f64(rtt.smoothed);
        let bytes = (queued_packets * BATCH_OF_QUEUE).max(1.0) * self.packet_bytes;
        (bytes as usize).min(MAX_TRAIN_BYTES)
    }

    fn in_slow_start(&self) -> bool {
        self.curve.window < self.curve.slow_start_until
    }

    /// Notes that the window or its pacing held the sender back, up to this packet.
    pub fn on_limited(&mut self, next_packet: u64) {
        self.limited_until = next_packet;
    }

    /// `packets` with `bytes` in all were acknowledged; the first was numbered `oldest`.
    pub fn on_acked(
        &mut self,
        now: Time,
        oldest: u64,
        packets: u32,
        bytes: usize,
        rtt: &RoundTrip,
    ) {
        self.recent_packets += f64::from(packets);
        if self.recent_packets > LOSS_MEMORY_PACKETS {
            self.recent_losses *= LOSS_MEMORY_PACKETS / self.recent_packets;
            self.recent_packets = LOSS_MEMORY_PACKETS;
        }
        let elapsed = (now - self.acked_at).min(rtt.timeout());
        self.acked_at = now;
        if !(self.recovery_until..self.limited_until).contains(&oldest) {
            return;
        }
        let acked = bytes as f64 / self.packet_bytes;
        if self.in_slow_start() {
            self.curve.window += acked;
            // HyStart's delay signal, with the threshold of RFC 9406.
            let rise = (rtt.min / 8).clamp(Duration::from_millis(4), Duration::from_millis(16));
            let deep_queue = rtt.queueing().min(rtt.latest - rtt.min) > rise.max(rtt.min / 2);
            if deep_queue && self.curve.window >= 16.0 {
                self.curve.restart(self.curve.window, self.curve.window);
            }
        } else {
            self.curve.grow(acked, elapsed, rtt.smoothed);
        }
        self.curve.window = self
            .curve
            .window
            .min(MAX_WINDOW_BYTES as f64 / self.packet_bytes);
    }

    /// Returns whether the window was reduced.
    pub fn on_lost(&mut self, packet: u64, next_packet: u64, rtt: &RoundTrip) -> bool {
        self.recent_losses += 1.0;
        let is_noise = rtt.queueing() < STANDING_QUEUE
            && self.recent_losses <= 2.0 + NOISE_LOSS_RATE * self.recent_packets;
        let curve = self.curve;
        let reduced = !is_noise && self.on_congestion(packet, next_packet);
        if reduced {
            self.undo = Some(Undo {
                curve,
                unexplained_losses: 0,
            });
        }
        if let Some(undo) = &mut self.undo {
            undo.unexplained_losses = undo.unexplained_losses.saturating_add(1);
        }
        reduced
    }

    /// A packet that was reported to [`on_lost`](Self::on_lost) has arrived after all.
    pub fn on_spurious_loss(&mut self) {
        self.recent_losses = (self.recent_losses - 1.0).max(0.0);
        if let Some(undo) = &mut self.undo {
            undo.unexplained_losses -= 1;
            if undo.unexplained_losses == 0 {
                self.curve = undo.curve;
                self.undo = None;
            }
        }
    }

    /// `packet` met congestion. Returns whether the window was reduced, as it is once a round trip.
    pub fn on_congestion(&mut self, packet: u64, next_packet: u64) -> bool {
        if packet < self.recovery_until {
            return false;
        }
        self.recovery_until = next_packet;
        self.undo = None;
        let Curve {
            window, plateau, ..
        } = self.curve;
        // Fast convergence: a flow that is losing ground gives up more, to make room for a new one.
        let plateau = if window < plateau {
            window * (1.0 + BETA) / 2.0
        } else {
            window
        };
        self.curve
            .restart((window * BETA).max(MIN_PACKETS), plateau);
        true
    }

    /// Takes a smaller window that something other than the network asks for.
    pub fn reduce_to(&mut self, window_bytes: usize) {
        let window = (window_bytes as f64 / self.packet_bytes).max(MIN_PACKETS);
        self.curve.restart(window, window);
        self.undo = None;
    }

    /// After a long silence nothing is known of the path: start slowly again.
    pub fn on_outage(&mut self, next_packet: u64) {
        self.on_congestion(self.recovery_until, next_packet);
        self.curve.window = MIN_PACKETS;
    }
}

impl Curve {
    fn restart(&mut self, window: f64, plateau: f64) {
        *self = Self {
            window,
            slow_start_until: window,
            plateau,
            reno_window: window,
            age_seconds: 0.0,
            seconds_to_plateau: ((plateau - window).max(0.0) / C).cbrt(),
        };
    }

    fn grow(&mut self, acked: f64, elapsed: Duration, round_trip: Duration) {
        self.age_seconds += elapsed.as_secs_f64();
        let offset = self.age_seconds + round_trip.as_secs_f64() - self.seconds_to_plateau;
        let target = (self.plateau + C * offset.powi(3)).clamp(self.window, 1.5 * self.window);
        let windows_acked = acked / self.window;
        self.reno_window += ALPHA * windows_acked;
        self.window = (self.window + (target - self.window) * windows_acked).max(self.reno_window);
    }
}
