//! Services, groups and watches.

use std::ffi::{c_char, c_int};

use libc::{sockaddr, socklen_t};
use rds_sock::{RdsSocket, SocketId};

use crate::failure::status;
use crate::socket::{Socket, core};
use crate::{address, arguments};

/// `name` must be null or terminated.
unsafe fn with_name<T>(
    socket: Option<&Socket>,
    name: *const c_char,
    call: impl FnOnce(&RdsSocket, &str) -> rds_sock::Result<T>,
) -> c_int {
    status(|| {
        // SAFETY: as the caller promises.
        call(core(socket)?, unsafe { arguments::text(name, "name") }?)?;
        Ok(())
    })
}

/// Gives this socket a name, which others send to as "service/NAME". It fails with EADDRINUSE if
/// another has it. Like the three calls below, it waits even on a non-blocking socket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_register_service(
    socket: Option<&Socket>,
    name: *const c_char,
) -> c_int {
    // SAFETY: it is null or terminated.
    unsafe { with_name(socket, name, RdsSocket::register_service) }
}

/// Gives up a name, if this socket has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_unregister_service(
    socket: Option<&Socket>,
    name: *const c_char,
) -> c_int {
    // SAFETY: it is null or terminated.
    unsafe { with_name(socket, name, RdsSocket::unregister_service) }
}

/// Makes this socket a member of a group, by name or MGID: it gets what is sent to "group/NAME".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_join_group(socket: Option<&Socket>, name: *const c_char) -> c_int {
    // SAFETY: it is null or terminated.
    unsafe { with_name(socket, name, RdsSocket::join_group) }
}

/// Leaves a group, if this socket is in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_leave_group(socket: Option<&Socket>, name: *const c_char) -> c_int {
    // SAFETY: it is null or terminated.
    unsafe { with_name(socket, name, RdsSocket::leave_group) }
}

/// Asks for RDS_EVENT_PEER_* of the host at `addr`, whose port is ignored. The first says how it is
/// now. Here and below, `wanted` is 1 to start the watch and 0 to end it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_watch_peer(
    socket: Option<&Socket>,
    addr: *const sockaddr,
    addr_len: socklen_t,
    wanted: c_int,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its length.
        let host = unsafe { address::read(addr, addr_len) }?.ip();
        Ok(match wanted {
            0 => core(socket)?.unwatch_peer(host),
            _ => core(socket)?.watch_peer(host),
        }?)
    })
}

/// Asks for RDS_EVENT_PEER_* of every host. Unlike rds_watch_peer, it probes none.
#[unsafe(no_mangle)]
pub extern "C" fn rds_watch_all_peers(socket: Option<&Socket>, wanted: c_int) -> c_int {
    status(|| Ok(core(socket)?.watch_all_peers(wanted != 0)?))
}

/// Asks for RDS_EVENT_SOCKET_CLOSED when the socket `id` at `addr` is gone, or at once if it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_watch_socket(
    socket: Option<&Socket>,
    addr: *const sockaddr,
    addr_len: socklen_t,
    id: u64,
    wanted: c_int,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its length.
        let addr = unsafe { address::read(addr, addr_len) }?;
        Ok(match wanted {
            0 => core(socket)?.unwatch_socket(addr, SocketId::from_bits(id)),
            _ => core(socket)?.watch_socket(addr, SocketId::from_bits(id)),
        }?)
    })
}

/// Asks for RDS_EVENT_NODE_* and RDS_EVENT_GROUP_*. Only changes are told.
#[unsafe(no_mangle)]
pub extern "C" fn rds_watch_cluster(socket: Option<&Socket>, wanted: c_int) -> c_int {
    status(|| Ok(core(socket)?.watch_cluster(wanted != 0)?))
}
