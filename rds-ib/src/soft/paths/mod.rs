//! The paths to other nodes: which there are, and what is known of each.

mod cache;
mod pairing;
mod reduced;

use std::net::SocketAddr;

pub use self::cache::{PathCache, usable_ports};
pub use self::reduced::ReducedPaths;
use crate::tap::Leg;
use crate::{Route, Routes};

/// From one of this node's ports to one of another's.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Way {
    pub port: u8,
    pub remote: SocketAddr,
}

/// Compares what routes a packet: not an IPv6 flow label or scope.
impl PartialEq for Way {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.port == other.port
            && self.remote.ip() == other.remote.ip()
            && self.remote.port() == other.remote.port()
    }
}

/// A way, and what the host's routes say of it.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub way: Way,
    pub route: Option<Route>,
}

impl Way {
    #[inline]
    pub fn of(arrival: &crate::Arrival<'_>) -> Self {
        Self {
            port: arrival.port,
            remote: arrival.from,
        }
    }

    #[inline]
    pub fn outward(self, ecn_capable: bool) -> Leg {
        Leg::to(self.port, self.remote, ecn_capable)
    }
}

impl Path {
    pub fn look_up(way: Way, routes: &dyn Routes) -> Self {
        Self {
            way,
            route: routes.route(way.port, way.remote).ok(),
        }
    }

    /// 0 if there is no route.
    pub fn mtu(&self) -> u32 {
        self.route.map_or(0, |route| route.mtu)
    }
}
