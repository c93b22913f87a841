//! Messages: lending buffers, posting them, and taking their completions.

use std::mem;

use super::channel::{Channel, Stage};
use super::sys::{Arrival, Completion, Fault, QueuePair, Queues};
use super::{Pending, VerbsHca};
use crate::limits::{MAX_SILENCE, VERBS_SEND_DEPTH, VERBS_SEND_SHARE};
use crate::tap::Direction;
use crate::time::earlier;
use crate::{ChannelId, CloseReason, Event, SendStatus, Time};

impl Channel {
    /// The fewer buffers are free, the fewer a channel may hold, so stalled ones leave some over.
    fn may_draft(&self, queues: &Queues) -> bool {
        let held = self.in_flight + self.pair.as_ref().map_or(0, QueuePair::drafts);
        held < VERBS_SEND_DEPTH && held * VERBS_SEND_SHARE < queues.free_send_buffers()
    }
}

impl VerbsHca {
    pub(super) fn draft_messages(
        &mut self,
        id: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let open = (self.channels.get_mut(&id)).filter(|channel| channel.stage == Stage::Open);
        let (Some(channel), Some(queues)) = (open, &mut self.attachment.queues) else {
            return SendStatus::Blocked;
        };
        let (tap, peer, form) = (&self.tap, channel.peer, channel.form(id));
        let fill = &mut |buffer: &mut [u8]| {
            let len = fill(buffer);
            if len > 0 {
                tap.message(Direction::Out, peer, form, &buffer[..len]);
            }
            len
        };
        while channel.may_draft(queues) {
            let pair = channel.pair.as_mut().expect("an open channel has one");
            let len = queues.draft(pair, fill);
            if len == 0 {
                return SendStatus::Drained;
            }
            if pair.drafts() == 1 {
                self.writers.push(id);
            }
            self.counters.messages_sent += 1;
            self.counters.bytes_sent += len as u64;
        }
        if !mem::replace(&mut channel.is_blocked, true) {
            self.blocked.push(id);
        }
        SendStatus::Blocked
    }

    /// Gives the device the buffers that were read, and then those that were filled.
    pub(super) fn post_buffers(&mut self, now: Time) {
        if let Some(Err(_)) = self.attachment.queues.as_mut().map(Queues::post_receives) {
            self.fail_device("the shared receive queue failed");
        }
        let mut writers = mem::take(&mut self.writers);
        for id in writers.drain(..) {
            self.post_messages(now, id);
        }
        self.writers = writers;
    }

    fn post_messages(&mut self, now: Time, id: ChannelId) {
        let (Some(channel), Some(queues)) =
            (self.channels.get_mut(&id), &mut self.attachment.queues)
        else {
            return;
        };
        let pair = channel
            .pair
            .as_mut()
            .expect("a channel with drafts has one");
        if channel.stage != Stage::Open {
            queues.discard_drafts(pair);
            return self.wake_senders();
        }
        channel.in_flight += pair.drafts();
        let deadline = *channel.deadline.get_or_insert(now + MAX_SILENCE);
        self.sweep_at = earlier(self.sweep_at, Some(deadline));
        if queues.post(pair).is_err() {
            self.fail_channel(id, Fault::Other);
        }
    }

    pub(super) fn take_completions(&mut self, now: Time) {
        let Some(queues) = &mut self.attachment.queues else {
            return;
        };
        let mut completions = mem::take(&mut self.completions);
        let were_free = queues.free_send_buffers();
        let polled = queues.poll(&mut completions);
        let has_more_room = queues.free_send_buffers() > were_free;
        for (number, completion) in completions.drain(..) {
            match (self.by_queue_pair.get(&number).copied(), completion) {
                (Some(id), Completion::Received(Ok(arrival))) => self.on_arrival(id, arrival),
                (Some(id), Completion::Sent(Ok(()))) => self.on_sent(now, id),
                (Some(id), Completion::Sent(Err(fault)) | Completion::Received(Err(fault))) => {
                    self.fail_channel(id, fault);
                }
                (None, Completion::Received(Ok(arrival))) => self.discard(arrival),
                (None, _) => {}
            }
        }
        self.completions = completions;
        if polled.is_err() {
            self.fail_device("the completion queue failed");
        }
        if has_more_room {
            self.wake_senders();
        }
    }

    fn on_arrival(&mut self, id: ChannelId, arrival: Arrival) {
        match self.channels.get_mut(&id) {
            Some(channel) if channel.stage == Stage::Open => {}
            // The RTU was lost, or its event has not been read yet.
            Some(channel) if channel.stage == Stage::Accepted => {
                // It fails in the second case.
                let _ = channel.id.as_mut().map(|cm_id| cm_id.notify_of_data());
                self.counters.established_by_data += 1;
                self.establish(id);
            }
            _ => return self.discard(arrival),
        }
        self.counters.messages_received += 1;
        self.counters.bytes_received += arrival.bytes() as u64;
        self.events.push_back(Pending::Message(id, arrival));
    }

    pub(super) fn discard(&mut self, arrival: Arrival) {
        if let Some(queues) = &mut self.attachment.queues {
            queues.read(arrival);
        }
    }

    fn on_sent(&mut self, now: Time, id: ChannelId) {
        if let Some(channel) = (self.channels.get_mut(&id)).filter(|it| it.stage == Stage::Open) {
            channel.in_flight -= 1;
            channel.deadline = (channel.in_flight > 0).then(|| now + MAX_SILENCE);
        }
    }

    fn wake_senders(&mut self) {
        let Some(queues) = &self.attachment.queues else {
            return;
        };
        self.blocked.retain(|&id| {
            let Some(channel) = (self.channels.get_mut(&id)).filter(|it| it.stage == Stage::Open)
            else {
                return false;
            };
            channel.is_blocked = !channel.may_draft(queues);
            if !channel.is_blocked {
                (self.events).push_back(Pending::Other(Some(id), Event::Writable(id)));
            }
            channel.is_blocked
        });
    }

    /// Ends a channel for its first fault. The rest are its buffers coming back.
    pub(super) fn fail_channel(&mut self, id: ChannelId, fault: Fault) {
        let reason = match fault {
            Fault::Oversized => CloseReason::Violation("a message is over the limit of 16 KiB"),
            Fault::InvalidRequest => CloseReason::Violation("its queue pair broke RC's rules"),
            Fault::Unacknowledged => CloseReason::RetriesExceeded,
            Fault::Refused => CloseReason::Device("the peer's queue pair refused a message"),
            Fault::Other => CloseReason::Device("the queue pair failed"),
        };
        if self.end(id, reason) {
            *match fault {
                Fault::Oversized => &mut self.counters.oversized_messages,
                Fault::Unacknowledged => &mut self.counters.retries_exceeded,
                _ => &mut self.counters.queue_pair_errors,
            } += 1;
        }
    }
}
