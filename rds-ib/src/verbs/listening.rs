//! Listeners, and the admission of what comes to them.

use super::attachment::ANCHOR;
use super::handshake::private_data;
use super::sys::{CmId, Space};
use super::{VerbsError, VerbsHca};
use crate::limits::{VERBS_MAX_CHANNELS, VERBS_MAX_HALF_OPEN, VERBS_REOPEN_INTERVAL};
use crate::{Carrier, Endpoint, Event, LookupData, ServiceId, Time, Transport};

pub(super) struct Listener {
    service: ServiceId,
    space: Space,
    tag: u64,
    id: Option<CmId>,
    has_warned: bool,
}

impl VerbsHca {
    fn has_peers_for(&self, service: ServiceId) -> bool {
        self.rules.uses(match service {
            ServiceId::LINUX => Transport::LinuxVerbs,
            _ => Transport::Verbs,
        })
    }

    /// `listen` has no way to fail, so the ports of the two dialects are tried beforehand.
    pub(super) fn check_ports(&self) -> Result<(), VerbsError> {
        for service in [ServiceId(rds_proto::session::SERVICE_ID), ServiceId::LINUX] {
            let (address, port) = (self.local, service.rdma_port(self.local));
            if self.has_peers_for(service) && self.bind_id(Space::Channels, port, ANCHOR).is_err() {
                return Err(VerbsError::PortInUse { address, port });
            }
        }
        Ok(())
    }

    pub(super) fn add_listeners(&mut self, service: ServiceId) {
        let is_known = self.listeners.iter().any(|known| known.service == service);
        if is_known || !self.has_peers_for(service) {
            return;
        }
        for space in [Space::Channels, Space::Lookups] {
            if space == Space::Channels || service != ServiceId::LINUX {
                let tag = self.next_serial();
                self.listeners.push(Listener {
                    service,
                    space,
                    tag,
                    id: None,
                    has_warned: false,
                });
            }
        }
        self.start_listeners(Time::ZERO);
    }

    /// Starts those that are not listening. One that fails is tried again.
    pub(super) fn start_listeners(&mut self, now: Time) {
        for index in 0..self.listeners.len() {
            let listener = &self.listeners[index];
            if listener.id.is_some() || !self.attachment.is_working() {
                continue;
            }
            let port = listener.service.rdma_port(self.local);
            let bound = self.bind_id(listener.space, port, listener.tag);
            let listener = &mut self.listeners[index];
            match bound.and_then(|mut id| id.listen().map(|()| id)) {
                Ok(id) => (listener.id, listener.has_warned) = (Some(id), false),
                Err(error) => {
                    if !std::mem::replace(&mut listener.has_warned, true) {
                        tracing::warn!(port, %error, "cannot listen on this RDMA port yet");
                    }
                    self.counters.listen_errors += 1;
                    self.wake_at(now + VERBS_REOPEN_INTERVAL);
                }
            }
        }
    }

    pub(super) fn stop_listeners(&mut self) {
        for listener in &mut self.listeners {
            listener.id = None;
        }
    }

    /// Dropping `request` has the kernel reject it.
    pub(super) fn on_request(&mut self, now: Time, tag: u64, request: CmId, data: &LookupData) {
        let listener = self.listeners.iter().find(|listener| listener.tag == tag);
        let queues = (self.attachment.queues.as_ref()).filter(|_| self.attachment.is_working());
        let (Some(&Listener { service, space, .. }), Some(queues)) = (listener, queues) else {
            return;
        };
        // The address is only the caller's word. On RoCE it can be held to where our packets go.
        let is_true = |peer| !queues.is_ethernet() || peer == request.peer_gid();
        let is_admitted =
            |&peer: &_| is_true(peer) && self.rules.admits(peer, Carrier::Verbs, service);
        let Some(remote) = request.peer().filter(is_admitted) else {
            self.counters.refused_other_transport += 1;
            return;
        };
        if !self.allowed.allows(remote) {
            self.counters.refused_not_allowed += 1;
            return;
        }
        if space == Space::Lookups {
            return self.on_inquiry(request, remote, service, data);
        }
        if self.channels.len() >= VERBS_MAX_CHANNELS || self.half_open >= VERBS_MAX_HALF_OPEN {
            self.counters.refused_over_limit += 1;
            return;
        }
        let private_data = private_data(data);
        let endpoint = Endpoint {
            service,
            private_data,
        };
        let channel = self.add_channel(now, remote, &endpoint, Some(request));
        self.tell(
            channel,
            Event::Request {
                channel,
                remote,
                service,
                private_data,
            },
        );
    }
}
