//! A running `rdsd`, and commands that talk to it.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use rds_proto::local::{Info, SessionInfo};
use rds_sock::{DaemonClient, RdsSocket};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Binaries, Host, KeyFile, Process, Signal, run};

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
    /// Holds nothing but the socket.
    directory: TempDir,
    state_dir: PathBuf,
    _state_parent: TempDir,
}

impl Node {
    /// Starts a daemon on a loopback address, and waits until it is ready.
    pub fn on_loopback(binaries: &Binaries, addr: IpAddr, extra_args: &[&str]) -> Self {
        assert!(addr.is_loopback());
        Self::start(binaries, addr, None, None, extra_args)
    }

    /// Starts a daemon in a network namespace, and waits until it is ready.
    pub fn on_host(binaries: &Binaries, host: &Host) -> Self {
        Self::on_host_with(binaries, host, &[])
    }

    /// Like `on_host`, with more arguments.
    pub fn on_host_with(binaries: &Binaries, host: &Host, extra_args: &[&str]) -> Self {
        let args = [&["--insecure"], extra_args].concat();
        Self::start(binaries, host.addr, Some(host), None, &args)
    }

    /// Like `on_host_with`, with a cluster key in place of `--insecure`.
    pub fn on_host_keyed(
        binaries: &Binaries,
        host: &Host,
        keys: &KeyFile,
        extra_args: &[&str],
    ) -> Self {
        let args = [&keys.args(), extra_args].concat();
        Self::start(binaries, host.addr, Some(host), None, &args)
    }

    /// Like `on_host`, with the daemon's state in `state_dir`.
    pub fn with_state_in(binaries: &Binaries, host: &Host, state_dir: &Path) -> Self {
        Self::start(
            binaries,
            host.addr,
            Some(host),
            Some(state_dir),
            &["--insecure"],
        )
    }

    fn start(
        binaries: &Binaries,
        addr: IpAddr,
        host: Option<&Host>,
        state_dir: Option<&Path>,
        extra_args: &[&str],
    ) -> Self {
        let [directory, state_parent] =
            [(); 2].map(|()| TempDir::with_prefix_in("rds-test-", "/dev/shm").unwrap());
        let setup = Setup {
            binaries: binaries.clone(),
            addr,
            host: host.cloned(),
            extra_args: extra_args.iter().map(|&arg| arg.into()).collect(),
            directory,
            state_dir: state_dir.map_or_else(|| state_parent.path().join("state"), Path::to_owned),
            _state_parent: state_parent,
        };
        let mut node = Self {
            daemon: setup.launch(),
            setup,
        };
        node.wait_until_ready();
        node
    }

    /// Starts the daemon again, on the same socket and state, after it has ended.
    pub fn restart(&mut self) {
        self.begin_restart();
        self.wait_until_ready();
    }

    /// Like `restart`, but returns as soon as the new process is `rdsd`, before it is ready.
    pub fn begin_restart(&mut self) {
        assert!(!self.daemon.is_running());
        self.daemon = self.setup.launch();
        self.daemon
            .wait_until("exec", |daemon| daemon.program() == "rdsd");
    }

    /// Sends SIGHUP, and returns the line in which the log gives the outcome.
    #[track_caller]
    pub fn try_reload(&mut self) -> String {
        let before = self.daemon.stderr().len();
        let outcome = |daemon: &Process| {
            let log = daemon.stderr();
            let mut lines = log[before..].split_inclusive('\n');
            let line = lines.find(|line| line.contains("reloaded") && line.ends_with('\n'));
            line.map(String::from)
        };
        self.daemon.signal(Signal::HUP);
        (self.daemon).wait_until("a reload", |daemon| outcome(daemon).is_some());
        outcome(&self.daemon).unwrap()
    }

    #[track_caller]
    pub fn reload(&mut self) {
        let outcome = self.try_reload();
        assert!(!outcome.contains("not reloaded"), "{outcome}");
    }

    pub fn is_ready(&self) -> bool {
        self.setup.is_ready()
    }

    pub fn wait_until_ready(&mut self) {
        self.daemon.wait_until("ready", |_| self.setup.is_ready());
    }

    pub fn host(&self) -> &Host {
        self.setup
            .host
            .as_ref()
            .expect("the node is in a namespace")
    }

    pub fn state_dir(&self) -> &Path {
        &self.setup.state_dir
    }

    /// The room that its state takes, which is less than the size of its sparse files.
    pub fn state_bytes(&self) -> u64 {
        let files = fs::read_dir(self.state_dir()).unwrap();
        files
            .map(|file| file.unwrap().metadata().unwrap().blocks() * 512)
            .sum()
    }

    /// A socket on any free port, whose calls have no timeout to hide a lost wake-up.
    pub fn bind(&self) -> RdsSocket {
        RdsSocket::bind_at(self.socket(), 0).unwrap()
    }

    /// What `info` shows, without the cost of starting a process.
    pub fn status(&self) -> Info {
        DaemonClient::connect(Some(&self.socket()))
            .unwrap()
            .info()
            .unwrap()
    }

    pub fn session_with(&self, peer: &Node) -> SessionInfo {
        let mut sessions = self.status().sessions.into_iter();
        sessions
            .find(|session| session.peer == peer.addr())
            .expect("the two have a session")
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut counters = self.status().counters.into_iter();
        counters
            .find(|counter| counter.name == name)
            .expect("the counter exists")
            .value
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

    /// Starts a `send` with more for `to` than a port that is not read can take.
    pub fn overfill(&self, to: SocketAddr) -> Process {
        let line = [&[b'x'; 8000][..], b"\n"].concat();
        Process::spawn(&mut self.cli(&["send", &to.to_string()])).feed(line.repeat(2000))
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
            .arg(&self.state_dir)
            .args(&self.extra_args);
        if let Some(addr) = self.host.as_ref().and_then(|host| host.second_addr) {
            command.args(["--addr", &addr.to_string()]);
        }
        Process::spawn(&mut command)
    }

    /// The path alone could be what a killed daemon left.
    fn is_ready(&self) -> bool {
        UnixStream::connect(self.socket()).is_ok()
    }
}
