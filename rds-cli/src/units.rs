//! Durations, sizes and rates, as people write and read them.

use std::time::Duration;

use bytesize::ByteSize;
use rds_sock::MAX_DATAGRAM_BYTES;

/// Keeps every deadline representable as an `Instant`.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(Duration::ZERO) => Err("the duration must be more than zero".into()),
        Ok(duration) if duration > LONGEST_DURATION => Err("the longest duration is 365d".into()),
        Ok(duration) => Ok(duration),
        Err(_) => Err("expected a number and a unit, such as 500ms or 2s".into()),
    }
}

pub fn parse_datagram_size(text: &str) -> Result<usize, String> {
    let size: ByteSize = text
        .trim()
        .parse()
        .map_err(|_| "expected a size, such as 64, 8KiB or 1MiB")?;
    usize::try_from(size.as_u64())
        .ok()
        .filter(|&bytes| bytes <= MAX_DATAGRAM_BYTES)
        .ok_or_else(|| {
            format!(
                "a datagram holds at most {}",
                bytes(MAX_DATAGRAM_BYTES as u64)
            )
        })
}

/// `1 MiB`, `1.5 KiB`, `64 B`.
pub fn bytes(count: u64) -> String {
    ByteSize(count)
        .display()
        .iec()
        .to_string()
        .replace(".0 ", " ")
}

/// `999 B`, `1.5 KiB`, `112 MiB`: at most seven characters, for a figure that keeps changing.
pub fn rough_bytes(count: f64) -> String {
    let units = [" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"];
    rough(count.round(), 1024.0, &units)
}

/// `0.5`, `999`, `1.5k`, `12M`.
pub fn rough_count(count: f64) -> String {
    rough(count, 1000.0, &["", "k", "M", "G", "T", "P", "E"])
}

/// `84 µs`, `1.5 ms`, `12 s`.
pub fn rough_micros(micros: f64) -> String {
    rough(micros.round(), 1000.0, &[" µs", " ms", " s"])
}

fn rough(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let has_tenths = if unit == 0 { 0.05..0.95 } else { 0.0..9.95 };
    let decimals = usize::from(has_tenths.contains(&value));
    format!("{value:.decimals$}{}", units[unit])
}

/// `42s`, `3h 12m`, `200d 4h`.
pub fn age(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m {}s", seconds % 60),
        3600..86_400 => format!("{hours}h {}m", minutes % 60),
        _ => format!("{days}d {}h", hours % 24),
    }
}

/// `1 datagram`, `1,024 datagrams`.
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(count))
}

/// `1,234,567`.
pub fn grouped(number: u64) -> String {
    match (number / 1000, number % 1000) {
        (0, units) => units.to_string(),
        (thousands, units) => format!("{},{units:03}", grouped(thousands)),
    }
}

/// A duration that is a bare number of microseconds in JSON, and has a fitting unit in text.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Micros(f64);

impl From<Duration> for Micros {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos() as f64 / 1e3)
    }
}

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            micros @ ..1e3 => write!(f, "{micros:.1} µs"),
            micros @ ..1e6 => write!(f, "{:.2} ms", micros / 1e3),
            micros => write!(f, "{:.2} s", micros / 1e6),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_needs_a_unit_and_a_sane_length() {
        assert_eq!(parse_duration("500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_duration("1.5s"), Ok(Duration::from_millis(1500)));
        for bad in ["", "2", "-1s", "0s", "soon", "500000000000years"] {
            assert!(parse_duration(bad).is_err(), "{bad:?} was accepted");
        }
    }

    #[test]
    fn datagram_size_runs_from_nothing_to_one_mebibyte() {
        assert_eq!(parse_datagram_size("0"), Ok(0));
        assert_eq!(parse_datagram_size("8 kib"), Ok(8192));
        assert_eq!(parse_datagram_size("1MiB"), Ok(1 << 20));
        for bad in ["", "-1", "1048577", "2MiB", "big"] {
            assert!(parse_datagram_size(bad).is_err(), "{bad:?} was accepted");
        }
    }

    #[test]
    fn rough_figures_never_have_four_digits() {
        assert_eq!(
            [0.0, 999.0, 1000.0, 10_235.0, 1_048_000.0, 117e6].map(rough_bytes),
            ["0 B", "999 B", "1.0 KiB", "10 KiB", "1.0 MiB", "112 MiB"]
        );
        assert_eq!(
            [0.0, 0.5, 0.998, 9.9, 999.6, 2.5e6].map(rough_count),
            ["0", "0.5", "1", "10", "1.0k", "2.5M"]
        );
        assert_eq!([84.0, 1500.0].map(rough_micros), ["84 µs", "1.5 ms"]);
        assert_eq!(
            [59, 61, 11_520, 90_000].map(age),
            ["59s", "1m 1s", "3h 12m", "1d 1h"]
        );
    }

    #[test]
    fn figures_are_written_for_reading() {
        assert_eq!(counted(1, "datagram"), "1 datagram");
        assert_eq!(counted(1_002_030, "datagram"), "1,002,030 datagrams");
        assert_eq!(
            [bytes(64), bytes(1536), bytes(1 << 20)],
            ["64 B", "1.5 KiB", "1 MiB"]
        );
        let shown = |nanos| Micros::from(Duration::from_nanos(nanos)).to_string();
        assert_eq!([shown(12_340), shown(2_500_000)], ["12.3 µs", "2.50 ms"]);
    }
}
