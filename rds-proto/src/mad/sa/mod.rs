//! The subnet administrator's MADs. `docs/subnet-manager.md` says how they are used, and what has
//! been added to InfiniBand's records.

mod directory;
mod management;
mod message;

pub use directory::{JoinState, MemberRecord, NodeRecord, PathRecord, ServiceRecord};
pub use management::{
    ClassPortInfo, InformInfo, NoticeRecord, SmInfoRecord, SmState, Standing, Trap,
};
pub use message::{Assembler, FramingError, Method, SaMessage, Status};

use crate::codec::{DecodeError, Field, Writer};

/// The default partition, with full membership.
const P_KEY: u16 = 0xffff;

/// An attribute of the subnet administration class.
pub trait Record: Sized {
    const ATTRIBUTE: u16;
    /// The distance between records in a table: a multiple of 8, and at most 200.
    const STRIDE: usize;

    /// Writes into `STRIDE` zeros.
    fn emit(&self, bytes: &mut [u8]);

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError>;
}

fn set(bytes: &mut [u8], offset: usize, field: impl Field) {
    field.put(&mut Writer::new(&mut bytes[offset..]));
}

fn get<F: Field>(bytes: &[u8], offset: usize) -> Result<F, DecodeError> {
    F::from_bytes(bytes.get(offset..).unwrap_or_default())
}

fn invalid(what: &'static str, value: impl Into<u64>) -> DecodeError {
    let value = value.into();
    DecodeError::Invalid { what, value }
}
