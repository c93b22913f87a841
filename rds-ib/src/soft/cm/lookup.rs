//! Service ID resolution (SIDR): one question to one host, with no channel and no manager.

use std::array;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use rds_proto::mad::{
    CmBody, CmMessage, Cookie, LookupReply, LookupRequest, LookupStatus, PortList,
};
use rds_proto::roce::{Qpn, TRANSPORT_VERSION};

use super::incoming::Received;
use crate::common::retry::Retry;
use crate::limits::{LOOKUP_PATIENCE, MAX_LOOKUPS};
use crate::soft::counters::DropReason;
use crate::soft::engine::Engine;
use crate::soft::paths::Way;
use crate::{
    Carrier, Event, Inquirer, LookupData, LookupId, OpenError, Routes, ServiceId, Time, Transport,
};

/// The private data is the transport version, padded, then the consumer's.
const DATA_OFFSET: usize = 4;
/// A request that may detour then names the node that it is for, since a remembered address may have changed hands.
const TARGET_OFFSET: usize = DATA_OFFSET + size_of::<LookupData>();
/// With a key, the cookie follows that, so that a recorded question is not answered.
const COOKIE_OFFSET: usize = TARGET_OFFSET + PortList::BYTES;

#[derive(Debug)]
struct Question {
    remote: IpAddr,
    message: CmMessage,
    /// The first try goes along the first, and later ones along all.
    ways: Vec<Way>,
    retry: Retry,
}

#[derive(Debug, Default)]
pub struct Lookups {
    serial: u32,
    /// An id is its question's transaction: a serial number above a random request ID.
    questions: BTreeMap<LookupId, Question>,
    timers: BTreeSet<(Time, LookupId)>,
    events: VecDeque<Event<'static>>,
}

impl Lookups {
    #[inline]
    pub fn take_event(&mut self) -> Option<Event<'static>> {
        self.events.pop_front()
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        if self.events.is_empty() {
            self.timers.first().map(|&(due_at, _)| due_at)
        } else {
            Some(Time::ZERO)
        }
    }
}

fn private_data<const N: usize>(data: &LookupData) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[0] = TRANSPORT_VERSION;
    bytes[DATA_OFFSET..TARGET_OFFSET].copy_from_slice(data);
    bytes
}

fn consumer_data(private_data: &[u8]) -> LookupData {
    array::from_fn(|i| private_data[DATA_OFFSET + i])
}

impl Engine {
    pub fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
        routes: &dyn Routes,
    ) -> Result<LookupId, OpenError> {
        let paths = self.resolve(now, remote, routes)?;
        let lookups = &mut self.lookups;
        if lookups.questions.len() >= MAX_LOOKUPS {
            return Err(OpenError::TooManyLookups { limit: MAX_LOOKUPS });
        }
        let request_id = self.random.u32(1..);
        lookups.serial = lookups.serial.wrapping_add(1);
        let id =
            LookupId(Carrier::Udp.mark(u64::from(lookups.serial) << 32 | u64::from(request_id)));
        let mut private_data = private_data(data);
        if super::may_detour(&paths, remote) {
            PortList::from_iter([remote]).emit(&mut private_data[TARGET_OFFSET..]);
        }
        let message = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: id.0,
            local_id: request_id,
            remote_id: 0,
            body: CmBody::Lookup(LookupRequest {
                service: service.0,
                private_data,
            }),
        };
        let retry = Retry::with_patience(now, LOOKUP_PATIENCE);
        lookups.timers.insert((retry.due_at, id));
        let ways = paths.iter().map(|path| path.way).collect();
        lookups.questions.insert(
            id,
            Question {
                remote,
                message,
                ways,
                retry,
            },
        );
        self.resources.counters.lookups_sent += 1;
        for addressing in self.addressings(remote, false) {
            self.send_mad(paths[0].way, addressing, &message);
        }
        Ok(id)
    }

    /// Repeats one question, or gives it up. Returns false if none is due.
    pub fn run_lookup_timer(&mut self, now: Time) -> bool {
        let lookups = &mut self.lookups;
        let Some(&(due_at, id)) = lookups.timers.first().filter(|(at, _)| *at <= now) else {
            return false;
        };
        lookups.timers.remove(&(due_at, id));
        let Some(mut question) = lookups.questions.remove(&id) else {
            return true;
        };
        if question.retry.advance(now) {
            self.resources.counters.cm_retries += 1;
            for &way in &question.ways {
                for addressing in self.addressings(question.remote, true) {
                    self.send_mad(way, addressing, &question.message);
                }
            }
            self.lookups.timers.insert((question.retry.due_at, id));
            self.lookups.questions.insert(id, question);
        } else {
            self.resources.counters.lookups_timed_out += 1;
            lookups.events.push_back(Event::LookedUp(id, None));
        }
        true
    }

    /// Asks again, with the cookie. Returns false if the challenge is for no question.
    pub(super) fn repeat_lookup(&mut self, received: &Received<'_>, cookie: Cookie) -> bool {
        let question = self
            .lookups
            .questions
            .get_mut(&LookupId(received.message.transaction));
        let Some(question) = question.filter(|question| {
            question.message.local_id == received.message.remote_id
                && question.ways.contains(&received.way)
                && received.sender() == Some(question.remote)
        }) else {
            return false;
        };
        if let CmBody::Lookup(request) = &mut question.message.body
            && request.private_data[COOKIE_OFFSET..] != cookie
        {
            request.private_data[COOKIE_OFFSET..].copy_from_slice(&cookie);
            let message = question.message;
            self.send_mad(received.way, received.answers_addressing(), &message);
        }
        true
    }

    pub(super) fn on_lookup(
        &mut self,
        received: &Received<'_>,
        request: &LookupRequest,
    ) -> Result<(), DropReason> {
        let asker = received.sender().unwrap_or(received.way.remote.ip());
        if !self.allowed.allows(asker) {
            return Err(DropReason::NotAllowed);
        }
        if self.rules.transport(asker) != Transport::Udp {
            return Err(DropReason::OtherTransport);
        }
        let service = ServiceId(request.service);
        let from = Inquirer {
            port: received.way.port,
            from: received.way.remote,
            transaction: received.message.transaction,
            request_id: received.message.local_id,
            service: service.0,
            addressing: received.answers_addressing(),
        };
        let same_version = request.private_data[0] == TRANSPORT_VERSION;
        let target = PortList::parse(&request.private_data[TARGET_OFFSET..]);
        if same_version
            && !target.is_empty()
            && !target
                .iter()
                .any(|node| self.paths.local_ports().contains(node))
        {
            return Err(DropReason::WrongNode);
        }
        // Without a key it needs no cookie: the answer keeps no state, and is no larger.
        let cookie = array::from_fn(|i| request.private_data[COOKIE_OFFSET + i]);
        if received.sealed.is_some() && same_version && !self.is_proved(received, &cookie)? {
            return Ok(());
        }
        // The limit also bounds the events that wait.
        if !self.lookup_answers.take(received.now) {
            self.resources.counters.stray_answers_suppressed += 1;
            return Ok(());
        }
        let nothing = &[0; size_of::<LookupData>()];
        if !same_version {
            self.reply_to_lookup(from, LookupStatus::UNSUPPORTED_VERSION, 0, nothing);
            return Err(DropReason::WrongVersion);
        }
        if self.services.contains(&service) {
            self.lookups.events.push_back(Event::Lookup {
                from,
                service,
                data: consumer_data(&request.private_data),
            });
        } else {
            self.answer_lookup(from, None, nothing);
        }
        Ok(())
    }

    pub fn answer_lookup(&mut self, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        let status = qpn.map_or(LookupStatus::UNSUPPORTED, |_| LookupStatus::VALID);
        self.reply_to_lookup(to, status, qpn.unwrap_or(0), data);
    }

    fn reply_to_lookup(&mut self, to: Inquirer, status: LookupStatus, qpn: u32, data: &LookupData) {
        let reply = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: to.transaction,
            local_id: to.request_id,
            remote_id: 0,
            body: CmBody::LookupReply(LookupReply {
                status,
                qpn: Qpn::new(qpn),
                service: to.service,
                q_key: 0,
                private_data: private_data(data),
            }),
        };
        self.resources.counters.lookups_answered += 1;
        self.send_mad(
            Way {
                port: to.port,
                remote: to.from,
            },
            to.addressing,
            &reply,
        );
    }

    pub(super) fn on_lookup_reply(
        &mut self,
        received: &Received<'_>,
        reply: &LookupReply,
    ) -> Result<(), DropReason> {
        let (lookups, id) = (&mut self.lookups, LookupId(received.message.transaction));
        let question = lookups.questions.get(&id);
        let question = question
            .filter(|question| question.message.local_id == received.message.local_id)
            .ok_or(DropReason::UnexpectedMad)?;
        if !question.ways.contains(&received.way)
            || received
                .sender()
                .is_some_and(|sender| sender != question.remote)
        {
            return Err(DropReason::WrongSource);
        }
        if reply.private_data[0] != TRANSPORT_VERSION {
            return Err(DropReason::WrongVersion);
        }
        lookups.timers.remove(&(question.retry.due_at, id));
        lookups.questions.remove(&id);
        let qpn = (reply.status == LookupStatus::VALID).then_some(reply.qpn.get());
        let answer = (qpn, consumer_data(&reply.private_data));
        lookups.events.push_back(Event::LookedUp(id, Some(answer)));
        Ok(())
    }
}
