//! An adapter with a consumer that notes its events, and a loop that drives several.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rds_ib::*;
use socket2::{Domain, Socket, Type};

pub const PORT: u16 = 16385;
pub const SERVICE: ServiceId = ServiceId(0x0200_0000_0000_0007);
/// What only a fault takes.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// For a wait that is meant to run out.
pub const MOMENT: Duration = Duration::from_millis(100);

pub fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time::ZERO + START.elapsed()
}

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// Rising addresses that no other test has.
pub fn addresses<const N: usize>() -> [IpAddr; N] {
    let [a, b, c, ..] = random().to_ne_bytes();
    let loopback = |place| [127, a.max(1), b, c % 240 + 1 + place as u8].into();
    std::array::from_fn(|place| crate::verbs::address_for_a_device().unwrap_or(loopback(place)))
}

pub fn rules(node: IpAddr, rules: &[&str]) -> PeerRules {
    let rules = Vec::from_iter(rules.iter().map(|rule| rule.parse().unwrap()));
    PeerRules::new(node, &rules).unwrap()
}

pub fn key(number: u8) -> Key {
    Key::new([number; _])
}

pub fn keyring(numbers: &[u8]) -> Option<Keyring> {
    let mut keys = numbers.iter().copied().map(key);
    Some(Keyring::new(keys.next()?, keys.next()))
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A plain TCP connection.
pub fn dial(from: IpAddr, to: impl Into<SocketAddr>) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    socket.connect(&to.into().into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

/// What an event loop must know of an adapter.
pub trait Driven: Hca {
    fn descriptors(&mut self) -> Vec<RawFd>;

    fn on_readable(&mut self) {}

    fn rotate(&mut self, _keys: &[u8]) {
        panic!("it takes no keys");
    }
}

impl Driven for SoftHca<UdpLink> {
    fn descriptors(&mut self) -> Vec<RawFd> {
        self.link().descriptors().map(|fd| fd.as_raw_fd()).collect()
    }

    fn on_readable(&mut self) {
        self.link_mut().set_readable(0);
    }
}

impl Driven for TcpHca {
    fn descriptors(&mut self) -> Vec<RawFd> {
        vec![self.as_raw_fd()]
    }
}

impl Driven for RoceHca {
    fn descriptors(&mut self) -> Vec<RawFd> {
        vec![self.as_raw_fd()]
    }
}

impl Driven for RoutingHca {
    fn descriptors(&mut self) -> Vec<RawFd> {
        let mut all = self.udp().map(Driven::descriptors).unwrap_or_default();
        all.extend(self.other_descriptors());
        all
    }

    fn on_readable(&mut self) {
        if let Some(udp) = self.udp() {
            udp.on_readable();
        }
    }

    fn rotate(&mut self, keys: &[u8]) {
        self.set_keys(&keyring(keys).unwrap());
    }
}

/// An event but `Message`, `Writable` and `Acknowledged`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Request(ChannelId, IpAddr, ServiceId, PrivateData),
    Replied(ChannelId, PrivateData),
    Established(ChannelId),
    Closed(ChannelId, CloseReason),
    Lookup(Inquirer, ServiceId, LookupData),
    LookedUp(LookupId, Option<(Option<u32>, LookupData)>),
}

#[derive(Debug, Default)]
pub struct Channel {
    pub unsent: VecDeque<Vec<u8>>,
    pub blocked: bool,
    pub received: Vec<Vec<u8>>,
    pub acknowledged: u64,
    closed: bool,
}

pub struct Host {
    pub ip: IpAddr,
    pub hca: Box<dyn Driven>,
    pub seen: VecDeque<Seen>,
    pub channels: BTreeMap<ChannelId, Channel>,
    /// What lookups are answered with, in the turn that brings them.
    pub answer: Option<(u32, LookupData)>,
}

impl Host {
    pub fn new(ip: IpAddr, mut hca: impl Driven + 'static) -> Self {
        hca.listen(SERVICE);
        hca.listen(ServiceId::LINUX);
        Self {
            ip,
            hca: Box::new(hca),
            seen: VecDeque::new(),
            channels: BTreeMap::new(),
            answer: None,
        }
    }

    pub fn soft(ip: IpAddr) -> Self {
        let local = SocketAddr::new(ip, PORT);
        Self::new(
            ip,
            SoftHca::new(UdpLink::bind(local).unwrap(), local, random()),
        )
    }

    pub fn tcp(ip: IpAddr, rule: &str) -> Self {
        Self::new(
            ip,
            TcpHca::bind((ip, PORT).into(), rules(ip, &[rule])).unwrap(),
        )
    }

    pub fn roce(ip: IpAddr, rule: &str) -> Self {
        Self::new(ip, RoceHca::bind(ip, rules(ip, &[rule]), random()).unwrap())
    }

    pub fn routing(ip: IpAddr, port: u16, peers: &[&str]) -> Self {
        Self::new(
            ip,
            RoutingHca::bind(&[(ip, port).into()], rules(ip, peers), None, random()).unwrap(),
        )
    }

    /// A routing one with the keys of those numbers.
    pub fn keyed(ip: IpAddr, port: u16, peers: &[&str], keys: &[u8]) -> Self {
        let (locals, rules) = ([(ip, port).into()], rules(ip, peers));
        let hca = RoutingHca::bind(&locals, rules, keyring(keys), random());
        Self::new(ip, hca.unwrap())
    }

    pub fn try_connect(&mut self, to: IpAddr, service: ServiceId) -> Result<ChannelId, OpenError> {
        let path = self.hca.resolve_path(now(), to)?;
        let private_data = [7; _];
        self.hca.connect(
            now(),
            &Endpoint {
                service,
                private_data,
            },
            &path,
        )
    }

    pub fn connect(&mut self, to: IpAddr, service: ServiceId) -> ChannelId {
        self.try_connect(to, service).unwrap()
    }

    pub fn channel(&mut self, id: ChannelId) -> &mut Channel {
        self.channels.entry(id).or_default()
    }

    pub fn received(&self, id: ChannelId) -> &[Vec<u8>] {
        self.channels
            .get(&id)
            .map_or(&[], |channel| &channel.received)
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut found = None;
        let mut look = |other: &str, value| found = found.or((other == name).then_some(value));
        self.hca.counters(&mut look);
        self.hca.gauges(&mut look);
        found.expect(name)
    }

    /// Offers what each channel has to send, without a flush.
    pub fn send(&mut self) {
        for (&id, channel) in &mut self.channels {
            if !channel.blocked && !channel.unsent.is_empty() {
                let status = self.hca.send(now(), id, &mut |buffer| {
                    assert!(buffer.len() >= MIN_MESSAGE_BYTES);
                    let message = channel.unsent.pop_front().unwrap_or_default();
                    buffer[..message.len()].copy_from_slice(&message);
                    message.len()
                });
                channel.blocked = status == SendStatus::Blocked;
            }
        }
    }

    fn turn(&mut self) {
        let now = now();
        self.hca.poll(now);
        while let Some(event) = self.hca.next_event(now) {
            let mut open = |id| {
                let channel = self.channels.entry(id).or_default();
                assert!(!channel.closed, "{event:?} came after the close");
            };
            match event {
                Event::Established(id)
                | Event::Message(id, _)
                | Event::Writable(id)
                | Event::Acknowledged(id, _)
                | Event::Replied(id, _)
                | Event::Closed(id, _) => open(id),
                _ => {}
            }
            match event {
                Event::Message(id, bytes) => {
                    let bytes = bytes.to_vec();
                    self.channel(id).received.push(bytes);
                }
                Event::Writable(id) => self.channel(id).blocked = false,
                Event::Acknowledged(id, bytes) => {
                    assert!(bytes > self.channel(id).acknowledged);
                    self.channel(id).acknowledged = bytes;
                }
                Event::Request {
                    channel,
                    remote,
                    service,
                    private_data,
                } => {
                    self.seen
                        .push_back(Seen::Request(channel, remote, service, private_data));
                }
                Event::Replied(id, data) => self.seen.push_back(Seen::Replied(id, data)),
                Event::Established(id) => self.seen.push_back(Seen::Established(id)),
                Event::Closed(id, reason) => {
                    self.channel(id).closed = true;
                    self.seen.push_back(Seen::Closed(id, reason));
                }
                Event::Lookup {
                    from,
                    service,
                    data,
                } => {
                    self.seen.push_back(Seen::Lookup(from, service, data));
                    if let Some((qpn, data)) = &self.answer {
                        self.hca.answer_lookup(now, from, Some(*qpn), data);
                    }
                }
                Event::LookedUp(id, answer) => self.seen.push_back(Seen::LookedUp(id, answer)),
            }
        }
        self.send();
        self.hca.flush(now);
    }
}

/// Takes turns as the daemon does, only when a descriptor or a deadline asks for one, so that a lost
/// wake-up shows. Returns whether `done` held in time.
fn drive(hosts: &mut [Host], limit: Duration, mut done: impl FnMut(&[Host]) -> bool) -> bool {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(16));
    for (index, host) in hosts.iter_mut().enumerate() {
        for fd in host.hca.descriptors() {
            (poll
                .registry()
                .register(&mut SourceFd(&fd), Token(index), Interest::READABLE))
            .unwrap();
        }
        host.turn();
    }
    let end = now() + limit;
    while !done(hosts) {
        let deadlines = hosts.iter().filter_map(|host| host.hca.next_deadline());
        let _ = poll.poll(&mut events, Some(deadlines.fold(end, Time::min) - now()));
        if now() >= end {
            return false;
        }
        for (index, host) in hosts.iter_mut().enumerate() {
            let is_readable = events.iter().any(|event| event.token() == Token(index));
            if is_readable {
                host.hca.on_readable();
            }
            if is_readable || host.hca.next_deadline().is_some_and(|at| at <= now()) {
                host.turn();
            }
        }
    }
    true
}

#[track_caller]
pub fn run_until(hosts: &mut [Host], done: impl FnMut(&[Host]) -> bool) {
    assert!(drive(hosts, PATIENCE, done), "it never happened");
}

pub fn run_for(hosts: &mut [Host], time: Duration) {
    drive(hosts, time, |_| false);
}

/// The next event of one of the hosts.
#[track_caller]
pub fn next(hosts: &mut [Host], which: usize) -> Seen {
    run_until(hosts, |hosts| !hosts[which].seen.is_empty());
    hosts[which].seen.pop_front().unwrap()
}

#[track_caller]
pub fn next_request(hosts: &mut [Host], which: usize) -> ChannelId {
    match next(hosts, which) {
        Seen::Request(id, ..) => id,
        other => panic!("{other:?} came for a request"),
    }
}

/// Opens a channel, and returns the caller's id and the callee's.
#[track_caller]
pub fn open(hosts: &mut [Host], caller: usize, callee: usize) -> [ChannelId; 2] {
    let near = hosts[caller].connect(hosts[callee].ip, SERVICE);
    let far = next_request(hosts, callee);
    hosts[callee].hca.accept(now(), far);
    assert_eq!(next(hosts, caller), Seen::Established(near));
    assert_eq!(next(hosts, callee), Seen::Established(far));
    [near, far]
}

/// Shows that a channel from the first host carries a message to the host `callee`.
#[track_caller]
pub fn assert_carries(hosts: &mut [Host], callee: usize, [near, far]: [ChannelId; 2]) {
    hosts[0].channel(near).unsent.push_back(b"alive".into());
    run_until(hosts, |hosts| !hosts[callee].received(far).is_empty());
    assert_eq!(
        std::mem::take(&mut hosts[callee].channel(far).received),
        [b"alive"]
    );
}
