//! A limit on the log lines that others can cause.

use std::fmt::Display;
use std::time::Duration;

use crate::Time;

/// Admits a burst of lines, then one for each interval, and logs how many it has left out.
#[derive(Clone, Copy, Debug)]
pub struct LogLimit {
    burst: u32,
    interval: Duration,
    /// When the lines so far will have been paid for.
    paid_at: Time,
    left_out: u64,
}

impl LogLimit {
    pub const fn new(burst: u32, interval: Duration) -> Self {
        Self {
            burst,
            interval,
            paid_at: Time::ZERO,
            left_out: 0,
        }
    }

    /// Whether a line about `topic` may be logged now. If so, those left out before it are told.
    pub fn admits(&mut self, now: Time, topic: impl Display) -> bool {
        let paid_at = self.paid_at.max(now) + self.interval;
        if paid_at - now > self.interval * self.burst {
            self.left_out += 1;
            return false;
        }
        self.paid_at = paid_at;
        self.tell_left_out(topic);
        true
    }

    /// Logs how many lines were left out since that was last told, if any were.
    pub fn tell_left_out(&mut self, topic: impl Display) {
        let lines = std::mem::take(&mut self.left_out);
        if lines > 0 {
            tracing::warn!(lines, "left out log lines about {topic}");
        }
    }

    /// Whether it is as good as new.
    pub fn is_at_rest(&self, now: Time) -> bool {
        self.paid_at <= now && self.left_out == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_log_lines_is_cut_to_a_burst_and_then_a_trickle() {
        let interval = Duration::from_secs(1);
        let mut limit = LogLimit::new(20, interval);
        let mut flood = |now| (0..1000).filter(|_| limit.admits(now, "it")).count();
        assert_eq!(flood(Time::ZERO), 20);
        assert_eq!(flood(Time::ZERO + interval / 2), 0);
        assert_eq!(flood(Time::ZERO + interval * 3), 3);
    }
}
