//! Frames under a connection's own keys. See `docs/tcp.md`.
//!
//! A frame's nonce is its number in its direction, so one that is missing, repeated or out of order
//! does not open.

use rds_proto::roce::{GENERATIONS, TAG_BYTES};

use super::wire::{self, Fault, Frame, header_check};
use crate::crypto::{ChannelKeys, Opener, Sealer};
use crate::limits::{TCP_FIRST_FRAME_BYTES, TCP_MESSAGE_BYTES};
use crate::{KeyId, Time};

const HEADER_BYTES: usize = 4;

/// Both directions of one connection.
#[derive(Debug)]
pub struct Cipher {
    pub key: KeyId,
    sealer: Sealer,
    sent: u64,
    opener: Opener,
    received: u64,
}

impl Cipher {
    pub fn new(key: KeyId, keys: ChannelKeys) -> Self {
        Self {
            key,
            sealer: keys.sealer,
            sent: 0,
            opener: keys.opener,
            received: 0,
        }
    }

    /// Returns whether it moved to the next sending key.
    pub fn rekey_if_due(&mut self, now: Time) -> bool {
        self.sealer.rekey_if_due(now)
    }

    pub fn put(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0; HEADER_BYTES + 1]);
        let kind = frame.append_body(out);
        let [high, low] = ((out.len() - start - HEADER_BYTES - 1) as u16).to_be_bytes();
        out.extend([0; TAG_BYTES]);
        let (header, sealed) = out[start..].split_at_mut(HEADER_BYTES);
        let generation = self.sealer.generation();
        header.copy_from_slice(&[generation, high, low, header_check([generation, high, low])]);
        sealed[0] = kind;
        self.sealer.seal(self.sent, header, sealed);
        self.sent += 1;
    }

    /// Decrypts the first frame of `bytes` in place, and gives it and where it ends: its body, then
    /// the tag. While it is not whole, gives `None` and changes nothing.
    pub fn take<'a>(&mut self, bytes: &'a mut [u8]) -> Result<Option<(Frame<'a>, usize)>, Fault> {
        let Some((&mut header, rest)) = bytes.split_first_chunk_mut::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let [generation, high, low, check] = header;
        if check != header_check([generation, high, low]) || generation >= GENERATIONS {
            return Err(Fault::BadTag);
        }
        let length = usize::from(u16::from_be_bytes([high, low]));
        let limit = match self.received {
            0 => TCP_FIRST_FRAME_BYTES,
            _ => TCP_MESSAGE_BYTES,
        };
        if length > limit {
            return Err(Fault::Oversized);
        }
        let Some(sealed) = rest.get_mut(..1 + length + TAG_BYTES) else {
            return Ok(None);
        };
        if !self.opener.open(generation, self.received, &header, sealed) {
            return Err(Fault::BadTag);
        }
        self.received += 1;
        let frame = wire::parse(sealed[0], &sealed[1..=length]).ok_or(Fault::Unexpected)?;
        Ok(Some((frame, HEADER_BYTES + sealed.len())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::REKEY_AFTER_TIME;
    use crate::tcp::handshake::{ANSWER_BYTES, CALL_BYTES, Call, Offer};
    use crate::tcp::wire::tests::FRAMES;
    use crate::{Entropy, Key, Keyring};

    /// The caller's end and the callee's, the same each time.
    fn ends() -> [Cipher; 2] {
        let (keys, entropy) = (
            Keyring::new(Key::new([1; _]), None),
            &mut Entropy::predictable(1),
        );
        let addresses = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let (mut offer, call) = Offer::new(entropy, keys.clone(), addresses);
        assert!((0..CALL_BYTES).all(|cut| matches!(Call::parse(&call[..cut]), Ok(None))));
        let call = Call::parse(&call).unwrap().unwrap();
        let (answer, callee) = call.answer(Time::ZERO, entropy, &keys, addresses).unwrap();
        let mut finish = |cut| offer.finish(Time::ZERO, &answer[..cut]).unwrap();
        assert!((0..ANSWER_BYTES).all(|cut| finish(cut).is_none()));
        [finish(ANSWER_BYTES).unwrap(), callee]
    }

    /// With a new key before every third.
    fn sealed_frames(cipher: &mut Cipher) -> Vec<Vec<u8>> {
        let sealed = (0..).zip(FRAMES).map(|(number, frame)| {
            let rekeyed = cipher.rekey_if_due(Time::ZERO + REKEY_AFTER_TIME * (number / 3));
            assert_eq!(rekeyed, number > 0 && number % 3 == 0);
            let mut bytes = Vec::new();
            cipher.put(frame, &mut bytes);
            bytes
        });
        sealed.collect()
    }

    #[test]
    fn frames_open_only_when_whole_unchanged_and_in_their_place() {
        let [mut caller, mut callee] = ends();
        let sealed = sealed_frames(&mut caller);
        assert_eq!(caller.take(&mut sealed[0].clone()), Err(Fault::BadTag));
        for (place, bytes) in sealed.iter().enumerate() {
            for cut in 0..bytes.len() {
                assert_eq!(callee.take(&mut bytes.clone()[..cut]), Ok(None));
            }
            for bit in 0..8 * bytes.len() {
                let mut changed = bytes.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(callee.take(&mut changed), Err(Fault::BadTag), "{bit}");
            }
            for other in sealed.iter().filter(|&other| other != bytes) {
                assert_eq!(callee.take(&mut other.clone()), Err(Fault::BadTag));
            }
            let whole = Some((FRAMES[place], bytes.len()));
            assert_eq!(callee.take(&mut bytes.clone()), Ok(whole));
        }
    }

    #[test]
    fn a_long_first_frame_is_not_waited_for() {
        let ([mut caller, mut callee], mut bytes) = (ends(), Vec::new());
        caller.put(Frame::Message(&[0; TCP_FIRST_FRAME_BYTES + 1]), &mut bytes);
        assert_eq!(
            callee.take(&mut bytes[..HEADER_BYTES]),
            Err(Fault::Oversized)
        );
    }
}
