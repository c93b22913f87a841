//! The cluster key, and what it protects directly: management datagrams and resets.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rds_proto::codec::gid;
use rds_proto::roce::{Envelope, TAG_BYTES};
use ring::aead::{Aad, LessSafeKey, NONCE_LEN, Nonce};
use subtle::ConstantTimeEq;

use super::{Secret, cipher, derive};

/// A key's fingerprint, which is no secret. It is shown as eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u32);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// Why keys keep two hosts apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyFault {
    #[error("the peer requires a cluster key, and this host has none: give it --key-file")]
    Required,
    #[error("wrong key: the peer has none of this host's cluster keys")]
    Unknown,
    #[error("the peer has no cluster key, and this host requires one: give the peer --key-file")]
    Absent,
    #[error("its cluster key was removed")]
    Removed,
    #[error(
        "a host of another address answers there: with a key, a peer's address cannot be translated"
    )]
    OtherHost,
}

/// One cluster key.
#[derive(Clone)]
pub struct Key {
    id: KeyId,
    secret: Secret,
}

/// An envelope's key is used once, so its nonce can be fixed.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}

impl Key {
    pub const BYTES: usize = size_of::<Secret>();

    /// `secret` must be random: it is not stretched as a password would be.
    pub fn new(secret: [u8; Self::BYTES]) -> Self {
        let id = KeyId(u32::from_be_bytes(derive(&secret, "fingerprint", &[])));
        Self { id, secret }
    }

    pub fn id(&self) -> KeyId {
        self.id
    }

    pub(super) fn handshake_key(&self) -> Secret {
        derive(&self.secret, "handshake", &[])
    }

    fn envelope_cipher(&self, envelope: &Envelope<'_>) -> LessSafeKey {
        cipher(&derive(&self.secret, "envelope", &envelope.label.salt))
    }

    pub(crate) fn seal(&self, envelope: Envelope<'_>) {
        let cipher = self.envelope_cipher(&envelope);
        let (letter, room) = envelope.body.split_at_mut(envelope.body.len() - TAG_BYTES);
        let tag =
            cipher.seal_in_place_separate_tag(only_nonce(), Aad::from(envelope.header), letter);
        room.copy_from_slice(tag.expect("a letter is short").as_ref());
    }

    /// Returns whether it is genuine. If not, its body is spoilt.
    pub(crate) fn open(&self, envelope: &mut Envelope<'_>) -> bool {
        (self.envelope_cipher(envelope))
            .open_in_place(only_nonce(), Aad::from(envelope.header), envelope.body)
            .is_ok()
    }

    /// It covers the issuer, or any host of the cluster could be made to reset another's channel.
    pub(crate) fn reset_tag(&self, issuer: IpAddr, text: &[u8]) -> [u8; TAG_BYTES] {
        derive(&derive(&self.secret, "reset", &gid(issuer)), "tag", text)
    }

    /// For the first message on a TCP connection.
    pub(crate) fn call_tag(&self, call: &[u8]) -> [u8; TAG_BYTES] {
        derive(&self.secret, "tcp call", call)
    }

    pub(crate) fn verifies_call(&self, call: &[u8], tag: &[u8; TAG_BYTES]) -> bool {
        self.call_tag(call).ct_eq(tag).into()
    }

    pub(crate) fn verifies_reset(
        &self,
        issuer: IpAddr,
        text: &[u8],
        tags: &[[u8; TAG_BYTES]],
    ) -> bool {
        let wanted = self.reset_tag(issuer, text);
        tags.iter().any(|tag| tag.ct_eq(&wanted).into())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.id)
    }
}

/// The keys that are valid now, cheap to clone: one, or two during a rotation.
#[derive(Clone, Debug)]
pub struct Keyring(Arc<[Key]>);

impl Keyring {
    /// Calls are made with `preferred` first. `other` is left out if it has the same fingerprint.
    pub fn new(preferred: Key, other: Option<Key>) -> Self {
        let other = other.filter(|other| other.id != preferred.id);
        Self([preferred].into_iter().chain(other).collect())
    }

    /// The preferred one first.
    pub fn keys(&self) -> &[Key] {
        &self.0
    }

    pub(crate) fn get(&self, id: KeyId) -> Option<&Key> {
        self.0.iter().find(|key| key.id == id)
    }
}

/// The fingerprints, for an operator to compare.
impl fmt::Display for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0[0].id)?;
        self.0[1..]
            .iter()
            .try_for_each(|key| write!(f, " and {}", key.id))
    }
}
