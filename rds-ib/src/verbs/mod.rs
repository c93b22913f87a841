//! The adapter on an RDMA device, through libibverbs and librdmacm. `docs/verbs.md` describes it.

mod attachment;
mod channel;
mod counters;
mod error;
mod handshake;
mod listening;
mod lookup;
mod sys;
mod transfer;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hashbrown::HashMap;
use mio::{Events, Poll};
use rds_proto::cluster::PathEntry;
use rds_proto::local::PathEnds;

use self::attachment::{Attachment, Readiness};
use self::channel::{Channel, Stage};
use self::counters::Counters;
pub use self::error::VerbsError;
use self::listening::Listener;
use self::lookup::{Inquiry, Lookup};
use self::sys::{Arrival, Completion, Manager};
use crate::hca::only_path;
use crate::limits::*;
use crate::prefix::{AllowList, Screened};
use crate::tap::{Direction, Observer, Tap, Tapped};
use crate::time::earlier;
use crate::{
    Carrier, ChannelId, ChannelStats, Endpoint, Event, Hca, Inquirer, LookupData, LookupId,
    OpenError, PathInfo, PeerRules, PrivateData, RDMA_MESSAGE_BYTES, SendStatus, ServiceId, Time,
    link,
};

/// Something to tell the consumer.
#[expect(
    clippy::large_enum_variant,
    reason = "a box would be an allocation for each `Writable`"
)]
enum Pending {
    Message(ChannelId, Arrival),
    /// With the channel that it is about.
    Other(Option<ChannelId>, Event<'static>),
}

/// An [`Hca`] on the RDMA device that has the node's address, for the peers whose transport is
/// `verbs` or `linux-verbs`.
///
/// A turn is due whenever its one descriptor is reported readable. If the device fails or is
/// removed, the channels close, and the adapter opens it again when it is back.
pub struct VerbsHca {
    local: IpAddr,
    rules: PeerRules,
    allowed: AllowList,
    /// Numbers channels, lookups and listeners, and is the tag of their ids.
    last_serial: u64,
    channels: BTreeMap<ChannelId, Channel>,
    /// A number stays here until no completion can bear it.
    by_queue_pair: HashMap<u32, ChannelId>,
    half_open: usize,
    lookups: BTreeMap<LookupId, Lookup>,
    inquiries: BTreeMap<u64, Inquiry>,
    listeners: Vec<Listener>,
    attachment: Attachment,
    manager: Arc<Manager>,
    poll: Poll,
    ready: Events,
    readiness: Readiness,
    completions: Vec<(u32, Completion)>,
    events: VecDeque<Pending>,
    /// Channels and lookups whose next step is taken at a flush.
    due_channels: VecDeque<ChannelId>,
    due_lookups: VecDeque<LookupId>,
    /// Channels with messages to post, and those that wait for buffers.
    writers: Vec<ChannelId>,
    blocked: Vec<ChannelId>,
    /// No deadline is earlier. Moving one later therefore costs nothing.
    sweep_at: Option<Time>,
    counters: Counters,
    tap: Tap,
}

impl VerbsHca {
    /// Loads the libraries, and opens the device that has the address `local`.
    pub fn open(local: IpAddr, rules: PeerRules) -> Result<Self, VerbsError> {
        let (manager, poll) = attachment::open_manager()?;
        let mut hca = Self {
            local,
            rules,
            allowed: AllowList::default(),
            last_serial: 0,
            channels: BTreeMap::new(),
            by_queue_pair: HashMap::new(),
            half_open: 0,
            lookups: BTreeMap::new(),
            inquiries: BTreeMap::new(),
            listeners: Vec::new(),
            attachment: Attachment::default(),
            manager,
            poll,
            ready: Events::with_capacity(4),
            readiness: Readiness::default(),
            completions: Vec::with_capacity(VERBS_SEND_BUFFERS + VERBS_RECEIVE_BUFFERS),
            events: VecDeque::new(),
            due_channels: VecDeque::new(),
            due_lookups: VecDeque::new(),
            writers: Vec::new(),
            blocked: Vec::new(),
            sweep_at: None,
            counters: Counters::default(),
            tap: Tap::default(),
        };
        hca.attach()?;
        hca.check_ports()?;
        Ok(hca)
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    fn tell(&mut self, id: ChannelId, event: Event<'static>) {
        self.events.push_back(Pending::Other(Some(id), event));
    }

    fn wake_at(&mut self, at: Time) {
        self.sweep_at = earlier(self.sweep_at, Some(at));
    }

    fn route(&self, remote: IpAddr) -> io::Result<link::Route> {
        // Any port will do.
        link::socket::route(SocketAddr::new(self.local, 0), SocketAddr::new(remote, 1))
    }

    /// Whether a call to `remote` can be made now.
    fn check_reach(&self, remote: IpAddr, service: ServiceId) -> Result<(), OpenError> {
        self.rules.check(remote, Carrier::Verbs, service)?;
        if self.attachment.can_call() {
            return Ok(());
        }
        let cause = io::Error::new(io::ErrorKind::NetworkDown, "the RDMA device is down");
        Err(OpenError::NoRoute { remote, cause })
    }

    fn sweep(&mut self, now: Time) {
        self.sweep_at = None;
        self.reattach(now);
        self.start_listeners(now);
        self.expire_channels(now);
        self.expire_lookups(now);
        self.sweep_at = (self.sweep_at).map(|at| at.max(now + VERBS_SWEEP_INTERVAL));
    }
}

impl Screened for VerbsHca {
    fn set_allow_list(&mut self, allowed: AllowList) {
        self.allowed = allowed;
    }
}

impl Tapped for VerbsHca {
    fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>) {
        self.tap = Tap::new(observer, &[SocketAddr::new(self.local, 0)]);
    }
}

impl Hca for VerbsHca {
    fn resolve_path(&mut self, _now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        let route = (self.route(remote)).map_err(|cause| OpenError::NoRoute { remote, cause })?;
        Ok(route.path(self.local, remote))
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        let channel = channel.and_then(|id| self.channels.get(&id));
        let mtu = self.route(node).map_or(0, |route| route.mtu);
        let active = channel.is_some_and(|known| known.stage == Stage::Open && known.peer == node);
        only_path(self.local, node, mtu, active)
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.start_lookup(now, remote, service, data)
    }

    fn answer_lookup(&mut self, _now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        if let Some(inquiry) = self.inquiries.get_mut(&to.transaction) {
            inquiry.answer = Some((qpn, *data));
        }
    }

    fn listen(&mut self, service: ServiceId) {
        self.add_listeners(service);
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        self.check_reach(path.remote, endpoint.service)?;
        let limit = VERBS_MAX_CHANNELS;
        if self.channels.len() >= limit {
            return Err(OpenError::TooManyChannels { limit });
        }
        let id = self.add_channel(now, path.remote, endpoint, None);
        self.due_channels.push_back(id);
        Ok(id)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        self.accept_with(now, channel, &[0; _]);
    }

    fn accept_with(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        if self.answer_request(channel, Stage::ToAccept, private_data) {
            self.set_deadline(channel, now + VERBS_PATIENCE);
        }
    }

    /// Only this end waits longer: a program can neither send an MRA nor learn of one.
    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration) {
        if self.stage(channel) == Some(Stage::Requested) {
            self.set_deadline(channel, now + wait.min(MAX_DEFERRAL) + VERBS_PATIENCE);
        }
    }

    fn reject(&mut self, _now: Time, channel: ChannelId, private_data: &PrivateData) {
        let was_asking = self.answer_request(channel, Stage::ToReject, private_data);
        if was_asking || self.stage(channel).is_none_or(Stage::has_ended) {
            self.forget_events(channel);
        }
    }

    fn disconnect(&mut self, _now: Time, channel: ChannelId) {
        self.close(channel);
        self.forget_events(channel);
    }

    fn send(
        &mut self,
        _now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        self.draft_messages(channel, fill)
    }

    fn poll(&mut self, now: Time) {
        self.check_descriptors();
        self.take_completions(now);
        self.take_alarms(now);
        self.take_cm_events(now);
        if self.sweep_at.is_some_and(|at| at <= now) {
            self.sweep(now);
        }
    }

    fn next_event(&mut self, _now: Time) -> Option<Event<'_>> {
        Some(match self.events.pop_front()? {
            // The queues are not closed while anything is left to tell.
            Pending::Message(id, arrival) => {
                let message = self.attachment.queues.as_mut()?.read(arrival);
                if self.tap.is_on()
                    && let Some(channel) = self.channels.get(&id)
                {
                    (self.tap).message(Direction::In, channel.peer, channel.form(id), message);
                }
                Event::Message(id, message)
            }
            Pending::Other(_, event) => event,
        })
    }

    fn flush(&mut self, now: Time) {
        self.post_buffers(now);
        if !self.attachment.port_is_down {
            self.advance_channels(now);
        }
        self.advance_lookups();
        if self.attachment.has_failed() && self.events.is_empty() {
            self.detach(now);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let is_idle = self.events.is_empty()
            && (self.due_channels.is_empty() || self.attachment.port_is_down)
            && self.due_lookups.is_empty()
            && self.inquiries.is_empty()
            && self.writers.is_empty()
            && !self.readiness.any()
            && !self.attachment.has_failed();
        if is_idle {
            self.sweep_at
        } else {
            Some(Time::ZERO)
        }
    }

    /// The device keeps its round trips and retransmissions to itself.
    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        let open = (self.channels.get(&channel)).filter(|known| known.stage == Stage::Open)?;
        Some(ChannelStats {
            path: Some(PathEnds {
                local: self.local,
                remote: open.peer,
            }),
            mtu: open.mtu,
            window_bytes: (VERBS_SEND_DEPTH * RDMA_MESSAGE_BYTES) as u64,
            ..ChannelStats::default()
        })
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.counters.visit(visit);
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        let queues = self.attachment.queues.as_ref();
        let free = queues.map_or(0, |queues| queues.free_send_buffers());
        visit("verbs_device_open", queues.is_some().into());
        visit("verbs_queue_pairs", self.by_queue_pair.len() as u64);
        visit("verbs_free_send_buffers", free as u64);
    }
}

impl AsRawFd for VerbsHca {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}

impl fmt::Debug for VerbsHca {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerbsHca")
            .field("local", &self.local)
            .field("channels", &self.channels.len())
            .finish_non_exhaustive()
    }
}
