//! Ways to join hosts. Every host has one link, `eth0`, and addresses come from 198.18.0.0/15,
//! which is set aside for benchmarks.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Host, Testbed};

pub const MTU: usize = 1500;
pub const JUMBO_MTU: usize = 9000;
/// In packets. With the default queues, a delayed link loses bursts and measures loss instead.
const DEEP_QUEUE: u32 = 20_000;

/// Whether the kernel may pass a batch of packets over a link as one.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Offloads {
    /// As a new device has them.
    Default,
    /// Every packet crosses alone, so that a fault hits one packet.
    Off,
}

impl Offloads {
    fn script(self, device: &str) -> String {
        match self {
            Self::Default => String::new(),
            Self::Off => {
                format!("ethtool -K {device} tso off gso off gro off tx-udp-segmentation off")
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub mtu: usize,
    pub offloads: Offloads,
}

impl From<Offloads> for Link {
    fn from(offloads: Offloads) -> Self {
        Self { mtu: MTU, offloads }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "veth at MTU {}", self.mtu)?;
        match self.offloads {
            Offloads::Default => Ok(()),
            Offloads::Off => f.write_str(" with offloads off"),
        }
    }
}

/// Hosts around a router, whose link to `hosts[i]` is `port{i}`.
pub struct Star {
    pub router: Host,
    pub hosts: Vec<Host>,
}

impl Testbed {
    /// Two hosts on one veth link.
    pub fn pair(&mut self, link: impl Into<Link>) -> Result<[Host; 2]> {
        let link = link.into();
        self.mtu = link.mtu;
        let [a, b] = self.two_hosts()?;
        self.add_veth(a, "eth0", b)?;
        self.configure(a, b.addr, link)?;
        self.configure(b, a.addr, link)?;
        Ok([a, b])
    }

    /// Two hosts whose packets wirefilter holds back by `delay` in each direction. Streams go
    /// from the first to the second.
    pub fn delayed_pair(&mut self, delay: Duration) -> Result<[Host; 2]> {
        let [a, b] = self.two_hosts()?;
        for host in [a, b] {
            let script = format!("echo {DEEP_QUEUE} >/proc/sys/net/unix/max_dgram_qlen");
            self.shell(host, &script)?;
        }
        // Each program makes its own host's tap, and they meet at a Unix socket. The switch drops
        // what it cannot pass to that socket at once, so it is on the side that only acknowledges.
        let hub = self.path("hub");
        let dir = hub.display().to_string();
        let switch = ["vde_switch", "--hub", "--tap", "eth0", "--sock", &dir];
        self.spawn(b, "vde_switch", &switch.map(String::from))?;
        self.wait_for("vde_switch", |_| Ok(hub.join("ctl").exists().then_some(())))?;
        let (plugs, delay_ms) = (format!("{dir}:tap://eth0"), delay.as_millis().to_string());
        let filter = ["wirefilter", "-v", &plugs, "-d", &delay_ms];
        self.spawn(a, "wirefilter", &filter.map(String::from))?;

        for (host, other) in [(a, b), (b, a)] {
            self.wait_for("a tap", |bed| {
                Ok(bed.shell(host, "ip link")?.contains("eth0").then_some(()))
            })?;
            self.shell(host, &format!("ip link set eth0 txqueuelen {DEEP_QUEUE}"))?;
            self.configure(host, other.addr, Offloads::Off.into())?;
        }
        Ok([a, b])
    }

    /// The share of the packets that `from` sent on a quiet pair's link that never reached `to`.
    pub fn link_loss(&mut self, from: Host, to: Host) -> Result<f64> {
        let mut count = |host, direction: &str, counter: &str| {
            let json = self.shell(host, "ip -json -stats link show eth0")?;
            let links: serde_json::Value = serde_json::from_str(&json)?;
            let count = links[0]["stats64"][direction][counter].as_f64();
            count.with_context(|| format!("no count in {json}"))
        };
        let sent = count(from, "tx", "packets")? + count(from, "tx", "dropped")?;
        Ok((1.0 - count(to, "rx", "packets")? / sent).max(0.0))
    }

    /// Routed, not bridged: a router takes a packet off its sender's account, as a real network
    /// does, whereas a queue on a bridge would push back on the sending socket.
    pub fn star(&mut self, hosts: u8, offloads: Offloads) -> Result<Star> {
        let router = self.add_host(Ipv4Addr::new(198, 18, 0, 1))?;
        self.shell(router, "echo 1 >/proc/sys/net/ipv4/ip_forward")?;
        let add_spoke = |index| {
            let [gateway, addr] = [1, 2].map(|last| Ipv4Addr::new(198, 18, index, last));
            let (host, port) = (self.add_host(addr)?, format!("port{index}"));
            self.add_veth(router, &port, host)?;
            self.shell(router, &link_script(&port, gateway, offloads.into()))?;
            self.configure(host, gateway, offloads.into())?;
            Ok(host)
        };
        let hosts = (0..hosts).map(add_spoke).collect::<Result<_>>()?;
        Ok(Star { router, hosts })
    }

    fn two_hosts(&mut self) -> Result<[Host; 2]> {
        let [a, b] = [1, 2].map(|last| self.add_host(Ipv4Addr::new(198, 18, 0, last)));
        Ok([a?, b?])
    }

    fn add_veth(&mut self, near: Host, device: &str, far: Host) -> Result<()> {
        let peer = format!("peer name eth0 netns {}", far.holder_pid);
        self.shell(near, &format!("ip link add {device} type veth {peer}"))?;
        Ok(())
    }

    fn configure(&mut self, host: Host, neighbour: Ipv4Addr, link: Link) -> Result<()> {
        // A route can name any congestion control; a namespace's sysctl only an "allowed" one.
        let congestion = match &self.tcp_congestion {
            Some(name) => format!("congctl {name}"),
            None => String::new(),
        };
        let link = link_script("eth0", host.addr, link);
        let script = format!(
            "ip link set lo up
             {link}
             ip route add {neighbour} dev eth0 {congestion}
             ip route add 198.18.0.0/15 via {neighbour} {congestion}"
        );
        self.shell(host, &script)?;
        Ok(())
    }
}

fn link_script(device: &str, addr: Ipv4Addr, Link { mtu, offloads }: Link) -> String {
    // With no IPv6 address a link carries no chatter, which would count as traffic.
    format!(
        "[ ! -d /proc/sys/net/ipv6 ] || ip link set {device} addrgenmode none
         ip addr add {addr}/24 dev {device}
         ip link set {device} mtu {mtu} up
         {}",
        offloads.script(device)
    )
}
