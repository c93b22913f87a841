//! Driving each daemon as its event loop does: start, turn, and what follows a crash.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rds_daemon::internal::{Damage, Notice};
use rds_proto::datagram::SocketId;

use super::{Cluster, Task};
use crate::client::{Phase, Record};
use crate::machine::{Call, Daemon};
use crate::memory::Crash;

/// More turns than this in a row, with nothing to do and no sleep, are a busy loop.
const MAX_IDLE_TURNS: u32 = 200;

/// Users' accounts are checked after recovery, and then this often. A mistake in one stays.
const TURNS_PER_AUDIT: u64 = 32;

impl Cluster {
    /// Runs code of the host's daemon. None means that it was killed on the way.
    pub(super) fn survive<T>(
        &mut self,
        host: usize,
        code: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let crash = match catch_unwind(AssertUnwindSafe(|| code(self))) {
            Ok(value) => return Some(value),
            Err(panic) => (panic.downcast::<Crash>()).unwrap_or_else(|panic| resume_unwind(panic)),
        };
        self.tally.count("crash_between_writes");
        self.tally.add("crash_tearing_a_write", crash.torn.into());
        (self.tally).add("crash_in_recovery", (!self.is_running(host)).into());
        // What it transmitted before it died is on its way, committed or not.
        self.carry_packets(host);
        self.kill(host, self.machines[host].downtime);
        None
    }

    pub(super) fn daemon(&mut self, host: usize) -> &mut Daemon {
        (self.machines[host].daemon.as_mut()).expect("the daemon is running")
    }

    pub(super) fn start(&mut self, host: usize) {
        let (now, setup) = (self.now, self.setup);
        let seeds = [self.random.u64(..), self.random.u64(..)];
        match self.survive(host, |this| this.machines[host].start(now, &setup, seeds)) {
            None => {}
            // It exits with an error, and is started again later.
            Some(Err(Damage::NoRoom)) if self.machines[host].disk.full.get() => {
                self.tally.count("start_on_full_disk");
                self.kill(host, super::faults::RESTART_TIME);
            }
            Some(Err(damage)) => panic!("host {host} cannot open its store: {damage}"),
            Some(Ok(())) => {
                self.survive(host, |this| this.find_owners(host));
                self.wake(Task::Turn(host));
            }
        }
    }

    /// Without a daemon the call is lost, as it is on a broken Unix socket.
    pub(super) fn call(&mut self, host: usize, call: Call) {
        if let Some(daemon) = &mut self.machines[host].daemon {
            daemon.calls.push(call);
            self.wake(Task::Turn(host));
        }
    }

    pub(super) fn turn(&mut self, host: usize) {
        let machine = &self.machines[host];
        if self.now < machine.paused_until {
            self.wake_at(Task::Turn(host), machine.paused_until);
        } else if machine.daemon.is_some() {
            self.survive(host, |this| this.take_turn(host));
        }
    }

    pub(super) fn take_turn(&mut self, host: usize) {
        let now = self.now;
        let calls = std::mem::take(&mut self.daemon(host).calls);
        for &call in &calls {
            self.answer(host, call);
        }
        let daemon = self.daemon(host);
        let is_audited = daemon.turns.is_multiple_of(TURNS_PER_AUDIT);
        daemon.turns += 1;
        let Daemon { node, hca, .. } = daemon;
        let worked = node.turn(now, hca);
        if is_audited && let Err(fault) = node.audit_accounts() {
            panic!("P5: on host {host}, {fault}");
        }
        for call in calls {
            if let Call::Attach(client) = call
                && self[client].attached
            {
                self.clients[client.0].record = Record::Stored;
            }
        }

        let sent = self.carry_packets(host);
        let mut closed = Vec::new();
        while let Some(notice) = self.daemon(host).node.next_notice() {
            let owner = |id: SocketId| self.machines[host].clients.get(&id).copied();
            match notice {
                Notice::Wake(id) => owner(id).into_iter().for_each(|c| self.wake(Task::Run(c))),
                Notice::Closed(id) => closed.extend(owner(id)),
            }
        }
        if !closed.is_empty() {
            self.bury_closed(host, &closed);
        }

        let daemon = self.daemon(host);
        let deadline = daemon.node.next_deadline(&daemon.hca);
        let idle = !worked && !sent && deadline.is_some_and(|at| at <= now);
        daemon.idle_turns = if idle { daemon.idle_turns + 1 } else { 0 };
        assert!(
            daemon.idle_turns < MAX_IDLE_TURNS,
            "P6: the daemon of host {host} spins"
        );
        if let Some(at) = deadline {
            self.wake_at(Task::Turn(host), at);
        }
    }

    /// Puts what the daemon has transmitted on the network, and returns whether there was any.
    fn carry_packets(&mut self, host: usize) -> bool {
        let before = self.network.packets;
        while let Some(daemon) = &mut self.machines[host].daemon
            && let Some(packet) = daemon.hca.link().take_sent()
        {
            self.network.send(self.now, packet);
        }
        self.network.packets != before
    }

    fn answer(&mut self, host: usize, call: Call) {
        let now = self.now;
        match call {
            Call::Doorbell(id) => self.daemon(host).node.wake(id),
            Call::HangUp(client) => {
                let id = self[client].id;
                if !self[client].attached && self[client].phase != Phase::Gone {
                    self.bury_detached(client);
                }
                self.daemon(host).node.hang_up(now, id);
            }
            Call::Attach(client) => self.attach(client),
        }
    }
}
