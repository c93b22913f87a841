//! What a channel between hosts with a cluster key knows of its handshake and its keys.

use std::net::IpAddr;

use rds_proto::roce::{HANDSHAKE_BYTES, Letter};

use super::counters::DropReason;
use crate::crypto::{Caller, ChannelKeys, HandshakeMessage, Opener, ReplayWindow, Sealer};
use crate::{KeyFault, KeyId};

/// Who a management datagram is from and for, and the key that it travels under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Addressing {
    pub from: IpAddr,
    pub to: IpAddr,
    pub key: KeyId,
}

impl Addressing {
    pub fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            ..self
        }
    }
}

#[derive(Debug)]
pub struct Secrets {
    /// The cluster key. A caller has none until the callee shows which one it has.
    pub key: Option<KeyId>,
    pub caller: Option<Caller>,
    /// The handshake's latest message: ours, or the caller's until we answer it.
    pub handshake: HandshakeMessage,
    /// Until the queue pair takes it.
    pub sealer: Option<Sealer>,
    pub opener: Option<Opener>,
    pub received: ReplayWindow,
    confirmation: Option<[u8; 16]>,
    sent_serial: u64,
    received_serial: u64,
    /// What a notice said. Anyone could have sent it, so it only explains a call that fails anyway.
    pub hint: Option<KeyFault>,
}

impl Secrets {
    pub fn new(
        key: Option<KeyId>,
        caller: Option<Caller>,
        handshake: HandshakeMessage,
    ) -> Box<Self> {
        Box::new(Self {
            key,
            caller,
            handshake,
            sealer: None,
            opener: None,
            received: ReplayWindow::default(),
            confirmation: None,
            sent_serial: 0,
            received_serial: 0,
            hint: None,
        })
    }

    pub fn install(&mut self, key: KeyId, keys: ChannelKeys) {
        (self.key, self.caller) = (Some(key), None);
        (self.sealer, self.opener) = (Some(keys.sealer), Some(keys.opener));
        self.confirmation = Some(keys.confirmation);
    }

    /// A closed channel only has to say goodbye.
    pub fn forget_traffic_keys(&mut self) {
        (self.caller, self.sealer, self.opener) = (None, None, None);
    }

    /// Marks a letter as this channel's.
    pub fn sign(&mut self, letter: &mut Letter, opens_channel: bool) {
        self.sent_serial += 1;
        letter.serial = self.sent_serial;
        letter.confirmation = self.confirmation.unwrap_or_default();
        letter.handshake = if opens_channel {
            self.handshake
        } else {
            [0; HANDSHAKE_BYTES]
        };
    }

    /// Refuses a replay, and if `must_confirm`, a letter from one who lacks the channel's keys.
    pub fn check(&mut self, letter: &Letter, must_confirm: bool) -> Result<(), DropReason> {
        if self.confirmation != Some(letter.confirmation) {
            return if must_confirm {
                Err(DropReason::Unconfirmed)
            } else {
                Ok(())
            };
        }
        if letter.serial <= self.received_serial {
            return Err(DropReason::Replayed);
        }
        self.received_serial = letter.serial;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rds_proto::mad::MAD_BYTES;

    use super::*;

    #[test]
    fn the_cluster_key_alone_does_not_speak_for_an_open_channel() {
        let mut secrets = Secrets::new(None, None, [0; _]);
        secrets.confirmation = Some([7; _]);
        let mut letter = Letter {
            from: [192, 0, 2, 1].into(),
            to: [192, 0, 2, 2].into(),
            serial: u64::MAX,
            confirmation: [0; _],
            handshake: [0; _],
            mad: [0; MAD_BYTES],
        };
        assert_eq!(secrets.check(&letter, true), Err(DropReason::Unconfirmed));
        assert_eq!(secrets.check(&letter, false), Ok(()));
        // Neither has used up the serial numbers.
        secrets.sign(&mut letter, false);
        assert_eq!(secrets.check(&letter, true), Ok(()));
    }
}
