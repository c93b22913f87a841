//! The Noise handshake that gives a channel its keys.
//!
//! The cluster key is mixed in last, so a caller can send one first message whichever key the callee
//! turns out to have. That message proves nothing by itself. The caller is proved by the first thing
//! that it sends with the channel's keys.

use std::fmt;
use std::net::IpAddr;

use rds_proto::codec::gid;
use rds_proto::roce::HANDSHAKE_BYTES;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, HandshakeState};

use super::{Entropy, Key, Opener, Sealer, Secret, derive};
use crate::{Carrier, Time};

const PROTOCOL: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
const KEY_POSITION: usize = 2;

pub type HandshakeMessage = [u8; HANDSHAKE_BYTES];

/// What a handshake leaves at one end.
#[derive(Debug)]
pub struct ChannelKeys {
    pub sealer: Sealer,
    pub opener: Opener,
    /// The same at both ends, and known to nobody else.
    pub confirmation: [u8; 16],
}

/// A handshake that awaits its answer.
pub struct Caller(Box<HandshakeState>);

impl Caller {
    /// The two addresses are the nodes' identities. The callee must give the same.
    pub fn start(
        entropy: &mut Entropy,
        carrier: Carrier,
        caller: IpAddr,
        callee: IpAddr,
    ) -> (Self, HandshakeMessage) {
        let mut state = begin(entropy, carrier, caller, callee, |it| it.build_initiator());
        let mut message = [0; HANDSHAKE_BYTES];
        (state.write_message(&[], &mut message)).expect("the first message needs only entropy");
        (Self(Box::new(state)), message)
    }

    /// `None` unless `answer` was made for this handshake, with `key`. Another may then be tried.
    pub fn finish(
        &mut self,
        now: Time,
        key: &Key,
        answer: &HandshakeMessage,
    ) -> Option<ChannelKeys> {
        self.0.set_psk(KEY_POSITION, &key.handshake_key()).ok()?;
        self.0.read_message(answer, &mut []).ok()?;
        Some(split(now, &mut self.0))
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller").finish_non_exhaustive()
    }
}

/// The callee's half. `None` if `call` is not from `caller` for `callee`.
pub fn answer(
    now: Time,
    entropy: &mut Entropy,
    key: &Key,
    carrier: Carrier,
    (caller, callee): (IpAddr, IpAddr),
    call: &HandshakeMessage,
) -> Option<(HandshakeMessage, ChannelKeys)> {
    let mut state = begin(entropy, carrier, caller, callee, |it| it.build_responder());
    state.set_psk(KEY_POSITION, &key.handshake_key()).ok()?;
    state.read_message(call, &mut []).ok()?;
    let mut message = [0; HANDSHAKE_BYTES];
    state.write_message(&[], &mut message).ok()?;
    Some((message, split(now, &mut state)))
}

fn begin(
    entropy: &mut Entropy,
    carrier: Carrier,
    caller: IpAddr,
    callee: IpAddr,
    build: fn(Builder<'_>) -> Result<HandshakeState, snow::Error>,
) -> HandshakeState {
    let label: &[u8] = if carrier == Carrier::Udp {
        b"rds udp 1"
    } else {
        b"rds tcp 1"
    };
    let prologue = [label, &gid(caller), &gid(callee)].concat();
    let primitives = Box::new(Primitives(entropy.draw()));
    let state = PROTOCOL.parse().and_then(|protocol| {
        build(Builder::with_resolver(protocol, primitives).prologue(&prologue)?)
    });
    state.expect("the protocol's primitives are compiled in")
}

fn split(now: Time, state: &mut HandshakeState) -> ChannelKeys {
    let (callers, callees) = state.dangerously_get_raw_split();
    let (ours, theirs) = match state.is_initiator() {
        true => (callers, callees),
        false => (callees, callers),
    };
    ChannelKeys {
        sealer: Sealer::new(now, ours),
        opener: Opener::new(theirs),
        confirmation: derive(&callers, "confirmation", &[]),
    }
}

/// `snow`'s primitives, with the one ephemeral key of a handshake drawn from our own source.
struct Primitives(Secret);

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Drawn(Some(self.0))))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

/// Gives its bytes once.
struct Drawn(Option<Secret>);

impl Random for Drawn {
    fn try_fill_bytes(&mut self, wanted: &mut [u8]) -> Result<(), snow::Error> {
        let drawn = self.0.take().filter(|drawn| drawn.len() == wanted.len());
        wanted.copy_from_slice(&drawn.ok_or(snow::Error::Rng)?);
        Ok(())
    }
}
