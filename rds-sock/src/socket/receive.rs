//! Receiving datagrams and events.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_proto::local::question::Holding;
use rds_proto::local::record::Subject;

use super::readiness::Ready;
use super::wait::{Attempt, FOR_INPUT, Patience};
use super::{RdsSocket, lock};
use crate::os::Mapping;
use crate::shared::layout::MAX_UNREAD_EVENTS;
use crate::shared::{Datagram, Input, Receiver, RingError, SharedMemory};
use crate::{Error, Event, Received, Result};

#[derive(Debug, Default)]
pub(super) struct Inbox {
    pub(super) ring: Receiver,
    /// Events that calls for datagrams passed over.
    events: VecDeque<Event>,
}

impl Inbox {
    #[inline]
    fn peek(&mut self, memory: &Mapping) -> Result<Option<&Input>> {
        self.ring.peek(memory).map_err(|error| match error {
            RingError::Closed => Error::Closed,
            RingError::Corrupt { what, value } => {
                Error::Protocol(format!("{value} is not a valid {what}"))
            }
        })
    }

    /// The next datagram. Events before it are set aside.
    #[inline]
    pub(super) fn peek_datagram(&mut self, memory: &Mapping) -> Result<Option<Datagram>> {
        loop {
            match self.peek(memory)? {
                None => return Ok(None),
                Some(&Input::Datagram(datagram)) => return Ok(Some(datagram)),
                Some(&Input::Event(event)) => self.set_aside(memory, event)?,
            }
        }
    }

    #[cold]
    fn set_aside(&mut self, memory: &Mapping, event: Event) -> Result<()> {
        // A member that reads no events must not be stopped by one and the same gap.
        if !(matches!(event, Event::Gap { .. }) && self.events.contains(&event)) {
            if self.events.len() >= MAX_UNREAD_EVENTS {
                return Err(Error::TooManyEvents);
            }
            self.events.push_back(event);
        }
        self.ring.consume(memory);
        Ok(())
    }

    /// The next event, unless a datagram comes first.
    fn take_event(&mut self, memory: &Mapping) -> Result<Option<Event>> {
        if self.events.is_empty()
            && let Some(&Input::Event(event)) = self.peek(memory)?
        {
            self.set_aside(memory, event)?;
        }
        Ok(self.events.pop_front())
    }

    /// Hands the next datagram to `take`, and moves past it if that succeeds.
    #[inline]
    fn take_datagram<T>(
        &mut self,
        memory: &Mapping,
        take: impl FnOnce(Datagram) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(datagram) = self.peek_datagram(memory)? else {
            return Ok(None);
        };
        let taken = take(datagram)?;
        self.ring.consume(memory);
        Ok(Some(taken))
    }
}

impl RdsSocket {
    /// Waits for a datagram, copies it into `buf`, and returns its length and its sender.
    ///
    /// It never truncates: a datagram that does not fit stays queued, and the error gives its
    /// length. Events that come before it are kept for [`take_event`](Self::take_event).
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// let mut buf = [0; 1024];
    /// let (len, from) = socket.recv_from(&mut buf)?;
    /// assert_eq!((&buf[..len], from), (&b"hello"[..], addr));
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        let mut from = self.addr;
        let len = match self.recv_at_once(buf, &mut from) {
            Some(len) => len,
            None => self.recv_patiently(buf, &mut from)?,
        };
        Ok((len, from))
    }

    #[cold]
    fn recv_patiently(&self, buf: &mut [u8], from: &mut SocketAddr) -> Result<usize> {
        let len;
        (len, *from) = self.await_input(Self::read_patience, |inbox| {
            inbox.take_datagram(&self.memory, |datagram| self.copy(datagram, buf))
        })?;
        Ok(len)
    }

    /// Like [`recv_from`](Self::recv_from), but it never waits.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// assert!(matches!(socket.try_recv_from(&mut [0; 16]), Err(Error::WouldBlock)));
    /// # Ok(()) });
    /// ```
    pub fn try_recv_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.await_input(
            |_| Patience::None,
            |inbox| inbox.take_datagram(&self.memory, |datagram| self.copy(datagram, buf)),
        )
    }

    /// Like [`recv_from`](Self::recv_from), without the sender.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// let outcome = socket.recv(&mut [0; 2]);
    /// assert!(matches!(outcome, Err(Error::BufferTooSmall { needed: 5, .. })));
    /// assert_eq!(socket.recv(&mut [0; 5])?, 5);
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn recv(&self, buf: &mut [u8]) -> Result<usize> {
        Ok(self.recv_from(buf)?.0)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays queued.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// let mut buf = [0; 16];
    /// assert_eq!(socket.peek_from(&mut buf)?, socket.recv_from(&mut buf)?);
    /// # Ok(()) });
    /// ```
    pub fn peek_from(&self, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.await_input(Self::read_patience, |inbox| {
            inbox
                .peek_datagram(&self.memory)?
                .map(|datagram| self.copy(datagram, buf))
                .transpose()
        })
    }

    /// Like [`peek_from`](Self::peek_from), without the sender.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// let mut buf = [0; 16];
    /// assert_eq!(socket.peek(&mut buf)?, socket.recv(&mut buf)?);
    /// # Ok(()) });
    /// ```
    pub fn peek(&self, buf: &mut [u8]) -> Result<usize> {
        Ok(self.peek_from(buf)?.0)
    }

    /// Waits for a datagram, and lends it to `read` straight from the shared memory.
    ///
    /// `read` may send on this socket, but not receive: other receives wait while it runs.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// let text = socket.recv_in_place(|payload, _from| payload.to_ascii_uppercase())?;
    /// assert_eq!(text, b"HELLO");
    /// # Ok(()) });
    /// ```
    #[inline]
    pub fn recv_in_place<T>(&self, read: impl FnOnce(&[u8], SocketAddr) -> T) -> Result<T> {
        let mut read = Some(read);
        self.await_input(Self::read_patience, |inbox| {
            let lent = inbox.take_datagram(&self.memory, |datagram| {
                Ok(read.take().map(|read| self.lend(datagram, read)))
            });
            lent.map(Option::flatten)
        })
    }

    /// Waits for a datagram, then lends `read` each that is already queued, up to `limit`, and
    /// returns how many. The rules of [`recv_in_place`](Self::recv_in_place) apply.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// # socket.send_to(b"hello", addr)?;
    /// # socket.flush()?;
    /// let mut bytes = 0;
    /// let count = socket.recv_batch(64, |payload, _from| bytes += payload.len())?;
    /// assert_eq!((count, bytes), (2, 10));
    /// # Ok(()) });
    /// ```
    pub fn recv_batch(
        &self,
        limit: usize,
        mut read: impl FnMut(&[u8], SocketAddr),
    ) -> Result<usize> {
        self.await_input(Self::read_patience, |inbox| {
            for taken in 0..limit {
                // `read` may wait in a send for the room that the last datagram has made.
                if inbox.ring.take_doorbell() {
                    self.doorbell.ring();
                }
                let lend = |datagram| {
                    self.lend(datagram, &mut read);
                    Ok(())
                };
                match inbox.take_datagram(&self.memory, lend) {
                    Ok(Some(())) => {}
                    // An error stays, for the next call to find.
                    _ if taken > 0 => return Ok(Some(taken)),
                    nothing => return nothing.map(|_| None),
                }
            }
            Ok(Some(limit))
        })
    }

    /// Waits for a datagram or an event, whichever comes next. A datagram is copied into `buf`, as
    /// by [`recv_from`](Self::recv_from).
    ///
    /// ```
    /// # use rds_sock::{Event, RdsSocket, Received, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # socket.send_to(b"hello", addr)?;
    /// match socket.receive(&mut [0; 1024])? {
    ///     Received::Datagram { from, sender, .. } => {
    ///         socket.send_with(b"seen", from, SendOptions::new().pinned_to(sender))?;
    ///     }
    ///     Received::Event(event) => println!("{event:?}"),
    /// }
    /// # assert_eq!(socket.recv(&mut [0; 16])?, 4);
    /// # Ok(()) });
    /// ```
    pub fn receive(&self, buf: &mut [u8]) -> Result<Received> {
        let received = self.await_input(Self::read_patience, |inbox| {
            if let Some(event) = inbox.events.pop_front() {
                return Ok(Some(Received::Event(event)));
            }
            let received = match inbox.peek(&self.memory)? {
                None => return Ok(None),
                Some(&Input::Event(event)) => Received::Event(event),
                Some(&Input::Datagram(datagram)) => {
                    let (len, from) = self.copy(datagram, buf)?;
                    Received::Datagram {
                        len,
                        from,
                        sender: datagram.sender,
                        group: datagram.group,
                    }
                }
            };
            inbox.ring.consume(&self.memory);
            Ok(Some(received))
        })?;
        if let Received::Event(event) = received {
            self.end_spent_watch(event);
        }
        Ok(received)
    }

    /// Takes the next event, unless an unread datagram comes before it. It never waits.
    ///
    /// ```
    /// # use rds_sock::{Event, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.watch_peer(addr.ip())?;
    /// # socket.send_to(b"hello", addr)?;
    /// socket.recv(&mut [0; 16])?; // It passes over the event.
    /// assert_eq!(socket.take_event()?, Some(Event::PeerUp(addr.ip())));
    /// # Ok(()) });
    /// ```
    pub fn take_event(&self) -> Result<Option<Event>> {
        self.check_process()?;
        let attached = self.reattach();
        let event = self.with_inbox(|inbox| inbox.take_event(&self.memory))?;
        match event {
            Some(event) => self.end_spent_watch(event),
            None => drop(attached?),
        }
        Ok(event)
    }

    /// The common case of `recv_from` alone: the next input is a datagram, and fits. Passing an
    /// address from layer to layer, inside a `Result` or an `Option`, costs as much as all the rest.
    #[inline(always)]
    pub(crate) fn recv_at_once(&self, buf: &mut [u8], from: &mut SocketAddr) -> Option<usize> {
        self.check_process().ok()?;
        self.with_inbox(|inbox| {
            // An error stays, for the full call to find.
            let Ok(Some(Input::Datagram(datagram))) = inbox.ring.peek(&self.memory) else {
                return None;
            };
            let room = buf.get_mut(..datagram.len)?;
            *from = datagram.from;
            self.memory.read(datagram.offset, room);
            inbox.ring.consume(&self.memory);
            Some(room.len())
        })
    }

    fn end_spent_watch(&self, event: Event) {
        match event {
            Event::SocketClosed { addr, id } => {
                lock(&self.watched).remove(&Subject::Socket { addr, id })
            }
            Event::ServiceLost(name) => lock(&self.holdings).remove(&Holding::Service { name }),
            Event::GroupLost(group) => lock(&self.holdings).remove(&Holding::Membership { group }),
            _ => false,
        };
    }

    #[inline]
    fn copy(&self, datagram: Datagram, buf: &mut [u8]) -> Result<(usize, SocketAddr)> {
        if datagram.len > buf.len() {
            return Err(Error::BufferTooSmall {
                needed: datagram.len,
                capacity: buf.len(),
            });
        }
        self.memory.read(datagram.offset, &mut buf[..datagram.len]);
        Ok((datagram.len, datagram.from))
    }

    #[inline]
    pub(super) fn lend<T>(
        &self,
        datagram: Datagram,
        read: impl FnOnce(&[u8], SocketAddr) -> T,
    ) -> T {
        self.memory
            .lend_received(datagram.offset, datagram.len, |payload| {
                read(payload, datagram.from)
            })
    }

    #[inline]
    pub(super) fn await_input<T>(
        &self,
        patience: impl FnOnce(&Self) -> Patience,
        mut take: impl FnMut(&mut Inbox) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check_process()?;
        if let Some(taken) = self.with_inbox(&mut take)? {
            return Ok(taken);
        }
        match patience(self) {
            Patience::None if self.is_attached() => Err(Error::WouldBlock),
            patience => self.wait(FOR_INPUT, patience, || {
                Ok(self
                    .with_inbox(&mut take)?
                    .map_or(Attempt::Blocked(None), Attempt::Done))
            }),
        }
    }

    /// Runs `take` under the receiver's lock, then makes the system calls that it calls for.
    #[inline(always)]
    fn with_inbox<T>(&self, take: impl FnOnce(&mut Inbox) -> T) -> T {
        let mut inbox = lock(&self.inbox);
        let taken = match self.sharing.get() {
            None => take(&mut inbox),
            Some(sharing) => {
                sharing.with_receiver(&self.memory, &mut *inbox, |inbox| &mut inbox.ring, take)
            }
        };
        let must_ring = inbox.ring.take_doorbell();
        let holds_events = !inbox.events.is_empty();
        let events_changed = holds_events != self.readiness.holds_events.load(Relaxed);
        if events_changed {
            self.readiness.holds_events.store(holds_events, SeqCst);
        }
        let exhausted = self
            .readiness
            .is_in_use()
            .then(|| inbox.ring.is_exhausted());
        drop(inbox);
        if must_ring {
            self.doorbell.ring();
        }
        if let Some(exhausted) = exhausted.filter(|&exhausted| exhausted || events_changed) {
            self.show_readiness(if exhausted {
                Ready::INPUT
            } else {
                Ready::NOTHING
            });
        }
        taken
    }
}
