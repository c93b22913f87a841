//! `rds-cli nodes`, `paths`, `services` and `groups`: the cluster's directory, as tables or JSON.

mod view;

use std::net::IpAddr;

use rds_sock::{Cluster, NodeInfo};
use serde::Serialize;

use self::view::{Group, Node, Path, Service};
use super::Globals;
use crate::endpoint::Host;
use crate::failure::{Failure, Result};
use crate::output::{Format, notice, print_line};
use crate::table::{listed, or_dash, table};
use crate::text::json;

/// A cell of the group table names this many hosts. JSON has them all.
const HOSTS_SHOWN: usize = 4;

const NODES_HINT: &str = "`rds-cli nodes` lists them; a host appears once its `rdsd` has joined";

#[derive(Debug, clap::Args)]
pub struct NodesArgs {
    /// Show only the node with this address, GID or host name
    host: Option<Host>,

    /// Show only the node that has a port with this LID
    #[arg(long, value_name = "N", conflicts_with = "host", value_parser = parse_lid)]
    lid: Option<u16>,
}

#[derive(Debug, clap::Args)]
pub struct PathsArgs {
    /// A name, or any of the host's addresses
    host: Host,
}

/// InfiniBand's tools write LIDs either way.
fn parse_lid(text: &str) -> Result<u16, &'static str> {
    match text.strip_prefix("0x") {
        Some(hexadecimal) => u16::from_str_radix(hexadecimal, 16),
        None => text.parse(),
    }
    .map_err(|_| "expected a number up to 65535, such as 17 or 0x11")
}

pub fn nodes(args: NodesArgs, globals: &Globals) -> Result<()> {
    let mut cluster = globals.cluster()?;
    let nodes = match (&args.host, args.lid) {
        (Some(host), _) => find_nodes(host, &mut cluster, globals)?,
        (None, Some(lid)) => vec![cluster.node_by_lid(lid)?.ok_or_else(|| {
            Failure::new(format!("no node of the cluster has the LID {lid}")).hint(NODES_HINT)
        })?],
        (None, None) => cluster.nodes()?,
    };
    print(globals, nodes, node_table)
}

/// By the address that `host` stands for here, else by the name that a node gives itself.
fn find_nodes(host: &Host, cluster: &mut Cluster, globals: &Globals) -> Result<Vec<NodeInfo>> {
    let addr = host.resolve(&globals.bind(0)?, 0);
    if let Ok(addr) = &addr
        && let Some(node) = cluster.node_by_gid(addr.ip())?
    {
        return Ok(vec![node]);
    }
    let mut nodes = cluster.nodes()?;
    nodes.retain(|node| node.description.eq_ignore_ascii_case(host.as_str()));
    if nodes.is_empty() {
        let error = format!("no node of the cluster is known as {}", host.as_str());
        return Err(Failure::new(error).hint(NODES_HINT));
    }
    Ok(nodes)
}

pub fn paths(args: PathsArgs, globals: &Globals) -> Result<()> {
    let host = args.host.resolve(&globals.bind(0)?, 0)?.ip();
    let paths = globals.cluster()?.paths(host)?;
    if paths.iter().all(|path| path.remote_lid.is_none()) {
        notice(format_args!(
            "no master that is in reach knows {host}: this is only what this host knows"
        ));
    }
    print(globals, paths, path_table)
}

pub fn services(globals: &Globals) -> Result<()> {
    print(globals, globals.cluster()?.services()?, service_table)
}

pub fn groups(globals: &Globals) -> Result<()> {
    print(globals, globals.cluster()?.groups()?, group_table)
}

fn print<Record, View: From<Record> + Serialize>(
    globals: &Globals,
    records: Vec<Record>,
    as_text: fn(&[View]) -> String,
) -> Result<()> {
    let rows: Vec<_> = records.into_iter().map(View::from).collect();
    print_line(match globals.format() {
        Format::Json => json(&rows),
        Format::Text => as_text(&rows),
    })
}

fn node_table(nodes: &[Node]) -> String {
    let header = [
        "ADDRESS",
        "LID",
        "STATE",
        "ROLE",
        "PRIORITY",
        "GUID",
        "ALTERNATES",
        "NAME",
    ];
    let rows = nodes.iter().map(|node| {
        let alternates = node.ports.iter().skip(1);
        [
            node.addr.to_string(),
            or_dash((node.lid != 0).then_some(node.lid)),
            if node.up { "up" } else { "down" }.into(),
            node.role.into(),
            node.priority.to_string(),
            or_dash(node.ports.first().map(|port| &port.guid)),
            listed(alternates.map(|port| format!("{}({})", port.addr, port.lid))),
            or_dash(Some(&node.description).filter(|name| !name.is_empty())),
        ]
    });
    table(header, rows).unwrap_or("No node: the master is new, and none has registered yet.".into())
}

fn path_table(paths: &[Path]) -> String {
    let header = ["PATH", "FROM", "LID", "TO", "LID", "MTU", "STATE"];
    let rows = paths.iter().enumerate().map(|(place, path)| {
        [
            if place == 0 { "primary" } else { "alternate" }.into(),
            path.local.to_string(),
            or_dash(path.local_lid),
            path.remote.to_string(),
            or_dash(path.remote_lid),
            or_dash((path.mtu != 0).then_some(path.mtu)),
            match path {
                Path { mtu: 0, .. } => "no-route",
                Path { active: true, .. } => "active",
                Path { armed: true, .. } => "armed",
                _ => "unused",
            }
            .into(),
        ]
    });
    table(header, rows)
        .unwrap_or("No path: none of this host's addresses can reach that one.".into())
}

fn service_table(services: &[Service]) -> String {
    let rows = services.iter().map(|service| {
        [
            service.name.to_string(),
            service.addr.to_string(),
            service.socket_id.clone(),
        ]
    });
    table(["SERVICE", "ADDRESS", "SOCKET-ID"], rows).unwrap_or(
        "No service: a name lasts only as long as its socket. \
         `rds-cli recv 0 --service NAME` registers one."
            .into(),
    )
}

fn group_table(groups: &[Group]) -> String {
    let rows = groups.iter().map(|group| {
        [
            or_dash(group.name),
            group.mgid.to_string(),
            or_dash((group.mlid != 0).then(|| format!("{:#06x}", group.mlid))),
            some_hosts(&group.members),
            some_hosts(&group.senders),
        ]
    });
    table(["GROUP", "MGID", "MLID", "MEMBERS", "SENDERS"], rows).unwrap_or(
        "No group: one exists only while it has a member. `rds-cli recv 0 --group NAME` joins one."
            .into(),
    )
}

fn some_hosts(hosts: &[IpAddr]) -> String {
    match hosts.split_at_checked(HOSTS_SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{},+{}", listed(shown), rest.len()),
        _ => listed(hosts),
    }
}

#[cfg(test)]
mod tests {
    use rds_sock::{NodeRole, PortInfo};

    use super::*;

    #[test]
    fn description_cannot_forge_a_row_or_steer_the_terminal() {
        let port = |addr: [u8; 4], lid| PortInfo {
            addr: addr.into(),
            guid: 0xab,
            gid: std::net::Ipv4Addr::from(addr).to_ipv6_mapped(),
            lid,
        };
        let node = Node::from(NodeInfo {
            addr: [192, 0, 2, 1].into(),
            description: "db\n192.0.2.9\tup\x1b[2J".into(),
            up: false,
            role: NodeRole::Member,
            priority: 3,
            ports: vec![port([192, 0, 2, 1], 7), port([198, 51, 100, 1], 8)],
        });
        assert_eq!(
            node_table(&[node]),
            "ADDRESS    LID  STATE  ROLE    PRIORITY  GUID              ALTERNATES       NAME\n\
             192.0.2.1  7    down   member  3         00000000000000ab  198.51.100.1(8)  \
             db\\x0a192.0.2.9\\x09up\\x1b[2J"
        );
    }

    #[test]
    fn long_list_of_hosts_is_cut_short_and_says_by_how_many() {
        let hosts: Vec<IpAddr> = (1..=6).map(|host| [10, 0, 0, host].into()).collect();
        let four = "10.0.0.1,10.0.0.2,10.0.0.3,10.0.0.4";
        assert_eq!(some_hosts(&[]), "-");
        assert_eq!(some_hosts(&hosts[..4]), four);
        assert_eq!(some_hosts(&hosts), format!("{four},+2"));
    }
}
