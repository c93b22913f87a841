//! The socket: binding, options and closing. Its other calls are in the modules beside this one.

mod attachment;
mod directory;
mod doorbell;
mod driven;
mod kernel_like;
mod readiness;
mod receive;
mod send;
mod sharing;
mod wait;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Holding, Question};
use rds_proto::local::record::Subject;
use rds_proto::local::{Reply, Request};

use self::attachment::{Attachment, ignore_interruption};
use self::doorbell::Doorbell;
pub use self::driven::{Awaited, Pending};
use self::readiness::Readiness;
use self::receive::Inbox;
pub use self::send::SendOptions;
use self::sharing::Sharing;
use self::wait::Patience;
use crate::destination::{Named, Target};
use crate::os::fork::ProcessMark;
use crate::os::lifeline::Lifeline;
use crate::os::{Mapping, Spinner, monotonic_nanos};
use crate::shared::{Sender, SharedMemory, layout};
use crate::{DaemonClient, Error, Result, ToDestination};

/// A reliable datagram socket.
///
/// Every datagram that a send accepts is delivered to the receiving socket's queue, once and in the
/// order sent to that destination, or is reported: see [`flush`](Self::flush) and
/// [`take_report`](Self::take_report).
///
/// Any number of threads may use it at once. It starts no thread of its own.
///
/// # Polling
///
/// The socket's descriptor ([`AsFd`]) works with `poll`, `select` and `epoll`,
/// level- or edge-triggered. Wait for it to be **readable**, for sending too. It is readable while
/// there is a datagram or an event to receive, a report to take, or room at a destination where a
/// non-blocking send failed ([`take_room`](Self::take_room)). It may be readable for nothing, until
/// the next call that finds nothing.
///
/// # When the daemon restarts
///
/// The socket attaches to the next daemon by itself, with its port, options, watches, names, groups
/// and descriptor, and nothing is lost. Meanwhile calls wait, or would block. If the daemon's state was lost too, what
/// was on its way is reported as [`Unknown`](crate::Fate::Unknown).
///
/// # Closing
///
/// Dropping the socket is [`close`](Self::close): what it sent is still delivered.
///
/// # Example
///
/// ```
/// # use rds_sock::RdsSocket;
/// # test_daemon::run(|| {
/// let server = RdsSocket::bind(4000)?;
/// let client = RdsSocket::bind(0)?;
/// client.send_to(b"ping", server.local_addr())?;
///
/// let mut buf = [0; 1024];
/// let (len, from) = server.recv_from(&mut buf)?;
/// server.send_to(&buf[..len], from)?;
/// assert_eq!(client.recv(&mut buf)?, 4);
/// # Ok(()) });
/// ```
#[derive(Debug)]
pub struct RdsSocket {
    addr: SocketAddr,
    id: AtomicU64,
    memory: Mapping,
    sender: Mutex<Sender>,
    inbox: Mutex<Inbox>,
    watched: Mutex<HashSet<Subject>>,
    holdings: Mutex<BTreeSet<Holding>>,
    /// Until when each answer from a service's own host is used.
    host_answers: Mutex<BTreeMap<Question, u64>>,
    default_destination: Mutex<Option<Target>>,
    attachment: Mutex<Attachment>,
    lifeline: Lifeline,
    doorbell: Doorbell,
    readiness: Readiness,
    spinner: Spinner,
    process: ProcessMark,
    /// Set, under both locks, once other processes may use the rings.
    sharing: OnceLock<Sharing>,
    nonblocking: AtomicBool,
    read_timeout: OptionalDuration,
    write_timeout: OptionalDuration,
    time_to_live: OptionalDuration,
    closed: bool,
}

impl RdsSocket {
    /// Binds `port` on this host's daemon. Port 0 picks a free one.
    ///
    /// The daemon is the one at `$RDS_SOCKET` if that is set, else this user's own, else the
    /// system's. RDS ports are apart from those of TCP and UDP.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// let server = RdsSocket::bind(4000)?;
    /// let client = RdsSocket::bind(0)?;
    /// assert_ne!(client.local_addr(), server.local_addr());
    /// assert!(matches!(RdsSocket::bind(4000), Err(Error::PortInUse { .. })));
    /// # Ok(()) });
    /// ```
    pub fn bind(port: u16) -> Result<Self> {
        Self::bind_through(DaemonClient::connect(None)?, port)
    }

    /// Binds `port` on the daemon whose Unix socket is at `daemon`.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let path = std::env::var("RDS_SOCKET")?;
    /// let socket = RdsSocket::bind_at(path, 4000)?; // Such as "/run/rds/rds.sock".
    /// assert!(socket.is_attached());
    /// # Ok(()) });
    /// ```
    pub fn bind_at(daemon: impl AsRef<Path>, port: u16) -> Result<Self> {
        Self::bind_through(DaemonClient::connect(Some(daemon.as_ref()))?, port)
    }

    fn bind_through(mut daemon: DaemonClient, port: u16) -> Result<Self> {
        let Reply::Bound {
            addr,
            id,
            layout: layout::VERSION,
            token,
        } = daemon.ask(&Request::Bind {
            port,
            layout: layout::VERSION,
        })?
        else {
            return Err(Error::Protocol(
                "it did not answer the bind as asked".into(),
            ));
        };
        let path = daemon.path().clone();
        let (stream, mut descriptors) = daemon.into_parts();
        let mut next_descriptor = || {
            descriptors
                .next()
                .ok_or(Error::from_os(rustix::io::Errno::MFILE))
        };
        let (lifeline, claim, memory_file) =
            (next_descriptor()?, next_descriptor()?, next_descriptor()?);
        let readiness = Readiness::new().map_err(Error::Io)?;
        readiness.add(stream.as_fd()).map_err(Error::Io)?;
        Ok(Self {
            addr,
            id: AtomicU64::new(id.to_bits()),
            memory: Mapping::open(&memory_file).map_err(Error::Io)?,
            sender: Mutex::default(),
            inbox: Mutex::default(),
            watched: Mutex::default(),
            holdings: Mutex::default(),
            host_answers: Mutex::default(),
            default_destination: Mutex::default(),
            attachment: Mutex::new(Attachment::new(path, token, memory_file, claim)),
            lifeline: Lifeline::open(&lifeline).map_err(Error::Io)?,
            readiness,
            doorbell: Doorbell::new(stream),
            spinner: Spinner::default(),
            process: ProcessMark::new(),
            sharing: OnceLock::new(),
            nonblocking: AtomicBool::new(false),
            read_timeout: OptionalDuration::default(),
            write_timeout: OptionalDuration::default(),
            time_to_live: OptionalDuration::default(),
            closed: false,
        })
    }

    /// The node's address and this socket's port.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.local_addr().port(), 4000);
    /// # Ok(()) });
    /// ```
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// This bind's id, which receivers see. It changes only if the daemon loses its state.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// let first = RdsSocket::bind(4000)?;
    /// let old_id = first.id();
    /// first.close()?;
    /// assert_ne!(RdsSocket::bind(4000)?.id(), old_id);
    /// # Ok(()) });
    /// ```
    pub fn id(&self) -> SocketId {
        SocketId::from_bits(self.id.load(Relaxed))
    }

    /// The address that a send to `destination` would go to now, and that reports would name.
    ///
    /// For a service that is its holder's, which may take a wait even on a non-blocking socket. A
    /// send to that address does not follow the name, and is not pinned to the holder. For a group
    /// it is [`Mgid::addr`](crate::Mgid::addr), whether the group has members or not.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.register_service("ledger")?;
    /// assert_eq!(socket.resolve("service/ledger")?, socket.local_addr());
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn resolve(&self, destination: impl ToDestination) -> Result<SocketAddr> {
        self.address_of(destination.resolve(self.addr.ip())?)
    }

    #[inline]
    fn address_of(&self, target: Target) -> Result<SocketAddr> {
        match target {
            Target::Addr(addr) => Ok(addr),
            Target::Named(Named::Group(group)) => Ok(group.mgid().addr()),
            Target::Named(service) => Ok(self
                .locate(&service, Patience::within(self.write_timeout()))?
                .addr),
        }
    }

    /// Sets where [`send`](Self::send) sends. As in Linux's RDS, nothing is sent, and datagrams
    /// from other addresses still arrive. A service is followed when it moves.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.connect(addr)?;
    /// socket.send(b"hello")?;
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    pub fn connect(&self, destination: impl ToDestination) -> Result<()> {
        self.check_process()?;
        *lock(&self.default_destination) = Some(destination.resolve(self.addr.ip())?);
        Ok(())
    }

    /// The address of the destination that [`connect`](Self::connect) set.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// assert!(matches!(socket.peer_addr(), Err(Error::NotConnected)));
    /// socket.connect(addr)?;
    /// assert_eq!(socket.peer_addr()?, addr);
    /// # Ok(()) });
    /// ```
    pub fn peer_addr(&self) -> Result<SocketAddr> {
        self.address_of(self.connected_target()?)
    }

    #[inline]
    fn connected_target(&self) -> Result<Target> {
        self.check_process()?;
        lock(&self.default_destination).ok_or(Error::NotConnected)
    }

    /// Makes sends and receives fail with [`Error::Congested`] or [`Error::WouldBlock`] where they
    /// would wait.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_nonblocking(true)?;
    /// assert!(matches!(socket.recv(&mut [0; 16]), Err(Error::WouldBlock)));
    /// # Ok(()) });
    /// ```
    pub fn set_nonblocking(&self, nonblocking: bool) -> Result<()> {
        self.check_process()?;
        self.nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// Limits how long a receive waits. `None`, the default, is for ever.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_read_timeout(Some(Duration::from_millis(1)))?;
    /// assert!(matches!(socket.recv(&mut [0; 16]), Err(Error::TimedOut(_))));
    /// # Ok(()) });
    /// ```
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.set_duration(&self.read_timeout, timeout)
    }

    /// How long a receive waits.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.read_timeout(), None);
    /// # Ok(()) });
    /// ```
    pub fn read_timeout(&self) -> Option<Duration> {
        self.read_timeout.get()
    }

    /// Limits how long a send waits for room, and a flush for delivery. `None`, the default, is for
    /// ever.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.set_send_buffer_size(4096)?;
    /// # socket.set_recv_buffer_size(4096)?;
    /// socket.set_write_timeout(Some(Duration::from_millis(1)))?;
    /// // Nobody reads at `addr`.
    /// let error = std::iter::repeat_with(|| socket.send_to(&[0; 4096], addr)).find_map(Result::err);
    /// assert!(matches!(error, Some(Error::TimedOut(_))));
    /// # Ok(()) });
    /// ```
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.set_duration(&self.write_timeout, timeout)
    }

    /// How long a send or a flush waits.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.write_timeout(), None);
    /// # Ok(()) });
    /// ```
    pub fn write_timeout(&self) -> Option<Duration> {
        self.write_timeout.get()
    }

    /// Gives each later datagram a deadline, this long after its send. If it is not delivered by
    /// then it is reported. With `None`, the default, datagrams wait while the socket is open.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_time_to_live(Some(Duration::from_secs(5)))?;
    /// assert_eq!(socket.time_to_live(), Some(Duration::from_secs(5)));
    /// # Ok(()) });
    /// ```
    pub fn set_time_to_live(&self, time_to_live: Option<Duration>) -> Result<()> {
        self.set_duration(&self.time_to_live, time_to_live)
    }

    /// How long a datagram has to be delivered.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.time_to_live(), None);
    /// # Ok(()) });
    /// ```
    pub fn time_to_live(&self) -> Option<Duration> {
        self.time_to_live.get()
    }

    fn set_duration(&self, option: &OptionalDuration, value: Option<Duration>) -> Result<()> {
        self.check_process()?;
        option.set(value);
        Ok(())
    }

    /// Sets how long undelivered datagrams live on after the socket closes or its process dies: 60
    /// seconds by default, and at most a day.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_linger(Duration::from_secs(600))?;
    /// assert_eq!(socket.linger().as_secs(), 600);
    /// # Ok(()) });
    /// ```
    pub fn set_linger(&self, linger: Duration) -> Result<()> {
        self.check_process()?;
        if linger > layout::MAX_LINGER {
            return Err(Error::InvalidOption(format!(
                "a linger time of {linger:?} is over the limit of a day"
            )));
        }
        self.memory
            .store(layout::LINGER_MS, linger.as_millis() as u64, Relaxed);
        self.with_sender(|sender| sender.call_attention(&self.memory));
        Ok(())
    }

    /// How long undelivered datagrams live on after a close.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.linger().as_secs(), 60);
    /// # Ok(()) });
    /// ```
    pub fn linger(&self) -> Duration {
        Duration::from_millis(self.memory.load(layout::LINGER_MS, Relaxed))
    }

    /// Sets how many bytes may be on their way to **each** destination before a send to it waits:
    /// 4 MiB by default, from 4 KiB to 64 MiB. A datagram of any legal size can always be sent.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_send_buffer_size(16 << 20)?;
    /// assert!(matches!(socket.set_send_buffer_size(1), Err(Error::InvalidOption(_))));
    /// # Ok(()) });
    /// ```
    pub fn set_send_buffer_size(&self, bytes: usize) -> Result<()> {
        let bytes = self.check_buffer_size(bytes)?;
        self.with_sender(|sender| {
            sender.set_budget_bytes(bytes);
            // The daemon's answer wakes the threads that wait under the old size.
            sender.call_attention(&self.memory);
        });
        self.reconsider_room();
        Ok(())
    }

    /// How many bytes may be on their way to each destination.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.send_buffer_size()?, 4 << 20);
    /// # Ok(()) });
    /// ```
    pub fn send_buffer_size(&self) -> Result<usize> {
        self.check_process()?;
        Ok(self.with_sender(|sender| sender.budget_bytes()) as usize)
    }

    /// Sets how many unread bytes make this port congested, which holds its senders back: 4 MiB by
    /// default, from 4 KiB to 64 MiB. What they already had credit for still arrives.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.set_recv_buffer_size(64 << 10)?;
    /// assert_eq!(socket.recv_buffer_size()?, 64 << 10);
    /// # Ok(()) });
    /// ```
    pub fn set_recv_buffer_size(&self, bytes: usize) -> Result<()> {
        self.memory.store(
            layout::RECEIVE_BUFFER,
            self.check_buffer_size(bytes)?,
            Relaxed,
        );
        self.with_sender(|sender| sender.call_attention(&self.memory));
        Ok(())
    }

    /// How many unread bytes make this port congested.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert_eq!(socket.recv_buffer_size()?, 4 << 20);
    /// # Ok(()) });
    /// ```
    pub fn recv_buffer_size(&self) -> Result<usize> {
        self.check_process()?;
        Ok(self.memory.load(layout::RECEIVE_BUFFER, Relaxed) as usize)
    }

    fn check_buffer_size(&self, bytes: usize) -> Result<u64> {
        self.check_process()?;
        if !layout::BUFFER_BYTES.contains(&bytes) {
            return Err(Error::InvalidOption(format!(
                "a buffer of {bytes} bytes is not between 4 KiB and 64 MiB"
            )));
        }
        Ok(bytes as u64)
    }

    /// Frees the port, and discards the datagrams not yet read.
    ///
    /// It waits until the daemon has stored all that was sent, for at most the linger time. Those
    /// datagrams then have the linger time to be delivered, and the daemon logs any that fail. To
    /// learn their fate yourself, [`flush`](Self::flush) first.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let client = RdsSocket::bind(0)?;
    /// client.send_to(b"goodbye", addr)?;
    /// client.close()?;
    /// assert_eq!(socket.recv(&mut [0; 16])?, 7);
    /// # Ok(()) });
    /// ```
    pub fn close(mut self) -> Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<()> {
        self.check_process()?;
        // The daemon closes a shared socket when the last connection to it ends.
        if std::mem::replace(&mut self.closed, true) || self.sharing.get().is_some() {
            return Ok(());
        }
        self.with_sender(|sender| sender.close(&self.memory));
        // Even with no linger time, the port should be free on return.
        let deadline = Patience::For(self.linger().max(Duration::from_secs(1))).deadline();
        loop {
            // With no daemon the port is free once we let go of our claim.
            if !self.is_attached() && !layout::SEND.is_unread(&self.memory) {
                return Ok(());
            }
            if deadline.is_some_and(|deadline| monotonic_nanos() >= deadline) {
                return Err(Error::TimedOut(None));
            }
            let ticket = self.doorbell.ticket();
            if self.reattach()? {
                self.doorbell.say_goodbye();
                self.doorbell
                    .wait(ticket, deadline)
                    .or_else(ignore_interruption)?;
            } else {
                self.await_daemon(deadline).or_else(ignore_interruption)?;
            }
        }
    }

    /// A forked child shares the rings but not our positions in them, and its locks may be held by
    /// threads that it does not have. So every call checks this first.
    #[inline]
    fn check_process(&self) -> Result<()> {
        if self.process.is_inherited() {
            Err(Error::Forked)
        } else {
            Ok(())
        }
    }
}

impl Drop for RdsSocket {
    fn drop(&mut self) {
        // Those who want to hear of a failure call `close`.
        if let Err(Error::Forked) = self.shut_down() {
            self.abandon_inherited();
            self.doorbell.let_go();
        }
    }
}

/// A caller's closure may panic under a lock, but only at points where our state is whole.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An `Option<Duration>` that threads can share. Zero stands for `None`, and the rest are one more
/// than their nanoseconds.
#[derive(Debug, Default)]
struct OptionalDuration(AtomicU64);

impl OptionalDuration {
    #[inline]
    fn get(&self) -> Option<Duration> {
        self.0
            .load(Relaxed)
            .checked_sub(1)
            .map(Duration::from_nanos)
    }

    fn set(&self, value: Option<Duration>) {
        self.0.store(
            value.map_or(0, |value| wait::nanos(value).saturating_add(1)),
            Relaxed,
        );
    }
}
