//! Opening an RC channel along a path, on any adapter.

use std::io;
use std::net::IpAddr;

use crate::limits::MIN_MTU;
use crate::{ChannelId, Endpoint, Hca, OpenError, PathInfo, Time};

/// Checks `path` and starts the handshake for `endpoint`, which ends in `Established` or `Closed`.
///
/// A path that cannot carry a channel gives [`OpenError::NoRoute`], with the flaw as its cause.
pub fn rds_open_rc_channel(
    hca: &mut impl Hca,
    now: Time,
    endpoint: &Endpoint,
    path: &PathInfo,
) -> Result<ChannelId, OpenError> {
    match flaw(path) {
        None => hca.connect(now, endpoint, path),
        Some(flaw) => Err(OpenError::NoRoute {
            remote: path.remote,
            cause: io::Error::new(io::ErrorKind::InvalidInput, flaw),
        }),
    }
}

pub(crate) fn is_one_host(address: IpAddr) -> bool {
    let is_broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || is_broadcast)
}

fn flaw(
    &PathInfo {
        local,
        remote,
        mtu,
        hop_limit,
        ..
    }: &PathInfo,
) -> Option<String> {
    if !is_one_host(remote) {
        Some("it is not the address of one host".into())
    } else if local.is_ipv4() != remote.is_ipv4() {
        Some(format!(
            "the local address {local} is of another IP version"
        ))
    } else if (mtu as usize) < MIN_MTU {
        Some(format!(
            "the path's MTU of {mtu} is below the minimum of {MIN_MTU}"
        ))
    } else if hop_limit == 0 {
        Some("the path's hop limit is 0".into())
    } else {
        None
    }
}
