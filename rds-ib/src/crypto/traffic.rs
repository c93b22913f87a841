//! The keys of one direction of a channel.
//!
//! The nonce is a number that the sender never uses twice, under any of its keys. Each key is replaced
//! by a one-way function of itself, so what a host holds now does not open what it sent long ago.

use std::fmt;

use rds_proto::roce::{GENERATIONS, TAG_BYTES};
use ring::aead::{Aad, LessSafeKey, NONCE_LEN, Nonce};

use super::{Secret, cipher, derive};
use crate::Time;
use crate::limits::{MAX_GENERATIONS_SKIPPED, REKEY_AFTER_PACKETS, REKEY_AFTER_TIME};

struct Generation {
    /// Wrapping.
    number: u8,
    cipher: LessSafeKey,
    successor: Secret,
}

fn successor(secret: &Secret) -> Secret {
    derive(secret, "next generation", &[])
}

impl Generation {
    fn new(number: u8, secret: &Secret) -> Self {
        Self {
            number: number % GENERATIONS,
            cipher: cipher(&derive(secret, "packets", &[])),
            successor: successor(secret),
        }
    }

    fn later(&self, steps: u8) -> Self {
        let secret = (1..steps).fold(self.successor, |secret, _| successor(&secret));
        Self::new(self.number + steps, &secret)
    }

    #[inline]
    fn open(&self, number: u64, header: &[u8], body: &mut [u8]) -> bool {
        (self
            .cipher
            .open_in_place(nonce(number), Aad::from(header), body))
        .is_ok()
    }
}

#[inline]
fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[NONCE_LEN - 8..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// Encrypts what one end sends.
pub struct Sealer {
    current: Generation,
    since: Time,
    packets: u64,
    first_number: u64,
    next_number: u64,
}

impl Sealer {
    pub(super) fn new(now: Time, secret: Secret) -> Self {
        Self {
            current: Generation::new(0, &secret),
            since: now,
            packets: 0,
            first_number: u64::from_be_bytes(derive(&secret, "first number", &[])),
            next_number: 0,
        }
    }

    /// Bits that nobody else can predict, for the number of the first packet.
    pub fn random_start(&self) -> u64 {
        self.first_number
    }

    /// Modulo [`GENERATIONS`]. The opener must be told.
    #[inline]
    pub fn generation(&self) -> u8 {
        self.current.number
    }

    /// Moves to the next key if this one has done enough, and returns whether it did.
    #[inline]
    pub fn rekey_if_due(&mut self, now: Time) -> bool {
        let is_due = self.packets >= REKEY_AFTER_PACKETS
            || (self.packets > 0 && now - self.since >= REKEY_AFTER_TIME);
        if is_due {
            (self.current, self.since, self.packets) = (self.current.later(1), now, 0);
        }
        is_due
    }

    /// Encrypts `body`, which ends in room for the tag.
    ///
    /// # Panics
    /// Unless `number` is above every one before it: a nonce that repeated would give the key away.
    #[inline]
    pub fn seal(&mut self, number: u64, header: &[u8], body: &mut [u8]) {
        assert!(number >= self.next_number, "a nonce was about to repeat");
        self.next_number = number + 1;
        self.packets += 1;
        let (text, room) = body.split_at_mut(body.len() - TAG_BYTES);
        let tag = (self.current.cipher).seal_in_place_separate_tag(
            nonce(number),
            Aad::from(header),
            text,
        );
        room.copy_from_slice(tag.expect("a packet is short").as_ref());
    }
}

/// Decrypts what the other end sends. It does not notice replays.
pub struct Opener {
    current: Generation,
    /// For packets that were overtaken.
    previous: Option<Box<Generation>>,
}

impl Opener {
    pub(super) fn new(secret: Secret) -> Self {
        Self {
            current: Generation::new(0, &secret),
            previous: None,
        }
    }

    /// Decrypts `body`, which ends in the tag, and returns whether it is genuine. If not, it is spoilt.
    #[inline]
    #[must_use]
    pub fn open(&mut self, generation: u8, number: u64, header: &[u8], body: &mut [u8]) -> bool {
        if generation == self.current.number {
            self.current.open(number, header, body)
        } else {
            self.open_with_another(generation, number, header, body)
        }
    }

    #[cold]
    fn open_with_another(
        &mut self,
        generation: u8,
        number: u64,
        header: &[u8],
        body: &mut [u8],
    ) -> bool {
        if let Some(previous) = self.previous.as_ref().filter(|it| it.number == generation) {
            return previous.open(number, header, body);
        }
        let steps = generation.wrapping_sub(self.current.number) % GENERATIONS;
        if !(1..=MAX_GENERATIONS_SKIPPED + 1).contains(&steps) {
            return false;
        }
        let later = self.current.later(steps);
        let is_genuine = later.open(number, header, body);
        if is_genuine {
            self.previous = Some(Box::new(std::mem::replace(&mut self.current, later)));
        }
        is_genuine
    }
}

impl fmt::Debug for Sealer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sealer(generation {})", self.current.number)
    }
}

impl fmt::Debug for Opener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Opener(generation {})", self.current.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Packet = (u8, u64, Vec<u8>);

    fn seal(sealer: &mut Sealer, number: u64) -> Packet {
        let mut body = [&b"text"[..], &[0; TAG_BYTES]].concat();
        sealer.seal(number, b"header", &mut body);
        (sealer.generation(), number, body)
    }

    fn opens(opener: &mut Opener, (generation, number, mut body): Packet) -> bool {
        opener.open(generation, number, b"header", &mut body) && body.starts_with(b"text")
    }

    /// One packet of each generation.
    fn generations(count: u32) -> Vec<Packet> {
        let mut sealer = Sealer::new(Time::ZERO, [7; 32]);
        let packets = (0..count).map(|step| {
            assert_eq!(
                sealer.rekey_if_due(Time::ZERO + REKEY_AFTER_TIME * step),
                step > 0
            );
            seal(&mut sealer, step.into())
        });
        packets.collect()
    }

    #[test]
    fn an_opener_follows_rekeying_and_keeps_one_key_back() {
        let (packets, mut opener) = (generations(40), Opener::new([7; 32]));
        for three in packets.windows(3) {
            assert!(opens(&mut opener, three[1].clone()) && opens(&mut opener, three[2].clone()));
            assert!(opens(&mut opener, three[1].clone()));
            assert!(!opens(&mut opener, three[0].clone()));
        }
    }

    #[test]
    fn a_few_generations_may_be_lost_whole_and_a_forgery_moves_nothing() {
        let (packets, mut opener) = (generations(8), Opener::new([7; 32]));
        let farthest = usize::from(MAX_GENERATIONS_SKIPPED) + 1;
        assert!(!opens(&mut opener, packets[farthest + 1].clone()));
        for generation in 1..GENERATIONS {
            assert!(!opens(&mut opener, (generation, 0, packets[0].2.clone())));
        }
        assert!(opens(&mut opener, packets[0].clone()));
        assert!(opens(&mut opener, packets[farthest].clone()));
    }

    #[test]
    fn a_key_is_replaced_after_its_count_of_packets() {
        let mut sealer = Sealer::new(Time::ZERO, [7; 32]);
        sealer.packets = REKEY_AFTER_PACKETS - 1;
        assert!(!sealer.rekey_if_due(Time::ZERO));
        seal(&mut sealer, 1);
        assert!(sealer.rekey_if_due(Time::ZERO));
    }

    #[test]
    #[should_panic(expected = "a nonce was about to repeat")]
    fn a_nonce_is_never_used_twice() {
        let mut sealer = Sealer::new(Time::ZERO, [7; 32]);
        seal(&mut sealer, 5);
        seal(&mut sealer, 5);
    }
}
