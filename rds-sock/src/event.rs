//! News about other hosts and sockets, which arrives in order with the datagrams.

use std::net::{IpAddr, SocketAddr};

use rds_proto::cluster::{Group, Mgid, Name};
use rds_proto::datagram::SocketId;
use rds_proto::local::record::EventRecord;

/// News of something that a socket watches, or holds.
///
/// ```
/// # use rds_sock::{Event, RdsSocket, Received};
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// socket.watch_peer(addr.ip())?;
/// match socket.receive(&mut [])? {
///     Received::Event(Event::PeerUp(host)) => println!("{host} answers"),
///     Received::Event(Event::PeerDown(host)) => println!("{host} may be down"),
///     _ => {}
/// }
/// # Ok(()) });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The peer answers: for the first time since it was watched, or after being down.
    PeerUp(IpAddr),
    /// The peer has been silent for too long. This is a suspicion, and nothing is lost by it.
    PeerDown(IpAddr),
    /// The peer lost its state, and its sockets with it. This comes after the last datagram of its
    /// old life, and before the first of the new.
    PeerRestarted(IpAddr),
    /// A watched socket was closed, or its process died. This comes after its last datagram, and
    /// ends the watch.
    SocketClosed {
        /// The address that it was bound to.
        addr: SocketAddr,
        /// Its id.
        id: SocketId,
    },
    /// Events were left out here: the receive queue was far past its limit, or the daemon restarted
    /// while the socket watched the cluster.
    Missed,
    /// The node has joined the cluster, or is back in touch with its master.
    NodeUp(IpAddr),
    /// The master has lost touch with the node.
    NodeDown(IpAddr),
    /// The group has got its first member.
    GroupCreated(Group),
    /// The group has lost its last member.
    GroupDeleted(Group),
    /// This socket no longer has the name: another had it too, and has kept it; or the daemon lost
    /// its state, and would not give it back.
    ServiceLost(Name),
    /// This socket is no longer in the group: the daemon lost its state, and its policy or a limit
    /// kept the socket from joining again.
    GroupLost(Group),
    /// This socket may have missed datagrams for a group that it is in. This comes before the next
    /// one from the same sender.
    Gap {
        /// The group.
        group: Mgid,
        /// The host whose datagrams they were. This node's own address may stand for any.
        from: IpAddr,
    },
}

impl Event {
    pub(crate) fn from_record(record: EventRecord) -> Self {
        match record {
            EventRecord::PeerUp { peer } => Self::PeerUp(peer),
            EventRecord::PeerDown { peer } => Self::PeerDown(peer),
            EventRecord::PeerRestarted { peer } => Self::PeerRestarted(peer),
            EventRecord::SocketClosed { addr, id } => Self::SocketClosed { addr, id },
            EventRecord::Missed => Self::Missed,
            EventRecord::NodeUp { node } => Self::NodeUp(node),
            EventRecord::NodeDown { node } => Self::NodeDown(node),
            EventRecord::GroupCreated { group } => Self::GroupCreated(group),
            EventRecord::GroupDeleted { group } => Self::GroupDeleted(group),
            EventRecord::ServiceLost { name } => Self::ServiceLost(name),
            EventRecord::GroupLost { group } => Self::GroupLost(group),
            EventRecord::Gap { group, from } => Self::Gap { group, from },
        }
    }
}

/// What [`RdsSocket::receive`](crate::RdsSocket::receive) found.
///
/// ```
/// # use rds_sock::{RdsSocket, Received};
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// # socket.send_to(b"hello", addr)?;
/// let mut buf = [0; 1024];
/// if let Received::Datagram { len, group: None, .. } = socket.receive(&mut buf)? {
///     assert_eq!(&buf[..len], b"hello");
/// }
/// # Ok(()) });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// A datagram, now in the caller's buffer.
    #[non_exhaustive]
    Datagram {
        /// Its length.
        len: usize,
        /// Its sender's address.
        from: SocketAddr,
        /// Its sender's id, to watch or to pin an answer to.
        sender: SocketId,
        /// The group that it was sent to, if it was sent to one.
        group: Option<Mgid>,
    },
    /// An event.
    Event(Event),
}
