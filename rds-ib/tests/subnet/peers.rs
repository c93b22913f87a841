//! A peer that speaks in raw MADs: what it is answered, and that it can harm only itself.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rds_ib::subnet::limits::{MAX_NODE_SERVICES, MAX_NODES};
use rds_ib::subnet::{Notice, SERVICE, SubnetEvent};
use rds_ib::{ChannelId, CloseReason, Endpoint, Event, Hca, MemoryLink, SoftHca};
use rds_proto::mad::sa::{
    Assembler, ClassPortInfo, JoinState, MemberRecord, Method, NodeRecord, PathRecord, Record,
    SaMessage, ServiceRecord, SmInfoRecord, SmState, Standing, Status,
};

use crate::cluster::{Cluster, addr, group, index, ms, name};
use crate::host::PORT;

/// No host of a cluster has this number.
const PEER: usize = 200;
const STANDING: Standing = Standing {
    priority: 0,
    state: SmState::NotActive,
};

// Attribute modifiers
const HANDOVER: u32 = 1;
const FOLLOW: u32 = 0x12;
const COMPLETE: u32 = 0x13;

struct Peer {
    hca: SoftHca<MemoryLink>,
    channel: ChannelId,
    unsent: VecDeque<Vec<u8>>,
    assembler: Assembler,
    received: Vec<SaMessage>,
    closed: Option<CloseReason>,
}

impl Peer {
    fn dial(cluster: &mut Cluster, host: usize) -> Self {
        Self::dial_as(cluster, host, 1)
    }

    fn dial_as(cluster: &mut Cluster, host: usize, version: u8) -> Self {
        let local = SocketAddr::new(addr(PEER), PORT);
        let mut hca = SoftHca::new(MemoryLink::new(local, 1500), local, cluster.random.u64(..));
        let mut endpoint = Endpoint {
            service: SERVICE,
            private_data: [0; 56],
        };
        endpoint.private_data[0] = version;
        let path = hca.resolve_path(cluster.now, addr(host)).unwrap();
        let mut peer = Self {
            channel: hca.connect(cluster.now, &endpoint, &path).unwrap(),
            hca,
            unsent: VecDeque::new(),
            assembler: Assembler::new(usize::MAX),
            received: Vec::new(),
            closed: None,
        };
        peer.run(cluster, 5);
        peer
    }

    fn attached(cluster: &mut Cluster) -> Self {
        let mut peer = Self::dial(cluster, 0);
        peer.send(SaMessage::table(Method::SET, [node_record(PEER)]));
        peer.ask(
            cluster,
            SaMessage::blank(Method::SET, NodeRecord::ATTRIBUTE).with_modifier(COMPLETE),
        );
        peer
    }

    fn send(&mut self, message: SaMessage) {
        self.unsent.extend(message.mads().map(Vec::from));
    }

    /// The last answer.
    fn ask(&mut self, cluster: &mut Cluster, message: SaMessage) -> SaMessage {
        self.send(message);
        self.run(cluster, 5);
        self.received.drain(..).next_back().unwrap()
    }

    fn run(&mut self, cluster: &mut Cluster, millis: usize) {
        for _ in 0..millis {
            let now = cluster.now;
            for packet in cluster
                .strays
                .drain(..)
                .filter(|packet| index(packet.to.ip()) == PEER)
            {
                self.hca.link_mut().deliver(packet);
            }
            self.hca.poll(now);
            while let Some(event) = self.hca.next_event(now) {
                match event {
                    Event::Message(_, bytes) => {
                        let mads = bytes.as_chunks().0.iter();
                        self.received
                            .extend(mads.filter_map(|mad| self.assembler.push(mad).unwrap()));
                    }
                    Event::Closed(_, reason) => self.closed = Some(reason),
                    _ => {}
                }
            }
            self.hca.send(now, self.channel, &mut |buffer| {
                let bytes = self.unsent.pop_front().unwrap_or_default();
                buffer[..bytes.len()].copy_from_slice(&bytes);
                bytes.len()
            });
            self.hca.flush(now);
            while let Some(packet) = self.hca.link_mut().take_sent() {
                cluster.carry(packet);
            }
            cluster.run_for(ms(1));
        }
    }
}

fn node_record(host: usize) -> NodeRecord {
    NodeRecord {
        lid: 0,
        port_count: 1,
        node_guid: 0,
        port_guid: 0,
        port_number: 1,
        description: String::new(),
        gid: addr(host),
        standing: STANDING,
        down_seconds: None,
    }
}

fn poll() -> SaMessage {
    let (standbys, others) = (Vec::new(), Vec::new());
    SaMessage::one(
        Method::GET,
        &SmInfoRecord {
            lid: 0,
            guid: 0,
            standing: STANDING,
            standbys,
            others,
        },
    )
}

fn registration(text: &str) -> SaMessage {
    let holder = Some((SocketAddr::new(addr(PEER), 1), 1));
    SaMessage::one(
        Method::SET,
        &ServiceRecord {
            name: name(text),
            holder,
        },
    )
    .with_mask(ServiceRecord::MASK_WHOLE)
}

fn follow(text: &str) -> SaMessage {
    let record = MemberRecord::new(group(text), addr(PEER), JoinState::SendOnlyNonMember);
    SaMessage::table(Method::SET, [record])
        .with_mask(MemberRecord::MASK_JOIN)
        .with_modifier(FOLLOW)
}

/// The cluster of `Cluster::formed(3)` has kept its master, and that still serves.
#[track_caller]
fn assert_unharmed(cluster: &mut Cluster) {
    assert_eq!(
        (
            cluster.total("subnet_takeovers"),
            cluster.total("subnet_attachments")
        ),
        (1, 2)
    );
    let name = name("afterwards");
    cluster[1].register(name, 1);
    cluster.run_for(ms(5));
    assert_eq!(
        cluster[1].events.last(),
        Some(&SubnetEvent::ServiceRegistered(name))
    );
}

#[test]
fn a_standby_redirects_a_query_to_the_master() {
    let mut cluster = Cluster::formed(3);
    let query = SaMessage::blank(Method::GET_TABLE, NodeRecord::ATTRIBUTE).with_transaction(77);
    let answer = Peer::dial(&mut cluster, 1).ask(&mut cluster, query);
    assert_eq!((answer.status, answer.attribute), (Status(0x0002), 0x0001));
    assert_eq!(
        (answer.method, answer.transaction),
        (Method::GET_TABLE_RESPONSE, 77)
    );
    let info: ClassPortInfo = answer.record().unwrap();
    assert_eq!(
        (info.redirect, info.standing.state),
        (Some(addr(0)), SmState::Standby)
    );
}

#[test]
fn requests_that_cannot_be_met_get_infinibands_statuses() {
    let mut cluster = Cluster::formed(3);
    cluster[1].register(name("taken"), 1);
    let mut peer = Peer::attached(&mut cluster);
    let join = MemberRecord::new(group("cache"), addr(PEER), JoinState::FullMember);
    let lookup = ServiceRecord {
        name: name("unknown"),
        holder: None,
    };
    let cases = [
        (SaMessage::blank(Method::GET, 0x20), 0x000c),
        (
            SaMessage::blank(Method::GET_TABLE, PathRecord::ATTRIBUTE),
            0x0600,
        ),
        (
            SaMessage::one(Method::SET, &join).with_mask(MemberRecord::MASK_JOIN),
            0x0600,
        ),
        (
            SaMessage::blank(Method::SET, MemberRecord::ATTRIBUTE).with_mask(u64::MAX),
            0x0200,
        ),
        (
            SaMessage::one(Method::GET, &lookup)
                .with_mask(ServiceRecord::MASK_NAME)
                .with_modifier(FOLLOW),
            0x0300,
        ),
        (registration("taken"), 0x0700),
        (registration("free"), 0),
    ];
    for (transaction, (request, status)) in (1..).zip(cases) {
        let answer = peer.ask(&mut cluster, request.with_transaction(transaction));
        assert_eq!(
            (answer.transaction, answer.status),
            (transaction, Status(status))
        );
    }
}

#[test]
fn another_version_is_rejected_with_ours() {
    let mut cluster = Cluster::formed(3);
    let peer = Peer::dial_as(&mut cluster, 0, 2);
    assert!(matches!(peer.closed, Some(CloseReason::Rejected(data)) if data[0] == 1));
    assert_eq!(cluster[0].counter("subnet_other_version"), 1);
}

#[test]
fn a_peer_cannot_speak_for_another() {
    let mut cluster = Cluster::formed(3);
    let at = cluster[2].register(name("locks"), 1);
    cluster[1].follow_name(name("locks"));
    let mut peer = Peer::attached(&mut cluster);
    let record = ServiceRecord {
        name: name("locks"),
        holder: Some((at.addr, at.id)),
    };
    peer.send(SaMessage::one(Method::DELETE, &record).with_mask(ServiceRecord::MASK_WHOLE));
    peer.send(SaMessage::table(Method::SET, [node_record(2)]));
    peer.run(&mut cluster, 10);
    assert_eq!(peer.closed, Some(CloseReason::Disconnected));
    assert_eq!(cluster[1].state.followed[&name("locks")], Some(at));
    assert_unharmed(&mut cluster);
}

#[test]
fn mangled_mads_harm_only_their_sender() {
    let mut cluster = Cluster::formed(3);
    let mut random = fastrand::Rng::with_seed(1);
    let join = MemberRecord::new(group("cache"), addr(PEER), JoinState::FullMember);
    let samples = [
        poll(),
        registration("locks"),
        follow("cache"),
        SaMessage::one(Method::SET, &join).with_mask(MemberRecord::MASK_CREATE),
        SaMessage::table(Method::SET, [node_record(PEER)]),
        SaMessage::one(Method::GET_TABLE, &node_record(1)).with_mask(NodeRecord::MASK_PORT_GUID),
        SaMessage::table(Method::REPORT, [node_record(1), node_record(2)]),
    ];
    for round in 0..400 {
        let mut peer = match round % 4 {
            0 => Peer::dial(&mut cluster, 1),
            _ => Peer::attached(&mut cluster),
        };
        for _ in 0..20 {
            for mut mad in random.choice(&samples).unwrap().mads().map(Vec::from) {
                // Not a node's priority, with which it would rightly be made master.
                mad[random.usize(..184)] = random.u8(..);
                mad[random.usize(1..72)] ^= 1 << random.u8(..8);
                mad.truncate(random.usize(1..20_000));
                peer.unsent.push_back(mad);
            }
        }
        peer.run(&mut cluster, 5);
    }
    assert!(cluster[0].counter("subnet_protocol_errors") > 400);
    assert!(cluster[0].counter("subnet_channels") <= 2 + 4);
    cluster.run_for(ms(3_000));
    assert_unharmed(&mut cluster);
}

#[test]
fn a_peer_that_registers_without_end_is_hung_up_on() {
    let mut cluster = Cluster::formed(3);
    let mut peer = Peer::attached(&mut cluster);
    (0..4 * MAX_NODE_SERVICES)
        .for_each(|number| peer.send(registration(&format!("name-{number}"))));
    peer.run(&mut cluster, 1_000);
    assert_eq!(peer.closed, Some(CloseReason::Disconnected));
    assert!((MAX_NODE_SERVICES..=2 * MAX_NODE_SERVICES).contains(&peer.received.len()));
    assert_unharmed(&mut cluster);
}

#[test]
fn a_follower_that_polls_and_never_acknowledges_is_cut_off() {
    let (mut cluster, group) = (Cluster::formed(3), group("cache"));
    let mut peer = Peer::attached(&mut cluster);
    peer.ask(&mut cluster, follow("cache"));
    cluster[2].subscribe();
    cluster[1].join(group, 7);
    for beat in 1..=8 {
        peer.send(poll());
        peer.run(&mut cluster, 240);
        assert!(beat > 6 || !cluster[1].has_joined(group));
    }
    assert!(cluster[1].has_joined(group));
    assert_eq!(peer.closed, Some(CloseReason::Disconnected));
    assert!(
        cluster[2]
            .events
            .contains(&SubnetEvent::Notice(Notice::NodeDown(addr(PEER))))
    );
    assert_unharmed(&mut cluster);
}

#[test]
fn a_flood_of_questions_builds_no_queue_of_answers() {
    let mut cluster = Cluster::formed(3);
    let mut peer = Peer::attached(&mut cluster);
    for _ in 0..5_000 {
        peer.send(poll());
        peer.send(SaMessage::blank(Method::GET_TABLE, NodeRecord::ATTRIBUTE));
    }
    peer.run(&mut cluster, 1_200);
    assert!(peer.unsent.is_empty());
    let answers = peer.received.len();
    assert!((16..3_000).contains(&answers), "{answers}");
    assert_unharmed(&mut cluster);
}

#[test]
fn tables_of_phantom_nodes_neither_silence_the_master_nor_keep_a_real_node_out() {
    let mut cluster = Cluster::new(4, &[0]);
    (0..3).for_each(|host| cluster.start(host));
    cluster.run_for(ms(2_000));
    let mut peer = Peer::dial(&mut cluster, 0);
    let phantoms = |count| {
        SaMessage::table(Method::SET, (1_000..).take(count).map(node_record))
            .with_modifier(HANDOVER)
    };
    peer.send(phantoms(MAX_NODES));
    peer.run(&mut cluster, 500);
    cluster.start(3);
    for _ in 0..10 {
        peer.send(phantoms(1));
        peer.run(&mut cluster, 240);
    }
    assert!(cluster.serves(0, 0..4));
    let nodes = cluster.nodes(3);
    assert_eq!(nodes.len(), MAX_NODES);
    assert!(nodes[..4].iter().all(|node| node.up));
}
