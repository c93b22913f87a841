//! Lookups: SIDR in the RDMA CM's UDP port space.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rds_proto::mad::{
    CmBody, CmMessage, IpHeader, LookupReply, LookupRequest, LookupStatus, PortSpace,
};
use rds_proto::roce::{Qpn, UDP_PORT};

use super::{Received, consumer_data, padded};
use crate::common::retry::Retry;
use crate::limits::{LOOKUP_PATIENCE, MAX_LOOKUPS};
use crate::roce::counters::DropReason;
use crate::roce::engine::Engine;
use crate::{Carrier, Event, Inquirer, LookupData, LookupId, OpenError, ServiceId, Time};

#[derive(Debug)]
struct Question {
    id: LookupId,
    remote: IpAddr,
    message: CmMessage,
    retry: Retry,
}

#[derive(Debug)]
pub struct Lookups {
    /// By request ID, which is the low half of the serial number.
    unanswered: BTreeMap<u32, Question>,
    timers: BTreeSet<(Time, u32)>,
    serial: u64,
}

impl Lookups {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        Self {
            unanswered: BTreeMap::new(),
            timers: BTreeSet::new(),
            serial: random.u32(..).into(),
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    fn take(&mut self, request_id: u32) -> Option<Question> {
        let question = self.unanswered.remove(&request_id)?;
        self.timers.remove(&(question.retry.due_at, request_id));
        Some(question)
    }
}

impl Engine {
    pub fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.check_peer(remote, service)?;
        if self.lookups.unanswered.len() >= MAX_LOOKUPS {
            return Err(OpenError::TooManyLookups { limit: MAX_LOOKUPS });
        }
        self.lookups.serial += 1;
        let id = LookupId(Carrier::Roce.mark(self.lookups.serial));
        let message = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: self.random.u64(..),
            local_id: self.lookups.serial as u32,
            remote_id: 0,
            body: CmBody::Lookup(LookupRequest {
                service: PortSpace::Udp.service(service.rdma_port(remote)),
                private_data: self.ip_header(remote).to_private_data(data),
            }),
        };
        self.resources.counters.lookups_sent += 1;
        self.ask(Question {
            id,
            remote,
            message,
            retry: Retry::with_patience(now, LOOKUP_PATIENCE),
        });
        Ok(id)
    }

    fn ask(&mut self, question: Question) {
        self.send_mad(question.remote, &question.message);
        let request_id = question.message.local_id;
        self.lookups
            .timers
            .insert((question.retry.due_at, request_id));
        self.lookups.unanswered.insert(request_id, question);
    }

    /// Repeats one question, or gives it up. Returns false if none is due.
    pub fn run_lookup_timer(&mut self, now: Time) -> bool {
        let due = self
            .lookups
            .timers
            .first()
            .copied()
            .filter(|&(at, _)| at <= now);
        let Some(mut question) = due.and_then(|(_, request_id)| self.lookups.take(request_id))
        else {
            return false;
        };
        if question.retry.advance(now) {
            self.resources.counters.cm_retries += 1;
            self.ask(question);
        } else {
            self.resources.counters.lookups_timed_out += 1;
            self.events
                .push_back((None, Event::LookedUp(question.id, None)));
        }
        true
    }

    pub(super) fn on_lookup_reply(
        &mut self,
        Received { peer, message, .. }: Received<'_>,
        reply: &LookupReply,
    ) -> Result<(), DropReason> {
        let asked = self.lookups.unanswered.get(&message.local_id);
        let id = asked.filter(|it| it.remote == peer).map(|it| it.id);
        let id = id.ok_or(DropReason::UnknownCommunicationId)?;
        self.lookups.take(message.local_id);
        let qpn = (reply.status == LookupStatus::VALID).then_some(reply.qpn.get());
        let answer = (qpn, consumer_data(&reply.private_data, 0));
        self.events
            .push_back((None, Event::LookedUp(id, Some(answer))));
        Ok(())
    }

    pub(super) fn on_lookup(
        &mut self,
        Received { now, peer, message }: Received<'_>,
        request: &LookupRequest,
    ) -> Result<(), DropReason> {
        IpHeader::parse(&request.private_data).ok_or(DropReason::UnsupportedMad)?;
        if !self.may_answer_stray(now) {
            return Ok(());
        }
        let from = Inquirer {
            addressing: None,
            port: Carrier::Roce.inquirer_port(),
            from: SocketAddr::new(peer, UDP_PORT),
            transaction: message.transaction,
            request_id: message.local_id,
            service: request.service,
        };
        match self.listener(peer, PortSpace::Udp, request.service) {
            None | Some(ServiceId::LINUX) => self.answer_lookup(from, None, &[0; _]),
            Some(service) => {
                let data = consumer_data(&request.private_data, IpHeader::BYTES);
                self.events.push_back((
                    None,
                    Event::Lookup {
                        from,
                        service,
                        data,
                    },
                ));
            }
        }
        Ok(())
    }

    pub fn answer_lookup(&mut self, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        let message = CmMessage {
            class_version: CmMessage::CLASS_VERSION,
            transaction: to.transaction,
            local_id: to.request_id,
            remote_id: 0,
            body: CmBody::LookupReply(LookupReply {
                status: qpn.map_or(LookupStatus::UNSUPPORTED, |_| LookupStatus::VALID),
                qpn: Qpn::new(qpn.unwrap_or(0)),
                service: to.service,
                q_key: PortSpace::UDP_Q_KEY,
                private_data: padded(data),
            }),
        };
        self.resources.counters.lookups_answered += 1;
        self.send_mad(to.from.ip(), &message);
    }
}
