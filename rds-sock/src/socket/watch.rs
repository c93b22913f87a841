//! Asking for events.

use std::net::{IpAddr, SocketAddr};

use rds_proto::datagram::SocketId;
use rds_proto::local::record::Subject;

use super::wait::Patience;
use super::{RdsSocket, lock};
use crate::destination::check_host;
use crate::shared::SendBlock;
use crate::shared::layout::MAX_WATCHES;
use crate::{Error, Result, ToDestination};

impl RdsSocket {
    /// Asks for an [`Event`](crate::Event) when `peer` comes up, goes down or restarts. The first
    /// says how it is now. The daemon probes a watched peer, so that its silence is noticed.
    ///
    /// ```
    /// # use rds_sock::{Event, RdsSocket, Received};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # let host = addr.ip();
    /// socket.watch_peer(host)?;
    /// assert_eq!(socket.receive(&mut [])?, Received::Event(Event::PeerUp(host)));
    /// # Ok(()) });
    /// ```
    pub fn watch_peer(&self, peer: IpAddr) -> Result<()> {
        self.set_watch(
            Subject::Peer {
                peer: check_host(peer, self.addr.ip())?,
            },
            true,
        )
    }

    /// Ends a [`watch_peer`](Self::watch_peer).
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # let host = addr.ip();
    /// socket.watch_peer(host)?;
    /// socket.unwatch_peer(host)?;
    /// # Ok(()) });
    /// ```
    pub fn unwatch_peer(&self, peer: IpAddr) -> Result<()> {
        self.set_watch(
            Subject::Peer {
                peer: check_host(peer, self.addr.ip())?,
            },
            false,
        )
    }

    /// Asks for the events of every peer, or ends that. It probes none: a peer is found down only
    /// while it owes this host an answer, or is watched by name.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// socket.watch_all_peers(true)?;
    /// while let Some(event) = socket.take_event()? {
    ///     println!("{event:?}");
    /// }
    /// # Ok(()) });
    /// ```
    pub fn watch_all_peers(&self, wanted: bool) -> Result<()> {
        self.set_watch(Subject::AllPeers, wanted)
    }

    /// Asks for [`SocketClosed`](crate::Event::SocketClosed) when the socket `id` at `addr` is gone,
    /// or at once if it is gone already. Until then its host is watched too.
    ///
    /// [`receive`](Self::receive) gives the address and id of a datagram's sender.
    ///
    /// ```
    /// # use rds_sock::{Event, RdsSocket, Received};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// let client = RdsSocket::bind(0)?;
    /// let (addr, id) = (client.local_addr(), client.id());
    /// socket.watch_socket(addr, id)?;
    /// drop(client);
    /// while socket.receive(&mut [])? != Received::Event(Event::SocketClosed { addr, id }) {}
    /// # Ok(()) });
    /// ```
    pub fn watch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        self.set_watch(
            Subject::Socket {
                addr: self.resolve(addr)?,
                id,
            },
            true,
        )
    }

    /// Ends a [`watch_socket`](Self::watch_socket).
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// # let id = socket.id();
    /// socket.watch_socket(addr, id)?;
    /// socket.unwatch_socket(addr, id)?;
    /// # Ok(()) });
    /// ```
    pub fn unwatch_socket(&self, addr: impl ToDestination, id: SocketId) -> Result<()> {
        self.set_watch(
            Subject::Socket {
                addr: self.resolve(addr)?,
                id,
            },
            false,
        )
    }

    /// `watch_peer` or `unwatch_peer`, but `WouldBlock` where they would wait.
    #[doc(hidden)]
    pub fn try_watch_peer(&self, peer: IpAddr, wanted: bool) -> Result<()> {
        let peer = check_host(peer, self.addr.ip())?;
        self.set_watch_within(Subject::Peer { peer }, wanted, Patience::None)
    }

    /// `watch_all_peers`, but `WouldBlock` where it would wait.
    #[doc(hidden)]
    pub fn try_watch_all_peers(&self, wanted: bool) -> Result<()> {
        self.set_watch_within(Subject::AllPeers, wanted, Patience::None)
    }

    /// `watch_socket` or `unwatch_socket`, but `WouldBlock` where they would wait.
    #[doc(hidden)]
    pub fn try_watch_socket(&self, addr: SocketAddr, id: SocketId, wanted: bool) -> Result<()> {
        let addr = self.resolve(addr)?;
        self.set_watch_within(Subject::Socket { addr, id }, wanted, Patience::None)
    }

    /// It waits only for the daemon to drain the ring, so it does so even on a non-blocking socket.
    fn set_watch(&self, subject: Subject, wanted: bool) -> Result<()> {
        self.set_watch_within(subject, wanted, Patience::within(self.write_timeout()))
    }

    fn set_watch_within(&self, subject: Subject, wanted: bool, patience: Patience) -> Result<()> {
        self.check_process()?;
        let written = self.wait_to_send(self.addr, patience, |sender| {
            let mut watched = lock(&self.watched);
            if watched.contains(&subject) == wanted {
                return Ok(true);
            }
            if wanted && watched.len() >= MAX_WATCHES {
                return Ok(false);
            }
            sender
                .watch(&self.memory, subject, wanted)
                .map_err(SendBlock::Socket)?;
            Ok(if wanted {
                watched.insert(subject)
            } else {
                watched.remove(&subject)
            })
        })?;
        written.then_some(()).ok_or(Error::TooManyWatches)
    }
}
