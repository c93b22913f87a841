//! A stand-in for a Linux kernel's end of RDS over InfiniBand, which a test drives SEND by SEND.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rds_ib::{
    ChannelId, CloseReason, Endpoint, Event, Hca, PeerRules, PrivateData, RoceHca, ServiceId, Time,
};
use rds_proto::codec::Field;
use rds_proto::linux::{FRAGMENT_BYTES, Header, Hello, PROBE_PORT, Version};

use super::{Host, PATIENCE};

/// What the daemon did to a connection.
#[derive(Debug, PartialEq)]
pub enum Seen {
    Replied(Version),
    Established,
    Closed(CloseReason),
}

pub struct IbKernel {
    pub ip: IpAddr,
    daemon: IpAddr,
    hca: RoceHca,
    started: Instant,
    channel: Option<ChannelId>,
    /// The daemon's, that are unanswered and that it has not given up.
    pub calls: Vec<(ChannelId, Hello)>,
    seen: VecDeque<Seen>,
    received: VecDeque<(Header, Vec<u8>)>,
}

impl IbKernel {
    pub fn beside_a_host() -> (Self, Host) {
        let (ip, mut host) = (Host::down().ip(), Host::down());
        host.config.peers = vec![format!("{ip}=linux-roce").parse().unwrap()];
        host.start();
        let rules = PeerRules::new(ip, &["0.0.0.0/0=linux-roce".parse().unwrap()]).unwrap();
        let mut hca = RoceHca::bind(ip, rules, 1).unwrap();
        hca.listen(ServiceId::LINUX);
        let kernel = Self {
            ip,
            daemon: host.ip(),
            hca,
            started: Instant::now(),
            channel: None,
            calls: Vec::new(),
            seen: VecDeque::new(),
            received: VecDeque::new(),
        };
        (kernel, host)
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    pub fn hello(&self, major: u8, minor: u8) -> Hello {
        Hello::new(self.ip, self.daemon, Version { major, minor })
    }

    fn now(&self) -> Time {
        Time::ZERO + self.started.elapsed()
    }

    /// Takes turns until `find` finds something.
    #[track_caller]
    pub fn run<T>(&mut self, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let was_busy = self.turn();
            if let Some(found) = find(self) {
                self.hca.flush(self.now());
                return found;
            }
            assert!(
                Instant::now() < deadline,
                "it never happened; seen: {:?}",
                self.seen
            );
            if !was_busy {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    fn turn(&mut self) -> bool {
        let (now, mut any) = (self.now(), false);
        let hello = |data: &PrivateData| Hello::parse(data, false);
        self.hca.poll(now);
        while let Some(event) = self.hca.next_event(now) {
            any = true;
            match event {
                Event::Request {
                    channel,
                    private_data,
                    ..
                } => self.calls.push((channel, hello(&private_data))),
                Event::Replied(_, data) => self.seen.push_back(Seen::Replied(hello(&data).version)),
                Event::Established(_) => {
                    self.received.clear();
                    self.seen.push_back(Seen::Established);
                }
                Event::Closed(id, _) if self.calls.iter().any(|call| call.0 == id) => {
                    self.calls.retain(|call| call.0 != id)
                }
                Event::Closed(_, reason) => self.seen.push_back(Seen::Closed(reason)),
                Event::Message(_, fragment) => {
                    let (header, payload) = fragment.split_at(Header::BYTES);
                    let header = Header::from_bytes(header).unwrap();
                    assert_eq!(header, header.sealed());
                    self.received.push_back((header, payload.to_vec()));
                }
                _ => {}
            }
        }
        self.hca.flush(now);
        any
    }

    #[track_caller]
    pub fn next(&mut self) -> Seen {
        self.run(|kernel| kernel.seen.pop_front())
    }

    /// Calls, and returns the daemon's answer.
    pub fn call(&mut self, hello: Hello) -> Seen {
        let endpoint = Endpoint {
            service: ServiceId::LINUX,
            private_data: hello.to_bytes(),
        };
        let path = self.hca.resolve_path(self.now(), self.daemon).unwrap();
        let channel = self.hca.connect(self.now(), &endpoint, &path).unwrap();
        let answer = self.next();
        if matches!(answer, Seen::Replied(_)) {
            assert_eq!(self.next(), Seen::Established);
            self.channel = Some(channel);
        }
        answer
    }

    pub fn connect(&mut self) {
        assert_eq!(self.call(self.hello(3, 1)), Seen::Replied(Version::V3_1));
    }

    /// Waits for the daemon's call, which `accept` or `reject` then answers.
    pub fn next_call(&mut self) -> Hello {
        let (channel, hello) = self.run(|kernel| kernel.calls.pop());
        self.channel = Some(channel);
        hello
    }

    /// Waits for the daemon's call, and accepts it.
    pub fn answer(&mut self) {
        self.next_call();
        self.accept(self.hello(4, 1));
        assert_eq!(self.next(), Seen::Established);
    }

    pub fn accept(&mut self, hello: Hello) {
        (self.hca).accept_with(self.now(), self.channel.unwrap(), &hello.to_bytes());
    }

    pub fn reject(&mut self) {
        self.hca.reject(self.now(), self.channel.unwrap(), &[0; _]);
    }

    pub fn disconnect(&mut self) {
        self.hca.disconnect(self.now(), self.channel.unwrap());
    }

    pub fn send_raw(&mut self, bytes: &[u8]) {
        let mut unsent = Some(bytes);
        self.run(|kernel| {
            let now = kernel.now();
            kernel
                .hca
                .send(now, kernel.channel.unwrap(), &mut |buffer| {
                    let bytes = unsent.take().unwrap_or_default();
                    buffer[..bytes.len()].copy_from_slice(bytes);
                    bytes.len()
                });
            unsent.is_none().then_some(())
        });
    }

    pub fn send_datagram(&mut self, sequence: u64, flags: u8, port: u16, payload: &[u8]) {
        let header = Header::of_message(sequence, 5000, port, payload.len() as u32);
        let parts = payload.chunks(FRAGMENT_BYTES);
        for part in parts.chain(payload.is_empty().then_some(payload)) {
            self.send_raw(&fragment(Header { flags, ..header }, part));
        }
    }

    pub fn acknowledge(&mut self, acknowledged: u64) {
        self.send_raw(&fragment(
            Header {
                acknowledged,
                ..Header::default()
            },
            &[],
        ));
    }

    #[track_caller]
    pub fn next_fragment(&mut self) -> (Header, Vec<u8>) {
        self.run(|kernel| kernel.received.pop_front())
    }

    /// The next datagram, unacknowledged. The probe that opens a session is acknowledged.
    #[track_caller]
    pub fn next_message(&mut self) -> (Header, Vec<u8>) {
        loop {
            let (header, mut payload) = self.next_fragment();
            while payload.len() < header.payload_bytes as usize {
                assert_eq!(payload.len() % FRAGMENT_BYTES, 0);
                let (again, part) = self.next_fragment();
                assert!(again.is_same_message(&header) && part.len() <= FRAGMENT_BYTES);
                payload.extend(part);
            }
            if header.sequence == 1 {
                self.acknowledge(1);
            } else if header.sequence > 0 && header.source_port != PROBE_PORT {
                return (header, payload);
            }
        }
    }

    /// Reads until the daemon has acknowledged exactly `sequence`.
    #[track_caller]
    pub fn await_acknowledgement(&mut self, sequence: u64) {
        while self.next_fragment().0.acknowledged != sequence {}
    }

    /// The most that anything unread acknowledges.
    pub fn acknowledged(&self) -> u64 {
        let all = self.received.iter().map(|(header, _)| header.acknowledged);
        all.max().unwrap_or(0)
    }
}

pub fn fragment(header: Header, payload: &[u8]) -> Vec<u8> {
    [&header.sealed().to_bytes::<{ Header::BYTES }>(), payload].concat()
}
