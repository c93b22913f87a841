//! What each of the daemon's counters means, for `info` and for the metrics.

pub mod drops;

/// A name and its meaning on each line. Carriers that count the same share the name without their prefix.
const MEANINGS: &str = include_str!("meanings.txt");

/// None for one that only a later daemon has.
pub fn meaning(counter: &str) -> Option<&'static str> {
    let of = |wanted| {
        let mut lines = MEANINGS.lines().filter_map(|line| line.split_once(' '));
        Some(lines.find(|&(name, _)| name == wanted)?.1.trim_start())
    };
    (of(counter).or_else(|| of(without_carrier(counter)))).or_else(|| drops::reason(counter))
}

fn without_carrier(counter: &str) -> &str {
    let mut carriers = ["roce_", "tcp_", "verbs_"].into_iter();
    (carriers.find_map(|carrier| counter.strip_prefix(carrier))).unwrap_or(counter)
}
