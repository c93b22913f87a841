//! Checks that recovered queues hold what their records say.
//!
//! Checksums find damage in all but the newest bytes. These make sure that not even damage there can
//! lead the node outside a queue or a ring.

use rds_proto::codec::Field;
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, PREFIX_BYTES};
use rds_sock::shared::RingLayout;

use crate::store::saved::{BacklogHeader, Mark, SavedFlow, SavedOutlet, Segment};
use crate::store::{Damage, Store, StoreMemory};

fn require(sound: bool, otherwise: &'static str) -> Result<(), Damage> {
    if sound {
        Ok(())
    } else {
        Err(Damage::Broken(otherwise))
    }
}

pub(super) fn outlet(
    store: &Store<impl StoreMemory>,
    outlet: &SavedOutlet,
    ring: RingLayout,
) -> Result<(), Damage> {
    let queue = &outlet.backlog;
    let mut cursor = queue.front();
    while cursor.position() < queue.end() {
        let BacklogHeader { body_bytes, .. } = store.read_entry(queue, &mut cursor)?;
        let end = cursor.position() + u64::from(body_bytes);
        require(
            body_bytes as usize <= ring.max_body_bytes() && end <= queue.end(),
            "a waiting record has an impossible length",
        )?;
        store.seek(queue, &mut cursor, end);
    }
    Ok(())
}

/// The datagrams' lengths must add up to the queue, and each segment must start at a datagram.
pub(super) fn flow(store: &Store<impl StoreMemory>, flow: &SavedFlow) -> Result<(), Damage> {
    const MISFIT: &str = "a flow's datagrams do not add up";
    let queue = &flow.queue;
    let mut cursor = queue.front();
    let mut count = flow.settled_count;
    let mut walk_to = |mark: Mark| {
        while cursor.position() < mark.position {
            let mut prefix = [0; PREFIX_BYTES];
            require(
                cursor.position() + PREFIX_BYTES as u64 <= queue.end(),
                MISFIT,
            )?;
            store.read(queue, &mut cursor, &mut prefix);
            let len = u32::from_be_bytes(prefix);
            let end = cursor.position() + u64::from(len);
            require(
                len as usize <= MAX_DATAGRAM_BYTES && end <= queue.end(),
                MISFIT,
            )?;
            store.seek(queue, &mut cursor, end);
            count += 1;
        }
        require(
            mark == Mark {
                position: cursor.position(),
                count,
            },
            MISFIT,
        )
    };

    let mut segments = flow.segments.front();
    while segments.position() < flow.segments.end() {
        let is_first = segments.position() == flow.segments.start();
        let Segment { start, .. } = store.read_entry(&flow.segments, &mut segments)?;
        // Only the first may have begun before the head.
        if !is_first || start.count > flow.settled_count {
            walk_to(start)?;
        }
    }
    require(
        flow.segments.len().is_multiple_of(Segment::BYTES as u64),
        MISFIT,
    )?;
    walk_to(Mark {
        position: queue.end(),
        count: flow.accepted_count,
    })
}
