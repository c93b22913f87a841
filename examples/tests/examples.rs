//! The examples do what their comments say.

use std::process::Command;
use std::thread::{self, JoinHandle};

use rds_daemon::{Config, Daemon, Stopper};
use system_tests::{Process, random_loopback, run};
use tempfile::TempDir;

const SERVER: &str = env!("CARGO_BIN_EXE_echo-server");
const CLIENT: &str = env!("CARGO_BIN_EXE_echo-client");
const EMBEDDED: &str = env!("CARGO_BIN_EXE_embedded-node");

/// A daemon on a thread, for programs that expect the host to have one.
struct Host {
    /// Port 4000 of its address.
    server_addr: String,
    running: Option<(Stopper, JoinHandle<()>)>,
    directory: TempDir,
}

impl Host {
    fn start() -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let mut config = Config::default();
        config.addr = random_loopback();
        config.socket = Some(directory.path().join("rds.sock"));
        config.state_dir = Some(directory.path().join("state"));
        let daemon = Daemon::start(&config).unwrap();
        Self {
            server_addr: format!("{}:4000", config.addr),
            running: Some((daemon.stopper(), thread::spawn(|| daemon.run().unwrap()))),
            directory,
        }
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .env("RDS_SOCKET", self.directory.path().join("rds.sock"))
            .args(args);
        command
    }

    fn start_server(&self) -> Process {
        let mut server = Process::spawn(&mut self.command(SERVER, &["4000"]));
        server.wait_for_stderr("listening on");
        server
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            stopper.stop();
            let _ = thread.join();
        }
    }
}

#[test]
fn echo_server_answers_clients_on_its_own_host_and_on_another() {
    let (near, far) = (Host::start(), Host::start());
    let _server = near.start_server();
    for host in [&near, &far] {
        let asked = run(&mut host.command(CLIENT, &[&near.server_addr, "hello"])).succeeds();
        assert_eq!(asked.text(), format!("{} says: hello\n", near.server_addr));
    }
}

#[test]
fn echo_client_learns_that_there_is_no_server() {
    let host = Host::start();
    run(&mut host.command(CLIENT, &[&host.server_addr, "hello"]))
        .exits(1)
        .says(&["refused"]);
}

#[test]
fn embedded_node_reaches_another_host() {
    let host = Host::start();
    let _server = host.start_server();
    let own_addr = random_loopback().to_string();
    let greeted = run(Command::new(EMBEDDED).args([&own_addr, &host.server_addr])).succeeds();
    let expected = format!("{} says: hello from an embedded node\n", host.server_addr);
    assert_eq!(greeted.text(), expected);
}
