//! An adapter on a link in memory, with a consumer that notes its events.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use rds_ib::*;
use rds_proto::roce::UDP_PORT;

pub const SERVICE: ServiceId = ServiceId(0x0200_0000_0000_0007);

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seen {
    Request(ChannelId, ServiceId, PrivateData),
    Replied(PrivateData),
    Established(ChannelId),
    Closed(ChannelId, CloseReason),
    Lookup(Inquirer, LookupData),
    LookedUp(Option<(Option<u32>, LookupData)>),
}

#[derive(Debug, Default)]
pub struct Stream {
    pub unsent: VecDeque<Vec<u8>>,
    pub received: Vec<Vec<u8>>,
    blocked: bool,
}

pub struct Host {
    pub ip: IpAddr,
    pub hca: RoceHca<MemoryLink>,
    pub seen: VecDeque<Seen>,
    pub streams: BTreeMap<ChannelId, Stream>,
    /// Whether requests are accepted in the turn that brings them.
    pub accepts: bool,
}

impl Host {
    pub fn new(ip: &str, mtu: u32, rules: &[&str], seed: u64) -> Self {
        let ip = ip.parse().unwrap();
        let rules = Vec::from_iter(rules.iter().map(|rule| rule.parse().unwrap()));
        let link = MemoryLink::new((ip, UDP_PORT).into(), mtu);
        let mut hca = RoceHca::new(link, ip, PeerRules::new(ip, &rules).unwrap(), seed);
        hca.listen(SERVICE);
        hca.listen(ServiceId::LINUX);
        Self {
            ip,
            hca,
            seen: VecDeque::new(),
            streams: BTreeMap::new(),
            accepts: true,
        }
    }

    pub fn connect(
        &mut self,
        now: Time,
        to: IpAddr,
        service: ServiceId,
    ) -> Result<ChannelId, OpenError> {
        let path = self.hca.resolve_path(now, to)?;
        let endpoint = Endpoint {
            service,
            private_data: [7; _],
        };
        self.hca.connect(now, &endpoint, &path)
    }

    pub fn stream(&mut self, id: ChannelId) -> &mut Stream {
        self.streams.entry(id).or_default()
    }

    pub fn counter(&self, name: &str) -> u64 {
        let (name, mut found) = (format!("roce_{name}"), None);
        let mut look = |other: &str, value| found = found.or((other == name).then_some(value));
        self.hca.counters(&mut look);
        self.hca.gauges(&mut look);
        found.expect(&name)
    }

    #[track_caller]
    pub fn assert_holds_no_memory(&self) {
        let gauges = ["send_pool_bytes", "reorder_pool_bytes", "receive_buffers"];
        assert_eq!(gauges.map(|name| self.counter(name)), [0; 3]);
    }

    /// Takes turns for as long as the adapter asks for one at `now`, and returns what it sent.
    pub fn work(&mut self, now: Time) -> Vec<MemoryPacket> {
        for turns in 0.. {
            assert!(turns < 1_000, "the adapter never rests");
            self.turn(now);
            if self.hca.next_deadline().is_none_or(|at| at > now) {
                break;
            }
        }
        std::iter::from_fn(|| self.hca.link_mut().take_sent()).collect()
    }

    fn turn(&mut self, now: Time) {
        self.hca.poll(now);
        while let Some(event) = self.hca.next_event(now) {
            let seen = match event {
                Event::Message(id, bytes) => {
                    self.streams
                        .entry(id)
                        .or_default()
                        .received
                        .push(bytes.into());
                    continue;
                }
                Event::Writable(id) => {
                    self.stream(id).blocked = false;
                    continue;
                }
                Event::Request { channel, .. } if self.accepts => {
                    self.hca.accept(now, channel);
                    continue;
                }
                Event::Request {
                    channel,
                    service,
                    private_data,
                    ..
                } => Seen::Request(channel, service, private_data),
                Event::Replied(_, data) => Seen::Replied(data),
                Event::Established(id) => Seen::Established(id),
                Event::Closed(id, reason) => Seen::Closed(id, reason),
                Event::Lookup { from, data, .. } => Seen::Lookup(from, data),
                Event::LookedUp(_, answer) => Seen::LookedUp(answer),
                Event::Acknowledged(..) => unreachable!("no channel is raw"),
            };
            self.seen.push_back(seen);
        }
        for (&id, stream) in &mut self.streams {
            if !stream.blocked && !stream.unsent.is_empty() {
                let status = self.hca.send(now, id, &mut |buffer| {
                    assert_eq!(buffer.len(), RDMA_MESSAGE_BYTES);
                    let message = stream.unsent.pop_front().unwrap_or_default();
                    buffer[..message.len()].copy_from_slice(&message);
                    message.len()
                });
                stream.blocked = status == SendStatus::Blocked;
            }
        }
        self.hca.flush(now);
    }

    #[track_caller]
    pub fn established(&mut self) -> ChannelId {
        match self.seen.pop_front() {
            Some(Seen::Established(id)) => id,
            other => panic!("{other:?} came for Established"),
        }
    }
}
