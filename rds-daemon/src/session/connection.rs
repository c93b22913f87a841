//! One pair of channels, and all that lasts only as long as they do.

use std::collections::VecDeque;

use rds_ib::{ChannelId, Hca, SendStatus, Time};
use rds_proto::codec::{Field, Reader, Writer};
use rds_proto::session::{ControlFrame, DataFrame, Hello, Role, SocketWatch};
use rds_sock::shared::SharedMemory;

use super::grants::Grants;
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::{Failure, Liveness, SessionKey, Stream, greeting};
use crate::host::Host;
use crate::limits::MAX_WAITING_FRAMES;
use crate::store::StoreMemory;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Channel {
    pub id: Option<ChannelId>,
    pub established: bool,
    /// The adapter will say when it can take more.
    pub blocked: bool,
}

impl Channel {
    /// Has `fill` write messages, if the channel can take any.
    fn send(&mut self, hca: &mut impl Hca, now: Time, mut fill: impl FnMut(&mut Writer<'_>)) {
        if let Some(id) = self.id.filter(|_| self.established && !self.blocked) {
            let status = hca.send(now, id, &mut |buffer| {
                let mut out = Writer::new(buffer);
                fill(&mut out);
                out.written()
            });
            self.blocked = status == SendStatus::Blocked;
        }
    }
}

/// The two directions, once the peer has said where they resume.
#[derive(Debug)]
pub(super) struct Duplex {
    pub outbound: Outbound,
    pub inbound: Inbound,
}

#[derive(Debug)]
pub(super) struct Connection {
    /// What the two channels' requests had in common.
    pub attempt: u64,
    pub dialled: bool,
    pub opened_at: Time,
    pub data: Channel,
    pub control: Channel,
    pub duplex: Option<Duplex>,
    pub grants: Grants,
    pub control_frames: VecDeque<ControlFrame>,
    pub sweep_at: Option<Time>,
    /// When to ask the master for another way to the peer, if the call is still unanswered.
    pub unreached_at: Option<Time>,
    /// Whether the stream has moved on it, which shows that dialling was worth while.
    pub productive: bool,
    /// How many of this host's sockets the peer watches.
    pub watch_count: usize,
    hello_sent: bool,
    probe_unanswered: bool,
}

/// A change in what the peer watches: true to begin, false to end.
pub(super) type WatchChange = (SocketWatch, bool);

impl Connection {
    pub fn new<M: StoreMemory, R: SharedMemory>(
        key: SessionKey,
        host: &mut Host<M, R>,
        attempt: u64,
        dialled: bool,
    ) -> Self {
        Self {
            attempt,
            dialled,
            opened_at: host.now,
            data: Channel::default(),
            control: Channel::default(),
            duplex: None,
            grants: Grants::new(key, greeting::allowance(host)),
            control_frames: VecDeque::new(),
            sweep_at: None,
            unreached_at: None,
            productive: false,
            watch_count: 0,
            hello_sent: false,
            probe_unanswered: false,
        }
    }

    pub fn channel(&mut self, role: Role) -> &mut Channel {
        match role {
            Role::Data => &mut self.data,
            Role::Control => &mut self.control,
        }
    }

    pub fn is_up(&self) -> bool {
        self.duplex.is_some() && self.control.established
    }

    /// Whether we have called, and heard nothing yet.
    pub fn is_ringing(&self) -> bool {
        self.dialled && !self.data.established && !self.control.established
    }

    /// Queues a frame for the data channel. Before the greeting there is no need: it says it all.
    pub fn queue(&mut self, frame: DataFrame) {
        if let Some(duplex) = &mut self.duplex {
            duplex.outbound.frames.push_back(frame);
        }
    }

    pub fn receive_data<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        liveness: &mut Liveness,
        host: &mut Host<M, R>,
        message: &[u8],
        watch_changes: &mut Vec<WatchChange>,
    ) -> Result<(), Failure> {
        let message = &mut Reader::new(message);
        while message.left() > 0 {
            let frame = message.get()?;
            let Some(Duplex { outbound, inbound }) = &mut self.duplex else {
                let DataFrame::Hello { hello } = frame else {
                    return Err(Failure::Protocol("it did not begin with a greeting"));
                };
                self.greet(stream, host, hello)?;
                // "Up" comes before the datagrams that may follow in this message.
                liveness.hear(host, stream.peer());
                continue;
            };
            let grants = &mut self.grants;
            match frame {
                DataFrame::More => inbound.continue_run(stream, grants, host, message)?,
                DataFrame::Run { header } => {
                    inbound.begin_run(stream, grants, host, header, message)?
                }
                DataFrame::Void {
                    source_port,
                    destination_port,
                    body_bytes,
                } => {
                    inbound.void_run(
                        stream,
                        grants,
                        host,
                        (source_port, destination_port),
                        body_bytes,
                    );
                }
                DataFrame::Ack {
                    received: offset, ..
                }
                | DataFrame::Refused { offset, .. }
                    if offset > outbound.offset =>
                {
                    return Err(Failure::Protocol("it acknowledged what was not sent"));
                }
                DataFrame::Ack { received, settled } => {
                    self.productive |= received > stream.saved.settled;
                    stream.acknowledge(host, received, None)?;
                    stream.confirm_refusals(&mut host.store, settled, inbound.refusal_cursor);
                }
                DataFrame::Refused { offset, why } => {
                    stream.acknowledge(host, offset, Some(why))?;
                    inbound.owe_ack(host.now);
                }
                DataFrame::AckRequest { offset } => inbound.request_ack(stream, offset),
                DataFrame::OpenLane { port, lane } => grants.open(host, port, lane)?,
                DataFrame::Want { port, limit } => grants.want(host, port, limit)?,
                DataFrame::CloseLane { port } => grants.close(host, port),
                DataFrame::Watch { watch } => watch_changes.push((watch, true)),
                DataFrame::Unwatch { watch } => watch_changes.push((watch, false)),
                DataFrame::SocketClosed { watch } => {
                    host.announce_closed(stream.peer(), watch.socket, |_, port| {
                        port == watch.watcher_port
                    })?;
                }
                DataFrame::Pad => {}
                DataFrame::Hello { .. } => return Err(Failure::Protocol("it greeted twice")),
            }
        }
        Ok(())
    }

    fn greet<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
        hello: Hello,
    ) -> Result<(), Failure> {
        let resumption = stream.greet(host, hello)?;
        let mut outbound = Outbound::new(resumption, hello.allowance.into());
        outbound.frames.extend(
            host.socket_watches(stream.peer())
                .map(|watch| DataFrame::Watch { watch }),
        );
        if resumption.offset < stream.saved.sent {
            outbound.hurry(stream);
        }
        self.duplex = Some(Duplex {
            outbound,
            inbound: Inbound::new(stream, resumption.prepaid_until),
        });
        Ok(())
    }

    pub fn receive_control(&mut self, stream: &mut Stream, message: &[u8]) -> Result<(), Failure> {
        let mut message = Reader::new(message);
        while message.left() > 0 {
            match message.get()? {
                ControlFrame::Grant { port, lane, limit } => {
                    // We ask for credit only after the greetings, so it was not we who asked.
                    let duplex = self.duplex.as_mut().ok_or(Failure::Straddled)?;
                    duplex
                        .outbound
                        .lanes
                        .grant(port, lane, limit, &mut stream.ready);
                }
                ControlFrame::Probe => self.probe_unanswered = true,
                ControlFrame::Alive => {}
            }
        }
        Ok(())
    }

    /// Sends all that the channels will take.
    pub fn transmit<M: StoreMemory, R: SharedMemory>(
        &mut self,
        stream: &mut Stream,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
    ) -> Result<(), Failure> {
        let now = host.now;
        if self.probe_unanswered || !self.control_frames.is_empty() {
            self.control.send(hca, now, |out| {
                if std::mem::take(&mut self.probe_unanswered) {
                    out.put(&ControlFrame::Alive);
                }
                while out.room() >= ControlFrame::BYTES
                    && let Some(frame) = self.control_frames.pop_front()
                {
                    out.put(&frame);
                }
            });
        }

        let has_work = |duplex: &Duplex, stream: &Stream| {
            duplex.outbound.has_work(stream)
                || duplex
                    .inbound
                    .ack_deadline(stream)
                    .is_some_and(|at| at <= now)
        };
        if !self.hello_sent
            || self
                .duplex
                .as_ref()
                .is_some_and(|duplex| has_work(duplex, stream))
        {
            self.data.send(hca, now, |out| {
                if !std::mem::replace(&mut self.hello_sent, true) {
                    out.put(&DataFrame::Hello {
                        hello: stream.hello(host.incarnation, self.grants.allowance),
                    });
                }
                if let Some(duplex) = self
                    .duplex
                    .as_mut()
                    .filter(|duplex| has_work(duplex, stream))
                    && duplex.inbound.write_ack(stream, &host.store, out)
                {
                    duplex.outbound.write(stream, host, out);
                }
            });
        }

        let data_frames = self
            .duplex
            .as_ref()
            .map_or(0, |duplex| duplex.outbound.frames.len());
        if data_frames.max(self.control_frames.len()) > MAX_WAITING_FRAMES {
            return Err(Failure::Backlog);
        }
        Ok(())
    }
}
