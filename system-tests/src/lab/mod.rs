//! Linux kernels as peers: the guests of `lab/kernel-lab`, and daemons beside them and in them.

mod guest;
mod socket;

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

pub use self::guest::{Guest, GuestNode};
pub use self::socket::{GuestSocket, Stack, Station};
use crate::{Binaries, Family, Host, Node, run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/kernel-lab");
/// Guest N's addresses end in this plus N.
const GUESTS_FROM: u16 = 100;
/// `rds_rdma` takes the RDMA ports of Linux's dialect, so the second guest goes without it.
const UP: &str = "up --guests 2 --load rds_tcp,rds_rdma --load rxe";

/// Where an address is, next to the guests' own. Over `linux-tcp` it decides who dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Lower,
    Higher,
}

/// This process's one lab.
#[derive(Debug)]
struct Site {
    name: String,
    /// The directory that the guests have as `/run/share`.
    share: PathBuf,
    addresses: AtomicU16,
    ports: AtomicU16,
    /// Takes the lab down when its input closes, so however this process ends.
    _janitor: Child,
}

static SITE: LazyLock<Site> = LazyLock::new(Site::boot);

impl Site {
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
        let start = Instant::now();
        run_patiently(script(&name).args(UP.split(' ')));
        println!("the guests booted in {:.1?}", start.elapsed());
        let share = run(script(&name).args(["host", "printenv", "LAB_SHARE"])).succeeds();
        Self {
            name,
            share: share.text().trim_end().into(),
            addresses: 0.into(),
            ports: 4000.into(),
            _janitor: janitor,
        }
    }

    /// One that no guest has met, since a kernel keeps what it knows of a peer for ever.
    fn unused_address(&self, family: Family, side: Side) -> IpAddr {
        let below = 3 + self.addresses.fetch_add(1, SeqCst);
        assert!(below < GUESTS_FROM, "the lab has no more addresses");
        match side {
            Side::Lower => address(family, below),
            Side::Higher => address(family, GUESTS_FROM + below),
        }
    }

    fn unused_port(&self) -> u16 {
        self.ports.fetch_add(1, SeqCst)
    }
}

/// The use of the lab, which one test has at a time.
#[derive(Debug)]
pub struct Lab {
    /// Has `rxe0`, `rds_tcp` and `rds_rdma`.
    pub kernel: Guest,
    /// Has `rxe0`, and no RDS of its own.
    pub plain: Guest,
    _turn: MutexGuard<'static, ()>,
}

impl Lab {
    /// The first call boots the guests.
    pub fn lock() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        LazyLock::force(&SITE);
        Self {
            kernel: Guest::numbered(1),
            plain: Guest::numbered(2),
            // A failed test leaves nothing behind that the next one uses.
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    /// An address that nothing has yet, and that no guest has met.
    pub fn unused_address(&self, family: Family, side: Side) -> IpAddr {
        SITE.unused_address(family, side)
    }

    /// Starts a daemon outside the guests, on an unused address, with one `--peer` rule.
    pub fn start_node(&self, addr: IpAddr, peer: IpAddr, transport: &str) -> Node {
        let host = Host::in_namespace(format!("rds-lab-{}", SITE.name), addr);
        host.add_address_to("br0", addr);
        let rule = format!("{peer}={transport}");
        Node::on_host_with(&Binaries::release(), &host, &["--peer", &rule])
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.kernel.print_console();
            self.plain.print_console();
        }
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
