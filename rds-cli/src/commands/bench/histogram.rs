//! How the round trips of a run were spread.

use std::fmt;

use serde::Serialize;

use crate::units::{grouped, rough_micros};

/// The edges within each power of ten, in tenths. They are round, and about evenly spaced in ratio.
const EDGES: [u64; 6] = [10, 15, 20, 30, 50, 70];

const BAR_CELLS: u64 = 36;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

/// Buckets with no gap between them, from that of the shortest round trip to that of the longest.
#[derive(Debug, Serialize)]
pub struct Histogram(Vec<Bucket>);

#[derive(Debug, Serialize)]
struct Bucket {
    from_us: u64,
    /// The first value that it does not hold.
    to_us: u64,
    count: u64,
}

impl Histogram {
    pub fn new(nanos: &hdrhistogram::Histogram<u64>) -> Self {
        let mut buckets: Vec<Bucket> = Vec::new();
        for recorded in nanos.iter_recorded() {
            let micros = recorded.value_iterated_to() / 1000;
            while buckets.last().is_none_or(|last| micros >= last.to_us) {
                let last = buckets.last();
                buckets.push(Bucket::around(last.map_or(micros, |last| last.to_us)));
            }
            if let Some(last) = buckets.last_mut() {
                last.count += recorded.count_at_value();
            }
        }
        Self(buckets)
    }
}

impl Bucket {
    fn around(micros: u64) -> Self {
        let edges = (0..16).flat_map(|power| EDGES.map(|tenths| tenths * 10u64.pow(power) / 10));
        let (below, above): (Vec<_>, Vec<_>) = edges.partition(|&edge| edge <= micros);
        Self {
            from_us: below.last().copied().unwrap_or(0),
            to_us: above.first().copied().unwrap_or(u64::MAX),
            count: 0,
        }
    }
}

impl fmt::Display for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = || self.0.iter().map(|bucket| bucket.count);
        let (total, most) = (counts().sum::<u64>(), counts().max().unwrap_or(1));
        write!(f, "{:>15}  {:>11}  {:>8}", "ROUND TRIP", "COUNT", "SO FAR")?;
        let mut so_far = 0;
        for bucket in &self.0 {
            so_far += bucket.count;
            let [from, to] = [bucket.from_us, bucket.to_us].map(|edge| rough_micros(edge as f64));
            // Rounded down, so that only the last line says 100%.
            let percent = (so_far * 100_000 / total) as f64 / 1000.0;
            let count = grouped(bucket.count);
            write!(f, "\n{from:>6} - {to:>6}  {count:>11}  {percent:>7.3}%")?;
            // Rounded up, so that the tail shows.
            let eighths = (bucket.count * BAR_CELLS * 8).div_ceil(most) as usize;
            if eighths > 0 {
                write!(f, "  {}{}", "█".repeat(eighths / 8), EIGHTHS[eighths % 8])?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_round_trip_is_in_its_bucket_and_a_lone_one_shows() {
        let mut nanos = hdrhistogram::Histogram::new(3).unwrap();
        for (value, count) in [(14_900, 2000), (15_010, 7000), (19_000, 999), (120_000, 1)] {
            nanos.record_n(value, count).unwrap();
        }
        insta::assert_snapshot!(Histogram::new(&nanos));
    }
}
