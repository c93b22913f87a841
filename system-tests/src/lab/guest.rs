//! A guest, and a daemon in it.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::process::Command;

use serde_json::Value;

use super::{GUESTS_FROM, SITE, Stack, Station, address, run_patiently, script};
use crate::{Binaries, Family, Finished, Process, run};

/// How much of a console a failed test prints.
const CONSOLE_LINES: usize = 25;

#[derive(Clone, Copy, Debug)]
pub struct Guest {
    number: u16,
}

impl Guest {
    pub(super) fn numbered(number: u16) -> Self {
        Self { number }
    }

    pub fn addr(self, family: Family) -> IpAddr {
        address(family, GUESTS_FROM + self.number)
    }

    /// `program`, to be run in the guest, which sees this machine's files and writes to
    /// `/var/tmp`. It ends when the command is killed.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.action("guest");
        command.arg("--").arg(program);
        command
    }

    /// Runs a shell's command line in the guest, which must succeed.
    #[track_caller]
    pub fn shell(self, line: &str) -> Finished {
        run(self.command("sh").args(["-ec", line])).succeeds()
    }

    /// Cuts its power, and waits until it is up again.
    pub fn reboot(self) {
        run_patiently(&mut self.action("reboot"));
    }

    /// Its kernel's sockets, on its own address.
    pub fn station(self, family: Family, stack: Stack) -> Station {
        Station::new(self, self.addr(family), stack)
    }

    /// Gives the guest an unused address, and starts a daemon on it with one `--peer` rule.
    ///
    /// The address stays, since one CM message without a route stops the device's CM for good.
    pub fn start_node(self, addr: IpAddr, peer: IpAddr, transport: &str) -> GuestNode {
        let socket = format!("/var/tmp/{addr}.sock");
        let options = if addr.is_ipv4() { "24" } else { "64 nodad" };
        // The RDMA device learns of an address a moment after the link has it.
        let line = format!(
            "ip address add {addr}/{options} dev eth0
             until grep -qs {} /sys/class/infiniband/rxe0/ports/1/gids/?; do sleep 0.05; done
             \"$0\" --addr {addr} --insecure --peer {peer}={transport} \
                 --socket {socket} --state-dir /var/tmp/{addr}.state &
             until [ -S {socket} ]; do kill -0 $!; sleep 0.05; done
             echo ready
             wait $!",
            gid(addr)
        );
        let rdsd = Binaries::release().rdsd;
        let mut daemon = Process::spawn(self.command("sh").args(["-ec", &line]).arg(rdsd));
        daemon.wait_for_stdout("ready");
        GuestNode {
            daemon,
            station: Station::new(self, addr, Stack::Daemon(socket.clone())),
            socket,
        }
    }

    pub(super) fn print_console(self) {
        let Ok(output) = self.action("console").output() else {
            return;
        };
        let text = String::from_utf8_lossy(&output.stdout);
        let lines: Vec<_> = text.lines().collect();
        let last = &lines[lines.len().saturating_sub(CONSOLE_LINES)..];
        eprintln!("--- console of guest {}\n{}", self.number, last.join("\n"));
    }

    fn action(self, name: &str) -> Command {
        let mut command = script(&SITE.name);
        command.args([name, "--guest", &self.number.to_string()]);
        command
    }
}

/// As sysfs writes it.
fn gid(addr: IpAddr) -> String {
    let mapped = match addr {
        IpAddr::V4(addr) => addr.to_ipv6_mapped(),
        IpAddr::V6(addr) => addr,
    };
    let groups = mapped.segments().map(|group| format!("{group:04x}"));
    groups.join(":")
}

/// A running `rdsd` in a guest.
#[derive(Debug)]
pub struct GuestNode {
    /// Has the daemon's log, and ends with it. Signals do not reach the daemon.
    pub daemon: Process,
    pub station: Station,
    socket: String,
}

impl GuestNode {
    /// `rds-cli` for this daemon, in its guest.
    pub fn cli(&self, args: &[&str]) -> Command {
        let mut command = self.station.guest.command(Binaries::release().cli);
        command.args(["--socket", &self.socket]).args(args);
        command
    }

    /// `rds-cli info --json`.
    pub fn info(&self) -> Value {
        run(&mut self.cli(&["info", "--json"])).succeeds().json()
    }
}
