//! Saying what a waiting sender's socket does not know: which members of a group are silent, or why
//! a host cannot be reached.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rds_proto::local::SessionState;
use rds_sock::{Cluster, DaemonClient, Group};

use crate::commands::session_trouble;
use crate::output::notice;

const INTERVAL: Duration = Duration::from_millis(250);
/// A reader that is behind gives nothing to say, so such a look is repeated ever more rarely.
const LONGEST_INTERVAL: Duration = Duration::from_secs(8);

/// Looks until it has said something, or is dropped. It has a thread of its own because the master
/// may be the host that is down, and then a question takes seconds.
pub struct Lookout {
    _alive: mpsc::Sender<()>,
}

impl Lookout {
    pub fn for_group(group: Group, daemon: Option<PathBuf>) -> Self {
        Self::start(INTERVAL, move || {
            let hosts = silent_members(group, daemon.as_deref()).unwrap_or_default();
            let remark = |host| {
                format!(
                    "waiting for {host} in group/{group}: it is down, and what was queued for it \
                     stays queued"
                )
            };
            hosts.iter().map(remark).collect()
        })
    }

    pub fn for_host(host: IpAddr, daemon: Option<PathBuf>) -> Self {
        Self::start(LONGEST_INTERVAL, move || {
            Vec::from_iter(session_trouble::ask(daemon.as_deref(), host))
        })
    }

    fn start(longest: Duration, look: impl Fn() -> Vec<String> + Send + 'static) -> Self {
        let (alive, dropped) = mpsc::channel();
        // It only adds a remark, so sending goes on without it.
        let _ = thread::Builder::new().spawn(move || {
            let mut interval = INTERVAL;
            while dropped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let remarks = look();
                if !remarks.is_empty() {
                    return remarks.iter().for_each(notice);
                }
                interval = (2 * interval).min(longest);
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
