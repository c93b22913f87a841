//! Why the adapter could not be opened.

use std::io;
use std::net::IpAddr;

use crate::RDMA_MESSAGE_BYTES;
use crate::limits::{VERBS_RECEIVE_BUFFERS, VERBS_SEND_BUFFERS};

const REGISTERED_MIB: usize =
    ((VERBS_SEND_BUFFERS + VERBS_RECEIVE_BUFFERS) * RDMA_MESSAGE_BYTES) >> 20;

/// What [`VerbsHca::open`](crate::VerbsHca::open) found missing.
#[derive(Debug, thiserror::Error)]
pub enum VerbsError {
    #[error("the library {file} (in Debian: {packages}) cannot be loaded: {cause}")]
    NoLibrary {
        file: &'static str,
        packages: &'static str,
        cause: String,
    },
    #[error("this host has no RDMA device")]
    NoDevice,
    /// The kernel has these devices, and libibverbs lists none.
    #[error("libibverbs cannot use this host's RDMA devices ({})", .devices.join(", "))]
    NoProvider { devices: Vec<String> },
    #[error("cannot open the RDMA connection manager, /dev/infiniband/rdma_cm: {cause}")]
    NoConnectionManager { cause: io::Error },
    #[error("none of this host's RDMA devices ({}) has the address {address}: {cause}", .devices.join(", "))]
    NoDeviceForAddress {
        address: IpAddr,
        devices: Vec<String>,
        cause: io::Error,
    },
    #[error("the RDMA port {port} of {address} is in use")]
    PortInUse { address: IpAddr, port: u16 },
    #[error(
        "cannot register {REGISTERED_MIB} MiB of memory, which RLIMIT_MEMLOCK must allow: {cause}"
    )]
    Memory { cause: io::Error },
    #[error("cannot {action}: {cause}")]
    Device {
        action: &'static str,
        cause: io::Error,
    },
}
