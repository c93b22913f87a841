//! Sending a management datagram: as it is, or in an envelope.

use std::net::IpAddr;

use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::{ENVELOPE_BYTES, Envelope, HANDSHAKE_BYTES, Label, Letter, mad_packet};

use crate::ChannelId;
use crate::soft::engine::Engine;
use crate::soft::paths::Way;
use crate::soft::secrets::Addressing;

impl Engine {
    /// For a host whose key is not known: how to address a first try, or each copy of a repeat.
    /// Without a key, one `None`.
    pub(super) fn addressings(
        &self,
        to: IpAddr,
        is_repeat: bool,
    ) -> impl Iterator<Item = Option<Addressing>> + use<> {
        let from = self.paths.identity();
        let with_key = |index: usize| {
            let key = self.keys.as_ref()?.keys().get(index)?.id();
            Some(Addressing { from, to, key })
        };
        let second = with_key(1).filter(|_| is_repeat);
        [with_key(0)].into_iter().chain(second.map(Some))
    }

    /// Sends one of a channel's messages.
    pub(super) fn post(&mut self, id: ChannelId, way: Way, message: &CmMessage, is_repeat: bool) {
        let channel = &self.channels[id];
        // The goodbye of a channel whose key was removed goes under those that are left.
        let key = channel.key().filter(|&key| {
            self.keys
                .as_ref()
                .is_some_and(|keys| keys.get(key).is_some())
        });
        let (from, to) = (self.paths.identity(), channel.node);
        match key {
            Some(key) => self.send_mad(way, Some(Addressing { from, to, key }), message),
            None => {
                for addressing in self.addressings(to, is_repeat) {
                    self.send_mad(way, addressing, message);
                }
            }
        }
    }

    /// With a key, nothing is sent without an `addressing`.
    pub(super) fn send_mad(
        &mut self,
        way: Way,
        addressing: Option<Addressing>,
        message: &CmMessage,
    ) {
        let counters = &mut self.resources.counters;
        counters.rejects_sent += u64::from(matches!(message.body, CmBody::Reject(_)));
        let Some(keys) = &self.keys else {
            let packet = mad_packet(&message.to_bytes());
            return self.resources.push_readable(way, &packet);
        };
        let Some((Addressing { from, to, .. }, key)) =
            addressing.and_then(|it| Some((it, keys.get(it.key)?)))
        else {
            return;
        };
        let mut letter = Letter {
            from,
            to,
            serial: 0,
            confirmation: [0; 16],
            handshake: [0; HANDSHAKE_BYTES],
            mad: message.to_bytes(),
        };
        if !matches!(message.body, CmBody::Lookup(_) | CmBody::LookupReply(_))
            && let Some(id) = self.channels.by_communication_id(message.local_id)
            && self.channels[id].node == to
            && self.channels[id].remote.communication_id == message.remote_id
            && let Some(secrets) = &mut self.channels[id].secrets
        {
            let opens_channel = matches!(message.body, CmBody::Request(_) | CmBody::Reply(_));
            secrets.sign(&mut letter, opens_channel);
        }
        let label = Label {
            key_id: key.id().0,
            reference: match message.body {
                CmBody::Request(_) => message.local_id,
                _ => 0,
            },
            salt: self.entropy.draw(),
        };
        (self.resources.tap).letter(way.outward(false), &letter);
        let mut packet = [0; ENVELOPE_BYTES];
        key.seal(Envelope::arrange(&mut packet, label, &letter));
        self.resources.outbox.push_copy(&way, &packet, counters);
    }
}
