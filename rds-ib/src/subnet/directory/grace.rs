//! The grace period. While nodes are on their way from another master, what this one knows is not
//! the whole truth, so it takes registrations and says nothing.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::Directory;
use crate::Time;
use crate::subnet::node::Node;

#[derive(Debug)]
pub struct Grace {
    began_at: Time,
    /// It ends between these two, when nobody is awaited.
    earliest_end: Time,
    latest_end: Time,
    awaited: BTreeSet<IpAddr>,
}

impl Directory {
    /// Takes in another master's nodes, and waits for those that are up. Where two nodes have one
    /// LID, the one that was here keeps it.
    pub fn adopt(&mut self, now: Time, nodes: Vec<Node>) {
        self.blind_until.take_if(|_| !nodes.is_empty());
        for node in nodes {
            let host = node.addr();
            if self.is_present(host) || !self.has_room_for(host) {
                continue;
            }
            let is_up = node.is_up();
            let known = self.nodes.get(host).map(|entry| entry.down_for(now));
            // None, for up, is the least.
            if known.is_none_or(|down_for| node.down_for <= down_for) {
                self.store(now, node);
            }
            if is_up {
                self.begin_grace(now).awaited.insert(host);
            }
        }
    }

    /// A master with no table cannot know whom to wait for. So once it has reason to think that the
    /// cluster is older than itself, it waits out its first grace period.
    pub fn await_strangers(&mut self, now: Time) {
        if let Some(end) = self.blind_until.take().filter(|&end| now < end) {
            self.begin_grace(now).earliest_end = end;
        }
    }

    /// This process was paused, perhaps for long enough that its nodes have had another master.
    pub fn await_everyone(&mut self, now: Time) {
        let others: Vec<_> = self
            .table(now)
            .into_iter()
            .filter(|node| node.addr() != self.me)
            .collect();
        if let Some(grace) = &mut self.grace {
            grace.began_at = now;
        }
        for node in &others {
            self.clients.dismiss(node.addr());
        }
        self.adopt(now, others);
        self.barriers.postpone(now + self.timing.down_after());
    }

    /// This process was paused briefly.
    pub fn forgive_silence(&mut self, now: Time) {
        for host in self.hosts().collect::<Vec<_>>() {
            self.set_heard(host, now);
        }
        self.barriers.postpone(now + self.timing.down_after());
        if self.grace.is_some() {
            self.begin_grace(now);
        }
    }

    /// Or prolongs it, to at most twice its length, so that no peer can keep the master silent.
    fn begin_grace(&mut self, now: Time) -> &mut Grace {
        let length = self.timing.grace();
        let grace = self.grace.get_or_insert(Grace {
            began_at: now,
            earliest_end: now,
            latest_end: now,
            awaited: BTreeSet::new(),
        });
        grace.latest_end = now.min(grace.began_at + length) + length;
        grace
    }

    pub(super) fn stop_awaiting(&mut self, host: IpAddr) {
        if let Some(grace) = &mut self.grace {
            grace.awaited.remove(&host);
        }
    }

    pub fn grace_ends_at(&self) -> Option<Time> {
        self.grace
            .as_ref()
            .map(|grace| match grace.awaited.is_empty() {
                true => grace.earliest_end,
                false => grace.latest_end,
            })
    }

    /// Ends the grace period if it is over. Whoever has not come by then is down.
    pub fn settle(&mut self, now: Time) {
        let is_over = self.grace_ends_at().is_some_and(|end| end <= now);
        let Some(grace) = self.grace.take_if(|_| is_over) else {
            return;
        };
        for host in grace.awaited {
            self.declare_down(now, host);
        }
        self.choose_standbys(now);
        self.barriers.postpone(now + self.timing.down_after());
        let mut withheld = self.clients.release();
        withheld.sort_by_key(|(.., wish)| wish.title());
        for (host, id, wish) in withheld {
            self.on_wish(now, host, id, wish);
        }
    }
}
