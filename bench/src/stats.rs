//! Order statistics: the only kind that a noisy machine leaves meaningful.

use serde::Serialize;

/// The samples of one figure, in brief.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Summary {
    pub fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        Some(Self {
            min: *sorted.first()?,
            max: *sorted.last()?,
            median: f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]),
        })
    }
}

/// The least value that `per_mille` thousandths of `sorted` do not exceed (the nearest rank).
pub fn percentile(sorted: &[u64], per_mille: usize) -> Option<u64> {
    let rank = (sorted.len() * per_mille).div_ceil(1000);
    sorted.get(rank.saturating_sub(1)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_widens_the_range_and_leaves_the_median() {
        let Summary { median, min, max } = Summary::of(&[900.0, 1.0, 2.0]).unwrap();
        assert_eq!((median, min, max), (2.0, 1.0, 900.0));
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(Summary::of(&[8.0, 1.0, 4.0, 2.0]).unwrap().median, 3.0);
    }

    #[test]
    fn percentiles_are_nearest_ranks() {
        let thousand: Vec<u64> = (1..=1000).collect();
        let found = [0, 500, 990, 999, 1000].map(|each| percentile(&thousand, each).unwrap());
        assert_eq!(found, [1, 500, 990, 999, 1000]);
    }

    #[test]
    fn a_percentile_finer_than_the_samples_is_the_worst_of_them() {
        assert_eq!(percentile(&[1, 2, 70], 999), Some(70));
    }

    #[test]
    fn no_samples_give_no_figure() {
        assert_eq!(Summary::of(&[]), None);
        assert_eq!(percentile(&[], 500), None);
    }
}
