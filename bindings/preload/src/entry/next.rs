//! The functions that ours hide: the C library's, or those of another preloaded library.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    FILE, c_char, c_int, c_uint, c_ulong, c_void, epoll_event, fd_set, iovec, mmsghdr, msghdr,
    nfds_t, pollfd, sigset_t, sockaddr, socklen_t, timespec, timeval,
};
use rustix::io::Errno;

#[derive(Debug)]
struct Symbol {
    /// Ends in a zero.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    #[inline]
    fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            // SAFETY: the name ends in a zero.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast::<c_char>()) };
            self.address.store(address, Relaxed);
        }
        address
    }
}

macro_rules! hidden {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(; $more:ident)?) -> $returned:ty;)*) => {
        #[allow(non_upper_case_globals)]
        mod symbols {
            $(pub(super) static $name: super::Symbol = super::Symbol {
                name: concat!(stringify!($name), "\0"),
                address: super::AtomicPtr::new(std::ptr::null_mut()),
            };)*
        }

        extern "C" fn look_up_all() {
            $(symbols::$name.address();)*
        }

        $(#[inline]
        pub unsafe fn $name($($arg: $type),* $(, $more: usize)?) -> $returned {
            let address = symbols::$name.address();
            if address.is_null() {
                return super::fail(Errno::NOSYS) as _;
            }
            type Function = hidden!(@type ($($type),*) $($more)? -> $returned);
            // SAFETY: this is the function's type in C, and the caller keeps its contract.
            unsafe { std::mem::transmute::<*mut c_void, Function>(address)($($arg),* $(, $more)?) }
        })*
    };
    (@type ($($type:ty),*) -> $returned:ty) => { unsafe extern "C-unwind" fn($($type),*) -> $returned };
    (@type ($($type:ty),*) $more:ident -> $returned:ty) => {
        unsafe extern "C-unwind" fn($($type),*, ...) -> $returned
    };
}

/// `dlsym` must not be left for a signal handler or a forked child to call.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = look_up_all;

hidden! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int;
    fn bind(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int;
    fn connect(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int;
    fn getsockname(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getpeername(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn accept(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, name: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong; argument) -> c_int;

    fn close(fd: c_int) -> c_int;
    fn fclose(file: *mut FILE) -> c_int;
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, copy: c_int) -> c_int;
    fn dup3(fd: c_int, copy: c_int, flags: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int; argument) -> c_int;
    fn fcntl64(fd: c_int, command: c_int; argument) -> c_int;

    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, name: *mut sockaddr, name_len: *mut socklen_t) -> isize;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, name: *const sockaddr, name_len: socklen_t) -> isize;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;

    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    fn epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;
}

unsafe extern "C" {
    /// Ends a program that `_FORTIFY_SOURCE` has caught overrunning a buffer.
    pub safe fn __chk_fail() -> !;
}
