//! Questions about the cluster.

use std::net::IpAddr;
use std::path::Path;

use rds_proto::cluster::{GroupInfo, Listing, NodeInfo, PathEntry, Query, ServiceInfo};
use rds_proto::local::{Reply, Request};

use crate::{DaemonClient, Error, Result};

/// Asks the cluster's master, through this host's daemon, who is there.
///
/// Each call waits for its answer. If the daemon has had no master for five seconds, it fails with
/// [`NoMaster`](Error::NoMaster).
///
/// ```no_run
/// for node in rds_sock::Cluster::connect()?.nodes()? {
///     println!("{} is {}", node.addr, if node.up { "up" } else { "down" });
/// }
/// # Ok::<(), rds_sock::Error>(())
/// ```
#[derive(Debug)]
pub struct Cluster(DaemonClient);

/// Takes the one kind of listing that a question calls for.
macro_rules! expect {
    ($kind:ident, $listing:expr) => {
        match $listing {
            Listing::$kind(rows) => Ok(rows),
            _ => Err(Error::Protocol("it answered another question".into())),
        }
    };
}

impl Cluster {
    /// Connects to the daemon that [`RdsSocket::bind`](crate::RdsSocket::bind) would use.
    pub fn connect() -> Result<Self> {
        DaemonClient::connect(None).map(Self)
    }

    /// Connects to the daemon whose Unix socket is at `daemon`.
    pub fn connect_at(daemon: impl AsRef<Path>) -> Result<Self> {
        DaemonClient::connect(Some(daemon.as_ref())).map(Self)
    }

    /// Every node that is up, or went down of late, by address.
    pub fn nodes(&mut self) -> Result<Vec<NodeInfo>> {
        expect!(Nodes, self.list(Query::Nodes)?)
    }

    /// The node that has a port with this LID.
    pub fn node_by_lid(&mut self, lid: u16) -> Result<Option<NodeInfo>> {
        expect!(Nodes, self.list(Query::NodeByLid(lid))?).map(|mut nodes| nodes.pop())
    }

    /// The node that has a port with this GID, which is also the port's IP address.
    pub fn node_by_gid(&mut self, gid: IpAddr) -> Result<Option<NodeInfo>> {
        let query = Query::NodeByGid(gid.to_canonical());
        expect!(Nodes, self.list(query)?).map(|mut nodes| nodes.pop())
    }

    /// The ways from this node to the one that has this address, the primary first. With no master
    /// it gives those that the daemon knows by itself, without LIDs.
    pub fn paths(&mut self, host: IpAddr) -> Result<Vec<PathEntry>> {
        expect!(Paths, self.list(Query::Paths(host.to_canonical()))?)
    }

    /// Every registered name, in order.
    pub fn services(&mut self) -> Result<Vec<ServiceInfo>> {
        expect!(Services, self.list(Query::Services)?)
    }

    /// Every group that has a member, by MLID.
    pub fn groups(&mut self) -> Result<Vec<GroupInfo>> {
        expect!(Groups, self.list(Query::Groups)?)
    }

    fn list(&mut self, query: Query) -> Result<Listing> {
        let request = Request::Query(query);
        let reply = match self.0.ask(&request) {
            // The daemon may have been restarted since the last call.
            Err(Error::DaemonGone) => {
                self.0 = DaemonClient::connect(Some(self.0.path()))?;
                self.0.ask(&request)
            }
            reply => reply,
        };
        match reply? {
            Reply::Listing(listing) => Ok(listing),
            _ => Err(Error::Protocol("it answered another question".into())),
        }
    }
}
