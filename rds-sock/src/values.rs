//! The protocol's types that applications meet. They have their examples here, where a daemon can run.
//! Rustdoc shows each type's own text after what is written here.

/// A group of sockets that one send reaches.
///
/// ```
/// let news: rds_sock::Group = "news".parse()?;
/// assert_eq!(news.name(), Some("news".parse()?));
/// assert_eq!(news, news.mgid().into());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub use rds_proto::cluster::Group;

/// A row of [`Cluster::groups`](crate::Cluster::groups).
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// socket.join_group("news")?;
/// assert_eq!(cluster.groups()?[0].members, [socket.local_addr().ip()]);
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::GroupInfo;

/// The address of a group.
///
/// ```
/// use rds_sock::{Group, Mgid};
///
/// let mgid = "news".parse::<Group>()?.mgid();
/// assert_eq!(Mgid::at(mgid.addr()), Some(mgid));
/// assert_eq!(Mgid::at("192.0.2.7:4000".parse()?), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub use rds_proto::cluster::Mgid;

/// A text that is valid as a name.
///
/// ```
/// let name: rds_sock::Name = "ledger/eu-1".parse()?;
/// assert_eq!(name.as_str(), "ledger/eu-1");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub use rds_proto::cluster::Name;

/// The error from parsing a [`Name`] or a [`Group`].
///
/// ```
/// use rds_sock::{Name, NameError};
///
/// assert_eq!("two words".parse::<Name>(), Err(NameError::Character(' ')));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub use rds_proto::cluster::NameError;

/// A row of [`Cluster::nodes`](crate::Cluster::nodes).
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// let host = socket.local_addr().ip();
/// assert!(cluster.nodes()?.iter().any(|node| node.addr == host && node.up));
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::NodeInfo;

/// Whether a node is the master.
///
/// ```
/// # test_daemon::run(|| {
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// let nodes = cluster.nodes()?;
/// assert!(nodes.iter().any(|node| node.role == rds_sock::NodeRole::Master));
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::NodeRole;

/// A row of [`Cluster::paths`](crate::Cluster::paths).
///
/// ```
/// # test_daemon::run(|| {
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// # let host = cluster.nodes()?[0].addr;
/// if let Some(path) = cluster.paths(host)?.iter().find(|path| path.active) {
///     println!("traffic goes from {} to {}", path.local, path.remote);
/// }
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::PathEntry;

/// An entry of [`NodeInfo::ports`].
///
/// ```
/// # test_daemon::run(|| {
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// let node = cluster.nodes()?.remove(0);
/// assert_eq!(node.ports[0].addr, node.addr);
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::PortInfo;

/// A row of [`Cluster::services`](crate::Cluster::services).
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// # let mut cluster = rds_sock::Cluster::connect()?;
/// # cluster.nodes()?;
/// socket.register_service("ledger")?;
/// let service = cluster.services()?[0];
/// assert_eq!((service.name.as_str(), service.id), ("ledger", socket.id()));
/// # Ok(()) });
/// ```
pub use rds_proto::cluster::ServiceInfo;

/// The outcome that a [`Report`](crate::Report) tells of.
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// use rds_sock::{Error, Fate};
///
/// socket.send_to(b"debit 40", (socket.local_addr().ip(), 9))?;
/// let Err(Error::Undelivered(reports)) = socket.flush() else { panic!("nobody has port 9") };
/// let is_safe_to_repeat = matches!(reports[0].fate(), Fate::Refused(_) | Fate::Expired);
/// assert!(is_safe_to_repeat);
/// # Ok(()) });
/// ```
pub use rds_proto::datagram::Fate;

/// The most bytes that one send takes.
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// let large = vec![0; rds_sock::MAX_DATAGRAM_BYTES + 1];
/// let outcome = socket.send_to(&large, socket.local_addr());
/// assert!(matches!(outcome, Err(rds_sock::Error::TooLarge(_))));
/// # Ok(()) });
/// ```
pub use rds_proto::datagram::MAX_DATAGRAM_BYTES;

/// The reason in [`Fate::Refused`].
///
/// ```
/// # test_daemon::run(|| {
/// # let socket = rds_sock::RdsSocket::bind(4000)?;
/// use rds_sock::{Error, Fate, Refusal};
///
/// socket.send_to(b"hello", (socket.local_addr().ip(), 9))?;
/// let Err(Error::Undelivered(reports)) = socket.flush() else { panic!("nobody has port 9") };
/// assert_eq!(reports[0].fate(), Fate::Refused(Refusal::NoSocket));
/// # Ok(()) });
/// ```
pub use rds_proto::datagram::Refusal;

/// The identity of a socket.
///
/// ```
/// # test_daemon::run(|| {
/// use rds_sock::{RdsSocket, SocketId};
///
/// let first = RdsSocket::bind(4000)?.id();
/// assert_ne!(RdsSocket::bind(4000)?.id(), first);
/// assert_eq!(SocketId::from_bits(first.to_bits()), first);
/// # Ok(()) });
/// ```
pub use rds_proto::datagram::SocketId;
