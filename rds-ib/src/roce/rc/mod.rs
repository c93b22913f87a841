//! A standard RC queue pair that does SENDs only. It is given packets and the time, and fills the outbox.

mod buffers;
mod requester;
mod responder;
mod window;

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::roce::{PathMtu, Psn, Qpn, Syndrome};

pub use self::buffers::ReceiveBuffers;
use self::requester::Requester;
use self::responder::Responder;
use super::Resources;
use super::counters::DropReason;
use crate::limits::{MAX_RETRY_INTERVAL, ROCE_MAX_WINDOW_BYTES, ROCE_MAX_WINDOW_PACKETS};
use crate::time::earlier;
use crate::{ChannelId, CloseReason, Time};

/// Where a queue pair's packets go.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub channel: ChannelId,
    pub peer: IpAddr,
    pub qpn: Qpn,
    pub mtu: PathMtu,
    /// How long the peer waits before it repeats a packet unasked.
    pub ack_timeout: Duration,
}

impl Destination {
    fn max_window_packets(&self) -> usize {
        (ROCE_MAX_WINDOW_BYTES / self.mtu.bytes()).min(ROCE_MAX_WINDOW_PACKETS)
    }
}

/// Why a packet was not taken.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    Dropped(DropReason),
    /// The channel cannot go on.
    Fatal(CloseReason),
}

impl From<DropReason> for Refusal {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

#[derive(Debug)]
pub struct QueuePair {
    pub requester: Requester,
    pub responder: Responder,
}

impl QueuePair {
    pub fn new(to: Destination, first_sent: Psn, first_expected: Psn, handshake: Duration) -> Self {
        Self {
            requester: Requester::new(to, first_sent, handshake),
            responder: Responder::new(to, first_expected),
        }
    }

    pub fn on_acknowledge(
        &mut self,
        now: Time,
        psn: Psn,
        syndrome: Syndrome,
        resources: &mut Resources,
    ) -> Result<(), Refusal> {
        if syndrome == Syndrome::SequenceError {
            self.responder.note_loss(now);
        }
        self.requester.on_acknowledge(now, psn, syndrome, resources)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let prompt = self.responder.next_deadline(&self.requester.round_trip);
        earlier(prompt, self.requester.next_deadline())
    }

    /// An error means that the peer has been silent too long.
    pub fn run_timers(&mut self, now: Time, resources: &mut Resources) -> Result<(), CloseReason> {
        self.responder.run_timer(now, &self.requester.round_trip)?;
        self.requester.run_timer(now, resources)
    }

    /// Queues the acknowledgements that are owed, and the SENDs that the window allows.
    pub fn transmit(&mut self, now: Time, resources: &mut Resources) {
        self.responder.transmit(resources);
        self.requester.transmit(now, resources);
    }

    /// Gives back all that it has of the shared memory.
    pub fn release(&mut self, resources: &mut Resources) {
        self.requester.release(&mut resources.send_pool);
        self.responder.release(resources);
    }
}

/// A wait that has doubled for each time that it ran out, though not past the usual limit.
fn backed_off(wait: Duration, times: u32) -> Duration {
    (wait * (1 << times.min(10))).min(MAX_RETRY_INTERVAL.max(wait))
}
