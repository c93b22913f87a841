//! REQ and REP, which describe the two ends of a connection. Offsets count from the MAD header's end.
//!
//! Fields for RDMA reads, end-to-end contexts and an alternate path are sent as zero and not read.

use std::net::{IpAddr, Ipv6Addr};

use super::{MadError, TimeCode};
use crate::roce::{Bth, Psn, Qpn, field, put};

/// RoCE has no LIDs, and writes the permissive one.
pub(super) const PERMISSIVE_LID: [u8; 2] = [0xff; 2];
const PRIMARY_PATH_OFFSET: usize = 52;

pub(crate) fn gid_at(data: &[u8], offset: usize) -> IpAddr {
    Ipv6Addr::from(field::<16>(data, offset)).to_canonical()
}

pub(crate) fn put_gid(data: &mut [u8], offset: usize, address: IpAddr) {
    put(data, offset, &crate::codec::gid(address));
}

/// A path, seen from the requester. A GID is an IPv6 address, or an IPv4 address mapped into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmPath {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub ack_timeout: TimeCode,
}

impl CmPath {
    fn parse(path: &[u8]) -> Self {
        Self {
            local: gid_at(path, 4),
            remote: gid_at(path, 20),
            traffic_class: path[40],
            hop_limit: path[41],
            ack_timeout: TimeCode::from_high_bits(path[43]),
        }
    }

    fn emit(&self, path: &mut [u8]) {
        put(path, 0, &PERMISSIVE_LID);
        put(path, 2, &PERMISSIVE_LID);
        put_gid(path, 4, self.local);
        put_gid(path, 20, self.remote);
        path[40] = self.traffic_class;
        path[41] = self.hop_limit;
        path[43] = self.ack_timeout.to_high_bits();
    }
}

/// REQ: asks for an RC connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub service: u64,
    pub guid: u64,
    pub qpn: Qpn,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    pub remote_response_timeout: TimeCode,
    pub local_response_timeout: TimeCode,
    /// Three bits.
    pub retry_count: u8,
    /// Three bits.
    pub rnr_retry_count: u8,
    /// Four bits.
    pub max_cm_retries: u8,
    /// Four bits: 1 for 256 bytes of payload, up to 5 for 4,096.
    pub mtu_code: u8,
    pub path: CmPath,
    pub private_data: [u8; 92],
}

impl Request {
    pub(super) fn parse(data: &[u8]) -> Result<Self, MadError> {
        let transport_service = (data[43] >> 1) & 3;
        if transport_service != 0 {
            return Err(MadError::TransportService(transport_service));
        }
        Ok(Self {
            service: u64::from_be_bytes(field(data, 8)),
            guid: u64::from_be_bytes(field(data, 16)),
            qpn: Qpn::from_wire(field(data, 32)),
            remote_response_timeout: TimeCode::from_high_bits(data[43]),
            starting_psn: Psn::from_wire(field(data, 44)),
            local_response_timeout: TimeCode::from_high_bits(data[47]),
            retry_count: data[47] & 7,
            mtu_code: data[50] >> 4,
            rnr_retry_count: data[50] & 7,
            max_cm_retries: data[51] >> 4,
            path: CmPath::parse(&data[PRIMARY_PATH_OFFSET..]),
            private_data: field(data, 140),
        })
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        put(data, 8, &self.service.to_be_bytes());
        put(data, 16, &self.guid.to_be_bytes());
        put(data, 32, &self.qpn.to_wire());
        data[43] = self.remote_response_timeout.to_high_bits();
        put(data, 44, &self.starting_psn.to_wire());
        data[47] = self.local_response_timeout.to_high_bits() | self.retry_count & 7;
        put(data, 48, &Bth::PARTITION_KEY.to_be_bytes());
        data[50] = self.mtu_code << 4 | self.rnr_retry_count & 7;
        data[51] = self.max_cm_retries << 4;
        self.path.emit(&mut data[PRIMARY_PATH_OFFSET..]);
        put(data, 140, &self.private_data);
    }
}

/// REP: agrees to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    pub guid: u64,
    pub qpn: Qpn,
    /// The first PSN that the sender expects to *receive*.
    pub starting_psn: Psn,
    pub ack_delay: TimeCode,
    /// Three bits.
    pub rnr_retry_count: u8,
    pub private_data: [u8; 196],
}

impl Reply {
    pub(super) fn parse(data: &[u8]) -> Self {
        Self {
            qpn: Qpn::from_wire(field(data, 12)),
            starting_psn: Psn::from_wire(field(data, 20)),
            ack_delay: TimeCode::from_high_bits(data[26]),
            rnr_retry_count: data[27] >> 5,
            guid: u64::from_be_bytes(field(data, 28)),
            private_data: field(data, 36),
        }
    }

    pub(super) fn emit(&self, data: &mut [u8]) {
        put(data, 12, &self.qpn.to_wire());
        put(data, 20, &self.starting_psn.to_wire());
        data[26] = self.ack_delay.to_high_bits();
        data[27] = self.rnr_retry_count << 5;
        put(data, 28, &self.guid.to_be_bytes());
        put(data, 36, &self.private_data);
    }
}
