//! Who is master.
//!
//! A node without one asks the hosts that it knows, and takes the first master that answers. If none
//! does, it becomes master itself after a wait: the standbys in their order, and the others later.
//! Masters look for each other, and the worse hands over to the better.

use std::collections::BTreeMap;
use std::iter;
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use rds_proto::mad::sa::{ClassPortInfo, SmInfoRecord, SmState};

use super::Subnet;
use super::directory::Directory;
use super::greeting::Failure;
use super::limits::MAX_STANDBYS;
use super::links::Origin;
use super::node::{Node, Rank};
use super::replica::Replica;
use super::wire::Message;
use crate::{ChannelId, Time};

#[derive(Debug)]
pub enum Role {
    Seeking(Search),
    Attached(Attachment),
    Master(Box<Mastership>),
}

#[derive(Debug)]
pub struct Search {
    pub since: Time,
    /// None for a node that has never been in a cluster, and has reached nobody.
    pub takeover_at: Option<Time>,
    /// The master that was lost, and when it was last alive.
    pub former: Option<(IpAddr, Time)>,
}

#[derive(Debug)]
pub struct Attachment {
    pub channel: ChannelId,
    pub master: IpAddr,
    pub standbys: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct Mastership {
    pub directory: Directory,
    /// Of the nodes that are attached, but for this one.
    pub channels: BTreeMap<IpAddr, ChannelId>,
    /// Where a handover awaits its acknowledgement, and until when.
    pub handover: Option<(ChannelId, Time)>,
}

impl Role {
    pub fn is_master(&self) -> bool {
        matches!(self, Self::Master(_))
    }

    pub fn is_master_channel(&self, channel: ChannelId) -> bool {
        matches!(self, Self::Attached(attachment) if attachment.channel == channel)
    }

    /// The mastership, if `channel` is the one by which `remote` is attached to it.
    pub fn serving(&mut self, remote: IpAddr, channel: ChannelId) -> Option<&mut Mastership> {
        match self {
            Self::Master(master) if master.channels.get(&remote) == Some(&channel) => Some(master),
            _ => None,
        }
    }
}

impl Subnet {
    pub(super) fn sm_info(&self) -> SmInfoRecord {
        self.agent.node.sm_info(match &self.role {
            Role::Master(_) => SmState::Master,
            _ if !self.replica.is_empty() => SmState::Standby,
            Role::Seeking(Search {
                takeover_at: Some(_),
                ..
            }) => SmState::Discovering,
            _ => SmState::NotActive,
        })
    }

    /// Tells the node at the other end of `channel` who is master.
    pub(super) fn answer_poll(&mut self, channel: ChannelId) {
        let Some(remote) = self.links.get(channel).map(|link| link.remote) else {
            return;
        };
        let answer = match &mut self.role {
            Role::Master(master) => master.directory.mastery(remote),
            _ => Some(Message::Redirect(self.redirection())),
        };
        if let Some(answer) = answer {
            self.send(channel, &answer);
        }
    }

    pub(super) fn redirection(&self) -> ClassPortInfo {
        let redirect = match &self.role {
            Role::Attached(attachment) => Some(attachment.master),
            _ => None,
        };
        let standing = self.sm_info().standing;
        ClassPortInfo { redirect, standing }
    }

    /// Answers those who have asked again, so that they need not wait a beat for the news.
    fn announce(&mut self) {
        for channel in self.links.select(|link| link.origin == Origin::Accepted) {
            self.answer_poll(channel);
        }
    }

    pub(super) fn on_poll(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        info: &SmInfoRecord,
    ) {
        let is_master = info.standing.state == SmState::Master;
        let is_outranked = self.is_outranked(remote, info);
        if let Some(master) = self.role.serving(remote, channel) {
            let mut seeds = info.others.clone();
            seeds.retain(|&seed| !master.directory.is_present(seed));
            self.contacts.meet(&seeds);
        }
        match &mut self.role {
            // It has restarted, or stepped down.
            Role::Attached(attachment) if attachment.master == remote && !is_master => {
                self.lose_master(now, now, self.timing.beat);
            }
            Role::Seeking(search) => {
                if let Some((_, alive_at)) =
                    search.former.as_mut().filter(|(host, _)| *host == remote)
                {
                    *alive_at = now;
                }
                if is_master {
                    self.contacts.add_lead(remote);
                }
            }
            // A master yields only over a channel of its own. If it cannot open one, it could not
            // attach either, and would soon be master again.
            Role::Master(_) if is_master && is_outranked => self.contacts.add_lead(remote),
            _ => {}
        }
        self.answer_poll(channel);
    }

    fn is_outranked(&self, remote: IpAddr, info: &SmInfoRecord) -> bool {
        Rank::new(info.standing.priority, remote) > self.agent.node.rank()
    }

    pub(super) fn on_mastery(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        info: SmInfoRecord,
    ) {
        self.contacts.set_failure(remote, None);
        if matches!(self.role, Role::Seeking(_)) {
            self.attach(now, channel, remote);
        }
        let is_outranked = self.is_outranked(remote, &info);
        match &mut self.role {
            Role::Attached(attachment) if attachment.channel == channel => {
                let standbys = info.standbys.into_iter().take(MAX_STANDBYS).collect();
                let old = mem::replace(&mut attachment.standbys, standbys);
                if self.agent.node.ports.len() > 1 {
                    // The next master may have to be reached when the primary network has failed.
                    for &new in attachment
                        .standbys
                        .iter()
                        .filter(|host| !old.contains(host))
                    {
                        self.agent.want_path(new);
                    }
                }
                if !attachment.standbys.contains(&self.agent.node.addr()) {
                    self.replica = Replica::default();
                }
                let line: Vec<_> = iter::once(remote)
                    .chain(attachment.standbys.clone())
                    .collect();
                self.contacts.remember(&line);
                self.contacts.meet(&info.others);
            }
            Role::Master(master) if master.handover.is_some_and(|(to, _)| to == channel) => {}
            Role::Master(master) if master.handover.is_none() && is_outranked => {
                self.hand_over(now, channel)
            }
            _ => self.end_probe(now, channel, remote),
        }
    }

    pub(super) fn on_redirect(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        info: ClassPortInfo,
    ) {
        let ClassPortInfo { redirect, standing } = info;
        let failure = redirect.map_or(Failure::Masterless, |_| Failure::NotMaster);
        self.contacts.set_failure(remote, Some(failure));
        if self.role.is_master_channel(channel) {
            self.lose_master(now, now, self.timing.beats(3));
        }
        if let Some(master) = redirect {
            self.contacts.add_lead(master);
        }
        let ours = (
            self.sm_info().standing.state.max(SmState::Discovering),
            self.agent.node.rank(),
        );
        let Role::Seeking(search) = &mut self.role else {
            return self.end_probe(now, channel, remote);
        };
        let takeover_at = search.takeover_at.get_or_insert_with(|| {
            search.since = now;
            now + self.timing.search()
        });
        // Leave it to a node with a better claim: one that has the table, or outranks this one, or
        // has yet to notice that its master, this node, has restarted. But not for ever.
        let goes_first = match redirect {
            Some(master) => master == self.agent.node.addr(),
            None => (standing.state, Rank::new(standing.priority, remote)) > ours,
        };
        if goes_first && now - search.since < 2 * self.timing.down_after() {
            *takeover_at = (now + self.timing.beats(2)).max(*takeover_at);
        }
    }

    fn end_probe(&mut self, now: Time, channel: ChannelId, remote: IpAddr) {
        self.hang_up(now, channel);
        self.contacts.rest(remote, now + self.timing.beats(2));
    }

    fn attach(&mut self, now: Time, channel: ChannelId, master: IpAddr) {
        if self.master_log.admits(now, "masters") {
            tracing::info!(%master, "attached to a master");
        }
        self.counters.attachments += 1;
        self.role = Role::Attached(Attachment {
            channel,
            master,
            standbys: Vec::new(),
        });
        for other in self.links.select(|link| link.origin == Origin::Dialled) {
            if other != channel {
                self.links.close(other);
            }
        }
        self.contacts.clear_leads();
        self.agent.attach();
        self.announce();
    }

    /// `patience` is how long the first standby gives the old master, or a new one, to answer.
    pub(super) fn lose_master(&mut self, now: Time, alive_at: Time, patience: Duration) {
        let Role::Attached(Attachment {
            channel,
            master,
            standbys,
        }) = &self.role
        else {
            return;
        };
        if self.master_log.admits(now, "masters") {
            tracing::info!(%master, "lost the master");
        }
        self.links.close(*channel);
        for &host in iter::once(master).chain(standbys) {
            self.contacts.add_lead(host);
        }
        let place = standbys
            .iter()
            .position(|&host| host == self.agent.node.addr());
        let wait = place.map_or(self.timing.search(), |place| {
            patience + self.timing.beats(place)
        });
        self.seek(now, wait, Some((*master, alive_at)));
    }

    fn seek(&mut self, now: Time, wait: Duration, former: Option<(IpAddr, Time)>) {
        self.agent.detach();
        self.masterless_since.get_or_insert(now);
        self.role = Role::Seeking(Search {
            since: now,
            takeover_at: Some(now + wait),
            former,
        });
    }

    /// Ends a search that has found no master.
    pub(super) fn take_over(&mut self, now: Time) {
        let table = mem::take(&mut self.replica).into_table(now);
        self.become_master(now, table);
    }

    fn become_master(&mut self, now: Time, table: Vec<Node>) {
        if self.master_log.admits(now, "masters") {
            tracing::info!(known_nodes = table.len(), "this node is now the master");
        }
        self.counters.takeovers += 1;
        let (mlids, seed) = (self.mlids.clone(), self.random.u64(..));
        let mut directory = Directory::new(now, &self.agent.node, table, self.timing, mlids, seed);
        if let Role::Seeking(Search {
            former: Some((host, alive_at)),
            ..
        }) = self.role
        {
            directory.set_heard(host, alive_at);
        }
        if !self.contacts.remembered().is_empty() {
            directory.await_strangers(now);
        }
        directory.beat(now);
        self.role = Role::Master(Box::new(Mastership {
            directory,
            channels: BTreeMap::new(),
            handover: None,
        }));
        self.replica = Replica::default();
        self.masterless_since.get_or_insert(now);
        self.agent.attach();
        self.announce();
    }

    /// The node table goes first, so that the new master knows whom to wait for before any comes.
    pub(super) fn hand_over(&mut self, now: Time, channel: ChannelId) {
        if let Role::Master(master) = &mut self.role {
            master.handover = Some((channel, now + self.timing.down_after()));
            let message = Message::Handover(master.directory.table(now));
            self.links
                .send_table(channel, &message.encode(self.agent.node.ports[0]));
        }
    }

    pub(super) fn on_handover(
        &mut self,
        now: Time,
        channel: ChannelId,
        origin: Origin,
        table: Vec<Node>,
    ) {
        match &mut self.role {
            Role::Attached(attachment) if attachment.channel == channel => {
                self.become_master(now, table)
            }
            Role::Master(master) if origin == Origin::Accepted => {
                master.directory.adopt(now, table)
            }
            _ => return self.answer_poll(channel),
        }
        self.send(channel, &Message::TookOver(self.sm_info()));
    }

    pub(super) fn on_took_over(
        &mut self,
        now: Time,
        channel: ChannelId,
        remote: IpAddr,
        origin: Origin,
    ) {
        let Role::Master(master) = &self.role else {
            return;
        };
        if master.handover.is_none_or(|(to, _)| to != channel) {
            return;
        }
        if self.master_log.admits(now, "masters") {
            tracing::info!(master = %remote, "handed over to a better master");
        }
        self.counters.handovers += 1;
        self.replica = Replica::new(now, master.directory.table(now));
        self.seek(now, self.timing.beats(3), None);
        if origin == Origin::Dialled {
            return self.attach(now, channel, remote);
        }
        self.contacts.add_lead(remote);
        let redirect = Message::Redirect(ClassPortInfo {
            redirect: Some(remote),
            ..self.redirection()
        });
        for channel in self.links.select(|link| link.origin == Origin::Accepted) {
            self.send(channel, &redirect);
        }
    }
}
