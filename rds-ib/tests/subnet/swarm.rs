//! Seeded random histories. `RDS_SWARM_SEEDS=A..B` runs others.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;
use std::panic;
use std::rc::Rc;

use rds_ib::subnet::{Member, Notice, SubnetEvent};
use rds_proto::cluster::{Group, Mgid, Name};

use crate::cluster::{Cluster, addr, group, index, ms, name};

fn groups() -> [Group; 3] {
    ["red", "green", "ff15::b"].map(group)
}

fn names() -> [Name; 2] {
    ["locks", "log"].map(name)
}

/// Judges events as they happen. Every join has a port of its own.
#[derive(Default)]
struct Judge {
    /// Faults come one at a time and only kill, so every running node stays in touch.
    is_gentle: bool,
    /// Confirmed joins, and for each the followers that did not know of it then.
    joins: BTreeMap<Member, BTreeSet<usize>>,
    /// Those that thought they had the joiner's master. It must have cut them off.
    cut_off: BTreeSet<(usize, Mgid)>,
    ports: BTreeMap<(usize, Mgid, IpAddr), u16>,
    /// The hosts whose notices add up to a whole view, since they had one at the last calm.
    informed: BTreeSet<usize>,
    ever_down: BTreeSet<usize>,
}

impl Judge {
    fn observe(&mut self, cluster: &Cluster, host: usize, event: &SubnetEvent) {
        match *event {
            SubnetEvent::Joined(mgid) => self.on_joined(cluster, host, mgid),
            SubnetEvent::MemberAdded {
                mgid,
                member,
                fresh,
            } => {
                self.ports.insert((host, mgid, member.host), member.port);
                let was_late = self
                    .joins
                    .get(&member)
                    .is_some_and(|late| late.contains(&host));
                assert!(
                    !(fresh && was_late),
                    "{host} is told that {member:?} is fresh"
                );
            }
            SubnetEvent::MemberRemoved { mgid, host: member } => {
                let port = self.ports[&(host, mgid, member)];
                let membership = cluster[index(member)].state.memberships.get(&mgid);
                let stands =
                    membership.is_some_and(|&(_, its, confirmed)| confirmed && its == port);
                assert!(!stands, "{host} removes {member}, which has not left");
            }
            SubnetEvent::GroupResolved(mgid) => _ = self.cut_off.remove(&(host, mgid)),
            SubnetEvent::Subscribed => _ = self.informed.remove(&host),
            SubnetEvent::Notice(Notice::NodeDown(node)) if self.is_gentle => {
                assert!(
                    self.ever_down.contains(&index(node)),
                    "{host} is told that {node} is down"
                );
            }
            _ => {}
        }
    }

    fn on_joined(&mut self, cluster: &Cluster, host: usize, mgid: Mgid) {
        let member = Member {
            host: addr(host),
            port: cluster[host].state.memberships[&mgid].1,
        };
        if self.joins.contains_key(&member) {
            return;
        }
        let late = self.joins.entry(member).or_default();
        for (number, follower) in cluster.hosts.iter().enumerate() {
            let roster = follower
                .state
                .rosters
                .get(&mgid)
                .filter(|_| follower.resolved.contains(&mgid));
            if roster.is_none_or(|roster| roster.get(&member.host) == Some(&member.port)) {
                continue;
            }
            // One that is paused sends nothing, and may yet find the report in its socket.
            late.extend((!follower.is_paused).then_some(number));
            assert!(
                !(self.is_gentle && follower.is_running()),
                "{number} does not know of {member:?}"
            );
            if follower.master().is_some() && follower.master() == cluster[host].master() {
                self.cut_off.insert((number, mgid));
            }
        }
    }
}

struct Swarm {
    cluster: Cluster,
    judge: Rc<RefCell<Judge>>,
    random: fastrand::Rng,
    last_port: u16,
}

impl Swarm {
    fn new(seed: u64, is_gentle: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(3..=10);
        let mut cluster = Cluster::new(count, &[random.usize(..count), random.usize(..count)]);
        cluster.random = random.fork();
        (0..count).for_each(|host| cluster[host].config.priority = random.u8(..3));
        cluster.start_all();
        (0..count).for_each(|host| cluster[host].subscribe());
        cluster.run_for(ms(5_000));
        let judge = Rc::new(RefCell::new(Judge {
            is_gentle,
            ..Judge::default()
        }));
        let observer = judge.clone();
        cluster.observer = Some(Box::new(move |cluster, host, event| {
            observer.borrow_mut().observe(cluster, host, event);
        }));
        Self {
            cluster,
            judge,
            random,
            last_port: 0,
        }
    }

    /// Applications come and go for this long.
    fn work(&mut self, millis: u64) {
        let end = self.cluster.now + ms(millis);
        while self.cluster.now < end {
            self.act();
            let pause = self.random.choice([0, 1, 3, 1_000, 2_000]).unwrap();
            self.cluster
                .run_for((ms(pause) / 10).min(end - self.cluster.now));
        }
    }

    fn act(&mut self) {
        let number = self.random.usize(..self.cluster.hosts.len());
        let (group, name) = (
            self.random.choice(groups()).unwrap(),
            self.random.choice(names()).unwrap(),
        );
        let host = &mut self.cluster[number];
        self.last_port += 1;
        match self.random.u8(..10) {
            _ if !host.is_running() => {}
            0..3 => host.join(group, self.last_port),
            3..5 => host.leave(group),
            5..7 => host.follow(group),
            7 if self.random.bool() => {
                host.unfollow(group);
                self.judge
                    .borrow_mut()
                    .cut_off
                    .remove(&(number, group.mgid()));
            }
            7 => host.follow_name(name),
            8 => _ = host.register(name, self.last_port),
            _ => host.unregister(name),
        }
    }

    /// As often as not, a master.
    fn victim(&mut self) -> usize {
        let host = self.random.usize(..self.cluster.hosts.len());
        self.cluster[host]
            .master()
            .filter(|_| self.random.bool())
            .map_or(host, index)
    }

    fn end(&mut self, host: usize) {
        match self.cluster[host].is_running() && self.random.bool() {
            true => self.cluster.stop(host),
            false => self.cluster.kill(host),
        }
    }

    fn gentle_fault(&mut self) {
        let host = self.victim();
        self.end(host);
        let absence = self.random.u64(..3_000);
        if absence > 1_100 {
            self.judge.borrow_mut().ever_down.insert(host);
        }
        self.work(absence);
        self.cluster.start(host);
        self.work(3_000);
        self.judge.borrow_mut().ever_down.clear();
    }

    fn rough_fault(&mut self) {
        let (host, bits) = (self.victim(), self.random.u16(..));
        let is_alive = self.cluster[host].process.is_some();
        match self.random.u8(..9) {
            _ if self.cluster[host].is_paused && is_alive => self.cluster.resume(host),
            _ if !is_alive => self.cluster.start(host),
            0 | 1 => self.end(host),
            2 => self.cluster.start(host),
            3 => self.cluster.pause(host),
            4 | 5 => self.cluster.split(move |host| bits >> host & 1 == 0),
            6 => self
                .cluster
                .filter(move |from, to, _| to != host || bits >> from & 1 == 0),
            7 => self.cluster.heal(),
            _ => self.cluster.loss = self.random.choice([0.0, 0.05, 0.3]).unwrap(),
        }
        let span = self
            .random
            .choice([10, 500, 2_000, 4_000])
            .map(|most| self.random.u64(..most));
        self.work(span.unwrap());
    }

    /// Ends the faults, and demands one master, one view and exact rosters.
    fn calm(&mut self) {
        let cluster = &mut self.cluster;
        let hosts = 0..cluster.hosts.len();
        cluster.heal();
        cluster.loss = 0.0;
        for host in hosts.clone() {
            match cluster[host].process {
                None => cluster.start(host),
                Some(_) if cluster[host].is_paused => cluster.resume(host),
                Some(_) => {}
            }
        }
        cluster.run_for(ms(8_000));
        let best = hosts
            .clone()
            .max_by_key(|&host| (cluster[host].config.priority, Reverse(host)));
        let masters: Vec<_> = cluster
            .hosts
            .iter()
            .map(|host| host.master().map(index))
            .collect();
        assert_eq!(masters, vec![best; hosts.len()]);

        let (nodes, listed) = (cluster.nodes(0), cluster.groups(0));
        assert!(
            nodes
                .iter()
                .filter(|node| node.up)
                .map(|node| node.addr)
                .eq(hosts.clone().map(addr))
        );
        assert!(
            cluster
                .lids(0)
                .windows(2)
                .all(|pair| pair[1] == pair[0] + 1)
        );
        for host in hosts.clone() {
            assert_eq!(
                (&cluster.nodes(host), &cluster.groups(host)),
                (&nodes, &listed)
            );
        }
        let mut view: BTreeMap<_, _> = hosts.clone().map(|host| (addr(host), true)).collect();
        for group in groups() {
            let mgid = group.mgid();
            let membership = |host: usize| {
                let &(_, port, confirmed) = cluster[host].state.memberships.get(&mgid)?;
                assert!(confirmed);
                Some((addr(host), port))
            };
            let members: BTreeMap<_, _> = hosts.clone().filter_map(membership).collect();
            let info = listed.iter().filter(|info| info.group == group);
            assert!(info.flat_map(|info| &info.members).eq(members.keys()));
            for roster in cluster
                .hosts
                .iter()
                .filter_map(|host| host.state.rosters.get(&mgid))
            {
                assert_eq!(roster, &members);
            }
            view.insert(mgid.addr().ip(), !members.is_empty());
        }
        for name in names() {
            let mut holders = cluster
                .hosts
                .iter()
                .filter_map(|host| host.state.names.get(&name));
            let holder = holders.next().map(|&(at, _)| at);
            assert_eq!(holders.next(), None);
            assert!(
                cluster
                    .hosts
                    .iter()
                    .filter_map(|host| host.state.followed.get(&name))
                    .all(|&at| at == holder)
            );
        }

        let mut judge = self.judge.borrow_mut();
        assert_eq!(judge.cut_off, BTreeSet::new());
        for (number, host) in cluster.hosts.iter_mut().enumerate() {
            if !judge.informed.insert(number) {
                assert_eq!(host.noticed, view, "the notices of {number}");
            }
            host.noticed = view.clone();
            let is_member = |member| {
                host.state
                    .rosters
                    .values()
                    .any(|roster| roster.contains_key(member))
            };
            assert!(!host.down_members.iter().any(is_member));
        }
    }
}

fn run(default: Range<u64>, is_gentle: bool) {
    let seeds = std::env::var("RDS_SWARM_SEEDS").map_or(default, |text| {
        let (first, end) = text.split_once("..").unwrap();
        first.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |&seed: &u64| {
        let history = panic::catch_unwind(|| {
            let mut swarm = Swarm::new(seed, is_gentle);
            swarm.calm();
            for _ in 0..3 {
                match is_gentle {
                    true => (0..3).for_each(|_| swarm.gentle_fault()),
                    false => (0..12).for_each(|_| swarm.rough_fault()),
                }
                swarm.calm();
            }
        });
        history
            .inspect_err(|_| eprintln!("that was seed {seed}"))
            .is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} fail: replay seed N with RDS_SWARM_SEEDS=N..N+1"
    );
}

#[test]
fn through_single_crashes_every_follower_knows_of_every_join() {
    run(0..40, true);
}

#[test]
fn any_faults_end_in_one_master_one_view_and_exact_rosters() {
    run(0..100, false);
}
