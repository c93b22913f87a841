//! The examples do what their comments say.

mod cache;
mod echo;
mod locks;

use std::process::Command;
use std::thread::{self, JoinHandle};

use rds_daemon::{Config, Daemon, Stopper};
use system_tests::random_loopback;
use tempfile::TempDir;

/// A daemon on a thread, for programs that expect the host to have one.
struct Host {
    config: Config,
    running: Option<(Stopper, JoinHandle<()>)>,
    directory: TempDir,
}

impl Host {
    fn start() -> Self {
        Self::start_with(Config::default())
    }

    fn start_with(mut config: Config) -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        config.addr = random_loopback();
        config.socket = Some(directory.path().join("rds.sock"));
        config.state_dir = Some(directory.path().join("state"));
        let mut host = Self {
            config,
            running: None,
            directory,
        };
        host.start_daemon();
        host
    }

    fn start_daemon(&mut self) {
        let daemon = Daemon::start(&self.config).unwrap();
        self.running = Some((daemon.stopper(), thread::spawn(|| daemon.run().unwrap())));
    }

    fn stop_daemon(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            stopper.stop();
            let _ = thread.join();
        }
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .env("RDS_SOCKET", self.directory.path().join("rds.sock"))
            .args(args);
        command
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop_daemon();
    }
}
