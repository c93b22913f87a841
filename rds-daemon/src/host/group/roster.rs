//! The groups that this host sends to, and the hosts that have members of each.
//!
//! A roster is stored, so sending goes on after a restart with no master. It outlives the sockets
//! that used it, because a member that has missed their datagrams must still be told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rds_ib::Time;
use rds_ib::subnet::limits::MAX_FOLLOWED_GROUPS;
use rds_proto::cluster::Mgid;
use rds_sock::shared::SharedMemory;

use crate::host::{Errand, Host};
use crate::limits::ROSTER_IDLE_TIME;
use crate::quota::Sharer;
use crate::store::saved::{Saved, SavedMember};
use crate::store::{Claim, Damage, RecordId, Store, StoreMemory};

#[derive(Debug)]
pub(super) struct Member {
    /// None if the store had no record for it. After a restart it is then learnt again, with a gap.
    record: Option<RecordId>,
    pub saved: SavedMember,
}

impl Member {
    pub fn addr(&self) -> SocketAddr {
        SocketAddr::new(self.saved.host, self.saved.port)
    }

    pub fn save(&self, store: &mut Store<impl StoreMemory>) {
        if let Some(record) = self.record {
            store.put(record, &Saved::Member { member: self.saved });
        }
    }
}

#[derive(Debug)]
pub struct Roster {
    record: RecordId,
    /// If so, a member that we did not learn of at its join may have missed something.
    has_sent: bool,
    /// A master has listed the members, in this life of the daemon or an earlier one.
    pub is_known: bool,
    pub(super) members: BTreeMap<IpAddr, Member>,
    pub(super) opened_at: Time,
    used_at: Time,
    /// Whose share it counts in, until it is idle. After a restart, nobody's until it is used.
    user: Option<u32>,
}

impl Roster {
    fn is_idle(&self, now: Time) -> bool {
        now - self.used_at >= ROSTER_IDLE_TIME
    }

    fn charged_to(&self, now: Time) -> Option<u32> {
        self.user.filter(|_| !self.is_idle(now))
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Each member's host, and the port that the group has there.
    pub fn addrs(&self) -> impl Iterator<Item = SocketAddr> {
        self.members.values().map(Member::addr)
    }
}

#[derive(Debug, Default)]
pub struct Rosters {
    table: BTreeMap<Mgid, Roster>,
    by_host: BTreeSet<(IpAddr, Option<Mgid>)>,
    /// The peers that are taken to be down, and since when.
    pub(super) absent: BTreeMap<IpAddr, Time>,
}

/// Why a roster could not be opened.
#[derive(Clone, Copy, Debug)]
pub enum NoRoster {
    TooMany,
    StoreFull,
}

impl Rosters {
    pub fn get(&self, group: Mgid) -> Option<&Roster> {
        self.table.get(&group)
    }

    /// Whether the next to be opened takes the place of another.
    pub fn is_full(&self) -> bool {
        self.table.len() >= MAX_FOLLOWED_GROUPS
    }

    pub(super) fn member(&mut self, group: Mgid, host: IpAddr) -> Option<&mut Member> {
        self.table.get_mut(&group)?.members.get_mut(&host)
    }

    pub fn groups_at(&self, host: IpAddr) -> impl Iterator<Item = Mgid> {
        let entries = self.by_host.range((host, None)..);
        entries.map_while(move |&(at, group)| group.filter(|_| at == host))
    }

    /// Since when `host` has had its members skipped, if it has. It must be probed meanwhile.
    pub fn skipped_since(&self, host: IpAddr) -> Option<Time> {
        let since = *self.absent.get(&host)?;
        self.groups_at(host).next().map(|_| since)
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    /// Has the group's members followed from now on, if they are not yet.
    pub fn open_roster(&mut self, group: Mgid, user: Sharer) -> Result<&mut Roster, NoRoster> {
        let (now, uid) = (self.now, Some(user.uid));
        let payer = (self.rosters.get(group)).and_then(|roster| roster.charged_to(now));
        let share = user.share_of(MAX_FOLLOWED_GROUPS);
        if payer.is_none() && self.rosters.table.len() >= share {
            let rosters = self.rosters.table.values();
            if rosters.filter(|it| it.charged_to(now) == uid).count() >= share {
                self.counters.quota_refusals += u64::from(share < MAX_FOLLOWED_GROUPS);
                return Err(NoRoster::TooMany);
            }
        }
        if !self.rosters.table.contains_key(&group) {
            if self.rosters.is_full() {
                let (&oldest, _) = (self.rosters.table.iter())
                    .filter(|(_, roster)| roster.is_idle(now))
                    .min_by_key(|(_, roster)| (roster.user != uid, roster.used_at))
                    .ok_or(NoRoster::TooMany)?;
                self.close_roster(oldest);
            }
            let record = self
                .store
                .new_record(Claim::Modest)
                .map_err(|_| NoRoster::StoreFull)?;
            let has_sent = false;
            self.store.put(record, &Saved::Roster { group, has_sent });
            self.add_roster(record, group, has_sent);
        }
        let roster = self
            .rosters
            .table
            .get_mut(&group)
            .ok_or(NoRoster::TooMany)?;
        (roster.used_at, roster.user) = (now, payer.or(uid));
        Ok(roster)
    }

    /// Takes in a new or a recovered roster.
    pub fn add_roster(&mut self, record: RecordId, group: Mgid, has_sent: bool) {
        let roster = Roster {
            record,
            has_sent,
            is_known: false,
            members: BTreeMap::new(),
            opened_at: self.now,
            used_at: self.now,
            user: None,
        };
        self.rosters.table.insert(group, roster);
        self.agenda.errands.push_back(Errand::Follow(group));
    }

    pub(super) fn note_sending(&mut self, group: Mgid) {
        if let Some(roster) = self.rosters.table.get_mut(&group)
            && !std::mem::replace(&mut roster.has_sent, true)
        {
            let has_sent = true;
            self.store
                .put(roster.record, &Saved::Roster { group, has_sent });
        }
    }

    /// The master has listed every member.
    pub fn complete_roster(&mut self, group: Mgid) {
        if let Some(roster) = self.rosters.table.get_mut(&group) {
            roster.is_known = true;
        }
    }

    /// Stops following a group that has no member and was never sent to.
    pub fn close_roster_if_unused(&mut self, group: Mgid) {
        if (self.rosters.get(group)).is_some_and(|roster| roster.is_empty() && !roster.has_sent) {
            self.close_roster(group);
        }
    }

    fn close_roster(&mut self, group: Mgid) {
        while let Some(addr) = self
            .rosters
            .get(group)
            .and_then(|roster| roster.addrs().next())
        {
            self.remove_from_roster(group, addr.ip());
        }
        if let Some(roster) = self.rosters.table.remove(&group) {
            self.store.erase(roster.record);
            self.agenda.errands.push_back(Errand::Unfollow(group));
        }
    }

    /// `fresh` means that the member's join has not returned yet, so that it has missed nothing.
    pub fn add_to_roster(&mut self, group: Mgid, addr: SocketAddr, fresh: bool) {
        if (self.rosters.member(group, addr.ip())).is_some_and(|member| member.addr() == addr) {
            return;
        }
        self.remove_from_roster(group, addr.ip());
        let Some(roster) = self.rosters.table.get_mut(&group) else {
            return;
        };
        let member = Member {
            record: self.store.new_record(Claim::Credit).ok(),
            saved: SavedMember {
                group,
                host: addr.ip(),
                port: addr.port(),
                gap: roster.has_sent && !fresh,
            },
        };
        member.save(&mut self.store);
        self.enrol(member);
    }

    /// It must come after its roster.
    pub fn recover_member(&mut self, record: RecordId, saved: SavedMember) -> Result<(), Damage> {
        let roster = (self.rosters.table.get_mut(&saved.group))
            .ok_or(Damage::Broken("a group's member has no roster"))?;
        roster.is_known = true;
        self.enrol(Member {
            record: Some(record),
            saved,
        });
        Ok(())
    }

    fn enrol(&mut self, member: Member) {
        let SavedMember {
            group, host, gap, ..
        } = member.saved;
        if let Some(roster) = self.rosters.table.get_mut(&group) {
            roster.members.insert(host, member);
            self.rosters.by_host.insert((host, Some(group)));
            if gap {
                self.agenda.gaps.push_back((group, host));
            }
        }
    }

    /// What is queued for the member stays queued, until its host takes or refuses it.
    pub fn remove_from_roster(&mut self, group: Mgid, host: IpAddr) {
        let roster = self.rosters.table.get_mut(&group);
        if let Some(member) = roster.and_then(|roster| roster.members.remove(&host)) {
            self.rosters.by_host.remove(&(host, Some(group)));
            member.record.inspect(|&record| self.store.erase(record));
        }
    }
}
