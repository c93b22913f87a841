//! A trial: one short-lived channel that shows whether a session would work, and touches none.

use super::VERSION;
use crate::cluster::ClusterId;
use crate::codec::Field;
use crate::field_struct;

/// It stands where a session's request has its role.
const TRIAL_ROLE: u8 = 3;

field_struct! {
    /// Laid out as a [`SessionRequest`](super::SessionRequest), so that any version can turn it down.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TrialRequest {
        newest_version: u8,
        oldest_version: u8,
        role: u8,
        unused: u64,
        pub cluster: ClusterId,
    }
}

impl TrialRequest {
    pub fn new(cluster: ClusterId) -> Self {
        Self {
            newest_version: VERSION,
            oldest_version: VERSION,
            role: TRIAL_ROLE,
            unused: 0,
            cluster,
        }
    }

    /// The request in `private_data`, if it is for a trial in a version that this host speaks.
    pub fn recognise(private_data: &[u8]) -> Option<Self> {
        Self::from_bytes(private_data).ok().filter(|request| {
            (request.oldest_version..=request.newest_version).contains(&VERSION)
                && request.role == TRIAL_ROLE
        })
    }
}

field_struct! {
    /// The caller's message. The next waits for this one's answer.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TrialQuestion {
        /// The size of an MTU probe to send back, besides one as large as the route allows; or zero.
        pub probe_mtu: u32,
        /// Zeros follow, up to a whole message, and must follow the answer too.
        pub padded: bool,
    }
}

field_struct! {
    /// Both are sizes of IP packets, and zero on a carrier that has no MTU probes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TrialAnswer {
        pub largest_received: u32,
        pub route_mtu: u32,
    }
}
