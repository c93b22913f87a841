//! The socket for [tokio](https://tokio.rs), with the feature `tokio`.

mod bell;
mod directory;
mod fast;
mod options;
mod receive;
mod send;

use std::net::SocketAddr;
use std::path::Path;

use tokio::runtime::Handle;

use self::bell::Bell;
use crate::destination::{Lookup, Resolve, Target};
use crate::{Awaited, Error, Pending, RdsSocket as Core, Result, ToDestination};

/// A reliable datagram socket for async tasks. It gives the promises of the
/// [blocking one](crate::RdsSocket), through restarts of the daemon too.
///
/// Any number of tasks may send, receive and flush on it at once: share it in an `Arc`. No call
/// blocks the runtime, and each that is `async` counts against the task's
/// [budget](tokio::task::coop), so a busy socket starves no other task.
///
/// # Cancelling
///
/// Every future may be dropped, as by `select!` or by `tokio::time::timeout`, which takes the place
/// of the blocking socket's timeouts.
///
/// | A dropped | Has |
/// |---|---|
/// | send | sent nothing |
/// | receive | taken nothing |
/// | flush | taken no report, and cancelled nothing |
/// | watch of a peer or a socket | changed nothing |
/// | call about a service, a group or the cluster | perhaps taken effect: repeat it or undo it, to be sure |
/// | `cancel_sent_to` or `close` | perhaps begun, and then it goes on |
///
/// # Closing
///
/// Dropping the socket closes it on one of the runtime's blocking threads, so the port is free a
/// moment later. Await [`close`](Self::close) to know when.
///
/// # Example
///
/// ```
/// # use rds_sock::tokio::RdsSocket;
/// # use std::time::Duration;
/// # test_daemon::run_async(async {
/// let socket = std::sync::Arc::new(RdsSocket::bind(4000).await?);
/// let sender = socket.clone();
/// tokio::spawn(async move { sender.send_to(b"hello", sender.local_addr()).await });
///
/// let mut buf = [0; 1024];
/// let len = tokio::time::timeout(Duration::from_secs(30), socket.recv(&mut buf)).await??;
/// assert_eq!(&buf[..len], b"hello");
/// # Ok(()) });
/// ```
#[derive(Debug)]
pub struct RdsSocket {
    bell: Bell,
    core: ClosedAside,
}

impl RdsSocket {
    /// Binds `port` on the daemon that [`crate::RdsSocket::bind`] would use. Port 0 picks a free one.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, or in one whose I/O is not enabled.
    ///
    /// # Example
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// let server = RdsSocket::bind(4000).await?;
    /// let client = RdsSocket::bind(0).await?;
    /// assert_ne!(client.local_addr(), server.local_addr());
    /// assert!(matches!(RdsSocket::bind(4000).await, Err(Error::PortInUse { .. })));
    /// # Ok(()) });
    /// ```
    pub async fn bind(port: u16) -> Result<Self> {
        Self::bind_by(move || Core::bind(port)).await
    }

    /// Like [`bind`](Self::bind), on the daemon whose Unix socket is at `daemon`.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let path = std::env::var("RDS_SOCKET")?;
    /// let socket = RdsSocket::bind_at(path, 4000).await?; // Such as "/run/rds/rds.sock".
    /// assert!(socket.is_attached());
    /// # Ok(()) });
    /// ```
    pub async fn bind_at(daemon: impl AsRef<Path>, port: u16) -> Result<Self> {
        let daemon = daemon.as_ref().to_owned();
        Self::bind_by(move || Core::bind_at(daemon, port)).await
    }

    async fn bind_by(bind: impl FnOnce() -> Result<Core> + Send + 'static) -> Result<Self> {
        let core = aside(|| Ok(ClosedAside(Some(bind()?)))).await?;
        core.get().set_nonblocking(true)?;
        let bell = Bell::new(core.get())?;
        Ok(Self { bell, core })
    }

    /// The address that a send to `destination` would go to now, and that reports would name.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// socket.register_service("ledger").await?;
    /// assert_eq!(socket.resolve("service/ledger").await?, socket.local_addr());
    /// # Ok(()) });
    /// ```
    pub async fn resolve(&self, destination: impl ToDestination) -> Result<SocketAddr> {
        let target = self.target(destination).await?;
        self.retry_named(|core| core.try_resolve(target)).await
    }

    /// Sets where [`send`](Self::send) sends. Nothing is sent, and datagrams from other addresses
    /// still arrive. A host's name is looked up once, and a service is followed when it moves.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.connect(addr).await?;
    /// socket.send(b"hello").await?;
    /// # assert_eq!(socket.recv(&mut [0; 16]).await?, 5);
    /// # Ok(()) });
    /// ```
    pub async fn connect(&self, destination: impl ToDestination) -> Result<()> {
        let target = self.target(destination).await?;
        self.core().connect(target)
    }

    /// The address of the destination that [`connect`](Self::connect) set.
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// assert!(matches!(socket.peer_addr().await, Err(Error::NotConnected)));
    /// socket.connect(addr).await?;
    /// assert_eq!(socket.peer_addr().await?, addr);
    /// # Ok(()) });
    /// ```
    pub async fn peer_addr(&self) -> Result<SocketAddr> {
        self.retry_named(Core::try_peer_addr).await
    }

    /// Frees the port, and discards the datagrams not yet read. What was sent is still delivered:
    /// see [`crate::RdsSocket::close`].
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// let client = RdsSocket::bind(0).await?;
    /// client.send_to(b"goodbye", addr).await?;
    /// client.close().await?;
    /// assert_eq!(socket.recv(&mut [0; 16]).await?, 7);
    /// # Ok(()) });
    /// ```
    pub async fn close(self) -> Result<()> {
        let mut core = self.core;
        aside(move || core.0.take().map_or(Ok(()), Core::close)).await
    }

    #[inline]
    fn core(&self) -> &Core {
        self.core.get()
    }

    #[inline]
    async fn target(&self, destination: impl ToDestination) -> Result<Target> {
        let local = self.core().local_addr().ip();
        match destination.resolve_at_once(local)? {
            Lookup::Done(target) => Ok(target),
            Lookup::NeedsResolver(text) => aside(move || text.resolve(local)).await,
        }
    }

    #[inline]
    fn retry<T>(
        &self,
        awaited: Awaited,
        attempt: impl FnMut(&Core) -> Result<T>,
    ) -> impl Future<Output = Result<T>> {
        self.bell.retry(self.core(), awaited, attempt)
    }

    /// For calls that may look up a service or a group. A refusal at the first try answers a call
    /// that was dropped, perhaps long ago, so the question is put again.
    #[inline]
    fn retry_named<T>(
        &self,
        mut attempt: impl FnMut(&Core) -> Result<T>,
    ) -> impl Future<Output = Result<T>> {
        let mut is_first = true;
        self.retry(Awaited::Progress, move |core| {
            let may_be_stale = std::mem::take(&mut is_first);
            match attempt(core) {
                Err(
                    Error::UnknownService { .. }
                    | Error::EmptyGroup(_)
                    | Error::HostSilent(_)
                    | Error::NoMaster(_)
                    | Error::TooManyNames,
                ) if may_be_stale => Err(Error::WouldBlock),
                outcome => outcome,
            }
        })
    }

    async fn finish(&self, mut pending: Pending) -> Result<()> {
        self.retry(Awaited::Progress, |core| core.try_finish(&mut pending))
            .await
    }
}

/// Runs a call that blocks on one of the runtime's threads for such calls.
async fn aside<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|error| Error::Io(error.into()))?
}

/// Keeps the wait in a socket's `drop` off the runtime. It is empty only while it closes.
#[derive(Debug)]
struct ClosedAside(Option<Core>);

impl ClosedAside {
    #[inline]
    fn get(&self) -> &Core {
        self.0.as_ref().expect("closing consumes the socket")
    }
}

impl Drop for ClosedAside {
    fn drop(&mut self) {
        // A runtime that shuts down runs or drops the closure first, and either closes the socket.
        if let (Some(core), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(core));
        }
    }
}
