//! Framing on the Unix stream socket, and the only use of bincode.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of the local protocol: the first byte of every frame.
pub const VERSION: u8 = 1;

/// The largest body that a daemon reads.
pub const MAX_REQUEST_BYTES: usize = 4096;

/// The largest body that a client reads.
pub const MAX_REPLY_BYTES: usize = 32 << 20;

/// Bincode's limit counts decoded bytes, which varints make up to eight times the encoded ones.
const MAX_DECODED_BYTES: usize = 8 * MAX_REPLY_BYTES;

/// The whole frame that tells the other side to look at the rings. It is also a daemon's last word to
/// a client of another version, who needs only the first byte to name the daemon's.
pub const WAKE_FRAME: [u8; FrameHeader::BYTES] = FrameHeader {
    kind: FrameKind::Wake,
    body_bytes: 0,
}
.to_bytes();

/// Why a frame was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error(
        "the other side speaks local protocol version {theirs}, and this side version {VERSION}"
    )]
    Version { theirs: u8 },
    #[error("{0} is not a frame type")]
    Kind(u8),
    #[error("a frame of {bytes} bytes is over the limit of {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error("a message cannot be read: {0}")]
    Body(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// No body: look at the rings.
    Wake = 0,
    /// A `Request` or a `Reply`.
    Message = 1,
}

/// Version, kind, two zero bytes, and the body's length in four big-endian bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    pub kind: FrameKind,
    pub body_bytes: usize,
}

impl FrameHeader {
    pub const BYTES: usize = 8;

    /// Refuses a body over `limit` before any of it is read.
    pub fn parse(bytes: [u8; Self::BYTES], limit: usize) -> Result<Self, FrameError> {
        let [version, kind, _, _, length @ ..] = bytes;
        if version != VERSION {
            return Err(FrameError::Version { theirs: version });
        }
        let (kind, limit) = match kind {
            0 => (FrameKind::Wake, 0),
            1 => (FrameKind::Message, limit),
            other => return Err(FrameError::Kind(other)),
        };
        let body_bytes = u32::from_be_bytes(length) as usize;
        if body_bytes > limit {
            return Err(FrameError::TooLong {
                bytes: body_bytes,
                limit,
            });
        }
        Ok(Self { kind, body_bytes })
    }

    const fn to_bytes(self) -> [u8; Self::BYTES] {
        let [a, b, c, d] = (self.body_bytes as u32).to_be_bytes();
        [VERSION, self.kind as u8, 0, 0, a, b, c, d]
    }
}

/// Appends `message` to `out`, as a whole frame.
pub fn encode_frame(message: &impl Serialize, out: &mut Vec<u8>) {
    let body = bincode::serde::encode_to_vec(message, bincode::config::standard())
        .expect("our messages use nothing that bincode cannot write");
    out.extend(
        FrameHeader {
            kind: FrameKind::Message,
            body_bytes: body.len(),
        }
        .to_bytes(),
    );
    out.extend(body);
}

/// Reads the body of a `Message` frame.
pub fn decode_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, FrameError> {
    let config = bincode::config::standard().with_limit::<MAX_DECODED_BYTES>();
    match bincode::serde::decode_from_slice(body, config) {
        Ok((message, used)) if used == body.len() => Ok(message),
        Ok((_, used)) => Err(FrameError::Body(format!(
            "{} bytes follow it",
            body.len() - used
        ))),
        Err(error) => Err(FrameError::Body(error.to_string())),
    }
}
