//! How the adapters use the cluster key. The primitives are `ring`'s, and the handshake is `snow`'s.
//! `docs/encryption.md` describes the whole.

mod cookie;
mod entropy;
mod handshake;
mod key;
mod replay;
mod traffic;

use ring::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use ring::hkdf::{HKDF_SHA256, KeyType, Prk};

pub(crate) use self::cookie::Cookies;
pub use self::entropy::Entropy;
pub(crate) use self::handshake::{Caller, ChannelKeys, HandshakeMessage, answer};
pub use self::key::{Key, KeyFault, KeyId, Keyring};
pub(crate) use self::replay::{ReplayWindow, SeenSalts};
pub(crate) use self::traffic::{Opener, Sealer};

type Secret = [u8; 32];

struct Length(usize);

impl KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

/// HKDF-Expand. Each use has a label of its own, which is no prefix of another.
fn derive<const N: usize>(secret: &Secret, label: &str, context: &[u8]) -> [u8; N] {
    const { assert!(N <= 255 * 32) };
    let mut derived = [0; N];
    Prk::new_less_safe(HKDF_SHA256, secret)
        .expand(&[b"rds 1 ", label.as_bytes(), context], Length(N))
        .and_then(|output| output.fill(&mut derived))
        .expect("the length is within HKDF's limit");
    derived
}

fn cipher(key: &Secret) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes 32 bytes"))
}
