//! RDS sockets in an epoll set.
//!
//! Their readiness is worked out here, beside the kernel's set. Each change also puts the
//! placeholder into that set, where it gives one event, a *kick*. This wakes a thread that went to
//! sleep in the kernel before the set had an RDS socket.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLONESHOT, POLLERR, POLLIN,
    epoll_event, sigset_t,
};
use rustix::io::Errno;

use crate::poll::{READABLE, WRITABLE, interest};
use crate::socket::Socket;
use crate::table::{self, Entry, Kind};
use crate::wait::{self, Deadline, Signals, Sleep, Sleepers};
use crate::{Result, sys};

/// A kick's data: no pointer, and no likely number.
const KICK: u64 = 0xa7d5_52d5_6b1c_4b21;

/// Until then, no set can hold a kick.
static IN_USE: AtomicBool = AtomicBool::new(false);

#[derive(Debug)]
struct Member {
    fd: RawFd,
    /// Dead once its last descriptor is closed, which takes it out of the set.
    socket: Weak<Socket>,
    events: u32,
    data: u64,
    /// The socket's count of edges when it was last reported, plus one. Zero before that.
    reported: AtomicU64,
}

impl Member {
    fn has(&self, flag: i32) -> bool {
        self.events & flag as u32 != 0
    }

    fn is_spent(&self) -> bool {
        self.has(EPOLLONESHOT) && self.reported.load(Relaxed) != 0
    }

    /// What there is to report. If `take`, it counts as reported.
    fn event(&self, take: bool) -> Option<epoll_event> {
        let reported = self.reported.load(Relaxed);
        let socket = self.socket.upgrade().filter(|_| !self.is_spent())?;
        let asked = self.events as i16;
        // Before the readiness, so that what comes in between is an edge still.
        let edges = 1 + socket.edges(asked & READABLE != 0, asked & WRITABLE != 0);
        if self.has(EPOLLET) && edges == reported {
            return None;
        }
        let ready = if take { socket.poll() } else { socket.peek() } & (asked | POLLERR);
        // Of two threads, one gets an edge or a single shot.
        let claim = || {
            (self
                .reported
                .compare_exchange(reported, edges, Relaxed, Relaxed))
            .is_ok()
        };
        (ready != 0 && (!take || !self.has(EPOLLET | EPOLLONESHOT) || claim())).then_some(
            epoll_event {
                events: ready as u32,
                u64: self.data,
            },
        )
    }
}

#[derive(Debug, Default)]
pub struct EpollSet {
    members: ArcSwap<Vec<Arc<Member>>>,
    sleepers: ArcSwap<Sleepers>,
    /// Moves on with each look, so that a short array starves no member.
    turn: AtomicUsize,
    /// Whether the kernel's set may hold a kick.
    kicked: AtomicBool,
}

/// `EPOLL_CTL_ADD` gives a kick, since a placeholder is always hung up. `EPOLL_CTL_DEL` withdraws it.
fn kick(set_fd: RawFd, operation: i32, fd: RawFd) -> Result<()> {
    let event = epoll_event {
        events: EPOLLONESHOT as u32,
        u64: KICK,
    };
    match sys::epoll_ctl(set_fd, operation, fd, event) {
        Err(Errno::EXIST | Errno::NOENT) => Ok(()),
        outcome => outcome,
    }
}

/// `epoll_ctl` for an RDS socket.
pub fn control(
    set_fd: RawFd,
    operation: i32,
    fd: RawFd,
    socket: &Arc<Socket>,
    event: epoll_event,
) -> Result<()> {
    IN_USE.store(true, Relaxed);
    // This also has the kernel check that it is an epoll set.
    kick(set_fd, EPOLL_CTL_DEL, fd)?;
    let set = table::set_or_new(set_fd)?;
    let member = Arc::new(Member {
        fd,
        socket: Arc::downgrade(socket),
        events: event.events,
        data: event.u64,
        reported: AtomicU64::new(0),
    });
    let is_it = |other: &Arc<Member>| other.fd == fd && other.socket.ptr_eq(&member.socket);
    let mut outcome = Ok(());
    set.members.rcu(|members| {
        outcome = match (operation, members.iter().any(is_it)) {
            (EPOLL_CTL_ADD, false) | (EPOLL_CTL_MOD | EPOLL_CTL_DEL, true) => Ok(()),
            (EPOLL_CTL_ADD, true) => Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, false) => Err(Errno::NOENT),
            _ => Err(Errno::INVAL),
        };
        if outcome.is_err() {
            return members.clone();
        }
        let stays = |other: &&Arc<Member>| other.socket.strong_count() != 0 && !is_it(other);
        let added = (operation != EPOLL_CTL_DEL).then_some(&member);
        Arc::new(members.iter().filter(stays).chain(added).cloned().collect())
    });
    if set.members.load().iter().any(is_it) {
        // Only now would the thread that it wakes find the member.
        kick(set_fd, EPOLL_CTL_ADD, fd)?;
        set.kicked.store(true, Relaxed);
    }
    set.sleepers().wake_all();
    outcome
}

#[inline]
pub fn may_hold_kicks() -> bool {
    IN_USE.load(Relaxed)
}

/// Moves the application's events to the front, and counts them.
pub fn remove_kicks(events: &mut [epoll_event]) -> usize {
    let mut kept = 0;
    for at in 0..events.len() {
        if { events[at].u64 } != KICK {
            events[kept] = events[at];
            kept += 1;
        }
    }
    kept
}

/// `epoll_wait`, for a set that has or had an RDS socket.
pub fn wait(
    fd: RawFd,
    events: &mut [epoll_event],
    deadline: Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    // There is none for a duplicate that was made before the first socket was added.
    let set = match table::entry(fd) {
        Some(Entry::Set(set)) => set,
        _ => Arc::default(),
    };
    let watch = |sleep: &mut Sleep| {
        set.watch(sleep);
        sleep.watch_other(fd, POLLIN);
    };
    let attempt = || Ok(Some(set.take(fd, events)?).filter(|&count| count != 0));
    Ok(wait::until(deadline, Signals::Interrupt(mask), watch, attempt)?.unwrap_or(0))
}

impl EpollSet {
    pub fn sleepers(&self) -> Arc<Sleepers> {
        self.sleepers.load_full()
    }

    pub fn watch(self: &Arc<Self>, sleep: &mut Sleep) {
        sleep.watch_set(self);
        for member in self.members.load().iter().filter(|it| !it.is_spent()) {
            if let Some(socket) = member.socket.upgrade() {
                sleep.watch_socket(&socket, interest(member.events as i16));
            }
        }
    }

    pub fn is_ready(&self) -> bool {
        let members = self.members.load();
        members.iter().any(|member| member.event(false).is_some())
    }

    /// Keeps kicks from making the set look readable to `poll`.
    pub fn withdraw_kicks(&self, fd: RawFd) {
        if self.kicked.swap(false, Relaxed) {
            for member in self.members.load().iter() {
                if member.socket.strong_count() != 0 && table::kind(member.fd) == Kind::Socket {
                    // It fails only if another thread has closed one of the two.
                    let _ = kick(fd, EPOLL_CTL_DEL, member.fd);
                }
            }
        }
    }

    fn take(&self, fd: RawFd, events: &mut [epoll_event]) -> Result<usize> {
        let members = self.members.load();
        // The kernel's set has a turn among the members.
        let turn = self.turn.fetch_add(1, Relaxed);
        let mut count = 0;
        for at in (0..=members.len()).map(|at| at.wrapping_add(turn) % (members.len() + 1)) {
            let Some(next) = events.get_mut(count) else {
                break;
            };
            match members.get(at).map(|member| member.event(true)) {
                Some(Some(event)) => (*next, count) = (event, count + 1),
                Some(None) => {}
                None => count += take_from_kernel(fd, &mut events[count..])?,
            }
        }
        Ok(count)
    }

    /// In a forked child: forgets the parent's threads, and follows each socket to its successor.
    pub fn renew(&self, successor: impl Fn(*const Socket) -> Option<Weak<Socket>>) {
        self.sleepers.store(Arc::default());
        let renew = |member: &Arc<Member>| {
            Arc::new(Member {
                socket: successor(member.socket.as_ptr()).unwrap_or(member.socket.clone()),
                reported: AtomicU64::new(member.reported.load(Relaxed)),
                ..**member
            })
        };
        let members = self.members.load().iter().map(renew).collect();
        self.members.store(Arc::new(members));
    }
}

fn take_from_kernel(fd: RawFd, events: &mut [epoll_event]) -> Result<usize> {
    loop {
        let taken = sys::epoll_take(fd, events)?;
        let kept = remove_kicks(&mut events[..taken]);
        // Kicks may have crowded the application's events out.
        if kept != 0 || taken < events.len() {
            return Ok(kept);
        }
    }
}
