//! A host: an address, a private directory, and a daemon that can be stopped and started again.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rds_daemon::{Config, Daemon, Reloader, Stopper};
use rds_proto::local::{Info, SocketInfo};
use rds_sock::{Cluster, DaemonClient, RdsSocket};
use tempfile::TempDir;

use super::{Child, PATIENCE, wait_until};

enum Running {
    Embedded(Stopper, Reloader, JoinHandle<Result<(), rds_daemon::Error>>),
    Process(Child),
}

pub struct Host {
    pub config: Config,
    dir: TempDir,
    running: Option<Running>,
}

pub(super) fn config(addr: IpAddr, dir: &Path) -> Config {
    let mut config = Config::default();
    config.addr = addr;
    config.socket = Some(dir.join("rds.sock"));
    config.state_dir = Some(dir.join("state"));
    config
}

/// A child that another test is starting holds copies of the last daemon's locks until its `exec`.
pub(super) fn start_daemon(config: &Config) -> Daemon {
    let start = Instant::now();
    loop {
        match Daemon::start(config) {
            Ok(daemon) => return daemon,
            Err(error) => assert!(start.elapsed() < PATIENCE, "{error}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Host {
    /// One whose daemon has not been started.
    pub fn down() -> Self {
        let mut random = fastrand::Rng::with_seed(std::hash::BuildHasher::hash_one(
            &std::hash::RandomState::new(),
            (),
        ));
        let addr = [127, random.u8(1..), random.u8(..), random.u8(1..255)];
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        Self {
            config: config(addr.into(), dir.path()),
            dir,
            running: None,
        }
    }

    /// One whose daemon is a thread of this process.
    pub fn up() -> Self {
        let mut host = Self::down();
        host.start();
        host
    }

    /// Hosts that have all joined the first, which is their master.
    pub fn cluster<const N: usize>() -> [Self; N] {
        let mut hosts = [(); N].map(|()| Self::down());
        hosts[0].config.priority = 15;
        let seed = hosts[0].ip().to_string();
        for host in &mut hosts {
            host.config.join = vec![seed.clone()];
            host.start();
        }
        wait_until(|| hosts[0].nodes_up().len() == N);
        hosts
    }

    /// One whose daemon is a process, which can be killed.
    pub fn killable() -> Self {
        let mut host = Self::down();
        host.start_process();
        host
    }

    pub fn start(&mut self) {
        let log = File::create(self.dir.path().join("log")).unwrap();
        let log = tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(log).finish());
        let daemon = tracing::dispatcher::with_default(&log, || start_daemon(&self.config));
        let (stopper, reloader) = (daemon.stopper(), daemon.reloader());
        let run = move || tracing::dispatcher::with_default(&log, || daemon.run());
        self.running = Some(Running::Embedded(
            stopper,
            reloader,
            std::thread::spawn(run),
        ));
    }

    pub fn start_process(&mut self) {
        let child = Child::daemon(self.ip(), self.dir.path());
        self.running = Some(Running::Process(child));
    }

    pub fn process(&self) -> &Child {
        match &self.running {
            Some(Running::Process(child)) => child,
            _ => panic!("the daemon is not a process"),
        }
    }

    /// Has an embedded daemon take up `config` as it now is.
    pub fn reload(&self) {
        match &self.running {
            Some(Running::Embedded(_, reloader, _)) => {
                reloader.reload(self.config.clone()).unwrap()
            }
            _ => panic!("the daemon is not embedded"),
        }
    }

    /// Stops an embedded daemon cleanly, and a process by `kill -9`.
    pub fn stop(&mut self) {
        if let Some(Running::Embedded(stopper, _, thread)) = self.running.take() {
            stopper.stop();
            let outcome = thread.join();
            assert!(matches!(outcome, Ok(Ok(()))) || std::thread::panicking());
        }
    }

    /// Stops the daemon, runs `meanwhile`, and starts another of the same kind.
    pub fn restart_around<T>(&mut self, meanwhile: impl FnOnce(&Self) -> T) -> T {
        let is_process = matches!(self.running, Some(Running::Process(_)));
        self.stop();
        let value = meanwhile(self);
        if is_process {
            self.start_process();
        } else {
            self.start();
        }
        value
    }

    pub fn restart(&mut self) {
        self.restart_around(|_| ());
    }

    pub fn restart_without_state(&mut self) {
        self.restart_around(|host| fs::remove_dir_all(host.state_dir()).unwrap());
    }

    pub fn ip(&self) -> IpAddr {
        self.config.addr
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(), port)
    }

    pub fn socket_path(&self) -> &Path {
        self.config.socket.as_deref().unwrap()
    }

    pub fn state_dir(&self) -> &Path {
        self.config.state_dir.as_deref().unwrap()
    }

    pub fn store_path(&self) -> PathBuf {
        self.state_dir().join("store")
    }

    /// What the latest embedded daemon has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    pub fn try_bind(&self, port: u16) -> rds_sock::Result<RdsSocket> {
        let socket = RdsSocket::bind_at(self.socket_path(), port)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    #[track_caller]
    pub fn bind(&self, port: u16) -> RdsSocket {
        self.try_bind(port).unwrap()
    }

    pub fn info(&self) -> Info {
        let mut client = DaemonClient::connect(Some(self.socket_path())).unwrap();
        client.info().unwrap()
    }

    pub fn directory(&self) -> Cluster {
        Cluster::connect_at(self.socket_path()).unwrap()
    }

    pub fn nodes_up(&self) -> Vec<IpAddr> {
        let nodes = self.directory().nodes().unwrap().into_iter();
        nodes.filter(|node| node.up).map(|node| node.addr).collect()
    }

    /// A socket that has joined `group`.
    #[track_caller]
    pub fn member(&self, group: &str) -> RdsSocket {
        let socket = self.bind(0);
        socket.join_group(group).unwrap();
        socket
    }

    /// A socket that has registered `name`.
    #[track_caller]
    pub fn service(&self, name: &str) -> RdsSocket {
        let socket = self.bind(0);
        socket.register_service(name).unwrap();
        socket
    }

    pub fn socket_info(&self, port: u16) -> Option<SocketInfo> {
        (self.info().sockets.into_iter()).find(|socket| socket.port == port)
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut counters = self.info().counters.into_iter();
        counters.find(|counter| counter.name == name).unwrap().value
    }

    #[track_caller]
    pub fn await_counter(&self, name: &str, value: u64) {
        wait_until(|| self.counter(name) >= value);
        assert_eq!(self.counter(name), value, "{name}");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("the log of {}:\n{}", self.ip(), self.log());
        }
    }
}
