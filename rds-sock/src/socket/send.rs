//! Sending, and learning what became of what was sent.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rds_proto::cluster::Mgid;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, SocketId};
use rds_proto::local::record::Terms;

use super::readiness::Ready;
use super::wait::{Attempt, FOR_ROOM, Patience, nanos};
use super::{RdsSocket, lock};
use crate::destination::{Named, Target};
use crate::os::monotonic_nanos;
use crate::shared::{FlushMark, RouteKey, SendBlock, Sender, SharedMemory, Threshold};
use crate::{DatagramId, Error, Report, Result, ToDestination};

/// Deadlines are rounded up to this, so that datagrams sent together can travel together.
const DEADLINE_STEP_NANOS: u64 = 1_000_000;

/// Conditions for one datagram: see [`RdsSocket::send_with`].
///
/// ```
/// # use rds_sock::{RdsSocket, SendOptions};
/// # use std::time::Duration;
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// # let receiver = socket.id();
/// let options = SendOptions::new().pinned_to(receiver).time_to_live(Duration::from_secs(30));
/// socket.send_with(b"hello", addr, options)?;
/// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
/// # Ok(()) });
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct SendOptions {
    time_to_live: Option<Duration>,
    pin: Option<SocketId>,
}

impl SendOptions {
    /// No conditions but the socket's own.
    ///
    /// ```
    /// # use rds_sock::{RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_with(b"hello", addr, SendOptions::new())?;
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the datagram a deadline, in place of the socket's
    /// [`time_to_live`](RdsSocket::set_time_to_live).
    ///
    /// ```
    /// # use rds_sock::{RdsSocket, SendOptions};
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let soon = SendOptions::new().time_to_live(Duration::from_secs(30));
    /// socket.send_with(b"hello", addr, soon)?;
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    #[must_use]
    pub fn time_to_live(self, time_to_live: Duration) -> Self {
        Self {
            time_to_live: Some(time_to_live),
            ..self
        }
    }

    /// Lets only this socket take the datagram: a later owner of the port refuses it.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let pinned = SendOptions::new().pinned_to(socket.id());
    /// socket.close()?;
    /// let successor = RdsSocket::bind(addr.port())?;
    /// successor.send_with(b"not for you", addr, pinned)?;
    /// assert!(matches!(successor.flush(), Err(Error::Undelivered(_))));
    /// # Ok(()) });
    /// ```
    #[must_use]
    pub fn pinned_to(self, receiver: SocketId) -> Self {
        Self {
            pin: Some(receiver),
            ..self
        }
    }
}

impl RdsSocket {
    /// Accepts `payload` as one datagram for `destination`, and returns its length.
    ///
    /// It waits only if that destination has a send buffer's worth of datagrams on their way, or
    /// is a name that must be looked up. A datagram for a service is pinned to the socket that has
    /// the name when it is accepted.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// assert_eq!(socket.send_to(b"hello", addr)?, 5);
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn send_to(&self, payload: &[u8], destination: impl ToDestination) -> Result<usize> {
        if !self.send_to_at_once(payload, &destination) {
            self.send_to_patiently(payload, &destination)?;
        }
        Ok(payload.len())
    }

    #[inline(never)]
    fn send_to_patiently(&self, payload: &[u8], destination: &impl ToDestination) -> Result<()> {
        self.send_with(payload, destination, SendOptions::new())
            .map(drop)
    }

    /// Like [`send_to`](Self::send_to), for the destination that [`connect`](Self::connect) set.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.connect(addr)?;
    /// assert_eq!(socket.send(b"hello")?, 5);
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn send(&self, payload: &[u8]) -> Result<usize> {
        let fill = |offset| self.memory.write(offset, payload);
        self.send_filled(
            self.connected_target()?,
            payload.len(),
            SendOptions::new(),
            Self::write_patience,
            fill,
        )?;
        Ok(payload.len())
    }

    /// Like [`send_to`](Self::send_to), but on conditions, and returns the id that a report on the
    /// datagram would name.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// let nobody = (socket.local_addr().ip(), 9);
    /// let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// let outcome = socket.flush();
    /// assert!(matches!(outcome, Err(Error::Undelivered(reports)) if reports[0].covers(id)));
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn send_with(
        &self,
        payload: &[u8],
        destination: impl ToDestination,
        options: SendOptions,
    ) -> Result<DatagramId> {
        let target = destination.resolve(self.addr.ip())?;
        self.send_filled(
            target,
            payload.len(),
            options,
            Self::write_patience,
            |offset| self.memory.write(offset, payload),
        )
    }

    /// Sends a datagram of `len` bytes that `fill` writes straight into the shared memory.
    ///
    /// `fill` must write every byte, since the room holds what earlier datagrams left there. It must
    /// not use this socket: other sends wait while it runs.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_in_place(8, addr, |room| room.copy_from_slice(&17u64.to_be_bytes()))?;
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 8);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn send_in_place(
        &self,
        len: usize,
        destination: impl ToDestination,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<DatagramId> {
        let target = destination.resolve(self.addr.ip())?;
        self.send_filled(
            target,
            len,
            SendOptions::new(),
            Self::write_patience,
            |offset| self.memory.lend_reserved(offset, len, fill),
        )
    }

    /// Sends datagrams in order, at less cost than one call each, and returns how many it accepted.
    ///
    /// Only the first may wait or fail. It stops before any later one that would do either.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let mut unsent = &[("one", addr), ("two", addr)][..];
    /// while !unsent.is_empty() {
    ///     unsent = &unsent[socket.send_batch(unsent)?..];
    /// }
    /// # for _ in 0..2 { assert_eq!(socket.recv(&mut [0; 16])?, 3); }
    /// # Ok(()) });
    /// ```
    pub fn send_batch<P: AsRef<[u8]>>(&self, datagrams: &[(P, SocketAddr)]) -> Result<usize> {
        let Some(((payload, destination), rest)) = datagrams.split_first() else {
            return Ok(0);
        };
        self.send_to(payload.as_ref(), destination)?;
        // Another group than the first's would have to be looked up.
        let is_known = |to: &SocketAddr| to == destination || Mgid::at(*to).is_none();
        let terms = self.terms(SendOptions::new());
        let more = self.with_sender(|sender| {
            let accept = |(payload, destination): &(P, SocketAddr)| {
                let payload =
                    Some(payload.as_ref()).filter(|payload| payload.len() <= MAX_DATAGRAM_BYTES)?;
                let destination = self.resolve(destination).ok().filter(is_known)?;
                let permit = sender
                    .reserve(&self.memory, destination, payload.len(), terms)
                    .ok()?;
                self.memory.write(permit.offset, payload);
                Some(sender.commit(&self.memory, permit))
            };
            let accepted = rest.iter().map_while(accept).count();
            sender.publish(&self.memory);
            accepted
        });
        let sent_to = rest[..more]
            .iter()
            .filter_map(|(_, destination)| self.resolve(destination).ok());
        sent_to.for_each(|destination| self.used_room(destination));
        Ok(1 + more)
    }

    /// The common case of `send_to` alone. Returns whether the datagram was accepted.
    #[inline(always)]
    pub(crate) fn send_to_at_once(&self, payload: &[u8], destination: &impl ToDestination) -> bool {
        let fill = |offset| self.memory.write(offset, payload);
        (destination.as_key()).is_some_and(|to| self.send_at_once(payload.len(), to, fill))
    }

    /// The common case of a send, for the reason that `recv_at_once` gives: there is room, and `to`
    /// has a route, which shows that it resolves to itself.
    #[inline(always)]
    pub(super) fn send_at_once(&self, len: usize, to: RouteKey, fill: impl FnOnce(usize)) -> bool {
        let is_accepted = len <= MAX_DATAGRAM_BYTES
            && self.check_process().is_ok()
            && self.is_attached()
            && self.with_sender(|sender| {
                let terms = self.terms(SendOptions::new());
                let Some(permit) = sender.reserve_at_once(&self.memory, to, len, terms) else {
                    return false;
                };
                fill(permit.offset);
                sender.commit(&self.memory, permit);
                sender.publish(&self.memory);
                true
            });
        if is_accepted && self.readiness.awaits_room.load(Relaxed) {
            self.used_room(to.addr());
        }
        is_accepted
    }

    #[inline]
    fn terms(&self, options: SendOptions) -> Terms {
        let deadline = options
            .time_to_live
            .or(self.time_to_live())
            .and_then(|time_to_live| {
                monotonic_nanos()
                    .checked_add(nanos(time_to_live))?
                    .checked_next_multiple_of(DEADLINE_STEP_NANOS)
            });
        Terms {
            deadline: deadline.unwrap_or(Terms::NONE.deadline),
            pin: options.pin.unwrap_or(SocketId::NONE),
        }
    }

    #[inline]
    pub(super) fn send_filled(
        &self,
        target: Target,
        len: usize,
        options: SendOptions,
        patience: fn(&Self) -> Patience,
        fill: impl FnOnce(usize),
    ) -> Result<DatagramId> {
        self.check_process()?;
        if len > MAX_DATAGRAM_BYTES {
            return Err(Error::TooLarge(len));
        }
        let terms = self.terms(options);
        let destination = match target {
            Target::Addr(addr) => addr,
            Target::Named(named) => return self.send_named(&named, len, terms, patience, fill),
        };
        let mut fill = Some(fill);
        self.accept(destination, patience, |sender| {
            self.write(sender, destination, len, terms, &mut fill)
        })
    }

    /// While the send waits for room, the name may move.
    fn send_named(
        &self,
        named: &Named,
        len: usize,
        terms: Terms,
        patience: fn(&Self) -> Patience,
        fill: impl FnOnce(usize),
    ) -> Result<DatagramId> {
        let mut fill = Some(fill);
        loop {
            let at = self.locate(named, patience(self))?;
            let terms = Terms {
                pin: at.id,
                ..terms
            };
            let sent = self.accept(at.addr, patience, |sender| {
                match self.write(sender, at.addr, len, terms, &mut fill) {
                    Err(_) if at.outdated.is_reached(&self.memory) => Ok(None),
                    written => written.map(Some),
                }
            });
            if matches!(sent, Err(Error::Congested(_))) {
                self.await_room(self.addr, at.outdated);
            }
            if let Some(id) = sent? {
                return Ok(id);
            }
        }
    }

    #[inline]
    fn write(
        &self,
        sender: &mut Sender,
        destination: SocketAddr,
        len: usize,
        terms: Terms,
        fill: &mut Option<impl FnOnce(usize)>,
    ) -> std::result::Result<DatagramId, SendBlock> {
        let permit = sender.reserve(&self.memory, destination, len, terms)?;
        if let Some(fill) = fill.take() {
            fill(permit.offset);
        }
        let id = sender.commit(&self.memory, permit);
        sender.publish(&self.memory);
        Ok(id)
    }

    #[inline]
    fn accept<T>(
        &self,
        destination: SocketAddr,
        patience: impl FnOnce(&Self) -> Patience,
        mut try_send: impl FnMut(&mut Sender) -> std::result::Result<T, SendBlock>,
    ) -> Result<T> {
        let sent = match self.is_attached().then(|| self.with_sender(&mut try_send)) {
            Some(Ok(sent)) => sent,
            _ => self.wait_to_send(destination, patience(self), try_send)?,
        };
        self.used_room(destination);
        Ok(sent)
    }

    /// Repeats `try_send` while there is patience. With none, the descriptor will tell of room.
    #[cold]
    pub(super) fn wait_to_send<T>(
        &self,
        destination: SocketAddr,
        patience: Patience,
        mut try_send: impl FnMut(&mut Sender) -> std::result::Result<T, SendBlock>,
    ) -> Result<T> {
        let blocked = |room: Threshold, by| {
            if patience == Patience::None {
                self.await_room(destination, room);
            }
            Ok(Attempt::Blocked(by))
        };
        self.wait(FOR_ROOM, patience, || {
            // What a ring takes while there is no daemon is lost if this process ends first.
            if let Some(attachment) = self.awaited_attachment() {
                return blocked(attachment, None);
            }
            match self.with_sender(&mut try_send) {
                Ok(value) => Ok(Attempt::Done(value)),
                Err(SendBlock::Destination(room)) => blocked(room, Some(destination)),
                Err(SendBlock::Socket(room)) => blocked(room, None),
                Err(SendBlock::UnreadReports) => Err(Error::TooManyReports),
            }
        })
    }

    /// Sleeps until `destination` is no longer [`Congested`](Error::Congested), even on a
    /// non-blocking socket.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.set_nonblocking(true)?;
    /// while let Err(Error::Congested(to)) = socket.send_to(b"hello", addr) {
    ///     socket.wait_for_room(to, Some(Duration::from_secs(5)))?;
    /// }
    /// # Ok(()) });
    /// ```
    pub fn wait_for_room(
        &self,
        destination: impl ToDestination,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.check_process()?;
        let destination = self.resolve(destination)?;
        self.wait_to_send(destination, Patience::within(timeout), |sender| {
            sender.admit(&self.memory, destination).map(drop)
        })
    }

    /// Waits until every datagram sent before the call is delivered or reported.
    ///
    /// If any report is unread, it takes them all and fails with [`Error::Undelivered`]. It waits for
    /// at most the write timeout, even on a non-blocking socket, and running out of time cancels
    /// nothing.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_to(b"hello", addr)?;
    /// socket.flush()?;
    /// assert!(socket.try_recv_from(&mut [0; 16]).is_ok());
    /// # Ok(()) });
    /// ```
    pub fn flush(&self) -> Result<()> {
        self.flush_within(None, self.write_timeout())
    }

    /// Like [`flush`](Self::flush), with a timeout of its own. Zero only looks.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # use std::time::Duration;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_to(b"hello", addr)?;
    /// socket.flush_timeout(Duration::from_secs(30))?;
    /// # Ok(()) });
    /// ```
    pub fn flush_timeout(&self, timeout: Duration) -> Result<()> {
        self.flush_within(None, Some(timeout))
    }

    /// Like [`flush`](Self::flush), for the datagrams and reports of one destination. `None` waits
    /// for ever.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let nobody = (socket.local_addr().ip(), 9);
    /// socket.send_to(b"refused", nobody)?;
    /// socket.send_to(b"hello", addr)?;
    /// socket.flush_to(addr, None)?;
    /// assert!(socket.flush_to(nobody, None).is_err());
    /// # Ok(()) });
    /// ```
    pub fn flush_to(
        &self,
        destination: impl ToDestination,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.flush_within(Some(self.resolve(destination)?), timeout)
    }

    fn flush_within(&self, only: Option<SocketAddr>, timeout: Option<Duration>) -> Result<()> {
        self.check_process()?;
        let mark = self.with_sender(|sender| sender.begin_flush(&self.memory, only));
        let waited = self.wait_for_mark(mark, Patience::within(timeout));
        self.show_readiness(Ready::NOTHING);
        waited?;
        let reports: Vec<_> = self.with_sender(|sender| {
            std::iter::from_fn(|| sender.take_report(&self.memory, only)).collect()
        });
        self.show_readiness(Ready::NOTHING);
        if reports.is_empty() {
            Ok(())
        } else {
            Err(Error::Undelivered(reports))
        }
    }

    fn wait_for_mark(&self, mut mark: FlushMark, patience: Patience) -> Result<()> {
        self.wait(FOR_ROOM, patience, || {
            self.with_sender(|sender| sender.collect_reports(&self.memory));
            Ok(mark
                .awaited(&self.memory)
                .map_or(Attempt::Done(()), |to| Attempt::Blocked(Some(to))))
        })
    }

    /// Cancels every datagram to `destination` that has no fate yet, like `RDS_CANCEL_SENT_TO`.
    ///
    /// Each is reported as cancelled, or as unknown if it had been transmitted. A blocking socket
    /// waits for the daemon to do so, though never for the destination.
    ///
    /// ```
    /// # use rds_sock::{Fate, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_to(b"never mind", addr)?;
    /// socket.cancel_sent_to(addr)?;
    /// match socket.take_report()? {
    ///     Some(report) => assert!(matches!(report.fate(), Fate::Cancelled | Fate::Unknown)),
    ///     None => assert_eq!(socket.recv(&mut [0; 16])?, 10), // Too late.
    /// }
    /// # Ok(()) });
    /// ```
    pub fn cancel_sent_to(&self, destination: impl ToDestination) -> Result<()> {
        self.check_process()?;
        let destination = self.resolve(destination)?;
        let mark = self.with_sender(|sender| sender.begin_cancel(&self.memory, destination));
        match self.write_patience() {
            Patience::None => Ok(()),
            patience => self.wait_for_mark(mark, patience),
        }
    }

    /// Takes a report on datagrams that were not delivered, if there is one. It never waits.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let nobody = (socket.local_addr().ip(), 9);
    /// socket.send_to(b"hello", nobody)?;
    /// # socket.send_to(b"", addr)?;
    /// # socket.recv(&mut [])?;
    /// // Later:
    /// while let Some(report) = socket.take_report()? {
    ///     assert_eq!(report.destination(), nobody.into());
    /// }
    /// # Ok(()) });
    /// ```
    pub fn take_report(&self) -> Result<Option<Report>> {
        self.check_process()?;
        let attached = self.reattach();
        let report = self.with_sender(|sender| sender.take_report(&self.memory, None));
        self.show_readiness(if report.is_none() {
            Ready::REPORT
        } else {
            Ready::NOTHING
        });
        match report {
            None => attached.map(|_| None),
            report => Ok(report),
        }
    }

    /// Runs `action` under the sender's lock, then makes the system calls that it calls for.
    #[inline(always)]
    pub(super) fn with_sender<T>(&self, action: impl FnOnce(&mut Sender) -> T) -> T {
        let mut sender = lock(&self.sender);
        let outcome = match self.sharing.get() {
            None => action(&mut sender),
            Some(sharing) => sharing.with_sender(&self.memory, &mut sender, action),
        };
        let must_ring = sender.take_doorbell();
        let reports_changed = sender.has_reports() != self.readiness.holds_reports.load(Relaxed);
        if reports_changed {
            self.readiness
                .holds_reports
                .store(sender.has_reports(), SeqCst);
        }
        drop(sender);
        if must_ring {
            self.doorbell.ring();
        }
        if reports_changed {
            self.show_readiness(Ready::NOTHING);
        }
        outcome
    }
}
