//! The user-space instructions that rds spends on a small datagram, counted by callgrind.
//!
//! Instructions are exact, but how many run depends on scheduling: on how long a side spins, and on
//! how much it finds to batch. So all four processes share one CPU under `SCHED_FIFO`, where each
//! runs until it sleeps or yields, and the order of their turns no longer depends on the clock.
//! Start-up and exit cancel out in the difference between a long stream and a short one.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Run, SMALL, Turn, interleaved};
use crate::contender::Contender;
use crate::options::Effort;
use crate::report::{Figure, Heading, Unit};
use crate::testbed::topology::Offloads;
use crate::trial::Trial;

const EFFORT: Effort = Effort {
    rounds: 3,
    duration: Duration::ZERO,
};
/// Long enough to fill every ring and window.
const SHORT_STREAM: u64 = 200_000;
const LONG_STREAM: u64 = 1_200_000;

/// Each process's name in a trial, and its row.
const PROCESSES: [(&str, &str); 4] = [
    ("sender", "Sender"),
    ("sender-rdsd", "Sender's daemon"),
    ("receiver-rdsd", "Receiver's daemon"),
    ("receiver", "Receiver"),
];

pub fn count(run: &mut Run) -> Result<()> {
    let rounds = run.options.effort(EFFORT).rounds;
    let extra = LONG_STREAM - SHORT_STREAM;
    let heading = Heading {
        title: "Instructions per datagram",
        caption: format!(
            "User space only, in a saturated {SMALL} B stream on one CPU; {rounds} × {extra} \
             datagrams. The sender and receiver include making and checking the payload."
        ),
        baseline: None,
    };

    for turn in interleaved(&run.options.contenders_among(&[Contender::Rds]), rounds) {
        let counts = per_datagram(run, turn, 0)?;
        let mut record = |label, sample| {
            let figure = Figure::new(label, Unit::Instructions);
            run.report.record(&heading, figure, turn.who, sample);
        };
        for ((_, label), &count) in PROCESSES.into_iter().zip(&counts) {
            record(label, count);
        }
        record("All four", counts.iter().sum());
    }
    Ok(())
}

/// What each of [`PROCESSES`] spends on a datagram, with so many idle sockets on both hosts.
pub(super) fn per_datagram(run: &mut Run, turn: Turn, idle: usize) -> Result<Vec<f64>> {
    let keep_in = run.options.keep_profiles.as_deref();
    let mut counts = |datagrams| {
        let what = format!("{datagrams} datagrams under callgrind, {idle} idle sockets");
        run.trial(turn, &what, |trial| {
            profile(trial, datagrams, idle, keep_in)
        })
    };
    let (short, long) = (counts(SHORT_STREAM)?, counts(LONG_STREAM)?);
    let extra = (LONG_STREAM - SHORT_STREAM) as f64;
    let each = |(short, long)| (long as f64 - short as f64) / extra;
    Ok(short.into_iter().zip(long).map(each).collect())
}

/// Streams so many datagrams, and returns the instructions of each of [`PROCESSES`].
fn profile(
    trial: &mut Trial,
    datagrams: u64,
    idle: usize,
    keep_in: Option<&Path>,
) -> Result<Vec<u64>> {
    let dir = keep_in.map_or_else(|| trial.bed.path("profiles"), Path::to_owned);
    fs::create_dir_all(&dir)?;
    let file = move |name: &str| dir.join(format!("callgrind.out.{name}.{datagrams}"));
    let (cpu, file_for_wrapper) = (last_allowed_cpu()?, file.clone());
    let open_files = 1024 + idle * 3 / 2;
    // Callgrind would take minutes over the idle sockets, so it is off while they come and go.
    let pauses = idle > 0;
    let vgdb_prefix = format!("--vgdb-prefix={}", trial.bed.path("vgdb").display());
    let prefix_for_wrapper = vgdb_prefix.clone();
    trial.limit = Some(datagrams);
    trial.wrapper = Some(Box::new(move |name| {
        if PROCESSES.iter().all(|&(counted, _)| counted != name) {
            return Vec::new();
        }
        // Under valgrind a program cannot raise its own limit on open files.
        let command = format!(
            "prlimit --nofile={open_files} taskset -c {cpu} chrt --fifo 1 valgrind -q --tool=callgrind"
        );
        let output = format!("--callgrind-out-file={}", file_for_wrapper(name).display());
        let control: &[&str] = if pauses && name.ends_with("rdsd") {
            &["--instr-atstart=no", &prefix_for_wrapper]
        } else {
            &["--vgdb=no"]
        };
        let words = command
            .split(' ')
            .chain(control.iter().copied())
            .chain([&*output]);
        words.map(String::from).collect()
    }));

    let [from, to] = trial.bed.pair(Offloads::Default)?;
    let mut paused = Vec::new();
    for (host, name) in [(to, "receiver-rdsd"), (from, "sender-rdsd")] {
        let daemon = trial.start_daemon(host, name)?;
        paused.extend(pauses.then_some(trial.bed.process(daemon).pid()));
        trial.hold_sockets(host, idle)?;
    }
    let instrument = |trial: &mut Trial, state| {
        paused.iter().try_for_each(|pid| {
            let pid = format!("--pid={pid}");
            let command = ["vgdb", &vgdb_prefix, &pid, "instrumentation", state];
            (trial.bed.output(to, "vgdb", &command.map(String::from))).map(drop)
        })
    };
    instrument(trial, "on")?;
    let flow = trial.stream(Contender::Rds, SMALL, &[from], to)?;
    trial.outcome(flow.server)?;
    instrument(trial, "off")?;
    trial.shut_down()?;

    let read = |(name, _)| {
        let profile = fs::read_to_string(file(name))?;
        total_instructions(&profile).with_context(|| format!("the {name}'s profile has no total"))
    };
    PROCESSES.into_iter().map(read).collect()
}

fn last_allowed_cpu() -> Result<usize> {
    let allowed = sched_getaffinity(None)?;
    let last = (0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu));
    last.context("no CPU is allowed")
}

fn total_instructions(profile: &str) -> Option<u64> {
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals:"));
    total?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_that_was_cut_short_has_no_total() {
        let body = "events: Ir\nfn=(1) main\n16 20\n";
        assert_eq!(total_instructions(body), None);
        assert_eq!(total_instructions(&format!("{body}totals: 20\n")), Some(20));
    }
}
