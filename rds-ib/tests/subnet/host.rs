//! One host: an adapter, a subnet, and as much of a daemon as keeps track of what they say.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rds_ib::subnet::{Member, Memory, Notice, ServiceAddr, Subnet, SubnetConfig, SubnetEvent};
use rds_ib::{Event, Hca, MemoryLink, SoftHca, Time};
use rds_proto::cluster::{Group, Mgid, Name};

pub const PORT: u16 = 16385;

pub struct Process {
    pub hca: SoftHca<MemoryLink>,
    pub subnet: Subnet,
}

/// What a daemon stores, and so still has after a restart. Each flag says "confirmed".
#[derive(Default)]
pub struct State {
    pub memory: Option<Memory>,
    pub names: BTreeMap<Name, (ServiceAddr, bool)>,
    pub memberships: BTreeMap<Mgid, (Group, u16, bool)>,
    pub followed: BTreeMap<Name, Option<ServiceAddr>>,
    pub rosters: BTreeMap<Mgid, BTreeMap<IpAddr, u16>>,
    pub subscribed: bool,
}

pub struct Host {
    pub config: SubnetConfig,
    pub seeds: Vec<IpAddr>,
    pub process: Option<Process>,
    pub is_paused: bool,
    pub state: State,
    /// All but `MemoryChanged` and `MemberUp`.
    pub events: Vec<SubnetEvent>,
    /// The groups whose rosters this process has had whole.
    pub resolved: BTreeSet<Mgid>,
    pub down_members: BTreeSet<IpAddr>,
    /// The last notice about each node and group since this process subscribed.
    pub noticed: BTreeMap<IpAddr, bool>,
    pub packets_received: u64,
}

impl Host {
    pub fn new(addr: IpAddr, seeds: Vec<IpAddr>) -> Self {
        let mut config = SubnetConfig::new(vec![addr], 0);
        config.description = format!("host at {addr}");
        Self {
            config,
            seeds,
            process: None,
            is_paused: false,
            state: State::default(),
            events: Vec::new(),
            resolved: BTreeSet::new(),
            down_members: BTreeSet::new(),
            noticed: BTreeMap::new(),
            packets_received: 0,
        }
    }

    pub fn addr(&self) -> IpAddr {
        self.config.ports[0]
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some() && !self.is_paused
    }

    pub fn subnet(&self) -> &Subnet {
        &self.process.as_ref().unwrap().subnet
    }

    pub fn subnet_mut(&mut self) -> &mut Subnet {
        &mut self.process.as_mut().unwrap().subnet
    }

    pub fn master(&self) -> Option<IpAddr> {
        self.process.as_ref()?.subnet.master()
    }

    pub fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        let mut look = |name: &str, value| found = found.or((name == wanted).then_some(value));
        self.subnet().counters(&mut look);
        self.subnet().gauges(&mut look);
        found.unwrap()
    }

    pub fn start(&mut self, now: Time, seed: u64) {
        let locals: Vec<_> = self
            .config
            .ports
            .iter()
            .map(|&port| SocketAddr::new(port, PORT))
            .collect();
        let mut hca = SoftHca::with_ports(MemoryLink::with_ports(&locals, 1500), &locals, seed);
        let joins = !self.seeds.is_empty();
        let config = SubnetConfig {
            joins,
            seed,
            ..self.config.clone()
        };
        let mut subnet = Subnet::new(config, self.state.memory, now, &mut hca);
        subnet.set_seeds(now, &self.seeds);
        for (&name, &(at, held)) in &self.state.names {
            subnet.register_service(name, at, held);
        }
        for &(group, port, held) in self.state.memberships.values() {
            subnet.join_group(group, port, held);
        }
        for &name in self.state.followed.keys() {
            subnet.follow_service(name);
        }
        for (&mgid, roster) in &self.state.rosters {
            let known: Vec<_> = roster
                .iter()
                .map(|(&host, &port)| Member { host, port })
                .collect();
            subnet.follow_group(mgid, &known);
        }
        subnet.subscribe(self.state.subscribed);
        self.resolved.clear();
        self.down_members.clear();
        self.is_paused = false;
        self.process = Some(Process { hca, subnet });
    }

    pub fn register(&mut self, name: Name, port: u16) -> ServiceAddr {
        let (addr, id) = (SocketAddr::new(self.addr(), port), port.into());
        let at = ServiceAddr { addr, id };
        self.state.names.insert(name, (at, false));
        self.subnet_mut().register_service(name, at, false);
        at
    }

    pub fn unregister(&mut self, name: Name) {
        self.state.names.remove(&name);
        self.subnet_mut().unregister_service(name);
    }

    pub fn follow_name(&mut self, name: Name) {
        self.state.followed.entry(name).or_default();
        self.subnet_mut().follow_service(name);
    }

    pub fn join(&mut self, group: Group, port: u16) {
        self.state
            .memberships
            .insert(group.mgid(), (group, port, false));
        self.subnet_mut().join_group(group, port, false);
    }

    pub fn leave(&mut self, group: Group) {
        self.state.memberships.remove(&group.mgid());
        self.subnet_mut().leave_group(group.mgid());
    }

    pub fn follow(&mut self, group: Group) {
        self.state.rosters.entry(group.mgid()).or_default();
        self.subnet_mut().follow_group(group.mgid(), &[]);
    }

    pub fn unfollow(&mut self, group: Group) {
        self.state.rosters.remove(&group.mgid());
        self.resolved.remove(&group.mgid());
        self.subnet_mut().unfollow_group(group.mgid());
    }

    pub fn subscribe(&mut self) {
        self.state.subscribed = true;
        self.subnet_mut().subscribe(true);
    }

    pub fn has_joined(&self, group: Group) -> bool {
        self.state
            .memberships
            .get(&group.mgid())
            .is_some_and(|it| it.2)
    }

    pub fn roster(&self, group: Group) -> Vec<IpAddr> {
        self.state.rosters[&group.mgid()].keys().copied().collect()
    }

    pub fn take_events(&mut self) -> Vec<SubnetEvent> {
        std::mem::take(&mut self.events)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let Process { hca, subnet } = self.process.as_ref().filter(|_| !self.is_paused)?;
        hca.next_deadline()
            .into_iter()
            .chain(subnet.next_deadline())
            .min()
    }

    pub fn turn(&mut self, now: Time) {
        let Process { hca, subnet } = self.process.as_mut().unwrap();
        hca.poll(now);
        while let Some(event) = hca.next_event(now) {
            match event {
                Event::Request {
                    channel,
                    remote,
                    private_data,
                    ..
                } => {
                    subnet.on_request(now, hca, channel, remote, &private_data);
                }
                Event::Established(channel) => subnet.on_established(now, channel),
                Event::Message(channel, message) => subnet.on_message(now, channel, message),
                Event::Writable(channel) => subnet.on_writable(channel),
                Event::Acknowledged(..) | Event::Replied(..) => unreachable!("no peer is a kernel"),
                Event::Closed(channel, reason) => subnet.on_closed(now, channel, reason),
                other => panic!("{other:?}"),
            }
        }
        subnet.turn(now, hca);
        hca.flush(now);

        while let Some(event) = self.subnet_mut().next_event() {
            self.on_event(event);
        }
    }

    /// Fails on an event that is no news, or is about something that was not asked for.
    fn on_event(&mut self, event: SubnetEvent) {
        let state = &mut self.state;
        match event {
            SubnetEvent::MemoryChanged => return self.state.memory = Some(self.subnet().memory()),
            SubnetEvent::MemberUp { host } => {
                self.down_members.remove(&host);
                return;
            }
            SubnetEvent::MemberDown { host } => _ = self.down_members.insert(host),
            SubnetEvent::ServiceRegistered(name) => state.names.get_mut(&name).unwrap().1 = true,
            SubnetEvent::ServiceLost { name, .. } | SubnetEvent::ServiceRefused(name) => {
                state.names.remove(&name).unwrap();
            }
            SubnetEvent::ServiceResolved { name, at } => {
                *state.followed.get_mut(&name).unwrap() = at
            }
            SubnetEvent::Joined(mgid) => state.memberships.get_mut(&mgid).unwrap().2 = true,
            SubnetEvent::JoinRefused(mgid) => assert!(!state.memberships.remove(&mgid).unwrap().2),
            SubnetEvent::MemberAdded { mgid, member, .. } => {
                let old = state
                    .rosters
                    .get_mut(&mgid)
                    .unwrap()
                    .insert(member.host, member.port);
                assert_ne!(old, Some(member.port));
            }
            SubnetEvent::MemberRemoved { mgid, host } => {
                state.rosters.get_mut(&mgid).unwrap().remove(&host).unwrap();
            }
            SubnetEvent::GroupResolved(mgid) => _ = self.resolved.insert(mgid),
            SubnetEvent::Subscribed => self.noticed.clear(),
            SubnetEvent::Notice(notice) => {
                let (subject, exists) = match notice {
                    Notice::NodeUp(host) => (host, true),
                    Notice::NodeDown(host) => (host, false),
                    Notice::GroupCreated(group) => (group.mgid().addr().ip(), true),
                    Notice::GroupDeleted(group) => (group.mgid().addr().ip(), false),
                };
                assert_ne!(
                    self.noticed.insert(subject, exists),
                    Some(exists),
                    "{notice:?} twice"
                );
            }
            SubnetEvent::Answer(..) => {}
        }
        self.events.push(event);
    }
}
