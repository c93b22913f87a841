//! The latest word from the daemon, and how stale it is.

use std::time::{Duration, Instant};

use super::model::Model;
use super::sampler::Sample;
use crate::failure::{Failure, Result};

/// How late a sample may be before the daemon is said to be silent.
const GRACE: Duration = Duration::from_millis(1500);

#[derive(Debug)]
pub struct Monitor {
    interval: Duration,
    last_heard: Instant,
    model: Option<Model>,
    /// Why the last attempt brought no sample.
    failure: Option<Failure>,
    intervals: u64,
}

#[derive(Debug)]
pub struct Absence {
    pub lasted: Duration,
    pub why: String,
}

impl Monitor {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            last_heard: now,
            model: None,
            failure: None,
            intervals: 0,
        }
    }

    /// Fails only if the daemon has never answered. One that has is waited for.
    pub fn take(&mut self, sample: Result<Box<Sample>>) -> Result<()> {
        let sample = match sample {
            Ok(sample) => *sample,
            Err(failure) if self.model.is_none() => return Err(failure),
            Err(failure) => {
                self.failure = Some(failure);
                return Ok(());
            }
        };
        let elapsed = sample.taken.saturating_duration_since(self.last_heard);
        let model = Model::new(sample.node, self.model.take(), elapsed, self.interval);
        self.intervals += u64::from(model.rates.is_some());
        (self.model, self.failure, self.last_heard) = (Some(model), None, sample.taken);
        Ok(())
    }

    pub fn model(&self) -> Option<&Model> {
        self.model.as_ref()
    }

    /// How many samples have given rates.
    pub fn intervals(&self) -> u64 {
        self.intervals
    }

    pub fn absence(&self, now: Instant) -> Option<Absence> {
        let lasted = now.saturating_duration_since(self.last_heard);
        let why = match &self.failure {
            Some(failure) => failure.to_line(),
            None if self.model.is_none() || lasted > self.interval + GRACE => {
                "it does not answer, and may be paused or stuck".into()
            }
            None => return None,
        };
        Some(Absence { lasted, why })
    }
}
