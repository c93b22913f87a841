//! The structures and constants of `infiniband/verbs.h` and `rdma/rdma_cma.h` that we use.
//!
//! A field whose name starts with `_` is padding, or stands for several that we leave alone. Every
//! other is listed in `LAYOUT`, which a test compares with the headers.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Declares C's structures. Of a `prefix`, which only the library allocates, the end is left out.
macro_rules! structures {
    ($($extent:ident $c_name:literal $name:ident {
        $($field:ident $(= $c_field:literal)?: $type:ty,)*
    })*) => {
        $(#[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub $field: $type,)*
        })*

        /// Each structure's name, its size and alignment if it is whole, and its fields' names,
        /// offsets and sizes.
        #[cfg(test)]
        #[allow(dead_code, clippy::type_complexity)]
        pub const LAYOUT: &[(&str, Option<[usize; 2]>, &[(&str, usize, usize)])] = &[$((
            $c_name,
            structures!(@$extent $name),
            &[$((
                [$($c_field,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            ),)*],
        ),)*];
    };
    (@whole $name:ident) => { Some([size_of::<$name>(), align_of::<$name>()]) };
    (@prefix $name:ident) => { None };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:literal,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        #[allow(dead_code)]
        pub const CONSTANTS: &[(&str, usize)] = &[$($((stringify!($name), $value),)*)*];
    };
}

pub type Device = c_void;
pub type ProtectionDomain = c_void;
pub type SharedQueue = c_void;

structures! {
    prefix "ibv_context" Context {
        device: *mut Device,
        _before_poll: [usize; 11],
        poll_cq = "ops.poll_cq":
            unsafe extern "C" fn(*mut CompletionQueue, c_int, *mut Completion) -> c_int,
        req_notify_cq = "ops.req_notify_cq":
            unsafe extern "C" fn(*mut CompletionQueue, c_int) -> c_int,
        _before_receive: [usize; 7],
        post_srq_recv = "ops.post_srq_recv": Option<
            unsafe extern "C" fn(*mut SharedQueue, *mut Receive, *mut *mut Receive) -> c_int
        >,
        _before_send: [usize; 4],
        post_send = "ops.post_send":
            unsafe extern "C" fn(*mut QueuePair, *mut Send, *mut *mut Send) -> c_int,
        _after_send: [usize; 6],
        cmd_fd: c_int,
        async_fd: c_int,
    }
    whole "ibv_port_attr" PortAttributes {
        _start: [u32; 11],
        _speed_and_state: [u8; 2],
        link_layer: u8,
        _end: [u8; 5],
    }
    whole "ibv_async_event" AsyncEvent {
        element: Element,
        event_type: c_uint,
    }
    prefix "ibv_mr" MemoryRegion {
        _start: [usize; 4],
        _handle: u32,
        lkey: u32,
    }
    prefix "ibv_comp_channel" CompletionChannel {
        _context: usize,
        fd: c_int,
    }
    prefix "ibv_cq" CompletionQueue {
        _context: usize,
    }
    whole "ibv_wc" Completion {
        wr_id: u64,
        status: c_uint,
        _opcode_and_vendor_error: [u32; 2],
        byte_len: u32,
        _immediate: u32,
        qp_num: u32,
        _end: [u32; 4],
    }
    whole "ibv_srq_init_attr" SharedQueueShape {
        _context: usize,
        max_wr = "attr.max_wr": u32,
        max_sge = "attr.max_sge": u32,
        _limit: u32,
    }
    whole "ibv_qp_init_attr" QueuePairShape {
        _context: usize,
        send_cq: *mut CompletionQueue,
        recv_cq: *mut CompletionQueue,
        srq: *mut SharedQueue,
        max_send_wr = "cap.max_send_wr": u32,
        _max_recv_wr: u32,
        max_send_sge = "cap.max_send_sge": u32,
        _other_capacities: [u32; 2],
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    prefix "ibv_qp" QueuePair {
        _start: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }
    whole "ibv_qp_attr" QueuePairAttributes {
        qp_state: c_uint,
        _path_and_numbers: [u32; 7],
        qp_access_flags: c_uint,
        _capacities: [u32; 5],
        _addresses: [u64; 8],
        _keys_and_draining: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        _port: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        _rate_limit: u32,
    }
    whole "ibv_sge" Segment {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole "ibv_send_wr" Send {
        wr_id: u64,
        next: *mut Send,
        sg_list: *mut Segment,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        _other_operations: [u64; 11],
    }
    whole "ibv_recv_wr" Receive {
        wr_id: u64,
        next: *mut Receive,
        sg_list: *mut Segment,
        num_sge: c_int,
    }
    prefix "rdma_event_channel" EventChannel {
        fd: c_int,
    }
    prefix "rdma_cm_id" CmId {
        verbs: *mut Context,
        _channel: usize,
        context: usize,
        _queue_pair: usize,
        _source: libc::sockaddr_storage,
        destination = "route.addr.dst_storage": libc::sockaddr_storage,
        _source_gid: [u64; 2],
        destination_gid = "route.addr.addr.ibaddr.dgid": [u8; 16],
        _key_and_paths: [u64; 3],
        _port_space: c_uint,
        port_num: u8,
    }
    whole "rdma_conn_param" Offer {
        private_data: *const u8,
        private_data_len: u8,
        _reads_and_flow_control: [u8; 3],
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    prefix "rdma_cm_event" CmEvent {
        id: *mut CmId,
        _listener: usize,
        event: c_uint,
        status: c_int,
        // These two begin both members of the union.
        private_data = "param.conn.private_data": *const u8,
        private_data_len = "param.ud.private_data_len": u8,
        _address: [u64; 4],
        qp_num = "param.ud.qp_num": u32,
    }
}

/// What an asynchronous event is about.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Element {
    pub queue_pair: *mut QueuePair,
    pub port: c_int,
}

pub type Name = *const c_char;

constants! {
    c_int {
        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_QP_STATE = 1,
        RDMA_OPTION_ID = 0,
        RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    }
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
    }
    c_uint {
        IBV_QPT_RC = 2,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_WR_SEND = 2,
        IBV_SEND_SOLICITED = 4,

        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_QP_OP_ERR = 2,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,

        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_SRQ_ERR = 14,

        RDMA_PS_TCP = 0x0106,
        RDMA_PS_UDP = 0x0111,

        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_ADDR_CHANGE = 14,
    }
}
