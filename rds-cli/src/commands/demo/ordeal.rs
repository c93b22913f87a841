//! One fault, in the middle of a stream whose every byte is checked.

use std::fmt;
use std::time::{Duration, Instant};

use rds_sock::RdsSocket;
use serde::Serialize;

use super::cluster::Cluster;
use super::relay::Relay;
use super::stream::{DATAGRAM_BYTES, Stream};
use crate::failure::Result;
use crate::units::{Micros, bytes, counted, grouped};
use crate::wait::Interrupt;

/// How long the stream runs before and after the fault.
const CALM_TIME: Duration = Duration::from_millis(100);
const LOSS_TIME: Duration = Duration::from_secs(1);
const OUTAGE_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The relay drops this share of the packets.
    Loss { percent: u8 },
    /// The daemon with this index is killed, and started again.
    Kill { node: usize },
}

/// What a stream went through.
#[derive(Debug, Serialize)]
pub struct Survival {
    size: u64,
    messages: u64,
    fault_us: Micros,
    /// By the relay, in the acts that use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    packets_dropped: Option<u64>,
    longest_pause_us: Micros,
}

pub fn endure(
    fault: Fault,
    cluster: &mut Cluster,
    relay: &Relay,
    interrupt: &Interrupt,
) -> Result<Survival> {
    let [from, to] = &cluster.nodes;
    let (sender, receiver) = (
        RdsSocket::bind_at(&from.socket, 0)?,
        RdsSocket::bind_at(&to.socket, 0)?,
    );
    let host = match fault {
        Fault::Loss { .. } => Relay::stand_in(to.addr),
        Fault::Kill { .. } => to.addr,
    };
    let destination = (host, receiver.local_addr().port()).into();
    let stream = Stream::start(sender, receiver, destination);

    flow(&stream, cluster, interrupt)?;
    let start = Instant::now();
    let packets_dropped = match fault {
        Fault::Loss { percent } => {
            relay.set_loss(percent);
            cluster.wait_until("the fault to end", interrupt, || {
                start.elapsed() >= LOSS_TIME
            })?;
            relay.set_loss(0);
            Some(relay.take_dropped())
        }
        Fault::Kill { node } => {
            cluster.nodes[node].kill_and_restart(OUTAGE_TIME)?;
            None
        }
    };
    let fault_time = start.elapsed();
    flow(&stream, cluster, interrupt)?;

    stream.stop();
    cluster.wait_until("the stream to end", interrupt, || stream.has_ended())?;
    let (messages, longest_pause) = stream.finish()?;
    Ok(Survival {
        size: DATAGRAM_BYTES as u64,
        messages,
        fault_us: fault_time.into(),
        packets_dropped,
        longest_pause_us: longest_pause.into(),
    })
}

/// Waits for a datagram that is not sent yet to arrive, and lets the stream run on for a moment.
fn flow(stream: &Stream, cluster: &mut Cluster, interrupt: &Interrupt) -> Result<()> {
    let sent = stream.sent();
    cluster.wait_until("the stream to move", interrupt, || {
        stream.received() > sent || stream.has_ended()
    })?;
    let start = Instant::now();
    cluster.wait_until("the stream to run", interrupt, || {
        start.elapsed() >= CALM_TIME
    })
}

impl fmt::Display for Survival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.packets_dropped {
            Some(dropped) => write!(
                f,
                "{} dropped in {}",
                counted(dropped, "packet"),
                self.fault_us
            ),
            None => write!(f, "daemon away for {}", self.fault_us),
        }?;
        let (pause, size) = (self.longest_pause_us, bytes(self.size));
        write!(
            f,
            ", longest pause {pause} ({} of {size} checked)",
            grouped(self.messages)
        )
    }
}
