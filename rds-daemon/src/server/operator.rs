//! The requests with which an operator looks at the daemon, or steers it.

use std::fmt;
use std::time::Duration;

use rds_ib::{Keyring, RoutingHca, Time};
use rds_proto::limits::transport::SOCKET_BUFFER_BYTES;
use rds_proto::local::{Counter, Denial, Info, LogLevel, Reply, Request, SocketBuffers};

use super::{Config, RealNode};
use crate::policy::{Act, Credentials};

/// Sets the level of the process's log, if given one, and returns the level that holds.
pub type LogControl = Box<dyn Fn(Option<LogLevel>) -> LogLevel + Send>;

/// What the answers need, besides the node and its adapter.
pub(super) struct Operator {
    port: u16,
    cluster: Option<String>,
    started_at: Time,
    pub log_control: Option<LogControl>,
    /// The most that one turn has spent on connections that have no socket.
    pub longest_requests: Duration,
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").finish_non_exhaustive()
    }
}

impl Operator {
    pub fn new(now: Time, config: &Config) -> Self {
        Self {
            port: config.port,
            cluster: config.cluster.map(|name| name.to_string()),
            started_at: now,
            log_control: None,
            longest_requests: Duration::ZERO,
        }
    }

    /// None if the request is of another kind.
    pub fn answer(
        &self,
        now: Time,
        node: &mut RealNode,
        hca: &RoutingHca,
        who: &Credentials,
        request: &Request,
    ) -> Option<Result<Reply, Denial>> {
        let users = node.access().visible_users(who);
        let (uid, pid) = (who.uid, who.pid);
        Some(match *request {
            Request::Info => (node.permit(now, who, Act::Attach)).map(|()| {
                Reply::Info(self.complete(now, hca, node.summary(hca, self.port, users)))
            }),
            Request::Page(from) => (node.permit(now, who, Act::Attach))
                .map(|()| Reply::Page(node.page(hca, users, from))),
            Request::Reset(peer) => node.permit(now, who, Act::Administer).map(|()| {
                let found = node.reset(now, peer.to_canonical());
                if found && node.may_log(now, uid) {
                    tracing::info!(%peer, uid, pid, "session reset by hand");
                }
                Reply::Reset(found)
            }),
            Request::LogLevel(level) => {
                let act = level.map_or(Act::Attach, |_| Act::Administer);
                let control = self.log_control.as_ref();
                (node.permit(now, who, act))
                    .map(|()| Reply::LogLevel(control.map(|control| control(level))))
            }
            _ => return None,
        })
    }

    fn complete(&self, now: Time, hca: &RoutingHca, mut info: Info) -> Box<Info> {
        let keys = hca.keys().into_iter().flat_map(Keyring::keys);
        info.keys = keys.map(|key| key.id().0).collect();
        info.uptime_seconds = (now - self.started_at).as_secs();
        info.cluster.clone_from(&self.cluster);
        info.buffers = hca.udp_buffer_bytes().map(|[receive, send]| SocketBuffers {
            receive_bytes: receive as u64,
            send_bytes: send as u64,
            wanted_bytes: SOCKET_BUFFER_BYTES as u64,
        });
        info.counters.push(Counter {
            name: "longest_requests_us".into(),
            value: self.longest_requests.as_micros() as u64,
            is_gauge: true,
        });
        Box::new(info)
    }
}
