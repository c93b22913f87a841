//! The `tcp` carrier's framing, plain and keyed.

use rds_ib::internal::tcp::{Call, Decoder, Encoder, Frame, Offer, PREAMBLE, header_check};
use rds_ib::{Entropy, Key, Keyring, Time};

use crate::script::{Edit, encode};

const FRAMES: [Frame<'_>; 2] = [Frame::Accept, Frame::Message(b"hello")];

pub fn stream(mut bytes: &[u8]) -> Option<()> {
    let (mut decoder, mut encoder) = (Decoder::default(), Encoder::default());
    while let Some((frame, end)) = decoder.take(bytes).ok()? {
        let mut written = Vec::new();
        encoder.put(frame, &mut written);
        assert_eq!(written, bytes[..end]);
        bytes = &bytes[end..];
    }
    bytes.is_empty().then_some(())
}

/// A frame's kind and body, which are given the checksums that the fuzzer cannot find.
pub fn frame(bytes: &[u8]) -> Option<()> {
    let (&kind, body) = bytes.split_first()?;
    let [high, low] = u16::try_from(body.len()).ok()?.to_be_bytes();
    let header = [kind, high, low, header_check([kind, high, low])];
    let crc = crc32fast::hash(&[&header, body].concat()).to_be_bytes();
    stream(&[&PREAMBLE, &header, &crc, body].concat())
}

/// An edit each to a real call, its answer, and the sealed frames that follow. Whatever opens must be
/// what was sent.
pub fn keyed(bytes: &[u8]) -> Option<()> {
    // Seldom by chance, since it is a thousand times slower than the other parsers.
    let mut edits = crate::script::steps::<Edit>(bytes.strip_prefix(&PREAMBLE)?);
    let mut spoil = |bytes: &mut Vec<u8>| edits.next().unwrap_or(Edit::NONE).reshape(bytes);
    let (now, keys) = (Time::ZERO, Keyring::new(Key::new([1; _]), None));
    let ends = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let entropy = &mut Entropy::predictable(1);

    let (mut offer, mut call) = Offer::new(entropy, keys.clone(), ends);
    spoil(&mut call);
    let call = Call::parse(&call).ok()??;
    let (mut answer, mut callee) = call.answer(now, entropy, &keys, ends).ok()?;
    spoil(&mut answer);
    let (mut caller, mut sealed) = (offer.finish(now, &answer).ok()??, Vec::new());
    for frame in FRAMES {
        caller.put(frame, &mut sealed);
    }
    spoil(&mut sealed);
    let mut start = 0;
    for sent in FRAMES {
        let (frame, len) = callee.take(&mut sealed[start..]).ok()??;
        assert_eq!(frame, sent);
        start += len;
    }
    Some(())
}

pub fn samples() -> Vec<Vec<u8>> {
    let (mut stream, mut encoder) = (Vec::new(), Encoder::default());
    for frame in FRAMES {
        encoder.put(frame, &mut stream);
    }
    vec![stream, [&PREAMBLE[..], &encode(&[Edit::NONE; 3])].concat()]
}
