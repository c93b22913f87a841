//! Two whole nodes and their clients, in virtual time: the stage for `session`, `ring` and `recovery`.
//!
//! The simulator's cluster will not do here, since its ledger holds everyone to be honest.

mod act;
mod client;
mod host;
mod mapping;
mod scenes;
mod wire;
mod witness;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_daemon::internal::Owner;
use rds_ib::{ChannelId, Time};
use rds_sock::shared::{SharedMemory, layout};

pub use self::act::{Act, Step};
pub use self::client::{Client, route};
use self::host::{Daemon, Host};
use self::mapping::Mapping;
pub use self::scenes::seeds;
use self::wire::Wire;
pub use self::wire::{Kind, Signal};
use self::witness::{RECEIVER_PORT, SENDER_PORT, Socket, Witness};
use crate::Counters;
use crate::script::{Edit, pick};

const ADDRS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
];
const CLIENTS: usize = 4;
pub const SCRIPTED_USER: u32 = 1000;
const WITNESS_USER: u32 = 1001;

const TURN_TIME: Duration = Duration::from_micros(20);

// These keep each input quick.
const STEPS_PER_RUN: usize = 80;
const SCRIPT_BYTES: usize = 1200 << 10;

/// How long the witness's streams may take to arrive once the faults have ended.
const DRAIN_TIME: Duration = Duration::from_secs(30);
const DRAIN_STEPS: usize = 20_000;

/// What the two hosts are to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Daemons, each a cluster by itself.
    Alone,
    /// Daemons of one cluster, so that their subnet managers talk.
    Joined,
    LinuxTcp,
    LinuxIb,
}

impl Dialect {
    const ALL: [Self; 4] = [Self::Alone, Self::Joined, Self::LinuxTcp, Self::LinuxIb];

    pub fn pick(index: u8) -> Self {
        pick(&Self::ALL, index)
    }

    /// Linux's dialect loses datagrams in ways that its protocol allows.
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Alone | Self::Joined)
    }
}

/// A change to the bytes that a host sends, once it has sent `skip` others.
#[derive(Clone, Copy, Debug)]
pub struct Tampering {
    pub from: u8,
    pub skip: u8,
    pub edit: Edit,
}

pub fn owner(uid: u32) -> Owner {
    Owner {
        uid,
        ..Owner::default()
    }
}

#[derive(Debug)]
pub struct World {
    pub dialect: Dialect,
    pub tamperings: Vec<Tampering>,
    /// The messages that have passed, if anyone wants them.
    pub recording: Option<Vec<Vec<u8>>>,
    /// Whether nothing excuses a receive ring that cannot be read.
    pub has_sound_rings: bool,
    /// Whether nothing excuses a store that cannot be opened.
    has_sound_stores: bool,
    witness: Option<Witness>,
    hosts: [Host; 2],
    clients: Vec<Client>,
    now: Time,
    is_cut: bool,
    lives: u64,
    bytes_left: usize,
    refused_stores: u64,
}

impl World {
    /// An honest socket on the first host streams to each of `witnessed_hosts`.
    pub fn new(dialect: Dialect, witnessed_hosts: &[u8]) -> Self {
        let mut world = Self {
            dialect,
            tamperings: Vec::new(),
            recording: None,
            has_sound_rings: true,
            has_sound_stores: true,
            witness: None,
            hosts: [Host::new(), Host::new()],
            clients: Vec::new(),
            now: Time::ZERO + Duration::from_secs(1000),
            is_cut: false,
            lives: 0,
            bytes_left: SCRIPT_BYTES,
            refused_stores: 0,
        };
        world.start_stopped();
        for index in 0..CLIENTS as u8 {
            let client = world.bind_client(index).expect("its port is free");
            world.clients.push(client);
        }
        if !witnessed_hosts.is_empty() {
            let mut bind = |host, port| {
                world
                    .bind(host, port, WITNESS_USER)
                    .expect("its port is free")
            };
            let from = bind(0, SENDER_PORT);
            let to = witnessed_hosts.iter().map(|&at| bind(at, RECEIVER_PORT));
            let witness = Witness::new(from, to.collect());
            world.witness = Some(witness);
        }
        world.step();
        world
    }

    fn host(&mut self, host: u8) -> &mut Host {
        &mut self.hosts[usize::from(host) % 2]
    }

    /// It must be running, as after any act but a stop.
    pub fn daemon(&mut self, host: u8) -> &mut Daemon {
        self.host(host).daemon.as_mut().expect("it is running")
    }

    pub fn channel(&mut self, host: u8, index: u8) -> Option<ChannelId> {
        let channels = self.daemon(host).wire.channels();
        (!channels.is_empty()).then(|| pick(&channels, index))
    }

    pub fn host_of(client: u8) -> u8 {
        client % CLIENTS as u8 / 2
    }

    /// A client that is still there. Its doorbell is rung, for whatever it is about to do.
    pub fn client(&mut self, index: u8) -> Option<&mut Client> {
        let client = &mut self.clients[usize::from(index) % CLIENTS];
        let daemon = self.hosts[usize::from(Self::host_of(index))]
            .daemon
            .as_mut();
        daemon?.node.wake(client.id);
        Some(client).filter(|client| !client.is_gone)
    }

    fn bind(&mut self, host: u8, port: u16, uid: u32) -> Option<Socket> {
        let (memory, node) = (Mapping::default(), &mut self.daemon(host).node);
        let (id, _) = node.bind(port, owner(uid), memory.clone()).ok()?;
        let host = host.into();
        Some(Socket { host, id, memory })
    }

    fn bind_client(&mut self, index: u8) -> Option<Client> {
        let socket = self.bind(
            Self::host_of(index),
            pick(&client::PORTS, index),
            SCRIPTED_USER,
        )?;
        Some(Client::new(socket.id, socket.memory))
    }

    fn bind_again(&mut self, index: u8) {
        if let Some(client) = self.bind_client(index) {
            self.clients[usize::from(index) % CLIENTS] = client;
        }
    }

    fn close(&mut self, index: u8, linger_ms: u16) {
        let now = self.now;
        if let Some(client) = self.client(index) {
            (client.memory).store(layout::LINGER_MS, linger_ms.into(), Relaxed);
            client.is_gone = true;
            let id = client.id;
            self.daemon(Self::host_of(index)).node.hang_up(now, id);
        }
    }

    /// Ends the daemon, if it is running, and with it every channel.
    fn stop(&mut self, host: u8, is_clean: bool) -> &mut Host {
        let now = self.now;
        if let Some(mut daemon) = self.host(host).daemon.take()
            && is_clean
        {
            daemon.node.begin_stop();
            daemon.turn_if_due(now);
            daemon.node.finish_stop(now, &mut daemon.wire);
        }
        if let Some(Daemon { wire, .. }) = &mut self.host(host ^ 1).daemon {
            wire.sent.clear();
            wire.arrived.clear();
            let ends = wire.channels().into_iter().map(Kind::Close);
            wire.arrived.extend(ends.map(Signal::from));
        }
        self.host(host)
    }

    /// Stops a daemon, and lends its state file to one who may do anything to it.
    pub fn seize_store(&mut self, host: u8) -> crate::memory::StoreFile {
        (self.has_sound_stores, self.has_sound_rings) = (false, false);
        self.witness = None;
        self.stop(host, false).whole_file()
    }

    pub fn start_stopped(&mut self) {
        for index in 0..2 {
            while self.hosts[index].daemon.is_none() {
                self.lives += 1;
                let (host, addrs) = (&mut self.hosts[index], (ADDRS[index], ADDRS[1 - index]));
                match host.start(addrs, self.dialect, self.now, self.lives) {
                    Ok(()) if host.owners_are_away => {}
                    Ok(()) => self.reattach(index as u8),
                    Err(damage) => {
                        assert!(!self.has_sound_stores, "a store is refused: {damage}");
                        self.refused_stores += 1;
                        *host = Host::new();
                    }
                }
            }
        }
    }

    fn reattach(&mut self, host: u8) {
        let daemon = self.hosts[usize::from(host)].daemon.as_mut();
        let node = &mut daemon.expect("it is running").node;
        for (id, _) in node.detached_sockets() {
            let clients = self.clients.iter().filter(|client| !client.is_gone);
            let witnesses = self.witness.iter().flat_map(Witness::sockets);
            let mut owners = (clients.map(|client| (client.id, &client.memory)))
                .chain(witnesses.map(|socket| (socket.id, &socket.memory)));
            match owners.find(|&(owned, _)| owned == id) {
                Some((_, memory)) => assert!(node.attach(id, memory.clone())),
                None => node.hang_up(self.now, id),
            }
        }
    }

    /// Gives each daemon its turn if that is due, and returns when the next is.
    fn step(&mut self) -> Option<Time> {
        self.now = self.now + TURN_TIME;
        let now = self.now;
        for host in 0..2 {
            self.daemon(host).turn_if_due(now);
            while !self.is_cut
                && let Some(signal) = self.daemon(host).wire.sent.pop_front()
            {
                self.carry(host, signal);
            }
        }
        let daemons = self.hosts.iter().filter_map(|host| host.daemon.as_ref());
        (daemons.filter_map(|daemon| daemon.node.next_deadline(&daemon.wire))).min()
    }

    fn carry(&mut self, from: u8, mut signal: Signal) {
        if !signal.bytes.is_empty() {
            let (is_message, dialect) = (matches!(signal.kind, Kind::Message(..)), self.dialect);
            if let Some(recording) = self.recording.as_mut().filter(|_| is_message) {
                recording.push(signal.bytes.clone());
            }
            let is_due = |it: &mut Tampering| {
                it.from % 2 == from && it.skip.checked_sub(1).map(|less| it.skip = less).is_none()
            };
            for Tampering { edit, .. } in self.tamperings.extract_if(.., is_due) {
                if is_message {
                    crate::session::drop_checksum(dialect, &mut signal.bytes);
                }
                edit.reshape(&mut signal.bytes);
            }
        }
        self.daemon(from ^ 1).wire.arrived.push_back(signal);
    }

    fn run_for(&mut self, span: Duration) {
        self.witness.iter_mut().for_each(Witness::send);
        self.tend_witness();
        let end = self.now + span;
        for _ in 0..STEPS_PER_RUN {
            let next = self.step().unwrap_or(end).min(end);
            self.now = self.now.max(next);
            if next == end {
                break;
            }
        }
    }

    /// Returns whether its streams have arrived whole.
    fn tend_witness(&mut self) -> bool {
        let Some(witness) = &mut self.witness else {
            return true;
        };
        let is_whole = witness.read();
        for socket in witness.take_doorbells() {
            if let Some(daemon) = &mut self.hosts[socket.host].daemon {
                daemon.node.wake(socket.id);
            }
        }
        is_whole
    }

    /// Ends the faults, and checks that the witness gets everything and that both stores still open.
    pub fn finish(mut self) -> (Counters, Vec<Vec<u8>>) {
        self.start_stopped();
        self.is_cut = false;
        for host in 0..2 {
            self.host(host).disk.full.set(false);
            self.reattach(host);
        }
        self.run_for(Duration::from_millis(50));
        let end = self.now + DRAIN_TIME;
        for steps in 0.. {
            if self.tend_witness() {
                break;
            }
            let is_in_time = self.now < end && steps < DRAIN_STEPS;
            assert!(is_in_time, "an honest stream is held up");
            self.now = self.step().unwrap_or(end).max(self.now);
        }

        (0..CLIENTS as u8).for_each(|client| self.act(Act::Read { client }));
        let mut counters = vec![("stores_refused".into(), self.refused_stores)];
        for host in 0..2 {
            let info = self.daemon(host).info();
            counters.extend(info.counters.into_iter().map(|it| (it.name, it.value)));
            self.stop(host, false);
        }
        self.start_stopped();
        (counters, self.recording.unwrap_or_default())
    }
}
