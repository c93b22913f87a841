//! A daemon on a thread, for the tests and documented examples of `rds-sock`.

use std::error::Error;
use std::net::IpAddr;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rds_daemon::{Config, Daemon, Stopper};
use tempfile::TempDir;

type Outcome = Result<(), Box<dyn Error>>;

/// An example that hangs fails after this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A daemon with a loopback address of its own.
#[derive(Debug)]
pub struct TestDaemon {
    config: Config,
    running: Option<(Stopper, JoinHandle<()>)>,
    directory: TempDir,
}

impl TestDaemon {
    pub fn start() -> Self {
        let mut daemon = Self::stopped();
        daemon.resume();
        daemon
    }

    fn stopped() -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let byte = || fastrand::u8(1..255);
        let mut config = Config::default();
        config.addr = [127, byte(), byte(), byte()].into();
        config.socket = Some(directory.path().join("rds.sock"));
        config.state_dir = Some(directory.path().join("state"));
        Self {
            config,
            running: None,
            directory,
        }
    }

    pub fn addr(&self) -> IpAddr {
        self.config.addr
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("rds.sock")
    }

    pub fn stop(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            stopper.stop();
            let _ = thread.join();
        }
    }

    /// Removes what a stopped daemon has left for the next.
    pub fn lose_state(&self) {
        std::fs::remove_dir_all(self.directory.path().join("state")).unwrap();
    }

    pub fn resume(&mut self) {
        let daemon = Daemon::start(&self.config).unwrap();
        self.running = Some((daemon.stopper(), thread::spawn(|| daemon.run().unwrap())));
    }
}

impl Drop for TestDaemon {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs a documented example, with a daemon of its own at `$RDS_SOCKET`.
pub fn run(example: impl FnOnce() -> Outcome) {
    let mut daemon = TestDaemon::stopped();
    #[allow(unsafe_code)]
    // SAFETY: rustdoc gives each example a process, and this one has started no thread yet.
    unsafe {
        std::env::set_var("RDS_SOCKET", daemon.path());
    }
    thread::spawn(|| {
        thread::sleep(PATIENCE);
        eprintln!("the example hangs");
        std::process::exit(1);
    });
    daemon.resume();
    example().unwrap();
}

/// Like [`run`], in a tokio runtime.
pub fn run_async(example: impl Future<Output = Outcome>) {
    // Boxed, so that the runtime is compiled once and not for each example.
    block_on(Box::pin(example));
}

fn block_on(example: std::pin::Pin<Box<dyn Future<Output = Outcome> + '_>>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    run(|| runtime.enable_all().build()?.block_on(example));
}
