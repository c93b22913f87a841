//! Listings of the cluster, for clients that have no socket.

use std::net::IpAddr;

use rds_ib::Hca;
use rds_ib::subnet::QueryId;
use rds_ib::subnet::limits::MAX_QUERIES;
use rds_proto::cluster::{Listing, PathEntry, Query};
use rds_proto::local::Denial;

use super::Directory;
use crate::session::Sessions;

/// Tells the answer to one query from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueryTicket(u64);

impl Directory {
    pub fn query(&mut self, query: Query) -> Result<QueryTicket, Denial> {
        if self.queries.len() >= MAX_QUERIES {
            let why = format!("it has its limit of {MAX_QUERIES} questions before the master");
            return Err(Denial::Exhausted(why));
        }
        self.last_query += 1;
        let ticket = QueryTicket(self.last_query);
        self.queries
            .insert(self.subnet.query(query), (ticket, query));
        Ok(ticket)
    }

    pub fn next_listing(&mut self) -> Option<(QueryTicket, Result<Listing, Denial>)> {
        self.listings.pop_front()
    }

    pub(super) fn note_listing(
        &mut self,
        sessions: &Sessions,
        hca: &mut impl Hca,
        id: QueryId,
        listing: Listing,
    ) {
        let Some((ticket, query)) = self.queries.remove(&id) else {
            return;
        };
        let listing = match (query, listing) {
            (Query::Paths(addr), Listing::Paths(records)) => paths(sessions, hca, addr, &records),
            (_, listing) => listing,
        };
        self.listings.push_back((ticket, Ok(listing)));
    }

    pub(super) fn give_up_queries(&mut self, sessions: &Sessions, hca: &mut impl Hca) {
        while let Some((id, (ticket, query))) = self.queries.pop_first() {
            self.subnet.forget_query(id);
            let listing = match query {
                Query::Paths(addr) => Ok(paths(sessions, hca, addr, &[])),
                _ => Err(Denial::NoMaster(self.subnet.why_masterless())),
            };
            self.listings.push_back((ticket, listing));
        }
    }
}

/// The adapter's ways to the node that has `addr`, with what the master's `records` add.
fn paths(sessions: &Sessions, hca: &mut impl Hca, addr: IpAddr, records: &[PathEntry]) -> Listing {
    let node = records.first().map_or(addr, |primary| primary.remote);
    let mut ports: Vec<IpAddr> = Vec::new();
    for record in records {
        if !ports.contains(&record.remote) {
            ports.push(record.remote);
        }
    }
    if hca.known_ports(node).len() < ports.len() {
        hca.learn_ports(&ports);
    }
    let mut paths = hca.paths(node, sessions.data_channel(node));
    for path in &mut paths {
        let from = records.iter().find(|record| record.local == path.local);
        let to = records.iter().find(|record| record.remote == path.remote);
        path.local_lid = from.and_then(|record| record.local_lid);
        path.remote_lid = to.and_then(|record| record.remote_lid);
    }
    Listing::Paths(paths)
}
