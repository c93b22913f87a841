//! Telling trouble from load. On a busy host ports fill and sessions reconnect all the time, so a
//! symptom counts only if it lasts, with nothing moving, from one look at the daemon to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use rds_proto::datagram::SocketId;
use rds_proto::local::{Info, SessionState};

/// How long a queue must stand still.
const STANDSTILL: Duration = Duration::from_secs(1);
/// How long a session or the cluster is given to mend, once it can.
const RECOVERY: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    /// A socket here is full, and takes nothing more.
    Congested(SocketId),
    /// Besides, its owner reads nothing.
    Unread(SocketId),
    /// That port of that peer takes nothing more.
    Held(IpAddr, u16),
    /// Datagrams wait for a session that is not up.
    Unconnected(IpAddr),
    /// That user's sockets wait for its memory quota.
    Waiting(u32),
    /// Work waits for room in the store.
    StoreFull,
    Masterless,
}

impl Symptom {
    fn patience(self) -> Duration {
        match self {
            Self::Unconnected(_) | Self::Masterless => RECOVERY,
            _ => STANDSTILL,
        }
    }
}

/// For how long each present symptom has been seen without a break.
#[derive(Debug, Default)]
pub struct Course(BTreeMap<Symptom, Duration>);

impl Course {
    /// Takes in two looks that were `apart`.
    pub fn observe(&mut self, earlier: &Info, later: &Info, apart: Duration) {
        let lasted = |symptom| self.0.get(&symptom).copied().unwrap_or_default() + apart;
        let present = between(earlier, later).into_iter();
        self.0 = present.map(|symptom| (symptom, lasted(symptom))).collect();
    }

    pub fn forget(&mut self, symptom: Symptom) {
        self.0.remove(&symptom);
    }

    /// Those that it is too soon to judge.
    pub fn doubtful(&self) -> impl Iterator<Item = Symptom> {
        let doubtful = self.0.iter().filter(|&(it, &time)| time < it.patience());
        doubtful.map(|(&symptom, _)| symptom)
    }

    pub fn lasting(&self) -> BTreeSet<Symptom> {
        let lasting = self.0.iter().filter(|&(it, &time)| time >= it.patience());
        lasting.map(|(&symptom, _)| symptom).collect()
    }
}

fn between(earlier: &Info, later: &Info) -> Vec<Symptom> {
    let mut symptoms = Vec::new();

    let congested = |info: &Info| -> BTreeMap<_, _> {
        let sockets = (info.sockets.iter()).filter(|it| it.congested && !it.lingering);
        (sockets.map(|it| (it.id, (it.datagrams_received, it.receive_queue_bytes)))).collect()
    };
    let before = congested(earlier);
    for (id, (received, queued)) in congested(later) {
        if let Some((_, was_queued)) = before.get(&id).filter(|was| was.0 == received) {
            symptoms.push(Symptom::Congested(id));
            symptoms.extend((queued >= *was_queued).then_some(Symptom::Unread(id)));
        }
    }

    let held = |info: &Info| -> BTreeSet<_> {
        let sessions = (info.sessions.iter()).filter(|it| it.state == SessionState::Up);
        (sessions.flat_map(|it| it.held_ports.iter().map(|at| (it.peer, at.port, at.mark))))
            .collect()
    };
    let (before, now) = (held(earlier), held(later));
    symptoms.extend((before.intersection(&now)).map(|&(peer, port, _)| Symptom::Held(peer, port)));

    let waiting = (later.sessions.iter()).filter(|it| it.state != SessionState::Up);
    let waiting = waiting.filter(|it| it.queued_bytes > 0);
    symptoms.extend(waiting.map(|it| Symptom::Unconnected(it.peer)));

    let waiting = |info: &Info| -> BTreeSet<_> {
        let users = info.users.iter().filter(|it| it.waiting);
        (users.map(|it| (it.uid, it.sending_bytes, it.receiving_bytes))).collect()
    };
    let (before, now) = (waiting(earlier), waiting(later));
    symptoms.extend((before.intersection(&now)).map(|&(uid, ..)| Symptom::Waiting(uid)));

    let times_full = |info: &Info| {
        let counter = info.counters.iter().find(|it| it.name == "store_full");
        counter.map(|it| it.value)
    };
    symptoms.extend((times_full(later) > times_full(earlier)).then_some(Symptom::StoreFull));
    symptoms.extend(later.master.is_none().then_some(Symptom::Masterless));
    symptoms
}
