//! Checks that users are charged for what they hold.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rds_sock::shared::SharedMemory;

use super::Node;
use crate::quota::{Amounts, Item};
use crate::store::saved::SavedFlow;
use crate::store::{BLOCK_BYTES, Queue, StoreMemory};

/// What the chunks of a queue take.
fn stored_bytes(queue: &Queue) -> u64 {
    let chunk = BLOCK_BYTES as u64;
    let chunks = queue.end().div_ceil(chunk) - queue.start() / chunk;
    if queue.is_empty() { 0 } else { chunks * chunk }
}

/// What one user's sockets hold, as found in the node's tables.
#[derive(Debug, Default)]
struct Found {
    /// The sum of the tabs.
    charged: Amounts,
    held: Amounts,
    hosts: BTreeMap<IpAddr, u64>,
}

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// Counts from scratch what each user holds, and says where its account differs. It is for a
    /// driver that keeps no tabs of its own, straight after a turn.
    pub fn audit_accounts(&self) -> Result<(), String> {
        let (host, mut users) = (&self.host, self.count_holdings());
        for account in host.accounts.iter() {
            let uid = account.allotment.sharer.uid;
            let (found, used) = (users.remove(&uid).unwrap_or_default(), account.used);
            let mut held = found.held;
            // These are charged at the most that they can be, which must cover what they are.
            for item in [Item::Sending, Item::Mapped] {
                held[item] = held[item].max(used[item]);
            }
            // A client may have read since we last looked, or may lie. The backlog is certain.
            held[Item::Unread] = held[Item::Unread].max(used[Item::Unread]);
            let is_idle = found.held[Item::Sending] == 0 && !self.has_flows(uid);
            if [found.charged, held] != [used; 2]
                || found.hosts != account.hosts
                || used[Item::Sockets] == 0
                || (is_idle && used[Item::Sending] > 0)
            {
                return Err(format!("{account:?} does not match {found:?}"));
            }
        }
        match users.first_key_value() {
            Some((uid, found)) => Err(format!("user {uid} has no account for {found:?}")),
            None if host.accounts.has_forgotten_waiter() => Err("a line does not move".into()),
            None => Ok(()),
        }
    }

    fn has_flows(&self, uid: u32) -> bool {
        let owners = self.host.flows.iter().map(|flow| flow.saved.owner);
        (owners.filter_map(|owner| self.host.sockets.get(&owner))).any(|it| it.saved.uid == uid)
    }

    fn count_holdings(&self) -> BTreeMap<u32, Found> {
        let host = &self.host;
        let mut users = BTreeMap::<u32, Found>::new();
        for socket in host.sockets.values() {
            let user = users.entry(socket.saved.uid).or_default();
            user.charged.add(&socket.tab.amounts);
        }
        let mut count = |id, item, amount, other: Option<IpAddr>| {
            let socket = host.sockets.get(&id);
            if let Some(user) = socket.and_then(|socket| users.get_mut(&socket.saved.uid)) {
                user.held[item] += amount;
                if let Some(other) = other.filter(|&other| other != host.addr) {
                    *user.hosts.entry(other).or_default() += 1;
                }
            }
        };
        for (&id, socket) in &host.sockets {
            let saved = &socket.saved;
            let credit_bytes = host.ports.credit_bytes(saved.port);
            for (item, amount) in [
                (Item::Sockets, 1),
                (Item::Lingering, saved.closed.into()),
                (Item::Detached, socket.is_detached().into()),
                (Item::Sending, saved.reports.backlog.len()),
                (Item::Unread, saved.inbox.backlog.len()),
                (Item::Credit, if saved.closed { 0 } else { credit_bytes }),
            ] {
                count(id, item, amount, None);
            }
        }
        for SavedFlow {
            owner,
            queue,
            segments,
            group,
            destination,
            ..
        } in host.flows.iter().map(|flow| flow.saved)
        {
            let other = group.is_none().then_some(destination.ip());
            count(
                owner,
                Item::Sending,
                stored_bytes(&queue) + stored_bytes(&segments),
                other,
            );
        }
        for (watcher, watched) in host.watches.iter() {
            count(watcher, Item::Watches, 1, watched);
        }
        for (holder, item) in self.directory.counted_holdings() {
            count(holder, item, 1, None);
        }
        for local in host.groups.values() {
            for &member in &local.sockets {
                count(
                    member,
                    Item::Credit,
                    host.ports.credit_bytes(local.port),
                    None,
                );
            }
        }
        users
    }
}
