//! Processes to kill, pause or fork. Each is this test binary, run again.

use std::io::{BufRead, BufReader, Read};
use std::net::IpAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use rds_sock::RdsSocket;
use rustix::process::{Pid, Signal, kill_process};

use super::host::{config, start_daemon};
use super::{Host, run_state, wait_until};

const ROLE: &str = "RDS_TEST_ROLE";
const PATH: &str = "RDS_TEST_PATH";
const READY: &str = "the child is ready";

fn this_binary(test: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", test, "--include-ignored", "--nocapture"])
        .env(ROLE, role);
    command
}

/// Runs the calling test again in a process that no other test shares, and `body` there.
pub fn in_own_process(body: impl FnOnce()) {
    if std::env::var_os(ROLE).is_some() {
        return body();
    }
    let test = std::thread::current();
    let output = this_binary(test.name().unwrap(), "alone").output().unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed");
    assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
}

/// Dropping it is `kill -9`.
pub struct Child(std::process::Child);

impl Child {
    pub(super) fn daemon(addr: IpAddr, dir: &Path) -> Self {
        Self::start(&format!("daemon {addr}"), dir)
    }

    /// An application that binds `port`, and sends every datagram back.
    pub fn echo(host: &Host, port: u16) -> Self {
        Self::start(&format!("echo {port}"), host.socket_path())
    }

    fn start(role: &str, path: &Path) -> Self {
        let mut command = this_binary("support::child::play_role", role);
        command.env(PATH, path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = Self(command.spawn().unwrap());
        let mut lines = BufReader::new(child.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with(READY)), "{role}");
        child
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn pause(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        self.await_state('T');
    }

    /// Waits until it has nothing to do.
    pub fn await_sleep(&self) {
        self.await_state('S');
    }

    fn await_state(&self, state: char) {
        wait_until(|| {
            let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap();
            threads.all(|thread| {
                run_state(&format!("{}/stat", thread.unwrap().path().display())) == Some(state)
            })
        });
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "not a test: the entry point of the tests' child processes"]
fn play_role() {
    let (Ok(role), Ok(path)) = (std::env::var(ROLE), std::env::var(PATH)) else {
        return;
    };
    // The pipe ends if the parent dies without killing us.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    match role.split_once(' ').unwrap() {
        ("daemon", addr) => {
            let daemon = start_daemon(&config(addr.parse().unwrap(), Path::new(&path)));
            println!("{READY}");
            daemon.run().unwrap();
        }
        (_, port) => {
            let socket = RdsSocket::bind_at(path, port.parse().unwrap()).unwrap();
            println!("{READY}");
            loop {
                let echo = |payload: &[u8], from| socket.send_to(payload, from).unwrap();
                socket.recv_in_place(echo).unwrap();
            }
        }
    }
}
