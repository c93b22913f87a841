//! Lookups: a connection for one question and its answer, dialled again if it fails.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::TcpHca;
use super::connection::State;
use super::wire::Frame;
use crate::limits::{LOOKUP_PATIENCE, MAX_RETRY_INTERVAL, TCP_MAX_LOOKUPS};
use crate::{Carrier, ChannelId, Event, LookupData, LookupId, OpenError, ServiceId, Time};

#[derive(Clone, Debug)]
pub struct Question {
    id: LookupId,
    remote: IpAddr,
    pub service: ServiceId,
    pub data: LookupData,
    give_up_at: Time,
}

#[derive(Debug, Default)]
pub struct Lookups {
    serial: u64,
    unanswered: usize,
    /// The questions that are between two connections.
    resting: BTreeMap<(Time, LookupId), Box<Question>>,
}

impl Lookups {
    pub fn next_deadline(&self) -> Option<Time> {
        self.resting.first_key_value().map(|(&(at, _), _)| at)
    }
}

impl TcpHca {
    pub(super) fn start_lookup(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        let limit = TCP_MAX_LOOKUPS;
        if self.lookups.unanswered >= limit {
            return Err(OpenError::TooManyLookups { limit });
        }
        self.lookups.serial += 1;
        let id = LookupId(Carrier::Tcp.mark(self.lookups.serial));
        let question = Question {
            id,
            remote,
            service,
            data: *data,
            give_up_at: now + LOOKUP_PATIENCE,
        };
        self.ask(now, &question)?;
        self.lookups.unanswered += 1;
        self.counters.lookups_sent += 1;
        Ok(id)
    }

    fn ask(&mut self, now: Time, question: &Question) -> Result<(), OpenError> {
        let id = self.prepare_call(question.remote, false, now)?;
        self.table.set_deadline(id, Some(question.give_up_at));
        if let Some(connection) = self.table.all.get_mut(&id) {
            connection.question = Some(Box::new(question.clone()));
        }
        Ok(())
    }

    pub(super) fn ask_later(&mut self, now: Time, question: Box<Question>) {
        let at = (now + MAX_RETRY_INTERVAL).min(question.give_up_at);
        self.lookups.resting.insert((at, question.id), question);
    }

    /// Repeats one question, or gives it up. Returns false if none is due.
    pub(super) fn run_lookup_timer(&mut self, now: Time) -> bool {
        let first = self.lookups.resting.first_entry();
        let Some(due) = first.filter(|entry| entry.key().0 <= now) else {
            return false;
        };
        let question = due.remove();
        if question.give_up_at <= now {
            self.counters.lookups_timed_out += 1;
            self.finish_lookup(question.id, None);
        } else if self.ask(now, &question).is_err() {
            self.ask_later(now, question);
        }
        true
    }

    pub(super) fn on_answer(
        &mut self,
        now: Time,
        id: ChannelId,
        answer: (Option<u32>, LookupData),
    ) {
        let connection = self.table.all.get_mut(&id);
        if let Some(question) = connection.and_then(|connection| connection.question.take()) {
            self.finish_lookup(question.id, Some(answer));
        }
        self.leave(now, id);
    }

    fn finish_lookup(&mut self, id: LookupId, answer: Option<(Option<u32>, LookupData)>) {
        self.lookups.unanswered -= 1;
        self.events.push_back((None, Event::LookedUp(id, answer)));
    }

    pub(super) fn answer(&mut self, now: Time, id: ChannelId, qpn: Option<u32>, data: &LookupData) {
        if self.table.in_state(id, State::Asked).is_some() {
            self.counters.lookups_answered += 1;
            self.put(id, Frame::Answer(qpn, data));
            self.leave(now, id);
        }
    }
}
