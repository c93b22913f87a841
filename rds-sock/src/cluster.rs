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
/// ```
/// # test_daemon::run(|| {
/// for node in rds_sock::Cluster::connect()?.nodes()? {
///     println!("{} is {}", node.addr, if node.up { "up" } else { "down" });
/// }
/// # Ok(()) });
/// ```
#[derive(Debug)]
pub struct Cluster(DaemonClient);

/// Takes the one kind of listing that a question calls for.
macro_rules! expect {
    ($kind:ident, $listing:expr) => {
        match $listing {
            Listing::$kind(rows) => Ok(rows),
            _ => Err(crate::daemon_client::wrong_answer()),
        }
    };
}

impl Cluster {
    /// Connects to the daemon that [`RdsSocket::bind`](crate::RdsSocket::bind) would use.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// let mut cluster = Cluster::connect()?;
    /// assert!(!cluster.nodes()?.is_empty());
    /// # Ok(()) });
    /// ```
    pub fn connect() -> Result<Self> {
        DaemonClient::connect(None).map(Self)
    }

    /// Connects to the daemon whose Unix socket is at `daemon`.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// # let path = std::env::var("RDS_SOCKET")?;
    /// let mut cluster = Cluster::connect_at(path)?; // Such as "/run/rds/rds.sock".
    /// assert!(!cluster.nodes()?.is_empty());
    /// # Ok(()) });
    /// ```
    pub fn connect_at(daemon: impl AsRef<Path>) -> Result<Self> {
        DaemonClient::connect(Some(daemon.as_ref())).map(Self)
    }

    /// Every node that is up, or went down of late, by address.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// # let mut cluster = Cluster::connect()?;
    /// let up = cluster.nodes()?.iter().filter(|node| node.up).count();
    /// assert_eq!(up, 1);
    /// # Ok(()) });
    /// ```
    pub fn nodes(&mut self) -> Result<Vec<NodeInfo>> {
        expect!(Nodes, self.list(Query::Nodes)?)
    }

    /// The node that has a port with this LID.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// # let mut cluster = Cluster::connect()?;
    /// let node = cluster.nodes()?.remove(0);
    /// assert_eq!(cluster.node_by_lid(node.ports[0].lid)?.unwrap().addr, node.addr);
    /// # Ok(()) });
    /// ```
    pub fn node_by_lid(&mut self, lid: u16) -> Result<Option<NodeInfo>> {
        expect!(Nodes, self.list(Query::NodeByLid(lid))?).map(|mut nodes| nodes.pop())
    }

    /// The node that has a port with this GID, which is also the port's IP address.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// # let mut cluster = Cluster::connect()?;
    /// # let host = cluster.nodes()?[0].addr;
    /// assert!(cluster.node_by_gid(host)?.is_some_and(|node| node.up));
    /// # Ok(()) });
    /// ```
    pub fn node_by_gid(&mut self, gid: IpAddr) -> Result<Option<NodeInfo>> {
        let query = Query::NodeByGid(gid.to_canonical());
        expect!(Nodes, self.list(query)?).map(|mut nodes| nodes.pop())
    }

    /// The ways from this node to the one that has this address, the primary first. With no master
    /// it gives those that the daemon knows by itself, without LIDs.
    ///
    /// ```
    /// # use rds_sock::Cluster;
    /// # test_daemon::run(|| {
    /// # let mut cluster = Cluster::connect()?;
    /// # let host = cluster.nodes()?[0].addr;
    /// for path in cluster.paths(host)? {
    ///     println!("{} to {}, MTU {}", path.local, path.remote, path.mtu);
    /// }
    /// # Ok(()) });
    /// ```
    pub fn paths(&mut self, host: IpAddr) -> Result<Vec<PathEntry>> {
        expect!(Paths, self.list(Query::Paths(host.to_canonical()))?)
    }

    /// Every registered name, in order.
    ///
    /// ```
    /// # use rds_sock::{Cluster, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # let mut cluster = Cluster::connect()?;
    /// # cluster.nodes()?;
    /// socket.register_service("ledger")?;
    /// assert_eq!(cluster.services()?[0].addr, socket.local_addr());
    /// # Ok(()) });
    /// ```
    pub fn services(&mut self) -> Result<Vec<ServiceInfo>> {
        expect!(Services, self.list(Query::Services)?)
    }

    /// Every group that has a member, by MLID.
    ///
    /// ```
    /// # use rds_sock::{Cluster, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let mut cluster = Cluster::connect()?;
    /// let news = socket.join_group("news")?;
    /// assert_eq!(cluster.groups()?[0].group, news);
    /// # Ok(()) });
    /// ```
    pub fn groups(&mut self) -> Result<Vec<GroupInfo>> {
        expect!(Groups, self.list(Query::Groups)?)
    }

    fn list(&mut self, query: Query) -> Result<Listing> {
        let request = Request::Query(query);
        let reply = match self.0.ask(&request) {
            // The daemon may have been restarted since the last call.
            Err(Error::DaemonGone) => {
                self.0 = self.0.path().connect()?;
                self.0.ask(&request)
            }
            reply => reply,
        };
        match reply? {
            Reply::Listing(listing) => Ok(listing),
            _ => Err(crate::daemon_client::wrong_answer()),
        }
    }
}
