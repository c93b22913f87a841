//! The promises that concern a whole cluster: bounded memory, isolation, and coming to rest.

use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::local::{Info, SocketInfo};
use rds_sock::shared::layout;

use super::Cluster;
use crate::client::Phase;
use crate::machine::Machine;
use crate::network::host_at;
use crate::{Client, ClientId, Destination};

/// Below the default linger time, so that no stuck datagram gets away by expiring.
const DRAIN_TIME: Duration = Duration::from_secs(40);

/// How long the last timer may take to run out once there is nothing left to do.
const QUIET_TIME: Duration = Duration::from_secs(300);

/// How long an idle daemon may take to give memory back.
const TIDY_TIME: Duration = Duration::from_secs(5);

/// The credit that a sender has without asking.
const ALLOWANCE_BYTES: u64 = 16 << 10;

/// What a store's queues and a socket's rings may keep resident once they have been idle for a while.
const IDLE_STORE_BYTES: usize = 4 << 20;
const IDLE_RING_BYTES: usize = 128 << 10;

const FAILURE_COUNTERS: [&str; 4] = [
    "datagrams_refused",
    "datagrams_cancelled",
    "datagrams_expired",
    "datagrams_unknown",
];

impl Cluster {
    /// P5: no queue is longer than its socket's buffer and the credit that can be out for it.
    pub fn check_memory(&self) {
        let largest = self.largest_len as u64 + 64;
        for machine in &self.machines {
            for socket in machine.info().into_iter().flat_map(|info| info.sockets) {
                let Some(client) = machine.clients.get(&socket.id).map(|&client| &self[client])
                else {
                    continue;
                };
                let buffer = match client.has_default_credit {
                    true => layout::DEFAULT_BUFFER_BYTES as u64,
                    false => client.receive_buffer_bytes(),
                };
                // A sender may hold credit of this connection, and runs paid for on the last one.
                let credit = 2 * (buffer.max(largest) + ALLOWANCE_BYTES);
                // A group's credit may have been given out before this member joined it.
                let group_credit = credit.max(2 * layout::DEFAULT_BUFFER_BYTES as u64);
                let limit = buffer
                    + credit * self.ledger.hosts_sending_to(client.addr)
                    + group_credit * self.ledger.hosts_sending_by_groups(client.me);
                assert!(
                    socket.receive_queue_bytes <= limit + ALLOWANCE_BYTES,
                    "P5: with a buffer of {buffer}, the queue of {:?} is too long: {socket:?}",
                    client.me
                );
                let limit = (client.sender.budget_bytes() + largest)
                    * self.ledger.destinations_of(client.me);
                assert!(
                    socket.send_queue_bytes <= limit,
                    "P5: {:?} has too much on its way: {socket:?}",
                    client.me
                );
            }
        }
    }

    /// P4: while the `dead` hosts stay cut off and stalled readers stay so, every other datagram
    /// gets its fate.
    pub fn check_isolation(&mut self, dead: &[usize]) {
        self.heal();
        dead.iter().for_each(|&host| self.network.isolate(host));
        self.await_none("P4: others are held up", |this| {
            let is_due = |from: ClientId, to: SocketAddr| {
                let stalls = |client: &Client| {
                    client.addr == to && client.phase != Phase::Gone && !client.reads
                };
                let ends = [this[from].host, host_at(to.ip())];
                (ends[0] == ends[1] || !ends.iter().any(|host| dead.contains(host)))
                    && this[from].takes_reports
                    && !this.clients.iter().any(stalls)
            };
            let blocked = (this.clients.iter()).find_map(|client| {
                let is_due = |to: &_| matches!(*to, Destination::Addr(to) if is_due(client.me, to));
                let to = client.blocked_on().find(is_due)?;
                Some(format!("{:?} cannot send to {to:?}", client.me))
            });
            blocked.or_else(|| this.ledger.find_unsettled(is_due))
        });
    }

    /// Ends every fault and stall, and runs until each datagram has its fate and has been read.
    pub fn drain(&mut self) {
        self.heal();
        for client in self.clients() {
            self.set_reading(client, true);
            self.set_taking_reports(client, true);
        }
        self.await_none("the cluster does not drain", |this| this.find_unfinished());
    }

    /// Drains the cluster, closes every socket, and checks that all is accounted for and given back.
    pub fn finish(&mut self) {
        self.drain();
        if self.setup.joined {
            self.await_one_view();
        }
        let open: Vec<_> = self.clients().filter(|&c| self[c].is_open()).collect();
        for &client in &open {
            self.flush(client, None);
            assert!(!self[client].is_flushing(), "{client:?} cannot flush");
            for subject in self.ledger.watches(client) {
                self.unwatch(client, subject);
            }
        }
        self.await_quiet();
        for &client in &open {
            let bytes = self[client].ring_bytes();
            assert!(
                bytes <= IDLE_RING_BYTES,
                "P5: idle rings keep {bytes} bytes"
            );
            self.close(client);
        }
        self.await_quiet();
        if self.setup.joined {
            self.await_one_view();
        }

        let mut failures = Vec::new();
        for (host, machine) in self.machines.iter().enumerate() {
            assert_eq!(self.info(host).sockets, [], "host {host} keeps sockets");
            assert_eq!(self.info(host).users, [], "host {host} keeps accounts");
            let counters = machine.counters();
            assert_eq!(
                counters.get("peer_protocol_errors"),
                0,
                "host {host} saw a peer break the protocol"
            );
            failures.push(FAILURE_COUNTERS.iter().map(|name| counters.get(name)).sum());
        }
        self.ledger.audit(&failures);
    }

    /// Runs until `find` finds nothing. It only looks: a nudge would hide a lost wake-up.
    pub(super) fn await_none(
        &mut self,
        complaint: &str,
        find: impl Fn(&mut Self) -> Option<String>,
    ) {
        let (start, mut step) = (self.now, Duration::from_millis(20));
        while let Some(found) = find(self) {
            if self.now - start > DRAIN_TIME {
                self.trace_hosts();
                panic!("{complaint}: {found}");
            }
            self.run_for(step);
            self.check_memory();
            step *= 2;
        }
    }

    fn find_unfinished(&self) -> Option<String> {
        let is_busy = |client: &&Client| match client.phase {
            Phase::Open => {
                !client.attached || client.is_waiting() || layout::SEND.is_unread(&client.memory)
            }
            Phase::Closing | Phase::Dead => true,
            Phase::Gone => false,
        };
        if let Some(client) = self.clients.iter().find(is_busy) {
            return Some(format!("{:?} is waiting ({:?})", client.me, client.phase));
        }
        for (host, machine) in self.machines.iter().enumerate() {
            let Some(info) = machine.info() else {
                return Some(format!("host {host} has no daemon"));
            };
            let holds_any = |socket: &&SocketInfo| {
                socket.lingering || socket.send_queue_bytes + socket.receive_queue_bytes > 0
            };
            if let Some(socket) = info.sockets.iter().find(holds_any) {
                return Some(format!("host {host} has {socket:?}"));
            }
            if let Some(session) = info.sessions.iter().find(|s| s.queued_bytes > 0) {
                return Some(format!("host {host} has {session:?}"));
            }
        }
        (self.ledger.owed_event()).or_else(|| self.ledger.find_untold_miss())
    }

    /// P5 and P6: runs until no process has a deadline, and checks that the stores are empty.
    fn await_quiet(&mut self) {
        let end = self.now + QUIET_TIME;
        // Hosts that have joined go on hearing from their master.
        if (self.machines.iter()).any(|machine| !machine.config.seeds.is_empty()) {
            let is_busy = |info: Info| info.store_used_bytes > 0;
            while self.now < end && self.machines.iter().filter_map(Machine::info).any(is_busy) {
                self.run_for(TIDY_TIME / 10);
            }
            self.run_for(TIDY_TIME);
            self.trace_hosts();
        } else {
            while self.step(end) {}
            self.trace_hosts();
            let next = self.agenda.by_time.first();
            assert_eq!(next, None, "P6: the cluster does not go quiet");
        }
        for (host, machine) in self.machines.iter().enumerate() {
            let (used, resident) = (self.info(host).store_used_bytes, machine.disk.used_bytes());
            assert_eq!(used, 0, "P5: the store of idle host {host} is not empty");
            assert!(
                resident <= IDLE_STORE_BYTES,
                "P5: the store of idle host {host} keeps {resident} bytes"
            );
        }
    }

    fn trace_hosts(&self) {
        if tracing::enabled!(tracing::Level::DEBUG) {
            for mut info in self.machines.iter().filter_map(|machine| machine.info()) {
                info.counters.retain(|counter| counter.value > 0);
                tracing::debug!("{info:?}");
            }
        }
    }
}
