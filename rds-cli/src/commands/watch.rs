//! `rds-cli watch`: prints each change in the cluster as it happens.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use rds_sock::{Event, Group, MAX_DATAGRAM_BYTES, Mgid, Name, RdsSocket, Received};
use serde::Serialize;

use super::Globals;
use super::limits::Limits;
use crate::absence::Absence;
use crate::failure::{Context, Result};
use crate::output::notice;
use crate::units::parse_duration;
use crate::wait::{self, Interrupt};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Stop after N changes, and fail if fewer come
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Stop after this long, such as 500ms or 2s
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let socket = globals.bind(0)?;
    let mut limits = Limits::start(args.count, args.timeout);
    wait::limit_calls(&socket, limits.deadline)?;
    subscribe(&socket, globals).context("cannot watch the cluster")?;
    // No sooner: a signal that is caught does not end the wait for a master.
    let interrupt = Interrupt::catch()?;
    socket.set_nonblocking(true)?;
    notice("watching the cluster");

    // Nobody is meant to send here, but a stray datagram must not hold up the events behind it.
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    let mut absence = Absence::default();
    while limits.may_wait(&interrupt) {
        match wait::try_receive(&socket, &mut buffer)? {
            Some(Received::Event(Event::Missed)) => notice(
                "changes may have been missed here: `rds-cli nodes` and `rds-cli groups` show \
                 how things stand",
            ),
            Some(Received::Event(event)) => {
                if let Some(change) = Change::of(event) {
                    globals.format().print(&change)?;
                    limits.received += 1;
                }
            }
            Some(Received::Datagram { .. }) => {}
            None => {
                absence.observe(&socket);
                interrupt.sleep_on(&socket, limits.deadline)?;
            }
        }
    }
    let hint = "only changes are told; `rds-cli nodes` and `rds-cli groups` show how things stand";
    match limits.shortfall("change", hint) {
        Some(failure) => Err(absence.explain(failure)),
        None => Ok(()),
    }
}

fn subscribe(socket: &RdsSocket, globals: &Globals) -> Result<()> {
    socket.watch_cluster(true)?;
    // With no master, silence would pass for a quiet cluster.
    globals.cluster()?.node_by_gid(socket.local_addr().ip())?;
    Ok(())
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Change {
    NodeUp { addr: IpAddr },
    NodeDown { addr: IpAddr },
    GroupCreated(GroupId),
    GroupDeleted(GroupId),
}

#[derive(Serialize)]
struct GroupId {
    name: Option<Name>,
    mgid: Mgid,
}

impl Change {
    fn of(event: Event) -> Option<Self> {
        let id = |group: Group| GroupId {
            name: group.name(),
            mgid: group.mgid(),
        };
        Some(match event {
            Event::NodeUp(addr) => Self::NodeUp { addr },
            Event::NodeDown(addr) => Self::NodeDown { addr },
            Event::GroupCreated(group) => Self::GroupCreated(id(group)),
            Event::GroupDeleted(group) => Self::GroupDeleted(id(group)),
            _ => return None,
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeUp { addr } => write!(f, "node {addr} up"),
            Self::NodeDown { addr } => write!(f, "node {addr} down"),
            Self::GroupCreated(group) => write!(f, "group {group} created"),
            Self::GroupDeleted(group) => write!(f, "group {group} deleted"),
        }
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => name.fmt(f),
            None => self.mgid.fmt(f),
        }
    }
}
