//! Who has each port, and who is waiting to send to it.

use std::collections::{BTreeMap, VecDeque};

use rds_proto::cluster::Mgid;
use rds_proto::datagram::SocketId;

use super::FlowId;
use crate::limits::{EPHEMERAL_PORTS, FIRST_PUBLIC_PORT};
use crate::policy::Access;
use crate::session::SessionKey;

/// A sender in line for room at a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiter {
    /// That session's lane to the port.
    Lane(SessionKey),
    /// A flow from this host.
    Local(FlowId),
    /// The Linux kernels, which have been told that the port is congested.
    Kernels,
}

/// What takes the datagrams for a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Socket(SocketId),
    /// Every member on this host.
    Group(Mgid),
}

/// Credit goes by the port's number, bound or not: a datagram must arrive to be refused.
#[derive(Debug, Default)]
pub struct Port {
    holder: Option<Holder>,
    /// How many sessions have a lane to it that has needed credit, and the credit that they hold.
    pub sharers: u64,
    pub credit_bytes: u64,
    /// The one lane that may go past the limit on that credit, until it has delivered something. The
    /// rest might be held in amounts too small to use.
    pub overdraft: Option<SessionKey>,
    pub waiting: VecDeque<Waiter>,
    due: bool,
    starved: bool,
}

#[derive(Debug, Default)]
pub struct Ports {
    table: BTreeMap<u16, Port>,
    /// Ports whose line may be able to move.
    due: VecDeque<u16>,
    /// Ports whose line found the store full.
    starved: Vec<u16>,
}

impl Ports {
    pub fn socket_at(&self, port: u16) -> Option<SocketId> {
        match self.holder(port)? {
            Holder::Socket(id) => Some(id),
            Holder::Group(_) => None,
        }
    }

    pub fn holder(&self, port: u16) -> Option<Holder> {
        self.table.get(&port)?.holder
    }

    /// The credit that peers hold for it.
    pub fn credit_bytes(&self, port: u16) -> u64 {
        self.table.get(&port).map_or(0, |port| port.credit_bytes)
    }

    pub fn entry(&mut self, port: u16) -> &mut Port {
        self.table.entry(port).or_default()
    }

    pub(super) fn set_holder(&mut self, port: u16, holder: Option<Holder>) {
        self.entry(port).holder = holder;
        self.mark_due(port);
    }

    /// Starts at random, so that a port just closed is seldom the next one given out.
    pub(super) fn find_free(&self, access: &Access, random: &mut fastrand::Rng) -> Option<u16> {
        let (low, high) = EPHEMERAL_PORTS.into_inner();
        let start = random.u16(EPHEMERAL_PORTS);
        (start..=high)
            .chain(low..start)
            .chain((FIRST_PUBLIC_PORT..low).rev())
            .find(|&port| access.is_spare(port) && self.holder(port).is_none())
    }

    /// Has the port's line looked at, or forgets the port if nothing uses it.
    pub fn mark_due(&mut self, number: u16) {
        let Some(port) = self.table.get_mut(&number) else {
            return;
        };
        if !port.waiting.is_empty() {
            if !std::mem::replace(&mut port.due, true) {
                self.due.push_back(number);
            }
        } else if port.holder.is_none() {
            self.forget_if_unused(number);
        }
    }

    pub fn forget_if_unused(&mut self, number: u16) {
        if self.table.get(&number).is_some_and(|port| {
            port.holder.is_none() && port.sharers == 0 && port.waiting.is_empty()
        }) {
            self.table.remove(&number);
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn due_count(&self) -> usize {
        self.due.len()
    }

    pub fn pop_due(&mut self) -> Option<u16> {
        let number = self.due.pop_front()?;
        if let Some(port) = self.table.get_mut(&number) {
            port.due = false;
        }
        Some(number)
    }

    pub fn mark_starved(&mut self, number: u16) {
        if !std::mem::replace(&mut self.entry(number).starved, true) {
            self.starved.push(number);
        }
    }

    pub(super) fn retry_starved(&mut self) {
        while let Some(number) = self.starved.pop() {
            self.entry(number).starved = false;
            self.mark_due(number);
        }
    }
}
