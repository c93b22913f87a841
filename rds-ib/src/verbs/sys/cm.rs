//! The RDMA connection manager. Its ids are given no queue pairs, so that it is we who choose when
//! a queue pair changes state, and when the handshake's last message leaves.

use std::ffi::c_int;
use std::fs::File;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, slice};

use socket2::SockAddr;

use super::abi::{self, *};
use super::{Library, Owned, check, set_nonblocking};
use crate::LookupData;
use crate::limits::{VERBS_ACK_TIMEOUT, VERBS_MAX_HALF_OPEN, VERBS_PATIENCE, VERBS_RESOLVE_TIME};

/// The most that can be asked for. For "receiver not ready" it means without end.
pub(super) const RETRIES: u8 = 7;
const ADDRESS_MILLIS: c_int = VERBS_RESOLVE_TIME.as_millis() as c_int;
const ROUTE_MILLIS: c_int = VERBS_PATIENCE.as_millis() as c_int;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Channels,
    Lookups,
}

pub enum News {
    AddressResolved,
    RouteResolved,
    Request(CmId),
    Reply,
    /// With the queue pair number, if it answers a lookup.
    Established(u32),
    Rejected(u16),
    /// A lookup was answered, but not with a queue pair.
    Declined,
    Failed(io::Error),
    Disconnected,
    DeviceRemoved,
    AddressMoved,
    Other,
}

pub struct CmEvent {
    /// Of the id that it is about, or of a request's listener.
    pub tag: u64,
    pub news: News,
    /// The start of the peer's private data, padded with zeros.
    pub data: LookupData,
}

/// The channel on which all of its ids' events come.
pub struct Manager {
    library: &'static Library,
    channel: NonNull<EventChannel>,
}

// SAFETY: the channel is only a descriptor.
unsafe impl std::marker::Send for Manager {}
// SAFETY: as above.
unsafe impl Sync for Manager {}

impl Manager {
    pub fn open(library: &'static Library) -> io::Result<Arc<Self>> {
        // SAFETY: the call takes nothing.
        let channel = NonNull::new(unsafe { (library.cm.rdma_create_event_channel)() });
        let channel = channel.ok_or_else(io::Error::last_os_error)?;
        let manager = Self { library, channel };
        set_nonblocking(manager.descriptor())?;
        Ok(Arc::new(manager))
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: the channel lives as long as `self`.
        unsafe { (*self.channel.as_ptr()).fd }
    }

    pub fn create_id(self: &Arc<Self>, space: Space, tag: u64) -> io::Result<CmId> {
        let space = match space {
            Space::Channels => RDMA_PS_TCP,
            Space::Lookups => RDMA_PS_UDP,
        };
        let (create, mut id) = (self.library.cm.rdma_create_id, ptr::null_mut());
        // SAFETY: the channel is alive, the tag is never followed, and success makes a new id.
        unsafe {
            check(create(self.channel.as_ptr(), &mut id, tag as usize, space))?;
            self.adopt(id)
        }
    }

    /// # Safety
    /// `id` is new, and of this channel.
    unsafe fn adopt(self: &Arc<Self>, id: *mut abi::CmId) -> io::Result<CmId> {
        Ok(CmId {
            // SAFETY: the caller vouches for the id, and the next field keeps its channel.
            id: unsafe { Owned::new(id, self.library.cm.rdma_destroy_id) }?,
            manager: self.clone(),
        })
    }

    pub fn next_event(self: &Arc<Self>) -> io::Result<CmEvent> {
        let (cm, mut lent) = (&self.library.cm, ptr::null_mut());
        // SAFETY: the channel is alive, and the call writes one pointer.
        check(unsafe { (cm.rdma_get_cm_event)(self.channel.as_ptr(), &mut lent) })?;
        let mut data: LookupData = [0; _];
        // SAFETY: the event, its id and its data live until it is acknowledged. The library zeroes
        // an event before it fills it.
        let (event, tag) = unsafe {
            let event = *lent;
            if !event.private_data.is_null() {
                let len = data.len().min(event.private_data_len.into());
                data[..len].copy_from_slice(slice::from_raw_parts(event.private_data, len));
            }
            let tag = (*event.id).context as u64;
            (cm.rdma_ack_cm_event)(lent);
            (event, tag)
        };
        let news = match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => News::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => News::RouteResolved,
            // SAFETY: a request brings a new id, which is ours to destroy.
            RDMA_CM_EVENT_CONNECT_REQUEST => News::Request(unsafe { self.adopt(event.id) }?),
            RDMA_CM_EVENT_CONNECT_RESPONSE => News::Reply,
            RDMA_CM_EVENT_ESTABLISHED => News::Established(event.qp_num),
            RDMA_CM_EVENT_REJECTED => News::Rejected(event.status as u16),
            RDMA_CM_EVENT_UNREACHABLE if event.status > 0 => News::Declined,
            RDMA_CM_EVENT_ADDR_ERROR
            | RDMA_CM_EVENT_ROUTE_ERROR
            | RDMA_CM_EVENT_CONNECT_ERROR
            | RDMA_CM_EVENT_UNREACHABLE => {
                News::Failed(io::Error::from_raw_os_error(event.status.wrapping_abs()))
            }
            RDMA_CM_EVENT_DISCONNECTED => News::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => News::DeviceRemoved,
            RDMA_CM_EVENT_ADDR_CHANGE => News::AddressMoved,
            _ => News::Other,
        };
        Ok(CmEvent { tag, news, data })
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        // SAFETY: every id holds a reference to `self`, so none is left.
        unsafe { (self.library.cm.rdma_destroy_event_channel)(self.channel.as_ptr()) }
    }
}

/// A listener, or one end of a connection or a lookup. Dropping it tells the peer.
pub struct CmId {
    id: Owned<abi::CmId>,
    manager: Arc<Manager>,
}

/// Calls a function of librdmacm on an id.
macro_rules! call {
    ($id:ident.$function:ident($($argument:expr),*)) => {{
        let function = $id.manager.library.cm.$function;
        // SAFETY: the id is alive. Each pointer passed here is to a live value of the prototype's
        // type or of the length given, and the library keeps none.
        check(unsafe { function($id.id.get(), $($argument),*) })
    }};
}

impl CmId {
    fn fields(&self) -> &abi::CmId {
        // SAFETY: the id is alive, and changes only within calls that its owner makes.
        unsafe { &*self.id.get() }
    }

    pub fn set_tag(&mut self, tag: u64) {
        // SAFETY: the id is alive, and this field is the application's.
        unsafe { (*self.id.get()).context = tag as usize }
    }

    /// Fails unless a device has the address.
    pub fn bind(&mut self, local: SocketAddr) -> io::Result<()> {
        let local = SockAddr::from(local);
        call!(self.rdma_bind_addr(local.as_ptr().cast()))?;
        self.device().map(drop)
    }

    pub fn listen(&mut self) -> io::Result<()> {
        call!(self.rdma_listen(VERBS_MAX_HALF_OPEN as c_int))
    }

    pub fn resolve_address(&mut self, local: IpAddr, remote: SocketAddr) -> io::Result<()> {
        let [from, to] = [SocketAddr::new(local, 0), remote].map(SockAddr::from);
        call!(self.rdma_resolve_addr(from.as_ptr().cast(), to.as_ptr().cast(), ADDRESS_MILLIS))
    }

    /// Asks the callee for our timeout. Where the kernel cannot, it asks for a longer one.
    pub fn shorten_ack_timeout(&mut self) {
        let mut timeout = VERBS_ACK_TIMEOUT;
        let value = (&raw mut timeout).cast();
        let _ = call!(self.rdma_set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, value, 1));
    }

    pub fn resolve_route(&mut self) -> io::Result<()> {
        call!(self.rdma_resolve_route(ROUTE_MILLIS))
    }

    pub fn connect(&mut self, qpn: u32, data: &[u8]) -> io::Result<()> {
        self.device()?;
        call!(self.rdma_connect(&mut offer(qpn, data)))
    }

    pub fn accept(&mut self, qpn: u32, data: &[u8]) -> io::Result<()> {
        self.device()?;
        call!(self.rdma_accept(&mut offer(qpn, data)))
    }

    pub fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        call!(self.rdma_reject(data.as_ptr(), data.len() as u8))
    }

    /// Sends the RTU.
    pub fn confirm(&mut self) -> io::Result<()> {
        call!(self.rdma_establish())
    }

    /// Says that data has come, so that the RTU is not waited for.
    pub fn notify_of_data(&mut self) -> io::Result<()> {
        call!(self.rdma_notify(IBV_EVENT_COMM_EST))
    }

    /// Sends a DREQ, or answers the peer's.
    pub fn disconnect(&mut self) -> io::Result<()> {
        call!(self.rdma_disconnect())
    }

    /// The address that a request claims to be from.
    pub fn peer(&self) -> Option<IpAddr> {
        let address = &raw const self.fields().destination;
        // SAFETY: the storage is large enough and aligned for every family, and all of it is set.
        unsafe {
            match c_int::from((*address).ss_family) {
                libc::AF_INET => {
                    let v4 = (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr;
                    Some(v4.to_ne_bytes().into())
                }
                libc::AF_INET6 => Some(
                    (*address.cast::<libc::sockaddr_in6>())
                        .sin6_addr
                        .s6_addr
                        .into(),
                ),
                _ => None,
            }
        }
    }

    /// On RoCE, the address that packets to the peer go to.
    pub fn peer_gid(&self) -> IpAddr {
        Ipv6Addr::from(self.fields().destination_gid).to_canonical()
    }

    /// The library's own context of the id's device, which lives as long as the id, and its port.
    pub(super) fn device(&self) -> io::Result<(NonNull<Context>, u8)> {
        let context = NonNull::new(self.fields().verbs);
        let context = context.ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))?;
        Ok((context, self.fields().port_num))
    }

    pub(super) fn library(&self) -> &'static Library {
        self.manager.library
    }

    /// What takes a queue pair to the state in `attributes`, and the mask of those to set.
    pub(super) fn fill(&mut self, attributes: &mut QueuePairAttributes) -> io::Result<c_int> {
        let mut mask = 0;
        call!(self.rdma_init_qp_attr(attributes, &mut mask))?;
        Ok(mask)
    }

    /// Lets the removal of the id's device finish. Drivers such as rxe wait until nobody has it open,
    /// and librdmacm closes its own context only on meeting another device. So that context's
    /// descriptors are replaced with harmless ones, which the library can close later.
    pub fn release_removed_device(self) -> io::Result<()> {
        let (context, nothing) = (self.device()?.0.as_ptr(), File::open("/dev/null")?);
        // SAFETY: the id keeps the context alive.
        for fd in unsafe { [(*context).cmd_fd, (*context).async_fd] } {
            // SAFETY: the descriptor stays open and stays the library's, whose calls on it now fail,
            // as they do on any removed device.
            check(unsafe { libc::dup3(nothing.as_raw_fd(), fd, libc::O_CLOEXEC) }.min(0))?;
        }
        Ok(())
    }
}

/// Neither end may read the other's memory.
fn offer(qpn: u32, data: &[u8]) -> Offer {
    Offer {
        private_data: data.as_ptr(),
        private_data_len: data.len() as u8,
        _reads_and_flow_control: [0; _],
        // A peer on rxe takes seven as endless, and would never notice that we had gone.
        retry_count: RETRIES - 1,
        rnr_retry_count: RETRIES,
        srq: 1,
        qp_num: qpn,
    }
}
