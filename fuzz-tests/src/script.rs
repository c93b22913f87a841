//! An input as a script: a setup, then steps in the byte form that frames have.

use std::time::Duration;

use rds_proto::codec::{DecodeError, Field, Reader, Writer};
use rds_proto::{field_enum, field_struct};

const MAX_STEPS: usize = 128;

/// Any bytes are a script: one that begins no step is passed over.
pub fn steps<S: Field>(bytes: &[u8]) -> impl Iterator<Item = S> {
    let mut reader = Reader::new(bytes);
    let steps = std::iter::from_fn(move || {
        while reader.left() > 0 {
            let mut ahead = reader.clone();
            if let Ok(step) = ahead.get() {
                reader = ahead;
                return Some(step);
            }
            reader.take_up_to(1);
        }
        None
    });
    steps.take(MAX_STEPS)
}

pub fn encode<F: Field>(fields: &[F]) -> Vec<u8> {
    let mut bytes = vec![0; fields.len() * F::BYTES];
    let mut writer = Writer::new(&mut bytes);
    fields.iter().for_each(|field| writer.put(field));
    let written = writer.written();
    bytes.truncate(written);
    bytes
}

/// Puts a step that `is_wanted`, made at random, at some place in the script of `input`.
///
/// Changing bytes mostly gives more honest steps, since those find new code most easily.
pub fn insert_step<S: Field>(input: &[u8], seed: u64, is_wanted: fn(&S) -> bool) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (setup, script) = input.split_at(input.len().min(1));
    let mut script = Vec::from_iter(steps::<S>(script));
    let step = loop {
        // Tags and flags are small.
        let mut byte = |_| {
            let limit = random.choice([2, 8, 40, 256, 256]).unwrap_or(1);
            random.u32(..limit) as u8
        };
        let bytes: [u8; 32] = std::array::from_fn(&mut byte);
        if let Some(step) = S::from_bytes(&bytes).ok().filter(is_wanted) {
            break step;
        }
    };
    script.insert(random.usize(..=script.len()), step);
    [setup, &encode(&script)].concat()
}

/// The item that a byte of the script names.
pub fn pick<T: Copy>(items: &[T], index: u8) -> T {
    items[usize::from(index) % items.len()]
}

/// From 1 µs to over an hour: it doubles every eighth code.
pub fn span(code: u8) -> Duration {
    Duration::from_nanos(((8 + u64::from(code % 8)) * 125) << (code / 8))
}

/// Codes for [`span`].
pub const MILLISECONDS_8: u8 = 104;
pub const SECONDS_2: u8 = 168;
pub const MINUTES_9: u8 = 232;

/// Bytes behind their length.
#[derive(Clone, Debug)]
pub struct Blob(pub Vec<u8>);

impl Blob {
    const MAX_BYTES: usize = 1023;
}

impl Field for Blob {
    const BYTES: usize = u16::BYTES + Self::MAX_BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&(self.0.len() as u16));
        writer.claim(self.0.len()).copy_from_slice(&self.0);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let len = usize::from(reader.get::<u16>()?) % (Self::MAX_BYTES + 1);
        Ok(Self(reader.take_up_to(len).to_vec()))
    }
}

field_enum! {
    /// What becomes of a number. Faults lie near its old value, near the ends, and at powers of two.
    #[derive(Clone, Copy, Debug)]
    pub enum Change as "change" {
        Set { value: u64 } = 0,
        Nudge { by: u8 } = 1,
        NearZero { by: u8 } = 2,
        FlipBit { bit: u8 } = 3,
        /// To the number at another place.
        Copy { from: u8 } = 4,
        /// The bytes end here, or grow by zeros to here.
        Resize = 5,
    }
}

field_struct! {
    /// A change to the big-endian number of 1, 2, 4 or 8 bytes at some place.
    #[derive(Clone, Copy, Debug)]
    pub struct Edit {
        pub at: u16,
        pub log_width: u8,
        pub change: Change,
    }
}

impl Edit {
    pub const NONE: Self = Self::nudge(0, 0);

    /// Adds to one byte.
    pub const fn nudge(at: u16, by: i8) -> Self {
        Self {
            at,
            log_width: 0,
            change: Change::Nudge { by: by as u8 },
        }
    }

    pub fn apply(self, bytes: &mut [u8]) {
        let width = (1 << (self.log_width % 4)).min(bytes.len());
        let places = bytes.len() - width + 1;
        let field = |at: usize| at % places..at % places + width;
        let read = |at| (bytes[field(at)].iter()).fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (at, signed) = (usize::from(self.at), |by: u8| i64::from(by as i8) as u64);
        let value = match self.change {
            Change::Set { value } => value,
            Change::Nudge { by } => read(at).wrapping_add(signed(by)),
            Change::NearZero { by } => signed(by),
            Change::FlipBit { bit } => read(at) ^ 1 << (bit % 64),
            Change::Copy { from } => read(from.into()),
            Change::Resize => return,
        };
        bytes[field(at)].copy_from_slice(&value.to_be_bytes()[8 - width..]);
    }

    /// For bytes whose length may change too.
    pub fn reshape(self, bytes: &mut Vec<u8>) {
        match self.change {
            Change::Resize => bytes.resize(self.at.into(), 0),
            _ => self.apply(bytes),
        }
    }
}
