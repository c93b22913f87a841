//! The result of a benchmark run, as text and as JSON.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::control::Count;
use super::histogram::Histogram;
use crate::units::{Micros, bytes, counted, grouped};

/// Counts and times are the receiver's.
#[derive(Debug, Serialize)]
pub struct Measurement {
    size: u64,
    messages: u64,
    seconds: f64,
    messages_per_s: f64,
    bytes_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    rtt_us: Option<RoundTrips>,
    #[serde(skip_serializing_if = "Option::is_none")]
    histogram: Option<Histogram>,
}

#[derive(Debug, Serialize)]
struct RoundTrips {
    min: Micros,
    p50: Micros,
    p99: Micros,
    p999: Micros,
    max: Micros,
}

impl Measurement {
    pub(super) fn new(
        size: usize,
        count: Count,
        rtt_nanos: Option<&hdrhistogram::Histogram<u64>>,
    ) -> Self {
        let seconds = count.elapsed.as_secs_f64();
        let messages_per_s = count.received as f64 / seconds;
        Self {
            size: size as u64,
            messages: count.received,
            seconds,
            messages_per_s,
            bytes_per_s: messages_per_s * size as f64,
            rtt_us: rtt_nanos.map(|nanos| {
                let at = |quantile| Duration::from_nanos(nanos.value_at_quantile(quantile)).into();
                RoundTrips {
                    min: at(0.0),
                    p50: at(0.5),
                    p99: at(0.99),
                    p999: at(0.999),
                    max: at(1.0),
                }
            }),
            histogram: rtt_nanos.map(Histogram::new),
        }
    }

    pub(super) fn histogram(&self) -> Option<&Histogram> {
        self.histogram.as_ref()
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = bytes(self.size);
        match &self.rtt_us {
            None => write!(
                f,
                "{} datagrams/s of {size}, {:.2} Gbit/s ({} checked in {:.1} s)",
                grouped(self.messages_per_s as u64),
                self.bytes_per_s * 8e-9,
                grouped(self.messages),
                self.seconds
            ),
            Some(RoundTrips { p50, p99, p999, .. }) => write!(
                f,
                "p50 {p50}, p99 {p99}, p99.9 {p999} ({} of {size})",
                counted(self.messages, "round trip")
            ),
        }
    }
}
