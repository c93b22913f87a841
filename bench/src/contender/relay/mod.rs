//! The bare relay, a floor: rds's shape with no protocol.
//!
//! An application copies its datagrams into a shared [`ring`]. A process on its host, the [`pump`],
//! sends the ring's bytes over UDP, and its twin puts them in the other application's ring.

pub mod pump;
mod ring;

use anyhow::{Context, Result};

use self::ring::{Rings, Side, Spin};
use super::framing::{self, PREFIX_LEN};
use super::{Setup, Socket};

/// A long datagram is passed on in pieces, so that both sides of a ring work on it at once.
const PIECE_LEN: usize = 64 << 10;

pub struct Relay {
    end: End,
    buffer: Vec<u8>,
}

struct End {
    rings: Rings,
    spin: Spin,
}

impl End {
    #[inline]
    fn write_all(&mut self, mut bytes: &[u8]) -> Result<()> {
        loop {
            let len = bytes.len().min(PIECE_LEN);
            if self.rings.room(len) < len {
                self.wait(|rings| rings.room(len) >= len)?;
            }
            let (piece, rest) = bytes.split_at(len);
            self.rings.write(piece);
            if rest.is_empty() {
                return Ok(());
            }
            self.rings.publish()?;
            bytes = rest;
        }
    }

    #[inline]
    fn read_exact(&mut self, mut room: &mut [u8]) -> Result<()> {
        while !room.is_empty() {
            let len = room.len().min(PIECE_LEN);
            if self.rings.unread(len) < len {
                self.wait(|rings| rings.unread(len) >= len)?;
            }
            let (piece, rest) = room.split_at_mut(len);
            self.rings.read(piece);
            if self.rings.unpublished_room() >= PIECE_LEN {
                self.rings.publish()?;
            }
            room = rest;
        }
        Ok(())
    }

    #[cold]
    fn wait(&mut self, is_ready: impl Fn(&mut Rings) -> bool) -> Result<()> {
        self.spin.restart();
        while !is_ready(&mut self.rings) {
            if !self.spin.once_more() {
                self.rings.sleep(None, &is_ready)?;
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
            end: End {
                rings: Rings::open(setup.daemon()?, Side::Application)?,
                spin: Spin::new(),
            },
            buffer: vec![0; setup.size],
        })
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        self.end.write_all(&framing::prefix(datagram)?)?;
        self.end.write_all(datagram)?;
        Ok(self.end.rings.publish()?)
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        let mut prefix = [0; PREFIX_LEN];
        self.end.read_exact(&mut prefix)?;
        let room = self.buffer.get_mut(..framing::announced(prefix));
        let datagram = room.context("a datagram is too long")?;
        self.end.read_exact(datagram)?;
        Ok(datagram)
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
