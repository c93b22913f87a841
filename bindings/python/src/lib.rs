//! `rds._native`: the calls that the Python package stands on. `python/rds/_native.pyi` has their
//! types.

mod destination;
mod errors;
mod handle;
mod socket;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::socket::{Call, Core};

    #[pymodule_export]
    const MAX_DATAGRAM: usize = rds_sock::MAX_DATAGRAM_BYTES;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
