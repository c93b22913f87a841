//! The ends of a stream through rds's other interfaces. Python's are in `worker.py`.

mod librds;
mod preload;
mod tokio;

use std::convert::Infallible;

use anyhow::{Result, bail};

use super::protocol::Job;
use super::{Control, play};
use crate::contender::Contender;

pub fn run(job: &Job, control: &Control) -> Result<Infallible> {
    match job.contender {
        Contender::C => play::<librds::Librds>(job, control),
        Contender::Preload => play::<preload::Preload>(job, control),
        Contender::Tokio => tokio::play(job, control),
        other => bail!("{} has a worker of its own", other.name()),
    }
}
