//! Waiting on a socket's descriptor, as an application's event loop does.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rds_sock::RdsSocket;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};

use super::PATIENCE;

#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    Level,
    Edge,
}

pub struct Poller(OwnedFd);

impl Poller {
    /// Also makes the socket non-blocking.
    pub fn new(socket: &RdsSocket, trigger: Trigger) -> Self {
        socket.set_nonblocking(true).unwrap();
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = match trigger {
            Trigger::Level => epoll::EventFlags::IN,
            Trigger::Edge => epoll::EventFlags::IN | epoll::EventFlags::ET,
        };
        epoll::add(&set, socket, epoll::EventData::new_u64(0), flags).unwrap();
        Self(set)
    }

    pub fn wakes_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).unwrap();
        let mut events = [MaybeUninit::uninit()];
        let (woken, _) = epoll::wait(&self.0, &mut events, Some(&timeout)).unwrap();
        !woken.is_empty()
    }

    #[track_caller]
    pub fn sleep(&self) {
        assert!(self.wakes_within(PATIENCE), "a wake-up was lost");
    }

    /// Repeats `call`, sleeping whenever it would block. Returns its value, and the number of sleeps.
    #[track_caller]
    pub fn drive<T>(&self, mut call: impl FnMut() -> rds_sock::Result<T>) -> (T, u64) {
        let mut sleeps = 0;
        loop {
            match call() {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => self.sleep(),
                outcome => return (outcome.unwrap(), sleeps),
            }
            sleeps += 1;
        }
    }
}

pub fn is_readable(socket: &RdsSocket) -> bool {
    let watched = &mut [PollFd::new(socket, PollFlags::IN)];
    rustix::event::poll(watched, Some(&Timespec::default())).unwrap() == 1
}
