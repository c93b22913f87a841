//! Lookups, by SIDR. The kernel would repeat one only after four seconds, so each attempt of ours
//! is a new one.

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::sys::{CmId, News, Space};
use super::{Pending, VerbsHca};
use crate::limits::{LOOKUP_PATIENCE, VERBS_LOOKUP_RETRY, VERBS_MAX_LOOKUPS, VERBS_STEPS_PER_TURN};
use crate::{Carrier, Event, Inquirer, LookupData, LookupId, OpenError, ServiceId, Time};

type Answer = (Option<u32>, LookupData);

/// A question of ours.
pub(super) struct Lookup {
    remote: SocketAddr,
    data: LookupData,
    tag: u64,
    attempt: Option<CmId>,
    has_route: bool,
    retry_at: Time,
    deadline: Time,
}

/// A peer's question.
pub(super) struct Inquiry {
    id: CmId,
    pub answer: Option<Answer>,
}

impl VerbsHca {
    pub(super) fn start_lookup(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.check_reach(remote, service)?;
        if service == ServiceId::LINUX {
            let cause = io::Error::new(io::ErrorKind::Unsupported, "a kernel answers no lookups");
            return Err(OpenError::NoRoute { remote, cause });
        }
        let limit = VERBS_MAX_LOOKUPS;
        if self.lookups.len() >= limit {
            return Err(OpenError::TooManyLookups { limit });
        }
        let tag = self.next_serial();
        let lookup = Lookup {
            remote: SocketAddr::new(remote, service.rdma_port(remote)),
            data: *data,
            tag,
            attempt: None,
            has_route: false,
            retry_at: now + VERBS_LOOKUP_RETRY,
            deadline: now + LOOKUP_PATIENCE,
        };
        self.wake_at(lookup.retry_at);
        let id = LookupId(Carrier::Verbs.mark(tag));
        self.lookups.insert(id, lookup);
        self.due_lookups.push_back(id);
        Ok(id)
    }

    pub(super) fn on_lookup_news(&mut self, id: LookupId, news: News, data: &LookupData) {
        let Some(lookup) = self.lookups.get_mut(&id) else {
            return;
        };
        match news {
            News::AddressResolved => {
                lookup
                    .attempt
                    .take_if(|attempt| attempt.resolve_route().is_err());
            }
            News::Failed(error) if error.kind() == io::ErrorKind::TimedOut && !lookup.has_route => {
                lookup.attempt = None;
                self.due_lookups.push_back(id);
            }
            News::RouteResolved => {
                lookup.has_route = true;
                self.due_lookups.push_back(id);
            }
            News::Established(qpn) => self.finish_lookup(id, Some((Some(qpn), *data))),
            News::Declined => self.finish_lookup(id, Some((None, *data))),
            _ => {}
        }
    }

    fn finish_lookup(&mut self, id: LookupId, answer: Option<Answer>) {
        self.lookups.remove(&id);
        (self.events).push_back(Pending::Other(None, Event::LookedUp(id, answer)));
    }

    pub(super) fn expire_lookups(&mut self, now: Time) {
        for id in Vec::from_iter(self.lookups.keys().copied()) {
            let lookup = self.lookups.get_mut(&id).expect("it was just listed");
            if lookup.deadline <= now {
                self.counters.lookups_timed_out += 1;
                self.finish_lookup(id, None);
                continue;
            }
            if lookup.retry_at <= now {
                (lookup.attempt, lookup.has_route) = (None, false);
                lookup.retry_at = now + VERBS_LOOKUP_RETRY;
                self.due_lookups.push_back(id);
            }
            let at = lookup.retry_at.min(lookup.deadline);
            self.wake_at(at);
        }
    }

    pub(super) fn on_inquiry(
        &mut self,
        mut id: CmId,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) {
        if self.inquiries.len() >= VERBS_MAX_LOOKUPS {
            self.counters.refused_over_limit += 1;
            return;
        }
        let transaction = self.next_serial();
        id.set_tag(transaction);
        (self.inquiries).insert(transaction, Inquiry { id, answer: None });
        let from = Inquirer {
            addressing: None,
            port: Carrier::Verbs.inquirer_port(),
            from: SocketAddr::new(remote, 0),
            transaction,
            request_id: 0,
            service: service.0,
        };
        let data = *data;
        (self.events).push_back(Pending::Other(
            None,
            Event::Lookup {
                from,
                service,
                data,
            },
        ));
    }

    /// Sends questions and answers. What fails is left to the asker's next attempt.
    pub(super) fn advance_lookups(&mut self) {
        for _ in 0..VERBS_STEPS_PER_TURN.min(self.due_lookups.len()) {
            let due = self.due_lookups.pop_front();
            let lookup = due.and_then(|id| self.lookups.get_mut(&id));
            let Some(lookup) = lookup.filter(|_| self.attachment.can_call()) else {
                continue;
            };
            match &mut lookup.attempt {
                None => {
                    let attempt = self.manager.create_id(Space::Lookups, lookup.tag).ok();
                    lookup.attempt = attempt.and_then(|mut attempt| {
                        attempt.resolve_address(self.local, lookup.remote).ok()?;
                        Some(attempt)
                    });
                }
                Some(attempt) if lookup.has_route => {
                    let sent = attempt.connect(0, &lookup.data);
                    self.counters.lookups_sent += u64::from(sent.is_ok());
                }
                Some(_) => {}
            }
        }
        // Those that the consumer was told of and left unanswered are rejected as they are dropped.
        let is_all_told = self.events.is_empty();
        self.inquiries.retain(|_, Inquiry { id, answer }| {
            let sent = match answer {
                Some((Some(qpn), data)) => id.accept(*qpn, data),
                Some((None, data)) => id.reject(data),
                None => return !is_all_told,
            };
            self.counters.lookups_answered += u64::from(sent.is_ok());
            false
        });
    }

    pub(super) fn stop_attempts(&mut self) {
        self.inquiries.clear();
        for lookup in self.lookups.values_mut() {
            (lookup.attempt, lookup.has_route) = (None, false);
        }
    }
}
