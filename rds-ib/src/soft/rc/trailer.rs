//! What ends a queue pair's packets: a CRC, or with a cluster key, the tag of their encryption.

use rds_proto::roce::{Bth, CrcKey, SealedConnected, TAG_SURPLUS_BYTES};

use crate::Time;
use crate::crypto::Sealer;
use crate::soft::counters::Counters;
use crate::tap::{Content, Leg, Tap};

#[derive(Debug)]
pub enum Trailer {
    Crc(CrcKey),
    Tag(Box<Sealer>),
}

impl Trailer {
    /// How much longer than a CRC it is.
    #[inline]
    pub fn surplus_bytes(&self) -> usize {
        match self {
            Self::Crc(_) => 0,
            Self::Tag(_) => TAG_SURPLUS_BYTES,
        }
    }

    #[inline]
    pub fn rekey_if_due(&mut self, now: Time, counters: &mut Counters) {
        if let Self::Tag(sealer) = self {
            counters.rekeys += u64::from(sealer.rekey_if_due(now));
        }
    }

    /// Finishes a packet that has the header `bth`, and room for this at its end. `tap` is shown
    /// it in the clear.
    #[inline]
    pub fn seal(&mut self, packet: &mut [u8], bth: Bth, tap: &Tap, leg: Leg) {
        match self {
            Self::Crc(key) => {
                key.seal(packet);
                tap.packet(leg, Content::whole(packet));
            }
            Self::Tag(sealer) => {
                tap.packet(leg, Content::untagged(packet));
                let packet = SealedConnected::arrange(packet, bth, sealer.generation());
                sealer.seal(packet.packet_number, packet.header, packet.body);
            }
        }
    }
}
