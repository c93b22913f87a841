//! What happens to hosts. What happens to packets is in `network`.

use std::rc::Rc;
use std::time::Duration;

use rds_ib::{Time, TransmitError};

use super::{Cluster, Task};
use crate::Way;
use crate::memory::Disk;

/// How long a service manager waits before it starts a daemon that failed to.
pub(super) const RESTART_TIME: Duration = Duration::from_millis(500);

/// A copy of a host's state directory.
#[derive(Debug)]
pub struct Backup(Disk);

impl Cluster {
    /// Kills the daemon between two turns, and starts another on its store after `downtime`.
    pub fn kill(&mut self, host: usize, downtime: Duration) {
        tracing::debug!("the daemon of host {host} is dead for {downtime:?}");
        self.machines[host].kill();
        self.ledger.kill(host);
        for &client in self.machines[host].clients.values() {
            self.agenda.cancel(Task::Reattach(client));
            let client = &mut self.clients[client.0];
            (client.attached, client.has_default_credit) = (false, true);
        }
        self.agenda.cancel(Task::Turn(host));
        self.agenda.cancel(Task::Start(host));
        self.wake_at(Task::Start(host), self.now + downtime);
    }

    /// Like `kill`, once the host's daemons have made `writes` more writes, and part of the next if
    /// `tear` says so.
    pub fn kill_after(&mut self, host: usize, writes: u64, tear: bool, downtime: Duration) {
        self.machines[host].fuse.light(writes, tear);
        self.machines[host].downtime = downtime;
    }

    /// Kills the daemon and its clients, and empties the state directory.
    pub fn reboot(&mut self, host: usize, downtime: Duration) {
        self.wipe(host, downtime);
        for client in self.machines[host].clients.clone().into_values() {
            self.bury_detached(client);
        }
    }

    /// Kills the daemon and empties the state directory. The clients live on.
    pub fn wipe(&mut self, host: usize, downtime: Duration) {
        self.kill(host, downtime);
        for client in self.machines[host].clients.clone().into_values() {
            self.strand(client);
        }
        self.machines[host].disk = Rc::new(Disk::new(self.setup.store_bytes));
        self.ledger.lose_state(host);
    }

    /// Restarts the daemon, copying its state directory while it is down.
    pub fn back_up(&mut self, host: usize) -> Backup {
        self.kill(host, Duration::ZERO);
        Backup(Disk::clone(&self.machines[host].disk))
    }

    /// Like `reboot`, but the state directory is an old copy.
    pub fn restore(&mut self, host: usize, backup: Backup) {
        self.reboot(host, Duration::ZERO);
        self.machines[host].disk = Rc::new(backup.0);
    }

    /// Stops the daemon's process for a time. Packets and doorbells wait for it.
    pub fn pause(&mut self, host: usize, time: Duration) {
        let until = &mut self.machines[host].paused_until;
        *until = (self.now + time).max(*until);
    }

    /// Breaks one of the host's channels, and returns whether it had any.
    pub fn break_channel(&mut self, host: usize) -> bool {
        let daemon = self.machines[host].daemon.as_mut();
        let broken = daemon.is_some_and(|d| d.hca.break_channel(self.now, &mut self.random));
        if broken {
            self.wake(Task::Turn(host));
        }
        broken
    }

    /// Takes the host that is furthest behind one step on in rotating the cluster key.
    pub fn rotate_key(&mut self) {
        let hosts = 0..self.machines.len();
        let host = hosts.min_by_key(|&host| self.machines[host].key_steps);
        let host = host.expect("a cluster has hosts");
        let machine = &mut self.machines[host];
        machine.key_steps += 1;
        let keys = machine.keys();
        if let Some(daemon) = &mut machine.daemon {
            daemon.hca.set_keys(keys);
            self.wake(Task::Turn(host));
        }
    }

    /// Sets whether the state file can get any more memory.
    pub fn set_disk_full(&mut self, host: usize, full: bool) {
        self.machines[host].disk.full.set(full);
    }

    /// Sets how the running daemon's UDP socket fails to send.
    pub fn set_send_error(&mut self, host: usize, error: Option<TransmitError>) {
        if let Some(daemon) = &mut self.machines[host].daemon {
            daemon.hca.link().set_send_error(error);
        }
    }

    /// Takes a link down, or brings it up, in a way that its host notices.
    pub fn set_link_up(&mut self, host: usize, network: usize, up: bool) {
        let machine = &mut self.machines[host];
        if up {
            machine.unplugged.remove(&network);
            self.network.light(host, network);
        } else {
            machine.unplugged.insert(network);
            self.network.darken(host, network, Way::Both);
        }
        if let Some(daemon) = &mut machine.daemon {
            daemon.hca.set_port_up(self.now, network, up);
            self.wake(Task::Turn(host));
        }
    }

    /// Ends every fault of the network and of hosts. Clients stay as they are.
    pub fn heal(&mut self) {
        self.network.heal();
        for host in 0..self.machines.len() {
            self.set_disk_full(host, false);
            self.set_send_error(host, None);
            for network in self.machines[host].unplugged.clone() {
                self.set_link_up(host, network, true);
            }
            let machine = &mut self.machines[host];
            machine.fuse.put_out();
            if std::mem::replace(&mut machine.paused_until, Time::ZERO) > self.now {
                self.wake(Task::Turn(host));
            }
            if !self.is_running(host) {
                self.wake(Task::Start(host));
            }
        }
    }
}
