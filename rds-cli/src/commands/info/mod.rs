//! `rds-cli info`: the daemon's state, as tables or JSON.

mod filter;
mod grid;
#[cfg(test)]
pub mod samples;
mod tables;
pub mod view;

use std::{fmt, io};

use clap::ValueEnum;

use self::filter::Filter;
use self::view::Node;
use super::Globals;
use crate::counters::drops;
use crate::failure::Result;
use crate::output::{Format, notice, print_line};
use crate::owners::Owners;
use crate::text::json;
use crate::units::{counted, grouped};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only this [default: what the filters are about, else all but the counters that are zero]
    #[arg(ignore_case = true)]
    topic: Option<Topic>,

    /// Show every column, even if the terminal is too narrow for them
    #[arg(short, long)]
    wide: bool,

    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Topic {
    /// The bound ports, their owners and their queues
    Sockets,
    /// The other hosts that this one has talked to
    #[value(alias = "peers")]
    Sessions,
    /// What each user holds, against its quota
    Users,
    /// Every counter
    Counters,
    /// Every reason for which a packet is dropped, the commonest first
    Drops,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let topic = args.filter.topic(args.topic)?;
    let (mut daemon, mut owners) = (globals.daemon()?, Owners::default());
    owners.meet(daemon.daemon_pid());
    let mut node = Node::new(daemon.info()?, &mut owners);
    // A reader that is slow must not keep one of the user's connections.
    drop(daemon);
    let room = terminal_width().filter(|_| !args.wide);
    match (topic, globals.format()) {
        (None, Format::Json) => print_line(json(&node)),
        (None, Format::Text) => {
            node.counters.retain(|_, value| *value != 0);
            let topics = [
                Topic::Sockets,
                Topic::Sessions,
                Topic::Users,
                Topic::Counters,
            ];
            let parts =
                topics.map(|topic| Selection::new(&mut node, topic, &args.filter).text(room));
            print_line(format!(
                "{}\n\n{}",
                tables::heading(&node),
                parts.join("\n\n")
            ))
        }
        (Some(topic), Format::Text) => {
            print_line(Selection::new(&mut node, topic, &args.filter).text(room))
        }
        (Some(topic), Format::Json) => {
            let selection = Selection::new(&mut node, topic, &args.filter);
            selection.remarks().for_each(notice);
            print_line(selection.json())
        }
    }
}

fn terminal_width() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    Some(size.ws_col.into()).filter(|&columns| columns != 0)
}

/// The rows of one topic that pass the filter.
struct Selection<'a> {
    node: &'a Node,
    topic: Topic,
    /// Why there are none, if so.
    why_empty: Option<String>,
}

impl<'a> Selection<'a> {
    fn new(node: &'a mut Node, topic: Topic, filter: &Filter) -> Self {
        if topic == Topic::Drops {
            node.counters.retain(|name, _| drops::is_drop(name));
        }
        let all = topic.rows(node);
        filter.apply(node);
        let why_empty = match (all, topic) {
            _ if topic.rows(node) > 0 => None,
            (0, Topic::Sockets) if node.hidden_sockets > 0 => Some("No port is yours.".into()),
            (0, Topic::Sockets) => Some("No port is bound.".into()),
            (0, Topic::Sessions) => Some(
                "No session: one opens with the first datagram to or from another host.".into(),
            ),
            (0, Topic::Users) => Some("No user holds anything.".into()),
            (0, Topic::Counters | Topic::Drops) => Some("Every counter is zero.".into()),
            _ => Some(format!(
                "No match for {filter} among {}: `rds-cli info {topic}` lists them all.",
                counted(all as u64, topic.noun())
            )),
        };
        Self {
            node,
            topic,
            why_empty,
        }
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        let hidden = hidden(self.node.hidden_sockets).filter(|_| self.topic == Topic::Sockets);
        self.why_empty.clone().into_iter().chain(hidden)
    }

    fn text(&self, room: Option<usize>) -> String {
        let table = (self.why_empty.is_none()).then(|| tables::table(self.node, self.topic, room));
        Vec::from_iter(table.into_iter().chain(self.remarks())).join("\n")
    }

    fn json(&self) -> String {
        match self.topic {
            Topic::Sockets => json(&self.node.sockets),
            Topic::Sessions => json(&self.node.sessions),
            Topic::Users => json(&self.node.users),
            Topic::Counters | Topic::Drops => json(&self.node.counters),
        }
    }
}

/// Says how many sockets the daemon keeps from this user, if any.
pub fn hidden(count: u64) -> Option<String> {
    let sockets = match count {
        0 => return None,
        1 => "1 socket of another user is".into(),
        count => format!("{} sockets of other users are", grouped(count)),
    };
    Some(format!("{sockets} hidden: only admins see them all."))
}

impl Topic {
    fn rows(self, node: &Node) -> usize {
        match self {
            Self::Sockets => node.sockets.len(),
            Self::Sessions => node.sessions.len(),
            Self::Users => node.users.len(),
            Self::Counters | Self::Drops => node.counters.len(),
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Sockets => "socket",
            Self::Sessions => "session",
            Self::Users => "user",
            Self::Counters => "counter",
            Self::Drops => "drop reason",
        }
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("no topic is skipped");
        f.write_str(value.get_name())
    }
}
