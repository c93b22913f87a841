//! How every call waits: yield for a moment, then ask to be woken, look again, and sleep.
//!
//! Of the threads that wait on one socket, one listens to its doorbell, and wakes the rest when it
//! stops. Each sleeps in a system call of its own, so a signal interrupts any of them.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libc::{POLLIN, pollfd, sigset_t};
use rds_sock::os::{Spinner, monotonic_nanos};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::epoll::EpollSet;
use crate::own::{self, Inside};
use crate::socket::Socket;
use crate::{Result, fork, lock, sys};

/// How often a missing daemon is looked for.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

thread_local! {
    static SPINNER: Spinner = Spinner::default();
    /// Empty during a sleep, so that a signal handler that waits too makes its own.
    static ALARM: Cell<Option<Arc<Alarm>>> = const { Cell::new(None) };
}

/// When a wait ends, on the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<u64>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Option<Duration>) -> Self {
        let nanos = timeout.and_then(|timeout| u64::try_from(timeout.as_nanos()).ok());
        Self(nanos.and_then(|nanos| monotonic_nanos().checked_add(nanos)))
    }

    pub fn left(self) -> Option<Duration> {
        let left = |end: u64| Duration::from_nanos(end.saturating_sub(monotonic_nanos()));
        self.0.map(left)
    }
}

/// Wakes one thread.
#[derive(Debug)]
struct Alarm {
    counter: Option<OwnedFd>,
    process: u32,
}

impl Alarm {
    fn take() -> Result<Arc<Self>> {
        let kept = ALARM.try_with(Cell::take).ok().flatten();
        if let Some(alarm) = kept.filter(|alarm| alarm.process == fork::process()) {
            return Ok(alarm);
        }
        let counter = eventfd(0, EventfdFlags::CLOEXEC).map_err(|_| Errno::NOMEM)?;
        Ok(Arc::new(Self {
            counter: Some(own::move_up(counter.as_fd()).unwrap_or(counter)),
            process: fork::process(),
        }))
    }

    fn counter(&self) -> &OwnedFd {
        self.counter.as_ref().expect("it is taken only by `drop`")
    }

    fn await_ring(&self) -> Result<()> {
        rustix::io::read(self.counter(), &mut [0; 8]).map(drop)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // A thread that ends is outside any call of ours.
        let _inside = Inside::enter();
        self.counter = None;
    }
}

/// The threads that sleep on one socket or epoll set.
#[derive(Debug, Default)]
pub struct Sleepers(Mutex<Dormitory>);

#[derive(Debug, Default)]
struct Dormitory {
    alarms: Vec<Arc<Alarm>>,
    has_listener: bool,
}

impl Dormitory {
    fn wake_all(&self) {
        for alarm in &self.alarms {
            // The counter cannot fill.
            let _ = rustix::io::write(alarm.counter(), &1u64.to_ne_bytes());
        }
    }
}

impl Sleepers {
    pub fn wake_all(&self) {
        lock(&self.0).wake_all();
    }

    pub fn are_present(&self) -> bool {
        !lock(&self.0).alarms.is_empty()
    }

    /// Returns whether the caller is now the listener.
    fn join(&self, alarm: &Arc<Alarm>, would_listen: bool) -> bool {
        let mut dormitory = lock(&self.0);
        dormitory.alarms.push(alarm.clone());
        would_listen && !std::mem::replace(&mut dormitory.has_listener, true)
    }

    fn leave(&self, alarm: &Arc<Alarm>, listened: bool) {
        let mut dormitory = lock(&self.0);
        dormitory.alarms.retain(|other| !Arc::ptr_eq(other, alarm));
        if listened {
            dormitory.has_listener = false;
            dormitory.wake_all();
        }
    }
}

/// What to be woken for.
#[derive(Clone, Copy, Debug)]
pub struct Interest {
    pub input: bool,
    pub room: bool,
}

/// One sleep. All that it watches wakes it from then on, so the caller looks once more before it.
#[derive(Debug)]
pub struct Sleep {
    alarm: Arc<Alarm>,
    /// Each with whether this thread is its listener.
    sockets: Vec<(Arc<Socket>, bool)>,
    sets: Vec<Arc<EpollSet>>,
    doorbells: Vec<(Arc<Socket>, Arc<UnixStream>)>,
    others: Vec<pollfd>,
    lacks_daemon: bool,
}

impl Sleep {
    fn new() -> Result<Self> {
        Ok(Self {
            alarm: Alarm::take()?,
            sockets: Vec::new(),
            sets: Vec::new(),
            doorbells: Vec::new(),
            others: Vec::new(),
            lacks_daemon: false,
        })
    }

    pub fn watch_socket(&mut self, socket: &Arc<Socket>, interest: Interest) {
        let listens = socket.sleepers.join(&self.alarm, true);
        self.sockets.push((socket.clone(), listens));
        // A bind wakes the sleepers, and a socket that has ended is ready.
        let Ok(Some(link)) = socket.link() else {
            return;
        };
        let room = interest.room || socket.is_held_back();
        match link.core.ask_to_be_woken(interest.input, room) {
            Ok(Some(doorbell)) if listens => {
                // It is a new one after the daemon has restarted.
                own::protect(doorbell.as_raw_fd());
                self.doorbells.push((socket.clone(), doorbell));
            }
            Ok(Some(_)) => {}
            Ok(None) | Err(_) => self.lacks_daemon = true,
        }
    }

    pub fn watch_set(&mut self, set: &Arc<EpollSet>) {
        set.sleepers().join(&self.alarm, false);
        self.sets.push(set.clone());
    }

    pub fn watch_other(&mut self, fd: RawFd, events: i16) {
        self.others.push(pollfd {
            fd,
            events,
            revents: 0,
        });
    }

    /// Sleeps in a read, which the kernel restarts after a handler that has `SA_RESTART`.
    fn in_read(&self) -> Result<()> {
        let Some((socket, doorbell)) = self.doorbells.first() else {
            return self.alarm.await_ring();
        };
        match rustix::net::recv(doorbell, &mut [0; 512], RecvFlags::empty()) {
            Err(Errno::INTR) => return Err(Errno::INTR),
            Ok((1.., _)) => {}
            _ => socket.hear_doorbell(),
        }
        Ok(())
    }

    fn in_poll(&mut self, mut timeout: Option<Duration>, mask: Option<&sigset_t>) -> Result<()> {
        if self.lacks_daemon {
            timeout = Some(timeout.map_or(RETRY_INTERVAL, |left| left.min(RETRY_INTERVAL)));
        }
        let alarm_at = self.others.len();
        self.watch_other(self.alarm.counter().as_raw_fd(), POLLIN);
        for at in 0..self.doorbells.len() {
            self.watch_other(self.doorbells[at].1.as_raw_fd(), POLLIN);
        }
        sys::ppoll(&mut self.others, timeout, mask)?;
        for ((socket, _), polled) in self.doorbells.iter().zip(&self.others[alarm_at + 1..]) {
            if polled.revents != 0 {
                socket.hear_doorbell();
            }
        }
        match self.others[alarm_at].revents {
            0 => Ok(()),
            _ => self.alarm.await_ring(),
        }
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        for (socket, listened) in &self.sockets {
            socket.sleepers.leave(&self.alarm, *listened);
        }
        for set in &self.sets {
            set.sleepers().leave(&self.alarm, false);
        }
        // A thread that is ending keeps none.
        let _ = ALARM.try_with(|kept| kept.set(Some(self.alarm.clone())));
    }
}

/// What a signal handler does to a wait.
#[derive(Clone, Copy, Debug)]
pub enum Signals<'a> {
    /// As for a receive or a send on one socket: it goes on after a handler that has `SA_RESTART`.
    Restart,
    /// As for `poll`: any handler ends it. The mask is in force during the sleep.
    Interrupt(Option<&'a sigset_t>),
}

/// Repeats `attempt` until it gives something, or until `deadline`. `watch` names what can help.
pub fn until<T>(
    deadline: Deadline,
    signals: Signals<'_>,
    watch: impl Fn(&mut Sleep),
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mask = match signals {
        Signals::Restart => None,
        Signals::Interrupt(mask) => mask,
    };
    let started = monotonic_nanos();
    let spin_until = started + SPINNER.with(Spinner::spin_nanos);
    let mut now = started;
    let done = loop {
        if let Some(done) = attempt()? {
            break done;
        }
        if deadline.0.is_some_and(|end| now >= end) {
            if mask.is_some() {
                // A signal that the mask lets in is due even if there was no sleep.
                sys::ppoll(&mut [], Some(Duration::ZERO), mask)?;
            }
            return Ok(None);
        }
        if now < spin_until && SPINNER.with(|spinner| spinner.may_spin(now)) {
            now = SPINNER.with(|spinner| spinner.yield_at(now));
            continue;
        }
        let mut sleep = Sleep::new()?;
        watch(&mut sleep);
        if let Some(done) = attempt()? {
            break done;
        }
        match (signals, deadline.left()) {
            (Signals::Restart, None) if !sleep.lacks_daemon => sleep.in_read()?,
            (_, left) => sleep.in_poll(left, mask)?,
        }
        now = monotonic_nanos();
    };
    SPINNER.with(|spinner| spinner.note_wait(now - started));
    Ok(Some(done))
}
