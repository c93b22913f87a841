//! Receiving datagrams and events.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use libc::ssize_t;
use rds_sock::{Error, Event, Group, Received};

use crate::address::{self, Addr};
use crate::arguments::{output, room, terminated};
use crate::failure::{guard, status};
use crate::socket::{Socket, core};

/// A datagram of `len` bytes from the socket `id` at `addr`, sent to `group` if to one.
pub const RDS_DATAGRAM: u32 = 1;
/// The watched host at `addr` answers.
pub const RDS_EVENT_PEER_UP: u32 = 2;
/// The watched host at `addr` is silent. This is a suspicion, and nothing is lost by it.
pub const RDS_EVENT_PEER_DOWN: u32 = 3;
/// The watched host at `addr` lost its state, and its sockets with it.
pub const RDS_EVENT_PEER_RESTARTED: u32 = 4;
/// The watched socket `id` at `addr` is gone. This comes after its last datagram.
pub const RDS_EVENT_SOCKET_CLOSED: u32 = 5;
/// Events were left out here.
pub const RDS_EVENT_MISSED: u32 = 6;
/// The node at `addr` is in the cluster.
pub const RDS_EVENT_NODE_UP: u32 = 7;
/// The master has lost touch with the node at `addr`.
pub const RDS_EVENT_NODE_DOWN: u32 = 8;
/// `group`, called `name`, has its first member.
pub const RDS_EVENT_GROUP_CREATED: u32 = 9;
/// `group`, called `name`, has lost its last member.
pub const RDS_EVENT_GROUP_DELETED: u32 = 10;
/// This socket no longer has the service `name`.
pub const RDS_EVENT_SERVICE_LOST: u32 = 11;
/// Datagrams for `group` from the host at `addr` may have been missed.
pub const RDS_EVENT_GAP: u32 = 12;
/// This socket is no longer in `group`, called `name`.
pub const RDS_EVENT_GROUP_LOST: u32 = 13;

/// A datagram or an event. The fields that its kind does not mention are zero.
#[repr(C)]
pub struct Message {
    /// RDS_DATAGRAM, or one of RDS_EVENT_*.
    pub kind: u32,
    pub len: u32,
    pub id: u64,
    pub addr: Addr,
    pub group: Addr,
    pub name: [c_char; 64],
}

impl Message {
    fn of(kind: u32) -> Self {
        Self {
            kind,
            len: 0,
            id: 0,
            addr: Addr::NONE,
            group: Addr::NONE,
            name: [0; 64],
        }
    }
}

impl From<Event> for Message {
    fn from(event: Event) -> Self {
        let of_host = |kind, host| Self {
            addr: Addr::of_host(host),
            ..Self::of(kind)
        };
        let of_group = |kind, group: Group| Self {
            group: group.mgid().addr().into(),
            name: terminated(&group.to_string()),
            ..Self::of(kind)
        };
        match event {
            Event::PeerUp(host) => of_host(RDS_EVENT_PEER_UP, host),
            Event::PeerDown(host) => of_host(RDS_EVENT_PEER_DOWN, host),
            Event::PeerRestarted(host) => of_host(RDS_EVENT_PEER_RESTARTED, host),
            Event::SocketClosed { addr, id } => Self {
                addr: addr.into(),
                id: id.to_bits(),
                ..Self::of(RDS_EVENT_SOCKET_CLOSED)
            },
            Event::NodeUp(host) => of_host(RDS_EVENT_NODE_UP, host),
            Event::NodeDown(host) => of_host(RDS_EVENT_NODE_DOWN, host),
            Event::GroupCreated(group) => of_group(RDS_EVENT_GROUP_CREATED, group),
            Event::GroupDeleted(group) => of_group(RDS_EVENT_GROUP_DELETED, group),
            Event::GroupLost(group) => of_group(RDS_EVENT_GROUP_LOST, group),
            Event::ServiceLost(name) => Self {
                name: terminated(name.as_str()),
                ..Self::of(RDS_EVENT_SERVICE_LOST)
            },
            Event::Gap { group, from } => Self {
                group: group.addr().into(),
                ..of_host(RDS_EVENT_GAP, from)
            },
            _ => Self::of(RDS_EVENT_MISSED),
        }
    }
}

/// Waits for a datagram, and returns its length, which may be 0. It gives the sender, unless `from`
/// is NULL. Events that come first are kept for rds_take_event.
///
/// It never truncates: a datagram that does not fit stays queued, and the call fails with EMSGSIZE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_recvfrom(
    socket: Option<&Socket>,
    buf: *mut c_void,
    capacity: usize,
    from: Option<&mut MaybeUninit<Addr>>,
) -> ssize_t {
    guard(-1, || {
        // SAFETY: it is null or has its capacity.
        let (len, sender) = core(socket)?.recv_from(unsafe { room(buf, capacity) }?)?;
        address::give(from, sender);
        Ok(len.cast_signed())
    })
}

/// Like rds_recvfrom, but the datagram stays queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_peekfrom(
    socket: Option<&Socket>,
    buf: *mut c_void,
    capacity: usize,
    from: Option<&mut MaybeUninit<Addr>>,
) -> ssize_t {
    guard(-1, || {
        // SAFETY: it is null or has its capacity.
        let (len, sender) = core(socket)?.peek_from(unsafe { room(buf, capacity) }?)?;
        address::give(from, sender);
        Ok(len.cast_signed())
    })
}

/// Waits like rds_recvfrom, and returns the length of the next datagram, which stays queued.
#[unsafe(no_mangle)]
pub extern "C" fn rds_next_len(socket: Option<&Socket>) -> ssize_t {
    guard(-1, || match core(socket)?.peek(&mut []) {
        Ok(len) | Err(Error::BufferTooSmall { needed: len, .. }) => Ok(len.cast_signed()),
        Err(error) => Err(error.into()),
    })
}

/// Waits for a datagram or an event, whichever comes next, and describes it in `message`.
/// A datagram is copied into `buf`, as by rds_recvfrom. Returns 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_receive(
    socket: Option<&Socket>,
    buf: *mut c_void,
    capacity: usize,
    message: *mut Message,
    message_size: usize,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its capacity.
        let buf = unsafe { room(buf, capacity) }?;
        // SAFETY: it is null or has its size.
        let fill = unsafe { output(message, message_size, "message") }?;
        fill(match core(socket)?.receive(buf)? {
            Received::Event(event) => event.into(),
            Received::Datagram {
                len,
                from,
                sender,
                group,
                ..
            } => Message {
                len: len as u32,
                id: sender.to_bits(),
                addr: from.into(),
                group: group.map_or(Addr::NONE, |group| group.addr().into()),
                ..Message::of(RDS_DATAGRAM)
            },
        });
        Ok(())
    })
}

/// Takes the next event, unless an unread datagram comes before it. Returns 1, or 0 if there is
/// none. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_take_event(
    socket: Option<&Socket>,
    message: *mut Message,
    message_size: usize,
) -> c_int {
    guard(-1, || {
        // SAFETY: it is null or has its size.
        let fill = unsafe { output(message, message_size, "message") }?;
        let event = core(socket)?.take_event()?;
        Ok(event.map(Message::from).map(fill).is_some().into())
    })
}
