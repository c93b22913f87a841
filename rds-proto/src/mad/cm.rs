//! The connection manager's messages. Offsets count from the MAD header's end.

use super::{
    Cookie, LoadPath, LookupReply, LookupRequest, MAD_BYTES, MadError, MadHeader, PathResponse,
    Reply, Request, TimeCode,
};
use crate::roce::{Qpn, field, put};

const CLASS: u8 = 0x07;
const METHOD_SEND: u8 = 0x03;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;
const LAP: u16 = 0x19;
const APR: u16 = 0x1a;

/// Bytes 8 to 11 of an MRA that is a challenge: about no REQ or REP, with no wait, and a mark.
const CHALLENGE: [u8; 4] = [0x80, 0, b'C', b'K'];

/// A CM message. "Local" and "remote" are from its sender's side, and an ID of 0 is not yet known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmMessage {
    /// Parsing accepts any, so that a mismatch can be answered.
    pub class_version: u8,
    pub transaction: u64,
    pub local_id: u32,
    /// A REQ, a SIDR_REQ and a SIDR_REP have none.
    pub remote_id: u32,
    pub body: CmBody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmBody {
    /// REQ.
    Request(Request),
    /// MRA: the message arrived, and its answer may take this long.
    Wait { subject: Subject, timeout: TimeCode },
    /// An MRA of `udp` mode: the REQ or SIDR_REQ must come again, with this cookie.
    Challenge { cookie: Cookie },
    /// REJ.
    Reject(Rejection),
    /// REP.
    Reply(Reply),
    /// RTU.
    ReadyToUse,
    /// DREQ, naming the *receiver's* queue pair.
    DisconnectRequest { qpn: Qpn },
    /// DREP.
    DisconnectReply,
    /// SIDR_REQ.
    Lookup(LookupRequest),
    /// SIDR_REP.
    LookupReply(LookupReply),
    /// LAP.
    LoadPath(LoadPath),
    /// APR.
    PathResponse(PathResponse),
}

impl CmMessage {
    pub const CLASS_VERSION: u8 = 2;

    pub fn parse(mad: &[u8; MAD_BYTES]) -> Result<Self, MadError> {
        let header = MadHeader::parse(mad)?;
        if header.class != CLASS {
            return Err(MadError::Class(header.class));
        }
        if header.method != METHOD_SEND {
            return Err(MadError::Method(header.method));
        }
        let data = &mad[MadHeader::BYTES..];
        let body = match header.attribute {
            REQ => CmBody::Request(Request::parse(data)?),
            MRA if data[8..12] == CHALLENGE => CmBody::Challenge {
                cookie: field(data, 12),
            },
            MRA => CmBody::Wait {
                subject: Subject::parse(data[8])?,
                timeout: TimeCode::from_high_bits(data[9]),
            },
            REJ => CmBody::Reject(Rejection::parse(data)?),
            REP => CmBody::Reply(Reply::parse(data)),
            RTU => CmBody::ReadyToUse,
            DREQ => CmBody::DisconnectRequest {
                qpn: Qpn::from_wire(field(data, 8)),
            },
            DREP => CmBody::DisconnectReply,
            SIDR_REQ => CmBody::Lookup(LookupRequest::parse(data)),
            SIDR_REP => CmBody::LookupReply(LookupReply::parse(data)),
            LAP => CmBody::LoadPath(LoadPath::parse(data)),
            APR => CmBody::PathResponse(PathResponse::parse(data)),
            other => return Err(MadError::Attribute(other)),
        };
        Ok(Self {
            class_version: header.class_version,
            transaction: header.transaction,
            local_id: u32::from_be_bytes(field(data, 0)),
            remote_id: match body {
                CmBody::Request(_) | CmBody::Lookup(_) | CmBody::LookupReply(_) => 0,
                _ => u32::from_be_bytes(field(data, 4)),
            },
            body,
        })
    }

    pub fn to_bytes(&self) -> [u8; MAD_BYTES] {
        let mut mad = [0; MAD_BYTES];
        let mut status = 0;
        let data = &mut mad[MadHeader::BYTES..];
        put(data, 0, &self.local_id.to_be_bytes());
        put(data, 4, &self.remote_id.to_be_bytes());
        let attribute = match &self.body {
            CmBody::Request(request) => {
                request.emit(data);
                REQ
            }
            CmBody::Wait { subject, timeout } => {
                put(data, 8, &[subject.to_high_bits(), timeout.to_high_bits()]);
                MRA
            }
            CmBody::Challenge { cookie } => {
                put(data, 8, &CHALLENGE);
                put(data, 12, cookie);
                MRA
            }
            CmBody::Reject(rejection) => {
                if rejection.reason == RejectReason::CLASS_VERSION {
                    status = MadHeader::STATUS_BAD_VERSION;
                }
                rejection.emit(data);
                REJ
            }
            CmBody::Reply(reply) => {
                reply.emit(data);
                REP
            }
            CmBody::ReadyToUse => RTU,
            CmBody::DisconnectRequest { qpn } => {
                put(data, 8, &qpn.to_wire());
                DREQ
            }
            CmBody::DisconnectReply => DREP,
            CmBody::Lookup(request) => {
                request.emit(data);
                SIDR_REQ
            }
            CmBody::LookupReply(reply) => {
                reply.emit(data);
                SIDR_REP
            }
            CmBody::LoadPath(load) => {
                load.emit(data);
                LAP
            }
            CmBody::PathResponse(response) => {
                response.emit(data);
                APR
            }
        };
        let header = MadHeader {
            class: CLASS,
            class_version: self.class_version,
            method: METHOD_SEND,
            status,
            transaction: self.transaction,
            attribute,
            modifier: 0,
        };
        header.emit(&mut mad);
        mad
    }
}

/// The message that an MRA or a REJ is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Request = 0,
    Reply = 1,
    Other = 2,
}

impl Subject {
    fn parse(byte: u8) -> Result<Self, MadError> {
        match byte >> 6 {
            0 => Ok(Self::Request),
            1 => Ok(Self::Reply),
            2 => Ok(Self::Other),
            _ => Err(MadError::Subject),
        }
    }

    fn to_high_bits(self) -> u8 {
        (self as u8) << 6
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub u16);

impl RejectReason {
    pub const NO_RESOURCES: Self = Self(3);
    /// The sender gave up. The information is its GUID.
    pub const TIMEOUT: Self = Self(4);
    /// In `udp` mode, the information is the sender's transport version.
    pub const UNSUPPORTED: Self = Self(5);
    pub const INVALID_COMMUNICATION_ID: Self = Self(6);
    pub const INVALID_SERVICE_ID: Self = Self(8);
    pub const STALE_CONNECTION: Self = Self(10);
    /// The information is a GID that would do.
    pub const INVALID_GID: Self = Self(12);
    pub const INVALID_MTU: Self = Self(26);
    pub const CONSUMER: Self = Self(28);
    /// The information is the sender's class version.
    pub const CLASS_VERSION: Self = Self(31);

    // `udp` mode's own, for a caller whose keys do not suit.
    pub const KEY_REQUIRED: Self = Self(0x8001);
    pub const KEY_UNKNOWN: Self = Self(0x8002);
    pub const KEY_ABSENT: Self = Self(0x8003);
    pub const OTHER_HOST: Self = Self(0x8004);
}

/// REJ: refuses or abandons a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub subject: Subject,
    pub reason: RejectReason,
    information: [u8; 72],
    information_bytes: u8,
    pub private_data: [u8; 148],
}

impl Rejection {
    /// # Panics
    /// If `information` is longer than 72 bytes.
    pub fn new(subject: Subject, reason: RejectReason, information: &[u8]) -> Self {
        let mut rejection = Self {
            subject,
            reason,
            information: [0; 72],
            information_bytes: information.len() as u8,
            private_data: [0; 148],
        };
        put(&mut rejection.information, 0, information);
        rejection
    }

    /// The additional reject information, whose meaning depends on the reason.
    pub fn information(&self) -> &[u8] {
        &self.information[..self.information_bytes.into()]
    }

    fn parse(data: &[u8]) -> Result<Self, MadError> {
        let length = data[9] >> 1;
        let information = data[12..84].get(..length.into());
        let information = information.ok_or(MadError::RejectInformation(length))?;
        let reason = RejectReason(u16::from_be_bytes(field(data, 10)));
        Ok(Self {
            private_data: field(data, 84),
            ..Self::new(Subject::parse(data[8])?, reason, information)
        })
    }

    fn emit(&self, data: &mut [u8]) {
        data[8] = self.subject.to_high_bits();
        data[9] = self.information_bytes << 1;
        put(data, 10, &self.reason.0.to_be_bytes());
        put(data, 12, &self.information);
        put(data, 84, &self.private_data);
    }
}
