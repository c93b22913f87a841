//! What one user holds, and whether it may have more.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::UserInfo;

use super::allotment::Allotment;
use crate::limits::{
    LEAN_BATCH_BYTES, MAX_SESSIONS, MODEST_HOLDING_BYTES, PLAIN_BATCH_BYTES, RECORD_CHARGE_BYTES,
};

/// Something that is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Sockets,
    /// Those of them that are closed, and those whose owners are not back after a restart.
    Lingering,
    Detached,
    /// Connections, but for the first of each socket.
    Guests,
    Watches,
    Names,
    Memberships,
    /// Listings that await the master.
    Queries,
    /// The rest are bytes. This is for flows, and for the reports that they end in.
    Sending,
    Unread,
    Credit,
    /// The pages of rings that the daemon has touched since it last let go of them.
    Mapped,
    /// Plain frames on their way in.
    Requests,
    /// Replies and plain frames on their way out.
    Replies,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts([u64; Item::Replies as usize + 1]);

impl Amounts {
    pub fn add(&mut self, other: &Self) {
        (self.0.iter_mut().zip(other.0)).for_each(|(sum, amount)| *sum += amount);
    }

    pub fn subtract(&mut self, other: &Self) {
        (self.0.iter_mut().zip(other.0)).for_each(|(sum, amount)| *sum -= amount);
    }
}

impl Index<Item> for Amounts {
    type Output = u64;

    #[inline]
    fn index(&self, item: Item) -> &u64 {
        &self.0[item as usize]
    }
}

impl IndexMut<Item> for Amounts {
    #[inline]
    fn index_mut(&mut self, item: Item) -> &mut u64 {
        &mut self.0[item as usize]
    }
}

/// What a socket can be made to wait for. As in the store, those that hold much wait first, so that
/// a user's dead host or stopped reader leaves room for its other sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    SendMuch,
    SendLittle,
    /// For a socket that has something unread, and for one that has nothing.
    ReceiveMuch,
    ReceiveLittle,
    /// For a watch.
    Record,
    /// To send to, or watch, one more host.
    Host,
}

impl Need {
    pub(super) const ALL: [Self; 6] = [
        Self::SendMuch,
        Self::SendLittle,
        Self::ReceiveMuch,
        Self::ReceiveLittle,
        Self::Record,
        Self::Host,
    ];

    /// What a user that waits for it has all of.
    pub fn what(self) -> &'static str {
        match self {
            Self::SendMuch | Self::SendLittle => "memory for datagrams on their way",
            Self::ReceiveMuch | Self::ReceiveLittle => "memory for unread datagrams",
            Self::Record => "memory for watches, names and groups",
            Self::Host => "hosts to send to or watch",
        }
    }
}

/// How large a plain client's buffer may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ration {
    #[default]
    Ample,
    /// Its batches are small, and it keeps no memory that it is not using.
    Lean,
    /// And a frame longer than such a batch waits.
    Spent,
}

impl Ration {
    /// A client is not made to wait for what it holds itself.
    pub(super) fn of(quota_bytes: u64, used_bytes: u64, own_bytes: u64) -> Self {
        if used_bytes - own_bytes >= quota_bytes {
            Self::Spent
        } else if used_bytes >= quota_bytes / 2 {
            Self::Lean
        } else {
            Self::Ample
        }
    }

    pub fn batch_bytes(self) -> usize {
        match self {
            Self::Ample => PLAIN_BATCH_BYTES,
            Self::Lean | Self::Spent => LEAN_BATCH_BYTES,
        }
    }
}

#[derive(Debug)]
pub struct Account {
    pub allotment: Allotment,
    pub used: Amounts,
    /// How many flows and watches it has for each other host. Each such host takes a session.
    pub hosts: BTreeMap<IpAddr, u64>,
    /// When one of its ports was last given credit.
    pub credited_at: Time,
    /// When the log may next say that it waits.
    pub warn_at: Time,
    /// The sockets that wait, by their need and then their place in line.
    pub(super) lines: BTreeMap<(Need, u64), SocketId>,
    /// It is in the list of those whose lines may move.
    pub(super) due: bool,
    pub(super) tabs: u64,
}

impl Account {
    pub(super) fn new(allotment: Allotment) -> Self {
        Self {
            allotment,
            used: Amounts::default(),
            hosts: BTreeMap::new(),
            credited_at: Time::ZERO,
            warn_at: Time::ZERO,
            lines: BTreeMap::new(),
            due: false,
            tabs: 0,
        }
    }

    /// What counts against its quota of sockets.
    pub fn sockets(&self) -> u64 {
        self.used[Item::Sockets] + self.used[Item::Guests]
    }

    #[inline]
    fn receiving_bytes(&self) -> u64 {
        self.used[Item::Unread] + self.used[Item::Credit]
    }

    #[inline]
    fn record_bytes(&self) -> u64 {
        let used = &self.used;
        (used[Item::Watches] + used[Item::Names] + used[Item::Memberships]) * RECORD_CHARGE_BYTES
    }

    #[inline]
    fn memory_bytes(&self) -> u64 {
        let rest = [Item::Sending, Item::Mapped, Item::Requests, Item::Replies];
        let rest: u64 = rest.into_iter().map(|item| self.used[item]).sum();
        rest + self.receiving_bytes() + self.record_bytes()
    }

    /// Where sockets that hold much stop.
    #[inline]
    fn bulk_bytes(&self) -> u64 {
        self.allotment.queue_bytes / 4 * 3
    }

    #[inline]
    pub fn allows(&self, need: Need) -> bool {
        let queue_bytes = self.allotment.queue_bytes;
        match need {
            Need::SendMuch => self.used[Item::Sending] < self.bulk_bytes(),
            Need::SendLittle => self.used[Item::Sending] < queue_bytes,
            Need::ReceiveMuch => self.receiving_bytes() < self.bulk_bytes(),
            // Credit may be held in amounts too small to use, and then only more of it frees any.
            Need::ReceiveLittle => {
                !self.is_overdrawn() || self.used[Item::Unread] <= queue_bytes / 4
            }
            Need::Record => self.record_bytes() < self.allotment.record_bytes,
            Need::Host => self.hosts.len() < self.allotment.sharer.share_of(MAX_SESSIONS),
        }
    }

    /// What a socket needs to send more, if it is charged `sending_bytes`.
    #[inline]
    pub fn need_to_send(&self, sending_bytes: u64) -> Need {
        if sending_bytes > MODEST_HOLDING_BYTES.min(self.allotment.queue_bytes / 16) {
            Need::SendMuch
        } else {
            Need::SendLittle
        }
    }

    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.receiving_bytes() >= self.allotment.queue_bytes
    }

    /// How much may be promised ahead of need.
    #[inline]
    pub fn spare_credit_bytes(&self) -> u64 {
        self.bulk_bytes().saturating_sub(self.receiving_bytes())
    }

    /// Whether its readers must tell the daemon when they read. They do not as a rule, since that
    /// takes a system call, so up to this much may be counted as unread when it no longer is.
    #[inline]
    pub fn follows_readers(&self) -> bool {
        self.used[Item::Unread] >= self.allotment.queue_bytes / 8
    }

    /// Whether the pages of its rings must be given back as soon as they have been used.
    #[inline]
    pub fn is_short_of_pages(&self) -> bool {
        (self.allotment.memory_bytes).is_some_and(|quota| self.memory_bytes() > quota)
    }

    /// The first socket of a line that may move.
    pub(super) fn next_in_line(&self, need: Need) -> Option<((Need, u64), SocketId)> {
        let (&place, &socket) = self.lines.range((need, 0)..=(need, u64::MAX)).next()?;
        self.allows(need).then_some((place, socket))
    }

    pub fn info(&self) -> UserInfo {
        let allotment = &self.allotment;
        UserInfo {
            uid: allotment.sharer.uid,
            sockets: self.sockets(),
            socket_quota: allotment.sockets,
            memory_bytes: self.memory_bytes(),
            memory_quota_bytes: allotment.memory_bytes,
            sending_bytes: self.used[Item::Sending],
            receiving_bytes: self.receiving_bytes(),
            queue_quota_bytes: allotment.memory_bytes.map(|_| allotment.queue_bytes),
            waiting: !self.lines.is_empty(),
        }
    }
}
