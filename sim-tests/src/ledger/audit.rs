//! What can be judged only once datagrams have had time to arrive.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;

use rds_proto::cluster::Mgid;
use rds_proto::datagram::{Fate, PING_PORT};
use rds_proto::local::record::Terms;

use super::{Datagram, Ledger, Parting, Stream};
use crate::ClientId;
use crate::network::host_at;
use crate::payload::NUMBER_BYTES;

impl Datagram {
    pub(super) fn is_numbered(&self) -> bool {
        self.len >= NUMBER_BYTES
    }

    pub(super) fn may_be_given_up(&self) -> bool {
        self.cancelled || self.terms.deadline != Terms::NONE.deadline
    }

    /// Whether nothing accounts for it unless it arrives.
    fn is_owed(&self) -> bool {
        self.report.is_none() && !self.maybe_discarded
    }
}

impl Stream {
    /// Calls `missing` with the numbers of the datagrams that are neither delivered nor reported.
    fn find_missing(&self, mut missing: impl FnMut(usize)) {
        // A group has port 0 too.
        if self.to.port() == PING_PORT {
            return;
        }
        let mut gap_start = 0;
        for (number, datagram) in self.datagrams.iter().enumerate() {
            if datagram.arrived {
                self.check_gap(gap_start..number, &mut missing);
                gap_start = number + 1;
            } else if datagram.is_numbered() && datagram.is_owed() {
                missing(number);
            }
        }
        self.check_gap(gap_start..self.datagrams.len(), &mut missing);
    }

    /// Datagrams without a number can only be counted, between the numbered ones that arrived.
    fn check_gap(&self, gap: Range<usize>, missing: impl FnMut(usize)) {
        let arrived = self.unnumbered.get(&gap.start).copied().unwrap_or(0);
        let sent = (gap.clone()).filter(|&number| !self.datagrams[number].is_numbered());
        let possible = (sent.clone())
            .filter(|&number| matches!(self.datagrams[number].report, None | Some(Fate::Unknown)));
        assert!(
            arrived <= possible.count(),
            "P1: too many tiny datagrams from {:?} arrived at {} among numbers {gap:?}",
            self.from,
            self.to,
        );
        let owed = sent.filter(|&number| self.datagrams[number].is_owed());
        owed.skip(arrived).for_each(missing);
    }
}

impl Ledger {
    pub fn hosts_sending_to(&self, to: SocketAddr) -> u64 {
        let streams = self.streams.iter().filter(|stream| stream.to == to);
        let hosts = streams.map(|stream| host_at(self.sockets[stream.from.0].addr.ip()));
        BTreeSet::from_iter(hosts).len() as u64
    }

    /// A group counts once for each host.
    pub fn destinations_of(&self, from: ClientId) -> u64 {
        let streams = self.streams.iter().filter(|stream| stream.from == from);
        let copies = |stream: &Stream| Mgid::at(stream.to).map_or(1, |_| self.lives.len() as u64);
        streams.map(copies).sum()
    }

    /// A datagram of an open socket that has no fate yet, among the streams that `is_due` picks.
    pub fn find_unsettled(&self, is_due: impl Fn(ClientId, SocketAddr) -> bool) -> Option<String> {
        let due = (self.streams.iter()).filter(|stream| {
            stream.to.port() != PING_PORT
                && self.sockets[stream.from.0].open
                && is_due(stream.from, stream.to)
        });
        let mut found = None;
        for stream in due {
            stream.find_missing(|number| {
                found.get_or_insert((number, stream.from, stream.to));
            });
        }
        found.map(|(number, from, to)| format!("number {number} from {from:?} to {to} has no fate"))
    }

    /// Checks that every datagram was delivered or reported, or else failed after its socket closed
    /// and is among the `failures` that its host counted.
    pub fn audit(&self, failures: &[u64]) {
        assert_eq!(self.find_untold_miss(), None);
        let mut failed = vec![0; failures.len()];
        for stream in &self.streams {
            let socket = &self.sockets[stream.from.0];
            let host = host_at(socket.addr.ip());
            let failed = &mut failed[host];
            // A client that outlives its daemon's state writes reports that no daemon counts.
            if self.lives[host] == 0 {
                let reported = |datagram: &&Datagram| datagram.report.is_some();
                *failed += stream.datagrams.iter().filter(reported).count() as u64;
            }
            stream.find_missing(|number| match socket.parting {
                Some(parting) if !stream.datagrams[number].flushed => {
                    *failed += u64::from(parting == Parting::Orderly);
                }
                _ => stream.condemn(number, "P1: neither delivered nor reported"),
            });
        }
        for (host, (failed, counted)) in failed.iter().zip(failures).enumerate() {
            assert!(
                failed <= counted,
                "P1: {failed} datagrams of host {host} failed, and it counted {counted}"
            );
        }
    }
}
