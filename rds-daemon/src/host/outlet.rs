//! Putting records in a client's ring, or behind it in the store while it is full or away.
//!
//! A record in the ring stays unpublished until the commit that saves the ring's new tail. So before
//! that commit the client cannot see it, and after it a restarted daemon publishes the same tail.

use rds_proto::codec::Field;
use rds_sock::shared::{Producer, SharedMemory};

use super::touched::Extent;
use crate::limits::TURN_BYTES;
use crate::store::saved::{BacklogHeader, SavedOutlet};
use crate::store::{Cursor, Queue, Store, StoreMemory};

/// Bytes on their way to a client.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    Bytes(&'a [u8]),
    Stored {
        queue: Queue,
        at: Cursor,
        len: usize,
    },
}

impl Body<'_> {
    pub fn len(&self) -> usize {
        match *self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Stored { len, .. } => len,
        }
    }
}

pub(super) struct Outlet<'a, R> {
    pub saved: &'a mut SavedOutlet,
    pub ring: Option<(&'a mut Producer, &'a R, &'a mut Extent)>,
}

impl<R: SharedMemory> Outlet<'_, R> {
    /// Queues the record made of `head` and `body`. The caller has checked the store's room.
    pub fn push(
        &mut self,
        store: &mut Store<impl StoreMemory>,
        tag: u32,
        head: &[u8],
        body: Body<'_>,
    ) {
        if self.saved.backlog.is_empty() && self.put_in_ring(store, tag, head, body) {
            return;
        }
        let backlog = &mut self.saved.backlog;
        store.push(
            backlog,
            &BacklogHeader {
                tag,
                body_bytes: (head.len() + body.len()) as u32,
            },
        );
        store.append(backlog, head);
        match body {
            Body::Bytes(bytes) => store.append(backlog, bytes),
            Body::Stored { queue, at, len } => store.copy(&queue, at, len, backlog),
        }
    }

    fn put_in_ring(
        &mut self,
        store: &Store<impl StoreMemory>,
        tag: u32,
        head: &[u8],
        body: Body<'_>,
    ) -> bool {
        let Some((ring, memory, touched)) = &mut self.ring else {
            return false;
        };
        let Ok(reservation) = ring.reserve(*memory, head.len() + body.len()) else {
            return false;
        };
        touched.cover(reservation.offset, head.len() + body.len());
        memory.write(reservation.offset, head);
        let offset = reservation.offset + head.len();
        match body {
            Body::Bytes(bytes) => memory.write(offset, bytes),
            Body::Stored { queue, mut at, len } => {
                store.read_with(&queue, &mut at, len, |done, piece| {
                    memory.write(offset + done, piece)
                });
            }
        }
        ring.commit(*memory, reservation, tag);
        self.saved.ring_tail = ring.tail();
        true
    }

    /// Moves records from the backlog to the ring, and returns whether any fitted.
    pub fn refill(&mut self, store: &mut Store<impl StoreMemory>) -> bool {
        let start = self.saved.backlog.start();
        while self.saved.backlog.start() - start < TURN_BYTES
            && self.saved.backlog.len() >= BacklogHeader::BYTES as u64
        {
            let queue = self.saved.backlog;
            let mut at = queue.front();
            let Ok(BacklogHeader { tag, body_bytes }) = store.read_entry(&queue, &mut at) else {
                break;
            };
            if !self.put_in_ring(
                store,
                tag,
                &[],
                Body::Stored {
                    queue,
                    at,
                    len: body_bytes as usize,
                },
            ) {
                break;
            }
            store.pop_to(
                &mut self.saved.backlog,
                at.position() + u64::from(body_bytes),
            );
        }
        self.saved.backlog.start() != start
    }
}

impl<R> super::Socket<R> {
    pub(super) fn inbox(&mut self) -> Outlet<'_, R> {
        let ring = self
            .rings
            .as_mut()
            .map(|rings| (&mut rings.inbox, &rings.memory, &mut rings.touched.inbox));
        Outlet {
            saved: &mut self.saved.inbox,
            ring,
        }
    }

    pub(super) fn reports(&mut self) -> Outlet<'_, R> {
        let ring = self.rings.as_mut().map(|rings| {
            (
                &mut rings.reports,
                &rings.memory,
                &mut rings.touched.reports,
            )
        });
        Outlet {
            saved: &mut self.saved.reports,
            ring,
        }
    }
}
