//! The node's account of itself.

use std::net::SocketAddr;

use rds_ib::Hca;
use rds_proto::local::{Counter, Info, SocketInfo};
use rds_sock::shared::SharedMemory;

use super::Node;
use crate::quota::Account;
use crate::store::StoreMemory;

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// `port` is the adapter's. The keys are left for the driver to fill in.
    pub fn info(&self, hca: &impl Hca, port: u16) -> Info {
        let host = &self.host;
        let mut sockets: Vec<_> = (host.sockets.values())
            .map(|socket| SocketInfo {
                port: socket.saved.port,
                id: socket.saved.id,
                pid: socket.saved.pid,
                uid: socket.saved.uid,
                lingering: socket.saved.closed,
                congested: socket.congested,
                send_queue_bytes: socket.queued_bytes(),
                receive_queue_bytes: socket.unread_bytes(),
                datagrams_sent: socket.saved.accepted_datagrams,
                datagrams_received: socket.saved.delivered_datagrams,
            })
            .collect();
        sockets.sort_unstable_by_key(|socket| (socket.port, socket.id));

        let mut sessions = self.sessions.info(host, hca, &self.rules);
        sessions.extend(self.kernels.info(host, hca));
        sessions.sort_unstable_by_key(|session| session.peer);

        let mut counters = Vec::new();
        let mut add = |name: &str, value| {
            counters.push(Counter {
                name: name.into(),
                value,
            })
        };
        host.counters.visit(&mut add);
        self.directory.subnet.counters(&mut add);
        hca.counters(&mut add);

        Info {
            addr: SocketAddr::new(host.addr, port),
            version: env!("CARGO_PKG_VERSION").into(),
            incarnation: host.incarnation,
            keys: Vec::new(),
            store_used_bytes: host.store.used_bytes(),
            store_capacity_bytes: host.store.capacity_bytes(),
            sockets,
            hidden_sockets: 0,
            sessions,
            counters,
            users: host.accounts.iter().map(Account::info).collect(),
        }
    }
}
