//! What sockets hold: names, memberships, and subscriptions to notices.
//!
//! A holding is stored when it is asked for, and *granted* when its socket may be told so. One that
//! is granted stands through any change of master, and through having none.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use rds_ib::subnet::ServiceAddr;
use rds_ib::subnet::limits::{MAX_NODE_GROUPS, MAX_NODE_SERVICES};
use rds_proto::cluster::Name;
use rds_proto::datagram::SocketId;
use rds_proto::local::question::{Answer, Holding, Question};
use rds_proto::local::record::EventRecord;
use rds_sock::shared::SharedMemory;

use super::Directory;
use crate::host::Host;
use crate::limits::MAX_LOCAL_MEMBERS;
use crate::policy::Act;
use crate::quota::{Item, Need};
use crate::store::saved::{Saved, SavedHolding};
use crate::store::{RecordId, StoreMemory};

#[derive(Debug, Default)]
pub(super) struct Holdings {
    table: BTreeMap<(Holding, SocketId), (RecordId, SavedHolding)>,
    by_socket: BTreeSet<(SocketId, Holding)>,
    services: usize,
}

impl Holdings {
    fn of(&self, holding: Holding) -> impl Iterator<Item = &SavedHolding> {
        let all = (holding, SocketId::NONE)..=(holding, SocketId::from_bits(u64::MAX));
        self.table.range(all).map(|(_, (_, saved))| saved)
    }

    pub fn is_held(&self, holding: Holding) -> bool {
        self.of(holding).next().is_some()
    }

    /// The sockets that have been granted it, or those that have only asked.
    pub fn holders(&self, holding: Holding, granted: bool) -> Vec<SocketId> {
        let holders = self.of(holding).filter(|saved| saved.granted == granted);
        holders.map(|saved| saved.socket).collect()
    }

    /// The port and the id of the socket here that has been granted the name.
    pub fn service(&self, name: Name) -> Option<(u16, SocketId)> {
        let saved = self.of(Holding::Service { name }).next()?;
        saved.granted.then_some((saved.port, saved.socket))
    }
}

/// What it counts as. A socket has one subscription at most, which is part of what any may cost.
fn item(holding: Holding) -> Option<Item> {
    match holding {
        Holding::Notices => None,
        Holding::Service { .. } => Some(Item::Names),
        Holding::Membership { .. } => Some(Item::Memberships),
    }
}

/// Refuses what would take its user past its quota, or past its share of a table.
fn check_quota<M: StoreMemory, R: SharedMemory>(
    host: &mut Host<M, R>,
    asked: SavedHolding,
) -> Result<(), Answer> {
    let Some(account) = host.account_of(asked.socket) else {
        return Ok(());
    };
    let user = account.allotment.sharer;
    let has_share = |held, places| user.share_of(places) < places && held >= user.share_of(places);
    let held = |item| account.used[item] as usize;
    let has_share = match asked.holding {
        Holding::Notices => return Ok(()),
        Holding::Service { .. } => has_share(held(Item::Names), MAX_NODE_SERVICES),
        Holding::Membership { group } => {
            has_share(held(Item::Memberships), MAX_NODE_GROUPS)
                || has_share(host.members_of(group.mgid(), user.uid), MAX_LOCAL_MEMBERS)
        }
    };
    if has_share || !account.allows(Need::Record) {
        host.counters.quota_refusals += 1;
        return Err(Answer::TooMany);
    }
    Ok(())
}

impl Directory {
    /// Each name and each membership, as its socket and what it counts as.
    pub fn counted_holdings(&self) -> impl Iterator<Item = (SocketId, Item)> {
        (self.holdings.table.keys()).filter_map(|&(holding, socket)| Some((socket, item(holding)?)))
    }

    pub(super) fn hold<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
        holding: Holding,
        spare: &mut Option<RecordId>,
    ) -> Option<Answer> {
        if let Some((_, saved)) = self.holdings.table.get(&(holding, socket)) {
            return saved.granted.then_some(Answer::Done);
        }
        if !host.permits_socket(socket, Act::Hold(holding)) {
            return Some(Answer::Forbidden);
        }
        let granted = match holding {
            Holding::Notices => self.subscribed,
            Holding::Service { .. } => false,
            Holding::Membership { group } => self.joined.contains(&group.mgid()),
        };
        let asked = SavedHolding {
            socket,
            holding,
            port: 0,
            granted,
        };
        match check_quota(host, asked).and_then(|()| self.add(host, asked, spare)) {
            Ok(()) => granted.then_some(Answer::Done),
            Err(refusal) => Some(refusal),
        }
    }

    /// Takes back what a socket held before the state was lost, and tells it what that has cost.
    pub(super) fn resume<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
        holding: Holding,
        spare: &mut Option<RecordId>,
    ) {
        if self.holdings.table.contains_key(&(holding, socket)) {
            return;
        }
        let held = SavedHolding {
            socket,
            holding,
            port: 0,
            granted: true,
        };
        let outcome = if host.permits_socket(socket, Act::Hold(holding)) {
            check_quota(host, held).and_then(|()| self.add(host, held, spare))
        } else {
            Err(Answer::Forbidden)
        };
        let event = match (holding, outcome) {
            (Holding::Service { .. }, Ok(())) => return,
            (Holding::Notices, _) if !self.subscribed => return,
            (Holding::Service { name }, Err(_)) => EventRecord::ServiceLost { name },
            (Holding::Membership { group }, Err(_)) => EventRecord::GroupLost { group },
            (Holding::Membership { group }, Ok(())) => EventRecord::Gap {
                group: group.mgid(),
                from: host.addr,
            },
            (Holding::Notices, _) => EventRecord::Missed,
        };
        host.tell(socket, event);
    }

    /// Takes in a stored holding, after its socket. It must queue nothing: see `Host::add_watch`.
    pub fn recover<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        record: RecordId,
        saved: SavedHolding,
    ) {
        let mut spare = Some(record);
        if self.add(host, saved, &mut spare).is_err() {
            host.store.erase(record);
        }
    }

    pub(super) fn tell_subscribers<M: StoreMemory, R: SharedMemory>(
        &self,
        host: &mut Host<M, R>,
        event: EventRecord,
    ) {
        for socket in self.holdings.holders(Holding::Notices, true) {
            host.tell(socket, event);
        }
    }

    /// Stores a holding in the `spare` record, and tells the subnet. A group that is new here gets
    /// `saved.port`, or any if that is 0.
    fn add<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        mut saved: SavedHolding,
        spare: &mut Option<RecordId>,
    ) -> Result<(), Answer> {
        let SavedHolding {
            socket,
            holding,
            granted,
            ..
        } = saved;
        let open = host
            .sockets
            .get(&socket)
            .filter(|socket| !socket.saved.closed);
        let port = open.ok_or(Answer::Done)?.saved.port;
        let other = self.holdings.of(holding).next().copied();
        match (holding, other) {
            (Holding::Notices, _) => self.subnet.subscribe(true),
            (Holding::Service { .. }, Some(other)) => {
                let holder = SocketAddr::new(host.addr, other.port);
                return Err(Answer::Taken { holder });
            }
            (Holding::Service { .. }, None) if self.holdings.services >= MAX_NODE_SERVICES => {
                return Err(Answer::TooMany);
            }
            (Holding::Service { name }, None) => {
                saved.port = port;
                self.holdings.services += 1;
                self.register(host, name, saved);
            }
            (Holding::Membership { .. }, None) if host.groups.len() >= MAX_NODE_GROUPS => {
                return Err(Answer::TooMany);
            }
            (Holding::Membership { group }, _) => {
                saved.port =
                    (host.add_member(socket, group.mgid(), saved.port)).ok_or(Answer::TooMany)?;
                if !self.joined.contains(&group.mgid()) {
                    let held = granted || self.holdings.of(holding).any(|other| other.granted);
                    self.subnet.join_group(group, saved.port, held);
                }
            }
        }
        let record = spare.take().ok_or(Answer::TooMany)?;
        host.store.put(record, &Saved::Holding { holding: saved });
        self.holdings
            .table
            .insert((holding, socket), (record, saved));
        if self.holdings.by_socket.insert((socket, holding))
            && let Some((item, socket)) = item(holding).zip(host.sockets.get_mut(&socket))
        {
            host.accounts.add(&mut socket.tab, item, 1);
        }
        Ok(())
    }

    fn register<M, R>(&mut self, host: &Host<M, R>, name: Name, saved: SavedHolding) {
        let at = ServiceAddr {
            addr: SocketAddr::new(host.addr, saved.port),
            id: saved.socket.to_bits(),
        };
        self.subnet.register_service(name, at, saved.granted);
    }

    /// Grants it to every socket that has asked.
    pub(super) fn grant<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        holding: Holding,
    ) {
        for socket in self.holdings.holders(holding, false) {
            if let Some((record, saved)) = self.holdings.table.get_mut(&(holding, socket)) {
                saved.granted = true;
                host.store.put(*record, &Saved::Holding { holding: *saved });
            }
        }
        self.waiting
            .answer_all(Question::Hold { holding }, Answer::Done);
    }

    /// Refuses it to every socket that has asked, and has not been granted it.
    pub(super) fn refuse<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        holding: Holding,
        refusal: Answer,
    ) {
        self.waiting.answer_all(Question::Hold { holding }, refusal);
        for socket in self.holdings.holders(holding, false) {
            self.release(host, socket, holding);
        }
    }

    /// Only a membership is worth nothing without a master. A name can be found by asking its host.
    pub(super) fn hold_without_master<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        holding: Holding,
    ) {
        match holding {
            Holding::Membership { .. } => self.refuse(host, holding, Answer::NoMaster),
            Holding::Notices | Holding::Service { .. } => self.grant(host, holding),
        }
    }

    pub(super) fn release<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
        holding: Holding,
    ) {
        let Some((record, saved)) = self.holdings.table.remove(&(holding, socket)) else {
            return;
        };
        self.holdings.by_socket.remove(&(socket, holding));
        if let Some((item, socket)) = item(holding).zip(host.sockets.get_mut(&socket)) {
            host.accounts.subtract(&mut socket.tab, item, 1);
        }
        host.store.erase(record);
        // Another thread may be waiting for it. For that one it was granted, and given up at once.
        self.waiting
            .answer(Question::Hold { holding }, socket, Answer::Done);
        let was_last = !self.holdings.is_held(holding);
        match holding {
            Holding::Notices if was_last => {
                self.subscribed = false;
                self.subnet.subscribe(false);
            }
            Holding::Notices => {}
            Holding::Service { name } => {
                self.holdings.services -= 1;
                self.subnet.unregister_service(name);
                if saved.granted {
                    self.distrust(name);
                    self.outdate_names(host);
                }
            }
            Holding::Membership { group } => {
                host.remove_member(socket, group.mgid());
                if was_last {
                    self.joined.remove(&group.mgid());
                    self.subnet.leave_group(group.mgid());
                }
            }
        }
    }

    pub(super) fn release_all<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        socket: SocketId,
    ) {
        for holding in self.held_by(socket).collect::<Vec<_>>() {
            self.release(host, socket, holding);
        }
    }

    pub fn held_by(&self, socket: SocketId) -> impl Iterator<Item = Holding> {
        let from_first = self.holdings.by_socket.range((socket, Holding::Notices)..);
        from_first.map_while(move |&(holder, holding)| (holder == socket).then_some(holding))
    }
}
