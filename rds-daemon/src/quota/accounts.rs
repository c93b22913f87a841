//! Every user's account, and the tabs that they are the sums of.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};

use rds_proto::datagram::SocketId;
use slab::Slab;

use super::allotment::Allotment;
use super::{Account, Amounts, Item, Need, Premises, Quotas, Ration};
use crate::limits::{MODEST_SOCKETS, SPARE_CONNECTIONS};

/// Far above any true amount. It keeps the sums from overflowing, whatever a damaged store says.
const MAX_AMOUNT: u64 = 1 << 40;

/// What one socket or one connection holds. It must be closed.
#[derive(Debug)]
pub struct Tab {
    account: usize,
    pub amounts: Amounts,
    /// Its place in the line for each need.
    places: [Option<NonZeroU64>; Need::ALL.len()],
}

impl Tab {
    #[inline]
    pub fn waits_for(&self, need: Need) -> bool {
        self.places[need as usize].is_some()
    }

    /// Notes that [`Accounts::call_waiters`] has taken it from the line.
    pub fn leave_line(&mut self, need: Need) {
        self.places[need as usize] = None;
    }
}

/// Why a newcomer is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("user {uid} has its quota of {quota} sockets")]
    Sockets { uid: u32, quota: u64 },
    #[error("user {0} has its quota of replies that it has not read")]
    Replies(u32),
    #[error("user {0} has its share of the questions before the master")]
    Queries(u32),
    #[error("it has its limit of {0} clients")]
    Clients(u64),
    #[error("it has {0} clients, and keeps its other places for root and for users that have few")]
    OrdinaryClients(u64),
}

#[derive(Debug)]
pub struct Accounts {
    quotas: Quotas,
    premises: Premises,
    store_bytes: u64,
    /// A user has one while it has a tab.
    table: Slab<Account>,
    by_uid: BTreeMap<u32, usize>,
    total: Amounts,
    /// Accounts whose lines may move.
    due: VecDeque<usize>,
    places_given: u64,
}

impl Accounts {
    pub fn new(store_bytes: u64) -> Self {
        Self {
            quotas: Quotas::default(),
            premises: Premises::default(),
            store_bytes,
            table: Slab::new(),
            by_uid: BTreeMap::new(),
            total: Amounts::default(),
            due: VecDeque::new(),
            places_given: 0,
        }
    }

    /// A user that holds more than its new quota keeps it, and gets no more.
    pub fn set_quotas(&mut self, quotas: &Quotas) {
        self.quotas = quotas.clone();
        self.allot_anew();
    }

    pub fn set_premises(&mut self, premises: Premises) {
        if std::mem::replace(&mut self.premises, premises) != premises {
            self.allot_anew();
        }
    }

    fn allot_anew(&mut self) {
        for (uid, key) in self.by_uid.clone() {
            self.table[key].allotment = self.allotment(uid);
            self.mark_due(key);
        }
    }

    fn allotment(&self, uid: u32) -> Allotment {
        Allotment::new(uid, &self.quotas, self.premises, self.store_bytes)
    }

    /// By user id.
    pub fn iter(&self) -> impl Iterator<Item = &Account> {
        self.by_uid.values().map(|&key| &self.table[key])
    }

    /// Those of `uid` and of the users after it.
    pub fn iter_from(&self, uid: u32) -> impl Iterator<Item = &Account> {
        self.by_uid.range(uid..).map(|(_, &key)| &self.table[key])
    }

    pub fn open_tab(&mut self, uid: u32) -> Tab {
        let allotment = self.allotment(uid);
        let open = || self.table.insert(Account::new(allotment));
        let account = *self.by_uid.entry(uid).or_insert_with(open);
        self.table[account].tabs += 1;
        Tab {
            account,
            amounts: Amounts::default(),
            places: Default::default(),
        }
    }

    pub fn close_tab(&mut self, tab: Tab) {
        self.total.subtract(&tab.amounts);
        let account = &mut self.table[tab.account];
        account.used.subtract(&tab.amounts);
        for (need, place) in Need::ALL.into_iter().zip(tab.places) {
            if let Some(place) = place {
                account.lines.remove(&(need, place.get()));
            }
        }
        account.tabs -= 1;
        if account.tabs > 0 {
            return self.mark_due(tab.account);
        }
        self.by_uid.remove(&account.allotment.sharer.uid);
        if self.table.remove(tab.account).due {
            self.due.retain(|&key| key != tab.account);
        }
    }

    #[inline]
    pub fn set(&mut self, tab: &mut Tab, item: Item, amount: u64) {
        let amount = amount.min(MAX_AMOUNT);
        let before = std::mem::replace(&mut tab.amounts[item], amount);
        if amount == before {
            return;
        }
        for sum in [&mut self.table[tab.account].used, &mut self.total] {
            sum[item] = sum[item] - before + amount;
        }
        if amount < before {
            self.mark_due(tab.account);
        }
    }

    #[inline]
    pub fn add(&mut self, tab: &mut Tab, item: Item, amount: u64) {
        self.set(tab, item, tab.amounts[item] + amount);
    }

    #[inline]
    pub fn subtract(&mut self, tab: &mut Tab, item: Item, amount: u64) {
        self.set(tab, item, tab.amounts[item].saturating_sub(amount));
    }

    /// Counts a flow to, or a watch of, another host.
    #[inline]
    pub fn add_host(&mut self, tab: &Tab, host: IpAddr) {
        *self[tab].hosts.entry(host).or_default() += 1;
    }

    #[inline]
    pub fn subtract_host(&mut self, tab: &Tab, host: IpAddr) {
        if let Entry::Occupied(mut uses) = self[tab].hosts.entry(host) {
            *uses.get_mut() -= 1;
            if *uses.get() == 0 {
                uses.remove();
                self.mark_due(tab.account);
            }
        }
    }

    /// For the buffer of a plain client's `Requests`, or of its `Replies`.
    pub fn ration(&self, tab: &Tab, item: Item) -> Ration {
        let Account {
            allotment, used, ..
        } = &self[tab];
        let quota_bytes = match item {
            Item::Requests => allotment.request_bytes,
            _ => allotment.reply_bytes,
        };
        Ration::of(quota_bytes, used[item], tab.amounts[item])
    }

    /// Whether a socket may go on. One that is in line must wait to be called, so each has its turn.
    #[inline]
    pub fn grants(&self, tab: &Tab, need: Need) -> bool {
        !tab.waits_for(need) && self[tab].allows(need)
    }

    /// Puts a socket at the end of a line. False means that it was in it already.
    pub fn join_line(&mut self, tab: &mut Tab, socket: SocketId, need: Need) -> bool {
        if tab.waits_for(need) {
            return false;
        }
        self.places_given += 1;
        tab.places[need as usize] = NonZeroU64::new(self.places_given);
        (self.table[tab.account].lines).insert((need, self.places_given), socket);
        true
    }

    #[inline]
    fn mark_due(&mut self, key: usize) {
        let account = &mut self.table[key];
        if !account.lines.is_empty() && !std::mem::replace(&mut account.due, true) {
            self.due.push_back(key);
        }
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes the first socket from each line that may move. The next is called in the next turn,
    /// if that one has left room for it.
    #[inline]
    pub fn call_waiters(&mut self, mut call: impl FnMut(SocketId, Need)) {
        for _ in 0..self.due.len() {
            let Some(key) = self.due.pop_front() else {
                break;
            };
            self.table[key].due = false;
            for need in Need::ALL {
                if let Some((place, socket)) = self.table[key].next_in_line(need) {
                    self.table[key].lines.remove(&place);
                    call(socket, need);
                    self.mark_due(key);
                }
            }
        }
    }

    /// The connections, and the places kept for the sockets whose owners are not back.
    fn clients(&self) -> u64 {
        self.total[Item::Sockets] - self.total[Item::Lingering] + self.total[Item::Guests]
    }

    /// Whether the user may have one more connection. A few are let in past its quota, so that it
    /// can be told why a bind fails, and can ask what it holds.
    pub fn check_connection(&self, uid: u32) -> Result<(), Shortage> {
        let (allotment, used) = self.standing(uid);
        let Some(guests) = used[Item::Guests].checked_sub(used[Item::Detached]) else {
            // It may be the owner of a recovered socket, which is served already.
            return Ok(());
        };
        if let Some(quota) = allotment.sockets
            && used[Item::Sockets] + guests >= quota + SPARE_CONNECTIONS
            && guests >= SPARE_CONNECTIONS
        {
            return Err(Shortage::Sockets { uid, quota });
        }
        let (all, mut ordinary) = (self.premises.clients, self.premises.ordinary_clients());
        // Two users can have more quota than there are places, and must not shut a third out.
        if used[Item::Sockets] + guests >= MODEST_SOCKETS {
            ordinary = ordinary / 8 * 7;
        }
        match self.clients() {
            clients if clients >= all => Err(Shortage::Clients(all)),
            clients if clients >= ordinary && !allotment.is_privileged => {
                Err(Shortage::OrdinaryClients(ordinary))
            }
            _ => Ok(()),
        }
    }

    /// Whether one of the user's connections may become a socket, or join one.
    pub fn check_socket(&self, uid: u32) -> Result<(), Shortage> {
        let (allotment, used) = self.standing(uid);
        let others = used[Item::Guests].saturating_sub(used[Item::Detached] + 1);
        let most = self.premises.clients.saturating_sub(SPARE_CONNECTIONS);
        match allotment.sockets {
            Some(quota) if used[Item::Sockets] + others >= quota => {
                Err(Shortage::Sockets { uid, quota })
            }
            _ if self.clients() > most => Err(Shortage::Clients(most)),
            _ => Ok(()),
        }
    }

    fn standing(&self, uid: u32) -> (Allotment, Amounts) {
        let used = self.by_uid.get(&uid).map(|&key| self.table[key].used);
        (self.allotment(uid), used.unwrap_or_default())
    }

    /// Whether a socket waits for what its user has room for, with nothing due to call it.
    pub fn has_forgotten_waiter(&self) -> bool {
        let may_move = |account: &Account| {
            (Need::ALL.into_iter()).any(|need| account.next_in_line(need).is_some())
        };
        self.iter().any(|account| !account.due && may_move(account))
    }
}

impl Index<&Tab> for Accounts {
    type Output = Account;

    #[inline]
    fn index(&self, tab: &Tab) -> &Account {
        &self.table[tab.account]
    }
}

impl IndexMut<&Tab> for Accounts {
    #[inline]
    fn index_mut(&mut self, tab: &Tab) -> &mut Account {
        &mut self.table[tab.account]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Binds sockets for the user until one is refused.
    fn flood(accounts: &mut Accounts, uid: u32) -> (u64, Shortage) {
        for count in 0.. {
            if let Err(shortage) = accounts.check_connection(uid) {
                return (count, shortage);
            }
            let mut tab = accounts.open_tab(uid);
            accounts.set(&mut tab, Item::Guests, 1);
            if let Err(shortage) = accounts.check_socket(uid) {
                accounts.close_tab(tab);
                return (count, shortage);
            }
            accounts.set(&mut tab, Item::Guests, 0);
            accounts.set(&mut tab, Item::Sockets, 1);
        }
        unreachable!("every count is refused in the end")
    }

    #[test]
    fn greedy_users_together_leave_places_for_others_and_root_leaves_some_for_asking() {
        let mut accounts = Accounts::new(1 << 30);
        accounts.set_premises(Premises {
            own_uid: 7,
            clients: 848,
        });
        let (uid, quota) = (1, 594);
        assert_eq!(
            flood(&mut accounts, 1),
            (594, Shortage::Sockets { uid, quota })
        );
        assert_eq!(
            flood(&mut accounts, 2),
            (99, Shortage::OrdinaryClients(693))
        );
        assert_eq!(flood(&mut accounts, 3).0, MODEST_SOCKETS);
        assert_eq!(flood(&mut accounts, 7), (119, Shortage::Clients(844)));
        assert_eq!(accounts.check_connection(0), Ok(()));
    }

    #[test]
    fn a_user_with_half_of_the_sessions_waits_until_it_is_done_with_a_host() {
        let mut accounts = Accounts::new(1 << 30);
        let (mut tab, socket) = (accounts.open_tab(1), SocketId::from_bits(9));
        let host = |number: u32| IpAddr::from(number.to_be_bytes());
        for number in 0..4096 {
            assert!(accounts.grants(&tab, Need::Host));
            accounts.add_host(&tab, host(number));
        }
        assert!(!accounts.grants(&tab, Need::Host));
        accounts.join_line(&mut tab, socket, Need::Host);
        accounts.subtract_host(&tab, host(0));
        let mut called = Vec::new();
        accounts.call_waiters(|socket, need| called.push((socket, need)));
        assert_eq!(called, [(socket, Need::Host)]);
    }
}
