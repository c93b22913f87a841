//! The node's deadlines, as data.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rds_ib::Time;
use rds_proto::datagram::SocketId;

use crate::host::FlowId;
use crate::session::SessionKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Session(SessionKey),
    /// The session with the kernel at this address.
    Kernel(IpAddr),
    /// A datagram's deadline, or the end of the flow's linger time.
    Flow(FlowId),
    /// The end of the linger time of a socket whose owner left with its ring undrained.
    Linger(SocketId),
    /// The next session in line may call its peer.
    FirstCall,
    StoreRetry,
    Tidy,
    Seal,
    /// Time to say how many log lines were left out.
    Log,
}

/// When one timer is set for. Its owner keeps it, and clears it when the timer fires.
pub type Alarm = Option<Time>;

#[derive(Debug, Default)]
pub struct Timers(BTreeSet<(Time, Timer)>);

impl Timers {
    /// Makes `timer` fire at `at` or sooner. A deadline that moves later thus costs nothing until
    /// the old one comes, when its owner looks again.
    #[inline]
    pub fn set_by(&mut self, timer: Timer, alarm: &mut Alarm, at: Time) {
        if alarm.is_none_or(|set| at < set) {
            self.cancel(timer, alarm);
            self.0.insert((at, timer));
            *alarm = Some(at);
        }
    }

    pub fn cancel(&mut self, timer: Timer, alarm: &mut Alarm) {
        if let Some(at) = alarm.take() {
            self.0.remove(&(at, timer));
        }
    }

    pub fn earliest(&self) -> Option<Time> {
        self.0.first().map(|&(at, _)| at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Timer> {
        self.earliest().filter(|&at| at <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }
}
