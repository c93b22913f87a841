//! The decisions: a policy, applied to one user at a time.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rds_proto::cluster::{Group, Name};
use rds_proto::local::question::Holding;

use super::{NamePattern, Policy, Principal, Reservation};
use crate::limits::FIRST_PUBLIC_PORT;

const ROOT: u32 = 0;

/// Who a client was when it connected, as the kernel tells it.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub uid: u32,
    /// Zero if the process is outside our PID namespace. It decides nothing.
    pub pid: u32,
    /// The primary group and the supplementary ones, sorted.
    groups: Arc<[u32]>,
}

impl Credentials {
    pub fn new(uid: u32, pid: u32, groups: impl IntoIterator<Item = u32>) -> Self {
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable();
        let groups = groups.into();
        Self { uid, pid, groups }
    }

    fn is_among(&self, principals: &[Principal]) -> bool {
        principals.iter().any(|principal| match principal {
            Principal::User(uid) => *uid == self.uid,
            Principal::Group(gid) => self.groups.binary_search(gid).is_ok(),
        })
    }
}

/// What a client asks to do.
#[derive(Clone, Copy, Debug)]
pub enum Act {
    /// Anything that needs no socket.
    Attach,
    /// To change what is everyone's, or see their traffic.
    Administer,
    Bind(u16),
    Hold(Holding),
    /// To go on with a socket whose token it has shown.
    Reattach {
        owner: u32,
    },
}

/// Why it may not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prohibition {
    Stranger,
    NoAdmin,
    LowPort(u16),
    Port(u16),
    Service(Name),
    Group(Group),
    /// The group was given by its MGID, which may be that of a reserved name.
    Nameless(Group),
    OthersSocket,
}

impl fmt::Display for Prohibition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Stranger => f.write_str("may not use this daemon"),
            Self::NoAdmin => f.write_str("is not an admin of this daemon"),
            Self::LowPort(port) => write!(
                f,
                "may not bind port {port}: those below {FIRST_PUBLIC_PORT} are for admins"
            ),
            Self::Port(port) => write!(f, "may not bind port {port}: it is reserved for others"),
            Self::Service(name) => {
                write!(f, "may not have service/{name}: it is reserved for others")
            }
            Self::Group(group) => {
                write!(f, "may not join group/{group}: it is reserved for others")
            }
            Self::Nameless(group) => write!(f, "may not join group/{group} without its name"),
            Self::OthersSocket => f.write_str("may not attach to another user's socket"),
        }
    }
}

/// A policy, with what it leaves to the daemon's circumstances.
#[derive(Debug)]
pub struct Access {
    policy: Policy,
    own_uid: u32,
    /// Whether everyone may attach, if the policy does not say who may.
    is_public: bool,
    /// A bit for each port that a reservation names, so that the search for a free one is quick.
    reserved: Box<[u64; 1 << 10]>,
}

/// That of root's daemon with no policy.
impl Default for Access {
    fn default() -> Self {
        Self::new(Policy::default(), ROOT, true)
    }
}

impl Access {
    pub fn new(policy: Policy, own_uid: u32, is_public: bool) -> Self {
        let mut reserved = Box::new([0; 1 << 10]);
        for range in policy.reservations.iter().flat_map(|rule| &rule.ports) {
            let (first, last) = (usize::from(*range.start()), usize::from(*range.end()));
            for word in first / 64..=last / 64 {
                let from = u64::MAX << first.saturating_sub(word * 64);
                let to = u64::MAX >> (word * 64 + 63).saturating_sub(last);
                reserved[word] |= from & to;
            }
        }
        Self {
            policy,
            own_uid,
            is_public,
            reserved,
        }
    }

    /// Whether `who` may see what is other users', and change what is everyone's.
    pub fn is_admin(&self, who: &Credentials) -> bool {
        who.uid == ROOT || who.uid == self.own_uid || who.is_among(&self.policy.admins)
    }

    /// Whether `who` may be told of a socket of the user `owner`.
    pub fn may_see(&self, who: &Credentials, owner: u32) -> bool {
        who.uid == owner || self.is_admin(who)
    }

    /// The users whose sockets and accounts `who` may be told of.
    pub fn visible_users(&self, who: &Credentials) -> RangeInclusive<u32> {
        if self.is_admin(who) {
            0..=u32::MAX
        } else {
            who.uid..=who.uid
        }
    }

    /// Whether anyone may attach but root and the daemon's own user.
    pub fn admits_others(&self) -> bool {
        let attach = self.policy.attach.as_ref();
        attach.map_or(self.is_public, |users| !users.is_empty()) || !self.policy.admins.is_empty()
    }

    /// Whether the port may be given to one who asked for any, or to a group. A reserved one would
    /// be in the way of the program that it is kept for, even in the hands of the same user.
    pub fn is_spare(&self, port: u16) -> bool {
        port >= FIRST_PUBLIC_PORT && self.reserved[usize::from(port / 64)] >> (port % 64) & 1 == 0
    }

    pub fn check(&self, who: &Credentials, act: Act) -> Result<(), Prohibition> {
        match act {
            // It takes nothing new. A program may bind as root, and then give root up.
            Act::Reattach { owner } if who.uid == owner || [who.uid, owner].contains(&ROOT) => {
                Ok(())
            }
            Act::Reattach { .. } => Err(Prohibition::OthersSocket),
            _ if !self.may_attach(who) => Err(Prohibition::Stranger),
            Act::Administer if !self.is_admin(who) => Err(Prohibition::NoAdmin),
            Act::Administer | Act::Attach | Act::Bind(0) | Act::Hold(Holding::Notices) => Ok(()),
            Act::Bind(port) => self.check_port(who, port),
            Act::Hold(Holding::Service { name }) => {
                let names = |rule: &Reservation| rule.services.iter().any(|it| it.matches(name));
                match self.verdict(who, names) {
                    Some(false) => Err(Prohibition::Service(name)),
                    _ => Ok(()),
                }
            }
            Act::Hold(Holding::Membership { group }) => self.check_group(who, group),
        }
    }

    fn may_attach(&self, who: &Credentials) -> bool {
        let attach = self.policy.attach.as_ref();
        attach.map_or(self.is_public, |users| who.is_among(users)) || self.is_admin(who)
    }

    /// Whether `who` is a user of any reservation that `names` a thing. None if there is no such.
    fn verdict(&self, who: &Credentials, names: impl Fn(&Reservation) -> bool) -> Option<bool> {
        let rules = self.policy.reservations.iter().filter(|rule| names(rule));
        rules.map(|rule| who.is_among(&rule.users)).max()
    }

    fn check_port(&self, who: &Credentials, port: u16) -> Result<(), Prohibition> {
        let names = |rule: &Reservation| rule.ports.iter().any(|range| range.contains(&port));
        match self.verdict(who, names) {
            Some(false) => Err(Prohibition::Port(port)),
            None if port < FIRST_PUBLIC_PORT && !self.is_admin(who) => {
                Err(Prohibition::LowPort(port))
            }
            _ => Ok(()),
        }
    }

    fn check_group(&self, who: &Credentials, group: Group) -> Result<(), Prohibition> {
        let names = |rule: &Reservation| rule.groups.iter().any(|it| it.matches_group(group));
        // An MGID is a hash, so there is no telling what its name starts with.
        let is_disguised = group.name().is_none() && group.mgid().is_of_a_name();
        let keeps_a_prefix_from_them = |rule: &Reservation| {
            rule.groups.iter().any(NamePattern::is_prefix) && !who.is_among(&rule.users)
        };
        match self.verdict(who, names) {
            Some(false) => Err(Prohibition::Group(group)),
            None if is_disguised
                && (self.policy.reservations.iter()).any(keeps_a_prefix_from_them) =>
            {
                Err(Prohibition::Nameless(group))
            }
            _ => Ok(()),
        }
    }
}
