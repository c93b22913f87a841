//! Charging what sockets hold to their users, and making them wait at their quotas.

use std::net::IpAddr;

use rds_proto::datagram::SocketId;
use rds_proto::local::Denial;
use rds_sock::shared::SharedMemory;

use super::intake::Stop;
use super::{Holder, Host, Ports, Socket};
use crate::limits::{ALLOWANCE_BYTES, OVERDRAFT_INTERVAL, QUOTA_LOG_INTERVAL, RECORD_CHARGE_BYTES};
use crate::log_limits::Cause;
use crate::quota::{Account, Accounts, Item, Need, Sharer, Shortage};
use crate::store::{BLOCK_BYTES, StoreMemory};

/// What a queue may take beyond its bytes: the unused start of its first chunk, and end of its last.
const QUEUE_SLACK_BYTES: u64 = 2 * BLOCK_BYTES as u64;

/// A segment is stored once, and indexed twice on the heap.
const SEGMENT_FACTOR: u64 = 4;

impl<R: SharedMemory> Socket<R> {
    /// What its flows take at most, if they hold `queued_bytes`.
    #[inline]
    pub(super) fn sending_bytes(&self, queued_bytes: u64) -> u64 {
        let queues = 1 + u64::from(self.segment_bytes > 0);
        let flows = self.flows.0.len() as u64 * (queues * QUEUE_SLACK_BYTES + RECORD_CHARGE_BYTES);
        let reports = self.saved.reports.backlog.len();
        queued_bytes.saturating_add(flows + self.segment_bytes * SEGMENT_FACTOR + reports)
    }

    /// Brings its tab up to date, but for what only its client knows.
    #[inline]
    pub(super) fn recount(&mut self, accounts: &mut Accounts) {
        let mapped_bytes = self.rings.as_ref().map_or(0, |rings| rings.touched.bytes());
        for (item, amount) in [
            (Item::Sending, self.sending_bytes(self.queued_bytes())),
            (Item::Mapped, mapped_bytes),
        ] {
            accounts.set(&mut self.tab, item, amount);
        }
    }

    /// Counts it as open, closed or detached, whichever it has just become.
    pub(super) fn recount_state(&mut self, accounts: &mut Accounts) {
        for (item, amount) in [
            (Item::Sockets, 1),
            (Item::Lingering, self.saved.closed.into()),
            (Item::Detached, self.is_detached().into()),
            (Item::Unread, self.unread_bytes()),
        ] {
            accounts.set(&mut self.tab, item, amount);
        }
    }

    /// Looks at how much its client has read.
    #[inline]
    pub(super) fn recount_unread(&mut self, accounts: &mut Accounts, ports: &mut Ports) {
        let (before, unread) = (self.tab.amounts[Item::Unread], self.unread_bytes());
        accounts.set(&mut self.tab, Item::Unread, unread);
        if before > 0 && unread == 0 && self.tab.waits_for(Need::ReceiveMuch) {
            // It now needs less.
            self.mark_ports_due(ports);
        }
    }

    /// Whether its user's quota makes it matter when its client reads.
    #[inline]
    pub(super) fn is_followed(&self, accounts: &Accounts) -> bool {
        let account = &accounts[&self.tab];
        self.tab.amounts[Item::Unread] > 0
            && (account.follows_readers()
                || account.is_short_of_pages()
                || self.tab.waits_for(Need::ReceiveMuch)
                || self.tab.waits_for(Need::ReceiveLittle))
    }

    pub(super) fn mark_ports_due(&self, ports: &mut Ports) {
        ports.mark_due(self.saved.port);
        (self.group_ports.iter()).for_each(|&port| ports.mark_due(port));
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub fn account_of(&self, id: SocketId) -> Option<&Account> {
        Some(&self.accounts[&self.sockets.get(&id)?.tab])
    }

    pub fn sharer(&self, id: SocketId) -> Sharer {
        (self.account_of(id)).map_or_else(Sharer::default, |account| account.allotment.sharer)
    }

    /// After recovery, so that the first rings to be drained find what their users hold already.
    pub fn recount_all(&mut self) {
        for socket in self.sockets.values_mut() {
            socket.recount(&mut self.accounts);
        }
    }

    /// Gives up the inbox of a socket whose client has gone, but whose ring cannot be drained yet.
    /// The room that it waits for may be held by datagrams that wait for it to read.
    pub(super) fn stop_receiving(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(&id)
            && !std::mem::replace(&mut socket.is_deaf, true)
        {
            self.store.clear(&mut socket.saved.inbox.backlog);
            socket.recount_state(&mut self.accounts);
            socket.touch(&mut self.changed);
            socket.mark_ports_due(&mut self.ports);
        }
    }

    /// Counts and logs the refusal of a user's connection or request.
    pub fn refuse(&mut self, uid: u32, shortage: Shortage) -> Denial {
        match shortage {
            Shortage::Clients(_) | Shortage::OrdinaryClients(_) => {
                self.counters.clients_turned_away += 1
            }
            _ => self.counters.quota_refusals += 1,
        }
        if self.may_log(Cause::User(uid)) {
            tracing::warn!(uid, "refused a client: {shortage}");
        }
        Denial::Exhausted(shortage.to_string())
    }

    /// Puts a socket in line, to be looked at again when its user has room.
    #[cold]
    pub(super) fn hold(&mut self, id: SocketId, need: Need) -> Stop {
        if let Some(socket) = self.sockets.get_mut(&id)
            && self.accounts.join_line(&mut socket.tab, id, need)
        {
            // Its reader must now wake us.
            socket.heat(&mut self.hot);
            self.counters.quota_waits += 1;
            let (uid, account) = (socket.saved.uid, &mut self.accounts[&socket.tab]);
            if account.warn_at <= self.now {
                account.warn_at = self.now + QUOTA_LOG_INTERVAL;
                if self.may_log(Cause::User(uid)) {
                    tracing::warn!(uid, "a user waits at its quota of {}", need.what());
                }
            }
        }
        Stop::OverLimit
    }

    /// Has the socket wait, unless its user has room for a flow to `host` or a watch of it.
    #[inline]
    pub(super) fn claim_host(&mut self, id: SocketId, host: IpAddr) -> Result<(), Stop> {
        let tab = &self.sockets.get(&id).ok_or(Stop::Empty)?.tab;
        if self.accounts.grants(tab, Need::Host)
            || host == self.addr
            || self.accounts[tab].hosts.contains_key(&host)
        {
            Ok(())
        } else {
            Err(self.hold(id, Need::Host))
        }
    }

    /// Gives the sockets whose turn in line has come another try.
    #[inline]
    pub(super) fn call_waiters(&mut self) {
        self.accounts.call_waiters(|id, need| {
            if let Some(socket) = self.sockets.get_mut(&id) {
                socket.tab.leave_line(need);
                match need {
                    Need::ReceiveMuch | Need::ReceiveLittle => {
                        socket.mark_ports_due(&mut self.ports)
                    }
                    _ => socket.heat(&mut self.hot),
                }
            }
        });
    }

    /// How much the quota of socket `id` lets `port` take, of which so many `copies` are made.
    pub(super) fn room_in_quota(&mut self, id: SocketId, port: u16, copies: u64) -> u64 {
        let Some(socket) = self.sockets.get(&id) else {
            return 0;
        };
        let account = &self.accounts[&socket.tab];
        let need = match socket.tab.amounts[Item::Unread] {
            0 => Need::ReceiveLittle,
            _ => Need::ReceiveMuch,
        };
        if !self.accounts.grants(&socket.tab, need) {
            self.hold(id, need);
            return 0;
        }
        if account.is_overdrawn() && self.now < account.credited_at + OVERDRAFT_INTERVAL {
            // It goes on when the credit that is out has been used, or else when the time is up.
            self.hold(id, Need::ReceiveMuch);
            self.ports.mark_starved(port);
            self.retry_soon();
            return 0;
        }
        (account.spare_credit_bytes() / copies).max(ALLOWANCE_BYTES)
    }

    /// Sets room aside for a peer's datagrams to `port`, and charges it to whoever would get them.
    pub fn grant_credit(&mut self, port: u16, bytes: u64) {
        self.store.promise(bytes);
        self.ports.entry(port).credit_bytes += bytes;
        let now = self.now;
        self.for_receivers(port, |accounts, socket| {
            accounts.add(&mut socket.tab, Item::Credit, bytes);
            accounts[&socket.tab].credited_at = now;
        });
    }

    #[inline]
    pub fn end_credit(&mut self, port: u16, bytes: u64) {
        self.store.end_promise(bytes);
        self.ports.entry(port).credit_bytes -= bytes;
        self.for_receivers(port, |accounts, socket| {
            accounts.subtract(&mut socket.tab, Item::Credit, bytes)
        });
    }

    #[inline]
    fn for_receivers(&mut self, port: u16, mut visit: impl FnMut(&mut Accounts, &mut Socket<R>)) {
        let mut visit = |id: &SocketId| {
            if let Some(socket) = self.sockets.get_mut(id) {
                visit(&mut self.accounts, socket);
            }
        };
        match self.ports.holder(port) {
            None => {}
            Some(Holder::Socket(id)) => visit(&id),
            Some(Holder::Group(group)) => (self.groups.get(&group).into_iter())
                .flat_map(|local| &local.sockets)
                .for_each(visit),
        }
    }
}
