//! A session's turn: its timers, its transmissions, and its record.

use std::net::IpAddr;

use rds_ib::{Hca, SendStatus, Time};
use rds_sock::shared::SharedMemory;

use super::congestion::OwnMap;
use super::inbound::is_short_of_room;
use super::numbering::Sources;
use super::{Failure, Framing, Kernel, Kernels};
use crate::host::Host;
use crate::limits::{MAX_KERNEL_OVERRUN_BYTES, SETUP_TIME, STORE_RETRY_TIME, TIDY_TIME};
use crate::store::StoreMemory;
use crate::timers::Timer;

impl Kernel {
    /// Since when a socket here has been waiting on the peer, or watching it, if one is.
    pub(super) fn needed_since<M: StoreMemory, R: SharedMemory>(
        &self,
        host: &Host<M, R>,
    ) -> Option<Time> {
        let peer = self.log.saved.peer;
        let since = [
            host.flows.busy_since(peer),
            host.watches.watched_since(peer),
        ];
        since.into_iter().flatten().min()
    }

    /// Stops taking messages while the store is nearly full, or the peer has gone far past our map.
    /// Returns whether it has stopped.
    fn hold_if_full<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) -> Result<bool, Failure> {
        let Some(connection) = self
            .connection
            .as_mut()
            .filter(|connection| connection.is_up)
        else {
            return Ok(false);
        };
        let port = connection.inbound.last_port;
        if connection.inbound.has_put_off {
            // All that was put off is sent again, so it is asked for only when much of it will fit.
            let is_full = is_short_of_room(host, port, MAX_KERNEL_OVERRUN_BYTES / 2);
            return is_full.then_some(true).ok_or(Failure::PutOff);
        }
        let is_full = self.framing == Framing::Stream
            && is_short_of_room(host, port, MAX_KERNEL_OVERRUN_BYTES);
        if std::mem::replace(&mut connection.held, is_full) != is_full {
            hca.hold(connection.channel, is_full);
            host.counters.linux_reads_held += u64::from(is_full);
        }
        if is_full {
            // We would not hear it, so its silence says nothing.
            self.liveness.heard_at = host.now;
        }
        Ok(is_full)
    }

    /// Sends all that the channel will take. Returns whether something is left for want of room.
    fn transmit<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        own_map: &OwnMap,
    ) -> bool {
        let Some(connection) = self
            .connection
            .as_mut()
            .filter(|connection| connection.is_up && !connection.blocked)
        else {
            return false;
        };
        let mut sources = Sources {
            log: &mut self.log,
            ready: &mut self.ready,
            peer_map: &mut self.map,
            own_map,
        };
        let (outbound, acknowledgement) =
            (&mut connection.outbound, connection.inbound.acknowledgement);
        if !outbound.has_work(&sources, acknowledgement) {
            return false;
        }
        let status = hca.send(
            host.now,
            connection.channel,
            &mut |buffer| match self.framing {
                Framing::Stream => outbound.write_stream(&mut sources, host, buffer),
                Framing::Fragments => {
                    outbound.write_fragment(&mut sources, host, acknowledgement, buffer)
                }
            },
        );
        connection.blocked = status == SendStatus::Blocked;
        outbound.keep_rest(host);
        !connection.blocked && outbound.has_work(&sources, acknowledgement)
    }
}

impl Kernels {
    /// Serves each session that something happened to, and saves it for the commit.
    #[inline]
    pub fn serve_due<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) {
        if std::mem::replace(&mut self.served_map_version, self.own_map.version)
            != self.own_map.version
        {
            self.due.extend(self.channels.values());
        }
        while let Some(peer) = self.due.pop_first() {
            let served = self.serve(host, hca, peer);
            let Some(kernel) = self.table.get_mut(&peer) else {
                continue;
            };
            kernel.log.save(&mut host.store);
            match served {
                Ok(Some(at)) => host
                    .timers
                    .set_by(Timer::Kernel(peer), &mut kernel.alarm, at),
                Ok(None) => {}
                Err(failure) => self.end(host, peer, Some(failure)),
            }
        }
        for channel in self.doomed.drain(..) {
            hca.disconnect(host.now, channel);
        }
    }

    /// Returns when the session must next be served, if nothing happens to it sooner.
    fn serve<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        peer: IpAddr,
    ) -> Result<Option<Time>, Failure> {
        let now = host.now;
        let mut next: Option<Time> = None;
        let mut wake_by = |at: Time| next = Some(next.map_or(at, |next| next.min(at)));
        let Some(kernel) = self.table.get_mut(&peer) else {
            return Ok(None);
        };
        let needed_since = kernel.needed_since(host);
        // Over TCP, a kernel with the lower address calls again by itself.
        let is_ours_to_call = kernel.framing == Framing::Fragments || host.addr < peer;
        let may_be_called = is_ours_to_call && now < kernel.called_until;
        let is_examined = kernel.examined_at == Some(now);
        if kernel.connection.is_none() && (needed_since.is_some() || may_be_called || is_examined) {
            match kernel.redial_at {
                at if at <= now => self.dial(host, hca, peer)?,
                at => wake_by(at),
            }
        }

        let Some(kernel) = self.table.get_mut(&peer) else {
            return Ok(None);
        };
        let is_held = kernel.hold_if_full(host, hca)?;
        let check = needed_since.map(|since| {
            kernel
                .liveness
                .check(host, peer, since.max(self.awake_since), self.down_after)
        });
        check.inspect(|check| wake_by(check.next));
        match &mut kernel.connection {
            Some(connection) if connection.is_up => {
                if check.is_some_and(|check| check.probe) {
                    connection.outbound.numbering.probe();
                }
                // A buffer that is in use every turn would be grown again every turn.
                if now - kernel.liveness.heard_at >= TIDY_TIME {
                    connection.inbound.shrink();
                    connection.outbound.shrink();
                } else {
                    wake_by(kernel.liveness.heard_at + TIDY_TIME);
                }
            }
            Some(connection) => {
                let deadline = connection.opened_at.max(self.awake_since) + SETUP_TIME;
                if now >= deadline {
                    return Err(Failure::SetupTimeout);
                }
                wake_by(deadline);
            }
            None if needed_since.is_none() => kernel.log.drop_idle(host),
            None => {}
        }
        if kernel.transmit(host, hca, &self.own_map) | is_held {
            wake_by(now + STORE_RETRY_TIME);
        }
        Ok(next)
    }
}
