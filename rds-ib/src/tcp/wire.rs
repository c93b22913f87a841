//! The bytes of the `tcp` transport: a preamble each way, then frames. See `docs/tcp.md`.

use crate::limits::TCP_MESSAGE_BYTES;
use crate::{KeyFault, LookupData, PrivateData, ServiceId};

pub const VERSION: u8 = 1;
pub const PREAMBLE: [u8; 4] = [VERSION, b'R', b'D', b'S'];
/// Of a host that has a cluster key. The bytes that follow it are in `handshake` and `sealed`.
pub const KEYED_PREAMBLE: [u8; 4] = [VERSION, b'R', b'D', b'K'];
pub const HEADER_BYTES: usize = 8;

const MESSAGE: u8 = 1;
const REQUEST: u8 = 2;
const ACCEPT: u8 = 3;
const CONFIRM: u8 = 4;
const DEFER: u8 = 5;
const REJECT: u8 = 6;
const REFUSE: u8 = 7;
const LOOKUP: u8 = 8;
const ANSWER: u8 = 9;
const CLOSE: u8 = 10;

/// An answer's queue pair number when the service is not there.
const NO_QPN: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message(&'a [u8]),
    Request(ServiceId, &'a PrivateData),
    Accept,
    Confirm,
    Defer {
        millis: u32,
    },
    Reject(&'a PrivateData),
    Refuse {
        reason: u16,
    },
    Lookup(ServiceId, &'a LookupData),
    Answer(Option<u32>, &'a LookupData),
    /// Only under a key, where the connection's own end could be anyone's doing.
    Close,
}

impl Frame<'_> {
    /// Returns its kind.
    pub fn append_body(self, out: &mut Vec<u8>) -> u8 {
        let (kind, first, second): (u8, &[u8], &[u8]) = match self {
            Frame::Message(bytes) => (MESSAGE, &[], bytes),
            Frame::Request(service, data) => (REQUEST, &service.0.to_be_bytes(), data),
            Frame::Accept => (ACCEPT, &[], &[]),
            Frame::Confirm => (CONFIRM, &[], &[]),
            Frame::Defer { millis } => (DEFER, &millis.to_be_bytes(), &[]),
            Frame::Reject(data) => (REJECT, &[], data),
            Frame::Refuse { reason } => (REFUSE, &reason.to_be_bytes(), &[]),
            Frame::Lookup(service, data) => (LOOKUP, &service.0.to_be_bytes(), data),
            Frame::Answer(qpn, data) => (ANSWER, &qpn.unwrap_or(NO_QPN).to_be_bytes(), data),
            Frame::Close => (CLOSE, &[], &[]),
        };
        out.extend_from_slice(first);
        out.extend_from_slice(second);
        kind
    }
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Preamble,
    Version(u8),
    Oversized,
    Damaged,
    Unexpected,
    BadTag,
    /// As this host sees it.
    Key(KeyFault),
}

impl Fault {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Preamble => "its preamble is wrong",
            Self::Version(_) => "it has another version",
            Self::Oversized => "a frame is over the size limit",
            Self::Damaged => "a frame's checksum is wrong",
            Self::Unexpected => "a frame is malformed or out of place",
            Self::BadTag => {
                "its bytes were changed on their way, recorded, or made without the key"
            }
            Self::Key(_) => "it shares no cluster key with this host",
        }
    }
}

/// What follows the peer's preamble, which must be like `ours`, or `None` while that is not whole.
pub fn after_preamble(ours: [u8; 4], bytes: &[u8]) -> Result<Option<&[u8]>, Fault> {
    match bytes.split_first_chunk() {
        None => Ok(None),
        Some((&theirs, rest)) if theirs == ours => Ok(Some(rest)),
        Some((&PREAMBLE, _)) => Err(Fault::Key(KeyFault::Absent)),
        Some((&KEYED_PREAMBLE, _)) => Err(Fault::Key(KeyFault::Required)),
        Some((&[version, b'R', b'D', b'S' | b'K'], _)) => Err(Fault::Version(version)),
        Some(_) => Err(Fault::Preamble),
    }
}

/// Guards the length, since a damaged one would have the reader wait for bytes that never come.
pub fn header_check(bytes: [u8; 3]) -> u8 {
    !(bytes[0] ^ bytes[1] ^ bytes[2])
}

/// Starting from the frame's number shows up a frame that is missing, repeated or out of order.
fn crc(number: u32, header: &[u8], body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(number);
    hasher.update(header);
    hasher.update(body);
    hasher.finalize().to_be_bytes()
}

/// The writing end of one direction.
#[derive(Debug, Default)]
pub struct Encoder {
    has_greeted: bool,
    frames: u32,
}

impl Encoder {
    pub fn put(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_greeted, true) {
            out.extend(PREAMBLE);
        }
        let start = out.len();
        out.extend([0; HEADER_BYTES]);
        let kind = frame.append_body(out);
        let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
        let [high, low] = (body.len() as u16).to_be_bytes();
        header[..4].copy_from_slice(&[kind, high, low, header_check([kind, high, low])]);
        let crc = crc(self.frames, &header[..4], body);
        header[4..].copy_from_slice(&crc);
        self.frames = self.frames.wrapping_add(1);
    }
}

/// The reading end of one direction.
#[derive(Debug, Default)]
pub struct Decoder {
    is_greeted: bool,
    frames: u32,
}

impl Decoder {
    /// The first frame of `bytes` and where it ends, or `None` while it is not whole.
    pub fn take<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<(Frame<'a>, usize)>, Fault> {
        let frames = match self.is_greeted {
            true => Some(bytes),
            false => after_preamble(PREAMBLE, bytes)?,
        };
        let Some((header, rest)) = frames.and_then(<[u8]>::split_first_chunk::<HEADER_BYTES>)
        else {
            return Ok(None);
        };
        let [kind, high, low, check, stated_crc @ ..] = *header;
        let length = usize::from(u16::from_be_bytes([high, low]));
        if check != header_check([kind, high, low]) {
            return Err(Fault::Damaged);
        }
        if length > TCP_MESSAGE_BYTES {
            return Err(Fault::Oversized);
        }
        let Some((body, rest)) = rest.split_at_checked(length) else {
            return Ok(None);
        };
        if stated_crc != crc(self.frames, &header[..4], body) {
            return Err(Fault::Damaged);
        }
        let frame = parse(kind, body).ok_or(Fault::Unexpected)?;
        (self.is_greeted, self.frames) = (true, self.frames.wrapping_add(1));
        Ok(Some((frame, bytes.len() - rest.len())))
    }
}

pub fn parse(kind: u8, body: &[u8]) -> Option<Frame<'_>> {
    let service = |bytes: &[u8; 8]| ServiceId(u64::from_be_bytes(*bytes));
    Some(match kind {
        MESSAGE if !body.is_empty() => Frame::Message(body),
        REQUEST => {
            let (id, data) = body.split_first_chunk()?;
            Frame::Request(service(id), data.try_into().ok()?)
        }
        ACCEPT if body.is_empty() => Frame::Accept,
        CONFIRM if body.is_empty() => Frame::Confirm,
        CLOSE if body.is_empty() => Frame::Close,
        DEFER => Frame::Defer {
            millis: u32::from_be_bytes(body.try_into().ok()?),
        },
        REJECT => Frame::Reject(body.try_into().ok()?),
        REFUSE => Frame::Refuse {
            reason: u16::from_be_bytes(body.try_into().ok()?),
        },
        LOOKUP => {
            let (id, data) = body.split_first_chunk()?;
            Frame::Lookup(service(id), data.try_into().ok()?)
        }
        ANSWER => {
            let (qpn, data) = body.split_first_chunk()?;
            let qpn = Some(u32::from_be_bytes(*qpn)).filter(|&qpn| qpn != NO_QPN);
            Frame::Answer(qpn, data.try_into().ok()?)
        }
        _ => return None,
    })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const FRAMES: [Frame<'_>; 11] = [
        Frame::Request(ServiceId(7), &[1; 56]),
        Frame::Accept,
        Frame::Confirm,
        Frame::Defer { millis: 900 },
        Frame::Reject(&[2; 56]),
        Frame::Refuse { reason: 8 },
        Frame::Lookup(ServiceId(9), &[3; 128]),
        Frame::Answer(Some(5), &[4; 128]),
        Frame::Answer(None, &[0; 128]),
        Frame::Close,
        Frame::Message(b"hello"),
    ];

    fn encoded() -> Vec<u8> {
        let (mut encoder, mut bytes) = (Encoder::default(), Vec::new());
        for frame in FRAMES {
            encoder.put(frame, &mut bytes);
        }
        bytes
    }

    fn decode(mut bytes: &[u8]) -> (Vec<Frame<'_>>, Option<Fault>) {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        loop {
            match decoder.take(bytes) {
                Ok(Some((frame, end))) => {
                    frames.push(frame);
                    bytes = &bytes[end..];
                }
                other => return (frames, other.err()),
            }
        }
    }

    #[test]
    fn a_stream_cut_anywhere_gives_its_whole_frames() {
        let bytes = encoded();
        assert_eq!(decode(&bytes), (FRAMES.to_vec(), None));
        for cut in 0..bytes.len() {
            let (frames, fault) = decode(&bytes[..cut]);
            assert!(
                fault.is_none() && FRAMES[..10].starts_with(&frames),
                "{cut}"
            );
        }
    }

    #[test]
    fn every_flipped_bit_is_a_fault_and_never_a_wait() {
        for bit in 0..8 * encoded().len() {
            let mut bytes = encoded();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let (frames, fault) = decode(&bytes);
            assert!(fault.is_some() && FRAMES.starts_with(&frames), "{bit}");
        }
    }

    #[test]
    fn a_repeated_frame_is_a_fault() {
        let mut bytes = encoded();
        bytes.extend_from_within(bytes.len() - HEADER_BYTES - 5..);
        assert_eq!(decode(&bytes), (FRAMES.to_vec(), Some(Fault::Damaged)));
    }
}
