//! The connection managers and the queue pairs of the soft HCA, plain and keyed, and of the `roce` one.
//!
//! Two real adapters talk through a network that the script runs. It drops, reorders, replays, forges
//! and invents packets. A forgery starts from a real packet, and so has its cookie and its numbers.

mod forger;
mod host;
mod seeds;

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ib::{Ecn, Key, Keyring, MemoryPacket, ServiceId, Time, TransmitError};
use rds_proto::field_enum;
use rds_proto::roce::{CRC_BYTES, CrcKey, UDP_PORT};

use self::forger::Forger;
use self::host::{Adapter, Host, MTU, SERVICE};
pub use self::seeds::seeds;
use crate::Counters;
use crate::script::{Blob, Edit, pick, span, steps};

const LATENCY: Duration = Duration::from_micros(100);

// These keep each input quick.
const ROUNDS_PER_RUN: usize = 60;
const SCRIPT_MESSAGES: u64 = 400;
const MAX_PACKET_BYTES: usize = 9000;

/// How long two adapters may take to go quiet, or to carry a message, once they are left alone.
const SETTLE_ROUNDS: usize = 20_000;
const CALLS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Plain,
    Keyed,
    /// Only the first host has a key.
    HalfKeyed,
    Roce,
    LinuxRoce,
}

impl Mode {
    const ALL: [Self; 5] = [
        Self::Plain,
        Self::Keyed,
        Self::HalfKeyed,
        Self::Roce,
        Self::LinuxRoce,
    ];

    fn is_keyed(self) -> bool {
        matches!(self, Self::Keyed | Self::HalfKeyed)
    }

    fn roce_transport(self) -> Option<&'static str> {
        match self {
            Self::Roce => Some("roce"),
            Self::LinuxRoce => Some("linux-roce"),
            _ => None,
        }
    }

    fn service(self) -> ServiceId {
        match self {
            Self::LinuxRoce => ServiceId::LINUX,
            _ => SERVICE,
        }
    }
}

field_enum! {
    /// Each number picks among what there is, modulo its count.
    #[derive(Clone, Debug)]
    enum Step as "step" {
        Run { span: u8 } = 0,
        /// Delivers what is in flight, and leaves the answers in flight.
        Round = 1,
        /// Time passes, and no adapter runs.
        Pause { span: u8 } = 2,
        Connect { host: u8, port: u8 } = 3,
        LookUp { host: u8, port: u8 } = 4,
        Send { host: u8, channel: u8, count: u8, size: u8 } = 5,
        Accept { host: u8, channel: u8 } = 6,
        Disconnect { host: u8, channel: u8 } = 7,
        SetTemper { host: u8, temper: u8 } = 8,
        Restart { host: u8 } = 9,
        SetKeys { host: u8, keys: u8 } = 10,
        SetLink { host: u8, port: u8, fault: u8 } = 11,
        /// A bit for each host's port at which nothing arrives.
        Darken { ports: u8 } = 12,
        // The rest name a packet that is in flight.
        Drop { index: u8 } = 13,
        Delay { index: u8 } = 14,
        Mark { index: u8 } = 15,
        Forge { index: u8, edit: Edit } = 16,
        Readdress { index: u8, from: u8, to: u8 } = 17,
        // These put one first in flight.
        Replay { age: u8 } = 18,
        Invent { from: u8, to: u8, bytes: Blob } = 19,
    }
}

fn key(index: u8) -> Key {
    Key::new([index; _])
}

struct Network {
    mode: Mode,
    is_ipv6: bool,
    /// How many ports each host has.
    ports: u8,
    hosts: Vec<Host>,
    flying: VecDeque<MemoryPacket>,
    history: Vec<MemoryPacket>,
    forger: Forger,
    dark_ports: u8,
    now: Time,
    lives: u64,
    messages_left: u64,
}

impl Network {
    fn new(setup: u8) -> Self {
        let mode = pick(&Mode::ALL, setup % 8);
        let mut network = Self {
            mode,
            is_ipv6: setup & 8 != 0,
            ports: 1 + u8::from(setup & 16 != 0 && mode.roce_transport().is_none()),
            hosts: Vec::new(),
            flying: VecDeque::new(),
            history: Vec::new(),
            forger: Forger::default(),
            dark_ports: 0,
            now: Time::ZERO + Duration::from_secs(1000),
            lives: 0,
            messages_left: SCRIPT_MESSAGES,
        };
        network.hosts = (0..2).map(|host| network.boot(host)).collect();
        network
    }

    /// Hosts 2 and 3 are strangers, who hear nothing.
    fn addr(&self, host: u8, port: u8) -> SocketAddr {
        let (host, port) = (host % 4 + 1, port % self.ports);
        let ip: IpAddr = match self.is_ipv6 {
            true => [0x2001, 0xdb8, 0, port.into(), 0, 0, 0, host.into()].into(),
            false => [198, 18 + port, 0, host].into(),
        };
        SocketAddr::new(ip, self.mode.roce_transport().map_or(16385, |_| UDP_PORT))
    }

    fn boot(&mut self, host: u8) -> Host {
        let ports = Vec::from_iter((0..self.ports).map(|port| self.addr(host, port)));
        let has_key = self.mode == Mode::Keyed || (self.mode, host) == (Mode::HalfKeyed, 0);
        self.lives += 1;
        let keys = has_key.then(|| Keyring::new(key(0), None));
        Host::new(self.mode, &ports, keys, self.lives)
    }

    fn host(&mut self, host: u8) -> &mut Host {
        &mut self.hosts[usize::from(host) % 2]
    }

    fn place(&self, index: u8) -> Option<usize> {
        usize::from(index).checked_rem(self.flying.len())
    }

    fn work(&mut self, host: u8) {
        let now = self.now;
        self.host(host).work(now);
        while let Some(packet) = self.host(host).adapter.link().take_sent() {
            self.forger.overhear(&packet);
            self.history.push(packet.clone());
            self.flying.push_back(packet);
        }
    }

    /// Returns when the next round is due.
    fn round(&mut self) -> Option<Time> {
        self.now = self.now + LATENCY;
        for packet in std::mem::take(&mut self.flying) {
            let is_lit = |&end: &u8| self.dark_ports & 1 << end == 0;
            let is_for =
                |&end: &u8| end / 2 < self.ports && self.addr(end % 2, end / 2) == packet.to;
            if let Some(end) = (0..4).find(is_for).filter(is_lit) {
                self.host(end).adapter.link().deliver(packet);
            }
        }
        (0..2).for_each(|host| self.work(host));
        let deadlines = self
            .hosts
            .iter_mut()
            .map(|host| host.adapter.hca().next_deadline());
        (self.flying.front().map(|_| self.now)).or(deadlines.flatten().min())
    }

    fn take(&mut self, step: Step) -> Option<()> {
        let (now, service) = (self.now, self.mode.service());
        match step {
            Step::Run { span: code } => {
                let end = now + span(code);
                for _ in 0..ROUNDS_PER_RUN {
                    self.now = self.round().unwrap_or(end).min(end).max(self.now);
                    (self.now < end).then_some(())?;
                }
            }
            Step::Round => _ = self.round(),
            Step::Pause { span: code } => self.now = now + span(code),
            Step::Connect { host, port } => {
                let remote = self.addr(host ^ 1, port).ip();
                self.host(host).connect(now, remote, service);
                self.work(host);
            }
            Step::LookUp { host, port } => {
                let remote = self.addr(host ^ 1, port).ip();
                let _ = (self.host(host).adapter.hca()).look_up(now, remote, service, &[7; _]);
                self.work(host);
            }
            Step::Send {
                host,
                channel,
                count,
                size,
            } => {
                self.messages_left = self.messages_left.checked_sub(count.into())?;
                let id = self.host(host).channel(channel)?;
                let stream = self.host(host).streams.get_mut(&id)?;
                stream.unsent += u64::from(count);
                stream.message_bytes = usize::from(size).pow(2) / 16;
                self.work(host);
            }
            Step::Accept { host, channel } => {
                let id = self.host(host).channel(channel)?;
                self.host(host).adapter.hca().accept(now, id);
                self.work(host);
            }
            Step::Disconnect { host, channel } => {
                let id = self.host(host).channel(channel)?;
                self.host(host).disconnect(now, id);
                self.work(host);
            }
            Step::SetTemper { host, temper } => self.host(host).temper = temper,
            Step::Restart { host } => {
                let has_sound_streams = self.host(host).has_sound_streams;
                *self.host(host) = self.boot(host % 2);
                self.host(host).has_sound_streams = has_sound_streams;
            }
            Step::SetKeys { host, keys } => {
                if let Adapter::Soft(hca) = &mut self.host(host).adapter {
                    hca.set_keys(Keyring::new(key(keys % 2), Some(key(keys / 2 % 2))));
                }
            }
            Step::SetLink { host, port, fault } => self.set_link(host, port, fault),
            Step::Darken { ports } => self.dark_ports = ports,
            Step::Drop { index } => _ = self.flying.remove(self.place(index)?),
            Step::Delay { index } => {
                let packet = self.flying.remove(self.place(index)?)?;
                self.flying.push_back(packet);
            }
            Step::Mark { index } => {
                let place = self.place(index)?;
                self.flying[place].ecn = Ecn::CongestionExperienced;
            }
            Step::Forge { index, edit } => self.forge(self.place(index)?, edit),
            Step::Readdress { index, from, to } => {
                let (place, (from, to)) = (self.place(index)?, self.ends(from, to));
                (self.flying[place].from, self.flying[place].to) = (from, to);
                self.forge(place, Edit::NONE);
            }
            Step::Replay { age } => {
                let packet = self.history.iter().rev().cycle().nth(age.into())?;
                self.flying.push_front(packet.clone());
            }
            Step::Invent {
                from,
                to,
                bytes: Blob(mut bytes),
            } => {
                bytes.extend([0; CRC_BYTES]);
                CrcKey::NONE.seal(&mut bytes);
                let ((from, to), ecn) = (self.ends(from, to), Ecn::NotCapable);
                self.flying.push_front(MemoryPacket {
                    from,
                    to,
                    ecn,
                    bytes,
                });
                self.forge(0, Edit::NONE);
            }
        }
        Some(())
    }

    fn ends(&self, from: u8, to: u8) -> (SocketAddr, SocketAddr) {
        (self.addr(from, from / 4), self.addr(to % 2, to / 2))
    }

    fn forge(&mut self, place: usize, mut edit: Edit) {
        edit.at %= MAX_PACKET_BYTES as u16;
        if self.forger.forge(self.mode, &mut self.flying[place], edit) {
            (self.hosts.iter_mut()).for_each(|host| host.has_sound_streams = false);
        }
    }

    /// Fault 0 is none.
    fn set_link(&mut self, host: u8, port: u8, fault: u8) {
        let (now, port, fault) = (self.now, usize::from(port % self.ports), fault % 8);
        let adapter = &mut self.host(host).adapter;
        let error = match fault {
            1 => Some(TransmitError::Blocked),
            2 => Some(TransmitError::Failed),
            _ => None,
        };
        adapter.link().set_port_send_error(port, error);
        adapter.link().set_port_mtu(
            port,
            pick(&[MTU, MTU, MTU, MTU, 576, 1280, 9000, 68], fault),
        );
        adapter.link().set_port_routes(port, fault != 3);
        if let Adapter::Soft(hca) = adapter {
            hca.set_port_up(now, port, fault != 3);
        }
    }

    /// Runs until `is_done`, or else until nothing more is due.
    fn settle(&mut self, is_done: impl Fn(&[Host]) -> bool) {
        for _ in 0..SETTLE_ROUNDS {
            match self.round() {
                Some(next) if !is_done(&self.hosts) => self.now = next.max(self.now),
                _ => return,
            }
        }
        panic!("the adapters never go quiet");
    }

    /// Ends the faults and the channels. No timer or buffer may be left, and a new channel must work.
    fn finish(&mut self) -> Counters {
        self.dark_ports = 0;
        for host in 0..2 {
            (0..self.ports).for_each(|port| self.set_link(host, port, 0));
            self.take(Step::SetKeys { host, keys: 0 });
            self.host(host).temper = 3;
            while self.take(Step::Disconnect { host, channel: 0 }).is_some() {}
        }
        self.settle(|_| false);
        let mut counters = Counters::new();
        for host in &mut self.hosts {
            let hca = host.adapter.hca();
            hca.counters(&mut |name, value| counters.push((name.into(), value)));
            hca.gauges(&mut |name, value| {
                let is_passing =
                    ["_pool_bytes", "receive_buffers", "half_open"].map(|end| name.ends_with(end));
                assert!(
                    value == 0 || !is_passing.contains(&true),
                    "{name} stays at {value}"
                );
                counters.push((name.into(), value));
            });
            (host.temper, host.has_sound_streams) = (0, true);
        }
        let works = self.mode == Mode::HalfKeyed || (0..CALLS).any(|_| self.carries_a_message());
        assert!(works, "the hosts cannot talk any more");
        counters
    }

    fn carries_a_message(&mut self) -> bool {
        // Routes are remembered for a while.
        self.now = self.now + Duration::from_secs(60);
        let (now, remote, service) = (self.now, self.addr(1, 0).ip(), self.mode.service());
        let Some(id) = self.host(0).connect(now, remote, service) else {
            return false;
        };
        self.host(0).streams.entry(id).or_default().unsent = 1;
        let has_come = |hosts: &[Host]| hosts[1].streams.values().any(|stream| stream.received > 0);
        self.settle(|hosts| has_come(hosts) || hosts[0].streams.is_empty());
        has_come(&self.hosts)
    }
}

/// Also returns every packet that the adapters sent.
pub(crate) fn record(input: &[u8]) -> (Counters, Vec<Vec<u8>>) {
    let Some((&setup, script)) = input.split_first() else {
        return Default::default();
    };
    let mut network = Network::new(setup);
    steps(script).for_each(|step| _ = network.take(step));
    let counters = network.finish();
    let packets = network.history.into_iter().map(|packet| packet.bytes);
    (counters, packets.collect())
}

pub fn run(input: &[u8]) -> Counters {
    record(input).0
}

pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    let is_hostile = |step: &Step| {
        matches!(
            step,
            Step::Forge { .. } | Step::Readdress { .. } | Step::Replay { .. }
        )
    };
    crate::script::insert_step(input, seed, is_hostile)
}
