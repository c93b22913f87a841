//! One request or response: a single MAD, or a table in RMPP segments.

use super::{Record, set};
use crate::codec::DecodeError;
use crate::mad::{MAD_BYTES, MadHeader};
use crate::roce::field;

const CLASS: u8 = 0x03;
const CLASS_VERSION: u8 = 2;
const DATA_OFFSET: usize = 56;
const DATA_BYTES: usize = MAD_BYTES - DATA_OFFSET;
/// RMPP's lengths count this much of each segment's headers.
const SA_HEADER_BYTES: usize = 20;

// Byte 26
const ACTIVE: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;
const NO_RESPONSE_TIME: u8 = 0x1f << 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method(pub u8);

impl Method {
    pub const GET: Self = Self(0x01);
    pub const SET: Self = Self(0x02);
    pub const REPORT: Self = Self(0x06);
    pub const GET_TABLE: Self = Self(0x12);
    pub const DELETE: Self = Self(0x15);
    pub const GET_RESPONSE: Self = Self(0x81);
    pub const REPORT_RESPONSE: Self = Self(0x86);
    pub const GET_TABLE_RESPONSE: Self = Self(0x92);

    /// The method that answers this one, unless it is itself a response.
    pub fn response(self) -> Option<Self> {
        match self {
            Self::SET => Some(Self::GET_RESPONSE),
            Self(method) => (method & 0x80 == 0).then_some(Self(method | 0x80)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

impl Status {
    pub const OK: Self = Self(0);
    pub const REDIRECT: Self = Self(0x0002);
    /// The method does not go with the attribute.
    pub const UNSUPPORTED: Self = Self(0x000c);
    pub const NO_RESOURCES: Self = Self(0x0100);
    pub const INVALID_REQUEST: Self = Self(0x0200);
    pub const NO_RECORDS: Self = Self(0x0300);
    pub const TOO_FEW_COMPONENTS: Self = Self(0x0600);
    pub const DENIED: Self = Self(0x0700);
}

impl From<DecodeError> for Status {
    fn from(_: DecodeError) -> Self {
        Self::INVALID_REQUEST
    }
}

/// A request or a response, of any length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaMessage {
    pub method: Method,
    pub status: Status,
    pub transaction: u64,
    pub attribute: u16,
    pub modifier: u32,
    /// Which fields of the record count: the component mask.
    pub mask: u64,
    is_table: bool,
    stride: usize,
    data: Vec<u8>,
}

impl SaMessage {
    /// A single MAD whose record is all zeros.
    pub fn blank(method: Method, attribute: u16) -> Self {
        Self {
            method,
            status: Status::OK,
            transaction: 0,
            attribute,
            modifier: 0,
            mask: 0,
            is_table: false,
            stride: 0,
            data: vec![0; DATA_BYTES],
        }
    }

    /// A single MAD.
    pub fn one<R: Record>(method: Method, record: &R) -> Self {
        let mut message = Self::blank(method, R::ATTRIBUTE);
        message.stride = R::STRIDE;
        record.emit(&mut message.data[..R::STRIDE]);
        message
    }

    /// Any number of records, in RMPP segments.
    pub fn table<R: Record>(method: Method, records: impl IntoIterator<Item = R>) -> Self {
        let mut data = Vec::new();
        for record in records {
            let start = data.len();
            data.resize(start + R::STRIDE, 0);
            record.emit(&mut data[start..]);
        }
        Self {
            is_table: true,
            stride: R::STRIDE,
            data,
            ..Self::blank(method, R::ATTRIBUTE)
        }
    }

    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }

    pub fn with_transaction(self, transaction: u64) -> Self {
        Self {
            transaction,
            ..self
        }
    }

    pub fn with_modifier(self, modifier: u32) -> Self {
        Self { modifier, ..self }
    }

    pub fn with_mask(self, mask: u64) -> Self {
        Self { mask, ..self }
    }

    /// The first record.
    pub fn record<R: Record>(&self) -> Result<R, DecodeError> {
        R::parse(&self.data)
    }

    /// Every record. A sender's longer stride is followed, so that records can grow.
    pub fn records<R: Record>(&self) -> Result<Vec<R>, DecodeError> {
        match self.is_table {
            true => self
                .data
                .chunks(self.stride.max(R::STRIDE))
                .map(R::parse)
                .collect(),
            false => Ok(vec![self.record()?]),
        }
    }

    /// Its MADs. Records straddle segments, and an empty table is one empty segment.
    pub fn mads(&self) -> impl Iterator<Item = [u8; MAD_BYTES]> {
        let count = self.data.len().div_ceil(DATA_BYTES).max(1);
        (1..=count).map(move |number| self.segment(number, count))
    }

    fn segment(&self, number: usize, count: usize) -> [u8; MAD_BYTES] {
        let mut mad = [0; MAD_BYTES];
        let header = MadHeader {
            class: CLASS,
            class_version: CLASS_VERSION,
            method: self.method.0,
            status: self.status.0,
            transaction: self.transaction,
            attribute: self.attribute,
            modifier: self.modifier,
        };
        header.emit(&mut mad);
        let part = self
            .data
            .chunks(DATA_BYTES)
            .nth(number - 1)
            .unwrap_or_default();
        if self.is_table {
            let (place, length) = match (number == 1, number == count) {
                (true, true) => (FIRST | LAST, SA_HEADER_BYTES + part.len()),
                (true, false) => (FIRST, count * SA_HEADER_BYTES + self.data.len()),
                (false, true) => (LAST, SA_HEADER_BYTES + part.len()),
                (false, false) => (0, 0),
            };
            // Version 1, type DATA.
            set(&mut mad, 24, [1, 1, NO_RESPONSE_TIME | place | ACTIVE]);
            set(&mut mad, 28, number as u32);
            set(&mut mad, 32, length as u32);
        }
        set(&mut mad, 44, (self.stride / 8) as u16);
        set(&mut mad, 48, self.mask);
        mad[DATA_OFFSET..][..part.len()].copy_from_slice(part);
        mad
    }
}

/// Why a stream of MADs cannot be followed any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FramingError {
    #[error("a MAD is not of the subnet administration class, version 2")]
    Class,
    #[error("RMPP segment {0} is out of turn")]
    Segment(u32),
    #[error("a last RMPP segment cannot have a length of {0}")]
    Length(u32),
    #[error("a table is over the limit of {0} bytes")]
    TooLong(usize),
}

/// Makes messages of the MADs from one ordered, reliable channel. Tables come one at a time, and
/// single MADs may pass between their segments.
#[derive(Debug)]
pub struct Assembler {
    limit_bytes: usize,
    table: Option<SaMessage>,
}

impl Assembler {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes,
            table: None,
        }
    }

    /// Returns the message that `mad` completes.
    pub fn push(&mut self, mad: &[u8; MAD_BYTES]) -> Result<Option<SaMessage>, FramingError> {
        let header = MadHeader::parse(mad)
            .ok()
            .filter(|header| (header.class, header.class_version) == (CLASS, CLASS_VERSION))
            .ok_or(FramingError::Class)?;
        let flags = mad[26];
        let start = |data| SaMessage {
            method: Method(header.method),
            status: Status(header.status),
            transaction: header.transaction,
            attribute: header.attribute,
            modifier: header.modifier,
            mask: u64::from_be_bytes(field(mad, 48)),
            is_table: flags & ACTIVE != 0,
            stride: 8 * usize::from(u16::from_be_bytes(field(mad, 44))),
            data,
        };
        let mut part = &mad[DATA_OFFSET..];
        if flags & ACTIVE == 0 {
            return Ok(Some(start(part.to_vec())));
        }

        let number = u32::from_be_bytes(field(mad, 28));
        let mut table = self.table.take().unwrap_or_else(|| start(Vec::new()));
        let is_next = number as usize == table.data.len() / DATA_BYTES + 1;
        if !is_next || (flags & FIRST != 0) != (number == 1) {
            return Err(FramingError::Segment(number));
        }
        if flags & LAST != 0 {
            let length = u32::from_be_bytes(field(mad, 32));
            part = (length as usize)
                .checked_sub(SA_HEADER_BYTES)
                .and_then(|bytes| part.get(..bytes))
                .ok_or(FramingError::Length(length))?;
        }
        if table.data.len() + part.len() > self.limit_bytes {
            return Err(FramingError::TooLong(self.limit_bytes));
        }
        table.data.extend_from_slice(part);
        self.table = Some(table);
        Ok(self.table.take_if(|_| flags & LAST != 0))
    }
}
