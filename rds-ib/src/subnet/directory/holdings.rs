//! What each node has registered, and who follows what. It outlasts the node's channel, so that a
//! daemon can restart and lose nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::subnet::limits::{
    MAX_FOLLOWED_GROUPS, MAX_FOLLOWED_SERVICES, MAX_NODE_GROUPS, MAX_NODE_SERVICES,
};
use crate::subnet::wire::Topic;

/// For each kind of topic.
const LIMITS: [usize; 5] = [
    MAX_NODE_SERVICES,
    MAX_NODE_GROUPS,
    MAX_FOLLOWED_SERVICES,
    MAX_FOLLOWED_GROUPS,
    1,
];

fn kind(topic: Topic) -> usize {
    match topic {
        Topic::Name(_) => 0,
        Topic::Membership(_) => 1,
        Topic::FollowedName(_) => 2,
        Topic::FollowedGroup(_) => 3,
        Topic::Notices => 4,
    }
}

#[derive(Debug, Default)]
struct Account {
    /// The transaction that asked for each. None if the node has not asked since it last attached.
    topics: BTreeMap<Topic, Option<u64>>,
    counts: [usize; LIMITS.len()],
}

#[derive(Debug, Default)]
pub struct Holdings {
    by_host: BTreeMap<IpAddr, Account>,
    by_topic: BTreeMap<Topic, BTreeSet<IpAddr>>,
}

impl Holdings {
    /// A node may have twice its limits, since its new topics can arrive before its old ones go.
    pub fn has_room(&self, host: IpAddr, topic: Topic) -> bool {
        self.by_host.get(&host).is_none_or(|account| {
            account.counts[kind(topic)] < 2 * LIMITS[kind(topic)]
                || account.topics.contains_key(&topic)
        })
    }

    pub fn insert(&mut self, host: IpAddr, topic: Topic, id: Option<u64>) {
        let account = self.by_host.entry(host).or_default();
        if account.topics.insert(topic, id).is_none() {
            account.counts[kind(topic)] += 1;
            self.by_topic.entry(topic).or_default().insert(host);
        }
    }

    /// Returns whether the node had it.
    pub fn remove(&mut self, host: IpAddr, topic: Topic) -> bool {
        let (Some(account), Some(hosts)) =
            (self.by_host.get_mut(&host), self.by_topic.get_mut(&topic))
        else {
            return false;
        };
        if !hosts.remove(&host) {
            return false;
        }
        account.topics.remove(&topic);
        account.counts[kind(topic)] -= 1;
        if hosts.is_empty() {
            self.by_topic.remove(&topic);
        }
        if account.topics.is_empty() {
            self.by_host.remove(&host);
        }
        true
    }

    pub fn transaction(&self, host: IpAddr, topic: Topic) -> Option<u64> {
        *self.by_host.get(&host)?.topics.get(&topic)?
    }

    pub fn mark_stale(&mut self, host: IpAddr) {
        if let Some(account) = self.by_host.get_mut(&host) {
            account.topics.values_mut().for_each(|id| *id = None);
        }
    }

    pub fn topics(&self, host: IpAddr) -> Vec<Topic> {
        let account = self.by_host.get(&host);
        account
            .iter()
            .flat_map(|account| account.topics.keys())
            .copied()
            .collect()
    }

    pub fn hosts(&self, topic: Topic) -> impl Iterator<Item = IpAddr> {
        self.by_topic.get(&topic).into_iter().flatten().copied()
    }
}
