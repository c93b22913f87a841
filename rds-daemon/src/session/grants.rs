//! The receiver's side of credit.
//!
//! A lane is topped up while its port is not congested. Its window grows while it is busy, up to an
//! equal share of the port's room. What is granted is set aside in the store, so what was sent on
//! credit can always be taken in, and a full port never stalls the session.

use std::collections::{BTreeMap, VecDeque};

use rds_ib::Time;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, PREFIX_BYTES};
use rds_proto::session::{ControlFrame, MAX_RUN_BYTES, credit_cost};
use rds_sock::shared::SharedMemory;

use super::{Failure, SessionKey};
use crate::host::{Host, Waiter};
use crate::limits::{
    ALLOWANCE_BYTES, BUSY_LANE_TIME, MAX_LANE_WINDOW_BYTES, MAX_PORT_CREDIT_BYTES,
};
use crate::store::{Claim, StoreMemory};

const LARGEST_COST: u64 = credit_cost((PREFIX_BYTES + MAX_DATAGRAM_BYTES) as u64);

#[derive(Debug)]
struct Lane {
    id: u32,
    limit: u64,
    spent: u64,
    wanted: u64,
    /// Granted, and not yet delivered.
    reserved: u64,
    window: u64,
    granted_at: Time,
    in_line: bool,
    /// It has needed more than its allowance, and so counts among those that share its port's room.
    is_sharer: bool,
}

/// How a lane's turn in its port's line went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Served,
    /// The port has too much credit out. It keeps its place until some is used.
    Crowded,
    StoreFull,
}

#[derive(Debug)]
pub(super) struct Grants {
    session: SessionKey,
    by_port: BTreeMap<u16, Lane>,
    pub allowance: u64,
    /// Over all lanes.
    pub reserved: u64,
}

impl Grants {
    pub fn new(session: SessionKey, allowance: u64) -> Self {
        Self {
            session,
            by_port: BTreeMap::new(),
            allowance,
            reserved: 0,
        }
    }

    fn lane(&mut self, port: u16) -> Result<&mut Lane, Failure> {
        self.by_port
            .get_mut(&port)
            .ok_or(Failure::Protocol("it used a lane that is not open"))
    }

    pub fn open<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        id: u32,
    ) -> Result<(), Failure> {
        if self.by_port.contains_key(&port) {
            return Err(Failure::Protocol("it opened a lane twice"));
        }
        let lane = Lane {
            id,
            limit: self.allowance,
            spent: 0,
            wanted: 0,
            reserved: 0,
            window: ALLOWANCE_BYTES,
            granted_at: host.now,
            in_line: false,
            is_sharer: false,
        };
        self.by_port.insert(port, lane);
        Ok(())
    }

    pub fn close<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, port: u16) {
        self.release(host, port, u64::MAX);
        let Some(lane) = self.by_port.remove(&port) else {
            return;
        };
        let entry = host.ports.entry(port);
        entry.sharers -= u64::from(lane.is_sharer);
        if lane.in_line {
            entry
                .waiting
                .retain(|&waiter| waiter != Waiter::Lane(self.session));
        }
        host.ports.mark_due(port);
    }

    pub fn close_all<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        while let Some(&port) = self.by_port.keys().next() {
            self.close(host, port);
        }
    }

    /// Counts the cost of a run that has begun to arrive.
    pub fn charge<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        cost: u64,
    ) -> Result<(), Failure> {
        let lane = self.lane(port)?;
        if cost > lane.limit - lane.spent {
            return Err(Failure::Protocol("it sent more than it had credit for"));
        }
        lane.spent += cost;
        // A large window is topped up early, so that a long path has most of it in flight.
        if lane.limit - lane.spent < lane.window - (lane.window / 2).min(MAX_LANE_WINDOW_BYTES / 8)
        {
            self.join_line(host, port);
        }
        Ok(())
    }

    pub fn want<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        limit: u64,
    ) -> Result<(), Failure> {
        let lane = self.lane(port)?;
        // A run that was withdrawn before it began leaves the sender ahead by no more than its cost.
        if limit.saturating_sub(lane.spent) > 2 * LARGEST_COST {
            return Err(Failure::Protocol(
                "it asked for more credit than any datagram needs",
            ));
        }
        lane.wanted = limit;
        if limit > lane.limit {
            self.join_line(host, port);
        }
        Ok(())
    }

    fn join_line<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>, port: u16) {
        if let Some(lane) = self.by_port.get_mut(&port)
            && !std::mem::replace(&mut lane.in_line, true)
        {
            let entry = host.ports.entry(port);
            entry.sharers += u64::from(!std::mem::replace(&mut lane.is_sharer, true));
            entry.waiting.push_back(Waiter::Lane(self.session));
            host.ports.mark_due(port);
        }
    }

    /// Ends the reservation for datagrams that have been delivered, refused or withdrawn.
    pub fn release<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        cost: u64,
    ) {
        let Some(lane) = self.by_port.get_mut(&port) else {
            return;
        };
        // The allowance was never reserved.
        let bytes = cost.min(lane.reserved);
        if bytes > 0 {
            lane.reserved -= bytes;
            self.reserved -= bytes;
            host.end_credit(port, bytes);
            let entry = host.ports.entry(port);
            entry.overdraft.take_if(|holder| *holder == self.session);
            host.ports.mark_due(port);
        }
    }

    /// Tops the lane up to its window, but to no more than `share`, unless a datagram needs more.
    pub fn serve<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        port: u16,
        share: u64,
        frames: &mut VecDeque<ControlFrame>,
    ) -> Turn {
        let Some(lane) = self.by_port.get_mut(&port) else {
            return Turn::Served;
        };
        let (balance, need) = (
            lane.limit - lane.spent,
            lane.wanted.saturating_sub(lane.spent),
        );
        let busy = need > balance || host.now - lane.granted_at < BUSY_LANE_TIME;
        let window = if busy {
            2 * lane.window.max(need)
        } else {
            lane.window / 2
        };
        let window = window
            .clamp(ALLOWANCE_BYTES, MAX_LANE_WINDOW_BYTES)
            .min(share);

        let crowded = host.ports.entry(port).credit_bytes >= MAX_PORT_CREDIT_BYTES;
        let mut target = window.max(need);
        if crowded
            || !host
                .store
                .can_promise(target.saturating_sub(balance), Claim::Bulk)
        {
            target = need;
            if need > balance {
                let overdraws = crowded && need > credit_cost(MAX_RUN_BYTES as u64);
                if overdraws
                    && host
                        .ports
                        .entry(port)
                        .overdraft
                        .is_some_and(|holder| holder != self.session)
                {
                    return Turn::Crowded;
                }
                let claim = match Claim::for_holder(self.reserved) {
                    Claim::Modest => Claim::Credit,
                    claim => claim,
                };
                if !host.store.can_promise(need - balance, claim) {
                    return Turn::StoreFull;
                }
                if overdraws {
                    host.ports.entry(port).overdraft = Some(self.session);
                }
            }
        }

        lane.in_line = false;
        lane.window = window;
        if let Some(more) = target.checked_sub(balance).filter(|&more| more > 0) {
            lane.limit += more;
            lane.reserved += more;
            lane.granted_at = host.now;
            self.reserved += more;
            host.grant_credit(port, more);
            host.counters.credit_grants += 1;
            frames.push_back(ControlFrame::Grant {
                port,
                lane: lane.id,
                limit: lane.limit,
            });
        }
        Turn::Served
    }
}
