//! Taking a socket's datagrams for a group from its ring, and copying them to a leg for each host.

use std::net::SocketAddr;

use rds_proto::cluster::Mgid;
use rds_proto::codec::Field;
use rds_proto::datagram::{Fate, PREFIX_BYTES, Refusal, SocketId};
use rds_proto::local::record::{ReportRecord, Terms};
use rds_sock::shared::layout::{MAX_ROUTES, Route};
use rds_sock::shared::{Consumer, Record, SharedMemory};

use super::NoRoster;
use crate::host::acceptance::open_datagram;
use crate::host::flows::Source;
use crate::host::intake::{RECORD_WORK_BYTES, Stop};
use crate::host::{FlowId, Host};
use crate::limits::{MASTER_WAIT, MIN_FANOUT_BATCH_BYTES, MIN_FANOUT_BYTES};
use crate::store::saved::{Mark, Reached, SavedFanout};
use crate::store::{BLOCK_BYTES, Claim, StoreFull, StoreMemory};

/// What a leg may take from the store beyond the datagrams' bytes: a chunk begun, and one of terms.
const LEG_OVERHEAD_BYTES: u64 = 2 * BLOCK_BYTES as u64;

/// Datagrams in a row on the same terms, and where their copies go. The buffers are reused.
#[derive(Debug, Default)]
pub struct Batch {
    /// Each datagram behind its length.
    bytes: Vec<u8>,
    count: u64,
    /// Each member, and its leg. One that has none is skipped.
    targets: Vec<(SocketAddr, Option<FlowId>)>,
}

impl Batch {
    /// Copies `record` and those like it that follow, until it has `enough`, and returns their terms.
    fn gather(
        &mut self,
        ring: &mut Consumer,
        memory: &impl SharedMemory,
        mut record: Record,
        enough: usize,
    ) -> Result<Terms, Stop> {
        self.bytes.clear();
        self.count = 0;
        let (terms, mut offset, mut len) = open_datagram(memory, record)?;
        loop {
            self.bytes.extend((len as u32).to_be_bytes());
            let start = self.bytes.len();
            self.bytes.resize(start + len, 0);
            memory.read(offset, &mut self.bytes[start..]);
            self.count += 1;
            ring.advance(record);
            // What is wrong with the next record is found again when its turn comes.
            let next = ring
                .peek(memory)
                .ok()
                .flatten()
                .filter(|next| next.tag == record.tag);
            match next.map(|next| (next, open_datagram(memory, next))) {
                Some((next, Ok(opened)))
                    if opened.0 == terms
                        && self.bytes.len() + PREFIX_BYTES + opened.2 <= enough =>
                {
                    (record, offset, len) = (next, opened.1, opened.2);
                }
                _ => return Ok(terms),
            }
        }
    }
}

impl<M: StoreMemory, R: SharedMemory> Host<M, R> {
    pub(in crate::host) fn open_fanout(
        &mut self,
        source: Source,
        group: Mgid,
        claim: Claim,
    ) -> Result<(), Stop> {
        let saved = SavedFanout {
            owner: source.owner,
            route: source.route,
            group,
            id_offset: source.id_offset,
            accepted: source.route_base,
            released: source.route_base.position,
            reached: Reached::below(source.route_base.count),
        };
        self.roster_refusal(source.owner, group)?;
        let record = self.store.new_record(claim)?;
        self.add_fanout(record, saved).map_err(|_| Stop::Empty)
    }

    /// Takes `record`, and as many after it as make a batch. It is all or nothing.
    pub(in crate::host) fn fan_out(
        &mut self,
        fanout: SavedFanout,
        record: Record,
        claim: Claim,
        budget: &mut u64,
    ) -> Result<(), Stop> {
        let mut batch = std::mem::take(&mut self.batch);
        let outcome = self.fan_out_batch(&mut batch, fanout, record, claim, budget);
        self.batch = batch;
        outcome
    }

    fn fan_out_batch(
        &mut self,
        batch: &mut Batch,
        fanout: SavedFanout,
        record: Record,
        claim: Claim,
        budget: &mut u64,
    ) -> Result<(), Stop> {
        let mut refusal = self.roster_refusal(fanout.owner, fanout.group)?;
        batch.targets.clear();
        let addrs = self
            .rosters
            .get(fanout.group)
            .into_iter()
            .flat_map(|roster| roster.addrs());
        batch.targets.extend(addrs.map(|addr| (addr, None)));
        let copies = batch.targets.len().max(1) as u64;

        let socket = self.sockets.get(&fanout.owner).ok_or(Stop::Empty)?;
        let rings = socket.rings.as_ref().ok_or(Stop::Empty)?;
        let (port, mut ring) = (socket.saved.port, rings.send.clone());
        let quota_bytes = self.accounts[&socket.tab].allotment.queue_bytes;
        let enough = (*budget / copies).max(MIN_FANOUT_BATCH_BYTES);
        let terms = batch.gather(&mut ring, &rings.memory, record, enough as usize)?;
        let bytes = batch.bytes.len() as u64;
        let source = Source {
            owner: fanout.owner,
            port,
            route: fanout.route,
            route_base: fanout.accepted,
            id_offset: fanout.id_offset,
            group: Some(fanout.group),
        };

        let room = copies * (bytes + LEG_OVERHEAD_BYTES);
        self.limit_group_budget(fanout.owner, fanout.group);
        if self.is_too_large_to_copy(room) || room > quota_bytes.max(MIN_FANOUT_BYTES) {
            refusal = refusal.or(Some(Refusal::GroupTooLarge));
        }
        if let Some(why) = refusal {
            self.store.check_room(0, Claim::Ledger)?;
            self.report_batch(source, batch.count, None, Fate::Refused(why));
        } else {
            self.store.check_room(room, claim)?;
            self.find_legs(batch, source, claim)?;
            self.copy_to_legs(batch, source, terms);
        }

        let socket = self.sockets.get_mut(&fanout.owner).ok_or(Stop::Empty)?;
        socket.rings.as_mut().ok_or(Stop::Empty)?.send = ring;
        if let Some(fanout) = socket.fanouts.get_mut(&fanout.route) {
            let accepted = &mut fanout.saved.accepted;
            *accepted = Mark {
                position: accepted.position.wrapping_add(bytes),
                count: accepted.count.wrapping_add(batch.count),
            };
            fanout.changed = true;
        }
        socket.saved.accepted_bytes += bytes;
        socket.saved.accepted_datagrams += batch.count;
        self.counters.datagrams_accepted += batch.count;
        *budget = budget
            .saturating_sub(copies * (bytes + RECORD_WORK_BYTES) + batch.count * RECORD_WORK_BYTES);
        Ok(())
    }

    /// Why nothing can be sent to the group now, if there is a reason.
    ///
    /// A client asks about a group before it sends, so only one whose daemon lost its state finds
    /// the members unknown. Its ring then waits for them, for a limited time.
    fn roster_refusal(&mut self, sender: SocketId, group: Mgid) -> Result<Option<Refusal>, Stop> {
        let now = self.now;
        let roster = match self.open_roster(group, self.sharer(sender)) {
            Ok(roster) => roster,
            Err(NoRoster::TooMany) => return Ok(Some(Refusal::TooManyGroups)),
            Err(NoRoster::StoreFull) => return Err(Stop::StoreFull),
        };
        match roster.is_known {
            true => Ok(roster.is_empty().then_some(Refusal::EmptyGroup)),
            false if now - roster.opened_at < MASTER_WAIT => {
                // This keeps the roster open, even if it turns out to be empty.
                self.note_sending(group);
                Err(Stop::Unresolved)
            }
            false => Ok(Some(Refusal::NoMaster)),
        }
    }

    /// Gives each member whose host is up a leg that ends where the batch begins.
    fn find_legs(
        &mut self,
        batch: &mut Batch,
        source: Source,
        claim: Claim,
    ) -> Result<(), StoreFull> {
        for (addr, leg) in &mut batch.targets {
            if self.rosters.absent.contains_key(&addr.ip()) {
                continue;
            }
            let open = self.newest_leg(source, *addr).filter(|&id| {
                self.flows
                    .get(id)
                    .is_some_and(|leg| leg.route_end() == source.route_base)
            });
            *leg = Some(match open {
                Some(id) => id,
                None => {
                    let id = self.new_flow(source, *addr, claim)?;
                    // It is removed again if it stays empty.
                    self.flows.change(id);
                    self.note_progress(id, 0);
                    id
                }
            });
        }
        Ok(())
    }

    fn newest_leg(&self, source: Source, addr: SocketAddr) -> Option<FlowId> {
        let leg = self.flows.newest(source.port, addr)?;
        let saved = &leg.saved;
        ((saved.owner, saved.route, saved.group) == (source.owner, source.route, source.group))
            .then(|| leg.id())
    }

    /// The caller has checked the store's room.
    fn copy_to_legs(&mut self, batch: &Batch, source: Source, terms: Terms) {
        let terms = Terms {
            pin: SocketId::NONE,
            ..terms
        };
        source.group.inspect(|&group| self.note_sending(group));
        for &(addr, leg) in &batch.targets {
            if leg
                .and_then(|id| self.copy_to_leg(batch, id, terms))
                .is_none()
            {
                self.skip(batch, source, addr);
            }
        }
    }

    fn copy_to_leg(&mut self, batch: &Batch, id: FlowId, terms: Terms) -> Option<()> {
        let leg = self.flows.change(id)?;
        let socket = self.sockets.get_mut(&leg.saved.owner)?;
        let (bytes, segments_end) = (batch.bytes.len() as u64, leg.saved.segments.end());
        leg.prepare(&mut self.store, bytes, terms, Claim::Ledger)
            .ok()?;
        self.store.append(&mut leg.saved.queue, &batch.bytes);
        leg.saved.accepted_count += batch.count;
        socket.copied_bytes += bytes;
        socket.segment_bytes += leg.saved.segments.end() - segments_end;
        self.counters.group_copies += batch.count;
        self.stir(id);
        Some(())
    }

    /// The gap belongs after what is queued for the member, if anything is.
    fn skip(&mut self, batch: &Batch, source: Source, addr: SocketAddr) {
        self.report_batch(source, batch.count, Some(addr), Fate::Skipped);
        match self
            .newest_leg(source, addr)
            .and_then(|id| self.flows.change(id))
        {
            Some(leg) => leg.saved.ends_in_gap = true,
            None => drop(
                source
                    .group
                    .inspect(|&group| self.owe_gap(group, addr.ip())),
            ),
        }
    }

    fn report_batch(&mut self, source: Source, count: u64, member: Option<SocketAddr>, fate: Fate) {
        if let Some(group) = source.group {
            let report = ReportRecord {
                destination: group.addr(),
                fate,
                first: source.route_base.count.wrapping_add(source.id_offset),
                count,
                member: member.map(|addr| addr.ip()),
            };
            self.report_to(source.owner, report);
        }
    }

    /// The members of every group that an adopted socket has sent to may have missed what was lost.
    pub(in crate::host) fn note_lost_fanouts(&mut self, id: SocketId, memory: &R) {
        let destinations = (0..MAX_ROUTES as u16)
            .filter_map(Route::at)
            .map(|route| memory.read_array::<{ SocketAddr::BYTES }>(route.destination()))
            .take_while(|bytes| *bytes != [0; SocketAddr::BYTES]);
        for group in destinations.filter_map(|bytes| Mgid::at(SocketAddr::from_bytes(&bytes).ok()?))
        {
            let Ok(roster) = self.open_roster(group, self.sharer(id)) else {
                continue;
            };
            let members: Vec<_> = roster.addrs().collect();
            self.note_sending(group);
            for member in members {
                self.owe_gap(group, member.ip());
            }
        }
    }
}
