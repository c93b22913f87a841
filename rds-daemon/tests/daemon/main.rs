//! `RdsSocket` against real daemons, on loopback addresses and as an ordinary user.

mod bad_clients;
mod bad_peers;
mod carriers;
mod cluster;
mod congestion;
mod datagrams;
mod descriptor;
mod directories;
mod events;
mod fates;
mod groups;
mod keyed_transports;
mod lifecycle;
mod linux;
mod linux_ib;
mod lost_state;
mod plain;
mod policy;
mod restart;
mod restart_under_load;
mod roce;
mod services;
mod sharing;
mod support;
mod tcp;
mod versions;
