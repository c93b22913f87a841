//! The Linux kernel as a peer: a guest of `lab/kernel-lab`, and daemons beside it.

use std::fs;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::stream::BODIES;
use crate::{Binaries, Family, Host, Node, run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/kernel-lab");
/// The last part of the guest's addresses.
const GUEST: u16 = 101;

/// Where a daemon's address is, next to the guest's. It decides who dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Lower,
    Higher,
}

#[derive(Debug)]
pub struct Lab {
    name: String,
    /// The directory that the guest has as `/run/share`.
    share: PathBuf,
    nodes: AtomicU16,
    ports: AtomicU16,
    /// Takes the lab down when its input closes, so however this process ends.
    _janitor: Child,
}

impl Lab {
    /// This process's one lab, for one test at a time. The first call boots the guest.
    pub fn lock() -> MutexGuard<'static, Self> {
        static LAB: LazyLock<Mutex<Lab>> = LazyLock::new(|| Mutex::new(Lab::boot()));
        // A failed test leaves nothing behind that the next one uses.
        LAB.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn boot() -> Self {
        let name = format!("test-{:08x}", fastrand::u32(..));
        let janitor = Command::new("sh")
            .args(["-c", r#"read -r _; exec "$0" down"#, SCRIPT])
            .env("KERNEL_LAB", &name)
            .stdin(Stdio::piped())
            // Out of reach of Ctrl-C.
            .process_group(0)
            .spawn()
            .unwrap();
        run_patiently(script(&name).args(["up", "--load", "rds_tcp"]));
        let share = run(script(&name).args(["host", "printenv", "LAB_SHARE"])).succeeds();
        let share = PathBuf::from(share.text().trim_end());
        fs::write(share.join("bodies"), &*BODIES).unwrap();
        let peer = Path::new(SCRIPT).with_file_name("rds-peer.py");
        fs::copy(peer, share.join("rds-peer.py")).unwrap();
        Self {
            name,
            share,
            nodes: 0.into(),
            ports: 4000.into(),
            _janitor: janitor,
        }
    }

    /// Cuts the guest's power, and waits until it is up again.
    pub fn reboot(&self) {
        run_patiently(script(&self.name).arg("reboot"));
    }

    /// Starts a daemon on an address that the guest has never met, since a kernel keeps what it
    /// knows of a peer for ever.
    pub fn start_node(&self, family: Family, side: Side) -> Node {
        let below = 2 + self.nodes.fetch_add(1, SeqCst);
        assert!(below < GUEST, "the lab has no more addresses");
        let addr = match side {
            Side::Lower => address(family, below),
            Side::Higher => address(family, GUEST + below),
        };
        let host = Host::in_namespace(format!("rds-lab-{}", self.name), addr);
        host.add_address_to("br0", addr);
        let rule = format!("{}=linux-tcp", address(family, GUEST));
        Node::on_host_with(&Binaries::release(), &host, &["--peer", &rule])
    }

    /// The guest's address in the family of `node`.
    pub fn guest_addr(node: &Node) -> IpAddr {
        match node.addr() {
            IpAddr::V4(_) => address(Family::V4, GUEST),
            IpAddr::V6(_) => address(Family::V6, GUEST),
        }
    }

    pub(crate) fn unused_port(&self) -> u16 {
        self.ports.fetch_add(1, SeqCst)
    }

    pub(crate) fn share(&self) -> &Path {
        &self.share
    }

    /// `program`, to be run in the guest's `/run/share`. It ends when the command is killed.
    pub(crate) fn guest_command(&self, program: &str) -> Command {
        let mut command = script(&self.name);
        command.args(["guest", "--", "env", "--chdir=/run/share", program]);
        command
    }
}

fn script(lab: &str) -> Command {
    let mut command = Command::new(SCRIPT);
    command.env("KERNEL_LAB", lab);
    command
}

/// For a download or a boot, which may outlast `PATIENCE`. The script has its own time limit.
fn run_patiently(command: &mut Command) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {said}");
}

fn address(family: Family, last: u16) -> IpAddr {
    let text = match family {
        Family::V4 => format!("192.0.2.{last}"),
        Family::V6 => format!("2001:db8::{last}"),
    };
    text.parse().unwrap()
}
