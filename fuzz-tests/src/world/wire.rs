//! An adapter without packets: it hands whole messages to its caller, who may change them on the way.
//!
//! Whatever a signal holds, the events keep to the order that every real adapter promises.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use rds_ib::internal::{channel_id, inquirer, lookup_id};
use rds_ib::{
    ChannelId, ChannelStats, CloseReason, Endpoint, Event, Hca, Inquirer, LookupData, LookupId,
    OpenError, PathInfo, PrivateData, SendStatus, ServiceId, Time,
};
use rds_proto::cluster::PathEntry;
use rds_proto::codec::Field;
use rds_proto::linux::{Header, MAP_BYTES};

const WINDOW_BYTES: u64 = 64 << 10;
const ANSWER_TIME: Duration = Duration::from_secs(3);

/// Both ends know a channel or a lookup by one id.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Request(ChannelId, ServiceId),
    Accept(ChannelId),
    Confirm(ChannelId),
    Reject(ChannelId),
    /// With the length that its sender counted, which is zero for a forged one.
    Message(ChannelId, u64),
    Taken(ChannelId, u64),
    Close(ChannelId),
    Lookup(u64, ServiceId),
    Answer(u64, Option<u32>),
    // The rest never leave their adapter.
    CallExpired(ChannelId),
    LookupExpired(u64),
    Writable(ChannelId),
}

#[derive(Clone, Debug)]
pub struct Signal {
    pub kind: Kind,
    /// The message, or the private data.
    pub bytes: Vec<u8>,
}

impl From<Kind> for Signal {
    fn from(kind: Kind) -> Self {
        let bytes = Vec::new();
        Self { kind, bytes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Calling,
    Called,
    Accepted,
    Open,
}

#[derive(Debug)]
struct Channel {
    service: ServiceId,
    state: State,
    sent_bytes: u64,
    taken_bytes: u64,
    is_blocked: bool,
}

#[derive(Debug)]
pub struct Wire {
    pub arrived: VecDeque<Signal>,
    pub sent: VecDeque<Signal>,
    local: IpAddr,
    peer: IpAddr,
    message_bytes: usize,
    /// Whether a kernel's channels are streams, as over TCP.
    is_raw: bool,
    serial: u64,
    channels: BTreeMap<ChannelId, Channel>,
    lookups: Vec<u64>,
    inquirers: BTreeMap<Inquirer, u64>,
    timers: VecDeque<(Time, Kind)>,
    lent: Vec<u8>,
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

impl Wire {
    /// No host but `peer` answers. `life` must differ for each adapter.
    pub fn new(local: IpAddr, peer: IpAddr, message_bytes: usize, is_raw: bool, life: u64) -> Self {
        Self {
            arrived: VecDeque::new(),
            sent: VecDeque::new(),
            local,
            peer,
            message_bytes,
            is_raw,
            serial: life << 32,
            channels: BTreeMap::new(),
            lookups: Vec::new(),
            inquirers: BTreeMap::new(),
            timers: VecDeque::new(),
            lent: Vec::new(),
        }
    }

    pub fn channels(&self) -> Vec<ChannelId> {
        self.channels.keys().copied().collect()
    }

    fn post(&mut self, kind: Kind, bytes: &[u8]) {
        let bytes = bytes.to_vec();
        self.sent.push_back(Signal { kind, bytes });
    }

    fn open(&mut self, id: ChannelId, service: ServiceId, state: State) {
        let channel = Channel {
            service,
            state,
            sent_bytes: 0,
            taken_bytes: 0,
            is_blocked: false,
        };
        self.channels.insert(id, channel);
    }

    fn channel_in(&mut self, id: ChannelId, state: State) -> Option<&mut Channel> {
        (self.channels.get_mut(&id)).filter(|channel| channel.state == state)
    }

    fn close(&mut self, id: ChannelId, reason: CloseReason) -> Option<Event<'static>> {
        self.channels.remove(&id)?;
        Some(Event::Closed(id, reason))
    }

    fn end_lookup(&mut self, serial: u64) -> Option<LookupId> {
        self.lookups.extract_if(.., |open| *open == serial).next()?;
        Some(lookup_id(serial))
    }

    /// The event of any signal but a message. Its bytes are in `lent`.
    fn interpret(&mut self, kind: Kind) -> Option<Event<'static>> {
        let private_data = padded(&self.lent);
        match kind {
            Kind::Request(channel, service) => {
                self.open(channel, service, State::Called);
                let remote = self.peer;
                Some(Event::Request {
                    channel,
                    remote,
                    service,
                    private_data,
                })
            }
            Kind::Accept(id) if !self.channels.contains_key(&id) => {
                self.post(Kind::Close(id), &[]);
                None
            }
            Kind::Accept(id) => {
                let channel = self.channel_in(id, State::Calling)?;
                channel.state = State::Accepted;
                let has_reply = channel.service == ServiceId::LINUX && !self.is_raw;
                self.arrived.push_front(Kind::Confirm(id).into());
                self.post(Kind::Confirm(id), &[]);
                has_reply.then_some(Event::Replied(id, private_data))
            }
            Kind::Confirm(id) => {
                let channel = self.channel_in(id, State::Accepted)?;
                channel.state = State::Open;
                if channel.service == ServiceId::LINUX && self.is_raw {
                    // A kernel speaks first, with its congestion map.
                    let map = Header::of_map().to_bytes::<{ Header::BYTES + MAP_BYTES }>();
                    let (kind, bytes) = (Kind::Message(id, 0), map.into());
                    self.arrived.push_front(Signal { kind, bytes });
                }
                Some(Event::Established(id))
            }
            Kind::Taken(id, bytes) => {
                let channel = self.channel_in(id, State::Open)?;
                channel.taken_bytes += bytes;
                let (taken_bytes, service) = (channel.taken_bytes, channel.service);
                if std::mem::take(&mut channel.is_blocked) {
                    self.arrived.push_front(Kind::Writable(id).into());
                }
                (service == ServiceId::LINUX && self.is_raw)
                    .then_some(Event::Acknowledged(id, taken_bytes))
            }
            Kind::Writable(id) => (self.channel_in(id, State::Open)).map(|_| Event::Writable(id)),
            Kind::Reject(id) => self.close(id, CloseReason::Rejected(private_data)),
            Kind::Close(id) => self.close(id, CloseReason::Disconnected),
            Kind::CallExpired(id) => {
                self.channel_in(id, State::Calling)?;
                self.post(Kind::Close(id), &[]);
                self.close(id, CloseReason::NoAnswer)
            }
            Kind::Lookup(serial, service) => {
                let (from, data) = (inquirer((self.peer, 1).into(), serial), padded(&self.lent));
                self.inquirers.insert(from, serial);
                Some(Event::Lookup {
                    from,
                    service,
                    data,
                })
            }
            Kind::Answer(serial, qpn) => {
                let answer = Some((qpn, padded(&self.lent)));
                Some(Event::LookedUp(self.end_lookup(serial)?, answer))
            }
            Kind::LookupExpired(serial) => Some(Event::LookedUp(self.end_lookup(serial)?, None)),
            Kind::Message(..) => None,
        }
    }
}

impl Hca for Wire {
    fn next_event(&mut self, _: Time) -> Option<Event<'_>> {
        loop {
            let Signal { kind, bytes } = self.arrived.pop_front()?;
            self.lent = bytes;
            if let Kind::Message(id, counted_bytes) = kind
                && self.channel_in(id, State::Open).is_some()
            {
                self.post(Kind::Taken(id, counted_bytes), &[]);
                if !self.lent.is_empty() {
                    return Some(Event::Message(id, &self.lent));
                }
            } else if let Some(event) = self.interpret(kind) {
                return Some(event);
            }
        }
    }

    fn resolve_path(&mut self, _: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        Ok(PathInfo {
            local: self.local,
            remote,
            mtu: 1500,
            hop_limit: 64,
            alternate: None,
        })
    }

    fn paths(&mut self, _: IpAddr, _: Option<ChannelId>) -> Vec<PathEntry> {
        Vec::new()
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.serial += 1;
        self.lookups.push(self.serial);
        (self.timers).push_back((now + ANSWER_TIME, Kind::LookupExpired(self.serial)));
        if remote == self.peer {
            self.post(Kind::Lookup(self.serial, service), data);
        }
        Ok(lookup_id(self.serial))
    }

    fn answer_lookup(&mut self, _: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        let serial = self.inquirers.remove(&to).expect("it was asked");
        self.post(Kind::Answer(serial, qpn), data);
    }

    fn listen(&mut self, _: ServiceId) {}

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        self.serial += 1;
        let id = channel_id(self.serial);
        self.open(id, endpoint.service, State::Calling);
        (self.timers).push_back((now + ANSWER_TIME, Kind::CallExpired(id)));
        if path.remote == self.peer {
            self.post(Kind::Request(id, endpoint.service), &endpoint.private_data);
        }
        Ok(id)
    }

    fn accept(&mut self, now: Time, id: ChannelId) {
        self.accept_with(now, id, &[0; _]);
    }

    fn accept_with(&mut self, _: Time, id: ChannelId, reply: &PrivateData) {
        if let Some(channel) = self.channel_in(id, State::Called) {
            channel.state = State::Accepted;
            self.post(Kind::Accept(id), reply);
        }
    }

    fn defer(&mut self, _: Time, _: ChannelId, _: Duration) {}

    fn reject(&mut self, _: Time, id: ChannelId, private_data: &PrivateData) {
        self.channels.remove(&id);
        self.post(Kind::Reject(id), private_data);
    }

    fn disconnect(&mut self, _: Time, id: ChannelId) {
        self.channels.remove(&id);
        self.post(Kind::Close(id), &[]);
    }

    fn send(
        &mut self,
        _: Time,
        id: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        let open = (self.channels.get_mut(&id)).filter(|channel| channel.state == State::Open);
        let Some(channel) = open else {
            return SendStatus::Drained;
        };
        while channel.sent_bytes - channel.taken_bytes < WINDOW_BYTES {
            self.lent.resize(self.message_bytes, 0);
            let len = fill(&mut self.lent);
            if len == 0 {
                return SendStatus::Drained;
            }
            channel.sent_bytes += len as u64;
            let (kind, bytes) = (Kind::Message(id, len as u64), self.lent[..len].to_vec());
            self.sent.push_back(Signal { kind, bytes });
        }
        channel.is_blocked = true;
        SendStatus::Blocked
    }

    fn poll(&mut self, now: Time) {
        while let Some((_, kind)) = self.timers.pop_front_if(|&mut (at, _)| at <= now) {
            self.arrived.push_back(kind.into());
        }
    }

    fn flush(&mut self, _: Time) {}

    fn next_deadline(&self) -> Option<Time> {
        let timer = self.timers.front().map(|&(at, _)| at);
        self.arrived.front().map(|_| Time::ZERO).or(timer)
    }

    fn channel_stats(&self, id: ChannelId) -> Option<ChannelStats> {
        self.channels.get(&id).map(|_| ChannelStats::default())
    }

    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {}
}
