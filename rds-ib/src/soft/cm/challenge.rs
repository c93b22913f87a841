//! A caller must return a cookie before it costs anything. That shows that it receives at its
//! address, and with a key, that its request is no recording.

use rds_proto::mad::{CmBody, Cookie, NO_COOKIE};

use super::incoming::Received;
use crate::soft::channel::State;
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;

impl Engine {
    /// Returns whether the request may be acted on. If not, it has been challenged.
    pub(super) fn is_proved(
        &mut self,
        received: &Received<'_>,
        cookie: &Cookie,
    ) -> Result<bool, DropReason> {
        let &Received {
            now, way, message, ..
        } = received;
        if !self.cookies.is_fresh(now, way.remote, message, cookie) {
            // Unlike other answers to strays these are not rationed, or a flood would keep peers out.
            let cookie = self.cookies.issue(now, way.remote, message);
            self.resources.counters.challenges_sent += 1;
            self.answer(received, CmBody::Challenge { cookie });
            return Ok(false);
        }
        match received.sealed {
            Some((.., salt)) if !self.seen_requests.note(now, salt) => Err(DropReason::Replayed),
            _ => Ok(true),
        }
    }

    pub(super) fn on_challenge(
        &mut self,
        received: &Received<'_>,
        cookie: Cookie,
    ) -> Result<(), DropReason> {
        if self.repeat_lookup(received, cookie) {
            return Ok(());
        }
        let id = self.addressee(received)?;
        let channel = &mut self.channels[id];
        let is_first = channel.offers.iter().all(|offer| offer.cookie == NO_COOKIE);
        let offer = (channel.offers.iter_mut()).find(|offer| offer.way == received.way);
        let (State::Requesting(retry), Some(offer)) = (&mut channel.state, offer) else {
            return Err(DropReason::UnexpectedMad);
        };
        if received.message.transaction != channel.transaction || offer.cookie == cookie {
            return Err(DropReason::UnexpectedMad);
        }
        offer.cookie = cookie;
        if is_first {
            *retry = self.resources.lateness.new_retry(received.now);
        }
        if let Some((secrets, (addressing, ..))) = channel.secrets.as_mut().zip(received.sealed) {
            (secrets.key, secrets.hint) = (Some(addressing.key), None);
        }
        self.send_kept(id, received.way);
        self.channels.arm(received.now, id);
        Ok(())
    }
}
