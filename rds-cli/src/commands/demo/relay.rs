//! A bad network that needs no root: a UDP relay between the two daemons.
//!
//! Each daemon has a stand-in at the address after its own, and the other takes that for its peer.
//! So both still agree on which has the higher address, which settles calls that cross.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::thread;

use rustix::net::sockopt::set_socket_recv_buffer_size;

/// Room for a burst, so that the losses are those counted. The kernel may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// Its threads end with the process.
#[derive(Debug, Default)]
pub struct Relay {
    loss_percent: AtomicU8,
    dropped: AtomicU64,
}

impl Relay {
    pub fn between(a: Ipv4Addr, b: Ipv4Addr) -> io::Result<Arc<Self>> {
        let port = rds_daemon::Config::default().port;
        let bind = |daemon| -> io::Result<_> {
            let socket = UdpSocket::bind((Self::stand_in(daemon), port))?;
            set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
            Ok(socket)
        };
        let (as_a, as_b) = (bind(a)?, bind(b)?);
        let relay = Arc::new(Self::default());
        for (entrance, exit, to) in [(as_b.try_clone()?, as_a.try_clone()?, b), (as_a, as_b, a)] {
            let relay = Arc::clone(&relay);
            thread::spawn(move || relay.forward(&entrance, &exit, (to, port).into()));
        }
        Ok(relay)
    }

    /// The address that reaches `daemon` through the relay.
    pub fn stand_in(daemon: Ipv4Addr) -> Ipv4Addr {
        Ipv4Addr::from_bits(daemon.to_bits() + 1)
    }

    /// Drops this share of the packets in each direction, at random.
    pub fn set_loss(&self, percent: u8) {
        self.loss_percent.store(percent, Relaxed);
    }

    /// How many packets it has dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Relaxed)
    }

    fn forward(&self, entrance: &UdpSocket, exit: &UdpSocket, to: SocketAddr) {
        let mut packet = vec![0; 1 << 16];
        while let Ok(len) =
            rustix::io::retry_on_intr(|| rustix::io::read(entrance, &mut packet[..]))
        {
            let is_lost = fastrand::u8(..100) < self.loss_percent.load(Relaxed);
            if is_lost || exit.send_to(&packet[..len], to).is_err() {
                self.dropped.fetch_add(1, Relaxed);
            }
        }
    }
}
