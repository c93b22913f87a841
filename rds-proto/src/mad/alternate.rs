//! LAP and APR, which load a channel's alternate path. Offsets count from the MAD header's end.

use super::request::{PERMISSIVE_LID, gid_at, put_gid};
use super::{CmPath, TimeCode};
use crate::roce::{Qpn, field, put};

/// LAP: asks the passive side to load an alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadPath {
    /// The *receiver's* queue pair.
    pub qpn: Qpn,
    pub response_timeout: TimeCode,
    pub path: CmPath,
    pub private_data: [u8; 168],
}

impl LoadPath {
    pub(super) fn parse(data: &[u8]) -> Self {
        Self {
            qpn: Qpn::from_wire(field(data, 12)),
            response_timeout: TimeCode::from_high_bits(data[15]),
            path: CmPath {
                local: gid_at(data, 24),
                remote: gid_at(data, 40),
                traffic_class: data[59],
                hop_limit: data[60],
                ack_timeout: TimeCode::from_high_bits(data[63]),
            },
            private_data: field(data, 64),
        }
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        put(data, 12, &self.qpn.to_wire());
        data[15] = self.response_timeout.to_high_bits();
        put(data, 20, &PERMISSIVE_LID);
        put(data, 22, &PERMISSIVE_LID);
        put_gid(data, 24, self.path.local);
        put_gid(data, 40, self.path.remote);
        data[59] = self.path.traffic_class;
        data[60] = self.path.hop_limit;
        data[63] = self.path.ack_timeout.to_high_bits();
        put(data, 64, &self.private_data);
    }
}

/// What became of a LAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathStatus(pub u8);

impl PathStatus {
    pub const LOADED: Self = Self(0);
    pub const INVALID_COMMUNICATION_ID: Self = Self(1);
    pub const REJECTED: Self = Self(3);
    pub const SAME_AS_CURRENT: Self = Self(5);
    pub const INVALID_QPN: Self = Self(6);
    pub const INVALID_GID: Self = Self(8);
}

/// APR: answers a LAP. Its additional information is sent empty, and not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathResponse {
    pub status: PathStatus,
    pub private_data: [u8; 148],
}

impl PathResponse {
    pub(super) fn parse(data: &[u8]) -> Self {
        Self {
            status: PathStatus(data[9]),
            private_data: field(data, 84),
        }
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        data[9] = self.status.0;
        put(data, 84, &self.private_data);
    }
}
