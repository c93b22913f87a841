//! The daemon's network sockets, and the kernel's word of their links going down and coming up.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rds_ib::{BindError, Keyring, PeerRules, RoutingHca, SoftHca, Time, UdpLink, VerbsError};
use rds_proto::cluster::MAX_PORTS;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::Error;

/// A token for each port, one for link events and one for the other carriers. They lie below the loop's own.
const FIRST_TOKEN: usize = usize::MAX - 64;
const LINK_EVENTS: Token = Token(FIRST_TOKEN + MAX_PORTS);
const OTHER_CARRIERS: Token = Token(LINK_EVENTS.0 + 1);

/// `RTMGRP_LINK`, `RTMGRP_IPV4_IFADDR` and `RTMGRP_IPV6_IFADDR`, which any user may join.
const NETLINK_GROUPS: u32 = 0x1 | 0x10 | 0x100;
const LINK_EVENTS_PER_TURN: usize = 1_024;

/// Refuses addresses that one node cannot have together. The first is its identity.
pub(super) fn check_addrs(addrs: &[IpAddr], may_leave_loopback: bool) -> Result<(), Error> {
    if addrs.len() > MAX_PORTS {
        let count = addrs.len();
        return Err(Error::new(format!(
            "cannot serve {count} addresses: a node has at most {MAX_PORTS}"
        ))
        .hint_at("give --addr once for each network"));
    }
    for (index, &addr) in addrs.iter().enumerate() {
        let identity = addrs[0];
        if rds_sock::shared::check_host(addr, addr).is_err() {
            return Err(
                Error::new(format!("{addr} is not the address of one host")).hint_at(
                    "give the address that peers reach this host at; `ip address` lists them",
                ),
            );
        }
        if !addr.is_loopback() && !may_leave_loopback {
            return Err(Error::new(format!("{addr} is not a loopback address, and traffic on it would be neither authenticated nor encrypted"))
                .hint_at("make a cluster key with `rds-cli keygen FILE`, and give it to every daemon with --key-file FILE; or, on a network that you trust, add --insecure"));
        }
        if addrs[..index].contains(&addr) {
            return Err(Error::new(format!("the address {addr} is given twice"))
                .hint_at("give --addr once for each network"));
        }
        if addr.is_ipv4() != identity.is_ipv4() {
            return Err(Error::new(format!(
                "cannot serve both {identity} and {addr}: they are of different IP versions"
            ))
            .hint_at("give only IPv4 addresses, or only IPv6"));
        }
        if addr.is_loopback() != identity.is_loopback() {
            return Err(Error::new(format!(
                "cannot serve both {identity} and {addr}: other hosts cannot reach loopback"
            ))
            .hint_at("leave out the loopback address: local applications do not need it"));
        }
    }
    Ok(())
}

/// Binds every address. While the host has one of them, the others may come later: a daemon must
/// be able to start with a link down.
pub(super) fn bind(
    addrs: &[SocketAddr],
    peers: PeerRules,
    keys: Option<Keyring>,
    seed: u64,
) -> Result<RoutingHca, Error> {
    RoutingHca::bind(addrs, peers, keys, seed).map_err(|error| match error {
        BindError::Port {
            protocol,
            address,
            cause,
        } => port_error(protocol, address, cause),
        BindError::Verbs(error) => verbs_error(error),
    })
}

fn verbs_error(error: VerbsError) -> Error {
    Error::new(format!("cannot use verbs: {error}")).hint_at(match error {
        VerbsError::NoLibrary { .. } => "install it, or use roce in place of verbs, which needs no library",
        VerbsError::NoDevice => "load the adapter's driver, or make a device with `rdma link add rxe0 type rxe netdev INTERFACE`; or use roce in place of verbs, which needs none",
        VerbsError::NoProvider { .. } => "install the provider libraries (in Debian: ibverbs-providers), and run `modprobe ib_uverbs`",
        VerbsError::NoConnectionManager { .. } => "run `modprobe rdma_ucm`, and let this user open /dev/infiniband/rdma_cm",
        VerbsError::NoDeviceForAddress { .. } => "the first --addr must be on an interface that `rdma link` lists, and this user must be able to open /dev/infiniband/uverbs*",
        VerbsError::PortInUse { .. } => "stop the program that has it (`rdma resource show cm_id` names it; the kernel's rds_rdma module takes 18634 and 16385), or choose another --addr",
        VerbsError::Memory { .. } => "raise the limit to 8 MiB or more, with `ulimit -l` or systemd's LimitMEMLOCK",
        VerbsError::Device { .. } => "`ibv_devinfo` and the kernel's log may say more; a low `ulimit -l` can also be the cause",
    })
}

fn port_error(protocol: &str, addr: SocketAddr, cause: io::Error) -> Error {
    match cause.kind() {
            ErrorKind::AddrNotAvailable => Error::new(format!("cannot serve {}: it is not an address of this host", addr.ip()))
                .hint_at("give --addr one of those that `ip address` lists"),
            ErrorKind::AddrInUse => Error::new(format!("cannot serve {addr}: that {protocol} port is in use"))
                .hint_at(match protocol {
                    "UDP" if addr.port() == 4791 => "stop the program that has it (`ss -ulpn` names it); if an RDMA device such as rxe has it, use verbs in place of roce",
                    "UDP" => "stop the program that has it (`ss -ulpn` names it), or choose another --addr or --port",
                    _ => "stop the program that has it (`ss -tlpn` names it; the kernel's rds_tcp module takes 16385), or choose another --addr",
                }),
            _ => Error::cannot(format_args!("serve {addr}"), cause).hint_at("choose another --addr or --port"),
        }
}

/// Passes the loop's events to the adapter.
#[derive(Debug)]
pub(super) struct Network {
    /// Only a node with several ports has a use for them.
    link_events: Option<OwnedFd>,
    ports_up: Vec<bool>,
}

impl Network {
    pub fn register(registry: &Registry, now: Time, hca: &mut RoutingHca) -> io::Result<Self> {
        let watch = |fd: BorrowedFd<'_>, token| {
            registry.register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)
        };
        let mut network = Self {
            link_events: None,
            ports_up: Vec::new(),
        };
        for fd in hca.other_descriptors() {
            registry.register(&mut SourceFd(&fd), OTHER_CARRIERS, Interest::READABLE)?;
        }
        let Some(hca) = hca.udp() else {
            return Ok(network);
        };
        for (port, fd) in hca.link().descriptors().enumerate() {
            watch(fd, Token(FIRST_TOKEN + port))?;
            network.ports_up.push(true);
        }
        if network.ports_up.len() > 1 {
            match subscribe_to_link_events() {
                Ok(socket) => {
                    watch(socket.as_fd(), LINK_EVENTS)?;
                    network.link_events = Some(socket);
                    network.review_ports(now, hca);
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot watch the links, so only its silence will show that a path has failed")
                }
            }
        }
        Ok(network)
    }

    pub fn owns(token: Token) -> bool {
        (FIRST_TOKEN..=OTHER_CARRIERS.0).contains(&token.0)
    }

    pub fn on_ready(&mut self, token: Token, now: fn() -> Time, hca: &mut RoutingHca) {
        // The other carriers need only the turn that follows.
        let Some(hca) = hca.udp().filter(|_| token != OTHER_CARRIERS) else {
            return;
        };
        match &self.link_events {
            Some(socket) if token == LINK_EVENTS => {
                // The events only say when to look, so it does not matter that some overflow.
                for _ in 0..LINK_EVENTS_PER_TURN {
                    if rustix::net::recv(socket, &mut [0; 1], RecvFlags::empty())
                        == Err(Errno::AGAIN)
                    {
                        break;
                    }
                }
                self.review_ports(now(), hca);
            }
            _ => hca.link_mut().set_readable(token.0 - FIRST_TOKEN),
        }
    }

    fn review_ports(&mut self, now: Time, hca: &mut SoftHca<UdpLink>) {
        for (port, (addr, up)) in hca.link().port_states().into_iter().enumerate() {
            match (std::mem::replace(&mut self.ports_up[port], up), up) {
                (true, false) => {
                    tracing::warn!(%addr, "port down: its link is down, or this host does not have the address")
                }
                (false, true) => tracing::info!(%addr, "port up"),
                _ => {}
            }
            hca.set_port_up(now, port, up);
        }
    }
}

fn subscribe_to_link_events() -> io::Result<OwnedFd> {
    // No protocol means protocol 0, which is `NETLINK_ROUTE`.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, NETLINK_GROUPS))?;
    Ok(socket)
}
