//! Things that go wrong, for as long as a value lives.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Host, eventually, run};

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Arriving,
    Leaving,
}

/// An nftables rule on one host, which counts the packets that it sees and those that it hits.
#[derive(Debug)]
#[must_use = "dropping it removes the rule"]
pub struct Filter {
    host: Host,
    family: &'static str,
    table: String,
}

impl Filter {
    /// Drops the arriving packets that match `condition`. As on a real network, their sender is
    /// not told.
    pub fn lose(host: &Host, condition: &str) -> Self {
        Self::add(host, "prerouting", condition, "drop")
    }

    /// Drops `percent` of the arriving packets, at random.
    pub fn lose_share(host: &Host, percent: u32) -> Self {
        Self::lose(host, &format!("numgen random mod 100 < {percent}"))
    }

    /// Drops all that the two hosts send each other.
    pub fn partition(a: &Host, b: &Host) -> [Self; 2] {
        let family = if a.addr.is_ipv4() { "ip" } else { "ip6" };
        [(a, b), (b, a)].map(|(to, from)| Self::lose(to, &format!("{family} saddr {}", from.addr)))
    }

    /// Gives every leaving packet `verdict`, which makes its send fail.
    pub fn forbid_output(host: &Host, verdict: &str) -> Self {
        Self::add(host, "output", "", verdict)
    }

    /// Answers the arriving packets with the ICMP error "administratively prohibited".
    pub fn prohibit(host: &Host) -> Self {
        Self::add(host, "input", "", "reject with icmpx admin-prohibited")
    }

    /// Drops the TCP segments that match `condition` at `hook`, but lets resets pass.
    pub fn lose_tcp(host: &Host, hook: &str, condition: &str) -> Self {
        let condition = format!("{condition} tcp flags & rst == 0");
        Self::add_for("inet", "tcp", host, hook, &condition, "drop")
    }

    /// Drops the UDP packets for the host's address, or from it, that match `condition` on its
    /// bridge. Unlike the host's own hooks, a bridge's come after a batch has been cut up.
    pub fn lose_on_bridge(host: &Host, direction: Direction, condition: &str) -> Self {
        let (hook, field) = match direction {
            Direction::Arriving => ("input", "daddr"),
            Direction::Leaving => ("output", "saddr"),
        };
        let family = if host.addr.is_ipv4() { "ip" } else { "ip6" };
        let traffic = format!("udp {family} {field} {}", host.addr);
        Self::add_for("bridge", &traffic, host, hook, condition, "drop")
    }

    fn add(host: &Host, hook: &str, condition: &str, verdict: &str) -> Self {
        Self::add_for("inet", "udp", host, hook, condition, verdict)
    }

    fn add_for(
        family: &'static str,
        traffic: &str,
        host: &Host,
        hook: &str,
        condition: &str,
        verdict: &str,
    ) -> Self {
        let table = format!("fault{:08x}", fastrand::u32(..));
        let rules = format!(
            "table {family} {table} {{
                 counter seen {{}}; counter hit {{}}
                 chain packets {{
                     type filter hook {hook} priority 0
                     meta l4proto {traffic} counter name seen {condition} counter name hit {verdict}
                 }}
             }}"
        );
        run(host.command("nft").arg(rules)).succeeds();
        Self {
            host: host.clone(),
            family,
            table,
        }
    }

    pub fn packets_hit(&self) -> u64 {
        self.count("hit")
    }

    pub fn packets_seen(&self) -> u64 {
        self.count("seen")
    }

    fn count(&self, counter: &str) -> u64 {
        let list = ["-j", "list", "counter", self.family, &self.table, counter];
        let listing = run(self.host.command("nft").args(list)).succeeds().json();
        listing["nftables"][1]["counter"]["packets"]
            .as_u64()
            .unwrap()
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        let delete = ["delete", "table", self.family, &self.table];
        let _ = self.host.command("nft").args(delete).status();
    }
}

/// One of a host's links, taken down.
#[derive(Debug)]
#[must_use = "dropping it brings the link up"]
pub struct LinkDown {
    host: Host,
    link: &'static str,
}

impl LinkDown {
    pub fn new(host: &Host, link: &'static str) -> Self {
        host.ip(&format!("link set {link} down"));
        Self {
            host: host.clone(),
            link,
        }
    }
}

impl Drop for LinkDown {
    fn drop(&mut self) {
        let link = self.link;
        self.host.ip(&format!("link set {link} up"));
        eventually(|| {
            self.host
                .ip(&format!("link show {link}"))
                .contains("state UP")
        });
    }
}

/// A small file system of its own, to be filled.
#[derive(Debug)]
pub struct Tmpfs(TempDir);

impl Tmpfs {
    pub fn mount(bytes: u64) -> Self {
        let directory = TempDir::with_prefix("rds-tmpfs-").unwrap();
        let options = format!("size={bytes},mode=700");
        let mount = ["-t", "tmpfs", "-o", &options, "rds-test"];
        run(Command::new("mount").args(mount).arg(directory.path())).succeeds();
        Self(directory)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Takes all the room that is left, with a file whose path it returns.
    pub fn fill(&self) -> PathBuf {
        let path = self.path().join("ballast");
        let mut ballast = fs::File::create(&path).unwrap();
        let full = std::io::copy(&mut std::io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
        path
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount")
            .arg("--lazy")
            .arg(self.path())
            .status();
    }
}
