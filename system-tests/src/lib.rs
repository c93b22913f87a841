//! A harness for tests of the real binaries.
//!
//! [`Process`] and [`Node`] need no privilege, and serve the tests of `rds-cli` too. [`Network`]
//! needs root, as do this crate's tests:
//!
//! ```text
//! cargo build --release -p rds-cli
//! cargo test -p system-tests -- --ignored --test-threads=1 --nocapture
//! ```
//!
//! They print what they measure, and assert only generous bounds on time. They use Debian's
//! `iproute2`, `ethtool`, `nftables`, `prometheus`, `tshark`, `vde-switch` and `vde-wirefilter`. [`Lab`] boots
//! Linux kernels as peers, and `docs/lab.md` says what that needs.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `RDS_BIN_DIR` | Where `rdsd` and `rds-cli` are | `target/release` |
//! | `RDS_TEST_KILLS` | How often the crash test kills a daemon | 1000 |
//! | `RDS_TEST_SEED` | The seed of its choice of victims and moments | 1 |
//!
//! Everything here panics on failure, and cleans up when dropped.

mod binaries;
mod capture;
mod cluster;
mod doctor;
mod exchange;
mod fault;
mod http;
mod keys;
mod lab;
mod network;
mod node;
mod process;
mod stream;
mod tap;

use std::time::{Duration, Instant};

pub use crate::binaries::Binaries;
pub use crate::capture::Capture;
pub use crate::cluster::wait_for_cluster;
pub use crate::doctor::Diagnosis;
pub use crate::exchange::{Datagrams, Turn, exchange};
pub use crate::fault::{Direction, Filter, LinkDown, Tmpfs};
pub use crate::http::{http_exchange, http_get};
pub use crate::keys::KeyFile;
pub use crate::lab::{Guest, GuestNode, GuestSocket, Lab, Side, Stack, Station};
pub use crate::network::{Family, Host, Network};
pub use crate::node::{Node, random_loopback};
pub use crate::process::{Finished, PrivateMemory, Process, Signal, Usage, run};
pub use crate::stream::{Sink, Sizes, Source, Stream};
pub use crate::tap::{Player, Tap};

/// How long anything may take. Only a failing test waits this long, so it can be generous.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(eventually(condition), "gave up waiting until {what}");
}

fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        let waited = start.elapsed();
        if waited > PATIENCE {
            return false;
        }
        // In proportion, so that a wait can be timed to within a few percent.
        std::thread::sleep(
            (waited / 32).clamp(Duration::from_micros(200), Duration::from_millis(5)),
        );
    }
    true
}

/// Runs `cases` side by side, for a test whose cases mostly wait.
pub fn concurrently(cases: &[&(dyn Fn() + Sync)]) {
    std::thread::scope(|scope| cases.iter().for_each(|case| drop(scope.spawn(case))));
}

/// What `seq count` prints.
pub fn numbered_lines(count: u64) -> Vec<u8> {
    (1..=count)
        .flat_map(|number| format!("{number}\n").into_bytes())
        .collect()
}

/// Bytes with no pattern, the same for the same `len`.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, for data too long to print.
#[track_caller]
pub fn assert_same_bytes(actual: &[u8], expected: &[u8]) {
    let common = actual
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    assert!(
        actual == expected,
        "got {} bytes for {} expected, differing from offset {common}",
        actual.len(),
        expected.len()
    );
}
