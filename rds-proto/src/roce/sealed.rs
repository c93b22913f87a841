//! The packets of `udp` mode between hosts that have a cluster key: where their ciphertext and tags
//! lie. The cryptography is the adapter's.

use std::net::IpAddr;

use super::packet::parse_mad;
use super::{
    Aeth, Bth, CRC_BYTES, Deth, Extension, Opcode, ParseError, Psn, Qpn, TRANSPORT_VERSION, field,
    put,
};
use crate::mad::{MAD_BYTES, gid_at, put_gid};

pub const TAG_BYTES: usize = 16;
/// How much longer a packet is with a tag than with a CRC.
pub const TAG_SURPLUS_BYTES: usize = TAG_BYTES - CRC_BYTES;
/// Either message of the Noise handshake: a public key and a tag.
pub const HANDSHAKE_BYTES: usize = 48;
/// A packet gives its key's generation modulo this.
pub const GENERATIONS: u8 = 16;

/// The high half of the first byte after InfiniBand's headers. No plain packet has its top bit.
const MARK: u8 = 0x80 | TRANSPORT_VERSION << 4;
/// That byte, then the packet's number.
const NUMBER_BYTES: usize = 8;

const ENVELOPE_AT: usize = Bth::BYTES + Deth::BYTES;
const LETTER_AT: usize = ENVELOPE_AT + 28;
pub const ENVELOPE_BYTES: usize = LETTER_AT + Letter::BYTES + TAG_BYTES;

/// A reset's headers and quoted packet number, which a tag for each of its sender's keys follows.
pub const RESET_TEXT_BYTES: usize = Bth::BYTES + Aeth::BYTES + 8;

/// A sealed packet, not yet believed.
#[derive(Debug)]
pub enum Sealed<'a> {
    Connected(SealedConnected<'a>),
    Reset {
        unknown: Qpn,
        packet_number: u64,
        text: &'a [u8],
        tags: &'a [[u8; TAG_BYTES]],
    },
    Envelope(Envelope<'a>),
}

impl<'a> Sealed<'a> {
    #[inline]
    pub fn parse(packet: &'a mut [u8]) -> Result<Self, ParseError> {
        if !packet.len().is_multiple_of(4) {
            return Err(ParseError::Unaligned(packet.len()));
        }
        let (bth, rest) = Bth::parse(packet)?;
        match bth.opcode {
            Opcode::RC_SEND_ONLY => SealedConnected::parse(packet, bth).map(Self::Connected),
            Opcode::RC_ACKNOWLEDGE => match Aeth::parse(rest)?.0.syndrome {
                Aeth::ACK => SealedConnected::parse(packet, bth).map(Self::Connected),
                Aeth::NAK_INVALID_REQUEST => {
                    let (text, tags) = (packet.split_at_checked(RESET_TEXT_BYTES))
                        .ok_or(ParseError::Truncated("quoted packet number"))?;
                    Ok(Self::Reset {
                        unknown: bth.destination,
                        packet_number: u64::from_be_bytes(field(text, RESET_TEXT_BYTES - 8)),
                        text,
                        tags: tags.as_chunks().0,
                    })
                }
                other => Err(ParseError::Syndrome(other)),
            },
            Opcode::UD_SEND_ONLY => {
                let label = Label::of(packet).ok_or(ParseError::NotSealed)?;
                let (header, body) = packet.split_at_mut(LETTER_AT);
                Ok(Self::Envelope(Envelope {
                    label,
                    header,
                    body,
                }))
            }
            Opcode(other) => Err(ParseError::Opcode(other)),
        }
    }
}

/// A SEND or an acknowledgement. Its extension's first two words change places, so that the packet's
/// number comes first and all that follows can be encrypted.
#[derive(Debug)]
pub struct SealedConnected<'a> {
    pub bth: Bth,
    pub generation: u8,
    /// Below 2^56.
    pub packet_number: u64,
    /// Authenticated, and not encrypted.
    pub header: &'a mut [u8],
    /// The rest, which ends in the tag.
    pub body: &'a mut [u8],
}

#[inline]
fn extension_at(opcode: Opcode) -> usize {
    match opcode {
        Opcode::RC_SEND_ONLY => Bth::BYTES,
        _ => Bth::BYTES + Aeth::BYTES,
    }
}

impl<'a> SealedConnected<'a> {
    #[inline]
    fn parse(packet: &'a mut [u8], bth: Bth) -> Result<Self, ParseError> {
        let at = extension_at(bth.opcode);
        // A SEND's shortest message is as long as an AETH.
        if packet.len() < Bth::BYTES + Aeth::BYTES + Extension::BYTES + TAG_BYTES {
            return Err(ParseError::Truncated("extension header or tag"));
        }
        let word = u64::from_be_bytes(field(packet, at));
        if packet[at] & 0xf0 != MARK {
            return Err(ParseError::NotSealed);
        }
        let (header, body) = packet.split_at_mut(at + NUMBER_BYTES);
        Ok(Self {
            bth,
            generation: (word >> 56) as u8 % GENERATIONS,
            packet_number: word << 8 >> 8,
            header,
            body,
        })
    }

    /// Rearranges a plain packet that has the header `bth`, and ends in room for a tag.
    ///
    /// # Panics
    /// If it is too short for that.
    #[inline]
    pub fn arrange(packet: &'a mut [u8], bth: Bth, generation: u8) -> Self {
        let at = extension_at(bth.opcode);
        let (header, body) = packet.split_at_mut(at + NUMBER_BYTES);
        header[at..].swap_with_slice(&mut body[..NUMBER_BYTES]);
        let packet_number = u64::from_be_bytes(field(header, at));
        assert!(header[at] == 0, "a packet number exceeds 56 bits");
        header[at] = MARK | (generation % GENERATIONS);
        Self {
            bth,
            generation,
            packet_number,
            header,
            body,
        }
    }

    /// Once the body is decrypted: makes it a plain packet, but for a tag in place of the CRC.
    #[inline]
    pub fn restore(self) {
        let number = &mut self.header[extension_at(self.bth.opcode)..];
        number[0] = 0;
        number.swap_with_slice(&mut self.body[..NUMBER_BYTES]);
    }
}

/// What anyone can read on an envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub key_id: u32,
    /// A REQ's communication ID, so that a host that cannot open it can say so. Otherwise 0.
    pub reference: u32,
    /// Random. The envelope's own key is derived from it.
    pub salt: [u8; 16],
}

impl Label {
    /// The label, if `packet` is an envelope.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (bth, rest) = Bth::parse(packet).ok()?;
        let is_envelope = packet.len() == ENVELOPE_BYTES
            && bth.opcode == Opcode::UD_SEND_ONLY
            && parse_mad(&bth, rest).is_ok_and(|label| label[0] == MARK);
        is_envelope.then(|| Self {
            key_id: u32::from_be_bytes(field(packet, ENVELOPE_AT + 4)),
            reference: u32::from_be_bytes(field(packet, ENVELOPE_AT + 8)),
            salt: field(packet, ENVELOPE_AT + 12),
        })
    }
}

/// A management datagram's packet. All have one size, so no answer is larger than its request.
#[derive(Debug)]
pub struct Envelope<'a> {
    pub label: Label,
    /// Authenticated, and not encrypted.
    pub header: &'a [u8],
    /// A [`Letter`], then the tag.
    pub body: &'a mut [u8],
}

impl<'a> Envelope<'a> {
    /// Fills `packet` with all but the tag, in the clear.
    pub fn arrange(packet: &'a mut [u8; ENVELOPE_BYTES], label: Label, letter: &Letter) -> Self {
        let bth = Bth::new(Opcode::UD_SEND_ONLY, Qpn::GENERAL_SERVICES, Psn::new(0));
        put(packet, 0, &bth.to_bytes());
        put(packet, Bth::BYTES, &Deth::GENERAL_SERVICES.to_bytes());
        put(packet, ENVELOPE_AT, &[MARK, 0, 0, 0]);
        put(packet, ENVELOPE_AT + 4, &label.key_id.to_be_bytes());
        put(packet, ENVELOPE_AT + 8, &label.reference.to_be_bytes());
        put(packet, ENVELOPE_AT + 12, &label.salt);
        let (header, body) = packet.split_at_mut(LETTER_AT);
        put_gid(body, 0, letter.from);
        put_gid(body, 16, letter.to);
        put(body, 32, &letter.serial.to_be_bytes());
        put(body, 40, &letter.confirmation);
        put(body, 56, &letter.handshake);
        put(body, 56 + HANDSHAKE_BYTES, &letter.mad);
        Self {
            label,
            header,
            body,
        }
    }

    /// What it holds, once the body is decrypted.
    pub fn letter(&self) -> Letter {
        Letter {
            from: gid_at(self.body, 0),
            to: gid_at(self.body, 16),
            serial: u64::from_be_bytes(field(self.body, 32)),
            confirmation: field(self.body, 40),
            handshake: field(self.body, 56),
            mad: field(self.body, 56 + HANDSHAKE_BYTES),
        }
    }
}

/// The inside of an envelope. A field that does not apply is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Letter {
    /// Who speaks to whom, whatever addresses the packet has. An answer exchanges them.
    pub from: IpAddr,
    pub to: IpAddr,
    /// Rises with each letter that one end of a channel sends.
    pub serial: u64,
    /// Derived with the channel's keys: it shows that the sender has them.
    pub confirmation: [u8; 16],
    /// In a REQ or a REP.
    pub handshake: [u8; HANDSHAKE_BYTES],
    pub mad: [u8; MAD_BYTES],
}

impl Letter {
    const BYTES: usize = 56 + HANDSHAKE_BYTES + MAD_BYTES;
}
