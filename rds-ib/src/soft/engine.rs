//! The adapter apart from its link: hands timers and messages to channels, and queues the results.

use std::collections::VecDeque;
use std::ops::Range;
use std::{fmt, mem};

use ringbuf::LocalRb;
use ringbuf::storage::Heap;
use ringbuf::traits::Observer;

use super::Resources;
use super::cm::{Lookups, NOTICE_LIMITS, NoticeLimits};
use super::paths::{PathCache, ReducedPaths};
use super::rc::Failure;
use super::table::ChannelTable;
use crate::common::pool::Span;
use crate::common::retry::StrayAllowance;
use crate::crypto::{Cookies, SeenSalts};
use crate::limits::{ACK_ALONG_BYTES, BUSY_TURN_BYTES, COMPLETION_QUEUE_ENTRIES};
use crate::link::header_bytes;
use crate::time::earlier;
use crate::{
    AllowList, ChannelId, CloseReason, Entropy, Keyring, PeerRules, PrivateData, Routes,
    SendStatus, ServiceId, Time,
};

/// The most that one packet or timer completes: a channel closed or established, and one more.
const COMPLETIONS_PER_STEP: usize = 2;

/// An event, before it borrows its bytes.
#[derive(Debug)]
pub enum Completion {
    Request(ServiceId, PrivateData),
    Established,
    /// A message that lies in the link's current batch.
    Message {
        arrival: usize,
        bytes: Range<usize>,
    },
    /// A message that waited in the reorder pool.
    Reordered(Span),
    Closed(CloseReason),
}

pub struct Engine {
    pub(super) guid: u64,
    pub(super) random: fastrand::Rng,
    pub(super) services: Vec<ServiceId>,
    pub(super) rules: PeerRules,
    pub(super) allowed: AllowList,
    pub(super) keys: Option<Keyring>,
    pub(super) entropy: Entropy,
    pub(super) cookies: Cookies,
    pub(super) seen_requests: SeenSalts,
    /// Channels whose key has been removed.
    pub(super) revoked: Vec<ChannelId>,
    pub(super) notice_limits: NoticeLimits,
    pub(super) channels: ChannelTable,
    pub(super) paths: PathCache,
    pub(super) reduced_paths: ReducedPaths,
    pub(super) lookups: Lookups,
    pub(super) resources: Resources,
    completions: LocalRb<Heap<(ChannelId, Completion)>>,
    /// The channel whose gap has just closed. Its early messages go ahead of the next packet.
    pub(super) catching_up: Option<ChannelId>,
    /// The channels that the next flush visits, so that it never looks at idle ones.
    touched: Vec<ChannelId>,
    writable: VecDeque<ChannelId>,
    turn_bytes: usize,
    strays: StrayAllowance,
    /// Apart, so that strays cannot use it up where lookups are authenticated.
    pub(super) lookup_answers: StrayAllowance,
}

impl Engine {
    pub fn new(seed: u64, paths: PathCache, resources: Resources) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut entropy = Entropy::predictable(!seed);
        Self {
            guid: random.u64(1..),
            random,
            services: Vec::new(),
            rules: PeerRules::default(),
            allowed: AllowList::default(),
            keys: None,
            cookies: Cookies::new(&mut entropy),
            entropy,
            seen_requests: SeenSalts::default(),
            revoked: Vec::new(),
            notice_limits: NOTICE_LIMITS,
            channels: ChannelTable::default(),
            paths,
            reduced_paths: ReducedPaths::default(),
            lookups: Lookups::default(),
            resources,
            completions: LocalRb::new(COMPLETION_QUEUE_ENTRIES),
            catching_up: None,
            touched: Vec::new(),
            writable: VecDeque::new(),
            turn_bytes: 0,
            strays: StrayAllowance::default(),
            lookup_answers: StrayAllowance::default(),
        }
    }

    /// Whether the completion queue can take what one more packet or timer may cause.
    #[inline]
    pub fn can_step(&self) -> bool {
        self.completions.vacant_len() >= COMPLETIONS_PER_STEP
    }

    #[inline]
    pub fn complete(&mut self, id: ChannelId, completion: Completion) {
        let pushed = self.completions.try_push((id, completion));
        assert!(
            pushed.is_ok(),
            "a step began without room for its completions"
        );
    }

    #[inline]
    pub fn take_completion(&mut self) -> Option<(ChannelId, Completion)> {
        self.completions.try_pop()
    }

    pub fn take_writable(&mut self) -> Option<ChannelId> {
        loop {
            let id = self.writable.pop_front()?;
            if self
                .channels
                .get(id)
                .is_some_and(|channel| !channel.is_closed())
            {
                return Some(id);
            }
        }
    }

    pub fn may_answer_stray(&mut self, now: Time) -> bool {
        let allowed = self.strays.take(now);
        if !allowed {
            self.resources.counters.stray_answers_suppressed += 1;
        }
        allowed
    }

    #[inline]
    pub(super) fn touch(&mut self, id: ChannelId) {
        if !mem::replace(&mut self.channels[id].touched, true) {
            self.touched.push(id);
        }
    }

    /// Completes one early message whose turn has come. Returns false if there is none.
    #[inline]
    pub fn catch_up(&mut self) -> bool {
        let Some(id) = self.catching_up else {
            return false;
        };
        let queue_pair = self
            .channels
            .get_mut(id)
            .and_then(|channel| channel.queue_pair());
        match queue_pair.and_then(|qp| qp.take_ready(&mut self.resources.reorder_pool)) {
            Some(span) => self.complete(id, Completion::Reordered(span)),
            None => self.catching_up = None,
        }
        self.catching_up.is_some()
    }

    /// Handles one timer, or one refusal by the interface. Returns false if none is due.
    pub fn run_timer(&mut self, now: Time, routes: &dyn Routes) -> bool {
        if let Some((id, bytes)) = self.resources.outbox.take_too_big() {
            if let Some(channel) = self.channels.get(id).filter(|channel| !channel.is_closed()) {
                let bytes = bytes + header_bytes(channel.node);
                self.on_failure(now, id, Failure::BlackHole(bytes));
            }
            return true;
        }
        let Some((due_at, id)) = self.channels.take_expired(now) else {
            return self.run_lookup_timer(now);
        };
        self.resources.lateness.on_timer(now, due_at);
        match self.channels[id].queue_pair() {
            Some(queue_pair) => {
                match queue_pair.handle_timeout(now, &mut self.resources.counters) {
                    Ok(()) => {
                        self.touch(id);
                        self.run_migration(now, id, routes);
                    }
                    Err(failure) => self.on_failure(now, id, failure),
                }
            }
            None => self.on_cm_timer(now, id),
        }
        self.channels.arm(now, id);
        true
    }

    fn on_failure(&mut self, now: Time, id: ChannelId, failure: Failure) {
        let reason = match failure {
            Failure::Silence => {
                self.resources.counters.channels_timed_out += 1;
                CloseReason::RetriesExceeded
            }
            Failure::BlackHole(bytes) => {
                self.resources.counters.mtu_reductions += 1;
                self.reduced_paths.on_too_big(self.channels[id].way, bytes);
                self.paths.forget_routes(self.channels[id].node);
                CloseReason::MtuShrank
            }
        };
        self.fail(now, id, reason);
    }

    pub fn send(
        &mut self,
        now: Time,
        id: ChannelId,
        host_queue: impl FnOnce(u8) -> usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let channel = self.channels.get_mut(id);
        let Some((port, queue_pair)) =
            channel.and_then(|channel| Some((channel.way.port, channel.queue_pair()?)))
        else {
            return SendStatus::Blocked;
        };
        queue_pair.limit_host_queue(|| host_queue(port));
        let busy = self.turn_bytes >= BUSY_TURN_BYTES;
        let (status, bytes) = queue_pair.write(now, busy, &mut self.resources, fill);
        self.turn_bytes += bytes;
        self.touch(id);
        status
    }

    /// Has every channel that something happened to fill the outbox, and sets its timer.
    pub fn gather(&mut self, now: Time) {
        let takes_acks_along = mem::take(&mut self.turn_bytes) >= ACK_ALONG_BYTES;
        let channels = &mut self.channels;
        self.touched.retain(|&id| {
            let Some(channel) = channels.get_mut(id) else {
                return false;
            };
            let mig_req = channel.mig_req();
            channel.touched = channel.queue_pair().is_some_and(|queue_pair| {
                if takes_acks_along {
                    queue_pair.hurry_ack(now);
                }
                queue_pair.transmit(now, mig_req, &mut self.resources);
                if queue_pair.take_writable(&self.resources.send_pool) {
                    self.writable.push_back(id);
                }
                queue_pair.wants_to_transmit(now)
            });
            channels.arm(now, id);
            channels[id].touched
        });
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let outbox = &self.resources.outbox;
        let has_events = !self.completions.is_empty()
            || !self.writable.is_empty()
            || self.catching_up.is_some()
            || !self.revoked.is_empty()
            || outbox.has_too_big();
        let has_output = !self.touched.is_empty() || !outbox.is_empty();
        let flush_at = outbox.retry_at().or(has_output.then_some(Time::ZERO));
        if has_events {
            return Some(Time::ZERO);
        }
        earlier(
            flush_at,
            earlier(self.channels.next_timer(), self.lookups.next_deadline()),
        )
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("guid", &self.guid)
            .field("channels", &self.channels)
            .finish_non_exhaustive()
    }
}
