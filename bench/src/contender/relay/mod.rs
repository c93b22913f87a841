//! The bare relay, a floor: rds's shape with no protocol.
//!
//! An application copies its datagrams into a shared [`ring`]. A process on its host, the [`pump`],
//! sends the ring's bytes over UDP, and its twin puts them in the other application's ring, which
//! lends them. So the only copies are that first one and the kernel's two.

pub mod pump;
mod ring;

use anyhow::Result;

use self::ring::{CAPACITY, Rings, Side, Spin, Wanted};
use super::framing::{self, PREFIX_LEN};
use super::{Setup, Socket};

/// A long datagram is sent in pieces, so that the pump can start while they are in the cache.
const PIECE_LEN: usize = 64 << 10;
/// A sender that has filled its ring waits for enough room to be worth the turn.
const ROOM_TO_RESUME: usize = CAPACITY / 8;

pub struct Relay {
    rings: Rings,
    spin: Spin,
}

impl Relay {
    #[inline]
    fn write(&mut self, piece: &[u8]) -> Result<()> {
        if self.rings.room(piece.len()) < piece.len() {
            self.wait(Wanted {
                room: Some(ROOM_TO_RESUME),
                unread: None,
            })?;
        }
        self.rings.vacant(piece.len()).copy_from_slice(piece);
        self.rings.commit(piece.len());
        Ok(())
    }

    #[inline]
    fn read(&mut self, len: usize) -> Result<&[u8]> {
        if self.rings.unread(len) < len {
            self.wait(Wanted {
                unread: Some(len),
                room: None,
            })?;
        }
        Ok(self.rings.take(len))
    }

    #[cold]
    fn wait(&mut self, wanted: Wanted) -> Result<()> {
        self.spin.restart();
        while !self.rings.has(wanted) {
            if !self.spin.once_more() {
                self.rings.sleep(wanted, None)?;
            }
        }
        Ok(())
    }
}

impl Socket for Relay {
    fn listen(setup: &Setup) -> Result<Self> {
        Self::connect(setup)
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Ok(Self {
            rings: Rings::open(setup.daemon()?, Side::Application)?,
            spin: Spin::new(),
        })
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        self.write(&framing::prefix(datagram)?)?;
        for piece in datagram.chunks(PIECE_LEN) {
            self.write(piece)?;
            self.rings.publish()?;
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        if self.rings.unpublished_room() >= PIECE_LEN {
            self.rings.publish()?;
        }
        let len = framing::announced(self.read(PREFIX_LEN)?.try_into()?);
        self.read(len)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::pump::Pump;
    use super::*;
    use crate::contender::Pattern;
    use crate::contender::udp::Link;

    #[test]
    fn a_burst_longer_than_the_rings_arrives_and_is_answered() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name, server| Setup {
            daemon: Some(dir.path().join(name)),
            ..Setup::new(Pattern::RoundTrip, server, 1 << 20)
        };
        let server = at("server", ([127, 0, 0, 1], 0).into());
        let listening = Link::listen(&server).unwrap();
        let client = at("client", listening.socket.local_addr().unwrap());
        let connected = Link::connect(&client).unwrap();
        for (link, setup) in [(listening, &server), (connected, &client)] {
            let pump = Pump::new(link, setup).unwrap();
            thread::spawn(|| pump.run());
        }
        let [mut server, mut client] = [server, client].map(|it| Relay::connect(&it).unwrap());
        let message = |index: u8| vec![index; [1 << 20, 1462, 9][usize::from(index) % 3]];

        thread::spawn(move || {
            let intact = (0..60).all(|index| server.recv().unwrap() == message(index));
            server.send(&[intact.into()]).unwrap();
        });
        let (done, answer) = mpsc::channel();
        thread::spawn(move || {
            (0..60).for_each(|index| client.send(&message(index)).unwrap());
            done.send(client.recv().unwrap().to_vec())
        });
        assert_eq!(answer.recv_timeout(Duration::from_secs(20)), Ok(vec![1]));
    }
}
