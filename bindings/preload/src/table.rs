//! Which descriptors are more than they seem. A look-up takes no lock.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwapOption, Guard};
use rustix::io::Errno;

use crate::epoll::EpollSet;
use crate::socket::Socket;
use crate::{Result, fork};

const PAGE_SLOTS: usize = 1024;

/// With [`PAGE_SLOTS`], this covers Linux's default ceiling, `fs.nr_open`.
const PAGES: usize = 1024;

static TABLE: [OnceLock<Box<[Slot]>>; PAGES] = [const { OnceLock::new() }; PAGES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Other,
    Socket,
    /// An epoll set that has held an RDS socket.
    Set,
    /// The library's own, which the application never opened.
    Own,
}

#[derive(Clone, Debug)]
pub enum Entry {
    Socket(Arc<Socket>),
    Set(Arc<EpollSet>),
    Own,
}

#[derive(Debug, Default)]
struct Slot {
    kind: AtomicU8,
    socket: ArcSwapOption<Socket>,
    set: ArcSwapOption<EpollSet>,
}

#[inline]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let fd = fd as usize;
    TABLE.get(fd / PAGE_SLOTS)?.get()?.get(fd % PAGE_SLOTS)
}

#[inline]
pub fn kind(fd: RawFd) -> Kind {
    match slot(fd).map(|slot| slot.kind.load(Acquire)) {
        Some(1) => Kind::Socket,
        Some(2) => Kind::Set,
        Some(3) => Kind::Own,
        _ => Kind::Other,
    }
}

/// As in the kernel, a call in progress keeps its socket open.
#[inline]
pub fn socket(fd: RawFd) -> Option<Guard<Option<Arc<Socket>>>> {
    slot(fd).map(|slot| slot.socket.load())
}

pub fn entry(fd: RawFd) -> Option<Entry> {
    match kind(fd) {
        Kind::Other => None,
        Kind::Socket => slot(fd)?.socket.load_full().map(Entry::Socket),
        Kind::Set => slot(fd)?.set.load_full().map(Entry::Set),
        Kind::Own => Some(Entry::Own),
    }
}

/// Every number that has an entry, in order.
pub fn numbers() -> impl Iterator<Item = RawFd> {
    (0..PAGES)
        .filter(|&page| TABLE[page].get().is_some())
        .flat_map(|page| (page * PAGE_SLOTS) as RawFd..((page + 1) * PAGE_SLOTS) as RawFd)
        .filter(|&fd| kind(fd) != Kind::Other)
}

pub fn sockets() -> impl Iterator<Item = (RawFd, Arc<Socket>)> {
    numbers().filter_map(|fd| Some((fd, slot(fd)?.socket.load_full()?)))
}

fn new_slot(fd: RawFd) -> Result<&'static Slot> {
    let page = TABLE.get(fd as usize / PAGE_SLOTS).ok_or(Errno::MFILE)?;
    let page = page.get_or_init(|| (0..PAGE_SLOTS).map(|_| Slot::default()).collect());
    Ok(&page[fd as usize % PAGE_SLOTS])
}

pub fn insert(fd: RawFd, entry: Entry) -> Result<()> {
    let slot = new_slot(fd)?;
    let (kind, socket, set) = match entry {
        Entry::Socket(socket) => (Kind::Socket, Some(socket), None),
        Entry::Set(set) => (Kind::Set, None, Some(set)),
        Entry::Own => (Kind::Own, None, None),
    };
    let _replaced = (slot.socket.swap(socket), slot.set.swap(set));
    slot.kind.store(kind as u8, Release);
    Ok(())
}

/// Forgets a number that is being closed. The last one of a socket's closes the socket.
pub fn remove(fd: RawFd) {
    if let Some(slot) = slot(fd).filter(|_| kind(fd) != Kind::Other && fork::owns_memory()) {
        slot.kind.store(Kind::Other as u8, Release);
        slot.socket.store(None);
        slot.set.store(None);
    }
}

/// Notes that `copy` has become a duplicate of `original`.
pub fn duplicate(original: RawFd, copy: RawFd) -> Result<()> {
    match entry(original) {
        Some(Entry::Own) | None => remove(copy),
        Some(entry) if fork::owns_memory() => insert(copy, entry)?,
        Some(_) => {}
    }
    Ok(())
}

/// The entry for an epoll set, made if need be. Two threads get the same one.
pub fn set_or_new(fd: RawFd) -> Result<Arc<EpollSet>> {
    let slot = new_slot(fd)?;
    let new = Arc::<EpollSet>::default();
    let found = slot
        .set
        .compare_and_swap(&None::<Arc<_>>, Some(new.clone()));
    slot.kind.store(Kind::Set as u8, Release);
    Ok(Option::clone(&found).unwrap_or(new))
}

/// False in a program that has made no RDS socket.
#[inline]
pub fn is_in_use() -> bool {
    fork::process() != 0
}
