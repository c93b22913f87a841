//! The daemon's state as Prometheus metrics. Their names and labels are a promise.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use rds_ib::KeyId;
use rds_proto::local::{Counter, Info, SessionInfo, SessionState, SocketInfo, UserInfo};

use crate::counters::meaning;

const MICROS_PER_SECOND: f64 = 1e6;

type Labels = Vec<(&'static str, String)>;

/// A metric that each row of a table may have: its name, its help, its type, and its value.
type Column<Row> = (
    &'static str,
    &'static str,
    MetricType,
    fn(&Row) -> Option<f64>,
);

/// A state's name, and whether a row is in it.
type State<Row> = (&'static str, fn(&Row) -> bool);

const fn gauge<Row>(
    name: &'static str,
    help: &'static str,
    value: fn(&Row) -> Option<f64>,
) -> Column<Row> {
    (name, help, MetricType::Gauge, value)
}

const fn counter<Row>(
    name: &'static str,
    help: &'static str,
    value: fn(&Row) -> Option<f64>,
) -> Column<Row> {
    (name, help, MetricType::Counter, value)
}

fn of(number: impl Into<u64>) -> Option<f64> {
    Some(number.into() as f64)
}

#[rustfmt::skip]
const NODE: &[Column<Info>] = &[
    gauge("uptime_seconds", "Time since this process started", |it| of(it.uptime_seconds)),
    gauge("has_master", "Whether a master serves this node", |it| of(it.master.is_some())),
    gauge("missing_seeds", "Hosts to join that are not in this node's cluster", |it| of(it.missing_seeds.len() as u64)),
    gauge("store_used_bytes", "What queued datagrams take", |it| of(it.store_used_bytes)),
    gauge("store_capacity_bytes", "What they may take", |it| of(it.store_capacity_bytes)),
    gauge("udp_receive_buffer_bytes", "What the kernel has granted", |it| of(it.buffers?.receive_bytes)),
    gauge("udp_send_buffer_bytes", "What the kernel has granted", |it| of(it.buffers?.send_bytes)),
    gauge("sockets_send_queue_bytes", "Sent and not yet delivered", |it| of(it.sockets.iter().map(|it| it.send_queue_bytes).sum::<u64>())),
    gauge("sockets_receive_queue_bytes", "Delivered and not yet read", |it| of(it.sockets.iter().map(|it| it.receive_queue_bytes).sum::<u64>())),
];

#[rustfmt::skip]
const PEER: &[Column<SessionInfo>] = &[
    gauge("peer_up", "Whether the session is connected", |it| of(it.state == SessionState::Up)),
    gauge("peer_queued_bytes", "What waits to be acknowledged by the peer", |it| of(it.queued_bytes)),
    gauge("peer_round_trip_seconds", "The smoothed round trip", |it| (it.mtu > 0).then(|| it.round_trip_us as f64 / MICROS_PER_SECOND)),
    gauge("peer_mtu_bytes", "The largest IP packet in use", |it| of(it.mtu).filter(|_| it.mtu > 0)),
    gauge("peer_window_bytes", "The congestion window", |it| of(it.window_bytes).filter(|_| it.mtu > 0)),
    counter("peer_sent_bytes", "Sent to the peer", |it| of(it.sent_bytes)),
    counter("peer_received_bytes", "Received from the peer", |it| of(it.received_bytes)),
    counter("peer_retransmissions", "Packets sent again on the present connection", |it| of(it.retransmissions)),
    counter("peer_connections", "Times that the session has come up", |it| of(it.connections)),
];

#[rustfmt::skip]
const USER: &[Column<UserInfo>] = &[
    gauge("user_sockets", "The user's sockets and connections", |it| of(it.sockets)),
    gauge("user_socket_quota", "How many it may have", |it| of(it.socket_quota?)),
    gauge("user_memory_bytes", "The memory that the user holds", |it| of(it.memory_bytes)),
    gauge("user_memory_quota_bytes", "How much it may hold", |it| of(it.memory_quota_bytes?)),
    gauge("user_waiting", "Whether a quota holds a socket of the user's back", |it| of(it.waiting)),
];

pub fn render(info: Info) -> String {
    let mut registry = Registry::with_prefix("rds");
    registry.register_collector(Box::new(Snapshot(info)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a string takes any write");
    text
}

#[derive(Debug)]
struct Snapshot(Info);

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn add(
        &mut self,
        (name, help, kind): (&str, &str, MetricType),
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples.into_iter().try_for_each(|(labels, value)| {
            let mut sample = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => sample.encode_counter::<NoLabelSet, _, f64>(&value, None),
                _ => sample.encode_gauge(&value),
            }
        })
    }

    fn add_table<Row>(
        &mut self,
        columns: &[Column<Row>],
        rows: &[Row],
        labels: fn(&Row) -> Labels,
    ) -> fmt::Result {
        columns.iter().try_for_each(|&(name, help, kind, value)| {
            let samples = rows
                .iter()
                .filter_map(|row| Some((labels(row), value(row)?)));
            self.add((name, help, kind), samples)
        })
    }

    /// How many of `rows` are in each state.
    fn add_census<Row>(
        &mut self,
        (name, help): (&str, &str),
        rows: &[Row],
        states: &[State<Row>],
    ) -> fmt::Result {
        let samples = states.iter().map(|&(state, is_in)| {
            let count = rows.iter().filter(|row| is_in(row)).count();
            (vec![("state", state.into())], count as f64)
        });
        self.add((name, help, MetricType::Gauge), samples)
    }

    /// The drops are one family, and every other counter is its own.
    fn add_counters(&mut self, counters: &[Counter]) -> fmt::Result {
        let drops = counters.iter().filter_map(|counter| {
            let (carrier, reason) = drop_reason(&counter.name)?;
            let labels = vec![("carrier", carrier.into()), ("reason", reason.into())];
            Some((labels, counter.value as f64))
        });
        let help = "Packets that arrived and were dropped";
        self.add(("packets_dropped", help, MetricType::Counter), drops)?;

        for counter in (counters.iter()).filter(|counter| drop_reason(&counter.name).is_none()) {
            let (name, value) = match counter.name.strip_suffix("_us") {
                Some(stem) => (
                    format!("{stem}_seconds"),
                    counter.value as f64 / MICROS_PER_SECOND,
                ),
                None => (counter.name.clone(), counter.value as f64),
            };
            let help = meaning(&counter.name).unwrap_or(&counter.name);
            let kind = [MetricType::Counter, MetricType::Gauge][usize::from(counter.is_gauge)];
            self.add((&name, help, kind), [(Labels::new(), value)])?;
        }
        Ok(())
    }
}

fn drop_reason(counter: &str) -> Option<(&str, &str)> {
    let udp = counter.strip_prefix("dropped_").map(|why| ("udp", why));
    udp.or_else(|| Some(("roce", counter.strip_prefix("roce_dropped_")?)))
}

impl Collector for Snapshot {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (info, mut families) = (&self.0, Families(encoder));
        let identity = vec![
            ("version", info.version.clone()),
            ("addr", info.addr.ip().to_string()),
            ("cluster", info.cluster.clone().unwrap_or_default()),
        ];
        let name = ("node_info", "Always 1", MetricType::Gauge);
        families.add(name, [(identity, 1.0)])?;
        let keys = info.keys.iter().enumerate().map(|(place, &key)| {
            let labels = vec![("fingerprint", KeyId(key).to_string())];
            (labels, f64::from(place == 0))
        });
        let help = "For each cluster key, whether it is the preferred one";
        families.add(("key_preferred", help, MetricType::Gauge), keys)?;
        families.add_table(NODE, std::slice::from_ref(info), |_| Labels::new())?;

        families.add_census::<SocketInfo>(
            ("sockets", "Sockets, by state"),
            &info.sockets,
            &[
                ("open", |it| !it.lingering && !it.congested),
                ("congested", |it| it.congested),
                ("lingering", |it| it.lingering),
            ],
        )?;
        // Only these have a series each: ports come and go.
        let congested = (info.sockets.iter().filter(|it| it.congested)).map(|it| {
            let labels = vec![("port", it.port.to_string()), ("uid", it.uid.to_string())];
            (labels, it.receive_queue_bytes as f64)
        });
        let help = "What a port that holds its senders back has yet to read";
        families.add(
            ("congested_port_unread_bytes", help, MetricType::Gauge),
            congested,
        )?;

        families.add_census::<SessionInfo>(
            ("sessions", "Sessions, by state"),
            &info.sessions,
            &[
                ("idle", |it| it.state == SessionState::Idle),
                ("connecting", |it| it.state == SessionState::Connecting),
                ("up", |it| it.state == SessionState::Up),
                ("down", |it| it.state == SessionState::Down),
            ],
        )?;
        families.add_table(PEER, &info.sessions, |it| {
            vec![("peer", it.peer.to_string())]
        })?;
        families.add_table(USER, &info.users, |it| vec![("uid", it.uid.to_string())])?;
        families.add_counters(&info.counters)
    }
}
