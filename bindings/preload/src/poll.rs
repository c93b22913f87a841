//! `poll` and `select`, over RDS sockets and other descriptors together.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDBAND, POLLRDNORM, POLLWRBAND,
    POLLWRNORM, c_ulong, pollfd, sigset_t,
};
use rustix::io::Errno;

use crate::table::{self, Entry, Kind};
use crate::wait::{self, Deadline, Interest, Signals, Sleep};
use crate::{Result, sys};

pub const READABLE: i16 = POLLIN | POLLRDNORM;
pub const WRITABLE: i16 = POLLOUT | POLLWRNORM;

/// What `select`'s three sets ask for, and what else answers them.
const SELECTED: [(i16, i16); 3] = [
    (READABLE | POLLRDBAND, POLLHUP | POLLERR),
    (WRITABLE | POLLWRBAND, POLLERR),
    (POLLPRI, 0),
];

pub const WORD_BITS: usize = c_ulong::BITS as usize;

/// Whether the kernel alone cannot say if `fd` is ready.
#[inline]
pub fn is_emulated(fd: RawFd) -> bool {
    matches!(table::kind(fd), Kind::Socket | Kind::Set)
}

pub fn interest(events: i16) -> Interest {
    Interest {
        input: events & READABLE != 0,
        // A socket that is held back asks for room by itself.
        room: false,
    }
}

pub fn poll(fds: &mut [pollfd], deadline: Deadline, mask: Option<&sigset_t>) -> Result<usize> {
    let emulated: Vec<_> = (fds.iter().enumerate())
        .filter_map(|(at, asked)| Some((at, *asked, table::entry(asked.fd)?)))
        .collect();
    let mut others = fds.to_vec();
    for (at, _, entry) in &emulated {
        if let Entry::Socket(_) = entry {
            others[*at].fd = -1;
        }
    }
    let watched: Vec<_> = others.iter().filter(|it| it.fd >= 0).copied().collect();
    let watch = |sleep: &mut Sleep| {
        for (_, asked, entry) in &emulated {
            match entry {
                Entry::Socket(socket) => sleep.watch_socket(socket, interest(asked.events)),
                Entry::Set(set) => set.watch(sleep),
                Entry::Own => {}
            }
        }
        for other in &watched {
            sleep.watch_other(other.fd, other.events);
        }
    };
    let attempt = || {
        for (_, asked, entry) in &emulated {
            if let Entry::Set(set) = entry {
                set.withdraw_kicks(asked.fd);
            }
        }
        if !watched.is_empty() {
            sys::ppoll(&mut others, Some(Duration::ZERO), None)?;
        }
        for (asked, other) in fds.iter_mut().zip(&others) {
            asked.revents = if other.fd < 0 { 0 } else { other.revents };
        }
        for (at, asked, entry) in &emulated {
            let ready = match entry {
                Entry::Socket(socket) => socket.poll(),
                Entry::Set(set) if set.is_ready() => READABLE,
                _ => 0,
            };
            fds[*at].revents |= ready & (asked.events | POLLERR);
        }
        let ready = fds.iter().filter(|asked| asked.revents != 0).count();
        Ok((ready != 0).then_some(ready))
    };
    Ok(wait::until(deadline, Signals::Interrupt(mask), watch, attempt)?.unwrap_or(0))
}

/// The descriptors below `count` that are in `set`.
pub fn members(set: &[c_ulong], count: usize) -> impl Iterator<Item = usize> {
    let words = set.iter().enumerate().filter(|&(_, &word)| word != 0);
    words
        .flat_map(|(at, &word)| {
            (0..WORD_BITS)
                .filter(move |bit| word >> bit & 1 != 0)
                .map(move |bit| at * WORD_BITS + bit)
        })
        .filter(move |&fd| fd < count)
}

/// `sets` are those to read, to write and with exceptions. They are replaced by what is ready.
pub fn select(
    count: usize,
    sets: &mut [Vec<c_ulong>; 3],
    deadline: Deadline,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let (mut fds, mut set_of) = (Vec::new(), Vec::new());
    for (which, set) in sets.iter().enumerate() {
        for fd in members(set, count) {
            fds.push(pollfd {
                fd: fd as RawFd,
                events: SELECTED[which].0,
                revents: 0,
            });
            set_of.push(which);
        }
    }
    sets.iter_mut().for_each(|set| set.fill(0));
    loop {
        let woken = poll(&mut fds, deadline, mask)?;
        let mut ready = 0;
        for (polled, &which) in fds.iter_mut().zip(&set_of) {
            if polled.revents & POLLNVAL != 0 {
                return Err(Errno::BADF);
            } else if polled.revents & (polled.events | SELECTED[which].1) != 0 {
                let fd = polled.fd as usize;
                sets[which][fd / WORD_BITS] |= 1 << (fd % WORD_BITS);
                ready += 1;
            } else if polled.revents != 0 {
                // A hang-up, which this set does not tell of, would end every sleep.
                polled.fd = -1;
            }
        }
        if ready != 0 || woken == 0 {
            return Ok(ready);
        }
    }
}
