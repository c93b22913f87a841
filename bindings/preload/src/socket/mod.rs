//! One `AF_RDS` socket: making, binding and naming it. Its other calls are in the modules below.

mod control;
mod info;
mod options;
mod receive;
mod room;
mod send;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use rds_sock::{Error, RdsSocket};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

pub use self::options::{Answer, SOL_RDS};
use self::options::{Settings, Transport};
pub use self::receive::Input;
use self::room::Room;
pub use self::send::Outgoing;
use crate::address::{self, Name};
use crate::failure::{FOREIGN_ADDRESS, errno};
use crate::table::{self, Entry};
use crate::wait::Sleepers;
use crate::{Result, fork, lock, own};

#[derive(Debug)]
pub struct Socket {
    link: OnceLock<Link>,
    /// The parent's, until this process first uses it. Its lock also lets one thread bind at a time.
    heirloom: Mutex<Option<RdsSocket>>,
    settings: ArcSwap<Settings>,
    room: Room,
    pub sleepers: Sleepers,
}

/// What a bound socket has.
#[derive(Debug)]
pub struct Link {
    pub core: RdsSocket,
    /// The daemon's address.
    node: IpAddr,
    /// The address that the application bound: the daemon's, or a loopback one that stands for it.
    alias: IpAddr,
}

impl Link {
    fn new(mut core: RdsSocket, alias: IpAddr) -> Result<Self> {
        core.move_descriptors(own::move_up);
        core.set_nonblocking(true).map_err(errno)?;
        let node = core.local_addr().ip();
        Ok(Self { core, node, alias })
    }

    /// Where the daemon is to send what the application addresses to `addr`.
    #[inline]
    fn outward(&self, addr: SocketAddr) -> SocketAddr {
        if addr.ip() == self.alias || (addr.ip().is_loopback() && !self.node.is_loopback()) {
            SocketAddr::new(self.node, addr.port())
        } else {
            addr
        }
    }

    /// What the application is to see of a sender.
    #[inline]
    fn inward(&self, addr: SocketAddr) -> SocketAddr {
        if addr.ip() == self.node {
            SocketAddr::new(self.alias, addr.port())
        } else {
            addr
        }
    }
}

/// `socket(AF_RDS, kind, protocol)`.
pub fn open(kind: i32, protocol: i32) -> Result<RawFd> {
    const TYPE_MASK: i32 = 0xf;
    const TYPES: i32 = 11;
    let flags = kind & !TYPE_MASK;
    if flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != 0 || kind & TYPE_MASK >= TYPES {
        return Err(Errno::INVAL);
    }
    if kind & TYPE_MASK != libc::SOCK_SEQPACKET || protocol != 0 {
        return Err(Errno::SOCKTNOSUPPORT);
    }
    fork::watch();
    let flags = SocketFlags::from_bits_retain(flags as u32);
    // Where the library does not know it, as after `exec`, this type fails with `ENOTCONN`.
    let placeholder =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    let socket = Socket::new(Settings::of(placeholder.as_fd())?, None);
    table::insert(placeholder.as_raw_fd(), Entry::Socket(Arc::new(socket)))?;
    Ok(placeholder.into_raw_fd())
}

impl Socket {
    fn new(settings: Settings, heirloom: Option<RdsSocket>) -> Self {
        Self {
            link: OnceLock::new(),
            heirloom: Mutex::new(heirloom),
            room: Room::new(settings.send_limit),
            settings: ArcSwap::from_pointee(settings),
            sleepers: Sleepers::default(),
        }
    }

    fn change(&self, change: impl Fn(&mut Settings)) {
        self.settings.rcu(|settings| {
            let mut settings = **settings;
            change(&mut settings);
            settings
        });
    }

    /// `None` while the socket is unbound.
    #[inline]
    pub fn link(&self) -> Result<Option<&Link>> {
        match self.link.get() {
            None => self.inherit(),
            link => Ok(link),
        }
    }

    #[cold]
    fn inherit(&self) -> Result<Option<&Link>> {
        let Some(bound) = self.settings.load().bound else {
            return Ok(None);
        };
        let mut heirloom = lock(&self.heirloom);
        if let Some(core) = heirloom.take() {
            let link = Link::new(core.inherit().map_err(errno)?, bound.ip())?;
            self.link.get_or_init(|| link);
        }
        self.link.get().map(Some).ok_or(Errno::CONNRESET)
    }

    /// Called before a `fork`.
    pub fn share(&self) {
        if let Some(link) = self.link.get() {
            // The child's calls fail then, and `errno` has said why.
            let _ = link.core.share().map_err(errno);
        }
    }

    pub fn core_in_use(&self) -> Option<&RdsSocket> {
        self.link.get().map(|link| &link.core)
    }

    /// The same socket in a forked child, given what `core_in_use` had.
    pub fn successor(&self, core: Option<RdsSocket>) -> Self {
        let unused = || self.heirloom.try_lock().ok()?.take();
        Self::new(**self.settings.load(), core.or_else(unused))
    }

    pub fn bind(&self, name: &[u8]) -> Result<()> {
        let asked = address::of_host(name)?;
        let _binding = lock(&self.heirloom);
        let settings = **self.settings.load();
        if settings.bound.is_some() {
            return Err(Errno::INVAL);
        }
        let check = |node: IpAddr| {
            if asked.ip() == node || asked.ip().is_loopback() {
                return Ok(());
            }
            FOREIGN_ADDRESS.tell(format_args!(
                "cannot bind {asked}: the daemon's address is {node}; bind that one or loopback"
            ));
            Err(settings
                .transport
                .map_or(Errno::ADDRNOTAVAIL, |_| Errno::NOPROTOOPT))
        };
        let core = match RdsSocket::bind(asked.port()) {
            Err(Error::PortInUse { addr, .. }) => check(addr.ip()).and(Err(Errno::ADDRINUSE)),
            bound => bound.map_err(errno),
        }?;
        check(core.local_addr().ip())?;
        let bound = SocketAddr::new(asked.ip(), core.local_addr().port());
        let link = Link::new(core, asked.ip())?;
        self.link.get_or_init(|| link);
        self.change(|settings| {
            settings.bound = Some(bound);
            settings.transport.get_or_insert(Transport::of(bound.ip()));
        });
        self.apply_limits()
    }

    pub fn connect(&self, name: &[u8]) -> Result<()> {
        let peer = address::for_connect(name)?;
        self.change(|settings| settings.peer = Some(peer));
        Ok(())
    }

    pub fn own_name(&self) -> Name {
        let settings = self.settings.load();
        match (settings.bound, settings.peer) {
            (Some(bound), _) => bound.into(),
            (None, Some(SocketAddr::V4(_))) => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into(),
            (None, Some(SocketAddr::V6(_))) => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).into(),
            (None, None) => Name::UNSPECIFIED,
        }
    }

    pub fn peer_name(&self) -> Result<Name> {
        let peer = self.settings.load().peer;
        peer.map(Name::from).ok_or(Errno::NOTCONN)
    }

    pub fn hear_doorbell(&self) {
        if let Some(core) = self.core_in_use() {
            core.hear_doorbell();
        }
    }
}

/// Whether a call may wait. The placeholder knows, for every duplicate and in every process.
fn may_wait(placeholder: BorrowedFd<'_>, flags: i32) -> Result<bool> {
    Ok(flags & libc::MSG_DONTWAIT == 0
        && !rustix::fs::fcntl_getfl(placeholder)?.contains(OFlags::NONBLOCK))
}

fn timeout(placeholder: BorrowedFd<'_>, which: Timeout) -> Result<Option<Duration>> {
    sockopt::socket_timeout(placeholder, which)
}
