//! The descriptor that an application polls.
//!
//! It is an epoll set, so it outlives a daemon. It holds the doorbell, and an eventfd, which
//! we keep readable for as long as there is something to do. It learns what there is from shared
//! words and atomics, never under the sender's or the receiver's lock, so a closure that is lent a
//! datagram may send.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::kernel_like::{Relocate, move_each};
use super::{RdsSocket, lock};
use crate::Result;
use crate::shared::{Threshold, layout};

/// How many destinations' room is awaited at once. Past it, the first is announced early.
const MAX_AWAITED: usize = 2 * layout::MAX_ROUTES;

/// A set of reasons to be readable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ready(u8);

impl Ready {
    pub(super) const NOTHING: Self = Self(0);
    pub(super) const INPUT: Self = Self(1);
    pub(super) const REPORT: Self = Self(2);
    pub(super) const ROOM: Self = Self(4);
    const EVENT: Self = Self(8);
    const ENDED: Self = Self(16);

    fn with(self, other: Self, wanted: bool) -> Self {
        if wanted { Self(self.0 | other.0) } else { self }
    }

    fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

#[derive(Debug, Default)]
struct Shown {
    ready: Ready,
    /// The doorbell's count when `ready` was found.
    rings: u64,
    /// Destinations where a non-blocking send failed, and when each has room.
    awaited: BTreeMap<SocketAddr, Threshold>,
}

#[derive(Debug)]
pub(super) struct Readiness {
    set: OwnedFd,
    level: OwnedFd,
    /// Until somebody asks for the descriptor, none of this costs a system call.
    in_use: AtomicBool,
    /// The set serves as an async runtime's bell instead, and whether `level` is ringing it.
    is_bell: AtomicBool,
    bell_rings: AtomicBool,
    pub(super) awaits_room: AtomicBool,
    pub(super) holds_reports: AtomicBool,
    pub(super) holds_events: AtomicBool,
    /// Every call now fails, and the application should make one.
    pub(super) ended: AtomicBool,
    shown: Mutex<Shown>,
}

impl Readiness {
    pub(super) fn new() -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let level = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let readiness = Self {
            set,
            level,
            in_use: AtomicBool::new(false),
            is_bell: AtomicBool::new(false),
            bell_rings: AtomicBool::new(false),
            awaits_room: AtomicBool::new(false),
            holds_reports: AtomicBool::new(false),
            holds_events: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            shown: Mutex::default(),
        };

        readiness.add(readiness.level.as_fd())?;
        Ok(readiness)
    }

    /// In a child: closes the parent's. A thread that the child does not have may have been changing it.
    pub(super) fn abandon(self) {
        std::mem::forget(self.shown);
    }

    pub(super) fn move_descriptors(&mut self, relocate: Relocate) {
        move_each([&mut self.set, &mut self.level], relocate);
    }

    /// Makes the descriptor readable whenever `member` is.
    pub(super) fn add(&self, member: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(
            &self.set,
            member,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?)
    }

    /// Closing would not do: a forked child may have the member open too.
    pub(super) fn remove(&self, member: BorrowedFd<'_>) {
        // It fails only for what is not a member.
        let _ = epoll::delete(&self.set, member);
    }

    /// Makes the descriptor readable every `interval`, until the timer is cleared.
    pub(super) fn add_timer(&self, interval: Duration) -> Option<OwnedFd> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )
        .ok()?;
        let interval = interval.try_into().ok()?;
        timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec {
                it_interval: interval,
                it_value: interval,
            },
        )
        .ok()?;
        self.add(timer.as_fd()).ok()?;
        Some(timer)
    }

    pub(super) fn clear_timer(&self, timer: &OwnedFd) {
        // It fails only if the timer has not fired.
        let _ = rustix::io::read(timer, &mut [0; 8]);
    }

    /// The set, left to show only the doorbell and the search for a daemon.
    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.is_bell.store(true, SeqCst);
        self.set.as_fd()
    }

    /// Tells the bell's waiters that the search for a daemon is over: any call may have ended it.
    pub(super) fn ring_bell(&self) {
        if self.is_bell.load(SeqCst) {
            let _ = rustix::io::write(&self.level, &1u64.to_ne_bytes());
            self.bell_rings.store(true, SeqCst);
        }
    }

    pub(super) fn silence_bell(&self) {
        if self.bell_rings.swap(false, SeqCst) {
            let _ = rustix::io::read(&self.level, &mut [0; 8]);
        }
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.in_use.load(SeqCst)
    }
}

impl RdsSocket {
    /// A destination that has room again, after a non-blocking send to it failed. It never waits.
    ///
    /// The descriptor stays readable until each such destination is taken here, or sent to. The
    /// socket's own address also stands for a service or a group that has been looked up, or moved.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.set_send_buffer_size(4096)?;
    /// # socket.set_recv_buffer_size(4096)?;
    /// socket.set_nonblocking(true)?;
    /// while socket.send_to(&[0; 4096], addr).is_ok() {}
    /// # while socket.flush_timeout(Duration::ZERO).is_err() { let _ = socket.recv(&mut [0; 4096]); }
    /// // Once the receiver has caught up, the descriptor is readable, and:
    /// assert_eq!(socket.take_room()?, Some(addr));
    /// # Ok(()) });
    /// ```
    pub fn take_room(&self) -> Result<Option<SocketAddr>> {
        self.check_process()?;
        self.reattach()?;
        let mut shown = lock(&self.readiness.shown);
        let found = self.find_room(&shown);
        found.map(|destination| shown.awaited.remove(&destination));
        drop(shown);
        self.show_readiness(Ready::ROOM);
        Ok(found)
    }

    fn find_room(&self, shown: &Shown) -> Option<SocketAddr> {
        let crowded = shown.awaited.len() >= MAX_AWAITED;
        let (&destination, _) = shown
            .awaited
            .iter()
            .find(|(_, room)| crowded || room.is_reached(&self.memory))?;
        Some(destination)
    }

    /// Notes that a non-blocking send failed, and when it could succeed.
    pub(super) fn await_room(&self, destination: SocketAddr, room: Threshold) {
        let mut shown = lock(&self.readiness.shown);
        if shown.awaited.len() >= MAX_AWAITED {
            // Nobody is taking them, and the descriptor is readable already.
            shown.awaited.pop_last();
        }
        shown.awaited.insert(destination, room);
        self.readiness.awaits_room.store(true, Relaxed);
        drop(shown);
        self.show_readiness(Ready::ROOM);
    }

    /// Has every destination whose room is awaited tried again.
    pub(super) fn reconsider_room(&self) {
        lock(&self.readiness.shown)
            .awaited
            .values_mut()
            .for_each(|room| room.at_least = 0);
        self.show_readiness(Ready::ROOM);
    }

    /// Notes that a send succeeded.
    #[inline]
    pub(super) fn used_room(&self, destination: SocketAddr) {
        if self.readiness.awaits_room.load(Relaxed) {
            let mut shown = lock(&self.readiness.shown);
            // Another thread's send may have failed since ours, and awaits room that is yet to come.
            let was_awaited = shown
                .awaited
                .get(&destination)
                .is_some_and(|room| room.is_reached(&self.memory));
            if was_awaited {
                shown.awaited.remove(&destination);
            }
            self.readiness
                .awaits_room
                .store(!shown.awaited.is_empty(), Relaxed);
            drop(shown);
            if was_awaited {
                self.show_readiness(Ready::NOTHING);
            }
        }
    }

    /// Brings the descriptor up to date. `exhausted` is what the caller has just found none of: if
    /// there is some now, an edge-triggered poller needs a new edge.
    pub(super) fn show_readiness(&self, exhausted: Ready) {
        let readiness = &self.readiness;
        if !readiness.is_in_use() {
            return;
        }
        let mut shown = lock(&readiness.shown);
        let rings = self.doorbell.drain();
        layout::RECEIVE.consumer_sleep().raise(&self.memory);
        layout::REPORTS.consumer_sleep().raise(&self.memory);
        if !shown.awaited.is_empty() {
            layout::SEND.producer_sleep().raise(&self.memory);
        }
        let report =
            layout::REPORTS.is_unread(&self.memory) || readiness.holds_reports.load(SeqCst);
        let ready = Ready::NOTHING
            .with(Ready::INPUT, layout::RECEIVE.is_unread(&self.memory))
            .with(Ready::EVENT, readiness.holds_events.load(SeqCst))
            .with(Ready::ENDED, readiness.ended.load(Relaxed))
            .with(Ready::REPORT, report)
            .with(Ready::ROOM, self.find_room(&shown).is_some());

        // A wake-up that was read from the doorbell took its edge with it.
        let known = if rings == shown.rings {
            shown.ready.without(exhausted)
        } else {
            Ready::NOTHING
        };
        // Neither call can fail: the counter cannot fill, and is not zero when read.
        if ready.without(known) != Ready::NOTHING {
            let _ = rustix::io::write(&readiness.level, &1u64.to_ne_bytes());
        } else if ready == Ready::NOTHING && shown.ready != Ready::NOTHING {
            let _ = rustix::io::read(&readiness.level, &mut [0; 8]);
        }
        (shown.ready, shown.rings) = (ready, rings);
    }
}

impl AsFd for RdsSocket {
    /// The descriptor to poll for reading. It must not be read or written.
    fn as_fd(&self) -> BorrowedFd<'_> {
        if !self.process.is_inherited() && !self.readiness.in_use.swap(true, SeqCst) {
            self.show_readiness(Ready::NOTHING);
        }
        self.readiness.set.as_fd()
    }
}

impl AsRawFd for RdsSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// With the feature `mio`. Whatever the interests, the socket is registered as **readable**, which
/// is how it tells of room to send too. Make it [non-blocking](RdsSocket::set_nonblocking), and at
/// each event receive, take reports and take room until each finds nothing.
///
/// ```
/// # use rds_sock::{Error, RdsSocket};
/// # test_daemon::run(|| {
/// let mut socket = RdsSocket::bind(4000)?;
/// socket.set_nonblocking(true)?;
/// let mut poll = mio::Poll::new()?;
/// poll.registry().register(&mut socket, mio::Token(0), mio::Interest::READABLE)?;
/// # socket.send_to(b"hello", socket.local_addr())?;
///
/// let (mut events, mut buf) = (mio::Events::with_capacity(16), [0; 1024]);
/// while let Err(Error::WouldBlock) = socket.recv(&mut buf) {
///     poll.poll(&mut events, None)?;
/// }
/// assert!(buf.starts_with(b"hello"));
/// # Ok(()) });
/// ```
#[cfg(feature = "mio")]
impl mio::event::Source for RdsSocket {
    fn register(
        &mut self,
        registry: &mio::Registry,
        token: mio::Token,
        _: mio::Interest,
    ) -> io::Result<()> {
        mio::unix::SourceFd(&self.as_raw_fd()).register(registry, token, mio::Interest::READABLE)
    }

    fn reregister(
        &mut self,
        registry: &mio::Registry,
        token: mio::Token,
        _: mio::Interest,
    ) -> io::Result<()> {
        mio::unix::SourceFd(&self.as_raw_fd()).reregister(registry, token, mio::Interest::READABLE)
    }

    fn deregister(&mut self, registry: &mio::Registry) -> io::Result<()> {
        mio::unix::SourceFd(&self.as_raw_fd()).deregister(registry)
    }
}
