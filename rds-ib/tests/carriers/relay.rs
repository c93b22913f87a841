//! A relay between two hosts' TCP carriers, which records what passes and can change it.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::host::dial;

/// The index of the host that sent the bytes.
pub type Side = usize;

/// What is done to one side's bytes, at an offset.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Flip(Side, usize, u8),
    /// The connection is ended there.
    Cut(Side, usize),
}

/// Each side's bytes on one connection, as they were sent.
#[derive(Clone, Default)]
pub struct Recording(Arc<Mutex<[Vec<u8>; 2]>>);

impl Recording {
    pub fn of(&self, side: Side) -> Vec<u8> {
        self.0.lock().unwrap()[side].clone()
    }
}

pub struct Relay {
    listener: Arc<TcpListener>,
    from: IpAddr,
    to: SocketAddr,
}

impl Relay {
    /// Takes connections `at` one address, and passes them on `from` another.
    pub fn new(at: (IpAddr, u16), from: IpAddr, to: (IpAddr, u16)) -> Self {
        let listener = Arc::new(TcpListener::bind(at).unwrap());
        let to = to.into();
        Self { listener, from, to }
    }

    /// Passes the next connection on, until either side ends it.
    pub fn pass(&self, change: Option<Change>) -> Recording {
        let (listener, from, to) = (self.listener.clone(), self.from, self.to);
        let recording = Recording::default();
        let shared = recording.clone();
        thread::spawn(move || {
            let streams = [listener.accept().unwrap().0, dial(from, to)];
            thread::scope(|scope| {
                scope.spawn(|| copy(&streams, 1, change, &shared));
                copy(&streams, 0, change, &shared);
            });
        });
        recording
    }
}

fn copy(streams: &[TcpStream; 2], side: Side, change: Option<Change>, recording: &Recording) {
    let (mut source, mut sink) = (&streams[side], &streams[1 - side]);
    let _ = sink.set_nodelay(true);
    let (mut buffer, mut offset) = ([0; 4096], 0);
    while let Ok(count @ 1..) = source.read(&mut buffer) {
        let (piece, span) = (&mut buffer[..count], offset..offset + count);
        recording.0.lock().unwrap()[side].extend_from_slice(piece);
        match change {
            Some(Change::Flip(whose, at, mask)) if whose == side && span.contains(&at) => {
                piece[at - offset] ^= mask;
            }
            Some(Change::Cut(whose, at)) if whose == side && span.contains(&at) => {
                let _ = sink.write_all(&piece[..at - offset]);
                break;
            }
            _ => {}
        }
        let _ = sink.write_all(piece);
        offset = span.end;
    }
    let _ = sink.shutdown(Shutdown::Write);
}
