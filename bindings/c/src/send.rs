//! Sending, and waiting for room.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use libc::{sockaddr, socklen_t, ssize_t};
use rds_sock::SocketId;

use crate::address::{self, Addr};
use crate::arguments::{self, payload, required, timeout};
use crate::failure::{Failure, guard, status};
use crate::socket::{Socket, core};

/// The length of the largest datagram: 1 MiB.
pub const RDS_MAX_DATAGRAM: usize = 1048576;
const _: () = assert!(RDS_MAX_DATAGRAM == rds_sock::MAX_DATAGRAM_BYTES);

/// Where one datagram goes, and on what conditions. Zero it, then set `destination` or `addr`.
#[repr(C)]
pub struct SendOptions {
    /// As for rds_sendto_name.
    pub destination: *const c_char,
    /// As for rds_sendto.
    pub addr: *const sockaddr,
    pub addr_len: usize,
    /// Unless 0, the time to be delivered in, in place of RDS_OPT_TIME_TO_LIVE_MS.
    pub time_to_live_ms: u64,
    /// Unless 0, the id of the only socket that may take it.
    pub pinned_to: u64,
}

/// Names a datagram, as a report on it would.
#[repr(C)]
pub struct DatagramId {
    pub sequence: u64,
    pub destination: Addr,
}

/// Accepts a datagram, which is then delivered once and in order, or reported. Returns `len`.
/// It waits only while that destination has a send buffer's worth on the way.
/// In every send and receive, `buf` may be NULL if its size is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_sendto(
    socket: Option<&Socket>,
    buf: *const c_void,
    len: usize,
    addr: *const sockaddr,
    addr_len: socklen_t,
) -> ssize_t {
    guard(-1, || {
        // SAFETY: each is null or has its length.
        let (payload, to) = unsafe { (payload(buf, len)?, address::read(addr, addr_len)?) };
        Ok(core(socket)?.send_to(payload, to)?.cast_signed())
    })
}

/// Like rds_sendto, to "HOST:PORT", "service/NAME", "service/NAME@HOST" or "group/NAME".
/// A host's name is looked up at every call, which blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_sendto_name(
    socket: Option<&Socket>,
    buf: *const c_void,
    len: usize,
    destination: *const c_char,
) -> ssize_t {
    guard(-1, || {
        // SAFETY: it is null or has its length.
        let payload = unsafe { payload(buf, len) }?;
        // SAFETY: it is null or terminated.
        let to = unsafe { arguments::text(destination, "destination") }?;
        Ok(core(socket)?.send_to(payload, to)?.cast_signed())
    })
}

/// Sets where rds_send sends, as text for rds_sendto_name. Datagrams from others still arrive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_connect(socket: Option<&Socket>, destination: *const c_char) -> c_int {
    status(|| {
        // SAFETY: it is null or terminated.
        let to = unsafe { arguments::text(destination, "destination") }?;
        Ok(core(socket)?.connect(to)?)
    })
}

/// Like rds_sendto, to the destination of rds_connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_send(
    socket: Option<&Socket>,
    buf: *const c_void,
    len: usize,
) -> ssize_t {
    guard(-1, || {
        // SAFETY: it is null or has its length.
        let payload = unsafe { payload(buf, len) }?;
        Ok(core(socket)?.send(payload)?.cast_signed())
    })
}

/// Like rds_sendto, on conditions. It gives the datagram's id, unless `id` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_send_with(
    socket: Option<&Socket>,
    buf: *const c_void,
    len: usize,
    options: *const SendOptions,
    options_size: usize,
    id: Option<&mut MaybeUninit<DatagramId>>,
) -> ssize_t {
    guard(-1, || {
        let socket = core(socket)?;
        // SAFETY: it is null or has its length.
        let payload = unsafe { payload(buf, len) }?;
        // SAFETY: it is null or has its size.
        let options = unsafe { arguments::input(options, options_size, "options") }?;
        let mut terms = rds_sock::SendOptions::new();
        if options.time_to_live_ms != 0 {
            terms = terms.time_to_live(Duration::from_millis(options.time_to_live_ms));
        }
        if options.pinned_to != 0 {
            terms = terms.pinned_to(SocketId::from_bits(options.pinned_to));
        }
        if options.destination.is_null() == options.addr.is_null() {
            let what = "`options` must have exactly one of `destination` and `addr`";
            return Err(Failure::invalid(what.into()));
        }
        let sent = if options.addr.is_null() {
            // SAFETY: it is terminated.
            let to = unsafe { arguments::text(options.destination, "destination") }?;
            socket.send_with(payload, to, terms)?
        } else {
            let addr_len = options.addr_len.min(size_of::<Addr>()) as socklen_t;
            // SAFETY: it has at least that length.
            let to = unsafe { address::read(options.addr, addr_len) }?;
            socket.send_with(payload, to, terms)?
        };
        if let Some(id) = id {
            id.write(DatagramId {
                sequence: sent.sequence(),
                destination: sent.destination().into(),
            });
        }
        Ok(len.cast_signed())
    })
}

/// Sleeps until a send to `addr` need not wait, even on a non-blocking socket.
/// A negative timeout is for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_wait_for_room(
    socket: Option<&Socket>,
    addr: *const sockaddr,
    addr_len: socklen_t,
    timeout_ms: i64,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its length.
        let to = unsafe { address::read(addr, addr_len) }?;
        Ok(core(socket)?.wait_for_room(to, timeout(timeout_ms))?)
    })
}

/// Takes a destination where a send failed with EAGAIN and may now succeed. The socket's own address
/// stands for a service or a group. Returns 1, or 0 if there is none. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn rds_take_room(
    socket: Option<&Socket>,
    addr: Option<&mut MaybeUninit<Addr>>,
) -> c_int {
    guard(-1, || {
        let place = required(addr, "addr")?;
        let room = core(socket)?.take_room()?;
        Ok(room.map(|to| place.write(to.into())).is_some().into())
    })
}
