//! The subnet's timers and transmissions.

use std::net::IpAddr;

use rds_proto::mad::sa::SmInfoRecord;

use super::election::{Role, Search};
use super::greeting::Failure;
use super::limits::{MAX_STANDBYS, SEARCH_DIALS, SWEEP_DIALS};
use super::links::{Link, Origin};
use super::wire::Message;
use super::{Subnet, SubnetEvent};
use crate::{Hca, Time};

impl Subnet {
    /// Runs the timers and transmits. With nothing due it costs one comparison.
    ///
    /// The caller takes the events and stores what they say before the adapter's next flush, since
    /// what is sent here may acknowledge them.
    #[inline]
    pub fn turn(&mut self, now: Time, hca: &mut impl Hca) {
        if self.due_at.is_some_and(|due_at| due_at <= now) {
            self.work(now, hca);
        }
    }

    /// A time in the past if there is work or an event, and None for a node that is alone.
    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        match self.agent.events.is_empty() {
            true => self.due_at,
            false => Some(Time::ZERO),
        }
    }

    /// This process was paused until now, so silence so far is nobody's fault.
    pub fn resume(&mut self, now: Time) {
        let Some(beat_at) = self.beat_at else {
            return;
        };
        self.wake();
        self.beat_at = Some(now);
        self.links.forgive_silence(now);
        // After so long the others may have moved on, and what they sent before cannot be trusted.
        let is_long = now - beat_at >= self.timing.beats(4);
        if is_long {
            self.links.close_all();
        }
        match &mut self.role {
            Role::Master(master) if is_long => master.directory.await_everyone(now),
            Role::Master(master) => master.directory.forgive_silence(now),
            Role::Attached(_) if is_long => self.lose_master(now, now, self.timing.beats(3)),
            Role::Attached(_) => {}
            Role::Seeking(search) => {
                search.takeover_at = search
                    .takeover_at
                    .map(|at| at.max(now + self.timing.beats(2)));
            }
        }
    }

    /// The daemon stops, perhaps only to restart. Its names and memberships last until it is down.
    /// If it is master, its first standby takes over within a beat.
    pub fn stop(&mut self, now: Time, hca: &mut impl Hca) {
        self.links.close_all();
        self.links.transmit(now, hca, |_, _| None);
        self.agent.detach();
        self.role = Role::Seeking(Search {
            since: now,
            takeover_at: None,
            former: None,
        });
        self.masterless_since.get_or_insert(now);
        (self.is_stopped, self.beat_at, self.due_at) = (true, None, None);
    }

    pub(super) fn wake(&mut self) {
        self.due_at = (!self.is_stopped).then_some(Time::ZERO);
    }

    /// Also notices a pause that nobody has told of.
    pub(super) fn wake_at(&mut self, now: Time) {
        self.wake();
        if self
            .beat_at
            .is_some_and(|beat_at| now - beat_at >= self.timing.beats(2))
        {
            self.resume(now);
        }
    }

    fn work(&mut self, now: Time, hca: &mut impl Hca) {
        self.wake_at(now);
        if let Role::Attached(attachment) = &self.role
            && self.role_deadline().is_some_and(|at| at <= now)
        {
            let (channel, master) = (attachment.channel, attachment.master);
            self.note_failure(now, master, Failure::Silent);
            self.hang_up(now, channel);
        }
        if matches!(self.role, Role::Seeking(_)) && self.role_deadline().is_some_and(|at| at <= now)
        {
            self.take_over(now);
        }
        if self.beat_at.is_none_or(|beat_at| beat_at <= now) {
            self.beat(now, hca);
        }
        self.serve(now);
        if self.contacts.has_leads() {
            for host in self.contacts.take_leads(now) {
                self.dial(now, hca, host);
            }
        }
        self.transmit(now, hca);
        for ports in self.agent.learned_ports.drain(..) {
            hca.learn_ports(&ports);
        }
        let memory = self.memory();
        if self.told_memory.replace(memory) != Some(memory) {
            self.agent.events.push_back(SubnetEvent::MemoryChanged);
        }
        if self.is_alone() {
            self.beat_at = None;
        }
        self.due_at = self.beat_at.into_iter().chain(self.role_deadline()).min();
    }

    /// The one timer of each role that cannot wait for the next beat.
    fn role_deadline(&self) -> Option<Time> {
        match &self.role {
            Role::Seeking(search) => search.takeover_at,
            Role::Attached(attachment) => {
                Some(self.links.get(attachment.channel)?.heard_at + self.timing.down_after())
            }
            Role::Master(master) => master.directory.grace_ends_at(),
        }
    }

    fn is_alone(&self) -> bool {
        let has_others =
            matches!(&self.role, Role::Master(master) if master.directory.hosts().nth(1).is_some());
        !has_others
            && self.links.len() == 0
            && self.contacts.main().next().is_none()
            && !self.contacts.has_leads()
    }

    fn beat(&mut self, now: Time, hca: &mut impl Hca) {
        self.beat_at = Some(now + self.timing.beat);
        self.agent.beat();
        let is_swamped = self.agent.is_swamped();
        for channel in self.links.select(|link| {
            now - link.heard_at >= self.timing.down_after()
                || (is_swamped && link.origin == Origin::Dialled)
        }) {
            if let Some((link, fault)) = self.links.get(channel).zip(hca.key_hint(channel)) {
                self.note_failure(now, link.remote, Failure::Key(fault));
            }
            self.hang_up(now, channel);
        }
        // A node with a master dials nobody, so it leaves it to the master to look for its seeds.
        let others = self
            .contacts
            .some_seeds(SmInfoRecord::MAX_GIDS, &mut self.random);
        let poll = Message::Poll(SmInfoRecord {
            others,
            ..self.sm_info()
        });
        // A master that is behind would only fall further behind if it were asked again.
        let is_due = |link: &Link| {
            link.heard_at >= link.polled_at || now - link.polled_at >= self.timing.beats(3)
        };
        for channel in (self.links)
            .select(|link| link.origin == Origin::Dialled && link.is_established && is_due(link))
        {
            self.send(channel, &poll);
            if let Some(link) = self.links.get_mut(channel) {
                link.polled_at = now;
            }
        }
        if let Role::Master(master) = &mut self.role {
            master.directory.beat(now);
            let heir = master
                .directory
                .heir(now)
                .and_then(|heir| master.channels.get(&heir));
            match (master.handover, heir) {
                (Some((channel, deadline)), _) if deadline <= now => {
                    master.handover = None;
                    self.hang_up(now, channel);
                }
                (None, Some(&channel)) => self.hand_over(now, channel),
                _ => {}
            }
        }
        for host in self.hosts_to_dial(now) {
            self.dial(now, hca, host);
        }
    }

    /// A node without a master looks for one. A master looks for others among the hosts that it misses.
    fn hosts_to_dial(&self, now: Time) -> Vec<IpAddr> {
        let contacts = &self.contacts;
        let is_free = |&host: &IpAddr| self.links.with(host, Origin::Dialled).is_empty();
        match &self.role {
            Role::Attached(_) => Vec::new(),
            Role::Seeking(search) => {
                // Acquaintances are of use only if no standby has taken over.
                let is_late = now - search.since >= self.timing.beats(MAX_STANDBYS);
                let hosts = contacts
                    .main()
                    .chain(contacts.acquaintances().filter(|_| is_late));
                contacts.choose(now, hosts.filter(is_free), SEARCH_DIALS)
            }
            Role::Master(master) => {
                let hosts = contacts
                    .main()
                    .chain(contacts.acquaintances())
                    .chain(master.directory.hosts());
                let missing = hosts.filter(|&host| !master.directory.is_present(host));
                contacts.choose(now, missing.filter(is_free), SWEEP_DIALS)
            }
        }
    }

    /// A master's own node is a client like any other, but needs no channel.
    fn serve(&mut self, now: Time) {
        let me = self.agent.node.addr();
        while let Role::Master(master) = &mut self.role {
            while let Some(request) = self.agent.next_request() {
                master.directory.on_request(now, me, request);
            }
            master.directory.settle(now);
            match master.directory.next_message(now, me) {
                Some(Message::Reply(reply)) => self.on_reply(now, reply),
                Some(_) => {}
                None => break,
            }
        }
        let Role::Master(master) = &mut self.role else {
            return;
        };
        self.contacts.remember(master.directory.standbys());
        for host in master.directory.take_dismissed() {
            self.counters.dismissals += 1;
            master.directory.detach(host);
            if host == me {
                self.agent.attach();
            } else if let Some(channel) = master.channels.remove(&host) {
                self.links.close(channel);
            }
        }
        for host in master.directory.take_ready() {
            if let Some(&channel) = master.channels.get(&host) {
                self.links.wake(channel);
            }
        }
    }

    fn transmit(&mut self, now: Time, hca: &mut impl Hca) {
        if let Role::Attached(attachment) = &self.role {
            self.links.wake(attachment.channel);
        }
        let from = self.agent.node.ports[0];
        self.links.transmit(now, hca, |channel, remote| {
            let is_to_master = self.role.is_master_channel(channel);
            let message = match self.role.serving(remote, channel) {
                Some(master) => master.directory.next_message(now, remote)?,
                None if is_to_master => Message::Request(self.agent.next_request()?),
                None => return None,
            };
            Some(message.encode(from))
        });
    }
}
