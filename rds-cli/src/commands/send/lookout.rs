//! Saying which members of a group a sender is waiting for. The socket knows only the group.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rds_proto::local::SessionState;
use rds_sock::{Cluster, DaemonClient, Group};

use crate::output::notice;

const INTERVAL: Duration = Duration::from_millis(250);

/// Looks until it has named someone, or is dropped. It has a thread of its own because the master
/// may be the host that is down, and then a question takes seconds.
pub struct Lookout {
    _alive: mpsc::Sender<()>,
}

impl Lookout {
    pub fn start(group: Group, daemon: Option<PathBuf>) -> Self {
        let (alive, dropped) = mpsc::channel();
        // It only adds a remark, so sending goes on without it.
        let _ = thread::Builder::new().spawn(move || {
            while dropped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let hosts = silent_members(group, daemon.as_deref()).unwrap_or_default();
                for host in &hosts {
                    notice(format_args!(
                        "waiting for {host} in group/{group}: it is down, and what was queued \
                         for it stays queued"
                    ));
                }
                if !hosts.is_empty() {
                    break;
                }
            }
        });
        Self { _alive: alive }
    }
}

fn silent_members(group: Group, daemon: Option<&Path>) -> rds_sock::Result<Vec<IpAddr>> {
    let sessions = DaemonClient::connect(daemon)?.info()?.sessions.into_iter();
    let mut hosts: Vec<_> = sessions
        .filter(|session| session.state == SessionState::Down && session.queued_bytes > 0)
        .map(|session| session.peer)
        .collect();
    if !hosts.is_empty() {
        let mut cluster = daemon.map_or_else(Cluster::connect, Cluster::connect_at)?;
        let groups = cluster.groups()?;
        let listed = groups.iter().find(|listed| listed.group == group);
        hosts.retain(|host| listed.is_some_and(|listed| listed.members.contains(host)));
    }
    Ok(hosts)
}
