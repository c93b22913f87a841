//! `poll`, `select` and `epoll`.

use std::ptr;
use std::time::Duration;

use libc::{c_int, c_ulong, epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;

use super::{is_rds, memory, next, on_socket, replace, run};
use crate::poll::{WORD_BITS, is_emulated, members};
use crate::table::{self, Kind};
use crate::wait::Deadline;
use crate::{Result, epoll, sys};

/// How far below `select`'s count the highest open descriptor is looked for.
const MAX_PROBES: usize = 64;

fn after_millis(timeout: c_int) -> Result<Deadline> {
    Ok(Deadline::after(
        timeout.try_into().ok().map(Duration::from_millis),
    ))
}

fn after(timeout: Option<&timespec>) -> Result<Deadline> {
    Ok(Deadline::after(timeout.map(memory::duration).transpose()?))
}

/// The caller's array, if the kernel cannot answer for all of it. Needs what `poll` does.
unsafe fn emulated<'a>(fds: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    // A count that no limit allows is for the kernel to refuse.
    let count = c_int::try_from(count).ok().filter(|_| table::is_in_use())?;
    // SAFETY: the caller vouches for it.
    let fds = unsafe { memory::array_mut(fds, count as usize) }.ok()?;
    fds.iter().any(|asked| is_emulated(asked.fd)).then_some(fds)
}

/// `select`'s arguments. Each set must be null, or hold `count` bits.
#[derive(Clone, Copy, Debug)]
struct Selection {
    count: usize,
    sets: [*mut fd_set; 3],
}

impl Selection {
    /// `None` if the kernel can answer for all of it.
    unsafe fn emulated(count: c_int, sets: [*mut fd_set; 3]) -> Option<Self> {
        let mut count = usize::try_from(count).ok().filter(|_| table::is_in_use())?;
        if count > libc::FD_SETSIZE {
            // Some programs pass their limit of descriptors with sets of the usual size, which
            // works since the kernel reads no further than the highest one open.
            let is_open =
                |&fd: &usize| table::kind(fd as c_int) != Kind::Own && sys::is_open(fd as c_int);
            let highest = (libc::FD_SETSIZE..count)
                .rev()
                .take(MAX_PROBES)
                .find(is_open);
            count = highest.map_or(libc::FD_SETSIZE, |fd| fd + 1);
        }
        let selection = Self { count, sets };
        // SAFETY: the caller vouches for them.
        let fds = (0..3).flat_map(|which| members(unsafe { selection.set(which) }, count));
        fds.map(|fd| fd as c_int)
            .any(is_emulated)
            .then_some(selection)
    }

    unsafe fn set<'a>(self, which: usize) -> &'a mut [c_ulong] {
        // SAFETY: the caller vouches for it, and holds one set at a time.
        unsafe { memory::array_mut(self.sets[which].cast(), self.count.div_ceil(WORD_BITS)) }
            .unwrap_or_default()
    }

    unsafe fn wait(self, deadline: Deadline, mask: Option<&sigset_t>) -> Result<usize> {
        // SAFETY: the caller vouches for them.
        let set = |which| unsafe { self.set(which) };
        let mut sets = [0, 1, 2].map(|which| set(which).to_vec());
        let ready = crate::poll::select(self.count, &mut sets, deadline, mask)?;
        (0..3).for_each(|which| set(which).copy_from_slice(&sets[which]));
        Ok(ready)
    }
}

/// Needs what `epoll_pwait` does. `in_kernel` makes the call that the application made.
unsafe fn wait_on_set(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    deadline: Result<Deadline>,
    mask: *const sigset_t,
    in_kernel: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller vouches for both pointers.
    unsafe {
        if table::kind(set) != Kind::Set || count <= 0 {
            let taken = in_kernel();
            if taken <= 0 || !epoll::may_hold_kicks() {
                return taken;
            }
            let taken = memory::array_mut(events, taken as usize).unwrap_or_default();
            if let kept @ 1.. = epoll::remove_kicks(taken) {
                return kept as c_int;
            }
        }
        run(|| {
            let events = memory::array_mut(events, count as usize)?;
            epoll::wait(set, events, deadline?, mask.as_ref())
        }) as c_int
    }
}

replace! {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        match emulated(fds, count) {
            Some(fds) => run(|| crate::poll::poll(fds, after_millis(timeout)?, None)) as c_int,
            None => next::poll(fds, count, timeout),
        }
    }

    fn ppoll(
        fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t,
    ) -> c_int {
        match emulated(fds, count) {
            Some(fds) => run(|| crate::poll::poll(fds, after(timeout.as_ref())?, mask.as_ref())) as _,
            None => next::ppoll(fds, count, timeout, mask),
        }
    }

    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int {
        if count as usize > room / size_of::<pollfd>() {
            next::__chk_fail();
        }
        poll(fds, count, timeout)
    }

    fn __ppoll_chk(
        fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize,
    ) -> c_int {
        if count as usize > room / size_of::<pollfd>() {
            next::__chk_fail();
        }
        ppoll(fds, count, timeout, mask)
    }

    fn select(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int {
        let Some(selection) = Selection::emulated(count, [read, write, except]) else {
            return next::select(count, read, write, except, timeout);
        };
        run(|| {
            let Some(timeout) = timeout.as_mut() else {
                return selection.wait(Deadline::NEVER, None);
            };
            let (Ok(seconds), Ok(micros)) = (timeout.tv_sec.try_into(), timeout.tv_usec.try_into()) else {
                return Err(Errno::INVAL);
            };
            let whole = Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros));
            let deadline = Deadline::after(Some(whole));
            let ready = selection.wait(deadline, None);
            if let Some(left) = deadline.left() {
                (timeout.tv_sec, timeout.tv_usec) = (left.as_secs() as _, left.subsec_micros().into());
            }
            ready
        }) as c_int
    }

    fn pselect(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
        timeout: *const timespec, mask: *const sigset_t,
    ) -> c_int {
        match Selection::emulated(count, [read, write, except]) {
            Some(selection) => run(|| selection.wait(after(timeout.as_ref())?, mask.as_ref())) as _,
            None => next::pselect(count, read, write, except, timeout, mask),
        }
    }

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        if !is_rds(fd) {
            return next::epoll_ctl(set, operation, fd, event);
        }
        on_socket(fd, |socket, _| {
            let event = match operation {
                libc::EPOLL_CTL_DEL => epoll_event { events: 0, u64: 0 },
                _ => *event.as_ref().ok_or(Errno::FAULT)?,
            };
            epoll::control(set, operation, fd, socket, event).map(|()| 0)
        }) as c_int
    }

    fn epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int {
        let in_kernel = || next::epoll_wait(set, events, count, timeout);
        wait_on_set(set, events, count, after_millis(timeout), ptr::null(), in_kernel)
    }

    fn epoll_pwait(
        set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t,
    ) -> c_int {
        let in_kernel = || next::epoll_pwait(set, events, count, timeout, mask);
        wait_on_set(set, events, count, after_millis(timeout), mask, in_kernel)
    }

    fn epoll_pwait2(
        set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        let in_kernel = || next::epoll_pwait2(set, events, count, timeout, mask);
        wait_on_set(set, events, count, after(timeout.as_ref()), mask, in_kernel)
    }
}
