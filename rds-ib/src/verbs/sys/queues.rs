//! Queue pairs, and the passing of buffers to the device and back.
//!
//! A buffer is in one place at a time: a list here, a queue pair's drafts, an [`Arrival`], or with
//! the device. That is what makes lending its bytes safe.

use std::ffi::{c_int, c_uint};
use std::mem::{self, MaybeUninit};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{io, ptr};

use super::abi::{self, *};
use super::cm::RETRIES;
use super::device::{Alarm, Device};
use super::pool::Pool;
use super::{CmId, Owned, check};
use crate::limits::*;
use crate::{RDMA_MESSAGE_BYTES, VerbsError};

/// Marks the id of a send. The rest of an id is the buffer's number.
const SEND: u64 = 1 << 32;
/// The requests of one post, and the completions of one poll.
const BATCH: usize = VERBS_SEND_DEPTH;

/// A received message.
pub struct Arrival {
    buffer: usize,
    len: usize,
}

impl Arrival {
    pub fn bytes(&self) -> usize {
        self.len
    }
}

#[derive(Clone, Copy)]
pub enum Fault {
    Oversized,
    /// The peer sent something other than a SEND.
    InvalidRequest,
    /// The peer would not take one of ours.
    Refused,
    Unacknowledged,
    Other,
}

pub enum Completion {
    Sent(Result<(), Fault>),
    Received(Result<Arrival, Fault>),
}

pub struct QueuePair {
    pair: Owned<abi::QueuePair>,
    device: Arc<Device>,
    /// Filled and not yet posted: buffers, with their lengths.
    drafts: Vec<(usize, usize)>,
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.pair.get()).qp_num }
    }

    pub fn drafts(&self) -> usize {
        self.drafts.len()
    }

    /// Makes it ready to receive from the peer of `id`, and to send.
    pub fn connect(&mut self, id: &mut CmId) -> io::Result<()> {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let mut attributes = Self::attributes(state);
            let mask = id.fill(&mut attributes)?;
            // The mask chooses those that belong to the state.
            attributes = QueuePairAttributes {
                qp_access_flags: 0,
                max_rd_atomic: 0,
                max_dest_rd_atomic: 0,
                min_rnr_timer: VERBS_RNR_TIMER,
                timeout: VERBS_ACK_TIMEOUT,
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..attributes
            };
            self.modify(attributes, mask)?;
        }
        Ok(())
    }

    /// Stops it. The device gives back every buffer that it holds, each by a failed completion.
    pub fn stop(&mut self) -> io::Result<()> {
        self.modify(Self::attributes(IBV_QPS_ERR), IBV_QP_STATE)
    }

    fn attributes(qp_state: c_uint) -> QueuePairAttributes {
        QueuePairAttributes {
            qp_state,
            // SAFETY: the fields are integers.
            ..unsafe { mem::zeroed() }
        }
    }

    fn modify(&mut self, mut attributes: QueuePairAttributes, mask: c_int) -> io::Result<()> {
        let modify = self.device.library.verbs.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes are whole.
        check(unsafe { modify(self.pair.get(), &mut attributes, mask) })
    }
}

/// A device's buffers and shared queues.
pub struct Queues {
    sends: Pool,
    receives: Pool,
    device: Arc<Device>,
    free_sends: Vec<usize>,
    /// For each send buffer that the device has, its queue pair.
    senders: Vec<Option<u32>>,
    /// Send buffers of destroyed queue pairs. A completion may still be waiting for each.
    orphans: Vec<usize>,
    spent_receives: Vec<usize>,
}

impl Queues {
    /// Opens the device that `id` is bound to.
    pub fn open(id: &CmId) -> Result<Self, VerbsError> {
        let device = Arc::new(Device::open(id)?);
        let register = |buffers, access| {
            Pool::register(&device, buffers, access).map_err(|cause| VerbsError::Memory { cause })
        };
        let mut queues = Self {
            sends: register(VERBS_SEND_BUFFERS, 0)?,
            receives: register(VERBS_RECEIVE_BUFFERS, IBV_ACCESS_LOCAL_WRITE)?,
            device,
            free_sends: (0..VERBS_SEND_BUFFERS).collect(),
            senders: vec![None; VERBS_SEND_BUFFERS],
            orphans: Vec::new(),
            spent_receives: (0..VERBS_RECEIVE_BUFFERS).collect(),
        };
        let action = "post receive buffers";
        (queues.post_receives()).map_err(|cause| VerbsError::Device { action, cause })?;
        Ok(queues)
    }

    /// Readable on a completion, and on an alarm.
    pub fn descriptors(&self) -> [RawFd; 2] {
        self.device.descriptors()
    }

    pub fn is_ethernet(&self) -> bool {
        self.device.is_ethernet
    }

    pub fn rearm(&mut self) -> io::Result<()> {
        self.device.rearm()
    }

    pub fn next_alarm(&mut self) -> Option<Alarm> {
        self.device.next_alarm()
    }

    pub fn create_queue_pair(&mut self) -> io::Result<QueuePair> {
        let (device, verbs) = (&self.device, &self.device.library.verbs);
        // SAFETY: zeros are a valid shape. What it names is kept alive by the result's `device`.
        let pair = unsafe {
            let mut shape = QueuePairShape {
                send_cq: device.completions.get(),
                recv_cq: device.completions.get(),
                srq: device.receives.get(),
                max_send_wr: VERBS_SEND_DEPTH as u32,
                max_send_sge: 1,
                qp_type: IBV_QPT_RC,
                sq_sig_all: 1,
                ..mem::zeroed()
            };
            let pair = (verbs.ibv_create_qp)(device.domain.get(), &mut shape);
            Owned::new(pair, verbs.ibv_destroy_qp)?
        };
        Ok(QueuePair {
            pair,
            device: device.clone(),
            drafts: Vec::with_capacity(VERBS_SEND_DEPTH),
        })
    }

    /// Its send buffers are free once `poll` has found the queue empty.
    pub fn destroy(&mut self, mut pair: QueuePair) {
        self.discard_drafts(&mut pair);
        let is_its = |&buffer: &usize| self.senders[buffer] == Some(pair.number());
        self.orphans.extend((0..VERBS_SEND_BUFFERS).filter(is_its));
    }

    pub fn free_send_buffers(&self) -> usize {
        self.free_sends.len()
    }

    /// Lends `fill` a free buffer, and keeps what it writes for `post`. Returns its length.
    pub fn draft(
        &mut self,
        pair: &mut QueuePair,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> usize {
        let &buffer = self.free_sends.last().expect("the caller saw a free one");
        // SAFETY: the buffer is free, and the loan ends before it is posted.
        let len = fill(unsafe { &mut *self.sends.bytes(buffer, RDMA_MESSAGE_BYTES) });
        if len > 0 {
            self.free_sends.pop();
            pair.drafts.push((buffer, len));
        }
        len
    }

    pub fn discard_drafts(&mut self, pair: &mut QueuePair) {
        (self.free_sends).extend(pair.drafts.drain(..).map(|(buffer, _)| buffer));
    }

    /// Posts the drafts in one call. After an error, the queue pair must be stopped and destroyed.
    pub fn post(&mut self, pair: &mut QueuePair) -> io::Result<()> {
        let (count, number) = (pair.drafts.len(), pair.number());
        let mut segments = [MaybeUninit::<Segment>::uninit(); BATCH];
        let mut requests = [MaybeUninit::<Send>::uninit(); BATCH];
        let mut first = ptr::null_mut();
        let places = segments[..count].iter_mut().zip(&mut requests);
        for ((segment, request), (buffer, len)) in places.zip(pair.drafts.drain(..)).rev() {
            self.senders[buffer] = Some(number);
            first = request.write(Send {
                wr_id: SEND | buffer as u64,
                next: first,
                sg_list: segment.write(self.sends.segment(buffer, len)),
                num_sge: 1,
                opcode: IBV_WR_SEND,
                send_flags: IBV_SEND_SOLICITED,
                _other_operations: [0; _],
            });
        }
        let post = pair.device.operations().post_send;
        // SAFETY: the list is whole and outlives the call, and its buffers are now the device's.
        check(unsafe { post(pair.pair.get(), first, &mut ptr::null_mut()) })
    }

    /// Lends a message's bytes. Its buffer goes back to the device at the next `post_receives`.
    pub fn read(&mut self, Arrival { buffer, len }: Arrival) -> &[u8] {
        self.spent_receives.push(buffer);
        // SAFETY: the device has finished with the buffer, and posting it again needs `&mut self`.
        unsafe { &*self.receives.bytes(buffer, len) }
    }

    pub fn post_receives(&mut self) -> io::Result<()> {
        let post = (self.device.operations().post_srq_recv).ok_or(io::ErrorKind::Unsupported)?;
        while !self.spent_receives.is_empty() {
            let mut segments = [MaybeUninit::<Segment>::uninit(); BATCH];
            let mut requests = [MaybeUninit::<Receive>::uninit(); BATCH];
            let mut first = ptr::null_mut();
            let rest = self.spent_receives.len().saturating_sub(BATCH);
            let places = segments.iter_mut().zip(&mut requests);
            for ((segment, request), buffer) in places.zip(self.spent_receives.drain(rest..)) {
                first = request.write(Receive {
                    wr_id: buffer as u64,
                    next: first,
                    sg_list: segment.write(self.receives.segment(buffer, RDMA_MESSAGE_BYTES)),
                    num_sge: 1,
                });
            }
            // SAFETY: the list is whole and outlives the call, and its buffers are now the device's.
            check(unsafe { post(self.device.receives.get(), first, &mut ptr::null_mut()) })?;
        }
        Ok(())
    }

    /// Empties the completion queue into `all`, each with its queue pair's number. That is bounded,
    /// since nothing is posted meanwhile.
    pub fn poll(&mut self, all: &mut Vec<(u32, Completion)>) -> io::Result<()> {
        let (poll, queue) = (
            self.device.operations().poll_cq,
            self.device.completions.get(),
        );
        loop {
            // SAFETY: the fields are integers. They are set because a failure fills in only some.
            let mut batch: [abi::Completion; BATCH] = unsafe { mem::zeroed() };
            // SAFETY: the queue is alive, and the array has room for as many as are asked for.
            let count = unsafe { poll(queue, BATCH as c_int, batch.as_mut_ptr()) };
            let count = usize::try_from(count).map_err(|_| io::ErrorKind::Other)?;
            all.extend(
                batch[..count]
                    .iter()
                    .map(|done| (done.qp_num, self.complete(done))),
            );
            if count < BATCH {
                break;
            }
        }
        for buffer in self.orphans.drain(..) {
            self.free_sends
                .extend(self.senders[buffer].take().map(|_| buffer));
        }
        Ok(())
    }

    fn complete(&mut self, done: &abi::Completion) -> Completion {
        let (buffer, is_send) = ((done.wr_id & !SEND) as usize, done.wr_id & SEND != 0);
        let result = match (done.status, is_send) {
            (IBV_WC_SUCCESS, _) => Ok(()),
            // The second is what rxe says of it.
            (IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_QP_OP_ERR, false) => Err(Fault::Oversized),
            (IBV_WC_REM_INV_REQ_ERR, false) => Err(Fault::InvalidRequest),
            (IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR, true) => {
                Err(Fault::Refused)
            }
            (IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR, _) => Err(Fault::Unacknowledged),
            _ => Err(Fault::Other),
        };
        if is_send {
            self.free_sends
                .extend(self.senders[buffer].take().map(|_| buffer));
            return Completion::Sent(result);
        }
        if result.is_err() {
            self.spent_receives.push(buffer);
        }
        let len = done.byte_len as usize;
        Completion::Received(result.map(|()| Arrival { buffer, len }))
    }
}
