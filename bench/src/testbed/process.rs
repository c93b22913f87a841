//! A child process that cannot outlive its handle, or the harness.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

const LOG_LINES_SHOWN: usize = 15;

pub struct Process {
    pub name: String,
    child: Child,
    log: PathBuf,
    lines: mpsc::Receiver<String>,
    asked_to_exit: bool,
    was_killed: bool,
}

impl Process {
    pub fn spawn(name: String, command: &[String], log: PathBuf) -> Result<Self> {
        // The kernel ends the child even if the harness is killed outright. A process group of its
        // own keeps Ctrl-C from it, so that the harness alone decides the order of the clean-up.
        let mut child = Command::new("setpriv")
            .process_group(0)
            .args(["--pdeathsig", "KILL"])
            .args(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?)
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;

        let (sender, lines) = mpsc::channel();
        let stdout = child.stdout.take().expect("standard output is piped");
        std::thread::spawn(move || {
            let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Ok(Self {
            name,
            child,
            log,
            lines,
            asked_to_exit: false,
            was_killed: false,
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().context("its input is closed")?;
        Ok(stdin.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Gives `None` after the timeout, or at once at the end of the output.
    pub fn read_line(&self, timeout: Duration) -> Option<String> {
        self.lines.recv_timeout(timeout).ok()
    }

    /// Asks a process that reads its input to exit.
    pub fn close_input(&mut self) {
        self.asked_to_exit = true;
        self.child.stdin = None;
    }

    /// Asks a daemon to exit.
    pub fn terminate(&mut self) -> Result<()> {
        self.asked_to_exit = true;
        // Once reaped, the id may be another process's.
        if self.exit_status()?.is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        }
        Ok(())
    }

    /// Ends it with no warning, which then counts as no failure.
    pub fn kill(&mut self) -> Result<()> {
        self.was_killed = true;
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }

    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// The exit status, if the process ended unasked or badly.
    pub fn failure(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.exit_status()?;
        Ok(status.filter(|status| !(self.was_killed || self.asked_to_exit && status.success())))
    }

    /// The time that its threads have run, in user space and in the kernel.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total_ns = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid()))? {
            // In nanoseconds, where `stat` counts hundredths of a second.
            let schedstat = fs::read_to_string(thread?.path().join("schedstat"))?;
            let run_ns = schedstat.split(' ').next().unwrap_or_default();
            total_ns += run_ns.parse::<u64>()?;
        }
        Ok(Duration::from_nanos(total_ns))
    }

    /// Its resident memory, with an even share of each page that others map too.
    pub fn resident_kib(&self) -> Result<u64> {
        self.memory_kib("Pss:")
    }

    /// The same with shared pages in full, as if it were alone on its host.
    pub fn whole_resident_kib(&self) -> Result<u64> {
        self.memory_kib("Rss:")
    }

    fn memory_kib(&self, field: &str) -> Result<u64> {
        let totals = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid()))?;
        let amount = totals.lines().find_map(|line| line.strip_prefix(field));
        let amount = amount.with_context(|| format!("the kernel reports no {field}"))?;
        Ok(amount.trim_end_matches("kB").trim().parse()?)
    }

    /// The end of its standard error, each line after a newline and under the process's name.
    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let skipped = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
        let label = |line| format!("\n{}: {line}", self.name);
        log.lines().skip(skipped).map(label).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
