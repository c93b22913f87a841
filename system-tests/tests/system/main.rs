//! The release binaries between network namespaces. The crate's documentation says how to run these.

mod delivery;
mod idle;
mod unprivileged;
mod wire;
