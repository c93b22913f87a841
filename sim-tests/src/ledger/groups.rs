//! Each member gets each of a group's datagrams once and in order, or is told that it may not have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use rds_ib::Time;
use rds_proto::cluster::{Group, Mgid};
use rds_proto::datagram::{Fate, Refusal, SocketId};
use rds_proto::local::question::Holding;
use rds_sock::Report;

use super::{Ledger, Parting};
use crate::network::host_at;
use crate::{ClientId, payload};

/// What became of a datagram's copies.
#[derive(Debug, Default)]
pub(super) struct Copies {
    sent_at: Time,
    /// The life of its sender's host.
    life: u32,
    reached: Vec<IpAddr>,
    /// By member host. None is all of them.
    reports: Vec<(Option<IpAddr>, Fate)>,
}

impl Copies {
    fn fate_at(&self, host: IpAddr) -> Option<Fate> {
        let mut reports = self.reports.iter();
        let (_, fate) = reports.find(|(member, _)| member.is_none_or(|member| member == host))?;
        Some(*fate)
    }

    /// Whether its sender knows that it went to nobody.
    fn was_never_sent(&self) -> bool {
        let mut reports = self.reports.iter();
        reports.any(|&(member, fate)| member.is_none() && fate != Fate::Unknown)
    }
}

/// What one member has had of one stream.
#[derive(Debug, Default)]
struct Feed {
    /// One past the last number to arrive.
    next: usize,
    /// The numbers from there on that were sent after its join returned.
    owed: VecDeque<usize>,
    /// How many had been sent at the last gap, if that came after the last arrival.
    gap_below: usize,
    has_left: bool,
    /// The lives of the two hosts when an owed one arrived: in these the sender knows of the member.
    known_in: Option<[u32; 2]>,
}

/// A datagram that a member did not get.
#[derive(Debug)]
struct Miss {
    stream: usize,
    number: usize,
    member: ClientId,
    had_gap: bool,
    /// Whether a later one arrived.
    was_passed: bool,
    known_in: Option<[u32; 2]>,
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    /// By member and stream.
    feeds: BTreeMap<(ClientId, usize), Feed>,
    /// Their reports may come later, so they are judged at the end.
    misses: Vec<Miss>,
    pub ever_left: BTreeSet<Group>,
}

impl Ledger {
    fn feeds(&mut self, member: ClientId, group: Group) -> impl Iterator<Item = &mut Feed> {
        let feeds = (self.groups.feeds).range_mut((member, 0)..(member, usize::MAX));
        let (streams, to) = (&self.streams, group.mgid().addr());
        feeds.filter_map(move |(&(_, stream), feed)| (streams[stream].to == to).then_some(feed))
    }

    /// The tail of its datagrams may now be missing, but there may be no hole.
    pub(super) fn leave(&mut self, member: ClientId, group: Group) {
        self.groups.ever_left.insert(group);
        self.feeds(member, group)
            .for_each(|feed| feed.has_left = true);
    }

    pub(super) fn rejoin(&mut self, member: ClientId, group: Group) {
        for feed in self.feeds(member, group) {
            *feed = Feed {
                next: feed.next,
                ..Feed::default()
            };
        }
    }

    /// The stream's newest datagram is owed to every member. One without a number cannot be.
    pub(super) fn fan_out(&mut self, now: Time, index: usize, group: Group) {
        let tenures = self.tenures(Holding::Membership { group });
        let members = Vec::from_iter(tenures.filter_map(|(member, t)| t.since.map(|_| member)));
        let life = self.lives[self.host_of(self.streams[index].from)];
        let datagrams = &mut self.streams[index].datagrams;
        let number = datagrams.len() - 1;
        (
            datagrams[number].copies.sent_at,
            datagrams[number].copies.life,
        ) = (now, life);
        if datagrams[number].is_numbered() {
            for member in members {
                let feed = self.groups.feeds.entry((member, index)).or_default();
                feed.owed.push_back(number);
            }
        }
    }

    pub fn arrive_by_group(
        &mut self,
        member: ClientId,
        group: Mgid,
        (from, id): (SocketAddr, SocketId),
        bytes: &[u8],
    ) {
        let holding = Holding::Membership {
            group: group.into(),
        };
        assert!(
            self.tenures(holding).any(|(asker, _)| asker == member),
            "{member:?} got a datagram for {group}, which it never joined"
        );
        let index = self.identify(member, (from, id), group.addr(), bytes);
        self.tally.count("group_datagram_delivered");
        let Some(number) = payload::number(bytes) else {
            return;
        };
        let here = self.sockets[member.0].addr.ip();
        let lives = [from.ip(), here].map(|host| self.lives[host_at(host)]);
        let feed = self.groups.feeds.entry((member, index)).or_default();
        let stream = &mut self.streams[index];
        let datagram = &mut stream.datagrams[number];
        let wrong = match datagram.copies.fate_at(here) {
            _ if number < feed.next => "P1, P2: delivered twice, or after a successor",
            _ if datagram.len != bytes.len() => "P1: delivered with the wrong length",
            Some(fate) if fate != Fate::Unknown => "P1: delivered after a report that it never is",
            _ => {
                datagram.copies.reached.push(here);
                while let Some(owed) = feed.owed.pop_front_if(|owed| *owed <= number) {
                    if owed < number {
                        self.groups
                            .misses
                            .push(feed.miss(member, index, owed, true));
                    } else if datagram.copies.life == lives[0] {
                        feed.known_in = Some(lives);
                    }
                }
                (feed.next, feed.gap_below) = (number + 1, 0);
                return;
            }
        };
        stream.condemn(number, &format!("{wrong}, at {member:?}"));
    }

    /// `about` is a group and a sending host. None is any.
    pub(super) fn gap(&mut self, member: ClientId, about: Option<(Mgid, IpAddr)>) {
        let here = self.sockets[member.0].addr.ip();
        let mut has_cause = !self.is_calm || about.is_none();
        for (index, stream) in self.streams.iter().enumerate() {
            let sender = &self.sockets[stream.from.0];
            let covers = |(group, from): (Mgid, IpAddr)| {
                group.addr() == stream.to && [sender.addr.ip(), here].contains(&from)
            };
            if about.is_none_or(covers) {
                if let Some(feed) = self.groups.feeds.get_mut(&(member, index)) {
                    feed.gap_below = stream.datagrams.len();
                }
                has_cause = has_cause
                    || sender.has_short_linger && !sender.open
                    || stream.datagrams.iter().any(|sent| sent.may_be_given_up());
            }
        }
        assert!(has_cause, "{member:?} got a gap without cause: {about:?}");
    }

    pub(super) fn report_copy(&mut self, now: Time, index: usize, number: usize, report: &Report) {
        let (member, fate) = (report.member(), report.fate());
        let stream = &self.streams[index];
        let datagram = &stream.datagrams[number];
        let copies = &datagram.copies;
        let is_about = |host: &IpAddr| member.is_none_or(|member| member == *host);
        let group = Mgid::at(stream.to).expect("it is a group's stream").into();
        let holding = Holding::Membership { group };
        let host_of = |(client, _): (ClientId, _)| self.sockets[client.0].addr.ip();

        let is_second = |&(earlier, earlier_fate): &(Option<IpAddr>, Fate)| match (earlier, member)
        {
            (Some(earlier), Some(member)) => earlier == member,
            (None, None) => true,
            // A client that outlives its daemon's state cannot tell one member from another.
            (None, Some(_)) => earlier_fate != Fate::Unknown,
            (Some(_), None) => fate != Fate::Unknown,
        };
        let expired = datagram.terms.deadline <= now.as_nanos();
        let state_lost = self.lives.iter().any(|&life| life > 0);
        let has_cause = match fate {
            Fate::Cancelled => datagram.cancelled,
            Fate::Expired => expired,
            Fate::Unknown => datagram.cancelled || expired || state_lost,
            // The member did not leave: its host forgot it.
            Fate::Refused(Refusal::NoSocket | Refusal::OtherSocket) => {
                member.is_some() && state_lost
            }
            Fate::Skipped => member.is_some() && !self.is_calm,
            Fate::Refused(Refusal::EmptyGroup) => {
                !self.is_calm || self.steady_holder(holding, copies.sent_at).is_none()
            }
            Fate::Refused(Refusal::NoMaster) => member.is_none() && !self.is_calm,
            Fate::Refused(Refusal::GroupTooLarge) => self.is_large(datagram.len),
            _ => false,
        };
        let wrong = if copies.reports.iter().any(is_second) {
            "P1: reported twice"
        } else if datagram.flushed {
            "reported after a flush that covered it"
        } else if fate != Fate::Unknown && copies.reached.iter().any(is_about) {
            "P1: delivered, and reported as never delivered"
        } else if !has_cause || !self.tenures(holding).map(host_of).any(|h| is_about(&h)) {
            "P1: reported without cause"
        } else {
            let copies = &mut self.streams[index].datagrams[number].copies;
            return copies.reports.push((member, fate));
        };
        stream.condemn(number, &format!("{wrong} ({report})"));
    }

    /// Whether a copy for every host, or for every socket, could be too much for a store.
    fn is_large(&self, len: usize) -> bool {
        let copies = self.lives.len().max(self.sockets.len()) as u64;
        (len as u64 + (64 << 10)) * copies > self.store_bytes / 4
    }

    /// A datagram that a member has missed, and that it or the sender has not been told of.
    pub fn find_untold_miss(&self) -> Option<String> {
        let stayed = self.groups.feeds.iter().filter(|(_, feed)| !feed.has_left);
        let tails = stayed.flat_map(|(&(member, stream), feed)| {
            (feed.owed.iter()).map(move |&number| feed.miss(member, stream, number, false))
        });
        let tails = Vec::from_iter(tails);
        self.groups.misses.iter().chain(&tails).find_map(|miss| {
            let (wrong, stream) = (self.judge(miss)?, &self.streams[miss.stream]);
            let (from, to, datagram) = (stream.from, stream.to, &stream.datagrams[miss.number]);
            Some(format!(
                "{wrong}: from {from:?} to {to}, {miss:?}, {datagram:?}"
            ))
        })
    }

    fn judge(&self, miss: &Miss) -> Option<&'static str> {
        let stream = &self.streams[miss.stream];
        let (datagram, sender) = (&stream.datagrams[miss.number], &self.sockets[stream.from.0]);
        let here = self.sockets[miss.member.0].addr.ip();
        let lives = [sender.addr.ip(), here].map(|host| self.lives[host_at(host)]);
        let sender_knows = self.is_calm || miss.known_in == Some(lives);
        let cannot_be_told = !sender.open && !datagram.flushed;

        let may_be_unsent = cannot_be_told && (!sender_knows || self.is_large(datagram.len));
        let may_be_lost = !miss.was_passed
            && (sender.parting == Some(Parting::Abrupt) || datagram.copies.life != lives[0]);
        if datagram.copies.was_never_sent() {
            None
        } else if !(miss.had_gap || may_be_unsent || may_be_lost) {
            Some("a member missed a datagram, and had no gap in its place")
        } else if sender_knows && !cannot_be_told && datagram.copies.fate_at(here).is_none() {
            Some("P1: a member missed a datagram, and its sender had no report")
        } else {
            None
        }
    }

    /// For each group that `member` has joined, the hosts that send to it, added up.
    pub fn hosts_sending_by_groups(&self, member: ClientId) -> u64 {
        let senders = |(holding, tenures): (&Holding, &BTreeMap<_, _>)| match holding {
            Holding::Membership { group } if tenures.contains_key(&member) => {
                self.hosts_sending_to(group.mgid().addr())
            }
            _ => 0,
        };
        self.tenures.iter().map(senders).sum()
    }
}

impl Feed {
    fn miss(&self, member: ClientId, stream: usize, number: usize, was_passed: bool) -> Miss {
        Miss {
            stream,
            number,
            member,
            had_gap: number < self.gap_below,
            was_passed,
            known_in: self.known_in,
        }
    }
}
