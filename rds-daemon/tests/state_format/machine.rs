//! A node on an image, in virtual time.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use rds_daemon::internal::{Damage, Node, NodeConfig, store_file_bytes};
use rds_ib::{MemoryLink, PeerRules, SoftHca, Time};
use rds_proto::local::Info;
use rds_sock::shared::{HeapMemory, SharedMemory, layout};

use crate::image::{Image, LentImage};

const UDP_PORT: u16 = 16385;

pub struct Machine {
    pub node: Node<LentImage, HeapMemory>,
    hca: SoftHca<MemoryLink>,
    now: Time,
    returned: mpsc::Receiver<Image>,
}

impl Machine {
    /// With no image it is a new node. `seed` must differ at each start.
    pub fn start(addr: SocketAddr, image: Option<Image>, seed: u64) -> Self {
        Self::start_with(addr, image, seed, &[])
    }

    /// The rules choose only the dialect: the adapter is always the soft one.
    pub fn start_with(addr: SocketAddr, image: Option<Image>, seed: u64, rules: &[&str]) -> Self {
        Self::try_start(addr, image, seed, rules).unwrap()
    }

    pub fn try_start(
        addr: SocketAddr,
        image: Option<Image>,
        seed: u64,
        rules: &[&str],
    ) -> Result<Self, Damage> {
        let (mut config, now) = (NodeConfig::new(addr.ip(), seed), Time::ZERO);
        let rules = Vec::from_iter(rules.iter().map(|rule| rule.parse().unwrap()));
        config.peers = PeerRules::new(addr.ip(), &rules).unwrap();
        // A kernel's fragment must fit in a packet.
        let mtu = if rules.is_empty() { 1500 } else { 9000 };
        let local = SocketAddr::new(addr.ip(), UDP_PORT);
        let mut hca = SoftHca::new(MemoryLink::new(local, mtu), local, seed);
        let image = image.unwrap_or_else(|| Image::zeroed(store_file_bytes(config.store_bytes)));
        let (lender, returned) = mpsc::channel();
        let node = Node::open(config, LentImage(image, lender), now, &mut hca)?;
        Ok(Self {
            node,
            hca,
            now,
            returned,
        })
    }

    pub fn stop(mut self) -> Image {
        self.node.finish_stop(self.now, &mut self.hca);
        drop(self.node);
        self.returned.recv().unwrap()
    }

    /// Gives the one recovered socket rings that nothing has been put in yet.
    pub fn attach(&mut self) -> HeapMemory {
        let [(id, send_head)] = self.node.detached_sockets()[..] else {
            panic!("there is not one socket");
        };
        let memory = HeapMemory::default();
        memory.store(layout::SEND.tail(), send_head, Relaxed);
        memory.store(
            layout::RECEIVE_BUFFER,
            layout::DEFAULT_BUFFER_BYTES as u64,
            Relaxed,
        );
        assert!(self.node.attach(id, memory.clone()));
        memory
    }

    /// Rings every socket's doorbell.
    pub fn wake_sockets(&mut self) {
        for socket in self.info().sockets {
            self.node.wake(socket.id);
        }
    }

    pub fn turn(&mut self) -> bool {
        self.now = self.now + Duration::from_micros(100);
        self.node.turn(self.now, &mut self.hca)
    }

    /// Takes a turn, and hands `peer` the packets.
    pub fn talk_to(&mut self, peer: &mut Self) {
        self.turn();
        while let Some(packet) = self.hca.link_mut().take_sent() {
            peer.hca.link_mut().deliver(packet);
        }
    }

    pub fn info(&self) -> Info {
        self.node.info(&self.hca, UDP_PORT)
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut counters = self.info().counters.into_iter();
        counters.find(|counter| counter.name == name).unwrap().value
    }
}

#[track_caller]
pub fn run_until(a: &mut Machine, b: &mut Machine, done: impl Fn(&Machine, &Machine) -> bool) {
    for _ in 0..100_000 {
        a.talk_to(b);
        b.talk_to(a);
        if done(a, b) {
            return;
        }
    }
    panic!("it never happened");
}
