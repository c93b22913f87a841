//! The verbs adapter allocates nothing for a message.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rds_ib::{ChannelId, Event};

use crate::host::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Both ends send all they can, until `count` messages have come.
fn stream(hosts: &mut [Host], ends: [ChannelId; 2], count: u64) {
    let (mut received, give_up) = (0, now() + PATIENCE);
    while received < count {
        assert!(now() < give_up);
        for (Host { hca, .. }, id) in hosts.iter_mut().zip(ends) {
            hca.poll(now());
            while let Some(event) = hca.next_event(now()) {
                received += u64::from(matches!(event, Event::Message(..)));
            }
            hca.send(now(), id, &mut |_| 100);
            hca.flush(now());
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn messages_cost_no_allocation() {
    let hosts = &mut addresses::<2>().map(crate::verbs::start);
    let ends = open(hosts, 0, 1);
    stream(hosts, ends, 500);
    let before = ALLOCATIONS.get();
    stream(hosts, ends, 5000);
    // A look through the deadlines, every few seconds, makes a list.
    let allocations = ALLOCATIONS.get() - before;
    assert!(allocations < 30, "{allocations} allocations");
}
