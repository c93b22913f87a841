//! The master's groups, by MGID and by MLID.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

use rds_proto::cluster::{Group, Mgid};
use rds_proto::mad::sa::MemberRecord;

use crate::subnet::limits::MAX_MEMBERSHIPS;
use crate::subnet::node::choices;

/// A group lives as long as it has a member.
#[derive(Debug)]
pub struct Entry {
    pub group: Group,
    /// 0 while it waits for one.
    pub mlid: u16,
    /// Each host's port.
    pub members: BTreeMap<IpAddr, u16>,
}

#[derive(Debug)]
pub struct Groups {
    by_mgid: BTreeMap<Mgid, Entry>,
    by_mlid: BTreeMap<u16, Mgid>,
    /// Groups that a merge brought when no MLID was free. They work, and get the next ones.
    waiting: BTreeSet<Mgid>,
    mlids: RangeInclusive<u16>,
    memberships: usize,
}

impl Groups {
    pub fn new(mlids: RangeInclusive<u16>) -> Self {
        Self {
            by_mgid: BTreeMap::new(),
            by_mlid: BTreeMap::new(),
            waiting: BTreeSet::new(),
            mlids,
            memberships: 0,
        }
    }

    pub fn get(&self, mgid: Mgid) -> Option<&Entry> {
        self.by_mgid.get(&mgid)
    }

    pub fn port(&self, mgid: Mgid, host: IpAddr) -> Option<u16> {
        self.get(mgid)?.members.get(&host).copied()
    }

    /// By MLID.
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        let mgids = self.waiting.iter().chain(self.by_mlid.values());
        mgids.filter_map(|&mgid| self.get(mgid))
    }

    pub fn is_full(&self) -> bool {
        self.memberships >= MAX_MEMBERSHIPS
    }

    /// Whether the group exists, or an MLID is free for it.
    pub fn has_mlid_for(&self, mgid: Mgid) -> bool {
        self.by_mgid.contains_key(&mgid) || self.by_mlid.len() < self.mlids.len()
    }

    /// Adds the member. A new group gets the record's MLID if that is free.
    /// Returns whether the group is new, or has just got its name.
    pub fn join(&mut self, record: &MemberRecord) -> bool {
        let mgid = record.group.mgid();
        let is_new = self.get(mgid).is_none();
        let mlid = if is_new {
            self.allocate(mgid, record.mlid)
        } else {
            0
        };
        let entry = self.by_mgid.entry(mgid).or_insert(Entry {
            group: record.group,
            mlid,
            members: BTreeMap::new(),
        });
        self.memberships += usize::from(entry.members.insert(record.host, record.port).is_none());
        let is_named_now = entry.group.name().is_none() && record.group.name().is_some();
        if is_named_now {
            entry.group = record.group;
        }
        is_new || is_named_now
    }

    /// Removes the member. Returns whether the group went with it.
    pub fn leave(&mut self, mgid: Mgid, host: IpAddr) -> bool {
        let Some(entry) = self.by_mgid.get_mut(&mgid) else {
            return false;
        };
        self.memberships -= usize::from(entry.members.remove(&host).is_some());
        if !entry.members.is_empty() {
            return false;
        }
        let mlid = entry.mlid;
        self.by_mgid.remove(&mgid);
        self.waiting.remove(&mgid);
        if self.by_mlid.remove(&mlid).is_some()
            && let Some(next) = self.waiting.pop_first()
        {
            self.by_mlid.insert(mlid, next);
            self.by_mgid
                .entry(next)
                .and_modify(|entry| entry.mlid = mlid);
        }
        true
    }

    fn allocate(&mut self, mgid: Mgid, wanted: u16) -> u16 {
        if !self.has_mlid_for(mgid) {
            self.waiting.insert(mgid);
            return 0;
        }
        let derived = choices(&self.mlids, Ipv6Addr::from(mgid).to_bits());
        let mut mlids = [wanted].into_iter().chain(derived);
        let free = mlids.find(|mlid| self.mlids.contains(mlid) && !self.by_mlid.contains_key(mlid));
        let mlid = free.expect("fewer MLIDs are in use than the range has");
        self.by_mlid.insert(mlid, mgid);
        mlid
    }
}
