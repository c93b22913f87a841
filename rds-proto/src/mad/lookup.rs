//! SIDR_REQ and SIDR_REP, which ask one host about a service. Offsets count from the MAD header's
//! end. The request ID is the message's local ID, in both.

use crate::roce::{Bth, Qpn, field, put};

/// SIDR_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupRequest {
    pub service: u64,
    pub private_data: [u8; 216],
}

impl LookupRequest {
    pub(super) fn parse(data: &[u8]) -> Self {
        Self {
            service: u64::from_be_bytes(field(data, 8)),
            private_data: field(data, 16),
        }
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        put(data, 4, &Bth::PARTITION_KEY.to_be_bytes());
        put(data, 8, &self.service.to_be_bytes());
        put(data, 16, &self.private_data);
    }
}

/// What became of a SIDR_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupStatus(pub u8);

impl LookupStatus {
    pub const VALID: Self = Self(0);
    pub const UNSUPPORTED: Self = Self(1);
    pub const UNSUPPORTED_VERSION: Self = Self(5);
}

/// SIDR_REP. Its additional information is sent empty, and not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupReply {
    pub status: LookupStatus,
    pub qpn: Qpn,
    pub service: u64,
    pub q_key: u32,
    pub private_data: [u8; 136],
}

impl LookupReply {
    pub(super) fn parse(data: &[u8]) -> Self {
        Self {
            status: LookupStatus(data[4]),
            qpn: Qpn::from_wire(field(data, 8)),
            service: u64::from_be_bytes(field(data, 12)),
            q_key: u32::from_be_bytes(field(data, 20)),
            private_data: field(data, 96),
        }
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        data[4] = self.status.0;
        put(data, 8, &self.qpn.to_wire());
        put(data, 12, &self.service.to_be_bytes());
        put(data, 20, &self.q_key.to_be_bytes());
        put(data, 96, &self.private_data);
    }
}
