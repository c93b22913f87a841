//! An adapter that has a cluster key: it opens each packet that arrives before anything is believed.

use std::ops::Range;

use rds_proto::mad::{CmBody, CmMessage};
use rds_proto::roce::{
    Bth, CrcKey, Envelope, Packet, RESET_TEXT_BYTES, Sealed, SealedConnected, TAG_BYTES,
    TAG_SURPLUS_BYTES, reset_packet,
};

use super::channel::{Channel, State};
use super::counters::DropReason;
use super::engine::Engine;
use super::paths::Way;
use super::secrets::Addressing;
use crate::tap::{Content, Leg};
use crate::{CloseReason, KeyFault, KeyId, Keyring, Link, Time};

impl Engine {
    /// Channels of a key that has gone are closed before the next packet is looked at. So are calls
    /// under a key that has just ceased to be preferred: their callees may be about to drop it.
    pub fn set_keys(&mut self, keys: Keyring) {
        let preferred = |keys: &Keyring| keys.keys()[0].id();
        let demoted = (self.keys.as_ref().map(preferred)).filter(|&old| old != preferred(&keys));
        let is_revoked = |channel: &Channel, key: KeyId| {
            let is_calling = matches!(channel.state, State::Requesting(_));
            keys.get(key).is_none() || (is_calling && demoted == Some(key))
        };
        let open = self.channels.iter().filter(|channel| !channel.is_closed());
        let revoked =
            open.filter(|channel| channel.key().is_some_and(|key| is_revoked(channel, key)));
        self.revoked = revoked.map(|channel| channel.id).collect();
        self.keys = Some(keys);
    }

    /// Returns false if there is none.
    #[inline]
    pub fn close_revoked(&mut self, now: Time) -> bool {
        let Some(id) = self.revoked.pop() else {
            return false;
        };
        if self
            .channels
            .get(id)
            .is_some_and(|channel| !channel.is_closed())
        {
            self.resources.counters.channels_revoked += 1;
            self.fail(now, id, CloseReason::Key(KeyFault::Removed));
        }
        true
    }

    /// Like [`on_packet`](Self::on_packet).
    #[inline]
    pub fn on_sealed_packet(
        &mut self,
        now: Time,
        link: &mut impl Link,
        index: usize,
        place: Range<usize>,
    ) -> Result<(), DropReason> {
        let arrival = link.arrival(index);
        let (way, leg) = (Way::of(&arrival), Leg::of(&arrival));
        match Sealed::parse(&mut link.arrival_mut(index)[place.clone()]) {
            Ok(Sealed::Connected(packet)) => {
                self.open_connected(now, way, leg, packet)?;
                let arrival = link.arrival(index);
                (self.resources.tap).packet(leg, Content::untagged(&arrival.bytes[place.clone()]));
                let plain = &arrival.bytes[place.start..place.end - TAG_SURPLUS_BYTES];
                let packet = Packet::parse(plain).map_err(|_| DropReason::Malformed)?;
                self.on_parsed(now, index, &arrival, place, packet, link)
            }
            Ok(Sealed::Reset {
                unknown,
                packet_number,
                text,
                tags,
            }) => {
                let shown = Content::withholding(text, size_of_val(tags));
                self.resources.tap.packet(leg, shown);
                let id = self.channels.by_peer_qpn(way.remote.ip(), unknown);
                let issuer = self.channels[id.ok_or(DropReason::StaleReset)?].node;
                let mut keys = self.keys.iter().flat_map(Keyring::keys);
                if !keys.any(|key| key.verifies_reset(issuer, text, tags)) {
                    return Err(DropReason::BadTag);
                }
                self.on_reset(now, way, unknown, packet_number)
            }
            Ok(Sealed::Envelope(mut envelope)) => {
                let addressing = self.open_envelope(now, way, leg, &mut envelope)?;
                let (letter, salt) = (envelope.letter(), envelope.label.salt);
                self.on_mad(
                    now,
                    way,
                    &letter.mad,
                    Some((addressing, &letter, salt)),
                    link,
                )
            }
            Err(_) => {
                let packet = &link.arrival(index).bytes[place];
                self.resources.tap.packet(leg, Content::whole(packet));
                self.on_unsealed(now, way, packet)
            }
        }
    }

    #[inline]
    fn open_connected(
        &mut self,
        now: Time,
        way: Way,
        leg: Leg,
        mut packet: SealedConnected<'_>,
    ) -> Result<(), DropReason> {
        let Err(reason) = self.decrypt(&mut packet) else {
            packet.restore();
            return Ok(());
        };
        self.show_unopened(leg, packet.header, packet.body);
        if matches!(reason, DropReason::UnknownQueuePair) {
            self.send_sealed_reset(now, way, &packet.bth, packet.packet_number);
        }
        Err(reason)
    }

    /// A body that failed to open may hold our key stream, so none is shown.
    fn show_unopened(&self, leg: Leg, header: &[u8], body: &[u8]) {
        (self.resources.tap).packet(leg, Content::withholding(header, body.len()));
    }

    #[inline]
    fn decrypt(&mut self, packet: &mut SealedConnected<'_>) -> Result<(), DropReason> {
        let id = self.channels.by_qpn(packet.bth.destination);
        let id = id.filter(|&id| !self.channels[id].is_closed());
        let id = id.ok_or(DropReason::UnknownQueuePair)?;
        let secrets = self.channels[id].secrets.as_mut();
        let secrets = secrets.ok_or(DropReason::NotEstablished)?;
        let opener = secrets.opener.as_mut().ok_or(DropReason::NotEstablished)?;
        if !secrets.received.is_new(packet.packet_number) {
            return Err(DropReason::Replayed);
        }
        if !opener.open(
            packet.generation,
            packet.packet_number,
            packet.header,
            packet.body,
        ) {
            return Err(DropReason::BadTag);
        }
        Ok(())
    }

    /// We cannot tell which key the offender's channel had. Even with two tags, no sealed packet is shorter.
    fn send_sealed_reset(&mut self, now: Time, way: Way, offender: &Bth, packet_number: u64) {
        if !self.may_answer_stray(now) {
            return;
        }
        let mut reset = [0; RESET_TEXT_BYTES + 2 * TAG_BYTES];
        let (text, room) = reset.split_at_mut(RESET_TEXT_BYTES);
        text.copy_from_slice(&reset_packet(offender, packet_number)[..RESET_TEXT_BYTES]);
        let keys = self.keys.iter().flat_map(Keyring::keys);
        for (tag, key) in room.as_chunks_mut().0.iter_mut().zip(keys) {
            *tag = key.reset_tag(self.paths.identity(), text);
        }
        self.resources.counters.resets_sent += 1;
        self.resources.push_readable(way, &reset);
    }

    fn open_envelope(
        &mut self,
        now: Time,
        way: Way,
        leg: Leg,
        envelope: &mut Envelope<'_>,
    ) -> Result<Addressing, DropReason> {
        let label = envelope.label;
        let Some(key) = self
            .keys
            .as_ref()
            .and_then(|keys| keys.get(KeyId(label.key_id)))
        else {
            self.show_unopened(leg, envelope.header, envelope.body);
            self.turn_away(
                now,
                way,
                label.reference,
                KeyFault::Unknown,
                Some(KeyId(label.key_id)),
            );
            return Err(DropReason::UnknownKey);
        };
        if !key.open(envelope) {
            self.show_unopened(leg, envelope.header, envelope.body);
            return Err(DropReason::BadTag);
        }
        let letter = envelope.letter();
        self.resources.tap.letter(leg, &letter);
        let addressing = Addressing {
            from: letter.from,
            to: letter.to,
            key: key.id(),
        };
        // Or anyone could have one host answer in another's name, by passing its mail on.
        if !self.paths.local_ports().contains(&letter.to) {
            self.turn_away(now, way, label.reference, KeyFault::OtherHost, None);
            return Err(DropReason::WrongNode);
        }
        Ok(addressing)
    }

    /// A plain packet gets no further than an explanation, for one operator or the other.
    #[cold]
    fn on_unsealed(&mut self, now: Time, way: Way, bytes: &[u8]) -> Result<(), DropReason> {
        let message = match Packet::parse(bytes) {
            Ok(Packet::Mad(mad)) if CrcKey::NONE.verifies(bytes) => CmMessage::parse(mad).ok(),
            Ok(Packet::Connected { .. }) => None,
            _ => return Err(DropReason::Malformed),
        };
        match message {
            Some(CmMessage {
                body: CmBody::Request(_),
                local_id,
                ..
            }) => {
                self.turn_away(now, way, local_id, KeyFault::Required, None);
            }
            Some(CmMessage {
                body: CmBody::Reject(notice),
                remote_id,
                ..
            }) => self.take_hint(way, remote_id, notice.reason),
            _ => {}
        }
        Err(DropReason::NotEncrypted)
    }
}
