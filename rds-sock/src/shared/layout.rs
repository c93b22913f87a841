//! Where everything lies in a socket's shared memory.

use rds_proto::datagram::MAX_DATAGRAM_BYTES;
pub use rds_proto::limits::socket::*;

use super::{RingLayout, Word};

/// The version of this layout and of the records in the rings.
pub const VERSION: u16 = 1;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const ROUTE_TABLE: usize = 4 * KIB;
const ROUTE_BYTES: usize = 64;
const RINGS: usize = 320 * KIB;

/// From the daemon: what became of datagrams that were not delivered, and answers.
pub const REPORTS: RingLayout = RingLayout {
    words: 0,
    data: RINGS,
    capacity: 64 * KIB,
    stride: 4 * KIB,
};

/// To the daemon: datagrams, watches and questions. Its `producer_sleep` also covers the route table.
pub const SEND: RingLayout = RingLayout {
    words: RingLayout::WORD_BYTES,
    data: REPORTS.data + REPORTS.capacity,
    capacity: 4 * MIB,
    stride: 32 * KIB,
};

/// From the daemon: runs of datagrams, and events.
pub const RECEIVE: RingLayout = RingLayout {
    words: 2 * RingLayout::WORD_BYTES,
    data: SEND.data + SEND.capacity,
    ..SEND
};

pub const TOTAL_BYTES: usize = RECEIVE.data + RECEIVE.capacity;

const SETTINGS: usize = 3 * RingLayout::WORD_BYTES;

/// The client changes it to have the daemon look at each route's `cancel_below`, and hurry the
/// acknowledgements of what was sent so far.
pub const ATTENTION: Word = Word(SETTINGS);

/// The client's receive buffer, in bytes. The daemon sets it first.
pub const RECEIVE_BUFFER: Word = Word(SETTINGS + 8);

/// The client's linger time, in milliseconds. The daemon sets it first.
pub const LINGER_MS: Word = Word(SETTINGS + 16);

/// The client's own count of the times that it has attached again.
pub const ATTACHMENTS: Word = Word(SETTINGS + 24);

/// What the client has taken from the receive ring: bytes, headers included, and datagrams.
pub const READ_BYTES: Word = Word(SETTINGS + 128);
pub const READ_DATAGRAMS: Word = Word(SETTINGS + 136);

/// The sum of every route's `settled_bytes`, or for a group its `released_bytes`.
pub const SETTLED_BYTES: Word = Word(SETTINGS + 256);

/// The daemon raises it when a name that the client has resolved may lead elsewhere.
pub const NAME_CHANGES: Word = Word(SETTINGS + 384);

/// By the daemon: if not zero, the most that a group may have unreleased, whatever the send buffer.
pub const GROUP_BUDGET: Word = Word(SETTINGS + 392);

/// A bit for each route: see [`Route::answering`].
const ANSWERING: usize = ROUTE_TABLE - MAX_ROUTES / 8;

/// One entry of the table of destinations. Its counts run on when it gets a new destination, which
/// it does only while all that it sent is settled.
#[derive(Clone, Copy, Debug)]
pub struct Route(usize);

impl Route {
    pub const fn at(index: u16) -> Option<Self> {
        if (index as usize) < MAX_ROUTES {
            Some(Self(ROUTE_TABLE + index as usize * ROUTE_BYTES))
        } else {
            None
        }
    }

    /// The offset of the destination's address, which the client writes.
    pub const fn destination(self) -> usize {
        self.0
    }

    /// By the client: added to a datagram's count on this route, it gives the datagram's id.
    pub const fn id_offset(self) -> Word {
        Word(self.0 + 24)
    }

    /// By the client: datagrams with a lower count are cancelled.
    pub const fn cancel_below(self) -> Word {
        Word(self.0 + 32)
    }

    /// By the daemon: the bytes, prefixes included, of the datagrams delivered or reported.
    pub const fn settled_bytes(self) -> Word {
        Word(self.0 + 40)
    }

    /// By the daemon: how many those are.
    pub const fn settled_datagrams(self) -> Word {
        Word(self.0 + 48)
    }

    /// By the daemon, for a group: the bytes that only members who are down still wait for, and all
    /// before them. They no longer hold the sender back, though a flush waits for them.
    pub const fn released_bytes(self) -> Word {
        Word(self.0 + 56)
    }

    /// By the daemon: the word, and the bit in it, that is set while the destination's host answers.
    /// It is kept true only while the route has unsettled datagrams.
    pub const fn answering(self) -> (Word, u64) {
        let index = (self.0 - ROUTE_TABLE) / ROUTE_BYTES;
        (Word(ANSWERING + index / 64 * 8), 1 << (index % 64))
    }
}

/// Positions in a note are counted modulo this, which any file system allows as a size.
const NOTE_MODULUS: u64 = 1 << 40;

/// The size that a recovering daemon gives an owner's claim file, to say how far the send ring has
/// been taken. A size needs no room on the file system, and outlives the file's name.
pub const fn head_note(head: u64) -> u64 {
    head % NOTE_MODULUS + 1
}

/// The head that `note` names, if that is further on than `released`, and otherwise `released`.
pub const fn noted_head(note: u64, released: u64) -> u64 {
    let ahead = note.wrapping_sub(head_note(released)) % NOTE_MODULUS;
    if note != 0 && ahead <= SEND.capacity as u64 {
        released + ahead
    } else {
        released
    }
}

const _: () = {
    assert!(GROUP_BUDGET.0 + 8 <= ANSWERING);
    assert!(ROUTE_TABLE + MAX_ROUTES * ROUTE_BYTES <= RINGS);
    // Rings start on a page on any architecture.
    assert!(RINGS.is_multiple_of(64 * KIB));
    assert!(SEND.max_body_bytes() > MAX_DATAGRAM_BYTES + KIB);
};
