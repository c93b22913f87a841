//! The adapters on real sockets, on loopback: what all must do, and what is particular to TCP.

mod conformance;
mod framed;
mod host;
mod keyed_tcp;
mod raw;
mod relay;
mod routing;
mod rules;
mod tcp_limits;
mod unauthenticated;
mod verbs;
mod verbs_allocations;
mod verbs_layout;
