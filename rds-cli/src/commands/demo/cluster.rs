//! The demo's daemons and their files.
//!
//! `cargo run` builds one binary, so each daemon is this program again, running `rdsd`'s code.
//! It stops when its standard input closes, which the kernel sees to however the demo ends.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, io, thread};

use tempfile::TempDir;

use crate::daemon;
use crate::failure::{Context, Failure, Result};
use crate::wait::Interrupt;

pub const DAEMON_COMMAND: &str = "demo-daemon";

/// The longest that any step of the demo may take.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, clap::Args)]
pub struct DaemonArgs {
    #[arg(last = true)]
    rdsd_args: Vec<std::ffi::OsString>,
}

/// The child's side.
pub fn run_daemon(args: DaemonArgs) -> Result<()> {
    let argv = std::iter::once("rdsd".into()).chain(args.rdsd_args);
    let daemon = <daemon::Args as clap::Parser>::try_parse_from(argv)?.start()?;
    let stopper = daemon.stopper();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        stopper.stop();
    });
    Ok(daemon.run()?)
}

pub struct Cluster {
    // Declared first, so that the daemons are gone before their directory is removed.
    pub nodes: [Node; 2],
    directory: TempDir,
}

impl Cluster {
    pub fn start(interrupt: &Interrupt) -> Result<Self> {
        let directory = make_directory()?;
        // Away from 127.0.0.1, where a real daemon may be, and from any other demo.
        let (b, c) = (fastrand::u8(1..255), fastrand::u8(..));
        let spawn = |d| Node::spawn(Ipv4Addr::new(127, b, c, d), directory.path());
        let mut cluster = Self {
            nodes: [spawn(10)?, spawn(20)?],
            directory,
        };

        let sockets = cluster.nodes.each_ref().map(|node| node.socket.clone());
        cluster.wait_until("the daemons to be ready", interrupt, || {
            sockets
                .iter()
                .all(|socket| UnixStream::connect(socket).is_ok())
        })?;
        Ok(cluster)
    }

    /// Waits for `condition`, unless a signal comes or a daemon dies first.
    pub fn wait_until(
        &mut self,
        what: &str,
        interrupt: &Interrupt,
        mut condition: impl FnMut() -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            interrupt.check()?;
            self.check_alive()?;
            if Instant::now() > deadline {
                return Err(Failure::new(format!("timed out waiting for {what}")));
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    fn check_alive(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            if let Some(status) = node.process.try_wait()? {
                return Err(Failure::new(format!("the daemon on {node} ended early"))
                    .caused_by(status)
                    .hint("`RDS_LOG=debug rds-cli demo` shows its log"));
            }
        }
        Ok(())
    }

    /// Cleans up as dropping does, and says if that fails.
    pub fn stop(self) -> Result<()> {
        for mut node in self.nodes {
            let status = node.stop()?;
            if !status.success() {
                let error = format!("the daemon on {node} did not stop cleanly");
                return Err(Failure::new(error).caused_by(status));
            }
        }
        let path = self.directory.path().to_owned();
        self.directory
            .close()
            .context(format_args!("cannot remove {}", path.display()))
    }
}

/// On tmpfs, like a real daemon's state, unless the user has chosen a place.
fn make_directory() -> Result<TempDir> {
    let make_in = |parent: &Path| {
        tempfile::Builder::new()
            .prefix("rds-demo-")
            .tempdir_in(parent)
    };
    if env::var_os("TMPDIR").is_none()
        && let Ok(directory) = make_in(Path::new("/dev/shm"))
    {
        return Ok(directory);
    }
    make_in(&env::temp_dir()).map_err(|error| {
        Failure::new("cannot make a directory for the demo")
            .caused_by(error)
            .hint("set TMPDIR to a directory that you can write to")
    })
}

pub struct Node {
    pub addr: Ipv4Addr,
    pub socket: PathBuf,
    command: Command,
    process: Child,
}

impl Node {
    fn spawn(addr: Ipv4Addr, directory: &Path) -> Result<Self> {
        let socket = directory.join(format!("{addr}.sock"));
        let mut command = Command::new(env::current_exe().context("cannot find this program")?);
        command
            .args([DAEMON_COMMAND, "--", "--addr", &addr.to_string()])
            .arg("--socket")
            .arg(&socket)
            .arg("--state-dir")
            .arg(directory.join(addr.to_string()))
            .env("RDS_LOG", env::var_os("RDS_LOG").unwrap_or("error".into()))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            // Ctrl-C then reaches only the demo, which takes things down in order.
            .process_group(0);
        Ok(Self {
            addr,
            socket,
            process: command.spawn().context("cannot start a daemon")?,
            command,
        })
    }

    /// `kill -9`, then after `outage` a new daemon on the same state.
    pub fn kill_and_restart(&mut self, outage: Duration) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        thread::sleep(outage);
        self.process = self.command.spawn().context("cannot restart a daemon")?;
        Ok(())
    }

    fn stop(&mut self) -> io::Result<std::process::ExitStatus> {
        drop(self.process.stdin.take());
        let deadline = Instant::now() + PATIENCE;
        while self.process.try_wait()?.is_none() {
            if Instant::now() > deadline {
                self.process.kill()?;
            }
            thread::sleep(POLL_INTERVAL);
        }
        self.process.wait()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.addr, self.process.id())
    }
}
