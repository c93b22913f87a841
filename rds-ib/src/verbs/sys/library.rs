//! The two libraries, loaded when first needed and never unloaded.

use std::error::Error;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libc::sockaddr;

use super::abi::*;
use crate::VerbsError;

macro_rules! library {
    ($name:ident, $file:literal, $packages:literal, $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        impl $name {
            fn load() -> Result<Self, VerbsError> {
                let missing = |error: libloading::Error| VerbsError::NoLibrary {
                    file: $file,
                    packages: $packages,
                    cause: error.source().unwrap_or(&error).to_string(),
                };
                // SAFETY: the library's constructors only set up its own state.
                let library = unsafe { libloading::Library::new($file) }.map_err(missing)?;
                Ok(Self {
                    // SAFETY: the type is the header's prototype, which this major version of the
                    // library keeps, and the pointer is stored beside what keeps it loaded.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(missing)?,)*
                    _library: library,
                })
            }
        }
    };
}

library! {
    Verbs, "libibverbs.so.1", "libibverbs1 and ibverbs-providers",
    fn ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    fn ibv_free_device_list(*mut *mut Device);
    fn ibv_get_device_name(*mut Device) -> Name;
    fn ibv_open_device(*mut Device) -> *mut Context;
    fn ibv_close_device(*mut Context) -> c_int;
    fn ibv_query_port(*mut Context, u8, *mut PortAttributes) -> c_int;
    fn ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    fn ibv_ack_async_event(*mut AsyncEvent);
    fn ibv_alloc_pd(*mut Context) -> *mut ProtectionDomain;
    fn ibv_dealloc_pd(*mut ProtectionDomain) -> c_int;
    fn ibv_reg_mr(*mut ProtectionDomain, *mut u8, usize, c_int) -> *mut MemoryRegion;
    fn ibv_dereg_mr(*mut MemoryRegion) -> c_int;
    fn ibv_create_comp_channel(*mut Context) -> *mut CompletionChannel;
    fn ibv_destroy_comp_channel(*mut CompletionChannel) -> c_int;
    fn ibv_create_cq(*mut Context, c_int, usize, *mut CompletionChannel, c_int) -> *mut CompletionQueue;
    fn ibv_destroy_cq(*mut CompletionQueue) -> c_int;
    fn ibv_get_cq_event(*mut CompletionChannel, *mut *mut CompletionQueue, *mut usize) -> c_int;
    fn ibv_ack_cq_events(*mut CompletionQueue, c_uint);
    fn ibv_create_srq(*mut ProtectionDomain, *mut SharedQueueShape) -> *mut SharedQueue;
    fn ibv_destroy_srq(*mut SharedQueue) -> c_int;
    fn ibv_create_qp(*mut ProtectionDomain, *mut QueuePairShape) -> *mut QueuePair;
    fn ibv_modify_qp(*mut QueuePair, *mut QueuePairAttributes, c_int) -> c_int;
    fn ibv_destroy_qp(*mut QueuePair) -> c_int;
}

library! {
    Cm, "librdmacm.so.1", "librdmacm1",
    fn rdma_create_event_channel() -> *mut EventChannel;
    fn rdma_destroy_event_channel(*mut EventChannel);
    fn rdma_get_cm_event(*mut EventChannel, *mut *mut CmEvent) -> c_int;
    fn rdma_ack_cm_event(*mut CmEvent) -> c_int;
    fn rdma_create_id(*mut EventChannel, *mut *mut CmId, usize, c_uint) -> c_int;
    fn rdma_destroy_id(*mut CmId) -> c_int;
    fn rdma_set_option(*mut CmId, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut CmId, *const sockaddr) -> c_int;
    fn rdma_listen(*mut CmId, c_int) -> c_int;
    fn rdma_resolve_addr(*mut CmId, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut CmId, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut CmId, *mut QueuePairAttributes, *mut c_int) -> c_int;
    fn rdma_connect(*mut CmId, *mut Offer) -> c_int;
    fn rdma_accept(*mut CmId, *mut Offer) -> c_int;
    fn rdma_reject(*mut CmId, *const u8, u8) -> c_int;
    fn rdma_establish(*mut CmId) -> c_int;
    fn rdma_notify(*mut CmId, c_uint) -> c_int;
    fn rdma_disconnect(*mut CmId) -> c_int;
}

pub struct Library {
    pub(super) verbs: Verbs,
    pub(super) cm: Cm,
}

impl Library {
    pub fn load() -> Result<&'static Self, VerbsError> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        let library = Self {
            verbs: Verbs::load()?,
            cm: Cm::load()?,
        };
        Ok(LOADED.get_or_init(|| library))
    }

    /// The devices that a provider library drives.
    pub fn device_names(&self) -> Vec<String> {
        let mut count = 0;
        // SAFETY: the call writes one integer.
        let list = unsafe { (self.verbs.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return Vec::new();
        }
        let name = |index| {
            // SAFETY: the list has `count` devices, whose names end in a zero and live until it is freed.
            let name =
                unsafe { CStr::from_ptr((self.verbs.ibv_get_device_name)(*list.add(index))) };
            name.to_string_lossy().into_owned()
        };
        let names = (0..count as usize).map(name).collect();
        // SAFETY: nothing of the list is used again.
        unsafe { (self.verbs.ibv_free_device_list)(list) };
        names
    }
}
