//! One replica. All messages are text:
//!
//! | Message | From, to | Answer |
//! |---|---|---|
//! | `get KEY`, `set KEY VALUE` | A client, the leader | `value VALUE`, `ok` or `error WHY` |
//! | `put VERSION KEY VALUE` | The leader, the group | |
//! | `sync` | A replica, the group | A `put` for each entry, then `synced` |

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use rds_examples::Outcome;
use rds_sock::{
    Cluster, Error, Event, Group, MAX_DATAGRAM_BYTES, RdsSocket, Received, SendOptions,
};

use crate::{RETRY_PAUSE, SERVICE};

const GROUP: &str = "cache-replicas";

/// How long a write waits for a replica. One that misses it is told of a gap, and catches up.
const COPY_TIME: Duration = Duration::from_secs(1);

/// How long a client or a replica that does not read can hold this one up.
const SEND_TIME: Duration = Duration::from_secs(10);

struct Replica {
    socket: RdsSocket,
    group: Group,
    /// Each value with its version. The highest wins, so copies may come in any order, and twice.
    entries: HashMap<String, (u64, String)>,
    latest_version: u64,
    /// Whether the name may be free.
    must_contend: bool,
}

pub fn serve() -> Outcome {
    let socket = RdsSocket::bind(0)?;
    socket.set_write_timeout(Some(SEND_TIME))?;
    socket.watch_cluster(true)?;
    let mut replica = Replica {
        group: socket.join_group(GROUP)?,
        socket,
        entries: HashMap::new(),
        latest_version: 0,
        must_contend: true,
    };
    // Joined first, so every write is either in an answer to this or comes through the group.
    replica.ask_for_entries()?;

    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        if replica.must_contend {
            replica
                .contend()
                .unwrap_or_else(|error| eprintln!("{error}"));
        }
        let retry = replica.must_contend.then_some(RETRY_PAUSE);
        replica.socket.set_read_timeout(retry)?;
        let handled = match replica.socket.receive(&mut buffer) {
            Ok(Received::Datagram { len, from, .. }) => replica.handle(&buffer[..len], from),
            Ok(Received::Event(event)) => replica.react(event),
            Err(Error::TimedOut(_)) => Ok(()),
            Err(error) => return Err(error.into()),
        };
        handled.unwrap_or_else(|error| eprintln!("{error}"));
        while let Some(report) = replica.socket.take_report()? {
            eprintln!("{report}");
        }
    }
}

impl Replica {
    /// Takes the name, or else watches the socket that has it.
    fn contend(&mut self) -> Outcome {
        match self.socket.register_service(SERVICE) {
            Ok(()) => eprintln!("leading at {}", self.socket.local_addr()),
            Err(Error::NameTaken { name, .. }) => {
                let services = Cluster::connect()?.services()?;
                let leader = services.iter().find(|service| service.name == name);
                let leader = leader.ok_or("the leader has just gone")?;
                self.socket.watch_socket(leader.addr, leader.id)?;
                eprintln!("following {}", leader.addr);
            }
            Err(error) => return Err(error.into()),
        }
        self.must_contend = false;
        Ok(())
    }

    fn react(&mut self, event: Event) -> Outcome {
        if let Event::Gap { .. } | Event::Missed = event {
            self.ask_for_entries()?;
        }
        // Contending does no harm while the leader lives, so any doubt is reason enough.
        self.must_contend |= matches!(
            event,
            Event::NodeDown(_) | Event::SocketClosed { .. } | Event::ServiceLost(_) | Event::Missed
        );
        Ok(())
    }

    /// Asks every replica: after a partition, the leader may be the one that lacks some.
    fn ask_for_entries(&self) -> Outcome {
        self.socket.send_to(b"sync", self.group)?;
        Ok(())
    }

    fn handle(&mut self, message: &[u8], from: SocketAddr) -> Outcome {
        let message = str::from_utf8(message)?;
        let (verb, rest) = message.split_once(' ').unwrap_or((message, ""));
        let answer = match (verb, rest.split_once(' ')) {
            // A member gets what it sends to its group.
            _ if from == self.socket.local_addr() => return Ok(()),
            ("get", _) => match self.entries.get(rest) {
                Some((_, value)) => format!("value {value}"),
                None => format!("error {rest} is not in the cache"),
            },
            ("set", Some((key, value))) => match self.set(key, value) {
                Ok(()) => "ok".into(),
                Err(error) => format!("error {error}"),
            },
            ("put", Some((version, entry))) => {
                let (key, value) = entry.split_once(' ').ok_or("a put has no value")?;
                self.put(version.parse()?, key, value);
                return Ok(());
            }
            ("sync", _) => {
                for (key, (version, value)) in &self.entries {
                    let put = format!("put {version} {key} {value}");
                    self.socket.send_to(put.as_bytes(), from)?;
                }
                "synced".into()
            }
            ("synced", _) => {
                eprintln!("caught up with {from}; entries: {}", self.entries.len());
                return Ok(());
            }
            _ => return Err(format!("{from} sent something unknown").into()),
        };
        self.socket.send_to(answer.as_bytes(), from)?;
        Ok(())
    }

    /// Returns once every replica that is in touch has the write.
    fn set(&mut self, key: &str, value: &str) -> Outcome {
        let version = self.latest_version.saturating_add(1);
        let put = format!("put {version} {key} {value}");
        let options = SendOptions::new().time_to_live(COPY_TIME);
        self.socket.send_with(put.as_bytes(), self.group, options)?;
        self.put(version, key, value);
        if let Err(missed) = self.socket.flush_to(self.group, Some(SEND_TIME)) {
            eprintln!("{}", missed.problem());
        }
        Ok(())
    }

    fn put(&mut self, version: u64, key: &str, value: &str) {
        self.latest_version = self.latest_version.max(version);
        let (entry, offered) = (
            self.entries.entry(key.into()).or_default(),
            (version, value.into()),
        );
        if offered > *entry {
            *entry = offered;
        }
    }
}
