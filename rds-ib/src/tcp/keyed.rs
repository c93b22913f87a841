//! An adapter that has a cluster key: each framed connection agrees on keys before its first frame.

use std::net::IpAddr;

use super::TcpHca;
use super::connection::{Protection, State};
use super::handshake::{ANSWER_BYTES, CALL_BYTES, Call, Offer};
use super::wire::Fault;
use crate::limits::TCP_MAX_HALF_OPEN;
use crate::{ChannelId, CloseReason, KeyFault, Keyring, Time};

/// What the lines that share one limit are about.
const REFUSALS: &str = "refused TCP connections";

impl TcpHca {
    /// Requires one of `keys` of every `tcp` peer from now on. Channels that have none of them close.
    pub fn set_keys(&mut self, keys: Keyring) {
        let revoked = self.table.all.iter().filter(|(_, connection)| {
            connection.state != State::Ended
                && match &connection.protection {
                    Protection::None => !connection.is_raw,
                    Protection::Due | Protection::Offered(_) => false,
                    Protection::Sealed(cipher) => keys.get(cipher.key).is_none(),
                }
        });
        for id in Vec::from_iter(revoked.map(|(&id, _)| id)) {
            self.counters.channels_revoked += u64::from(self.table.all[&id].state == State::Open);
            // The time only says when a lookup is dialled again: at once.
            self.end(Time::ZERO, id, CloseReason::Key(KeyFault::Removed));
        }
        self.keys = Some(keys);
    }

    /// What a new connection starts with.
    pub(super) fn protection(&self, is_raw: bool) -> Protection {
        match self.keys.is_some() && !is_raw {
            true => Protection::Due,
            false => Protection::None,
        }
    }

    /// Sends the first bytes on a framed connection that has just been dialled.
    pub(super) fn begin_call(&mut self, id: ChannelId) {
        let (Some(keys), Some(connection)) = (&self.keys, self.table.all.get_mut(&id)) else {
            return self.put_opening(id);
        };
        let ends = (self.local.ip(), connection.peer);
        let (offer, call) = Offer::new(&mut self.entropy, keys.clone(), ends);
        connection.protection = Protection::Offered(offer);
        self.append(id, |connection| connection.outbox.extend(call));
    }

    /// Acts on a call or an answer, and gives its length, or `None` while it is not whole.
    pub(super) fn take_handshake(
        &mut self,
        now: Time,
        id: ChannelId,
        bytes: &[u8],
    ) -> Result<Option<usize>, Fault> {
        let (Some(keys), Some(connection)) = (&self.keys, self.table.all.get_mut(&id)) else {
            return Err(Fault::Unexpected);
        };
        if let Protection::Offered(offer) = &mut connection.protection {
            let Some(cipher) = offer.finish(now, bytes)? else {
                return Ok(None);
            };
            keys.get(cipher.key).ok_or(Fault::Key(KeyFault::Removed))?;
            connection.protection = Protection::Sealed(Box::new(cipher));
            self.budget.spend_handshake();
            self.put_opening(id);
            return Ok(Some(ANSWER_BYTES));
        }
        let Some(call) = Call::parse(bytes)? else {
            return Ok(None);
        };
        let peer = connection.peer;
        match call.answer(now, &mut self.entropy, keys, (peer, self.local.ip())) {
            Ok((answer, cipher)) => {
                connection.protection = Protection::Sealed(Box::new(cipher));
                self.budget.spend_handshake();
                self.append(id, |connection| connection.outbox.extend(answer));
                self.set_apart(now, id);
                Ok(Some(CALL_BYTES))
            }
            Err(fault) => {
                if fault == Fault::Key(KeyFault::Unknown) && self.refusal_log.admits(now, REFUSALS)
                {
                    let theirs = call.keys[0];
                    tracing::warn!(%peer, "refused a peer with the wrong key: it has {theirs}, and this host {keys}");
                }
                Err(fault)
            }
        }
    }

    /// Moves a caller whose tag was right to where strangers cannot displace it.
    fn set_apart(&mut self, now: Time, id: ChannelId) {
        if self.table.half_open_keyed.len() >= TCP_MAX_HALF_OPEN
            && let Some(&oldest) = self.table.half_open_keyed.first()
        {
            self.counters.half_open_displaced += 1;
            self.end(now, oldest, CloseReason::NoAnswer);
        }
        self.table.half_open.remove(&id);
        self.table.half_open_keyed.insert(id);
    }

    /// A caller's own operator learns the reason from its `Closed`.
    pub(super) fn log_refusal(&mut self, now: Time, peer: IpAddr, fault: KeyFault) {
        if self.refusal_log.admits(now, REFUSALS) {
            tracing::warn!(%peer, "refused a TCP connection: {fault}");
        }
    }
}
