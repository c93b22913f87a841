//! The soft HCA through its public interface: in virtual time, and on loopback.

mod congestion;
mod delivery;
mod handshake;
mod host;
mod keyed;
mod lookup;
mod migration;
mod mtu;
mod network;
mod ports;
mod udp;
