//! Clients that are sent a copy of the node's traffic.
//!
//! Each has a backlog of fixed size, which the adapter's tap fills during a turn and its socket
//! empties after it. A packet that does not fit is counted, so a slow client holds nothing up.

use std::collections::VecDeque;
use std::iter;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rds_ib::{Content, Observer, Prefix, RoutingHca};
use rds_proto::codec::{Field, Writer};
use rds_proto::local::capture::{Ending, PacketHeader, Passage, Record, Selection};
use rds_proto::local::{Denial, Reply, encode_frame};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::client::turn_away;
use super::stream::Stream;
use crate::limits::{CAPTURE_BACKLOG_BYTES, CAPTURE_TURN_BYTES, MAX_CAPTURES};
use crate::policy::{Access, Credentials};

#[derive(Debug)]
pub(super) struct Captures {
    /// All their connections have this one.
    token: Token,
    list: Arc<List>,
    /// Whether the adapter shows its packets to the list.
    is_tapping: bool,
    /// These two spare a turn the lock.
    is_empty: bool,
    has_work: bool,
}

/// Only the loop's thread takes the lock. It is there because a daemon can be sent to another.
#[derive(Debug, Default)]
struct List(Mutex<Vec<Capture>>);

#[derive(Debug)]
struct Capture {
    stream: Stream,
    who: Credentials,
    peers: Option<Prefix>,
    snap_bytes: u16,
    backlog: VecDeque<u8>,
    recorded: u64,
    dropped: u64,
    /// Its last record is in the backlog, or has been sent.
    has_ended: bool,
    may_read: bool,
    may_write: bool,
}

impl Captures {
    pub fn new(token: Token) -> Self {
        Self {
            token,
            list: Arc::default(),
            is_tapping: false,
            is_empty: true,
            has_work: false,
        }
    }

    pub fn check_room(&self) -> Result<(), Denial> {
        let captures = self.list.lock();
        if captures.len() < MAX_CAPTURES {
            return Ok(());
        }
        let pids = Vec::from_iter(captures.iter().map(|it| it.who.pid.to_string()));
        Err(Denial::Exhausted(format!(
            "it runs its limit of {MAX_CAPTURES} captures, for pids {}",
            pids.join(", ")
        )))
    }

    /// Takes over the connection of an admin that there is room for.
    pub fn start(&mut self, stream: Stream, who: Credentials, wanted: Selection, poll: &Registry) {
        let source = &mut SourceFd(&stream.as_fd().as_raw_fd());
        let interest = Interest::READABLE | Interest::WRITABLE;
        if let Err(cause) = poll.reregister(source, self.token, interest) {
            let denial = Denial::Exhausted(format!("it cannot start a capture: {cause}"));
            return turn_away(stream, denial);
        }
        let peers = (wanted.peers).map(|(address, length)| Prefix::around(address, length));
        let shown = peers.map(tracing::field::display);
        // A warning, so that no usual level of the log hides who read everyone's datagrams.
        tracing::warn!(
            uid = who.uid,
            pid = who.pid,
            peers = shown,
            "capture started"
        );
        let mut backlog = Vec::with_capacity(CAPTURE_BACKLOG_BYTES);
        encode_frame(&Reply::Capturing, &mut backlog);
        self.list.lock().push(Capture {
            stream,
            who,
            peers,
            snap_bytes: wanted.snap_bytes,
            backlog: backlog.into(),
            recorded: 0,
            dropped: 0,
            has_ended: false,
            may_read: true,
            may_write: true,
        });
        self.is_empty = false;
    }

    pub fn on_ready(&mut self, event: &Event) {
        for capture in self.list.lock().iter_mut() {
            capture.may_read |= event.is_readable() || event.is_read_closed() || event.is_error();
            capture.may_write = true;
        }
    }

    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Sends what the turn recorded, and has the tap on for just as long as anyone wants it.
    #[inline]
    pub fn serve(&mut self, hca: &mut RoutingHca) {
        if self.is_empty {
            return;
        }
        let mut captures = self.list.lock();
        captures.retain_mut(Capture::serve);
        self.is_empty = captures.is_empty();
        self.has_work = (captures.iter()).any(|it| it.may_write && !it.backlog.is_empty());
        let is_wanted = captures.iter().any(|capture| !capture.has_ended);
        if std::mem::replace(&mut self.is_tapping, is_wanted) != is_wanted {
            hca.set_observer(is_wanted.then(|| self.list.clone() as _));
        }
    }

    /// Hangs up on those whom a new policy does not make admins.
    pub fn review(&mut self, access: &Access) {
        self.cut_off(Ending::Revoked, |who| !access.is_admin(who));
    }

    pub fn stop(&mut self) {
        self.cut_off(Ending::Stopped, |_| true);
    }

    /// It cannot wait for a client, so one that is behind misses its last packets and the reason.
    fn cut_off(&mut self, why: Ending, applies: impl Fn(&Credentials) -> bool) {
        for mut capture in self.list.lock().extract_if(.., |it| applies(&it.who)) {
            capture.end(why);
            let _ = capture.send();
        }
    }
}

impl List {
    fn lock(&self) -> MutexGuard<'_, Vec<Capture>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for List {
    fn observe(&self, passage: &Passage, content: Content<'_>) {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for capture in self.lock().iter_mut() {
            let is_selected = (capture.peers).is_none_or(|it| it.contains(passage.remote.ip()));
            if is_selected && !capture.has_ended {
                capture.record(since_epoch.as_nanos() as u64, passage, content);
            }
        }
    }
}

impl Capture {
    fn record(&mut self, unix_nanos: u64, passage: &Passage, content: Content<'_>) {
        let whole_bytes = content.bytes.len() + content.blank_bytes;
        let whole_bytes = u16::try_from(whole_bytes).unwrap_or(u16::MAX);
        let header = PacketHeader {
            unix_nanos,
            dropped: self.dropped,
            whole_bytes,
            kept_bytes: whole_bytes.min(self.snap_bytes),
            passage: *passage,
        };
        let kept = usize::from(header.kept_bytes);
        // The last record must fit too.
        if self.backlog.len() + kept + 2 * Record::BYTES > CAPTURE_BACKLOG_BYTES {
            self.dropped += 1;
            return;
        }
        self.recorded += 1;
        self.push(Record::Packet { header });
        let bytes = &content.bytes[..kept.min(content.bytes.len())];
        self.backlog.extend(bytes);
        self.backlog.extend(iter::repeat_n(0, kept - bytes.len()));
    }

    fn push(&mut self, record: Record) {
        let mut bytes = [0; Record::BYTES];
        let mut writer = Writer::new(&mut bytes);
        writer.put(&record);
        let length = writer.written();
        self.backlog.extend(&bytes[..length]);
    }

    fn end(&mut self, why: Ending) {
        if !std::mem::replace(&mut self.has_ended, true) {
            let (Credentials { uid, pid, .. }, dropped) = (&self.who, self.dropped);
            let packets = self.recorded;
            tracing::info!(uid, pid, packets, dropped, "capture ended: {why}");
            self.push(Record::End { why, dropped });
        }
    }

    /// Returns whether it goes on.
    fn serve(&mut self) -> bool {
        // Whatever its client does to the connection asks for the end.
        if std::mem::take(&mut self.may_read) && self.stream.read(&mut [0]) != Err(Errno::AGAIN) {
            self.end(Ending::Asked);
        }
        if self.send().is_err() {
            self.end(Ending::Asked);
            return false;
        }
        !(self.has_ended && self.backlog.is_empty())
    }

    fn send(&mut self) -> Result<(), Errno> {
        let mut allowance = CAPTURE_TURN_BYTES;
        while self.may_write && allowance > 0 && !self.backlog.is_empty() {
            let (oldest, _) = self.backlog.as_slices();
            let part = &oldest[..oldest.len().min(allowance)];
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(&self.stream, part, flags) {
                Ok(sent) => {
                    self.backlog.drain(..sent);
                    allowance -= sent;
                }
                Err(Errno::AGAIN) => self.may_write = false,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}
