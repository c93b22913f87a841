//! The sender's side of credit. A lane is one connection's traffic to one port of the peer.
//!
//! Both sides count a lane's cost from its opening. The sender spends up to the limit last granted,
//! and a flow that would pass it steps aside, so that a full port holds up no other.

use std::collections::{BTreeMap, VecDeque};

use rds_proto::session::DataFrame;

use crate::host::{FlowId, Flows, push_live};
use crate::limits::KEPT_LANES;

#[derive(Debug)]
struct Lane {
    id: u32,
    limit: u64,
    spent: u64,
    /// The highest limit asked for.
    wanted: u64,
    /// In order of arrival, so that small datagrams cannot starve a large one.
    blocked: VecDeque<FlowId>,
    used: bool,
}

impl Lane {
    fn want(&mut self, port: u16, bytes: u64, frames: &mut VecDeque<DataFrame>) {
        let limit = self.spent + bytes;
        if limit > self.wanted {
            self.wanted = limit;
            frames.push_back(DataFrame::Want { port, limit });
        }
    }
}

#[derive(Debug)]
pub(super) struct Lanes {
    by_port: BTreeMap<u16, Lane>,
    allowance: u64,
    last_id: u32,
    stirred: bool,
}

impl Lanes {
    pub fn new(allowance: u64) -> Self {
        Self {
            by_port: BTreeMap::new(),
            allowance,
            last_id: 0,
            stirred: false,
        }
    }

    /// Whether a lane was used or granted credit since the last look, so that a sweep is due.
    pub fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    fn open(&mut self, port: u16, frames: &mut VecDeque<DataFrame>) -> &mut Lane {
        let lane = self.by_port.entry(port).or_insert_with(|| {
            self.last_id = self.last_id.wrapping_add(1);
            frames.push_back(DataFrame::OpenLane {
                port,
                lane: self.last_id,
            });
            Lane {
                id: self.last_id,
                limit: self.allowance,
                spent: 0,
                wanted: 0,
                blocked: VecDeque::new(),
                used: true,
            }
        });
        lane.used = true;
        self.stirred = true;
        lane
    }

    /// The credit left for `port`, whose lane is opened if need be.
    pub fn balance(&mut self, port: u16, frames: &mut VecDeque<DataFrame>) -> u64 {
        let lane = self.open(port, frames);
        lane.limit - lane.spent
    }

    /// Takes `cost` for a run of `flow`, or keeps the flow until the next grant and returns false.
    pub fn spend(
        &mut self,
        port: u16,
        cost: u64,
        flow: FlowId,
        flows: &Flows,
        frames: &mut VecDeque<DataFrame>,
    ) -> bool {
        let lane = self.open(port, frames);
        if lane.blocked.is_empty() {
            if cost <= lane.limit - lane.spent {
                lane.spent += cost;
                return true;
            }
            lane.want(port, cost, frames);
        }
        push_live(&mut lane.blocked, flow, |&flow| flows.get(flow).is_some());
        false
    }

    /// Takes back the cost of a run that the peer never heard of.
    pub fn refund(&mut self, port: u16, cost: u64, ready: &mut VecDeque<FlowId>) {
        if let Some(lane) = self.by_port.get_mut(&port) {
            lane.spent -= cost;
            unblock(lane, ready);
        }
    }

    pub fn grant(&mut self, port: u16, id: u32, limit: u64, ready: &mut VecDeque<FlowId>) {
        // A grant may cross the closing of its lane.
        if let Some(lane) = self.by_port.get_mut(&port).filter(|lane| lane.id == id) {
            lane.limit = lane.limit.max(limit);
            self.stirred = true;
            unblock(lane, ready);
        }
    }

    /// Closes the lanes that were not used since the last sweep, but for `busy`, and returns whether
    /// a later sweep may find more.
    ///
    /// A lane must first have its allowance back. Otherwise closing and opening it again would feed
    /// a full port for ever. That takes six packets, so a few lanes that hold none of the peer's room
    /// are left open.
    pub fn sweep(&mut self, busy: Option<u16>, frames: &mut VecDeque<DataFrame>) -> bool {
        let (mut again, are_few) = (false, self.by_port.len() <= KEPT_LANES);
        self.by_port.retain(|&port, lane| {
            if std::mem::take(&mut lane.used) || busy == Some(port) {
                again = true;
            } else if lane.blocked.is_empty() && !(are_few && lane.limit == self.allowance) {
                if lane.limit - lane.spent >= self.allowance {
                    frames.push_back(DataFrame::CloseLane { port });
                    return false;
                }
                lane.want(port, self.allowance, frames);
            }
            true
        });
        again
    }

    /// For each port, the flows that wait for credit.
    pub fn lines(&self) -> impl Iterator<Item = (u16, &VecDeque<FlowId>)> {
        (self.by_port.iter()).map(|(&port, lane)| (port, &lane.blocked))
    }

    /// Gives up every flow that is waiting, when the connection ends.
    pub fn release(mut self, ready: &mut VecDeque<FlowId>) {
        self.by_port
            .values_mut()
            .for_each(|lane| unblock(lane, ready));
    }
}

/// They go first, and in their order, so the oldest has the first call on new credit.
fn unblock(lane: &mut Lane, ready: &mut VecDeque<FlowId>) {
    lane.blocked
        .drain(..)
        .rev()
        .for_each(|flow| ready.push_front(flow));
}
