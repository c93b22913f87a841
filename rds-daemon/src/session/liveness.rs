//! Whether a peer is up: judged only while it owes us an answer, or is watched.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::record::EventRecord;
use rds_sock::shared::SharedMemory;

use super::Sessions;
use crate::host::Host;
use crate::log_limits::Cause;
use crate::store::StoreMemory;

/// How many probes fit in the time that a peer has to answer one.
const PROBES_PER_VERDICT: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    #[default]
    Unknown,
    Up,
    Down,
}

#[derive(Debug, Default)]
pub struct Liveness {
    pub verdict: Verdict,
    pub heard_at: Time,
    probed_at: Time,
    /// Its members of groups are being skipped: it is down, by our own verdict or by the master's.
    skipped: bool,
    /// It has spoken since it was last down, and on the present connection.
    answers: bool,
    /// When the master last said that it is there. Its silence counts against its members from then.
    vouched_at: Time,
    /// New watchers of a peer last known to be up, who are told so when it next speaks.
    newcomers: BTreeSet<SocketId>,
}

/// What the passing of time calls for.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    pub probe: bool,
    pub next: Time,
}

impl Liveness {
    #[inline]
    pub fn hear<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, peer: IpAddr) {
        self.heard_at = host.now;
        if !self.answers || self.skipped || !self.newcomers.is_empty() {
            self.announce_up(host, peer);
        }
    }

    #[cold]
    fn announce_up<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) {
        self.set_skipped(host, peer, false);
        self.set_answers(host, peer, true);
        let event = EventRecord::PeerUp { peer };
        for watcher in std::mem::take(&mut self.newcomers) {
            host.tell(watcher, event);
        }
        if std::mem::replace(&mut self.verdict, Verdict::Up) != Verdict::Up {
            host.announce(peer, event);
            if host.may_log(Cause::Peer(peer)) {
                tracing::info!(%peer, "peer up");
            }
        }
    }

    pub fn set_answers<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        answers: bool,
    ) {
        self.answers = answers;
        host.set_answering(peer, answers);
    }

    pub fn set_skipped<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        skipped: bool,
    ) {
        if std::mem::replace(&mut self.skipped, skipped) != skipped {
            host.set_absent(peer, skipped);
        }
    }

    /// Sees to it that a new watcher learns how the peer is now.
    pub fn welcome<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        watcher: SocketId,
    ) {
        match self.verdict {
            Verdict::Unknown => {}
            Verdict::Up => drop(self.newcomers.insert(watcher)),
            Verdict::Down => host.tell(watcher, EventRecord::PeerDown { peer }),
        }
    }

    /// For a peer from whom an answer has been expected `since` then.
    pub fn check<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
        since: Time,
        down_after: Duration,
    ) -> Check {
        let silent_since = self.heard_at.max(since);
        let down_at = silent_since + down_after;
        if host.now >= down_at && self.verdict != Verdict::Down {
            self.verdict = Verdict::Down;
            self.set_answers(host, peer, false);
            self.newcomers.clear();
            host.counters.peers_down += 1;
            host.announce(peer, EventRecord::PeerDown { peer });
            if host.may_log(Cause::Peer(peer)) {
                tracing::warn!(%peer, "peer down: its datagrams wait until it answers");
            }
        }
        let skip_at = silent_since.max(self.vouched_at) + down_after;
        if host.now >= skip_at {
            self.set_skipped(host, peer, true);
        }
        let quiet_since = if self.newcomers.is_empty() {
            silent_since
        } else {
            Time::ZERO
        };
        let check = self.probe_every(down_after / PROBES_PER_VERDICT, quiet_since, host.now);
        let to_come = [down_at, skip_at].into_iter().filter(|&at| at > host.now);
        Check {
            next: to_come.fold(check.next, Time::min),
            ..check
        }
    }

    /// Calls for a probe after each `interval` of quiet.
    pub fn probe_every(&mut self, interval: Duration, quiet_since: Time, now: Time) -> Check {
        let due = quiet_since.max(self.probed_at) + interval;
        if now < due {
            return Check {
                probe: false,
                next: due,
            };
        }
        self.probed_at = now;
        Check {
            probe: true,
            next: now + interval,
        }
    }
}

impl Sessions {
    /// The master holds `peer` to be down. Unless we know better, its members are skipped at once,
    /// and it is probed until it answers.
    pub fn doubt<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, peer: IpAddr) {
        let of_late = self.down_after / 2;
        if peer != host.addr
            && let Ok(key) = self.open(host, peer)
        {
            let liveness = &mut self.touch(key).liveness;
            if liveness.verdict != Verdict::Up || host.now - liveness.heard_at > of_late {
                liveness.set_skipped(host, peer, true);
            }
        }
    }

    /// The master has heard from `peer`, so its members' datagrams wait for it again.
    pub fn vouch_for<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        peer: IpAddr,
    ) {
        if let Some(session) = self.touch_peer(peer) {
            session.liveness.vouched_at = host.now;
            session.liveness.set_skipped(host, peer, false);
        }
    }
}
