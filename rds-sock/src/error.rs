//! What can go wrong, in words that name the cause and what to try.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use rds_proto::cluster::{Group, Mgid, Name, NameError};
use rds_proto::datagram::{Fate, MAX_DATAGRAM_BYTES, Refusal};

use crate::Report;
use crate::shared::layout::{MAX_UNREAD_EVENTS, MAX_UNREAD_REPORTS, MAX_WATCHES};

/// The result of a socket call.
///
/// ```
/// # use rds_sock::RdsSocket;
/// # test_daemon::run(|| {
/// fn greet(socket: &RdsSocket) -> rds_sock::Result<()> {
///     socket.send_to(b"hello", socket.local_addr())?;
///     socket.flush()
/// }
/// greet(&RdsSocket::bind(0)?)?;
/// # Ok(()) });
/// ```
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. A send that fails has sent nothing, and a receive that fails has taken nothing,
/// but for [`Undecodable`](Self::Undecodable).
///
/// It converts into an [`io::Error`] of the same [`kind`](Self::kind).
///
/// ```
/// # use rds_sock::{Error, RdsSocket};
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// let error = socket.send_to(&vec![0; 2 << 20], addr).unwrap_err();
/// assert!(matches!(error, Error::TooLarge(_)));
/// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::InvalidInput);
/// # Ok(()) });
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// No daemon could be reached.
    NoDaemon {
        /// The socket paths that were tried.
        paths: Vec<PathBuf>,
        /// What the system said.
        cause: io::Error,
    },
    /// Another user may be standing in for the daemon at a default path, so nothing was sent there.
    #[non_exhaustive]
    UntrustedDaemon {
        /// The socket's path.
        path: PathBuf,
        /// What is wrong with its directory, or with who listens at it.
        cause: String,
    },
    /// The daemon's policy does not let this user do it. The text says what.
    Forbidden(String),
    /// The daemon stopped before it answered a bind.
    DaemonGone,
    /// The daemon has closed this socket, because its shared memory was written over.
    Closed,
    /// The daemon lost its state, and another socket took the port before this one came back.
    PortLost {
        /// This socket's address.
        addr: SocketAddr,
        /// The process that has it now, or 0 if that is hidden from this user or from the daemon.
        pid: u32,
        /// That process's name, or nothing.
        program: String,
    },
    /// The daemon said something that this library does not understand.
    Protocol(String),
    /// The daemon is at a limit, which the text names.
    Exhausted(String),
    /// Another socket has the port.
    PortInUse {
        /// The address asked for.
        addr: SocketAddr,
        /// The process that has it, or 0 if that is hidden from this user or from the daemon.
        pid: u32,
        /// That process's name, or nothing.
        program: String,
    },
    /// Port 1 cannot be bound. A port that the daemon's policy keeps for others gives `Forbidden`.
    PortReserved,
    /// The text is not a `host:port`, or the host's name is unknown.
    Unresolved {
        /// The text.
        name: String,
        /// What the resolver said.
        cause: io::Error,
    },
    /// The address is a wildcard, a broadcast or a multicast one.
    NotAHost(IpAddr),
    /// The node is on IPv4 and the host on IPv6, or the reverse.
    AddressFamily {
        /// The host asked for.
        host: IpAddr,
        /// The node's own address.
        local: IpAddr,
    },
    /// The text is not the name of a service or a group.
    InvalidName {
        /// The text.
        name: String,
        /// What is wrong with it.
        cause: NameError,
    },
    /// No socket has registered the name.
    UnknownService {
        /// The name.
        name: Name,
        /// The host that was asked, if it was not the master.
        host: Option<IpAddr>,
    },
    /// This host was asked for a service, and did not answer.
    HostSilent(IpAddr),
    /// Another socket has registered the name.
    NameTaken {
        /// The name.
        name: Name,
        /// That socket's address.
        holder: SocketAddr,
    },
    /// The group has no members.
    EmptyGroup(Group),
    /// The group cannot be created: the cluster has as many as it has MLIDs.
    NoFreeMlid(Group),
    /// The daemon cannot reach a master of its cluster, for the reason that the text gives.
    NoMaster(String),
    /// The socket, its host or the cluster has its limit of services and groups.
    TooManyNames,
    /// `send` needs a `connect` first.
    NotConnected,
    /// The datagram, of this length, is over [`MAX_DATAGRAM_BYTES`].
    TooLarge(usize),
    /// The next datagram does not fit the buffer. It stays queued.
    BufferTooSmall {
        /// The datagram's length.
        needed: usize,
        /// The buffer's.
        capacity: usize,
    },
    /// A typed message cannot be serialized, for the reason that the text gives.
    Unencodable(String),
    /// A datagram is not a typed message of the type asked for. It has been taken.
    #[non_exhaustive]
    Undecodable {
        /// Its sender.
        from: SocketAddr,
        /// Its length.
        len: usize,
        /// The type's name.
        expected: &'static str,
        /// What is wrong with it, as text that is safe to print.
        cause: String,
    },
    /// An option's value is out of its range, which the text names.
    InvalidOption(String),
    /// On a non-blocking socket: this destination has a send buffer's worth of datagrams waiting,
    /// because its reader is slow or its host is away. Other destinations may have room.
    Congested(SocketAddr),
    /// On a non-blocking socket: there is nothing to receive, or no room for any destination.
    WouldBlock,
    /// The time ran out, in a wait for this destination if there is one. Nothing was cancelled.
    TimedOut(Option<SocketAddr>),
    /// A signal handler ran during the wait.
    Interrupted,
    /// A flush found these datagrams not delivered.
    Undelivered(Vec<Report>),
    /// Sending stops until reports are read.
    TooManyReports,
    /// Receiving datagrams stops until events are read.
    TooManyEvents,
    /// The socket has its limit of watches.
    TooManyWatches,
    /// The socket belongs to the process that this one was forked from.
    Forked,
    /// A system call failed.
    Io(io::Error),
}

impl Error {
    /// The nearest standard kind. Both `Congested` and `WouldBlock` are [`ErrorKind::WouldBlock`].
    ///
    /// ```
    /// # use rds_sock::Error;
    /// assert_eq!(Error::TimedOut(None).kind(), std::io::ErrorKind::TimedOut);
    /// ```
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoDaemon { cause, .. } | Self::Io(cause) => cause.kind(),
            Self::UntrustedDaemon { .. } | Self::Forbidden(_) => ErrorKind::PermissionDenied,
            Self::DaemonGone | Self::Closed => ErrorKind::ConnectionReset,
            Self::Protocol(_) | Self::Undecodable { .. } => ErrorKind::InvalidData,
            Self::PortInUse { .. } | Self::PortLost { .. } | Self::NameTaken { .. } => {
                ErrorKind::AddrInUse
            }
            Self::UnknownService { .. } | Self::EmptyGroup(_) => ErrorKind::NotFound,
            Self::HostSilent(_) => ErrorKind::HostUnreachable,
            Self::NoMaster(_) => ErrorKind::NetworkUnreachable,
            Self::PortReserved
            | Self::Unresolved { .. }
            | Self::NotAHost(_)
            | Self::InvalidName { .. }
            | Self::AddressFamily { .. }
            | Self::TooLarge(_)
            | Self::Unencodable(_)
            | Self::BufferTooSmall { .. }
            | Self::InvalidOption(_) => ErrorKind::InvalidInput,
            Self::NotConnected => ErrorKind::NotConnected,
            Self::Congested(_) | Self::WouldBlock => ErrorKind::WouldBlock,
            Self::TimedOut(_) => ErrorKind::TimedOut,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Undelivered(reports) if reports.iter().all(is_refused) => {
                ErrorKind::ConnectionRefused
            }
            Self::Undelivered(_) => ErrorKind::Other,
            Self::Exhausted(_)
            | Self::TooManyReports
            | Self::TooManyEvents
            | Self::TooManyNames
            | Self::NoFreeMlid(_)
            | Self::TooManyWatches => ErrorKind::QuotaExceeded,
            Self::Forked => ErrorKind::Unsupported,
        }
    }

    /// What failed, and why.
    ///
    /// ```
    /// # use rds_sock::Error;
    /// assert_eq!(Error::NotConnected.problem(), "the socket has no default destination");
    /// ```
    pub fn problem(&self) -> String {
        match self {
            Self::NoDaemon { paths, cause } => {
                let paths: Vec<_> = paths
                    .iter()
                    .map(|path| path.display().to_string())
                    .collect();
                format!("no daemon answers at {}: {cause}", paths.join(" or "))
            }
            Self::UntrustedDaemon { path, cause } => {
                format!("{} may not be the daemon's: {cause}", path.display())
            }
            Self::Forbidden(what) => format!("not allowed: {what}"),
            Self::DaemonGone => "the daemon stopped before it answered".into(),
            Self::Closed => "the daemon has closed this socket".into(),
            Self::PortLost { addr, pid, program } => {
                format!(
                    "the daemon lost its state, and {addr} was taken meanwhile by {}",
                    holder(*pid, program)
                )
            }
            Self::Protocol(what) => format!("the daemon cannot be used: {what}"),
            Self::Exhausted(what) => format!("the daemon has no room: {what}"),
            Self::PortInUse { addr, pid, program } => {
                format!("{addr} is in use by {}", holder(*pid, program))
            }
            Self::PortReserved => "port 1 is reserved for the protocol".into(),
            Self::Unresolved { name, cause } => format!("cannot resolve {name:?}: {cause}"),
            Self::NotAHost(host) => format!("{host} is not the address of one host"),
            Self::AddressFamily { host, local } => {
                format!("{host} cannot be reached from {local}: one is IPv4 and one IPv6")
            }
            Self::InvalidName { name, cause } => format!("{name:?} is not valid: {cause}"),
            Self::UnknownService { name, host: None } => {
                format!("unknown service: no socket in the cluster has the name {name}")
            }
            Self::UnknownService {
                name,
                host: Some(host),
            } => format!("unknown service: no socket on {host} has the name {name}"),
            Self::HostSilent(host) => format!("{host} does not answer when asked for a service"),
            Self::NameTaken { name, holder } => {
                format!("the service {name} is registered already, by {holder}")
            }
            Self::EmptyGroup(group) => format!("the group {group} is empty: it has no members"),
            Self::NoFreeMlid(group) => {
                format!("the group {group} cannot be created: the cluster's MLIDs are exhausted")
            }
            Self::NoMaster(why) => format!("no master is reachable: {why}"),
            Self::TooManyNames => {
                "this socket, its user, its host or the cluster has its limit of services and groups".into()
            }
            Self::NotConnected => "the socket has no default destination".into(),
            Self::TooLarge(len) => {
                format!(
                    "a datagram of {len} bytes is over the limit of {MAX_DATAGRAM_BYTES} (1 MiB)"
                )
            }
            Self::BufferTooSmall { needed, capacity } => {
                format!("the next datagram has {needed} bytes, and the buffer only {capacity}")
            }
            Self::Unencodable(cause) => format!("the message cannot be encoded: {cause}"),
            Self::Undecodable {
                from,
                len,
                expected,
                cause,
            } => {
                format!(
                    "the datagram of {len} bytes from {from} is not a valid {expected}: {cause}"
                )
            }
            Self::InvalidOption(what) => what.clone(),
            Self::Congested(to) => {
                let to = describe(*to);
                format!("{to} is congested: its reader is slow, or its host is away")
            }
            Self::WouldBlock => "the call would block".into(),
            Self::TimedOut(Some(to)) => format!("timed out waiting for {}", describe(*to)),
            Self::TimedOut(None) => "timed out".into(),
            Self::Interrupted => "interrupted by a signal".into(),
            Self::Undelivered(reports) => match reports.as_slice() {
                [] => "not delivered".into(),
                [only] => only.to_string(),
                [first, rest @ ..] => {
                    format!(
                        "{first}, and {} more undelivered",
                        rest.iter().map(Report::count).sum::<u64>()
                    )
                }
            },
            Self::TooManyReports => {
                format!("{MAX_UNREAD_REPORTS} reports of undelivered datagrams are unread")
            }
            Self::TooManyEvents => format!("{MAX_UNREAD_EVENTS} events are unread"),
            Self::TooManyWatches => format!("the socket has its limit of {MAX_WATCHES} watches"),
            Self::Forked => "the socket was bound before a fork, and belongs to the parent".into(),
            Self::Io(cause) => cause.to_string(),
        }
    }

    /// What to try, where there is something.
    ///
    /// ```
    /// # use rds_sock::Error;
    /// assert_eq!(Error::NotConnected.hint().unwrap(), "call `connect` first, or use `send_to`");
    /// ```
    pub fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoDaemon { cause, .. } if cause.kind() == ErrorKind::PermissionDenied => {
                "check that this user may enter the socket's directory, and that the daemon's `attach` setting names this user"
            }
            Self::NoDaemon { .. } => "start `rdsd`, or name its socket in RDS_SOCKET",
            Self::UntrustedDaemon { .. } => {
                "the socket's directory must be the daemon's user's alone: have root look at it, or name another socket in RDS_SOCKET"
            }
            Self::Forbidden(_) => {
                "`[access]` and `[[reserve]]` in the daemon's config file say who may do what"
            }
            Self::DaemonGone => "start `rdsd` again; its log may say why it stopped",
            Self::Closed => "its log says why; bind a new socket",
            Self::PortLost { .. } => "bind a new socket, at another port or once that one is free",
            Self::Protocol(_) => {
                "check that the path is an `rdsd` socket, and that `rdsd` is not the older one"
            }
            Self::Exhausted(_) => "close unused sockets; `rds-cli info sockets` lists them",
            Self::PortInUse { .. } | Self::PortReserved => {
                "choose another port, or port 0 for any free one; `rds-cli info sockets` lists those in use"
            }
            Self::Unresolved { .. } | Self::NotAHost(_) => {
                "write HOST:PORT, as in db1:4000, 192.0.2.7:4000 or [2001:db8::7]:4000"
            }
            Self::AddressFamily { .. } => {
                "use the host's address of the same family as the daemon's --addr"
            }
            Self::UnknownService { .. } => {
                "start the service first; `rds-cli services` lists the names"
            }
            Self::HostSilent(_) => "check that `rdsd` runs on that host, with the same --cluster",
            Self::NameTaken { .. } => "stop that socket's program first, or choose another name",
            Self::EmptyGroup(_) => "start a member first; `rds-cli groups` lists the groups",
            Self::NoFreeMlid(_) | Self::TooManyNames => {
                "give up some that are unused; `rds-cli groups` and `rds-cli services` list them"
            }
            Self::NoMaster(_) => {
                "check the daemon's --join and --cluster; HOST:PORT and service/NAME@HOST need no master"
            }
            Self::NotConnected => "call `connect` first, or use `send_to`",
            Self::TooLarge(_) => "split it: the pieces will arrive in order",
            Self::BufferTooSmall { .. } => "it is still queued: receive it with a larger buffer",
            Self::Undecodable { .. } => "check that the sender uses the same type, as CBOR",
            Self::Congested(_) => {
                "try again after `wait_for_room`, or when the descriptor is readable"
            }
            Self::Undelivered(reports) => match reports.first()?.fate() {
                Fate::Refused(Refusal::NoSocket) => "start the receiver first, and check its port",
                Fate::Expired => {
                    "check that `rdsd` runs on that host (`rds-cli info sessions` may say why it does not answer), and that the receiver is reading"
                }
                Fate::Refused(Refusal::AlternateAddress) => {
                    "`rds-cli nodes ADDRESS` shows that host's first address"
                }
                Fate::Refused(Refusal::HostNotAllowed) => {
                    "check the address, or add it to the daemon's --allow"
                }
                Fate::Skipped => {
                    "the other members are not affected; `rds-cli nodes` shows who is down"
                }
                _ => return None,
            },
            Self::TooManyReports => "read them with `take_report` or `flush`",
            Self::TooManyEvents => "read them with `take_event` or `receive`",
            Self::TooManyWatches => "end a watch first",
            Self::Forked => "bind a new socket in the child",
            _ => return None,
        };
        Some(hint.into())
    }
}

fn describe(destination: SocketAddr) -> String {
    Mgid::at(destination).map_or_else(|| destination.to_string(), |group| format!("group/{group}"))
}

fn holder(pid: u32, program: &str) -> String {
    match pid {
        0 => "another process".into(),
        _ if program.is_empty() => format!("pid {pid}"),
        _ => format!("pid {pid} ({})", program.escape_debug()),
    }
}

fn is_refused(report: &Report) -> bool {
    matches!(report.fate(), Fate::Refused(_))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem())?;
        self.hint().map_or(Ok(()), |hint| write!(f, "; {hint}"))
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(cause) => cause,
            // Common on a busy socket, so it must not allocate.
            Error::WouldBlock => ErrorKind::WouldBlock.into(),
            other => Self::new(other.kind(), other),
        }
    }
}

impl Error {
    pub(crate) fn from_os(cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        match cause.kind() {
            ErrorKind::Interrupted => Self::Interrupted,
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Self::DaemonGone,
            _ => Self::Io(cause),
        }
    }
}
