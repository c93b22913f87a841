//! How much a channel may leave waiting inside the sending host.
//!
//! Where the bottleneck is the host's own interface, flows share it by what they have queued there.
//! Linux's TCP limits that ("small queues") and may never meet a loss, so a flow that filled the
//! queue would take nearly all of the link. TCP's limit runs from a few packets to a few trains, by
//! the round trip that it first saw; so a channel keeps little, and then matches what others keep.

use std::time::Duration;

use crate::Time;
use crate::common::rtt::RoundTrip;

/// With less queueing than this, the interface is not the bottleneck.
const BUSY_QUEUE: Duration = Duration::from_millis(1);
/// The shortest time that a rate is measured over.
const RATE_INTERVAL: Duration = Duration::from_millis(16);

/// Whatever others do, a channel may keep this long at its rate, within these sizes.
const OWN_SECONDS: f64 = 0.004;
const MIN_OWN_BYTES: f64 = 12.0 * 1024.0;
const MAX_OWN_BYTES: f64 = 192.0 * 1024.0;
/// It matches others only this far, so that two channels cannot raise each other for ever.
const MAX_MATCHED_BYTES: f64 = 96.0 * 1024.0;

#[derive(Debug, Default)]
pub struct HostQueue {
    /// Since when the path has had a queue, and the bytes acknowledged in that time.
    interval: Option<(Time, usize)>,
    /// The most bytes a second that a busy path has carried: what it would give this channel alone.
    best_rate: f64,
}

impl HostQueue {
    pub fn on_acked(&mut self, now: Time, bytes: usize, rtt: &RoundTrip) {
        if rtt.queueing() < BUSY_QUEUE {
            self.interval = None;
            return;
        }
        let Some((since, acked)) = &mut self.interval else {
            self.interval = Some((now, 0));
            return;
        };
        *acked += bytes;
        let elapsed = now - *since;
        if elapsed >= RATE_INTERVAL.max(rtt.smoothed) {
            self.best_rate = self.best_rate.max(*acked as f64 / elapsed.as_secs_f64());
            self.interval = Some((now, 0));
        }
    }

    /// A smaller window, if this one keeps too much in the host.
    ///
    /// `queued_bytes` costs a system call and covers all channels, so it is asked only when the
    /// round trip shows that this one has a long queue somewhere.
    pub fn reduced_window(
        &self,
        window_bytes: usize,
        rtt: &RoundTrip,
        queued_bytes: impl FnOnce() -> usize,
    ) -> Option<usize> {
        if rtt.queueing() < BUSY_QUEUE {
            return None;
        }
        let window = window_bytes as f64;
        let rate = window / rtt.smoothed.as_secs_f64();
        let in_path = rate * rtt.min.as_secs_f64();
        let own = (rate * OWN_SECONDS).clamp(MIN_OWN_BYTES, MAX_OWN_BYTES);
        if window <= in_path + own {
            return None;
        }
        let queued = queued_bytes() as f64;
        // Those who came later show as lost rate; those who came first, in the least round trip.
        let latecomers = (self.best_rate - rate) * rtt.queueing().as_secs_f64();
        let incumbents = in_path * (queued / window).min(1.0);
        let allowed = own.max(latecomers.max(incumbents).min(MAX_MATCHED_BYTES));
        (window > in_path + allowed && queued > allowed).then_some((in_path + allowed) as usize)
    }
}
