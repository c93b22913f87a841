//! Sending: cutting runs from the flows in turn, and packing them into full messages.

use std::collections::VecDeque;

use rds_ib::Time;
use rds_proto::codec::{Field, Writer};
use rds_proto::datagram::{PING_PORT, PREFIX_BYTES};
use rds_proto::session::{
    DELIVERY_OVERHEAD, DataFrame, MAX_RUN_BYTES, RunHeader, RunKind, run_span,
};
use rds_sock::shared::SharedMemory;

use super::Stream;
use super::greeting::Resumption;
use super::lanes::Lanes;
use crate::host::{Flow, FlowId, Host};
use crate::store::saved::LoggedRun;
use crate::store::{Claim, Cursor, Store, StoreFull, StoreMemory};

/// The room that the start of a run needs: its frame, and a byte of its body.
const RUN_START_BYTES: usize = 1 + RunHeader::BYTES + 1;

/// The run that is being written into messages.
#[derive(Debug)]
struct Transmission {
    run: LoggedRun,
    /// In the flow's queue.
    cursor: Cursor,
    left: usize,
    begun: bool,
    /// The credit that it took on this connection.
    cost: u64,
}

#[derive(Debug)]
pub(super) struct Outbound {
    /// The end of the last run that was written whole.
    pub offset: u64,
    /// At the first logged run that this connection has not begun.
    log_cursor: Cursor,
    current: Option<Transmission>,
    pub lanes: Lanes,
    /// Frames that go before any more of the stream.
    pub frames: VecDeque<DataFrame>,
    ack_requested_to: u64,
    /// When to try again, after finding the store full.
    pub retry_at: Option<Time>,
}

impl Outbound {
    pub fn new(resumption: Resumption, allowance: u64) -> Self {
        Self {
            offset: resumption.offset,
            log_cursor: resumption.log_cursor,
            current: None,
            lanes: Lanes::new(allowance),
            frames: VecDeque::new(),
            ack_requested_to: 0,
            retry_at: None,
        }
    }

    /// Whether `write` is likely to find something.
    pub fn has_work(&self, stream: &Stream) -> bool {
        !self.frames.is_empty()
            || self.offset < stream.saved.sent
            || (!stream.ready.is_empty() && stream.has_window())
    }

    /// Asks for everything logged so far to be acknowledged without delay.
    pub fn hurry(&mut self, stream: &Stream) {
        let offset = stream.saved.sent;
        if std::mem::replace(&mut self.ack_requested_to, offset) != offset {
            self.frames.push_back(DataFrame::AckRequest { offset });
        }
    }

    /// Closes idle lanes, and returns whether to sweep again.
    pub fn sweep_lanes(&mut self) -> bool {
        let busy = self
            .current
            .as_ref()
            .map(|current| current.run.header.destination_port);
        self.lanes.sweep(busy, &mut self.frames)
    }

    /// Fills the rest of a message. One that is followed by another is padded to the end, since a
    /// short packet would end the batch that it is sent in.
    pub fn write<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
        out: &mut Writer<'_>,
    ) {
        while out.room() > 0 {
            if let Some(frame) = self.frames.front() {
                if out.room() < DataFrame::BYTES {
                    return pad(out);
                }
                out.put(frame);
                self.frames.pop_front();
            } else if self.current.is_some() {
                if out.room() < RUN_START_BYTES {
                    return pad(out);
                }
                self.write_current(stream, host, out);
            } else {
                self.current = self.next_run(stream, host);
                if self.current.is_none() && self.frames.is_empty() {
                    return;
                }
            }
        }
    }

    #[inline]
    fn write_current<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
        out: &mut Writer<'_>,
    ) {
        let Some(current) = &mut self.current else {
            return;
        };
        let header = current.run.header;
        match host
            .flows
            .get(FlowId(current.run.flow))
            .filter(|flow| flow.holds(&current.run))
        {
            Some(flow) => {
                let begun = std::mem::replace(&mut current.begun, true);
                // Apart, so that the usual frame compiles to one byte's store.
                if begun {
                    out.put(&DataFrame::More)
                } else {
                    out.put(&DataFrame::Run { header })
                }
                let len = current.left.min(out.room());
                host.store
                    .read(&flow.saved.queue, &mut current.cursor, out.claim(len));
                // A deep queue has left the cache. So the next packet's bytes are sent for now.
                host.store.prefetch(&flow.saved.queue, current.cursor, len);
                current.left -= len;
                if current.left > 0 {
                    return;
                }
            }
            None => {
                let RunHeader {
                    source_port,
                    destination_port,
                    body_bytes,
                    ..
                } = header;
                out.put(&DataFrame::Void {
                    source_port,
                    destination_port,
                    body_bytes,
                });
                if !current.begun && current.cost > 0 {
                    self.lanes
                        .refund(destination_port, current.cost, &mut stream.ready);
                }
                host.counters.runs_voided += 1;
            }
        }
        self.offset += run_span(header.body_bytes);
        self.current = None;
    }

    /// The next run in the log, or else a new one.
    fn next_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
    ) -> Option<Transmission> {
        if self.offset == stream.saved.sent {
            return self.cut_run(stream, host).unwrap_or_else(|StoreFull| {
                self.retry_at = Some(host.note_store_full());
                None
            });
        }
        let run: LoggedRun = host
            .store
            .read_entry(&stream.saved.log, &mut self.log_cursor)
            .ok()?;
        let mut cursor = Cursor::default();
        if let Some(flow) = host
            .flows
            .get(FlowId(run.flow))
            .filter(|flow| flow.holds(&run))
        {
            cursor = flow.saved.queue.front();
            host.store
                .seek(&flow.saved.queue, &mut cursor, run.start.position);
            host.counters.runs_resent += 1;
        }
        Some(Transmission {
            run,
            cursor,
            left: run.header.body_bytes.into(),
            begun: false,
            cost: 0,
        })
    }

    /// Takes a run from the next flow that has credit, and logs it.
    fn cut_run<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
    ) -> Result<Option<Transmission>, StoreFull> {
        while stream.has_window()
            && let Some(&id) = stream.ready.front()
        {
            host.store.check_room(0, Claim::Ledger)?;
            stream.ready.pop_front();
            let Some(flow) = host.flows.get(id).filter(|flow| flow.has_unsent()) else {
                if let Some(flow) = host.flows.get_mut(id) {
                    flow.in_line = false;
                }
                continue;
            };
            let port = flow.saved.destination.port();
            if flow.saved.group.is_some() && host.take_gap_before(id) {
                stream.ready.push_front(id);
                stream.log_withdrawal(&mut host.store, PING_PORT, port)?;
                return Ok(self.next_run(stream, host));
            }
            let Some(flow) = host.flows.get(id) else {
                continue;
            };
            let (run, fragment_left) = plan_run(
                flow,
                &host.store,
                self.lanes.balance(port, &mut self.frames),
            );
            let cost = run.header.cost();
            if cost > 0
                && !self
                    .lanes
                    .spend(port, cost, id, &host.flows, &mut self.frames)
            {
                host.counters.credit_waits += 1;
                continue;
            }

            let Some(flow) = host.flows.change(id) else {
                continue;
            };
            let cursor = flow.cursor();
            flow.pass(
                &host.store,
                run.header.body_bytes.into(),
                run.datagrams.into(),
                fragment_left,
            );
            let awaited =
                (run.start.position + 1..=flow.saved.next.position).contains(&flow.hurry_until);
            flow.in_line = flow.has_unsent();
            if flow.in_line {
                stream.ready.push_back(id);
            }
            stream.last_served = Some(id);
            stream.log(&mut host.store, &run);
            host.store.seek(
                &stream.saved.log,
                &mut self.log_cursor,
                stream.saved.log.end(),
            );
            host.counters.runs_sent += 1;
            if awaited {
                self.hurry(stream);
            }
            return Ok(Some(Transmission {
                run,
                cursor,
                left: run.header.body_bytes.into(),
                begun: false,
                cost,
            }));
        }
        Ok(None)
    }
}

/// The run that `flow` would send next with `balance` to spend, and what it would leave of a datagram.
fn plan_run(flow: &Flow, store: &Store<impl StoreMemory>, balance: u64) -> (LoggedRun, u32) {
    let max_bytes = MAX_RUN_BYTES as u64;
    let (kind, bytes, datagrams) = match u64::from(flow.saved.fragment_left) {
        0 => {
            let (bytes, datagrams) = flow.next_batch(
                store,
                max_bytes.min(balance.saturating_sub(DELIVERY_OVERHEAD)),
            );
            (
                if bytes > max_bytes {
                    RunKind::First
                } else {
                    RunKind::Whole
                },
                bytes,
                datagrams,
            )
        }
        left => (RunKind::Next, left, 1),
    };
    // Equal fragments spare a datagram just over a multiple of the limit a tiny last run.
    let body_bytes = bytes.div_ceil(bytes.div_ceil(max_bytes));
    let header = RunHeader {
        kind,
        source_port: flow.saved.source_port,
        destination_port: flow.saved.destination.port(),
        body_bytes: body_bytes as u16,
        datagram_bytes: if kind == RunKind::First {
            (bytes - PREFIX_BYTES as u64) as u32
        } else {
            0
        },
        source: flow.saved.owner,
        pin: flow.next_pin(),
    };
    let datagrams = if body_bytes == bytes {
        datagrams as u32
    } else {
        0
    };
    (
        LoggedRun {
            header,
            flow: flow.saved.id,
            start: flow.saved.next,
            datagrams,
        },
        (bytes - body_bytes) as u32,
    )
}

fn pad(out: &mut Writer<'_>) {
    while out.room() > 0 {
        out.put(&DataFrame::Pad);
    }
}
