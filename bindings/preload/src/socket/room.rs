//! Linux's two reasons to hold a send back, told apart, and the readiness that follows.
//!
//! Linux charges a datagram to its socket until the peer's *host* has it, and refuses a send
//! separately if the *port* is congested. The daemon keeps a datagram unsettled in both cases. So
//! only what waits for a host that does not answer is charged here, and a destination that has used
//! up its own budget counts as congested.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};

use libc::{POLLERR, POLLWRBAND};
use rds_sock::{Error, MAX_DATAGRAM_BYTES};

use super::{Link, Socket};
use crate::lock;
use crate::poll::{READABLE, WRITABLE};

/// No socket can bind it.
const UNCONGESTED_PORT: u16 = 1;

#[derive(Debug, Default)]
pub struct Room {
    /// The most that may be charged, and so the largest datagram.
    limit: AtomicUsize,
    /// What can be sent before the charge could reach the limit, and must be counted again.
    allowance: AtomicI64,
    is_congested: AtomicBool,
    is_jammed: AtomicBool,
    /// A bit for each port, modulo 64, that is no longer congested, until the application is told.
    cleared_ports: AtomicU64,
    /// How often a congestion has ended.
    clearings: AtomicU64,
    /// How often the socket has been found full.
    fillings: AtomicU64,
    /// How many of those times are known to be over.
    emptyings: AtomicU64,
    refusals: Mutex<Refusals>,
}

#[derive(Debug, Default)]
struct Refusals {
    congested: Vec<SocketAddr>,
    /// A send, with its length, for which the ring had no room.
    jammed: Option<(SocketAddr, usize)>,
}

impl Room {
    pub fn new(limit: usize) -> Self {
        let room = Self::default();
        room.set_limit(limit);
        room
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        self.allowance.store(0, Relaxed);
    }

    /// Threads that race here may overshoot the limit a little, which is cheaper than a lock.
    #[inline]
    pub fn charge(&self, bytes: usize) {
        let left = self.allowance.load(Relaxed) - bytes as i64;
        self.allowance.store(left, Relaxed);
    }

    #[inline]
    pub fn is_below_limit(&self, link: &Link) -> bool {
        self.allowance.load(Relaxed) > 0 || self.count_charge(link)
    }

    #[cold]
    fn count_charge(&self, link: &Link) -> bool {
        let allowance = self.limit() as i64 - link.core.unanswered_bytes() as i64;
        self.allowance.store(allowance, Relaxed);
        if allowance <= 0 {
            self.note_full();
        }
        allowance > 0
    }

    fn note_full(&self) {
        self.fillings.fetch_add(1, SeqCst);
    }

    pub fn note_jammed(&self, to: SocketAddr, len: usize) {
        let mut refusals = lock(&self.refusals);
        refusals.jammed = Some((to, len));
        self.is_jammed.store(true, SeqCst);
        self.note_full();
    }

    pub fn note_congested(&self, to: SocketAddr) {
        let mut refusals = lock(&self.refusals);
        if !refusals.congested.contains(&to) {
            refusals.congested.push(to);
        }
        self.is_congested.store(true, SeqCst);
    }

    pub fn forget_congestion(&self) {
        lock(&self.refusals).congested.clear();
        self.cleared_ports.store(0, SeqCst);
    }

    /// The ports whose congestion has ended since the application was last told.
    #[inline]
    pub fn cleared_ports(&self, link: &Link) -> u64 {
        if self.is_congested.load(SeqCst) {
            self.look_for_clearings(link);
        }
        self.cleared_ports.load(SeqCst)
    }

    pub fn take_cleared_ports(&self) -> u64 {
        self.cleared_ports.swap(0, SeqCst)
    }

    #[cold]
    fn look_for_clearings(&self, link: &Link) {
        let mut refusals = lock(&self.refusals);
        let has_cleared =
            |to: &mut SocketAddr| !matches!(link.core.check_room(*to, 0), Err(Error::Congested(_)));
        for to in refusals.congested.extract_if(.., has_cleared) {
            self.cleared_ports.fetch_or(1 << (to.port() % 64), SeqCst);
            self.clearings.fetch_add(1, SeqCst);
        }
        self.is_congested
            .store(!refusals.congested.is_empty(), SeqCst);
    }

    /// Whether a send of any size would find room.
    fn is_writable(&self, link: &Link) -> bool {
        let was_held_back = self.is_held_back();
        let has_room =
            || self.ring_has_room(link) && link.core.is_attached() && self.is_below_limit(link);
        // A caller that is about to sleep did not know that it had to ask for room.
        has_room()
            || (!was_held_back && link.core.ask_to_be_woken(false, true).is_ok() && has_room())
    }

    /// A ring that has just started over has only a few pages, until the daemon follows.
    fn ring_has_room(&self, link: &Link) -> bool {
        let fits = |to, len| !matches!(link.core.check_room(to, len), Err(Error::WouldBlock));
        if self.is_jammed.load(SeqCst) {
            let mut refusals = lock(&self.refusals);
            refusals.jammed.take_if(|&mut (to, len)| fits(to, len));
            self.is_jammed.store(refusals.jammed.is_some(), SeqCst);
            if refusals.jammed.is_some() {
                return false;
            }
        }
        let to = SocketAddr::new(link.node, UNCONGESTED_PORT);
        let largest = self.limit().min(MAX_DATAGRAM_BYTES);
        let has_room = fits(to, largest);
        if !has_room {
            self.note_jammed(to, largest);
        }
        has_room
    }

    fn is_held_back(&self) -> bool {
        self.is_congested.load(SeqCst)
            || self.is_jammed.load(SeqCst)
            || self.allowance.load(Relaxed) <= 0
    }
}

impl Socket {
    /// Whether progress with what was sent could change the socket's readiness.
    pub fn is_held_back(&self) -> bool {
        self.room.is_held_back()
    }

    /// The socket's `poll` bits.
    pub fn peek(&self) -> i16 {
        let link = match self.link() {
            Ok(Some(link)) => link,
            Ok(None) => return WRITABLE,
            Err(_) => return POLLERR,
        };
        let mut ready = match link.core.has_input() {
            Ok(true) => READABLE,
            Ok(false) => 0,
            Err(_) => return POLLERR,
        };
        if self.room.is_writable(link) {
            ready |= WRITABLE;
        }
        if self.room.cleared_ports(link) != 0 {
            ready |= READABLE;
            if !self.settings.load().monitors_congestion {
                ready |= POLLWRBAND;
            }
        }
        ready
    }

    /// Like `peek`. Without the monitor, the end of a congestion is told once, and only here.
    pub fn poll(&self) -> i16 {
        let ready = self.peek();
        if ready & POLLWRBAND != 0 {
            self.room.take_cleared_ports();
        }
        ready
    }

    /// A count that grows whenever an edge-triggered poller must be told again.
    pub fn edges(&self, of_input: bool, of_output: bool) -> u64 {
        let Ok(Some(link)) = self.link() else {
            return 0;
        };
        // These also take a step towards a missing daemon, and notice what has cleared.
        let mut edges = u64::from(link.core.has_input().is_err());
        self.room.cleared_ports(link);
        if of_input {
            edges += link.core.arrivals() + self.room.clearings.load(SeqCst);
        }
        if of_output {
            // A filling is an edge only once it is over.
            let fillings = self.room.fillings.load(SeqCst);
            if self.room.is_writable(link) {
                self.room.emptyings.fetch_max(fillings, SeqCst);
            }
            edges += self.room.emptyings.load(SeqCst) + self.room.clearings.load(SeqCst);
        }
        edges
    }
}
