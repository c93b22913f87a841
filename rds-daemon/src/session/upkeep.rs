//! A session's turn: its timers, its transmissions, and its record.

use rds_ib::{Hca, Time};
use rds_proto::session::ControlFrame;
use rds_sock::shared::SharedMemory;

use super::first_calls::FirstCall;
use super::{Failure, Session, SessionKey, Sessions};
use crate::host::Host;
use crate::limits::{CREDIT_PROBE_TIME, IDLE_LANE_TIME, SETUP_TIME};
use crate::store::StoreMemory;
use crate::timers::Timer;

impl Session {
    /// Since when a socket here has been waiting on the peer, watching it or skipping it, if one has.
    pub(super) fn needed_since<M: StoreMemory, R: SharedMemory>(
        &self,
        host: &Host<M, R>,
    ) -> Option<Time> {
        let peer = self.stream.peer();
        [
            host.flows.busy_since(peer),
            host.watches.watched_since(peer),
            host.rosters.skipped_since(peer),
            self.owes_gaps_since
                .filter(|_| host.rosters.groups_at(peer).next().is_some()),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Sessions {
    /// Serves each session that something happened to, and saves it for the commit.
    pub fn serve_due<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) {
        while let Some(key) = self.due.pop_front() {
            let served = self.serve(host, hca, key);
            let session = &mut self.table[key.0];
            session.due = false;
            session.stream.save(&mut host.store);
            match served {
                Ok(Some(at)) => host
                    .timers
                    .set_by(Timer::Session(key), &mut session.alarm, at),
                Ok(None) => {}
                Err(failure) => self.fail(host, key, failure),
            }
        }
        self.disconnect_doomed(host, hca);
    }

    /// Returns when the session must next be served, if nothing happens to it sooner.
    fn serve<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        key: SessionKey,
    ) -> Result<Option<Time>, Failure> {
        let now = host.now;
        let mut next: Option<Time> = None;
        let mut wake_by = |at: Time| next = Some(next.map_or(at, |next| next.min(at)));

        let session = &mut self.table[key.0];
        let needed_since = session.needed_since(host);
        let announcing = std::mem::take(&mut session.announcing);
        let mut wanted = needed_since.is_some() || announcing;
        match &session.connection {
            Some(connection) if connection.is_up() => {
                session.loose_ends.reset();
                if session.owes_gaps_since.take().is_some() {
                    host.offer_gaps(session.stream.peer());
                }
                let saved = &mut session.stream.saved;
                saved.alternate = hca.known_ports(saved.peer).get(1).copied();
            }
            None if !wanted && session.stream.has_loose_ends() => {
                match session.loose_ends.next_call(now) {
                    at if at <= now => (wanted, session.redial_at) = (true, now),
                    at => wake_by(at),
                }
            }
            _ => {}
        }
        if session.connection.is_none() && wanted {
            if now < session.redial_at {
                wake_by(session.redial_at);
            } else if self.may_call(host, key) {
                self.table[key.0].deferred = false;
                self.dial(host, hca, key)?;
            } else {
                // A reason that was taken above must last until the call's turn.
                self.table[key.0].announcing = announcing || needed_since.is_none();
                return Ok(None);
            }
        }

        let Session {
            stream,
            connection,
            liveness,
            first_call,
            ..
        } = &mut self.table[key.0];
        if connection.is_some() && *first_call == FirstCall::InLine {
            // The peer has called us.
            *first_call = FirstCall::Allowed(now);
        }
        let blameless_until = first_call.answerable_since(now).max(self.awake_since);
        let check = match (needed_since, &connection) {
            (Some(since), _) => Some(liveness.check(
                host,
                stream.peer(),
                since.max(blameless_until),
                self.down_after,
            )),
            (None, Some(connection))
                if connection.grants.reserved > 0 || stream.has_loose_ends() =>
            {
                Some(liveness.probe_every(CREDIT_PROBE_TIME, liveness.heard_at, now))
            }
            (None, _) => None,
        };
        check.inspect(|check| wake_by(check.next));
        let Some(connection) = connection else {
            return Ok(next);
        };

        if !connection.is_up() {
            let deadline = connection.opened_at.max(self.awake_since) + SETUP_TIME;
            if now >= deadline {
                return Err(Failure::SetupTimeout);
            }
            wake_by(deadline);
            if connection.is_ringing() {
                if connection.unreached_at.take_if(|at| *at <= now).is_some() {
                    self.unreached.push(stream.peer());
                }
                connection.unreached_at.inspect(|&at| wake_by(at));
            }
        } else if check.is_some_and(|check| check.probe) && connection.control_frames.is_empty() {
            connection.control_frames.push_back(ControlFrame::Probe);
        }
        if let Some(duplex) = &mut connection.duplex {
            duplex.outbound.retry_at = None;
            if connection.sweep_at.take_if(|at| *at <= now).is_some()
                && duplex.outbound.sweep_lanes()
            {
                connection.sweep_at = Some(now + IDLE_LANE_TIME);
            }
        }

        connection.transmit(stream, host, hca)?;

        if let Some(duplex) = &mut connection.duplex {
            if duplex.outbound.lanes.take_stirred() {
                connection.sweep_at.get_or_insert(now + IDLE_LANE_TIME);
            }
            // A blocked channel brings its own event.
            let ack_at = duplex
                .inbound
                .ack_deadline(stream)
                .filter(|_| !connection.data.blocked);
            [ack_at, duplex.outbound.retry_at, connection.sweep_at]
                .into_iter()
                .flatten()
                .for_each(&mut wake_by);
        }
        Ok(next)
    }
}
