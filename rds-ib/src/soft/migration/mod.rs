//! Automatic path migration, for channels that have more than one path. `docs/paths.md` describes it.

mod moves;
mod search;
mod upkeep;

use std::time::Duration;

use self::search::Search;
use self::upkeep::Upkeep;
use super::counters::DropReason;
use super::paths::Way;
use super::rc::QueuePair;
use crate::Time;
use crate::limits::SUSPECT_SILENCE;

/// InfiniBand's migration states, each with the alternate path that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Packets carry MigReq.
    Migrated,
    /// Loaded here, and the peer has yet to show that it has loaded it too.
    Rearm(Loaded),
    Armed(Loaded),
}

/// A path, with the largest packet that the routes at both ends allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub way: Way,
    pub mtu: usize,
}

/// What a channel is to do at its next timer, because of something that happened elsewhere.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// The host would not send its packets.
    Search,
    /// One of this node's ports went down or came up.
    ReviewPorts,
    /// Another channel to the same node found that `from` has failed, and that `to` works.
    Leave { from: Way, to: Way },
    /// Another has gone back to the primary.
    Return(Way),
}

#[derive(Debug)]
pub struct Migration {
    pub stage: Stage,
    /// What the routes allow on the current path.
    mtu: usize,
    /// The path that the channel last left. Packets may still be on their way along it.
    pub previous: Option<Loaded>,
    /// The path of a LAP that awaits its APR.
    pub loading: Option<Loaded>,
    /// Of the latest LAP. They rise, so that a late one is known.
    pub transaction: u64,
    /// Whether the peer has been heard on the current path.
    followed: bool,
    /// Whether the current path is not the primary. Only the active side cares.
    away: bool,
    /// The highest number of a packet that came along the current path.
    newest_packet: u64,
    /// Since when the primary has answered every probe, and whether it owes an answer now.
    steady_since: Option<Time>,
    probing_primary: bool,
    upkeep: Upkeep,
    search: Option<Search>,
    /// When a search last ended with no fault found in the current path.
    cleared_at: Time,
    order: Option<Order>,
}

impl Migration {
    pub fn new(now: Time, mtu: usize, away: bool) -> Self {
        Self {
            stage: Stage::Migrated,
            mtu,
            previous: None,
            loading: None,
            transaction: 0,
            followed: true,
            away,
            newest_packet: 0,
            steady_since: None,
            probing_primary: false,
            upkeep: Upkeep::due_at(now),
            search: None,
            cleared_at: now,
            order: None,
        }
    }

    pub fn alternate(&self) -> Option<Loaded> {
        match self.stage {
            Stage::Migrated => None,
            Stage::Rearm(alternate) | Stage::Armed(alternate) => Some(alternate),
        }
    }

    /// The alternate, if this side may move to it.
    pub fn armed(&self) -> Option<Loaded> {
        self.alternate()
            .filter(|_| matches!(self.stage, Stage::Armed(_)))
    }

    /// The first packet that shows it to the peer leaves after `delay`.
    pub fn load(&mut self, now: Time, alternate: Loaded, delay: Duration) {
        self.stage = Stage::Rearm(alternate);
        self.loading = None;
        self.upkeep = Upkeep::due_at(now + delay);
    }

    /// Notes a packet that came along the current path.
    #[inline]
    pub fn on_packet(&mut self, now: Time, packet_number: u64, mig_req: bool) {
        // An older one may be from before the peer's last change of state.
        if packet_number <= self.newest_packet {
            return;
        }
        self.newest_packet = packet_number;
        if !self.followed {
            self.followed = true;
            self.upkeep = Upkeep::due_at(now);
        }
        if let (Stage::Rearm(alternate), false) = (self.stage, mig_req) {
            self.stage = Stage::Armed(alternate);
            self.upkeep = Upkeep::due_at(now);
        }
    }

    /// Judges a packet that came another way. Returns the path to follow the peer to, or none if
    /// the packet only left before the channel moved.
    pub fn judge_detour(
        &self,
        way: Way,
        packet_number: u64,
        mig_req: bool,
    ) -> Result<Option<Loaded>, DropReason> {
        if mig_req {
            let alternate = self.alternate().filter(|alternate| alternate.way == way);
            let follow = alternate.filter(|_| packet_number > self.newest_packet);
            follow.map(Some).ok_or(DropReason::BadMigration)
        } else if self.previous.is_some_and(|previous| previous.way == way) {
            Ok(None)
        } else {
            Err(DropReason::WrongSource)
        }
    }

    fn needs_upkeep(&self, passive: bool) -> bool {
        match self.stage {
            Stage::Armed(_) => !passive && self.away,
            // The peer may be gone for good. Its next packet, if there is one, starts the tries again.
            _ if self.upkeep.is_exhausted(self.newest_packet) => false,
            Stage::Migrated => !passive || !self.followed,
            Stage::Rearm(_) => true,
        }
    }

    /// When the peer's silence will call for a search.
    fn suspect_at(&self, queue_pair: &QueuePair) -> Option<Time> {
        let since = queue_pair.unanswered_since()?.max(self.cleared_at);
        Some(since + queue_pair.timeout() + SUSPECT_SILENCE)
    }

    fn end_search(&mut self, now: Time) {
        (self.search, self.cleared_at) = (None, now);
    }

    /// None for a channel that is idle, armed, and on its primary path.
    pub fn deadline(&self, queue_pair: &QueuePair, passive: bool) -> Option<Time> {
        let timers = [
            self.order.map(|_| Time::ZERO),
            self.search
                .as_ref()
                .map(Search::deadline)
                .or_else(|| self.suspect_at(queue_pair)),
            self.needs_upkeep(passive)
                .then(|| self.upkeep.deadline(self.newest_packet)),
        ];
        timers.into_iter().flatten().min()
    }
}
