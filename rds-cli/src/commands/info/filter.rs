//! The options that narrow what `info` shows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use nix::unistd::User;
use rds_ib::Prefix;

use super::Topic;
use super::view::{Node, Session, Socket, State};
use crate::failure::{Failure, Result};

/// A row must pass every option that is given, and any one value of each.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Filters (each takes a list, such as 4000,4001)")]
pub struct Filter {
    /// Sockets on this port, or in a range such as 4000-4099
    #[arg(long, value_delimiter = ',', value_parser = parse_ports)]
    port: Vec<RangeInclusive<u16>>,

    /// Sockets or quotas of this user, by name or number
    #[arg(long, value_delimiter = ',', value_parser = parse_user)]
    user: Vec<u32>,

    /// Sockets of this process
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,

    /// Sessions (the first four) or sockets (the last three) in this state
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    state: Vec<State>,

    /// Sessions with this address or CIDR block
    #[arg(long, value_delimiter = ',', value_name = "PREFIX")]
    peer: Vec<Prefix>,

    /// Counters or drops whose name holds this text
    #[arg(long, value_delimiter = ',', value_name = "TEXT")]
    name: Vec<String>,

    /// Counters or drops that are not zero
    #[arg(long)]
    nonzero: bool,
}

impl Filter {
    /// The topic to show: the one asked for, else the one that the options are about, else all.
    pub fn topic(&self, asked: Option<Topic>) -> Result<Option<Topic>> {
        let given = self.given();
        let topic = asked.or(given.first().map(|(_, topics)| topics[0]));
        for (option, topics) in given {
            if let Some(topic) = topic.filter(|topic| !topics.contains(topic)) {
                return Err(
                    Failure::usage(format!("{option} does not apply to {topic}"))
                        .hint(format!("it filters `rds-cli info {}`", topics[0])),
                );
            }
        }
        Ok(topic)
    }

    /// Each option that was given, with the topics that it applies to.
    fn given(&self) -> Vec<(String, &'static [Topic])> {
        use Topic::{Counters, Drops, Sessions, Sockets, Users};
        let plain: [(_, _, &[Topic]); _] = [
            ("--port", !self.port.is_empty(), &[Sockets]),
            ("--user", !self.user.is_empty(), &[Sockets, Users]),
            ("--pid", !self.pid.is_empty(), &[Sockets]),
            ("--peer", !self.peer.is_empty(), &[Sessions]),
            ("--name", !self.name.is_empty(), &[Counters, Drops]),
            ("--nonzero", self.nonzero, &[Counters, Drops]),
        ];
        let states = self.state.iter().map(|state| {
            let topics: &[Topic] = if state.is_of_sockets() {
                &[Sockets]
            } else {
                &[Sessions]
            };
            (format!("--state {state}"), topics)
        });
        (plain.into_iter())
            .filter(|&(_, is_given, _)| is_given)
            .map(|(option, _, topics)| (option.into(), topics))
            .chain(states)
            .collect()
    }

    pub fn apply(&self, node: &mut Node) {
        node.sockets.retain(|socket| self.admits_socket(socket));
        node.sessions.retain(|session| self.admits_session(session));
        (node.users).retain(|user| any(&self.user, |&uid| uid == user.uid));
        self.retain_counters(&mut node.counters);
    }

    fn admits_socket(&self, socket: &Socket) -> bool {
        any(&self.port, |ports| ports.contains(&socket.port))
            && any(&self.user, |&uid| uid == socket.uid)
            && any(&self.pid, |&pid| Some(pid) == socket.pid)
            && any(&self.state, |&state| state == socket.state)
    }

    fn admits_session(&self, session: &Session) -> bool {
        any(&self.peer, |prefix| prefix.contains(session.peer))
            && any(&self.state, |&state| state == session.state)
    }

    fn retain_counters(&self, counters: &mut BTreeMap<String, u64>) {
        let spelled = |text: &String| text.trim().to_lowercase().replace(['-', ' '], "_");
        counters.retain(|name, &mut value| {
            any(&self.name, |text| name.contains(&spelled(text))) && (value != 0 || !self.nonzero)
        });
    }
}

/// Names the options that were given.
impl Display for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let options = Vec::from_iter(self.given().into_iter().map(|(option, _)| option));
        f.write_str(&options.join(" "))
    }
}

/// An option that was not given admits everything.
fn any<T>(values: &[T], admits: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(admits)
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("expected a port up to 65535, or a rising range such as 4000-4099"),
    }
}

fn parse_user(text: &str) -> Result<u32, String> {
    let text = text.trim();
    text.parse().or_else(|_| match User::from_name(text) {
        Ok(Some(user)) => Ok(user.uid.as_raw()),
        Ok(None) => Err("this host has no such user".into()),
        Err(errno) => Err(format!("cannot look the user up: {}", errno.desc())),
    })
}
