//! Hosts as network namespaces, joined by a bridge in a namespace of its own. Nothing is added
//! to the machine's network, and no packet can leave for it.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv6Addr};
use std::process::Command;

use crate::{Binaries, Node, run, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

#[derive(Debug)]
pub struct Network {
    switch: String,
    family: Family,
    mtu: u32,
    offloads: bool,
    hosts: Vec<Host>,
}

impl Network {
    /// A network with no host yet, an MTU of 1500 and the kernel's offloads.
    pub fn new(family: Family) -> Self {
        assert!(
            rustix::process::geteuid().is_root(),
            "network namespaces need root"
        );
        let switch = format!("rds-test-{:08x}", fastrand::u32(..));
        ip(&format!("netns add {switch}"));
        let network = Self {
            switch,
            family,
            mtu: 1500,
            offloads: true,
            hosts: Vec::new(),
        };
        // With snooping, the bridge may drop the first neighbour solicitations.
        ip(&format!(
            "-n {} link add br0 up type bridge mcast_snooping 0",
            network.switch
        ));
        network
    }

    /// Applies to the hosts added later.
    pub fn with_mtu(mut self, mtu: u32) -> Self {
        self.mtu = mtu;
        self
    }

    /// Makes the links of hosts added later carry single packets, as a wire does. Otherwise a
    /// capture or a packet filter sees a whole batch as one.
    pub fn without_offloads(mut self) -> Self {
        self.offloads = false;
        self
    }

    pub fn add_host(&mut self) -> Host {
        let number = u8::try_from(self.hosts.len() + 1).expect("the hosts fit one subnet");
        let (addr, options) = match self.family {
            Family::V4 => (IpAddr::from([10, 77, 0, number]), "24"),
            Family::V6 => (
                Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, number.into()).into(),
                "64 nodad",
            ),
        };
        let (switch, mtu) = (&self.switch, self.mtu);
        let (namespace, port) = (format!("{switch}-{number}"), format!("port{number}"));
        ip(&format!("netns add {namespace}"));
        let host = Host {
            namespace: namespace.clone(),
            addr,
        };
        self.hosts.push(host.clone());

        let link = Host::INTERFACE;
        ip(&format!(
            "-n {switch} link add {port} mtu {mtu} type veth peer {link} mtu {mtu} netns {namespace}"
        ));
        if !self.offloads {
            for (namespace, link) in [(switch, &*port), (&namespace, link)] {
                ip(&format!(
                    "netns exec {namespace} ethtool -K {link} \
                     tso off gso off gro off tx-udp-segmentation off"
                ));
            }
        }
        ip(&format!("-n {switch} link set {port} master br0 up"));
        ip(&format!(
            "-n {namespace} address add {addr}/{options} dev {link}"
        ));
        ip(&format!("-n {namespace} link set lo up"));
        ip(&format!("-n {namespace} link set {link} up"));
        wait_until("the link is up", || {
            ip(&format!("-n {namespace} link show {link}")).contains("state UP")
                && ip(&format!("-n {switch} -d link show {port}")).contains("state forwarding")
        });
        host
    }

    /// Adds `N` hosts, each with a release build of the daemon running.
    pub fn start_nodes<const N: usize>(&mut self) -> [Node; N] {
        let binaries = Binaries::release();
        std::array::from_fn(|_| Node::on_host(&binaries, &self.add_host()))
    }

    /// In the order in which they were added.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for namespace in self
            .hosts
            .iter()
            .map(|host| &host.namespace)
            .chain([&self.switch])
        {
            let _ = Command::new("ip")
                .args(["netns", "delete", namespace])
                .status();
        }
    }
}

#[derive(Clone, Debug)]
pub struct Host {
    namespace: String,
    pub addr: IpAddr,
}

impl Host {
    /// Its link to the bridge.
    pub const INTERFACE: &str = "eth0";

    /// `program`, to be run on this host. `ip` becomes the program, so the pid is the program's.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &self.namespace])
            .arg(program);
        command
    }
}

#[track_caller]
fn ip(args: &str) -> String {
    run(Command::new("ip").args(args.split_whitespace()))
        .succeeds()
        .text()
}
