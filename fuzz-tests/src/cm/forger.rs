//! Changing a packet so that it still passes its checksum.

use rds_ib::MemoryPacket;
use rds_ib::internal::reseal;
use rds_proto::mad::CmMessage;
use rds_proto::roce::{Bth, CRC_BYTES, CrcKey, Flow, Packet};

use super::{Mode, key};
use crate::script::Edit;

/// It knows what an eavesdropper does, and the cluster keys, but no channel's own.
#[derive(Debug, Default)]
pub struct Forger {
    crc_keys: Vec<CrcKey>,
}

impl Forger {
    pub fn overhear(&mut self, packet: &MemoryPacket) {
        if let Ok(Packet::Mad(mad)) = Packet::parse(&packet.bytes)
            && let Ok(message) = CmMessage::parse(mad)
        {
            let (local, remote) = (message.local_id, message.remote_id);
            for key in [(local, remote), (remote, local)].map(|(a, b)| CrcKey::for_channel(a, b)) {
                if !self.crc_keys.contains(&key) {
                    self.crc_keys.push(key);
                }
            }
        }
    }

    /// Returns whether the packet's receiver may believe it.
    pub fn forge(&self, mode: Mode, packet: &mut MemoryPacket, edit: Edit) -> bool {
        let MemoryPacket {
            from, to, bytes, ..
        } = packet;
        let resealed = |index| reseal(&key(index), bytes, |letter| edit.apply(letter));
        if let Some(envelope) = mode.is_keyed().then(|| (0..2).find_map(resealed)).flatten() {
            *bytes = envelope;
            return true;
        }
        let mut crc_keys = self.crc_keys.iter().chain(&[CrcKey::NONE]);
        let crc_key = crc_keys.find(|key| key.verifies(bytes));
        edit.reshape(bytes);
        if bytes.len() < Bth::BYTES + CRC_BYTES {
            return false;
        }
        if mode.roce_transport().is_some() {
            let (from, to) = (*from, *to);
            Flow { from, to }.seal(bytes, 0);
        } else if let Some(key) = crc_key {
            key.seal(bytes);
        }
        !mode.is_keyed()
    }
}
