//! Datagram ids, and reports on the datagrams that were not delivered.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use rds_proto::cluster::Mgid;
use rds_proto::datagram::Fate;
use rds_proto::local::record::ReportRecord;

/// Names one datagram that a socket sent.
///
/// ```
/// # use rds_sock::{RdsSocket, SendOptions};
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// # let addr = socket.local_addr();
/// let id = socket.send_with(b"hello", addr, SendOptions::new())?;
/// let unconfirmed = std::collections::HashMap::from([(id, "a greeting")]);
/// assert!(unconfirmed.contains_key(&id));
/// # Ok(()) });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DatagramId {
    destination: SocketAddr,
    sequence: u64,
}

impl DatagramId {
    pub(crate) fn new(destination: SocketAddr, sequence: u64) -> Self {
        Self {
            destination,
            sequence,
        }
    }

    /// Where it was sent.
    ///
    /// ```
    /// # use rds_sock::{RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let id = socket.send_with(b"hello", addr, SendOptions::new())?;
    /// assert_eq!(id.destination(), addr);
    /// # Ok(()) });
    /// ```
    pub fn destination(&self) -> SocketAddr {
        self.destination
    }

    /// Rises with each datagram to the same destination, usually by one. Datagrams to different
    /// destinations may have the same number.
    ///
    /// ```
    /// # use rds_sock::{RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// let id = socket.send_with(b"hello", addr, SendOptions::new())?;
    /// let next = socket.send_with(b"again", addr, SendOptions::new())?;
    /// assert!(next.sequence() > id.sequence());
    /// # Ok(()) });
    /// ```
    pub fn sequence(&self) -> u64 {
        self.sequence
    }
}

/// The common fate of one or more datagrams in a row to one destination.
///
/// ```
/// # use rds_sock::{Error, Fate, RdsSocket, Refusal};
/// # test_daemon::run(|| {
/// # let socket = RdsSocket::bind(4000)?;
/// let nobody = (socket.local_addr().ip(), 9);
/// socket.send_to(b"hello", nobody)?;
/// let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
/// assert_eq!(reports[0].fate(), Fate::Refused(Refusal::NoSocket));
/// eprintln!("{}", reports[0]);
/// # Ok(()) });
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    destination: SocketAddr,
    sequences: Range<u64>,
    fate: Fate,
    member: Option<IpAddr>,
}

impl Report {
    /// Where they were sent.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// assert_eq!(report.destination(), id.destination());
    /// # Ok(()) });
    /// ```
    pub fn destination(&self) -> SocketAddr {
        self.destination
    }

    /// If they were sent to a group: the member host that this is about. The other members got
    /// them, or have reports of their own. `None` means every member.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// assert_eq!(report.member(), None); // It was not sent to a group.
    /// # Ok(()) });
    /// ```
    pub fn member(&self) -> Option<IpAddr> {
        self.member
    }

    /// What became of them.
    ///
    /// ```
    /// # use rds_sock::{Error, Fate, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// let may_have_arrived = report.fate() == Fate::Unknown;
    /// # assert!(!may_have_arrived);
    /// # Ok(()) });
    /// ```
    pub fn fate(&self) -> Fate {
        self.fate
    }

    /// How many they are.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// assert_eq!(report.count(), report.ids().count() as u64);
    /// # Ok(()) });
    /// ```
    pub fn count(&self) -> u64 {
        self.sequences.end - self.sequences.start
    }

    /// Whether `id` is one of them.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// assert!(report.covers(id));
    /// # Ok(()) });
    /// ```
    pub fn covers(&self, id: DatagramId) -> bool {
        id.destination == self.destination && self.sequences.contains(&id.sequence)
    }

    /// Their ids, in the order sent.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket, SendOptions};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let nobody = (socket.local_addr().ip(), 9);
    /// # let id = socket.send_with(b"hello", nobody, SendOptions::new())?;
    /// # let Err(Error::Undelivered(reports)) = socket.flush() else { panic!() };
    /// # let report = &reports[0];
    /// assert_eq!(report.ids().collect::<Vec<_>>(), [id]);
    /// # Ok(()) });
    /// ```
    pub fn ids(&self) -> impl Iterator<Item = DatagramId> + use<> {
        let destination = self.destination;
        self.sequences.clone().map(move |sequence| DatagramId {
            destination,
            sequence,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.sequences;
        match self.count() {
            1 => write!(f, "datagram {start} to ")?,
            _ => write!(f, "datagrams {start} to {} for ", end - 1)?,
        }
        match (Mgid::at(self.destination), self.member) {
            (Some(group), Some(member)) => write!(f, "{member} in group/{group}")?,
            (Some(group), None) => write!(f, "group/{group}")?,
            (None, _) => write!(f, "{}", self.destination)?,
        }
        write!(f, ": {}", self.fate)
    }
}

/// Reports not yet read, with neighbours of one fate merged. They are kept by destination, member
/// and first sequence number.
#[derive(Debug, Default)]
pub(crate) struct UnreadReports(BTreeMap<(SocketAddr, Option<IpAddr>, u64), Report>);

impl UnreadReports {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn add(&mut self, record: ReportRecord) {
        let ReportRecord {
            destination,
            fate,
            first,
            count,
            member,
        } = record;
        let key = |sequence| (destination, member, sequence);
        let mut end = first.saturating_add(count);
        if let Some(after) = self.0.get(&key(end)).filter(|after| after.fate == fate) {
            let start_of_after = std::mem::replace(&mut end, after.sequences.end);
            self.0.remove(&key(start_of_after));
        }
        match self.0.range_mut(key(0)..key(first)).next_back() {
            Some((_, before)) if before.fate == fate && before.sequences.end == first => {
                before.sequences.end = end;
            }
            _ => {
                self.0.insert(
                    key(first),
                    Report {
                        destination,
                        sequences: first..end,
                        fate,
                        member,
                    },
                );
            }
        }
    }

    pub(crate) fn take(&mut self, only: Option<SocketAddr>) -> Option<Report> {
        let (&first, _) = match only {
            Some(to) => (self.0.range((to, None, 0)..).next()).filter(|(key, _)| key.0 == to),
            None => self.0.first_key_value(),
        }?;
        self.0.remove(&first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(records: &[(u16, Fate, u64, u64)]) -> Vec<(u16, Fate, Range<u64>)> {
        let mut reports = UnreadReports::default();
        for &(port, fate, first, count) in records {
            let destination = SocketAddr::from(([192, 0, 2, 1], port));
            reports.add(ReportRecord {
                destination,
                fate,
                first,
                count,
                member: None,
            });
        }
        std::iter::from_fn(|| reports.take(None))
            .map(|report| (report.destination.port(), report.fate, report.sequences))
            .collect()
    }

    #[test]
    fn neighbours_of_one_fate_merge_in_any_order() {
        let fate = Fate::Expired;
        assert_eq!(
            merged(&[(1, fate, 0, 2), (1, fate, 5, 1), (1, fate, 2, 3)]),
            [(1, fate, 0..6)]
        );
    }

    #[test]
    fn a_gap_another_fate_or_another_destination_keeps_reports_apart() {
        let (a, b) = (Fate::Expired, Fate::Unknown);
        assert_eq!(
            merged(&[(1, a, 0, 1), (1, a, 2, 1), (1, b, 3, 1), (2, b, 4, 1)]),
            [(1, a, 0..1), (1, a, 2..3), (1, b, 3..4), (2, b, 4..5)]
        );
    }
}
