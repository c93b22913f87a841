//! The two messages that open a connection under a cluster key: a call, and its answer.
//!
//! Anyone may have recorded a call, so it proves nothing. Its tags only keep those who never saw one
//! from costing a Diffie-Hellman, or a real caller's place.

use std::net::IpAddr;

use rds_proto::roce::{HANDSHAKE_BYTES, TAG_BYTES};

use super::sealed::Cipher;
use super::wire::{Fault, KEYED_PREAMBLE, after_preamble};
use crate::crypto::{self, Caller, HandshakeMessage};
use crate::{Carrier, Entropy, Key, KeyFault, KeyId, Keyring, Time};

const ID_BYTES: usize = size_of::<KeyId>();
/// The preamble, two fingerprints and the handshake's first message. A tag for each key follows.
const TAGGED_BYTES: usize = KEYED_PREAMBLE.len() + 2 * ID_BYTES + HANDSHAKE_BYTES;
pub const CALL_BYTES: usize = TAGGED_BYTES + 2 * TAG_BYTES;
/// The preamble, a verdict, a fingerprint and the handshake's second message.
pub const ANSWER_BYTES: usize = KEYED_PREAMBLE.len() + 1 + ID_BYTES + HANDSHAKE_BYTES;
const _: () = assert!(ANSWER_BYTES <= CALL_BYTES);

const AGREED: u8 = 0;
const UNKNOWN_KEY: u8 = 1;
const OTHER_HOST: u8 = 2;

/// The addresses of the caller and the callee.
pub type Ends = (IpAddr, IpAddr);

/// A call that awaits its answer.
#[derive(Debug)]
pub struct Offer {
    caller: Caller,
    keys: Keyring,
}

impl Offer {
    /// Also gives the call.
    pub fn new(entropy: &mut Entropy, keys: Keyring, (caller, callee): Ends) -> (Self, Vec<u8>) {
        let (caller, message) = Caller::start(entropy, Carrier::Tcp, caller, callee);
        let both = || keys.keys().iter().cycle().take(2);
        let mut call = Vec::from(KEYED_PREAMBLE);
        call.extend(both().flat_map(|key| key.id().0.to_be_bytes()));
        call.extend(message);
        for key in both() {
            call.extend(key.call_tag(&call[..TAGGED_BYTES]));
        }
        (Self { caller, keys }, call)
    }

    /// Reads the answer at the start of `bytes`, or gives `None` while it is not whole.
    pub fn finish(&mut self, now: Time, bytes: &[u8]) -> Result<Option<Cipher>, Fault> {
        let rest = match after_preamble(KEYED_PREAMBLE, bytes)? {
            None | Some([]) => return Ok(None),
            Some([AGREED, rest @ ..]) => rest,
            Some([UNKNOWN_KEY, ..]) => return Err(Fault::Key(KeyFault::Unknown)),
            Some([OTHER_HOST, ..]) => return Err(Fault::Key(KeyFault::OtherHost)),
            Some(_) => return Err(Fault::Unexpected),
        };
        let Some((id, Some(message))) =
            (rest.split_first_chunk()).map(|(id, rest)| (id, rest.first_chunk()))
        else {
            return Ok(None);
        };
        let key = self.keys.get(KeyId(u32::from_be_bytes(*id)));
        let key = key.ok_or(Fault::BadTag)?;
        let keys = (self.caller.finish(now, key, message)).ok_or(Fault::BadTag)?;
        Ok(Some(Cipher::new(key.id(), keys)))
    }
}

/// A call as it arrived.
#[derive(Debug)]
pub struct Call<'a> {
    /// The caller's preferred one first.
    pub keys: [KeyId; 2],
    message: &'a HandshakeMessage,
    tagged: &'a [u8],
    tags: &'a [[u8; TAG_BYTES]],
}

impl<'a> Call<'a> {
    /// The call at the start of `bytes`, or `None` while it is not whole.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, Fault> {
        after_preamble(KEYED_PREAMBLE, bytes)?;
        Ok(bytes.get(..CALL_BYTES).and_then(|call| {
            let (tagged, tags) = call.split_at(TAGGED_BYTES);
            let (ids, message) = tagged[KEYED_PREAMBLE.len()..].split_last_chunk()?;
            let (ids, _) = ids.as_chunks();
            Some(Self {
                keys: [0, 1].map(|place| KeyId(u32::from_be_bytes(ids[place]))),
                message,
                tagged,
                tags: tags.as_chunks().0,
            })
        }))
    }

    /// The first of the caller's keys that is also ours.
    fn shared_key<'k>(&self, ours: &'k Keyring) -> Result<&'k Key, Fault> {
        let mut offered = self.keys.iter().zip(self.tags);
        match offered.find_map(|(&id, tag)| Some((ours.get(id)?, tag))) {
            None => Err(Fault::Key(KeyFault::Unknown)),
            Some((key, tag)) if key.verifies_call(self.tagged, tag) => Ok(key),
            Some(_) => Err(Fault::BadTag),
        }
    }

    pub fn answer(
        &self,
        now: Time,
        entropy: &mut Entropy,
        ours: &Keyring,
        ends: Ends,
    ) -> Result<(Vec<u8>, Cipher), Fault> {
        let key = self.shared_key(ours)?;
        let (message, keys) = crypto::answer(now, entropy, key, Carrier::Tcp, ends, self.message)
            .ok_or(Fault::Key(KeyFault::OtherHost))?;
        let id = key.id().0.to_be_bytes();
        let answer = [&KEYED_PREAMBLE[..], &[AGREED], &id, &message].concat();
        Ok((answer, Cipher::new(key.id(), keys)))
    }
}

/// What follows the preamble for a caller that is turned away. A missing key needs nothing more.
pub fn verdict(fault: Fault) -> Option<u8> {
    match fault {
        Fault::Key(KeyFault::Unknown) => Some(UNKNOWN_KEY),
        Fault::Key(KeyFault::OtherHost) => Some(OTHER_HOST),
        _ => None,
    }
}
