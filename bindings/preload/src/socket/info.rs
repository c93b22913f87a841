//! The `RDS_INFO_*` tables, from the daemon's account of its state.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rds_proto::local::{Info, SessionState};
use rds_sock::shared::layout::DEFAULT_BUFFER_BYTES;
use rds_sock::{DaemonClient, Error};
use rustix::io::Errno;

use super::Answer;
use crate::failure::{HIDDEN_SOCKETS, NO_DAEMON, errno};
use crate::{Result, table};

const CONNECTING: u8 = 2;
const CONNECTED: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

/// Packed records, as they are written.
#[derive(Debug)]
struct Records {
    bytes: Vec<u8>,
    family: Family,
}

impl Records {
    fn put(&mut self, bytes: impl AsRef<[u8]>) {
        self.bytes.extend(bytes.as_ref());
    }

    /// Cut if need be, so that it ends in a zero.
    fn put_text(&mut self, text: &str, width: usize) {
        let end = self.bytes.len() + width;
        self.bytes.extend(text.bytes().take(width - 1));
        self.bytes.resize(end, 0);
    }

    fn put_ip(&mut self, ip: Option<IpAddr>) {
        match (self.family, ip) {
            (Family::V4, Some(IpAddr::V4(ip))) => self.put(ip.octets()),
            (Family::V4, _) => self.put([0; 4]),
            (Family::V6, Some(IpAddr::V4(ip))) => self.put(ip.to_ipv6_mapped().octets()),
            (Family::V6, Some(IpAddr::V6(ip))) => self.put(ip.octets()),
            (Family::V6, None) => self.put([0; 16]),
        }
    }

    fn lists(&self, ip: IpAddr) -> bool {
        self.family == Family::V6 || ip.is_ipv4()
    }

    fn counters(&mut self, info: &Info) {
        for counter in &info.counters {
            self.put_text(&counter.name, 32);
            self.put(counter.value.to_ne_bytes());
        }
    }

    fn connections(&mut self, info: &Info) {
        if !self.lists(info.addr.ip()) {
            return;
        }
        for session in &info.sessions {
            self.put(session.sent_bytes.to_ne_bytes());
            self.put(session.received_bytes.to_ne_bytes());
            self.put_ip(Some(info.addr.ip()));
            self.put_ip(Some(session.peer));
            self.put_text("rdsd", 16);
            self.put([match session.state {
                SessionState::Idle => 0,
                SessionState::Connecting | SessionState::Down => CONNECTING,
                SessionState::Up => CONNECTED,
            }]);
            if self.family == Family::V4 {
                // The type of service.
                self.put([0]);
            }
        }
    }

    /// The daemon knows only the port of another process's socket.
    fn sockets(&mut self, info: &Info) {
        if info.hidden_sockets > 0 {
            HIDDEN_SOCKETS.tell(format_args!(
                "sockets of other users left out of RDS_INFO: {}",
                info.hidden_sockets
            ));
        }
        let ours: BTreeMap<_, _> = table::sockets()
            .map(|(_, socket)| **socket.settings.load())
            .filter_map(|settings| Some((settings.bound?.port(), settings)))
            .collect();
        for socket in info.sockets.iter().filter(|socket| !socket.lingering) {
            let settings = ours.get(&socket.port).copied().unwrap_or_default();
            let bound = (settings.bound).unwrap_or(SocketAddr::new(info.addr.ip(), socket.port));
            if self.lists(bound.ip()) {
                let receive_limit = (settings.bound).map_or(0, |_| {
                    settings.receive_limit.unwrap_or(DEFAULT_BUFFER_BYTES)
                });
                self.put((settings.send_limit as u32).to_ne_bytes());
                self.put_ip(Some(bound.ip()));
                self.put_ip(settings.peer.map(|peer| peer.ip()));
                self.put(bound.port().to_be_bytes());
                self.put(settings.peer.map_or(0, |peer| peer.port()).to_be_bytes());
                self.put((receive_limit as u32).to_ne_bytes());
                self.put(socket.id.to_bits().to_ne_bytes());
            }
        }
    }

    /// The daemon does not list single datagrams, or its own TCP sockets.
    fn nothing(&mut self, _: &Info) {}
}

pub fn table(name: i32, capacity: usize) -> Result<Answer> {
    let (record_bytes, family, write): (_, _, fn(&mut Records, &Info)) = match name {
        10000 => (40, Family::V4, Records::counters),
        10001 => (42, Family::V4, Records::connections),
        10003..=10005 => (26, Family::V4, Records::nothing),
        10006 => (28, Family::V4, Records::sockets),
        10007 => (41, Family::V4, Records::nothing),
        10011 => (65, Family::V6, Records::connections),
        10012..=10014 => (50, Family::V6, Records::nothing),
        10015 => (52, Family::V6, Records::sockets),
        10016 => (64, Family::V6, Records::nothing),
        _ => return Err(Errno::NOPROTOOPT),
    };
    let info = DaemonClient::connect(None).and_then(|mut daemon| daemon.info());
    let info = info.map_err(|error| match error {
        Error::Forbidden(_) | Error::UntrustedDaemon { .. } => errno(error),
        _ => {
            NO_DAEMON.tell(error);
            Errno::NOPROTOOPT
        }
    })?;
    let mut records = Records {
        bytes: Vec::new(),
        family,
    };
    write(&mut records, &info);
    Ok(match records.bytes {
        bytes if bytes.len() > capacity => Answer::Needs(bytes.len()),
        bytes => Answer::Value {
            bytes,
            returned: record_bytes,
        },
    })
}
