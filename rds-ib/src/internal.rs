//! What the fuzzers need of this crate's insides. No promise of stability covers it.

use std::net::SocketAddr;

use rds_proto::roce::Sealed;

pub use crate::subnet::node::Port as SubnetPort;
pub use crate::subnet::wire::Message as SubnetMessage;
use crate::{ChannelId, Inquirer, Key, LookupId};

pub mod tcp {
    pub use crate::tcp::handshake::{Call, Offer};
    pub use crate::tcp::wire::{Decoder, Encoder, Frame, PREAMBLE, header_check};
}

pub fn channel_id(serial: u64) -> ChannelId {
    ChannelId(serial)
}

pub fn lookup_id(serial: u64) -> LookupId {
    LookupId(serial)
}

pub fn inquirer(from: SocketAddr, transaction: u64) -> Inquirer {
    Inquirer {
        port: 0,
        from,
        transaction,
        request_id: 0,
        service: 0,
        addressing: None,
    }
}

/// Changes the letter in an envelope, as a holder of `key` can. None means that `packet` is no
/// envelope under that key.
pub fn reseal(key: &Key, packet: &[u8], change: impl FnOnce(&mut [u8])) -> Option<Vec<u8>> {
    let mut packet = packet.to_vec();
    let Ok(Sealed::Envelope(mut envelope)) = Sealed::parse(&mut packet) else {
        return None;
    };
    key.open(&mut envelope).then_some(())?;
    change(envelope.body);
    key.seal(envelope);
    Some(packet)
}
