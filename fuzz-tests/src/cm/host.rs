//! An adapter on a link in memory, with a consumer that checks every event.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ib::{
    ChannelId, Endpoint, Entropy, Event, Hca, Keyring, MemoryLink, PeerRules, RoceHca, SendStatus,
    ServiceId, SoftHca, Time, rds_open_rc_channel,
};

use super::Mode;
use crate::script::pick;

pub const SERVICE: ServiceId = ServiceId(0x0200_0000_0000_0007);
pub const MTU: u32 = 1500;

/// An adapter that asks for this many turns at one instant never rests.
const MAX_TURNS: usize = 1000;

#[derive(Debug)]
pub enum Adapter {
    Soft(Box<SoftHca<MemoryLink>>),
    Roce(Box<RoceHca<MemoryLink>>),
}

impl Adapter {
    pub fn hca(&mut self) -> &mut dyn Hca {
        match self {
            Self::Soft(hca) => &mut **hca,
            Self::Roce(hca) => &mut **hca,
        }
    }

    pub fn link(&mut self) -> &mut MemoryLink {
        match self {
            Self::Soft(hca) => hca.link_mut(),
            Self::Roce(hca) => hca.link_mut(),
        }
    }

    fn open(&mut self, now: Time, remote: IpAddr, service: ServiceId) -> Option<ChannelId> {
        let path = self.hca().resolve_path(now, remote).ok()?;
        let private_data = [0x5a; _];
        let endpoint = Endpoint {
            service,
            private_data,
        };
        match self {
            Self::Soft(hca) => rds_open_rc_channel(&mut **hca, now, &endpoint, &path).ok(),
            Self::Roce(hca) => rds_open_rc_channel(&mut **hca, now, &endpoint, &path).ok(),
        }
    }
}

/// Each message is its number, in every byte.
#[derive(Debug, Default)]
pub struct Stream {
    pub is_established: bool,
    pub received: u64,
    pub unsent: u64,
    pub message_bytes: usize,
    written: u64,
    is_blocked: bool,
}

#[derive(Debug)]
pub struct Host {
    pub adapter: Adapter,
    /// The channels that have not ended.
    pub streams: BTreeMap<ChannelId, Stream>,
    /// Picks the answer to each request and lookup.
    pub temper: u8,
    /// Whether nothing excuses a message that is damaged or out of order.
    pub has_sound_streams: bool,
}

impl Host {
    pub fn new(mode: Mode, ports: &[SocketAddr], keys: Option<Keyring>, seed: u64) -> Self {
        let (link, local) = (MemoryLink::with_ports(ports, MTU), ports[0].ip());
        let mut adapter = if let Some(transport) = mode.roce_transport() {
            let everyone = if local.is_ipv4() { "0.0.0.0/0" } else { "::/0" };
            let rule = (format!("{everyone}={transport}").parse()).expect("it is a rule");
            let rules = PeerRules::new(local, &[rule]).expect("it is of the host's IP version");
            Adapter::Roce(RoceHca::new(link, local, rules, seed).into())
        } else {
            let hca = SoftHca::with_ports(link, ports, seed);
            Adapter::Soft(hca.with_secrets(keys, Entropy::predictable(seed)).into())
        };
        adapter.hca().listen(mode.service());
        Self {
            adapter,
            streams: BTreeMap::new(),
            temper: 0,
            has_sound_streams: true,
        }
    }

    pub fn connect(&mut self, now: Time, remote: IpAddr, service: ServiceId) -> Option<ChannelId> {
        let id = self.adapter.open(now, remote, service)?;
        assert!(self.streams.insert(id, Stream::default()).is_none());
        Some(id)
    }

    pub fn channel(&self, index: u8) -> Option<ChannelId> {
        let ids = Vec::from_iter(self.streams.keys().copied());
        (!ids.is_empty()).then(|| pick(&ids, index))
    }

    pub fn disconnect(&mut self, now: Time, id: ChannelId) {
        self.streams.remove(&id);
        self.adapter.hca().disconnect(now, id);
    }

    /// Takes turns for as long as the adapter asks for one at `now`.
    pub fn work(&mut self, now: Time) {
        for _ in 0..MAX_TURNS {
            self.turn(now);
            if self.adapter.hca().next_deadline().is_none_or(|at| at > now) {
                return;
            }
        }
        panic!("the adapter never rests");
    }

    fn turn(&mut self, now: Time) {
        let (hca, streams) = (self.adapter.hca(), &mut self.streams);
        hca.poll(now);
        while let Some(event) = hca.next_event(now) {
            const ENDED: &str = "a channel has no event after its end";
            match event {
                Event::Request { channel, .. } => {
                    assert!(streams.insert(channel, Stream::default()).is_none());
                    match self.temper % 4 {
                        0 => hca.accept_with(now, channel, &[0xa5; _]),
                        1 => hca.defer(now, channel, Duration::from_secs(2)),
                        2 => {}
                        _ => {
                            streams.remove(&channel);
                            hca.reject(now, channel, &[0xa5; _]);
                        }
                    }
                }
                Event::Established(id) => {
                    let stream = streams.get_mut(&id).expect(ENDED);
                    assert!(!std::mem::replace(&mut stream.is_established, true));
                }
                Event::Message(id, message) => {
                    let stream = streams.get_mut(&id).expect(ENDED);
                    assert!(stream.is_established, "a message came too early");
                    let is_next = || message == vec![stream.received as u8; message.len()];
                    assert!(!self.has_sound_streams || is_next(), "a stream broke");
                    stream.received += 1;
                }
                Event::Writable(id) => streams.get_mut(&id).expect(ENDED).is_blocked = false,
                Event::Closed(id, _) => _ = streams.remove(&id).expect(ENDED),
                Event::Lookup { from, data, .. } => {
                    hca.answer_lookup(now, from, (self.temper == 0).then_some(7), &data);
                }
                Event::Replied(..) | Event::LookedUp(..) => {}
                Event::Acknowledged(..) => unreachable!("no channel is raw"),
            }
        }
        for (&id, stream) in streams {
            if stream.is_established && !stream.is_blocked && stream.unsent > 0 {
                let status = hca.send(now, id, &mut |buffer| stream.fill(buffer));
                stream.is_blocked = status == SendStatus::Blocked;
            }
        }
        hca.flush(now);
    }
}

impl Stream {
    fn fill(&mut self, buffer: &mut [u8]) -> usize {
        let Some(unsent) = self.unsent.checked_sub(1) else {
            return 0;
        };
        let len = self.message_bytes.clamp(1, buffer.len());
        buffer[..len].fill(self.written as u8);
        (self.unsent, self.written) = (unsent, self.written + 1);
        len
    }
}
