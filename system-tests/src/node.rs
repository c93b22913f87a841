//! A running `rdsd`, and commands that talk to it.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Binaries, Host, Process, run};

/// An address that neither a parallel test nor the user's own daemon has.
pub fn random_loopback() -> IpAddr {
    [
        127,
        fastrand::u8(1..255),
        fastrand::u8(..),
        fastrand::u8(1..255),
    ]
    .into()
}

#[derive(Debug)]
pub struct Node {
    // Declared first, so that the daemon is gone before its directory is removed.
    pub daemon: Process,
    setup: Setup,
}

/// What it takes to start the same daemon again.
#[derive(Debug)]
struct Setup {
    binaries: Binaries,
    addr: IpAddr,
    host: Option<Host>,
    extra_args: Vec<String>,
    directory: TempDir,
}

impl Node {
    /// Starts a daemon on a loopback address, and waits until it is ready.
    pub fn on_loopback(binaries: &Binaries, addr: IpAddr, extra_args: &[&str]) -> Self {
        assert!(addr.is_loopback());
        Self::start(binaries, addr, None, extra_args)
    }

    /// Starts a daemon in a network namespace, and waits until it is ready.
    pub fn on_host(binaries: &Binaries, host: &Host) -> Self {
        Self::start(binaries, host.addr, Some(host.clone()), &["--insecure"])
    }

    fn start(binaries: &Binaries, addr: IpAddr, host: Option<Host>, extra_args: &[&str]) -> Self {
        let setup = Setup {
            binaries: binaries.clone(),
            addr,
            host,
            extra_args: extra_args.iter().map(|&arg| arg.into()).collect(),
            directory: TempDir::with_prefix_in("rds-test-", "/dev/shm").unwrap(),
        };
        Self {
            daemon: setup.launch(),
            setup,
        }
    }

    /// Starts the daemon again, on the same socket and state, after it has ended.
    pub fn restart(&mut self) {
        assert!(!self.daemon.is_running());
        self.daemon = self.setup.launch();
    }

    pub fn addr(&self) -> IpAddr {
        self.setup.addr
    }

    /// `HOST:PORT` for one of its ports.
    pub fn dest(&self, port: u16) -> String {
        SocketAddr::new(self.addr(), port).to_string()
    }

    pub fn socket(&self) -> PathBuf {
        self.setup.socket()
    }

    /// `rds-cli` for this daemon. It needs only the socket, so it runs outside any namespace.
    pub fn cli(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.setup.binaries.cli);
        command.arg("--socket").arg(self.socket()).args(args);
        command
    }

    /// Starts `recv` or `bench serve`, and waits until it has bound its port.
    pub fn listen(&self, args: &[&str]) -> Process {
        let mut listener = Process::spawn(&mut self.cli(args));
        listener.wait_for_stderr("listening on ");
        listener
    }

    /// `rds-cli info --json`.
    pub fn info(&self) -> Value {
        run(&mut self.cli(&["info", "--json"])).succeeds().json()
    }
}

impl Setup {
    fn socket(&self) -> PathBuf {
        self.directory.path().join("rds.sock")
    }

    fn launch(&self) -> Process {
        let mut command = match &self.host {
            Some(host) => host.command(&self.binaries.rdsd),
            None => Command::new(&self.binaries.rdsd),
        };
        command
            .args(["--addr", &self.addr.to_string()])
            .arg("--socket")
            .arg(self.socket())
            .arg("--state-dir")
            .arg(self.directory.path().join("state"))
            .args(&self.extra_args);
        let mut daemon = Process::spawn(&mut command);
        // The path alone could be what a killed daemon left.
        daemon.wait_until("ready", |_| UnixStream::connect(self.socket()).is_ok());
        daemon
    }
}
