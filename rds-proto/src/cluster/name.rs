//! The names that users give to services, groups and clusters.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::codec::{DecodeError, Field, Reader, Writer};
use crate::field_struct;

/// A service record's name field, which ends in a zero.
const FIELD_BYTES: usize = 64;

/// The name of a service, a group or a cluster: 1 to 63 ASCII letters, digits and `.-_/:+=`.
/// Letter case counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name([u8; FIELD_BYTES]);

/// Why a text is not a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// It has no characters.
    #[error("a name cannot be empty")]
    Empty,
    /// It has this many bytes.
    #[error("a name of {0} bytes is over the limit of 63")]
    TooLong(usize),
    /// It has this character.
    #[error("a name cannot hold {0:?}, only ASCII letters, digits and . - _ / : + =")]
    Character(char),
    /// It is an IPv6 address, and not one that a group may have.
    #[error("an MGID is an IPv6 multicast address that starts with ff0 or ff1")]
    NotAnMgid,
}

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        let text = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(text).unwrap_or_default()
    }

    /// The first bytes of its SHA-256.
    pub(super) fn digest(&self) -> u128 {
        u128::from_bytes(&Sha256::digest(self.as_str())).unwrap_or_default()
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_allowed = |c: &char| c.is_ascii_alphanumeric() || ".-_/:+=".contains(*c);
        match (text.len(), text.chars().find(|c| !is_allowed(c))) {
            (0, _) => Err(NameError::Empty),
            (_, Some(character)) => Err(NameError::Character(character)),
            (len @ FIELD_BYTES.., None) => Err(NameError::TooLong(len)),
            (len, None) => {
                let mut bytes = [0; FIELD_BYTES];
                bytes[..len].copy_from_slice(text.as_bytes());
                Ok(Self(bytes))
            }
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// Sixty-four bytes, padded with zeros. All zeros are no name.
impl Field for Option<Name> {
    const BYTES: usize = FIELD_BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.map_or([0; FIELD_BYTES], |name| name.0));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let unchecked = Name(reader.get()?);
        match unchecked.as_str().parse() {
            Ok(name) => Ok(Some(name)),
            Err(_) if unchecked.0[0] == 0 => Ok(None),
            Err(_) => Err(DecodeError::Invalid {
                what: "start of a name",
                value: unchecked.0[0].into(),
            }),
        }
    }
}

impl Field for Name {
    const BYTES: usize = FIELD_BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.0);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        reader.get::<Option<Self>>()?.ok_or(DecodeError::Invalid {
            what: "length of a name",
            value: 0,
        })
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

field_struct! {
    /// Stands for a cluster's name on the wire. It is no secret. The default, zero, is the cluster
    /// without a name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ClusterId {
        pub bits: u64,
    }
}

impl ClusterId {
    pub fn of(name: Name) -> Self {
        Self {
            bits: (name.digest() >> 64) as u64,
        }
    }
}
