//! Hosts as network namespaces, joined by a bridge in a namespace of its own. Nothing is added
//! to the machine's network, and no packet can leave for it.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::TempDir;

use crate::{Binaries, Node, Process, run, wait_until};

/// In packets. With the default queues, a delayed link loses bursts.
const DEEP_QUEUE: u32 = 20_000;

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
    has_second_network: bool,
    hosts: Vec<Host>,
    /// The programs that carry the links of distant hosts, and where they meet.
    wires: Vec<([Process; 2], TempDir)>,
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
            has_second_network: false,
            hosts: Vec::new(),
            wires: Vec::new(),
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

    /// Gives the hosts added later a second link and address, on a bridge of its own.
    pub fn with_second_network(mut self) -> Self {
        ip(&format!(
            "-n {} link add br1 up type bridge mcast_snooping 0",
            self.switch
        ));
        self.has_second_network = true;
        self
    }

    pub fn add_host(&mut self) -> Host {
        let (host, port) = self.add_namespace();
        let (switch, namespace) = (&self.switch, &host.namespace);
        let (mtu, second_port) = (self.mtu, format!("{port}b"));
        let links = [
            (&port, Host::INTERFACE),
            (&second_port, Host::SECOND_INTERFACE),
        ];
        for (port, link) in &links[..=usize::from(self.has_second_network)] {
            ip(&format!(
                "-n {switch} link add {port} mtu {mtu} type veth peer {link} mtu {mtu} netns {namespace}"
            ));
        }
        host.add_address();
        self.plug_in(&host, Host::INTERFACE, &port, "br0");
        if self.has_second_network {
            host.add_second_address();
            self.plug_in(&host, Host::SECOND_INTERFACE, &second_port, "br1");
        }
        host
    }

    /// Adds a host whose packets wirefilter holds back in both directions, each for a time of its
    /// own within `jitter` of `delay`, so that they overtake each other.
    pub fn add_distant_host(&mut self, delay: Duration, jitter: Duration) -> Host {
        let (host, port) = self.add_namespace();
        let ends = [(&self.switch, &*port), (&host.namespace, Host::INTERFACE)];
        let queue_length = format!("echo {DEEP_QUEUE} >/proc/sys/net/unix/max_dgram_qlen");
        for (namespace, _) in ends {
            run(command_in(namespace, "sh").args(["-c", &queue_length])).succeeds();
        }

        // Each program makes the tap at its own end, and they meet at a Unix socket.
        let directory = TempDir::with_prefix("rds-wire-").unwrap();
        let hub = directory.path().join("hub");
        let mut switch = Process::spawn(
            command_in(&self.switch, "vde_switch")
                .args(["--hub", "--tap", &port, "--sock"])
                .arg(&hub),
        );
        switch.wait_until("listening", |_| hub.join("ctl").exists());
        let plugs = format!("{}:tap://{}", hub.display(), Host::INTERFACE);
        let delays = format!("{}+{}", delay.as_millis(), jitter.as_millis());
        let filter = Process::spawn(
            host.command("wirefilter")
                .args(["--nofifo", "-v", &plugs, "-d", &delays]),
        );

        for (namespace, link) in ends {
            wait_until("the tap exists", || {
                ip(&format!("-n {namespace} link")).contains(link)
            });
            ip(&format!(
                "-n {namespace} link set {link} txqueuelen {DEEP_QUEUE}"
            ));
        }
        host.add_address();
        self.plug_in(&host, Host::INTERFACE, &port, "br0");
        self.wires.push(([filter, switch], directory));
        host
    }

    /// A host with no link yet, and the name for its port on the bridge.
    fn add_namespace(&mut self) -> (Host, String) {
        let number = u8::try_from(self.hosts.len() + 1).expect("the hosts fit one subnet");
        let address_on = |network: u8| match self.family {
            Family::V4 => IpAddr::from([10, 77 + network, 0, number]),
            Family::V6 => {
                Ipv6Addr::new(0xfd77 + u16::from(network), 0, 0, 0, 0, 0, 0, number.into()).into()
            }
        };
        let host = Host {
            namespace: format!("{}-{number}", self.switch),
            addr: address_on(0),
            second_addr: self.has_second_network.then(|| address_on(1)),
        };
        ip(&format!("netns add {}", host.namespace));
        self.hosts.push(host.clone());
        (host, format!("port{number}"))
    }

    fn plug_in(&self, host: &Host, link: &str, port: &str, bridge: &str) {
        let switch = &self.switch;
        if !self.offloads {
            for (namespace, link) in [(switch, port), (&host.namespace, link)] {
                ip(&format!(
                    "netns exec {namespace} ethtool -K {link} \
                     tso off gso off gro off tx-udp-segmentation off"
                ));
            }
        }
        ip(&format!("-n {switch} link set {port} master {bridge} up"));
        host.ip("link set lo up");
        host.ip(&format!("link set {link} up"));
        wait_until("the link is up", || {
            // A tap that is up has the state UNKNOWN.
            let shown = host.ip(&format!("link show {link}"));
            (shown.contains("state UP") || shown.contains("state UNKNOWN"))
                && ip(&format!("-n {switch} -d link show {port}")).contains("state forwarding")
        });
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
    pub second_addr: Option<IpAddr>,
}

impl Host {
    /// Its link to the bridge.
    pub const INTERFACE: &str = "eth0";
    pub const SECOND_INTERFACE: &str = "eth1";

    /// A host in a namespace that something else has made.
    pub(crate) fn in_namespace(namespace: String, addr: IpAddr) -> Self {
        Self {
            namespace,
            addr,
            second_addr: None,
        }
    }

    /// `program`, to be run on this host. `ip` becomes the program, so the pid is the program's.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        command_in(&self.namespace, program)
    }

    /// Calls `open` on this host. A socket that it makes stays there.
    pub fn within<T: Send>(&self, open: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{}", self.namespace)).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            open()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Runs `ip` with `args` on this host, and returns what it printed.
    #[track_caller]
    pub fn ip(&self, args: &str) -> String {
        ip(&format!("-n {} {args}", self.namespace))
    }

    /// Puts its address on its link, and with it the route to the other hosts.
    pub fn add_address(&self) {
        self.add_address_to(Self::INTERFACE, self.addr);
    }

    pub fn add_second_address(&self) {
        let addr = self.second_addr.expect("the host is on two networks");
        self.add_address_to(Self::SECOND_INTERFACE, addr);
    }

    pub(crate) fn add_address_to(&self, link: &str, addr: IpAddr) {
        let options = if addr.is_ipv4() { "24" } else { "64 nodad" };
        self.ip(&format!("address add {addr}/{options} dev {link}"));
    }
}

fn command_in(namespace: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("ip");
    command.args(["netns", "exec", namespace]).arg(program);
    command
}

#[track_caller]
fn ip(args: &str) -> String {
    run(Command::new("ip").args(args.split_whitespace()))
        .succeeds()
        .text()
}
