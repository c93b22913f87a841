//! The first frame each way: who the peer is now, and where the streams resume.

use rds_proto::local::record::EventRecord;
use rds_proto::session::{Hello, VERSION};
use rds_sock::shared::SharedMemory;

use super::{Failure, Stream};
use crate::host::Host;
use crate::limits::{ALLOWANCE_BYTES, MAX_UNACKED_BYTES};
use crate::log_limits::Cause;
use crate::store::{Cursor, StoreMemory};

/// Where a greeting says to go on from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Resumption {
    /// Our next run's offset, and its place in the log.
    pub offset: u64,
    pub log_cursor: Cursor,
    /// The peer's runs below this offset were paid for on an earlier connection.
    pub prepaid_until: u64,
}

/// The credit that a new connection's lanes start with. Were it given while a port is full, a peer
/// that kept reconnecting could grow that port's queue without end.
pub(super) fn allowance<M: StoreMemory, R: SharedMemory>(host: &mut Host<M, R>) -> u64 {
    if host.has_full_port() {
        0
    } else {
        ALLOWANCE_BYTES
    }
}

impl Stream {
    pub fn hello(&self, incarnation: u64, allowance: u64) -> Hello {
        Hello {
            version: VERSION,
            incarnation,
            session: self.saved.id,
            peer_session: self.saved.peer_id,
            received: self.saved.received,
            settled: self.saved.settled,
            sent: self.saved.sent,
            allowance: allowance as u32,
        }
    }

    pub fn greet<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hello: Hello,
    ) -> Result<Resumption, Failure> {
        if hello.version == 0 || hello.session == 0 || hello.incarnation == 0 {
            return Err(Failure::Protocol(
                "its greeting has no version or no identity",
            ));
        }
        // All of that may come without credit. Twice the limit leaves room for the run that crosses it.
        if hello.sent.saturating_sub(hello.settled) > 2 * MAX_UNACKED_BYTES {
            return Err(Failure::Protocol(
                "it claims more unacknowledged bytes than a session may have",
            ));
        }
        if hello.session != self.saved.peer_id {
            self.start_afresh(host)?;
            self.saved.peer_id = hello.session;
        }
        let last_incarnation =
            std::mem::replace(&mut self.saved.peer_incarnation, hello.incarnation);
        if last_incarnation != 0 && last_incarnation != hello.incarnation {
            let peer = self.peer();
            host.counters.peers_restarted += 1;
            host.announce(peer, EventRecord::PeerRestarted { peer });
            if host.may_log(Cause::Peer(peer)) {
                tracing::warn!(%peer, "the peer has lost its state");
            }
        }

        // A peer that spoke of an earlier session starts from zero when it hears our greeting.
        let (received, settled, sent) = if hello.peer_session == self.saved.id {
            (hello.received, hello.settled, hello.sent)
        } else {
            (0, 0, 0)
        };
        match self.find(&host.store, received) {
            Some(log_cursor) if (settled..=sent).contains(&self.saved.received) => Ok(Resumption {
                offset: received,
                log_cursor,
                prepaid_until: sent,
            }),
            _ => {
                // Under a new id the next connection makes the peer start from zero too.
                self.start_afresh(host)?;
                (self.saved.id, self.saved.peer_id) = (host.random.u64(1..), 0);
                Err(Failure::LostState)
            }
        }
    }

    /// For a peer that is new, or has forgotten us.
    fn start_afresh<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
    ) -> Result<(), Failure> {
        let drops_runs = !self.saved.log.is_empty();
        self.reset(host)?;
        if drops_runs {
            // A gap may be among them.
            host.owe_gaps_to(self.peer());
        }
        if self.saved.peer_id != 0 {
            host.counters.sessions_reset += 1;
            host.note_session_reset(self.peer());
        }
        Ok(())
    }
}
