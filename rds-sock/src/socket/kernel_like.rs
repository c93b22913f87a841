//! Calls for the preload library, whose sockets wait or not by each call's flags. No promise of
//! stability covers them.

use std::net::SocketAddr;

use rds_proto::datagram::MAX_DATAGRAM_BYTES;
use rds_proto::local::record::Terms;

use super::RdsSocket;
use super::wait::Patience;
use crate::shared::Sender;
use crate::{Error, Result};

impl RdsSocket {
    /// [`send_in_place`](Self::send_in_place) as on a non-blocking socket.
    #[doc(hidden)]
    #[inline]
    pub fn try_send_in_place(
        &self,
        len: usize,
        to: SocketAddr,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        self.check_process()?;
        if len > MAX_DATAGRAM_BYTES {
            return Err(Error::TooLarge(len));
        }
        let to = self.resolve(to)?;
        let mut fill = Some(|offset| self.memory.lend_reserved(offset, len, fill));
        let try_send = |sender: &mut Sender| self.write(sender, to, len, Terms::NONE, &mut fill);
        self.accept(to, |_| Patience::None, try_send).map(drop)
    }

    /// Lends `read` the next datagram, and moves past it unless this is a `peek`.
    #[doc(hidden)]
    #[inline]
    pub fn recv_or_peek<T>(
        &self,
        peek: bool,
        wait: bool,
        read: impl FnOnce(&[u8], SocketAddr) -> T,
    ) -> Result<T> {
        let patience = |socket: &Self| match wait {
            true => Patience::within(socket.read_timeout()),
            false => Patience::None,
        };
        let mut read = Some(read);
        self.await_input(patience, |inbox| {
            let next = inbox.peek_datagram(&self.memory)?;
            let lent = next.and_then(|datagram| Some(self.lend(datagram, read.take()?)));
            if lent.is_some() && !peek {
                inbox.ring.consume(&self.memory);
            }
            Ok(lent)
        })
    }
}
