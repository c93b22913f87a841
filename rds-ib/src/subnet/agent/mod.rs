//! A node's side of the administrator: what it wants, which it tells to every master that it has.

mod following;
mod replies;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use rds_proto::cluster::{Group, Mgid, Name, Query};
use rds_proto::mad::sa::{JoinState, MemberRecord};

use self::following::{FollowedName, Roster, Subscription};
use super::limits::{MAX_BACKLOG, MAX_WANTED_PATHS, PATH_QUERIES};
use super::node::Node;
use super::wire::{Request, Title, Topic, Wish};
use super::{Member, QueryId, ServiceAddr, SubnetEvent};

/// A name or a membership of this node's.
#[derive(Debug)]
struct Claim<T> {
    id: u64,
    title: Title,
    what: T,
}

/// What the present master has yet to be told.
#[derive(Debug, Default)]
struct Registration {
    /// `Attach`, and later acknowledgements.
    first: VecDeque<Request>,
    /// A topic is sent as it stands when its turn comes: as a wish, or as a withdrawal.
    unsent: BTreeSet<Topic>,
    is_complete: bool,
    /// The query that awaits its answer.
    asking: Option<u64>,
}

#[derive(Debug)]
pub struct Agent {
    /// This node, with the LIDs that it was last given.
    pub node: Node,
    pub events: VecDeque<SubnetEvent>,
    /// Nodes' addresses from path records, for the adapter.
    pub learned_ports: Vec<Vec<IpAddr>>,
    names: BTreeMap<Name, Claim<ServiceAddr>>,
    memberships: BTreeMap<Mgid, Claim<MemberRecord>>,
    followed_names: BTreeMap<Name, FollowedName>,
    rosters: BTreeMap<Mgid, Roster>,
    /// Members that the daemon may take to be down.
    suspects: BTreeSet<IpAddr>,
    subscription: Option<Subscription>,
    queries: BTreeMap<QueryId, Query>,
    wanted_paths: VecDeque<IpAddr>,
    path_queries_left: usize,
    last_id: u64,
    registration: Option<Registration>,
}

impl Agent {
    pub fn new(node: Node) -> Self {
        Self {
            node,
            events: VecDeque::new(),
            learned_ports: Vec::new(),
            names: BTreeMap::new(),
            memberships: BTreeMap::new(),
            followed_names: BTreeMap::new(),
            rosters: BTreeMap::new(),
            suspects: BTreeSet::new(),
            subscription: None,
            queries: BTreeMap::new(),
            wanted_paths: VecDeque::new(),
            path_queries_left: PATH_QUERIES,
            last_id: 0,
            registration: None,
        }
    }

    /// Starts to register everything with a master.
    pub fn attach(&mut self) {
        let topics = (self.names.keys().copied().map(Topic::Name))
            .chain(self.memberships.keys().copied().map(Topic::Membership))
            .chain(self.followed_names.keys().copied().map(Topic::FollowedName))
            .chain(self.rosters.keys().copied().map(Topic::FollowedGroup))
            .chain(self.subscription.as_ref().map(|_| Topic::Notices));
        self.registration = Some(Registration {
            first: [Request::Attach(self.node.clone())].into(),
            unsent: topics.collect(),
            ..Registration::default()
        });
    }

    pub fn detach(&mut self) {
        self.registration = None;
    }

    pub fn beat(&mut self) {
        self.path_queries_left = PATH_QUERIES;
    }

    /// Whether so much waits for the master that it cannot be reading.
    pub fn is_swamped(&self) -> bool {
        let backlog =
            |registration: &Registration| registration.first.len() + registration.unsent.len();
        self.registration.as_ref().map_or(0, backlog) > MAX_BACKLOG
    }

    pub fn next_request(&mut self) -> Option<Request> {
        let registration = self.registration.as_mut()?;
        if let Some(request) = registration.first.pop_front() {
            return Some(request);
        }
        if let Some(topic) = registration.unsent.pop_first() {
            let wish = self.wish(topic).map(|(id, wish)| Request::Wish(id, wish));
            return Some(wish.unwrap_or(Request::Withdraw(topic)));
        }
        if !registration.is_complete {
            registration.is_complete = true;
            return Some(Request::Complete);
        }
        if registration.asking.is_some() {
            return None;
        }
        let (id, query) = match self.queries.first_key_value() {
            Some((id, &query)) => (id.0, query),
            None if self.path_queries_left == 0 => return None,
            None => {
                let node = self.wanted_paths.pop_front()?;
                self.path_queries_left -= 1;
                (0, Query::Paths(node))
            }
        };
        registration.asking = Some(id);
        Some(Request::Query(id, query))
    }

    fn wish(&self, topic: Topic) -> Option<(u64, Wish)> {
        Some(match topic {
            Topic::Name(name) => {
                let claim = self.names.get(&name)?;
                (claim.id, Wish::Name(name, claim.what, claim.title))
            }
            Topic::Membership(mgid) => {
                let claim = self.memberships.get(&mgid)?;
                (claim.id, Wish::Membership(claim.what, claim.title))
            }
            Topic::FollowedName(name) => {
                (self.followed_names.get(&name)?.id, Wish::FollowedName(name))
            }
            Topic::FollowedGroup(mgid) => {
                let roster = self.rosters.get(&mgid)?;
                (roster.id, roster.wish(self.node.addr()))
            }
            Topic::Notices => (self.subscription.as_ref()?.id, Wish::Notices),
        })
    }

    /// Notes that the master must hear of `topic`, and gives the transaction for that.
    fn touch(&mut self, topic: Topic) -> u64 {
        if let Some(registration) = &mut self.registration {
            registration.unsent.insert(topic);
        }
        self.last_id += 1;
        self.last_id
    }

    pub fn register_service(&mut self, name: Name, at: ServiceAddr, held: bool) {
        let title = if held { Title::Held } else { Title::Fresh };
        let old = self.names.get(&name);
        if old.is_none_or(|old| old.what != at || title < old.title) {
            let id = self.touch(Topic::Name(name));
            self.names.insert(
                name,
                Claim {
                    id,
                    title,
                    what: at,
                },
            );
        }
    }

    pub fn join_group(&mut self, group: Group, port: u16, held: bool) {
        let title = if held { Title::Held } else { Title::Fresh };
        let old = self.memberships.get(&group.mgid());
        let is_changed = |old: &Claim<MemberRecord>| {
            let is_named_now = old.what.group.name() < group.name();
            old.what.port != port || title < old.title || is_named_now
        };
        if old.is_none_or(is_changed) {
            let what = MemberRecord {
                port,
                ..MemberRecord::new(group, self.node.addr(), JoinState::FullMember)
            };
            let id = self.touch(Topic::Membership(group.mgid()));
            self.memberships
                .insert(group.mgid(), Claim { id, title, what });
        }
    }

    pub fn follow_service(&mut self, name: Name) {
        if !self.followed_names.contains_key(&name) {
            let id = self.touch(Topic::FollowedName(name));
            self.followed_names.insert(name, FollowedName::new(id));
        }
    }

    pub fn follow_group(&mut self, mgid: Mgid, known: &[Member]) {
        if !self.rosters.contains_key(&mgid) {
            let id = self.touch(Topic::FollowedGroup(mgid));
            self.rosters.insert(mgid, Roster::new(id, mgid, known));
            self.suspects.extend(known.iter().map(|member| member.host));
        }
    }

    pub fn subscribe(&mut self) {
        if self.subscription.is_none() {
            self.subscription = Some(Subscription::new(self.touch(Topic::Notices)));
        }
    }

    pub fn withdraw(&mut self, topic: Topic) {
        let was_wanted = match topic {
            Topic::Name(name) => self.names.remove(&name).is_some(),
            Topic::Membership(mgid) => self.memberships.remove(&mgid).is_some(),
            Topic::FollowedName(name) => self.followed_names.remove(&name).is_some(),
            Topic::FollowedGroup(mgid) => self.rosters.remove(&mgid).is_some(),
            Topic::Notices => self.subscription.take().is_some(),
        };
        if was_wanted {
            self.touch(topic);
        }
    }

    /// Returns whether that is news.
    pub fn want_path(&mut self, node: IpAddr) -> bool {
        let is_news =
            self.wanted_paths.len() < MAX_WANTED_PATHS && !self.wanted_paths.contains(&node);
        if is_news {
            self.wanted_paths.push_back(node);
        }
        is_news
    }

    pub fn query(&mut self, query: Query) -> QueryId {
        self.last_id += 1;
        let id = QueryId(self.last_id);
        self.queries.insert(id, query);
        id
    }

    pub fn forget_query(&mut self, id: QueryId) {
        self.queries.remove(&id);
    }
}
