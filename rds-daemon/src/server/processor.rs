//! Keeping the loop on one processor.

use std::cell::Cell;
use std::thread;

use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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

fn pin_thread(cpu: usize) -> Result<(), Error> {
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

thread_local! {
    /// Where this thread ran before it was pinned.
    static FORMER_CPUS: Cell<Option<CpuSet>> = const { Cell::new(None) };
}

/// Keeps this thread on one processor until it is dropped.
pub(super) struct Pinned(());

impl Pinned {
    pub fn to(cpu: usize) -> Result<Self, Error> {
        FORMER_CPUS.set(sched_getaffinity(None).ok());
        pin_thread(cpu).map(Self)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        move_to(FORMER_CPUS.take());
    }
}

/// Wraps a new thread's work, so that it does not take the pinned loop's processor.
pub(super) fn unpinned(work: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let cpus = FORMER_CPUS.get();
    move || {
        move_to(cpus);
        work();
    }
}

fn move_to(cpus: Option<CpuSet>) {
    // If they have all been taken away, the thread stays where it is.
    let _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinning_reaches_neither_helpers_nor_the_time_after() {
        let cpus = || sched_getaffinity(None).unwrap();
        let before = cpus();
        let pinned = Pinned::to(rustix::thread::sched_getcpu()).unwrap();
        assert_eq!(cpus().count(), 1);
        let helper = thread::spawn(unpinned(move || assert_eq!(cpus(), before)));
        helper.join().unwrap();
        drop(pinned);
        assert_eq!(cpus(), before);
    }
}
