//! A channel's state, its deadline and its end.

use std::net::IpAddr;

use rds_proto::local::capture::Form;

use super::sys::{CmId, QueuePair};
use super::{Pending, VerbsHca};
use crate::limits::{VERBS_PATIENCE, VERBS_TIME_WAIT};
use crate::{Carrier, ChannelId, CloseReason, Endpoint, Event, PrivateData, ServiceId, Time};

/// A stage named `To...` is a step that waits for a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    // The caller
    ToResolve,
    Resolving,
    ToCall,
    Calling,
    ToConfirm,
    // The callee
    Requested,
    ToAccept,
    Accepted,
    // Both
    Open,
    ToReject,
    ToClose,
    /// The queue pair is stopped. It gives its buffers back, and its number is not used again
    /// while packets for it may be about.
    TimeWait,
    ToDestroy,
}

impl Stage {
    pub fn has_ended(self) -> bool {
        matches!(
            self,
            Self::ToReject | Self::ToClose | Self::TimeWait | Self::ToDestroy
        )
    }

    fn is_half_open(self) -> bool {
        matches!(self, Self::Requested | Self::ToAccept | Self::Accepted)
    }

    fn is_step(self) -> bool {
        use Stage::*;
        matches!(
            self,
            ToResolve | ToCall | ToConfirm | ToAccept | ToReject | ToClose | ToDestroy
        )
    }
}

pub(super) struct Channel {
    pub stage: Stage,
    pub peer: IpAddr,
    pub service: ServiceId,
    pub tag: u64,
    /// For the next message of the handshake, or from the peer's reply.
    pub private_data: PrivateData,
    pub pair: Option<QueuePair>,
    pub id: Option<CmId>,
    /// Whether the queue pair was ever joined to the peer's, and so may have taken buffers.
    pub was_connected: bool,
    pub was_open: bool,
    /// The route's when it opened, or zero.
    pub mtu: u32,
    /// Messages that are posted and have not completed.
    pub in_flight: usize,
    pub is_blocked: bool,
    pub deadline: Option<Time>,
}

impl Channel {
    /// What its messages are to a capture.
    pub fn form(&self, id: ChannelId) -> Form {
        Form::VerbsMessage {
            channel: id.number(),
            is_linux: self.service == ServiceId::LINUX,
        }
    }
}

impl VerbsHca {
    /// Adds a call of ours, or the peer's `request`.
    pub(super) fn add_channel(
        &mut self,
        now: Time,
        peer: IpAddr,
        endpoint: &Endpoint,
        mut request: Option<CmId>,
    ) -> ChannelId {
        let tag = self.next_serial();
        let mut stage = Stage::ToResolve;
        if let Some(request) = &mut request {
            request.set_tag(tag);
            stage = Stage::Requested;
            self.half_open += 1;
        }
        let channel = Channel {
            stage,
            peer,
            service: endpoint.service,
            tag,
            private_data: endpoint.private_data,
            pair: None,
            id: request,
            was_connected: false,
            was_open: false,
            mtu: 0,
            in_flight: 0,
            is_blocked: false,
            deadline: None,
        };
        let id = ChannelId(Carrier::Verbs.mark(tag));
        self.channels.insert(id, channel);
        self.set_deadline(id, now + VERBS_PATIENCE);
        id
    }

    pub(super) fn stage(&self, id: ChannelId) -> Option<Stage> {
        self.channels.get(&id).map(|channel| channel.stage)
    }

    pub(super) fn set_stage(&mut self, id: ChannelId, stage: Stage) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        self.half_open += usize::from(stage.is_half_open());
        self.half_open -= usize::from(channel.stage.is_half_open());
        channel.stage = stage;
        if stage == Stage::Open || stage.has_ended() {
            channel.deadline = None;
        }
        if stage.is_step() {
            self.due_channels.push_back(id);
        }
    }

    pub(super) fn set_deadline(&mut self, id: ChannelId, at: Time) {
        if let Some(channel) = self.channels.get_mut(&id) {
            channel.deadline = Some(at);
            self.wake_at(at);
        }
    }

    pub(super) fn establish(&mut self, id: ChannelId) {
        self.set_stage(id, Stage::Open);
        let route = (self.channels.get(&id)).and_then(|channel| self.route(channel.peer).ok());
        self.channels.entry(id).and_modify(|channel| {
            channel.was_open = true;
            channel.mtu = route.map_or(0, |route| route.mtu);
        });
        self.counters.channels_established += 1;
        self.tell(id, Event::Established(id));
    }

    /// Has a channel closed at the next flush. Returns whether it was live.
    pub(super) fn close(&mut self, id: ChannelId) -> bool {
        let is_live = self.stage(id).is_some_and(|stage| !stage.has_ended());
        if is_live {
            self.set_stage(id, Stage::ToClose);
        }
        is_live
    }

    /// The same, and tells the consumer.
    pub(super) fn end(&mut self, id: ChannelId, reason: CloseReason) -> bool {
        let stage = self.stage(id);
        let was_live = self.close(id);
        if was_live {
            tracing::debug!(?stage, %reason, "a verbs channel ended");
            self.tell(id, Event::Closed(id, reason));
        }
        was_live
    }

    pub(super) fn end_all(&mut self, reason: CloseReason) {
        for id in Vec::from_iter(self.channels.keys().copied()) {
            self.end(id, reason);
        }
    }

    /// Drops what has not been told of a channel that the consumer has ended.
    pub(super) fn forget_events(&mut self, id: ChannelId) {
        for _ in 0..self.events.len() {
            match self.events.pop_front() {
                Some(Pending::Message(of, arrival)) if of == id => self.discard(arrival),
                Some(Pending::Other(Some(of), _)) if of == id => {}
                other => self.events.extend(other),
            }
        }
    }

    pub(super) fn expire_channels(&mut self, now: Time) {
        let deadlines = (self.channels.iter())
            .filter_map(|(&id, channel)| Some((id, channel.stage, channel.deadline?)));
        for (id, stage, deadline) in Vec::from_iter(deadlines) {
            match stage {
                _ if now < deadline => self.wake_at(deadline),
                Stage::TimeWait => self.set_stage(id, Stage::ToDestroy),
                // The device's own retries may be endless.
                Stage::Open => {
                    self.counters.retries_exceeded += 1;
                    self.end(id, CloseReason::RetriesExceeded);
                }
                _ => {
                    self.counters.handshakes_timed_out += 1;
                    self.end(id, CloseReason::NoAnswer);
                }
            }
        }
    }

    /// Stops the queue pair, and tells the peer. Each call fails only if that is done already.
    pub(super) fn shut(&mut self, now: Time, id: ChannelId) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        if let Some(pair) = channel.pair.as_mut().filter(|_| channel.was_connected) {
            let _ = pair.stop();
        }
        // An open channel keeps its id, so that the kernel can repeat the DREQ. Dropping any
        // other's sends a REJ.
        channel.id = channel.id.take().filter(|_| channel.was_open);
        if let Some(cm_id) = &mut channel.id {
            let _ = cm_id.disconnect();
        }
        if channel.was_connected {
            self.set_stage(id, Stage::TimeWait);
            self.set_deadline(id, now + VERBS_TIME_WAIT);
        } else {
            self.destroy(now, id);
        }
    }

    pub(super) fn destroy(&mut self, now: Time, id: ChannelId) {
        let Some(pair) = self.channels.remove(&id).and_then(|channel| channel.pair) else {
            return;
        };
        // Some drivers drop the completions of a queue pair as they destroy it, and others leave
        // them, to be taken for those of the next with its number.
        self.take_completions(now);
        self.by_queue_pair.remove(&pair.number());
        if let Some(queues) = &mut self.attachment.queues {
            queues.destroy(pair);
        }
        self.take_completions(now);
    }
}
