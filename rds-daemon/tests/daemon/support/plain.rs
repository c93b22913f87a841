//! A client of plain frames, written from `docs/plain-frames.md` without the daemon's types.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;

use super::{Host, PATIENCE};

pub const BIND: u8 = 1;
pub const SEND: u8 = 2;
pub const FLUSH: u8 = 3;
pub const CANCEL: u8 = 4;
pub const SET: u8 = 5;
pub const WATCH: u8 = 6;
pub const UNWATCH: u8 = 7;
pub const HOLD: u8 = 8;
pub const RELEASE: u8 = 9;
pub const FIND: u8 = 10;

pub const BOUND: u8 = 65;
pub const DATAGRAM: u8 = 66;
pub const FLUSHED: u8 = 67;
pub const REPORT: u8 = 68;
pub const ERROR: u8 = 69;
pub const CLOSED: u8 = 70;
pub const DONE: u8 = 71;
pub const ACCEPTED: u8 = 72;
pub const FOUND: u8 = 73;
pub const EVENT: u8 = 74;

pub const INVALID: u8 = 1;
pub const UNSUPPORTED: u8 = 2;
pub const TOO_LARGE: u8 = 3;
pub const IN_USE: u8 = 4;
pub const LIMIT: u8 = 5;
pub const WOULD_WAIT: u8 = 6;
pub const NOT_FOUND: u8 = 7;
pub const NOT_READING: u8 = 9;
pub const FORBIDDEN: u8 = 11;

pub fn frame(tag: u32, kind: u8, fields: &[u8]) -> Vec<u8> {
    let len = 1 + fields.len() as u32;
    [
        &b"P\x01"[..],
        &len.to_be_bytes(),
        &tag.to_be_bytes(),
        &[kind],
        fields,
    ]
    .concat()
}

pub fn address(addr: SocketAddr) -> Vec<u8> {
    let ip = match addr.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    [&ip.octets()[..], &addr.port().to_be_bytes()].concat()
}

/// The fields of a `Send` with no flags (at 18), time to live (at 20) or pin (at 24).
pub fn datagram(to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    [&address(to)[..], &[0; 14], payload].concat()
}

pub fn number(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(*bytes.first_chunk().unwrap())
}

pub struct PlainClient(pub UnixStream);

impl PlainClient {
    pub fn connect(host: &Host) -> Self {
        let stream = UnixStream::connect(host.socket_path()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    #[track_caller]
    pub fn bind(host: &Host, port: u16) -> Self {
        let client = Self::connect(host);
        let bound = client.ask(BIND, &port.to_be_bytes(), BOUND);
        assert_eq!(
            (&bound[..18], bound.len()),
            (&address(host.at(port))[..], 26)
        );
        client
    }

    #[track_caller]
    pub fn write(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).unwrap();
    }

    #[track_caller]
    pub fn send(&self, to: SocketAddr, payload: &[u8]) {
        self.write(&frame(0, SEND, &datagram(to, payload)));
    }

    /// The next frame's tag, kind and fields, unless the daemon has hung up.
    #[track_caller]
    pub fn read(&self) -> Option<(u32, u8, Vec<u8>)> {
        let mut header = [0; 11];
        match (&self.0)
            .read_exact(&mut header)
            .map_err(|error| error.kind())
        {
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            other => other.unwrap(),
        }
        assert_eq!(&header[..2], b"P\x01");
        let word = |at: usize| u32::from_be_bytes(*header[at..].first_chunk().unwrap());
        let mut fields = vec![0; word(2) as usize - 1];
        (&self.0).read_exact(&mut fields).unwrap();
        Some((word(6), header[10], fields))
    }

    #[track_caller]
    pub fn expect(&self, tag: u32, kind: u8) -> Vec<u8> {
        let (its_tag, its_kind, fields) = self.read().expect("the daemon hung up");
        let text = String::from_utf8_lossy(&fields[..fields.len().min(200)]);
        assert_eq!((its_tag, its_kind), (tag, kind), "{text:?}");
        fields
    }

    #[track_caller]
    pub fn ask(&self, kind: u8, fields: &[u8], answer: u8) -> Vec<u8> {
        let tag = fastrand::u32(1..);
        self.write(&frame(tag, kind, fields));
        self.expect(tag, answer)
    }

    #[track_caller]
    pub fn set(&self, option: u8, value: u64) {
        self.ask(SET, &[&[option][..], &value.to_be_bytes()].concat(), DONE);
    }

    #[track_caller]
    pub fn recv(&self) -> Vec<u8> {
        self.expect(0, DATAGRAM).split_off(42)
    }

    /// Reads to the end, and gives the last frame's code, count of frames taken, and text.
    #[track_caller]
    pub fn last_words(&self) -> (u8, u64, String) {
        let (_, kind, fields) = std::iter::from_fn(|| self.read()).last().unwrap();
        assert_eq!(kind, CLOSED);
        let text = String::from_utf8(fields[9..].to_vec()).unwrap();
        (fields[0], number(&fields[1..]), text)
    }
}
