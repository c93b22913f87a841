//! Showing an adapter's traffic to an observer, as it would be with no cluster key.
//!
//! An adapter shows a packet before it seals it and after it opens it, and never shows a key, a
//! handshake or a channel's confirmation. With no observer, each place costs one branch.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rds_proto::local::capture::{Form, Passage};
use rds_proto::roce::{CRC_BYTES, Letter, TAG_BYTES, mad_packet};

use crate::{Arrival, ChannelId, Ecn};

/// A raw channel's bytes are shown in pieces that an IP packet can hold.
const PIECE_BYTES: usize = 32 << 10;

/// Is shown each packet, in the middle of a turn. It must not block.
pub trait Observer: Debug + Send + Sync {
    fn observe(&self, passage: &Passage, content: Content<'_>);
}

/// What is shown of a packet: its first bytes, then zeros in place of the rest.
#[derive(Clone, Copy, Debug)]
pub struct Content<'a> {
    pub bytes: &'a [u8],
    pub blank_bytes: usize,
}

impl<'a> Content<'a> {
    #[inline]
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self::withholding(bytes, 0)
    }

    #[inline]
    pub(crate) fn withholding(bytes: &'a [u8], blank_bytes: usize) -> Self {
        Self { bytes, blank_bytes }
    }

    /// A packet in the clear that ends in a tag, or in room for one. A blank CRC stands in for that.
    #[inline]
    pub(crate) fn untagged(packet: &'a [u8]) -> Self {
        Self::withholding(&packet[..packet.len() - TAG_BYTES], CRC_BYTES)
    }
}

/// An adapter whose traffic can be observed.
pub(crate) trait Tapped {
    fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

/// How a UDP packet travels: by which of the node's ports, to or from whom, and with what mark.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Leg {
    pub direction: Direction,
    pub port: u8,
    pub remote: SocketAddr,
    pub ecn: Ecn,
}

impl Leg {
    #[inline]
    pub fn of(arrival: &Arrival<'_>) -> Self {
        Self {
            direction: Direction::In,
            port: arrival.port,
            remote: arrival.from,
            ecn: arrival.ecn,
        }
    }

    #[inline]
    pub fn to(port: u8, remote: SocketAddr, ecn_capable: bool) -> Self {
        Self {
            direction: Direction::Out,
            port,
            remote,
            ecn: match ecn_capable {
                true => Ecn::Capable,
                false => Ecn::NotCapable,
            },
        }
    }
}

/// An adapter's observer, if it has one.
#[derive(Debug, Default)]
pub(crate) struct Tap(Option<Box<Attached>>);

#[derive(Debug)]
struct Attached {
    observer: Arc<dyn Observer>,
    /// The address of each port.
    locals: Vec<SocketAddr>,
}

impl Attached {
    #[cold]
    fn show(&self, leg: Leg, form: Form, content: Content<'_>) {
        let passage = Passage {
            is_outbound: leg.direction == Direction::Out,
            local: self.locals[usize::from(leg.port)],
            remote: leg.remote,
            form,
        };
        self.observer.observe(&passage, content);
    }
}

impl Tap {
    pub fn new(observer: Option<Arc<dyn Observer>>, locals: &[SocketAddr]) -> Self {
        Self(observer.map(|observer| {
            let locals = locals.to_vec();
            Box::new(Attached { observer, locals })
        }))
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn packet(&self, leg: Leg, content: Content<'_>) {
        if let Some(attached) = &self.0 {
            let ecn = match leg.ecn {
                Ecn::NotCapable => 0b00,
                Ecn::Capable => 0b10,
                Ecn::CongestionExperienced => 0b11,
            };
            attached.show(leg, Form::Udp { ecn }, content);
        }
    }

    /// Shows an envelope as the plain packet of its MAD. The rest of a letter is secret.
    pub fn letter(&self, leg: Leg, letter: &Letter) {
        if self.is_on() {
            self.packet(leg, Content::whole(&mad_packet(&letter.mad)));
        }
    }

    /// For a carrier whose packets are the kernel's or a device's, and so out of sight.
    #[inline]
    pub fn message(&self, direction: Direction, peer: IpAddr, form: Form, bytes: &[u8]) {
        if let Some(attached) = &self.0 {
            let leg = Leg {
                direction,
                ..Leg::to(0, SocketAddr::new(peer, 0), false)
            };
            attached.show(leg, form, Content::whole(bytes));
        }
    }

    /// The bytes from `start` on in a raw channel's stream.
    #[inline]
    pub fn stream(
        &self,
        direction: Direction,
        peer: IpAddr,
        id: ChannelId,
        start: u64,
        bytes: &[u8],
    ) {
        if self.is_on() {
            for (offset, piece) in (start..)
                .step_by(PIECE_BYTES)
                .zip(bytes.chunks(PIECE_BYTES))
            {
                let (channel, offset) = (id.number(), offset as u32);
                self.message(direction, peer, Form::Stream { channel, offset }, piece);
            }
        }
    }
}

impl ChannelId {
    /// What a capture knows the channel by.
    #[inline]
    pub(crate) fn number(self) -> u32 {
        self.0 as u32
    }
}
