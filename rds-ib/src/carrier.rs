//! The kinds of adapter, and how an id shows which one gave it out.

use crate::{ChannelId, Inquirer};

/// What moves a peer's bytes, whichever dialect they are in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Carrier {
    /// The soft HCA, with its own extensions.
    Udp,
    Tcp,
    /// Standard RoCEv2, in software.
    Roce,
    /// An RDMA device.
    Verbs,
}

/// An id's top two bits are its carrier.
const SERIAL_BITS: u32 = 62;

impl Carrier {
    const ALL: [Self; 4] = [Self::Udp, Self::Tcp, Self::Roce, Self::Verbs];

    /// The number for a channel or a lookup, which no other carrier gives out.
    pub(crate) const fn mark(self, serial: u64) -> u64 {
        (self as u64) << SERIAL_BITS | Self::unmark(serial)
    }

    pub(crate) const fn unmark(id: u64) -> u64 {
        id & ((1 << SERIAL_BITS) - 1)
    }

    #[inline]
    pub(crate) fn of_channel(id: ChannelId) -> Self {
        Self::ALL[(id.0 >> SERIAL_BITS) as usize]
    }

    /// Marks an [`Inquirer`] as this carrier's. No node has so many ports, and UDP gives the real one.
    pub(crate) const fn inquirer_port(self) -> u8 {
        u8::MAX - self as u8
    }

    pub(crate) fn of_inquirer(inquirer: &Inquirer) -> Self {
        let has_marked = |carrier: &Self| carrier.inquirer_port() == inquirer.port;
        Self::ALL.into_iter().find(has_marked).unwrap_or(Self::Udp)
    }
}
