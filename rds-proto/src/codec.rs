//! Fixed-size big-endian fields, from which session frames and ring records are built.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// Why bytes were refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a field of {needed} bytes starts {left} bytes before the end")]
    Truncated { needed: usize, left: usize },
    #[error("{value} is not a valid {what}")]
    Invalid { what: &'static str, value: u64 },
}

/// Takes fields from the front of a byte slice.
#[derive(Clone, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn left(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn get<F: Field>(&mut self) -> Result<F, DecodeError> {
        F::get(self)
    }

    /// Takes `limit` bytes, or as many as are left.
    #[inline]
    pub fn take_up_to(&mut self, limit: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(limit.min(self.0.len()));
        self.0 = rest;
        taken
    }

    #[inline]
    fn take_array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated {
            needed: N,
            left: self.0.len(),
        })?;
        self.0 = rest;
        Ok(*taken)
    }
}

/// Appends fields to a buffer whose room the caller has checked.
#[derive(Debug)]
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    written: usize,
}

impl<'a> Writer<'a> {
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, written: 0 }
    }

    pub fn written(&self) -> usize {
        self.written
    }

    pub fn room(&self) -> usize {
        self.buffer.len() - self.written
    }

    #[inline]
    pub fn put<F: Field>(&mut self, field: &F) {
        field.put(self);
    }

    /// Lends the next `len` bytes, for the caller to fill.
    #[inline]
    pub fn claim(&mut self, len: usize) -> &mut [u8] {
        let start = self.written;
        self.written += len;
        &mut self.buffer[start..self.written]
    }
}

/// A value with a byte form of bounded size.
pub trait Field: Sized {
    /// The size of the byte form; for an enum, of its largest variant.
    const BYTES: usize;

    fn put(&self, writer: &mut Writer<'_>);

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError>;

    /// The byte form, padded with zeros to `N` bytes.
    #[inline]
    fn to_bytes<const N: usize>(&self) -> [u8; N] {
        const { assert!(N >= Self::BYTES) };
        let mut bytes = [0; N];
        self.put(&mut Writer::new(&mut bytes));
        bytes
    }

    /// Reads the front of `bytes`, and ignores what follows.
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        Self::get(&mut Reader::new(bytes))
    }
}

macro_rules! integer_fields {
    ($($int:ty),*) => {$(
        impl Field for $int {
            const BYTES: usize = size_of::<$int>();

            #[inline]
            fn put(&self, writer: &mut Writer<'_>) {
                writer.claim(Self::BYTES).copy_from_slice(&self.to_be_bytes());
            }

            #[inline]
            fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
                reader.take_array().map(Self::from_be_bytes)
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, u64, u128);

impl<const N: usize> Field for [u8; N] {
    const BYTES: usize = N;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.claim(N).copy_from_slice(self);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.take_array()
    }
}

impl Field for bool {
    const BYTES: usize = 1;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&u8::from(*self));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match reader.get::<u8>()? {
            0 => Ok(false),
            1 => Ok(true),
            value => Err(DecodeError::Invalid {
                what: "flag",
                value: value.into(),
            }),
        }
    }
}

/// Sixteen bytes for any address, with IPv4 as `::ffff:a.b.c.d`.
#[inline]
pub fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// As its [`gid`].
impl Field for IpAddr {
    const BYTES: usize = 16;

    #[inline]
    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&u128::from_be_bytes(gid(*self)));
    }

    #[inline]
    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Ipv6Addr::from_bits(reader.get()?).to_canonical())
    }
}

/// All zeros are no address.
impl Field for Option<IpAddr> {
    const BYTES: usize = IpAddr::BYTES;

    #[inline]
    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.unwrap_or(Ipv6Addr::UNSPECIFIED.into()));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Some(reader.get()?).filter(|&addr| addr != Ipv6Addr::UNSPECIFIED))
    }
}

impl Field for SocketAddr {
    const BYTES: usize = IpAddr::BYTES + u16::BYTES;

    #[inline]
    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.ip());
        writer.put(&self.port());
    }

    #[inline]
    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self::new(reader.get()?, reader.get()?))
    }
}

/// Defines a struct whose byte form is its fields, in order.
#[macro_export]
macro_rules! field_struct {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $type,)*
        }

        impl $crate::codec::Field for $name {
            const BYTES: usize = 0 $(+ <$type as $crate::codec::Field>::BYTES)*;

            #[inline]
            fn put(&self, writer: &mut $crate::codec::Writer<'_>) {
                $(writer.put(&self.$field);)*
            }

            #[inline]
            fn get(
                reader: &mut $crate::codec::Reader<'_>,
            ) -> ::core::result::Result<Self, $crate::codec::DecodeError> {
                Ok(Self { $($field: reader.get()?,)* })
            }
        }
    };
}

/// Defines an enum whose byte form is a one-byte tag, then the variant's fields in order. `as` gives
/// the tag its name in errors.
#[macro_export]
macro_rules! field_enum {
    (
        $(#[$meta:meta])*
        $vis:vis enum $name:ident as $what:literal {
            $(
                $(#[$variant_meta:meta])*
                $variant:ident $({ $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? })?
                    = $tag:literal,
            )*
        }
    ) => {
        $(#[$meta])*
        $vis enum $name {
            $($(#[$variant_meta])* $variant $({ $($(#[$field_meta])* $field: $type),* })?,)*
        }

        impl $crate::codec::Field for $name {
            const BYTES: usize = 1 + $crate::codec::largest(&[
                $(0 $($(+ <$type as $crate::codec::Field>::BYTES)*)?),*
            ]);

            #[inline]
            fn put(&self, writer: &mut $crate::codec::Writer<'_>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        writer.put::<u8>(&$tag);
                        $($(writer.put($field);)*)?
                    })*
                }
            }

            #[inline]
            fn get(
                reader: &mut $crate::codec::Reader<'_>,
            ) -> ::core::result::Result<Self, $crate::codec::DecodeError> {
                match reader.get::<u8>()? {
                    $($tag => Ok(Self::$variant $({ $($field: reader.get()?),* })?),)*
                    tag => Err($crate::codec::DecodeError::Invalid {
                        what: $what,
                        value: tag.into(),
                    }),
                }
            }
        }
    };
}

#[doc(hidden)]
pub const fn largest(sizes: &[usize]) -> usize {
    match sizes {
        [] => 0,
        [first, rest @ ..] => {
            let rest = largest(rest);
            if *first > rest { *first } else { rest }
        }
    }
}
