//! A child process whose output can be watched, and that does not outlive its test.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, thread};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::eventually;

/// Runs `command` to its end, with an empty input.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).finish()
}

#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    // Files, unlike pipes, never hold the child up.
    stdout: File,
    stderr: File,
}

impl Process {
    /// Starts `command` with a pipe for its input, and collects its output.
    pub fn spawn(command: &mut Command) -> Self {
        Self::start(command, None)
    }

    /// Like `spawn`, with standard output going to `stdout`.
    pub fn spawn_into(command: &mut Command, stdout: impl Into<Stdio>) -> Self {
        Self::start(command, Some(stdout.into()))
    }

    fn start(command: &mut Command, redirect: Option<Stdio>) -> Self {
        let name = format!("{command:?}");
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = command
            .stdin(Stdio::piped())
            .stdout(redirect.unwrap_or_else(|| stdout.try_clone().unwrap().into()))
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        // Or `command` would keep the write end of a caller's pipe open.
        command.stdout(Stdio::null());
        Self {
            name,
            child,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Its input, which stays open until the caller drops it.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("the input is taken once")
    }

    /// Writes `input` from a thread, then closes the input. The child need not read it all.
    pub fn feed(mut self, input: impl Into<Vec<u8>>) -> Self {
        let (mut stdin, input) = (self.take_stdin(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        self
    }

    pub fn stdout(&self) -> Vec<u8> {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr)).into_owned()
    }

    /// Waits until `condition` holds, and fails at once if the process ends without it.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let mut holds = false;
        eventually(|| {
            let has_ended = !self.is_running();
            holds = condition(self);
            holds || has_ended
        });
        assert!(holds, "{} never got to: {what}", self.name);
    }

    #[track_caller]
    pub fn wait_for_stdout(&mut self, text: &str) {
        self.wait_until(text, |this| {
            String::from_utf8_lossy(&this.stdout()).contains(text)
        });
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) {
        self.wait_until(text, |this| this.stderr().contains(text));
    }

    /// Closes its input, unless that was taken, and waits for it to end.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        drop(self.child.stdin.take());
        assert!(
            eventually(|| !self.is_running()),
            "{} did not end",
            self.name
        );
        Finished {
            name: self.name.clone(),
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Finished {
        self.signal(signal);
        self.finish()
    }

    /// `kill -9`, which must be what ends it.
    #[track_caller]
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        assert!(was_killed, "{} ended by itself: {status}", self.name);
    }

    /// The name of the program that it is running now.
    pub fn program(&self) -> String {
        let name = fs::read_to_string(format!("/proc/{}/comm", self.pid()));
        name.unwrap_or_default().trim_end().into()
    }

    /// The most memory that it has had resident, shared mappings included.
    pub fn peak_resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status_field(&status, "VmHWM:").unwrap() << 10
    }

    /// What it has now, less files and shared mappings.
    pub fn private_memory(&self) -> PrivateMemory {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        PrivateMemory {
            allocated_bytes: status_field(&status, "VmData:").unwrap() << 10,
            resident_bytes: status_field(&status, "RssAnon:").unwrap() << 10,
        }
    }

    /// The processes that it has started and not yet reaped.
    pub fn children(&self) -> Vec<u32> {
        let is_child = |pid: &u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status_field(&status, "PPid:") == Some(self.pid().into())
        };
        let names = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.file_name());
        names
            .filter_map(|name| name.to_str()?.parse().ok())
            .filter(is_child)
            .collect()
    }

    /// What it has used so far, in all its threads.
    pub fn usage(&self) -> Usage {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        // User and system time are the 12th and 13th fields after the parenthesised name.
        let fields = stat
            .rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2);
        let ticks: u64 = fields.map(|field| field.parse::<u64>().unwrap()).sum();
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let sleeps = |task: fs::DirEntry| {
            let status = fs::read_to_string(task.path().join("status")).ok()?;
            status_field(&status, "voluntary_ctxt_switches:")
        };
        Usage {
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            wake_ups: tasks.flatten().filter_map(sleeps).sum(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- standard error of {}\n{}", self.name, self.stderr());
        }
    }
}

/// Reads without moving the offset, which the child shares.
fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn status_field(status: &str, name: &str) -> Option<u64> {
    status.lines().find_map(|line| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu: Duration,
    pub wake_ups: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct PrivateMemory {
    pub allocated_bytes: u64,
    pub resident_bytes: u64,
}

impl fmt::Display for PrivateMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (allocated, resident) = (self.allocated_bytes >> 10, self.resident_bytes >> 10);
        write!(f, "{allocated} KiB ({resident} resident)")
    }
}

/// How a process ended. The assertions return `self`, so that they chain.
pub struct Finished {
    name: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Checks that standard error holds each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} from {self:?}");
        }
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Standard output as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Standard output as one JSON value a line.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {self:?}"));
        self.text().lines().map(parse).collect()
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            status,
            stderr,
            ..
        } = self;
        write!(
            f,
            "{name}: {status}\nstdout: {:.2000}\nstderr: {stderr}",
            self.text()
        )
    }
}
