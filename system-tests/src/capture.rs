//! A host's packets, as Wireshark's dissectors read them.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Finished, Host, Process, Signal, run, wait_until};

/// The daemons' default.
const UDP_PORT: u16 = 16385;

/// Dissectors that guess at the payload of a SEND, and call ours malformed when they guess wrong.
const NO_GUESSING: [&str; 6] = [
    "--disable-protocol",
    "rpcordma",
    "--disable-heuristic",
    "eth_over_ib",
    "--disable-heuristic",
    "mellanox_eoib",
];

#[derive(Debug)]
pub struct Capture {
    dumpcap: Process,
    file: PathBuf,
    _directory: TempDir,
}

impl Capture {
    /// Returns once the daemon's packets on `host` are being recorded.
    pub fn start(host: &Host) -> Self {
        Self::of(host, "udp")
    }

    /// The same for `protocol`, which is "udp" or "tcp".
    pub fn of(host: &Host, protocol: &str) -> Self {
        let directory = TempDir::with_prefix("rds-capture-").unwrap();
        let file = directory.path().join("capture.pcapng");
        let filter = format!("{protocol} port {UDP_PORT}");
        let mut dumpcap = Process::spawn(
            host.command("dumpcap")
                .args(["-q", "-B", "32", "-i", Host::INTERFACE, "-f", &filter, "-w"])
                .arg(&file),
        );
        dumpcap.wait_for_stderr("File: ");
        Self {
            dumpcap,
            file,
            _directory: directory,
        }
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Stops once a packet matching `filter` is in the file, which lags behind the wire.
    pub fn stop_after(&mut self, filter: &str) {
        wait_until(filter, || {
            !self.tshark(filter, "frame.number").stdout.is_empty()
        });
        self.dumpcap.stop(Signal::TERM).succeeds();
    }

    /// The value of `field` in each packet that matches the display filter.
    pub fn values(&self, filter: &str, field: &str) -> Vec<String> {
        self.tshark(filter, field)
            .succeeds()
            .text()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// Whether `text` is anywhere in what was recorded.
    pub fn shows(&self, text: &str) -> bool {
        self.count(&format!("frame contains {text:?}")) > 0
    }

    pub fn count(&self, filter: &str) -> usize {
        self.values(filter, "frame.number").len()
    }

    fn tshark(&self, filter: &str, field: &str) -> Finished {
        run(Command::new("tshark")
            .args(["-n", "-d", &format!("udp.port=={UDP_PORT},infiniband")])
            .args(NO_GUESSING)
            .args(["-Y", filter, "-T", "fields", "-e", field, "-r"])
            .arg(&self.file))
    }
}
