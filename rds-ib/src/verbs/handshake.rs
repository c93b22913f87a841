//! Opening a channel: the connection manager's news, and the steps that follow at a flush.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use super::VerbsHca;
use super::channel::Stage;
use super::sys::{News, Space};
use crate::limits::VERBS_STEPS_PER_TURN;
use crate::{ChannelId, CloseReason, Event, LookupData, PrivateData, ServiceId, Time};

const CONSUMER_REJECT: u16 = 28;

pub(super) fn private_data(data: &LookupData) -> PrivateData {
    std::array::from_fn(|index| data[index])
}

fn reason_for(error: &io::Error) -> CloseReason {
    match error.kind() {
        ErrorKind::TimedOut => CloseReason::NoAnswer,
        kind => CloseReason::Io(kind),
    }
}

impl VerbsHca {
    /// Has a request accepted or rejected. Returns whether there was one.
    pub(super) fn answer_request(
        &mut self,
        id: ChannelId,
        step: Stage,
        data: &PrivateData,
    ) -> bool {
        match self.channels.get_mut(&id) {
            Some(channel) if channel.stage == Stage::Requested => channel.private_data = *data,
            _ => return false,
        }
        self.set_stage(id, step);
        true
    }

    pub(super) fn on_channel_news(&mut self, id: ChannelId, news: News, data: &LookupData) {
        let Some(channel) = self.channels.get_mut(&id) else {
            return;
        };
        let reason = match (news, channel.stage) {
            (News::AddressResolved, Stage::Resolving) => {
                match channel.id.as_mut().map(|cm_id| cm_id.resolve_route()) {
                    Some(Err(error)) => reason_for(&error),
                    _ => return,
                }
            }
            (News::Failed(error), Stage::Resolving) if error.kind() == ErrorKind::TimedOut => {
                return self.set_stage(id, Stage::ToResolve);
            }
            (News::RouteResolved, Stage::Resolving) => return self.set_stage(id, Stage::ToCall),
            (News::Reply, Stage::Calling) => {
                channel.private_data = private_data(data);
                return self.set_stage(id, Stage::ToConfirm);
            }
            (News::Established(_), Stage::Accepted) => return self.establish(id),
            (News::Rejected(CONSUMER_REJECT), Stage::Calling) => {
                CloseReason::Rejected(private_data(data))
            }
            (News::Rejected(reason), Stage::Calling) => CloseReason::Refused(reason),
            (News::Rejected(_) | News::Disconnected, _) => CloseReason::Disconnected,
            // An open channel gets this when its peer's link address changes.
            (News::Failed(error), _) => reason_for(&error),
            _ => return,
        };
        self.end(id, reason);
    }

    /// Each step is a few calls to the device's firmware, so a turn takes only so many.
    pub(super) fn advance_channels(&mut self, now: Time) {
        for _ in 0..VERBS_STEPS_PER_TURN {
            let Some(id) = self.due_channels.pop_front() else {
                return;
            };
            match self.stage(id) {
                Some(Stage::ToClose) => self.shut(now, id),
                Some(Stage::ToDestroy) => self.destroy(now, id),
                _ => {
                    if let Err(reason) = self.take_step(now, id) {
                        self.end(id, reason);
                    }
                }
            }
        }
    }

    fn take_step(&mut self, now: Time, id: ChannelId) -> Result<(), CloseReason> {
        let (Some(channel), Some(queues)) =
            (self.channels.get_mut(&id), &mut self.attachment.queues)
        else {
            return Ok(());
        };
        let failed = |error| reason_for(&error);
        // Once the peer has given up, the kernel refuses every step, and may have sent no event.
        let too_late = |error: io::Error| match error.kind() {
            ErrorKind::InvalidInput => CloseReason::Disconnected,
            _ => reason_for(&error),
        };
        if matches!(channel.stage, Stage::ToCall | Stage::ToAccept) {
            let pair = queues.create_queue_pair().map_err(|_| {
                self.counters.queue_pair_errors += 1;
                CloseReason::Device(
                    "no more queue pairs can be made: RLIMIT_MEMLOCK may be too low",
                )
            })?;
            self.by_queue_pair.insert(pair.number(), id);
            channel.pair = Some(pair);
        }
        let data = channel.private_data;
        match (channel.stage, &mut channel.id, &mut channel.pair) {
            (Stage::ToResolve, cm_id, _) => {
                let new = self.manager.create_id(Space::Channels, channel.tag);
                let cm_id = cm_id.insert(new.map_err(failed)?);
                cm_id.shorten_ack_timeout();
                let remote = SocketAddr::new(channel.peer, channel.service.rdma_port(channel.peer));
                cm_id.resolve_address(self.local, remote).map_err(failed)?;
                self.set_stage(id, Stage::Resolving);
            }
            (Stage::ToCall, Some(cm_id), Some(pair)) => {
                cm_id.connect(pair.number(), &data).map_err(failed)?;
                self.set_stage(id, Stage::Calling);
            }
            (Stage::ToConfirm, Some(cm_id), Some(pair)) => {
                channel.was_connected = true;
                pair.connect(cm_id).map_err(too_late)?;
                cm_id.confirm().map_err(too_late)?;
                if channel.service == ServiceId::LINUX {
                    self.tell(id, Event::Replied(id, data));
                }
                self.establish(id);
            }
            (Stage::ToAccept, Some(cm_id), Some(pair)) => {
                channel.was_connected = true;
                pair.connect(cm_id).map_err(too_late)?;
                cm_id.accept(pair.number(), &data).map_err(too_late)?;
                self.set_stage(id, Stage::Accepted);
            }
            (Stage::ToReject, Some(cm_id), _) => {
                // It fails if the peer has given up.
                let _ = cm_id.reject(&data);
                self.destroy(now, id);
            }
            _ => {}
        }
        Ok(())
    }
}
