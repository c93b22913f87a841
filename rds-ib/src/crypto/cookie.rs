//! Cookies: by returning one, a caller shows that it is there now, and the callee keeps nothing.

use std::fmt;
use std::net::SocketAddr;

use rds_proto::codec::gid;
use rds_proto::mad::{CmMessage, Cookie, NO_COOKIE};
use subtle::ConstantTimeEq;

use super::{Entropy, Secret, derive};
use crate::Time;
use crate::limits::{COOKIE_EPOCH, COOKIE_EPOCHS};

pub struct Cookies(Secret);

fn epoch(now: Time) -> u64 {
    now.as_nanos() / COOKIE_EPOCH.as_nanos() as u64
}

impl Cookies {
    pub fn new(entropy: &mut Entropy) -> Self {
        Self(entropy.draw())
    }

    /// For this request, from this address.
    pub fn issue(&self, now: Time, from: SocketAddr, request: &CmMessage) -> Cookie {
        self.of_epoch(epoch(now), from, request)
    }

    pub fn is_fresh(
        &self,
        now: Time,
        from: SocketAddr,
        request: &CmMessage,
        cookie: &Cookie,
    ) -> bool {
        let mut epochs = (0..COOKIE_EPOCHS).filter_map(|age| epoch(now).checked_sub(age));
        *cookie != NO_COOKIE
            && epochs.any(|epoch| self.of_epoch(epoch, from, request).ct_eq(cookie).into())
    }

    fn of_epoch(&self, epoch: u64, from: SocketAddr, request: &CmMessage) -> Cookie {
        let mut context = [0; 38];
        context[..8].copy_from_slice(&epoch.to_be_bytes());
        context[8..24].copy_from_slice(&gid(from.ip()));
        context[24..26].copy_from_slice(&from.port().to_be_bytes());
        context[26..34].copy_from_slice(&request.transaction.to_be_bytes());
        context[34..].copy_from_slice(&request.local_id.to_be_bytes());
        derive(&self.0, "cookie", &context)
    }
}

impl fmt::Debug for Cookies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cookies").finish_non_exhaustive()
    }
}
