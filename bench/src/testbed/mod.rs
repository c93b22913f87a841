//! Hosts, the processes on them, and bounded waits. Dropping a [`Testbed`] removes all of it.
//!
//! A host is a network namespace with no name, held by a process. So nothing is mounted or added to
//! the machine's own network, and the kernel removes a host when its processes are gone.

pub mod faults;
mod process;
pub mod topology;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tempfile::TempDir;

pub use self::process::Process;

/// A trial can have hundreds of processes.
const LOGS_SHOWN: usize = 4;
/// The limit of every wait. It has to cover TCP's back-off under loss, and callgrind.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a long wait looks for Ctrl-C and for processes that have died.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// A program that a suite runs, and the Debian package that has it.
#[derive(Clone, Copy)]
pub struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

/// Checks that testbeds can be made here, and turns signals into errors so that they get dropped.
pub fn prepare(tools: impl Iterator<Item = Tool>) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "making network namespaces needs root"
    );
    let path = std::env::var_os("PATH").unwrap_or_default();
    let installed = |program| std::env::split_paths(&path).any(|dir| dir.join(program).exists());
    let mut missing: Vec<_> = tools
        .filter(|tool| !installed(tool.program))
        .map(|tool| tool.package)
        .collect();
    missing.sort_unstable();
    missing.dedup();
    ensure!(
        missing.is_empty(),
        "these suites need packages that are not installed\n  hint: apt-get install {}",
        missing.join(" ")
    );
    // For the pipes of hundreds of processes, and for the workers that hold many sockets.
    let mut open_files = getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    setrlimit(Resource::Nofile, open_files)?;
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    pub addr: Ipv4Addr,
    holder_pid: u32,
}

impl Host {
    /// The same namespace under one of its loopback addresses, which can have a daemon of its own.
    pub fn loopback(self, index: u16) -> Self {
        let addr = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + u32::from(index));
        Self { addr, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ProcessId(usize);

pub struct Testbed {
    processes: Vec<Process>,
    /// On tmpfs, as a daemon's socket and state are.
    scratch: TempDir,
    tcp_congestion: Option<String>,
    /// Of its links.
    pub mtu: usize,
}

impl Testbed {
    pub fn new(tcp_congestion: Option<String>) -> Result<Self> {
        Ok(Self {
            processes: Vec::new(),
            scratch: TempDir::with_prefix_in("rds-bench-", "/dev/shm")?,
            tcp_congestion,
            mtu: topology::MTU,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn process(&mut self, id: ProcessId) -> &mut Process {
        &mut self.processes[id.0]
    }

    /// Makes a host with no links yet.
    fn add_host(&mut self, addr: Ipv4Addr) -> Result<Host> {
        let command = ["unshare", "--net", "cat"].map(String::from);
        let holder = self.start(format!("host {addr}"), &command)?;
        // Only after the echo is the holder sure to have left the machine's own namespace.
        self.ask(holder, "ready")?;
        self.read_line(holder)?;
        let holder_pid = self.process(holder).pid();
        Ok(Host { addr, holder_pid })
    }

    /// Starts a process on `host`. If it exits before it is asked to, the next wait fails.
    pub fn spawn(&mut self, host: Host, name: &str, command: &[String]) -> Result<ProcessId> {
        let namespace = format!("--net=/proc/{}/ns/net", host.holder_pid);
        let command = [&["nsenter".to_owned(), namespace], command].concat();
        self.start(format!("{name} on {}", host.addr), &command)
    }

    fn start(&mut self, name: String, command: &[String]) -> Result<ProcessId> {
        let id = self.processes.len();
        let log = self.path(&format!("{id}.log"));
        self.processes.push(Process::spawn(name, command, log)?);
        Ok(ProcessId(id))
    }

    /// Runs a shell script on `host` to its end, and returns what it printed.
    fn shell(&mut self, host: Host, script: &str) -> Result<String> {
        let command = ["sh", "-ec", script].map(String::from);
        self.output(host, &format!("`{script}`"), &command)
    }

    /// Runs a command on `host` to its end, and returns what it printed.
    pub fn output(&mut self, host: Host, name: &str, command: &[String]) -> Result<String> {
        let id = self.spawn(host, name, command)?;
        self.process(id).close_input();
        self.wait_for_exit(id)?;
        let process = self.processes.pop().expect("it was just started");
        Ok(std::iter::from_fn(|| process.read_line(PATIENCE)).collect())
    }

    pub fn ask(&mut self, id: ProcessId, line: &str) -> Result<()> {
        if let Err(error) = self.process(id).write_line(line) {
            // The reason that it died says more than a broken pipe does.
            self.wait_for_exit(id)?;
            return Err(error);
        }
        Ok(())
    }

    pub fn read_line(&mut self, id: ProcessId) -> Result<String> {
        let awaited = format!("{} to answer", self.process(id).name);
        self.wait_for(&awaited, |bed| {
            Ok(bed.process(id).read_line(WATCH_INTERVAL))
        })
    }

    pub fn wait_for_exit(&mut self, id: ProcessId) -> Result<()> {
        let awaited = format!("{} to exit", self.process(id).name);
        self.wait_for(&awaited, |bed| bed.process(id).exit_status())?;
        self.watch()
    }

    /// Repeats `attempt`, ever less often, until it gives a value.
    pub fn wait_for<T>(
        &mut self,
        awaited: &str,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            self.watch()?;
            let waited = start.elapsed();
            if waited > PATIENCE {
                let tails = self.processes.iter().map(Process::log_tail);
                let logs: String = tails
                    .filter(|tail| !tail.is_empty())
                    .take(LOGS_SHOWN)
                    .collect();
                bail!("waited {PATIENCE:?} for {awaited}{logs}");
            }
            std::thread::sleep((waited / 4).clamp(Duration::from_micros(500), WATCH_INTERVAL));
        }
    }

    pub fn sleep(&mut self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            std::thread::sleep(left.min(WATCH_INTERVAL));
            self.watch()?;
        }
        Ok(())
    }

    /// Fails after Ctrl-C, or if any process has failed.
    fn watch(&mut self) -> Result<()> {
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        // One death often causes another, so name them all.
        let mut failures = Vec::new();
        for process in &mut self.processes {
            if let Some(status) = process.failure()? {
                let (name, log) = (&process.name, process.log_tail());
                failures.push(format!("{name} ended with {status}{log}"));
            }
        }
        if !failures.is_empty() {
            bail!(failures.join("\n"));
        }
        Ok(())
    }
}
