//! Receiving: gathering runs from messages, deciding their fate once, and acknowledging it.

use std::net::SocketAddr;

use rds_ib::Time;
use rds_proto::codec::{Field, Reader, Writer};
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, PREFIX_BYTES, Refusal, count_datagrams};
use rds_proto::local::record::Origin;
use rds_proto::session::{DataFrame, MAX_RUN_BYTES, RunHeader, RunKind, run_span};
use rds_sock::shared::SharedMemory;

use super::grants::Grants;
use super::stream::Partial;
use super::{Failure, Stream};
use crate::host::{Body, Host};
use crate::limits::{ACK_BYTES, ACK_DELAY, MAX_UNACKED_RUNS};
use crate::store::saved::{LoggedRefusal, Saved, SavedPartial};
use crate::store::{Claim, Cursor, Queue, Store, StoreMemory};

/// A run of which some has arrived. It counts for nothing until it is whole, so after a failure the
/// stream resumes at its start.
#[derive(Debug)]
struct Arrival {
    header: RunHeader,
    /// The credit that it took on this connection.
    cost: u64,
    body: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Inbound {
    current: Option<Arrival>,
    prepaid_until: u64,
    /// The offset in our last `Ack` on this connection.
    acked: Option<u64>,
    ack_by: Option<Time>,
    ack_requested_at: u64,
    /// At the first refusal that this connection has not carried.
    pub refusal_cursor: Cursor,
}

impl Inbound {
    pub fn new(stream: &Stream, prepaid_until: u64) -> Self {
        Self {
            current: None,
            prepaid_until,
            acked: None,
            ack_by: None,
            ack_requested_at: 0,
            refusal_cursor: stream.saved.refusals.front(),
        }
    }

    /// When an acknowledgement must leave, if it has found no data to ride on.
    pub fn ack_deadline(&self, stream: &Stream) -> Option<Time> {
        let received = stream.saved.received;
        let urgent = self.acked.is_none_or(|acked| {
            received - acked >= ACK_BYTES || (acked + 1..=received).contains(&self.ack_requested_at)
        });
        if urgent || self.refusal_cursor.position() < stream.saved.refusals.end() {
            Some(Time::ZERO)
        } else {
            self.ack_by
        }
    }

    pub fn request_ack(&mut self, stream: &Stream, offset: u64) {
        if self.acked.is_some_and(|acked| {
            (acked + 1..=stream.saved.received).contains(&self.ack_requested_at)
        }) {
            // The earlier request is due, and must not wait for this one.
            self.owe_ack_now();
        }
        self.ack_requested_at = offset;
    }

    /// Has an `Ack` sent at once.
    pub fn owe_ack_now(&mut self) {
        self.ack_by = Some(Time::ZERO);
    }

    /// Has an `Ack` sent soon, though nothing more has arrived.
    pub fn owe_ack(&mut self, now: Time) {
        self.ack_by.get_or_insert(now + ACK_DELAY);
    }

    /// Writes the refusals not yet sent, then the `Ack` that passes them, if it has anything new to
    /// say. False means that the message filled first.
    pub fn write_ack(
        &mut self,
        stream: &Stream,
        store: &Store<impl StoreMemory>,
        out: &mut Writer<'_>,
    ) -> bool {
        let (received, settled) = (stream.saved.received, stream.saved.settled);
        if self.acked == Some(received) && self.ack_by.is_none() {
            return true;
        }
        while out.room() >= DataFrame::BYTES {
            match store.read_entry(&stream.saved.refusals, &mut self.refusal_cursor) {
                Ok(LoggedRefusal { offset, why }) => out.put(&DataFrame::Refused { offset, why }),
                Err(_) => {
                    out.put(&DataFrame::Ack { received, settled });
                    (self.acked, self.ack_by) = (Some(received), None);
                    return true;
                }
            }
        }
        false
    }

    pub fn begin_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        grants: &mut Grants,
        host: &mut Host<M, R>,
        header: RunHeader,
        message: &mut Reader<'_>,
    ) -> Result<(), Failure> {
        let body_bytes = usize::from(header.body_bytes);
        if self.current.is_some() {
            return Err(Failure::Protocol("it began a run within another"));
        }
        if !(1..=MAX_RUN_BYTES).contains(&body_bytes)
            || header.datagram_bytes as usize > MAX_DATAGRAM_BYTES
        {
            return Err(Failure::Protocol("it sent a run of an illegal size"));
        }
        let cost = if stream.saved.received < self.prepaid_until {
            0
        } else {
            header.cost()
        };
        if cost > 0 {
            grants.charge(host, header.destination_port, cost)?;
        }
        let start = message.take_up_to(body_bytes);
        if start.len() == body_bytes {
            return self.take_run(stream, grants, host, header, cost, start);
        }
        let mut body = host.run_buffers.take();
        body.extend_from_slice(start);
        self.current = Some(Arrival { header, cost, body });
        Ok(())
    }

    #[inline]
    pub fn continue_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        grants: &mut Grants,
        host: &mut Host<M, R>,
        message: &mut Reader<'_>,
    ) -> Result<(), Failure> {
        let run = self.current.as_mut().ok_or(Failure::Protocol(
            "it continued a run that it had not begun",
        ))?;
        run.body.extend_from_slice(
            message.take_up_to(usize::from(run.header.body_bytes) - run.body.len()),
        );
        let Some(run) = self
            .current
            .take_if(|run| run.body.len() == usize::from(run.header.body_bytes))
        else {
            return Ok(());
        };
        let taken = self.take_run(stream, grants, host, run.header, run.cost, &run.body);
        host.run_buffers.give_back(run.body);
        taken
    }

    pub fn void_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        grants: &mut Grants,
        host: &mut Host<M, R>,
        ports: (u16, u16),
        body_bytes: u16,
    ) {
        if let Some(run) = self.current.take() {
            grants.release(host, run.header.destination_port, run.cost);
            host.run_buffers.give_back(run.body);
        }
        abandon_partial(stream, grants, host, ports);
        host.announce_gap(ports.1, stream.peer());
        stream.saved.received += run_span(body_bytes);
        self.owe_ack(host.now);
    }

    /// Acts on a whole run. If it fails, nothing has changed.
    fn take_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        grants: &mut Grants,
        host: &mut Host<M, R>,
        header: RunHeader,
        cost: u64,
        body: &[u8],
    ) -> Result<(), Failure> {
        // Twice the sender's own limit, since its confirmations trail its acknowledgements.
        if stream.saved.refusals.len() > 2 * MAX_UNACKED_RUNS * LoggedRefusal::BYTES as u64 {
            return Err(Failure::Protocol("it does not confirm refusals"));
        }
        let refusal = match header.kind {
            RunKind::Whole => {
                let datagrams = count_datagrams(body)?;
                host.check_delivery(header.destination_port, body.len() as u64)?;
                grants.release(host, header.destination_port, cost);
                deliver(stream, host, header, datagrams, Body::Bytes(body))
            }
            RunKind::First => {
                begin_partial(stream, grants, host, header, cost, body)?;
                None
            }
            RunKind::Next => extend_partial(
                stream,
                grants,
                host,
                (header.source_port, header.destination_port),
                body,
            )?,
        };
        stream.saved.received += run_span(header.body_bytes);
        if let Some(why) = refusal {
            host.store.push(
                &mut stream.saved.refusals,
                &LoggedRefusal {
                    offset: stream.saved.received,
                    why,
                },
            );
        }
        host.counters.runs_received += 1;
        self.owe_ack(host.now);
        Ok(())
    }
}

fn deliver<M: StoreMemory, R: SharedMemory>(
    stream: &Stream,
    host: &mut Host<M, R>,
    header: RunHeader,
    datagrams: u32,
    body: Body<'_>,
) -> Option<Refusal> {
    let addr = SocketAddr::new(stream.peer(), header.source_port);
    host.deliver(
        Origin {
            addr,
            id: header.source,
            reserved: 0,
            datagrams,
        },
        header.destination_port,
        header.pin,
        body,
    )
}

fn abandon_partial<M: StoreMemory, R: SharedMemory>(
    stream: &mut Stream,
    grants: &mut Grants,
    host: &mut Host<M, R>,
    ports: (u16, u16),
) {
    if let Some(credit) = stream.drop_partial(&mut host.store, ports) {
        grants.release(host, ports.1, credit);
        host.counters.partial_datagrams_dropped += 1;
    }
}

fn begin_partial<M: StoreMemory, R: SharedMemory>(
    stream: &mut Stream,
    grants: &mut Grants,
    host: &mut Host<M, R>,
    first: RunHeader,
    credit: u64,
    body: &[u8],
) -> Result<(), Failure> {
    if u32::from_bytes(body)? != first.datagram_bytes
        || body.len() >= PREFIX_BYTES + first.datagram_bytes as usize
    {
        return Err(Failure::Protocol(
            "its first fragment does not fit its datagram's length",
        ));
    }
    // It takes a chunk and a record, so it must have paid for as much.
    if body.len() < MAX_RUN_BYTES / 2 {
        return Err(Failure::Protocol("its first fragment is too short"));
    }
    host.store.check_room(body.len() as u64, Claim::Promised)?;
    let record = host.store.new_record(Claim::Promised)?;
    let ports = (first.source_port, first.destination_port);
    abandon_partial(stream, grants, host, ports);
    let mut saved = SavedPartial {
        peer: stream.peer(),
        first,
        bytes: Queue::default(),
    };
    host.store.append(&mut saved.bytes, body);
    host.store.put(record, &Saved::Partial { partial: saved });
    stream.partials.insert(
        ports,
        Partial {
            record,
            saved,
            credit,
        },
    );
    Ok(())
}

/// Adds a fragment, and delivers the datagram if that completes it.
fn extend_partial<M: StoreMemory, R: SharedMemory>(
    stream: &mut Stream,
    grants: &mut Grants,
    host: &mut Host<M, R>,
    ports: (u16, u16),
    body: &[u8],
) -> Result<Option<Refusal>, Failure> {
    let partial = stream
        .partials
        .get_mut(&ports)
        .ok_or(Failure::Protocol("it sent a fragment of no datagram"))?;
    let first = partial.saved.first;
    let len = PREFIX_BYTES + first.datagram_bytes as usize;
    let left = (len.checked_sub(partial.saved.bytes.len() as usize + body.len())).ok_or(
        Failure::Protocol("its fragments are longer than their datagram"),
    )?;
    if left > 0 {
        host.store.check_room(body.len() as u64, Claim::Promised)?;
        host.store.append(&mut partial.saved.bytes, body);
        host.store.put(
            partial.record,
            &Saved::Partial {
                partial: partial.saved,
            },
        );
        return Ok(None);
    }
    host.check_delivery(first.destination_port, (len + body.len()) as u64)?;
    host.store.append(&mut partial.saved.bytes, body);
    let queue = partial.saved.bytes;
    let refusal = deliver(
        stream,
        host,
        first,
        1,
        Body::Stored {
            queue,
            at: queue.front(),
            len,
        },
    );
    if let Some(credit) = stream.drop_partial(&mut host.store, ports) {
        grants.release(host, first.destination_port, credit);
    }
    Ok(refusal)
}
