//! An open device, with the objects that all of its queue pairs share.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::{io, mem, ptr};

use super::abi::*;
use super::{CmId, Library, Owned, check, set_nonblocking};
use crate::VerbsError;
use crate::limits::{VERBS_RECEIVE_BUFFERS, VERBS_SEND_BUFFERS};

/// A buffer is not posted again until its one completion has been taken, so this cannot overflow.
const COMPLETIONS: c_int = (VERBS_SEND_BUFFERS + VERBS_RECEIVE_BUFFERS) as c_int;

/// An asynchronous event.
pub enum Alarm {
    QueuePairFailed(u32),
    PortDown,
    PortUp,
    /// Nothing that was made on the device can be used again.
    Fatal(&'static str),
    Other,
}

/// The fields are dropped in this order, each before what it was made from.
pub(super) struct Device {
    pub receives: Owned<SharedQueue>,
    pub completions: Owned<CompletionQueue>,
    notices: Owned<CompletionChannel>,
    pub domain: Owned<ProtectionDomain>,
    context: Owned<Context>,
    pub library: &'static Library,
    port: u8,
    pub is_ethernet: bool,
}

impl Device {
    /// Opens the device that `id` is bound to. The context is our own and not librdmacm's, which is
    /// shared by the whole process, events and all.
    pub fn open(id: &CmId) -> Result<Self, VerbsError> {
        let failed = |action| move |cause| VerbsError::Device { action, cause };
        let (library, verbs) = (id.library(), &id.library().verbs);
        let (theirs, port) = id.device().map_err(failed("find the RDMA device"))?;
        // SAFETY: each call is given live objects and zeroed plain data, and its result goes with
        // the function that frees it. Locals are dropped in reverse, and fields as declared, so each
        // object goes before what it was made from.
        let device = unsafe {
            let context = (verbs.ibv_open_device)((*theirs.as_ptr()).device);
            let context = Owned::new(context, verbs.ibv_close_device)
                .map_err(failed("open the RDMA device"))?;

            let mut attributes: PortAttributes = mem::zeroed();
            check((verbs.ibv_query_port)(context.get(), port, &mut attributes))
                .map_err(failed("query the RDMA port"))?;

            let domain = Owned::new((verbs.ibv_alloc_pd)(context.get()), verbs.ibv_dealloc_pd)
                .map_err(failed("make a protection domain"))?;

            let notices = (verbs.ibv_create_comp_channel)(context.get());
            let notices = Owned::new(notices, verbs.ibv_destroy_comp_channel)
                .map_err(failed("make a completion channel"))?;

            let queue = (verbs.ibv_create_cq)(context.get(), COMPLETIONS, 0, notices.get(), 0);
            let completions = Owned::new(queue, verbs.ibv_destroy_cq)
                .map_err(failed("make a completion queue"))?;

            let mut shape = SharedQueueShape {
                max_wr: VERBS_RECEIVE_BUFFERS as u32,
                max_sge: 1,
                ..mem::zeroed()
            };
            let queue = (verbs.ibv_create_srq)(domain.get(), &mut shape);
            let receives = Owned::new(queue, verbs.ibv_destroy_srq)
                .map_err(failed("make a shared receive queue"))?;
            Self {
                receives,
                completions,
                notices,
                domain,
                context,
                library,
                port,
                is_ethernet: attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
            }
        };
        (device.descriptors().into_iter())
            .try_for_each(set_nonblocking)
            .and_then(|()| device.arm())
            .map_err(failed("ask for the RDMA device's events"))?;
        Ok(device)
    }

    /// Posting, polling and arming are inline in C, and go through this table.
    pub fn operations(&self) -> &Context {
        // SAFETY: the context is alive, and these fields are fixed once it is open.
        unsafe { &*self.context.get() }
    }

    /// Readable on a completion, and on an alarm.
    pub fn descriptors(&self) -> [RawFd; 2] {
        // SAFETY: the channel is alive.
        let notices = unsafe { (*self.notices.get()).fd };
        [notices, self.operations().async_fd]
    }

    fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive, and of this context.
        check(unsafe { (self.operations().req_notify_cq)(self.completions.get(), 0) })
    }

    /// Takes the notice of a completion, and asks for one of the next.
    pub fn rearm(&self) -> io::Result<()> {
        let verbs = &self.library.verbs;
        let (mut queue, mut tag) = (ptr::null_mut(), 0);
        // SAFETY: the channel is alive, and a notice names its one queue.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.notices.get(), &mut queue, &mut tag) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        self.arm()
    }

    pub fn next_alarm(&self) -> Option<Alarm> {
        let verbs = &self.library.verbs;
        // SAFETY: the context is alive, and zeros are a valid event. Its type says which member of
        // the union is set, and a queue pair lives until its events are acknowledged.
        unsafe {
            let mut event: AsyncEvent = mem::zeroed();
            check((verbs.ibv_get_async_event)(self.context.get(), &mut event)).ok()?;
            let alarm = match event.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Alarm::QueuePairFailed((*event.element.queue_pair).qp_num)
                }
                IBV_EVENT_PORT_ERR if event.element.port == self.port.into() => Alarm::PortDown,
                IBV_EVENT_PORT_ACTIVE if event.element.port == self.port.into() => Alarm::PortUp,
                IBV_EVENT_CQ_ERR => Alarm::Fatal("the completion queue failed"),
                IBV_EVENT_SRQ_ERR => Alarm::Fatal("the shared receive queue failed"),
                IBV_EVENT_DEVICE_FATAL => Alarm::Fatal("the device reported a fatal error"),
                _ => Alarm::Other,
            };
            (verbs.ibv_ack_async_event)(&mut event);
            Some(alarm)
        }
    }
}
