//! Keeping the loop on one processor.

use std::thread;

use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::Error;

const HINT: &str =
    "`lscpu --extended` lists the processors, from 0; a container or a cpuset may have fewer";

fn no_such(cpu: usize) -> Error {
    Error::new(format!(
        "cannot run on CPU {cpu}: this process has no such processor"
    ))
    .hint_at(HINT)
}

pub(super) fn check(cpu: usize) -> Result<(), Error> {
    if cpu < CpuSet::MAX_CPU {
        Ok(())
    } else {
        Err(no_such(cpu))
    }
}

pub(super) fn pin_thread(cpu: usize) -> Result<(), Error> {
    check(cpu)?;
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).map_err(|errno| match errno {
        Errno::INVAL => no_such(cpu),
        _ => Error::cannot(format_args!("run on CPU {cpu}"), errno),
    })
}

/// Finds out without moving the caller, whose later threads would follow it. The caller's own mask
/// would not tell: it leaves out the isolated processors, which are the best choice.
pub(super) fn try_pinning(cpu: usize) -> Result<(), Error> {
    let trial = thread::Builder::new().spawn(move || pin_thread(cpu));
    let trial = trial.map_err(|cause| Error::cannot("start a thread", cause))?;
    trial.join().expect("pinning does not panic")
}
